//! The little of Linux's interface on x86-64 that this program uses.

use core::arch::asm;
use core::ffi::CStr;
use core::{ptr, slice};

use crate::strings::{Strings, Text};

const SYS_READ: usize = 0;
const SYS_WRITE: usize = 1;
const SYS_OPEN: usize = 2;
const SYS_CLOSE: usize = 3;
const SYS_FSTAT: usize = 5;
const SYS_POLL: usize = 7;
const SYS_LSEEK: usize = 8;
const SYS_MMAP: usize = 9;
const SYS_RT_SIGACTION: usize = 13;
const SYS_RT_SIGPROCMASK: usize = 14;
const SYS_IOCTL: usize = 16;
const SYS_DUP2: usize = 33;
const SYS_GETPID: usize = 39;
const SYS_SOCKET: usize = 41;
const SYS_FORK: usize = 57;
const SYS_EXECVE: usize = 59;
const SYS_WAIT4: usize = 61;
const SYS_KILL: usize = 62;
const SYS_UNAME: usize = 63;
const SYS_FCNTL: usize = 72;
const SYS_GETCWD: usize = 79;
const SYS_CHDIR: usize = 80;
const SYS_MKDIR: usize = 83;
const SYS_SYMLINK: usize = 88;
const SYS_CHMOD: usize = 90;
const SYS_SETSID: usize = 112;
const SYS_MKNOD: usize = 133;
const SYS_STATFS: usize = 137;
const SYS_PRCTL: usize = 157;
const SYS_SETRLIMIT: usize = 160;
const SYS_CHROOT: usize = 161;
const SYS_ACCT: usize = 163;
const SYS_MOUNT: usize = 165;
const SYS_GETDENTS64: usize = 217;
const SYS_EXIT_GROUP: usize = 231;
const SYS_SIGNALFD4: usize = 289;
const SYS_PIPE2: usize = 293;
const SYS_FINIT_MODULE: usize = 313;
const SYS_GETRANDOM: usize = 318;
const SYS_MEMFD_CREATE: usize = 319;
const SYS_OPEN_TREE: usize = 428;
const SYS_MOVE_MOUNT: usize = 429;
const SYS_CLOSE_RANGE: usize = 436;

pub const ENOENT: Errno = Errno(2);
const EINTR: Errno = Errno(4);
const ENOEXEC: Errno = Errno(8);
const EAGAIN: Errno = Errno(11);
pub const EPIPE: Errno = Errno(32);

pub const O_RDONLY: usize = 0;
pub const O_RDWR: usize = 2;
pub const O_CREAT: usize = 0o100;
const O_NOCTTY: usize = 0o400;
pub const O_APPEND: usize = 0o2000;
const O_CLOEXEC: usize = 0o2_000_000;
pub const POLLIN: u16 = 1;
pub const POLLOUT: u16 = 4;

pub const SEED_LEN: usize = 32;

pub const SIGKILL: u8 = 9;
pub const SIGPIPE: u8 = 13;
pub const SIGCHLD: u8 = 17;
pub const SIGIO: u8 = 29;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(usize);

