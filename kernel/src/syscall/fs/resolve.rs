//! `openat2`, which can restrict how a path is resolved.

use hindsight_abi::call::{Shape, int};
use hindsight_vmm::{PAGE_SIZE, RawSyscall, UserAddr};
use libc::{
    RESOLVE_BENEATH, RESOLVE_CACHED, RESOLVE_IN_ROOT, RESOLVE_NO_MAGICLINKS, RESOLVE_NO_SYMLINKS,
    RESOLVE_NO_XDEV,
};
use zerocopy::IntoBytes;

use super::NO_FOLLOW;
use super::open::open_path;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::path::{GuestPath, MAX_LINKS};
use crate::syscall::host::HostCall;
use crate::syscall::host::words::{Dir, OpenFlags, Opened, PATH, Rarely, Value};
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    openat2 => sys_openat2, host(Host::always(open_on_host));
}

const SCOPED: u64 = RESOLVE_BENEATH | RESOLVE_IN_ROOT;

/// `struct open_how`.
struct How {
    flags: i32,
    mode: u32,
    resolve: u64,
}

impl How {
    fn read(task: &mut Task, from: UserAddr, size: u64) -> SysResult<Self> {
        const LEN: usize = 24;
        const KNOWN_FLAGS: u64 = 0o3777_7703;
        const PATH_FLAGS: i32 =
            libc::O_PATH | libc::O_DIRECTORY | libc::O_NOFOLLOW | libc::O_CLOEXEC;
        let extra =
            usize::try_from(size).ok().and_then(|it| it.checked_sub(LEN)).ok_or(Errno::EINVAL)?;
        if size > PAGE_SIZE
            || task
                .read_bytes(UserAddr(from.0.wrapping_add(LEN as u64)), extra)?
                .iter()
                .any(|&it| it != 0)
        {
            return Err(Errno::E2BIG.into());
        }
        let [wide, mode, resolve]: [u64; 3] = task.read(UserPtr::new(from))?;
        let flags = int(wide);
        let creates = flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE;
        if wide & !KNOWN_FLAGS != 0
            || resolve >= 2 * RESOLVE_CACHED
            || resolve & SCOPED == SCOPED
            || mode > if creates { 0o7777 } else { 0 }
            || flags & libc::O_PATH != 0 && flags & !PATH_FLAGS != 0
        {
            return Err(Errno::EINVAL.into());
        }
        if resolve & RESOLVE_CACHED != 0 && (creates || flags & libc::O_TRUNC != 0) {
            return Err(Errno::EAGAIN.into());
        }
        Ok(Self { flags, mode: int(mode).cast_unsigned(), resolve: resolve & !RESOLVE_CACHED })
    }

    fn has(&self, bits: u64) -> bool {
        self.resolve & bits != 0
    }

    /// A path from `dirfd` to the same place that has no link in it, unless the restrictions forbid the way there.
    fn restrict(&self, task: &Task, dirfd: i32, path: Vec<u8>) -> SysResult<Vec<u8>> {
        if self.resolve == 0 || path.is_empty() {
            return Ok(path);
        }
        let follows = self.flags & libc::O_NOFOLLOW == 0
            && self.flags & (libc::O_CREAT | libc::O_EXCL) != libc::O_CREAT | libc::O_EXCL;
        let target = |names: &[Vec<u8>]| {
            GuestPath::new(task, dirfd, names.join(&b'/'), NO_FOLLOW)?.resolve(task)
        };
        let device = |names: &[Vec<u8>]| {
            Some(task.world().stat(task.caller(), target(names).ok()?.location()).ok()?.device)
        };
        let split = |text: &[u8]| {
            Vec::from_iter(text.split(|&byte| byte == b'/').rev().map(<[u8]>::to_vec))
        };
        let start = |text: &[u8]| match text.starts_with(b"/") {
            true if self.has(RESOLVE_BENEATH) => Err(Errno::EXDEV),
            is_absolute => Ok(vec![if is_absolute && !self.has(RESOLVE_IN_ROOT) {
                b"/.".to_vec()
            } else {
                b".".to_vec()
            }]),
        };
        let (mut names, mut left, mut links) = (start(&path)?, split(&path), 0);
        let first_device = device(&names);
        while let Some(name) = left.pop() {
            match &name[..] {
                b"" | b"." if !left.is_empty() => continue,
                b".." if names.len() > 1 && names.last().is_some_and(|it| it != b"..") => {
                    drop(names.pop())
                }
                b".." if self.has(RESOLVE_BENEATH) => return Err(Errno::EXDEV.into()),
                b".." if self.has(RESOLVE_IN_ROOT) => {}
                _ => names.push(name),
            }
            let here = target(&names)?;
            let made_up = here.made_up.as_ref().and_then(|it| it.link.clone());
            let is_magic = here.made_up.as_ref().is_some_and(|it| !it.path.ends_with(b"self"));
            match made_up
                .ok_or(())
                .or_else(|()| task.world().read_link(task.caller(), here.location()))
            {
                Ok(_) if left.is_empty() && !follows => {}
                Ok(_)
                    if self.has(RESOLVE_NO_SYMLINKS)
                        || links == MAX_LINKS
                        || is_magic && self.has(RESOLVE_NO_MAGICLINKS) =>
                {
                    return Err(Errno::ELOOP.into());
                }
                Ok(_) if is_magic => return Err(Errno::EXDEV.into()),
                Ok(link) => {
                    names.pop();
                    names = if link.starts_with(b"/") { start(&link)? } else { names };
                    left.extend(split(&link));
                    links += 1;
                }
                Err(Errno::EINVAL) => {}
                Err(Errno::ENOENT) if left.is_empty() => {}
                Err(errno) => return Err(errno.into()),
            }
            if self.has(RESOLVE_NO_XDEV)
                && device(&names).is_some_and(|it| Some(it) != first_device)
            {
                return Err(Errno::EXDEV.into());
            }
        }
        Ok(names.join(&b'/'))
    }
}

fn sys_openat2(task: &mut Task, dirfd: i32, path: UserAddr, how: UserAddr, size: u64) -> SysResult {
    let (how, path) = (How::read(task, how, size)?, task.read_path(path)?);
    let path = how.restrict(task, dirfd, path)?;
    open_path(task, dirfd, path, how.flags, how.mode)
}

/// The host refuses any link that has been put in the way since the kernel looked, and knows mounts of one device apart.
fn open_on_host(
    task: &mut Task,
    RawSyscall { number, args: [dirfd, path, how_at, size, ..] }: RawSyscall,
) -> SysResult {
    let (how, text) = (
        How::read(task, UserAddr(how_at), size)?,
        task.read_string(UserAddr(path), crate::user::PATH_MAX)?,
    );
    let text = how.restrict(task, int(dirfd), text)?;
    let is_plain = how.resolve == 0
        || GuestPath::new(task, int(dirfd), text.clone(), NO_FOLLOW)?.walk(task)?.is_through_proc;
    let flags = u64::from(how.flags.cast_unsigned());
    let checked =
        [flags, how.mode.into(), if is_plain { 0 } else { how.resolve | RESOLVE_NO_SYMLINKS }];
    let call =
        RawSyscall { number, args: [dirfd, path, how_at, size_of_val(&checked) as u64, flags, 0] };
    let shape = Shape::of(&[Dir, PATH, Value, Value, OpenFlags]).waiting(Rarely).giving(Opened);
    HostCall::new(task, call, shape)
        .with_bytes(1, text)
        .with_bytes(2, checked.as_bytes().to_vec())
        .make(task)
}
