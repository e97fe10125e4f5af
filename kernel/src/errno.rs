//! Linux's error numbers: ordinary answers to a guest, never failures of ours.

use std::{fmt, io};

use hindsight_abi::call::{int, is_error};
use hindsight_vmm::VmmError;

/// A positive Linux error number.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Errno(pub i32);

macro_rules! errnos {
    ($($name:ident)*) => {
        impl Errno {
            $(pub const $name: Self = Self(libc::$name);)*
        }
    };
}

errnos! {
    EPERM ENOENT ESRCH EINTR EIO ENXIO E2BIG ENOEXEC EBADF ECHILD EAGAIN ENOMEM EACCES EFAULT EBUSY
    EEXIST EXDEV ENODEV ENOTDIR EISDIR EINVAL ENFILE EMFILE ENOTTY ETXTBSY EFBIG ENOSPC ESPIPE EROFS
    EPIPE EDOM ERANGE EDEADLK ENAMETOOLONG ENOLCK ENOSYS ELOOP ENODATA EOVERFLOW ELIBBAD ENOTSOCK
    EMSGSIZE ENOPROTOOPT EPROTONOSUPPORT EOPNOTSUPP EAFNOSUPPORT ENOBUFS EISCONN ENOTCONN ETIMEDOUT
    ENOTEMPTY EADDRINUSE EADDRNOTAVAIL ECONNREFUSED ECONNRESET EDESTADDRREQ EHOSTUNREACH ENETUNREACH
    EPROTOTYPE EALREADY EINPROGRESS EIDRM ENOMSG
}

impl Errno {
    /// A signal interrupted the call: it starts again if the handler has `SA_RESTART`, and
    /// otherwise fails with `EINTR`. The guest never sees this number.
    pub const ERESTARTSYS: Self = Self(512);
    /// A signal interrupted the call, which starts again whatever the handler's flags.
    pub const ERESTARTNOINTR: Self = Self(513);

    /// Only a tracee has these two: it starts again unless a handler runs, or then goes on by `restart_syscall`.
    pub const ERESTARTNOHAND: Self = Self(514);
    pub const ERESTART_RESTARTBLOCK: Self = Self(516);

    pub fn is_restart(self) -> bool {
        matches!(
            self,
            Self::ERESTARTSYS
                | Self::ERESTARTNOINTR
                | Self::ERESTARTNOHAND
                | Self::ERESTART_RESTARTBLOCK
        )
    }

    pub fn of_result(result: u64) -> Option<Self> {
        is_error(result).then(|| Self(int(result.wrapping_neg())))
    }

    /// The value that a system call leaves in `rax`.
    pub fn as_result(self) -> u64 {
        (-i64::from(self.0)).cast_unsigned()
    }
}

/// The symbolic name of a positive error number, such as `ENOENT`.
pub fn errno_name(number: i32) -> Option<&'static str> {
    syscalls::Errno::new(number).name()
}

impl From<rustix::io::Errno> for Errno {
    fn from(error: rustix::io::Errno) -> Self {
        Self(error.raw_os_error())
    }
}

impl From<io::Error> for Errno {
    fn from(error: io::Error) -> Self {
        error.raw_os_error().map_or(Self::EIO, Self)
    }
}

/// The kernel turns this back into the same answer for the guest.
impl From<Errno> for VmmError {
    fn from(errno: Errno) -> Self {
        Self::Refused(io::Error::from_raw_os_error(errno.0))
    }
}

/// For a step that has no way to fail but with an answer. If the machine is broken, the next one finds that.
impl From<VmmError> for Errno {
    fn from(error: VmmError) -> Self {
        if let VmmError::Refused(cause) = error { cause.into() } else { Self::EIO }
    }
}

impl fmt::Debug for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match errno_name(self.0) {
            Some(name) => f.write_str(name),
            None => write!(f, "errno {}", self.0),
        }
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match syscalls::Errno::new(self.0).description() {
            Some(description) => f.write_str(description),
            None => write!(f, "error {}", self.0),
        }
    }
}

impl std::error::Error for Errno {}