/// What could not be done, and why if a call has said so.
pub struct Failure(pub &'static str, pub Option<Errno>);

impl Failure {
    pub fn line(&self) -> Text {
        match *self {
            Self(what, None) => Text::format(format_args!("hindsight: cannot {what}\n")),
            Self(what, Some(Errno(number))) => {
                Text::format(format_args!("hindsight: cannot {what} (os error {number})\n"))
            }
        }
    }
}

pub trait Doing<T> {
    fn doing(self, what: &'static str) -> Result<T, Failure>;
}

impl<T> Doing<T> for Result<T, Errno> {
    fn doing(self, what: &'static str) -> Result<T, Failure> {
        self.map_err(|errno| Failure(what, Some(errno)))
    }
}

/// The functions below are safe because each gives it only memory that the call may read or write.
fn call<const N: usize>(number: usize, given: [usize; N]) -> Result<usize, Errno> {
    let argument = |index| given.get(index).copied().unwrap_or(0);
    loop {
        let result: usize;
        // SAFETY: see above. Linux changes no other register.
        unsafe {
            asm!("syscall", inlateout("rax") number => result, in("rdi") argument(0),
                in("rsi") argument(1), in("rdx") argument(2), in("r10") argument(3),
                in("r8") argument(4), in("r9") argument(5), out("rcx") _, out("r11") _);
        }
        match Errno(result.wrapping_neg()) {
            EINTR => {}
            errno @ Errno(1..4096) => return Err(errno),
            _ => return Ok(result),
        }
    }
}

fn from<T: ?Sized>(value: &T) -> usize {
    ptr::from_ref(value).expose_provenance()
}

fn into<T: ?Sized>(value: &mut T) -> usize {
    ptr::from_mut(value).expose_provenance()
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Fd(pub usize);

impl Fd {
    pub const STDIN: Self = Self(0);
    pub const STDERR: Self = Self(2);

    pub fn open(path: &CStr, access: usize) -> Result<Self, Errno> {
        call(SYS_OPEN, [from(path), access | O_CLOEXEC | O_NOCTTY, 0o600]).map(Self)
    }

    pub fn in_memory(name: &CStr) -> Result<Self, Errno> {
        const MFD_CLOEXEC: usize = 1;
        call(SYS_MEMFD_CREATE, [from(name), MFD_CLOEXEC]).map(Self)
    }

    /// The end to read comes first.
    pub fn pipe() -> Result<[Self; 2], Errno> {
        let mut ends = [0_u32; 2];
        call(SYS_PIPE2, [into(&mut ends), O_CLOEXEC])?;
        Ok(ends.map(|end| Self(end as usize)))
    }

    /// Blocks the signals, and gives the file from which they are to be taken.
    pub fn for_signals(signals: &[u8]) -> Result<Self, Errno> {
        let set = signals.iter().fold(0_u64, |set, signal| set | 1 << (signal - 1));
        set_blocked(set)?;
        call(SYS_SIGNALFD4, [usize::MAX, from(&set), size_of_val(&set), O_CLOEXEC]).map(Self)
    }

    pub fn take_signal(self) -> Result<u8, Errno> {
        let mut info = [0; 128];
        self.read(&mut info).map(|_| info[0])
    }

    pub fn read(self, buffer: &mut [u8]) -> Result<usize, Errno> {
        loop {
            match call(SYS_READ, [self.0, into(buffer), buffer.len()]) {
                Err(EAGAIN) => _ = poll([Some((self, POLLIN))], true)?,
                result => return result,
            }
        }
    }

    /// Whether the file had that much.
    pub fn fill(self, mut buffer: &mut [u8]) -> Result<bool, Errno> {
        while !buffer.is_empty() {
            match self.read(buffer)? {
                0 => return Ok(false),
                len => buffer = &mut buffer[len..],
            }
        }
        Ok(true)
    }

    pub fn write_all(self, mut bytes: &[u8]) -> Result<(), Errno> {
        while !bytes.is_empty() {
            match call(SYS_WRITE, [self.0, from(bytes), bytes.len()]) {
                Err(EAGAIN) => _ = poll([Some((self, POLLOUT))], true)?,
                result => bytes = &bytes[result?..],
            }
        }
        Ok(())
    }

    /// Up to `most` bytes of its end.
    pub fn tail(self, most: usize) -> Result<&'static [u8], Errno> {
        const SEEK_END: usize = 2;
        let len = call(SYS_LSEEK, [self.0, 0, SEEK_END])?;
        call(SYS_LSEEK, [self.0, len.saturating_sub(most)])?;
        let bytes = allocate(len.min(most))?;
        self.fill(bytes)?;
        Ok(bytes)
    }

    /// It is a directory.
    pub fn visit_regular_files(
        self,
        visit: &mut dyn FnMut(&CStr) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        const DT_REG: u8 = 8;
        let mut buffer = [0; 1024];
        loop {
            let len = call(SYS_GETDENTS64, [self.0, into(&mut buffer), buffer.len()])?;
            if len == 0 {
                return Ok(());
            }
            let mut entries = &buffer[..len];
            // Each is a `struct linux_dirent64`.
            while let Some((&[.., low, high, kind], name)) = entries.split_first_chunk::<19>() {
                if kind == DT_REG {
                    visit(CStr::from_bytes_until_nul(name).unwrap_or_default())?;
                }
                entries = &entries[u16::from_le_bytes([low, high]).into()..];
            }
        }
    }

    /// Its device and inode.
    pub fn identity(self) -> Result<[usize; 2], Errno> {
        let mut status = [0_usize; 18];
        call(SYS_FSTAT, [self.0, into(&mut status)]).map(|_| [status[0], status[1]])
    }

    /// Has a terminal pass every byte on as it is.
    pub fn make_raw(self) -> Result<(), Errno> {
        const TCSETS: usize = 0x5402;
        const CS8_CREAD_CLOCAL_B38400: u32 = 0o4277;
        // Four words of flags, and then the control characters, of which VMIN is 1.
        let settings = [0, 0, CS8_CREAD_CLOCAL_B38400, 0, 0, 1 << 24, 0, 0, 0];
        call(SYS_IOCTL, [self.0, TCSETS, from(&settings)]).map(drop)
    }

    /// It is `/dev/urandom`, and nothing that follows is to be foreseen without the seed.
    pub fn reseed(self, seed: &[u8; SEED_LEN]) -> Result<(), Errno> {
        const RNDADDENTROPY: usize = 0x4008_5203;
        const RNDRESEEDCRNG: usize = 0x5207;
        #[repr(C)]
        struct PoolInfo {
            bits: u32,
            len: u32,
            bytes: [u8; SEED_LEN],
        }
        call(
            SYS_IOCTL,
            [self.0, RNDADDENTROPY, from(&PoolInfo { bits: 256, len: 32, bytes: *seed })],
        )?;
        call(SYS_IOCTL, [self.0, RNDRESEEDCRNG]).map(drop)
    }

    pub fn load_module(self) -> Result<(), Errno> {
        call(SYS_FINIT_MODULE, [self.0, from(c"")]).map(drop)
    }

    pub fn close(self) {
        let _ = call(SYS_CLOSE, [self.0]);
    }
}

/// Which of them are ready.
pub fn poll<const N: usize>(
    interests: [Option<(Fd, u16)>; N],
    may_wait: bool,
) -> Result<[bool; N], Errno> {
    // A `struct pollfd` in each word.
    let word = |(fd, events): (Fd, u16)| fd.0 | usize::from(events) << 32;
    let mut entries = interests.map(|interest| interest.map_or(u32::MAX as usize, word));
    call(SYS_POLL, [into(&mut entries), N, if may_wait { usize::MAX } else { 0 }])?;
    Ok(entries.map(|entry| entry >> 48 != 0))
}

/// Leaves the process with these descriptors alone, numbered from 0.
pub fn keep_only<const N: usize>(mut files: [Fd; N]) -> Result<(), Errno> {
    const F_DUPFD: usize = 0;
    for file in &mut files {
        *file = Fd(call(SYS_FCNTL, [file.0, F_DUPFD, N])?);
    }
    for (number, file) in files.into_iter().enumerate() {
        call(SYS_DUP2, [file.0, number])?;
    }
    call(SYS_CLOSE_RANGE, [N, u32::MAX as usize]).map(drop)
}

/// Zeros that are never freed.
pub fn allocate(len: usize) -> Result<&'static mut [u8], Errno> {
    const READ_WRITE: usize = 3;
    const PRIVATE_ANONYMOUS: usize = 0x22;
    let start = call(SYS_MMAP, [0, len.max(1), READ_WRITE, PRIVATE_ANONYMOUS, usize::MAX])?;
    // SAFETY: it has just been mapped, and nothing else refers to it.
    Ok(unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(start), len) })
}

