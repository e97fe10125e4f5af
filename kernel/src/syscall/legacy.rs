//! The calls that a 64-bit program makes through `int 0x80`, with the numbers of i386.

use hindsight_abi::call::int;
use hindsight_vmm::{PAGE_SIZE, RawSyscall};
use syscalls::Sysno::{self, *};

use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;

/// Those whose arguments point to nothing that has a pointer or a `long` in it.
#[rustfmt::skip]
const CALLS: &[(i32, Sysno)] = &[
    (1, exit), (2, fork), (3, read), (4, write), (5, open), (6, close), (7, wait4), (8, creat), (9, link), (10, unlink),
    (12, chdir), (14, mknod), (15, chmod), (19, lseek), (20, getpid), (24, getuid), (27, alarm), (29, pause), (33, access),
    (36, sync), (37, kill), (38, rename), (39, mkdir), (40, rmdir), (41, dup), (42, pipe), (47, getgid), (49, geteuid),
    (50, getegid), (57, setpgid), (60, umask), (61, chroot), (63, dup2), (64, getppid), (65, getpgrp), (66, setsid),
    (83, symlink), (85, readlink), (91, munmap), (92, truncate), (93, ftruncate), (94, fchmod), (118, fsync), (122, uname),
    (125, mprotect), (132, getpgid), (133, fchdir), (143, flock), (147, getsid), (148, fdatasync), (158, sched_yield),
    (168, poll), (172, prctl), (175, rt_sigprocmask), (183, getcwd), (190, vfork), (192, mmap), (199, getuid), (200, getgid),
    (201, geteuid), (202, getegid), (219, madvise), (220, getdents64), (224, gettid), (238, tkill), (252, exit_group),
    (270, tgkill), (295, openat), (296, mkdirat), (301, unlinkat), (302, renameat), (330, dup3), (331, pipe2),
    (355, getrandom), (356, memfd_create), (359, socket), (360, socketpair), (361, bind), (362, connect), (363, listen),
    (364, accept4), (369, sendto), (371, recvfrom), (373, shutdown), (383, statx), (403, clock_gettime),
    (407, clock_nanosleep), (422, futex),
];

pub fn dispatch(task: &mut Task, RawSyscall { number, mut args }: RawSyscall) -> SysResult {
    let Some(&(_, call)) = CALLS.iter().find(|it| it.0 == int(number)) else {
        task.notice(format!(
            "the 32-bit system call {} is not supported, and fails with ENOSYS",
            int(number)
        ));
        return Err(Errno::ENOSYS.into());
    };
    match call {
        lseek => args[1] = i64::from(int(args[1])).cast_unsigned(),
        // They are `waitpid` and `mmap2`.
        wait4 => args[3] = 0,
        mmap => (args[3], args[5]) = (args[3] | libc::MAP_32BIT as u64, args[5] * PAGE_SIZE),
        _ => {}
    }
    super::dispatch(task, RawSyscall { number: call as u64, args })
}
