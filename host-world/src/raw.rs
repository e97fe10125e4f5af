//! System calls of the host that take the guest's flags and structures as they are.

use std::ffi::CString;
use std::os::fd::BorrowedFd;
use std::ptr;

use rustix::time::Timespec;

use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, Handle, Interest, Location};

/// Something that fits an argument register.
pub trait Word {
    fn word(self) -> usize;
}

macro_rules! words {
    ($($integer:ty),*) => {$(
        impl Word for $integer {
            #[allow(clippy::cast_possible_truncation, clippy::cast_sign_loss)]
            fn word(self) -> usize {
                self as usize
            }
        }
    )*};
}
words!(i32, u32, i64, u64, usize);

impl Word for Handle {
    fn word(self) -> usize {
        self.0.word()
    }
}

impl<T> Word for *const T {
    fn word(self) -> usize {
        self.expose_provenance()
    }
}

impl<T> Word for *mut T {
    fn word(self) -> usize {
        self.expose_provenance()
    }
}

/// Makes the call `libc::$number`. Pointers must be valid for whatever that call does with them.
macro_rules! syscall {
    ($number:ident $(, $argument:expr)*) => {
        $crate::raw::call(
            libc::$number,
            [$($crate::raw::Word::word($argument)),*],
        )
    };
}
pub(super) use syscall;

/// # Safety
///
/// Arguments that the call takes as pointers must be valid for its reads and writes.
pub unsafe fn call<const N: usize>(
    number: libc::c_long,
    arguments: [usize; N],
) -> ErrnoResult<usize> {
    let [a, b, c, d, e, f] = std::array::from_fn(|i| arguments.get(i).copied().unwrap_or(0));
    // SAFETY: the caller vouches for the arguments.
    let result = unsafe { libc::syscall(number, a, b, c, d, e, f) };
    usize::try_from(result).map_err(|_| last_errno())
}

pub fn last_errno() -> Errno {
    std::io::Error::last_os_error().into()
}

/// Turns what rustix returns into an answer.
pub fn answer<T>(result: rustix::io::Result<T>) -> ErrnoResult<T> {
    result.map_err(Errno::from)
}

/// The handle that a call returned.
pub fn handle(result: usize) -> Handle {
    Handle(i32::try_from(result).expect("descriptors are ints"))
}

pub fn fd(handle: &Handle) -> BorrowedFd<'_> {
    // SAFETY: the kernel uses a handle only between receiving it and closing it.
    unsafe { BorrowedFd::borrow_raw(handle.0) }
}

pub fn c_string(bytes: impl Into<Vec<u8>>) -> ErrnoResult<CString> {
    CString::new(bytes).map_err(|_| Errno::EINVAL)
}

/// The magic link that leads to the file behind `handle`.
pub fn link_to(handle: Handle) -> String {
    format!("/proc/self/fd/{}", handle.0)
}

/// A location in the form that the `*at` calls take.
pub struct At {
    pub directory: Handle,
    pub path: CString,
    pub follow: bool,
}

impl At {
    /// For calls that have `AT_EMPTY_PATH`.
    pub fn new(at: Location) -> ErrnoResult<Self> {
        let directory = at.directory.unwrap_or(Handle(libc::AT_FDCWD));
        Ok(Self { directory, path: c_string(at.path)?, follow: at.follow })
    }

    /// For calls that need a path even to name an open file.
    pub fn named(at: Location) -> ErrnoResult<Self> {
        if at.path.is_empty() { Self::absolute(at) } else { Self::new(at) }
    }

    /// For calls that take no directory.
    pub fn absolute(at: Location) -> ErrnoResult<Self> {
        let path = match (at.directory, at.path) {
            (Some(file), []) => link_to(file).into_bytes(),
            (None, path) | (_, path @ [b'/', ..]) => path.to_vec(),
            (Some(directory), path) => [link_to(directory).as_bytes(), b"/", path].concat(),
        };
        let follow = at.follow || at.path.is_empty();
        Ok(Self { directory: Handle(libc::AT_FDCWD), path: c_string(path)?, follow })
    }

    pub fn flags(&self) -> i32 {
        let empty = if self.path.is_empty() { libc::AT_EMPTY_PATH } else { 0 };
        empty | if self.follow { 0 } else { libc::AT_SYMLINK_NOFOLLOW }
    }
}

/// Fills in what is ready. A signal ends the wait with nothing ready.
pub fn poll(interests: &mut [Interest], mut timeout: Option<Timespec>) {
    let timeout = timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
    // SAFETY: `Interest` is laid out as `struct pollfd`, and the timeout is null or live.
    let result = unsafe { syscall!(SYS_ppoll, interests.as_mut_ptr(), interests.len(), timeout) };
    if result.is_err() {
        interests.iter_mut().for_each(|interest| interest.ready = 0);
    }
}

/// Whether `handle` has one of `events`, an error or a hang-up right now.
pub fn is_ready(handle: Handle, events: i16) -> bool {
    let mut interest = [Interest::new(handle, events)];
    poll(&mut interest, Some(Timespec::default()));
    interest[0].ready != 0
}

pub fn status_flags(handle: Handle) -> ErrnoResult<i32> {
    answer(rustix::fs::fcntl_getfl(fd(&handle))).map(|flags| flags.bits().cast_signed())
}

pub fn set_status_flags(handle: Handle, flags: i32) -> ErrnoResult<()> {
    let flags = rustix::fs::OFlags::from_bits_retain(flags.cast_unsigned());
    answer(rustix::fs::fcntl_setfl(fd(&handle), flags))
}

pub fn close(handle: Handle) -> ErrnoResult<()> {
    // SAFETY: the handle's owner is giving it up.
    unsafe { syscall!(SYS_close, handle) }.map(drop)
}