pub fn draw_seed() -> Result<[u8; SEED_LEN], Errno> {
    let mut seed = [0; SEED_LEN];
    call(SYS_GETRANDOM, [into(&mut seed), SEED_LEN, 0]).map(|_| seed)
}

/// Gives the child's pid, or `None` in the child, which has a session of its own and blocks no signal.
pub fn fork() -> Result<Option<usize>, Errno> {
    match call(SYS_FORK, [])? {
        0 => call(SYS_SETSID, []).and_then(|_| set_blocked(0)).map(|()| None),
        child => Ok(Some(child)),
    }
}

pub fn execute(path: &CStr, arguments: Strings, environment: Strings) -> Errno {
    let result = call(SYS_EXECVE, [from(path), arguments.address(), environment.address()]);
    result.err().unwrap_or(ENOEXEC)
}

/// A child that has ended, with the signal that killed it and its exit code.
pub fn reap() -> Option<(usize, [u8; 2])> {
    const WNOHANG: usize = 1;
    let mut status = [0_u8; 4];
    let pid = call(SYS_WAIT4, [usize::MAX, into(&mut status), WNOHANG]).ok()?;
    (pid != 0).then_some((pid, [status[0] & 0x7f, status[1]]))
}

pub fn await_child(pid: usize) -> Result<(), Errno> {
    call(SYS_WAIT4, [pid, 0, 0]).map(drop)
}

pub fn start_accounting(path: &CStr) -> Result<(), Errno> {
    call(SYS_ACCT, [from(path)]).map(drop)
}

pub fn kill(pid: usize, signal: u8) {
    let _ = call(SYS_KILL, [pid, signal.into()]);
}

fn set_blocked(set: u64) -> Result<(), Errno> {
    const SIG_SETMASK: usize = 2;
    call(SYS_RT_SIGPROCMASK, [SIG_SETMASK, from(&set), 0, size_of_val(&set)]).map(drop)
}

/// Leaves no core file.
pub fn die_of(signal: u8) -> ! {
    const RLIMIT_CORE: usize = 4;
    let _ = call(SYS_SETRLIMIT, [RLIMIT_CORE, from(&[0_usize; 2])]);
    let _ = call(SYS_RT_SIGACTION, [signal.into(), from(&[0_usize; 4]), 0, size_of::<u64>()]);
    let _ = call(SYS_GETPID, []).map(|pid| kill(pid, signal));
    let _ = set_blocked(!(1 << (signal - 1)));
    exit(128 + signal)
}

pub fn exit(code: u8) -> ! {
    loop {
        let _ = call(SYS_EXIT_GROUP, [code.into()]);
    }
}

pub fn die_with_parent() -> Result<(), Errno> {
    const PR_SET_PDEATHSIG: usize = 1;
    call(SYS_PRCTL, [PR_SET_PDEATHSIG, SIGKILL.into()]).map(drop)
}

/// Each word is a `struct sock_filter`.
pub fn install_filter(program: &[u64]) -> Result<(), Errno> {
    const PR_SET_SECCOMP: usize = 22;
    const PR_SET_NO_NEW_PRIVS: usize = 38;
    const SECCOMP_MODE_FILTER: usize = 2;
    let header = [program.len(), from(program)];
    call(SYS_PRCTL, [PR_SET_NO_NEW_PRIVS, 1])?;
    call(SYS_PRCTL, [PR_SET_SECCOMP, SECCOMP_MODE_FILTER, from(&header)]).map(drop)
}

pub fn working_directory() -> Result<&'static CStr, Errno> {
    const PATH_MAX: usize = 4096;
    let path = allocate(PATH_MAX)?;
    call(SYS_GETCWD, [into(path), PATH_MAX])?;
    Ok(CStr::from_bytes_until_nul(path).unwrap_or_default())
}

/// The running kernel's, such as `6.1.0`.
pub fn release() -> Result<&'static str, Errno> {
    const FIELD_LEN: usize = 65;
    let names = allocate(6 * FIELD_LEN)?;
    call(SYS_UNAME, [into(names)])?;
    let release = CStr::from_bytes_until_nul(&names[2 * FIELD_LEN..]).unwrap_or_default();
    Ok(release.to_str().unwrap_or_default())
}

/// The free bytes of a file system whose files can be executed.
pub fn room_for_code(path: &CStr) -> usize {
    const ST_RDONLY_NOEXEC: usize = 1 | 8;
    let mut status = [0_usize; 15];
    let _ = call(SYS_STATFS, [from(path), into(&mut status)]);
    let [_, block_size, _, _, available, _, _, _, _, _, flags, ..] = status;
    if flags & ST_RDONLY_NOEXEC == 0 { available.saturating_mul(block_size) } else { 0 }
}

pub fn change_directory(path: &CStr) -> Result<(), Errno> {
    call(SYS_CHDIR, [from(path)]).map(drop)
}

pub fn change_root(path: &CStr) -> Result<(), Errno> {
    call(SYS_CHROOT, [from(path)]).map(drop)
}

pub fn make_link(target: &CStr, path: &CStr) -> Result<(), Errno> {
    call(SYS_SYMLINK, [from(target), from(path)]).map(drop)
}

pub fn make_character_device(path: &CStr, major: usize, minor: usize) -> Result<(), Errno> {
    call(SYS_MKNOD, [from(path), 0o020_600, major << 8 | minor]).map(drop)
}

/// A call that needs the directory will say why there is none.
pub fn make_directory(path: &CStr) {
    let _ = call(SYS_MKDIR, [from(path), 0o755]);
}

pub fn open_to_all(path: &CStr) -> Result<(), Errno> {
    call(SYS_CHMOD, [from(path), 0o777]).map(drop)
}

/// Mounts a symbolic link itself over a file. Both paths are absolute.
pub fn bind_link(link: &CStr, at: &CStr) -> Result<(), Errno> {
    const OPEN_TREE_CLONE_NOFOLLOW: usize = 0x101;
    const MOVE_MOUNT_F_EMPTY_PATH: usize = 4;
    let tree = Fd(call(SYS_OPEN_TREE, [0, from(link), OPEN_TREE_CLONE_NOFOLLOW])?);
    call(SYS_MOVE_MOUNT, [tree.0, from(c""), 0, from(at), MOVE_MOUNT_F_EMPTY_PATH])
        .map(|_| tree.close())
}

/// Makes the directory if need be.
pub fn mount(
    source: &CStr,
    at: &CStr,
    kind: &CStr,
    flags: usize,
    data: &CStr,
) -> Result<(), Errno> {
    make_directory(at);
    call(SYS_MOUNT, [from(source), from(at), from(kind), flags, from(data)]).map(drop)
}

pub fn bring_up_loopback() -> Result<(), Errno> {
    const SIOCSIFFLAGS: usize = 0x8914;
    const AF_INET: usize = 2;
    const SOCK_DGRAM: usize = 2;
    const IFF_UP: u64 = 1;
    let socket = Fd(call(SYS_SOCKET, [AF_INET, SOCK_DGRAM | O_CLOEXEC])?);
    let request = [u64::from_le_bytes(*b"lo\0\0\0\0\0\0"), 0, IFF_UP, 0, 0];
    call(SYS_IOCTL, [socket.0, SIOCSIFFLAGS, from(&request)]).map(|_| socket.close())
}
