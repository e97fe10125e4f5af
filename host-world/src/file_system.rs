//! The host's file system.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use zerocopy::FromZeros;

use super::HostWorld;
use super::raw::{self, At, answer, syscall};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{
    Caller, Contents, Descriptors, ErrnoResult, FileSystem, Handle, Kind, Location, Opened, Stat,
    Statx,
};

fn open(at: &At, flags: i32, mode: u32) -> ErrnoResult<Handle> {
    let flags = flags | libc::O_CLOEXEC | if at.follow { 0 } else { libc::O_NOFOLLOW };
    // SAFETY: the path is a C string.
    unsafe { syscall!(SYS_openat, at.directory, at.path.as_ptr(), flags, mode) }.map(raw::handle)
}

/// Opens a file for the world's own use.
fn open_owned(at: Location, flags: i32) -> ErrnoResult<File> {
    let handle = open(&At::named(at)?, flags, 0)?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { File::from_raw_fd(handle.0) })
}

fn handle_of(file: &File) -> Handle {
    Handle(file.as_raw_fd())
}

pub fn stat(at: Location) -> ErrnoResult<Stat> {
    let (at, mut stat) = (At::new(at)?, Stat::default());
    // SAFETY: the path is a C string, and `Stat` is the kernel's `struct stat`.
    unsafe { syscall!(SYS_newfstatat, at.directory, at.path.as_ptr(), &raw mut stat, at.flags()) }?;
    Ok(stat)
}

fn effective_access(at: &At, mode: u32) -> ErrnoResult<()> {
    let flags = at.flags() | libc::AT_EACCESS;
    // SAFETY: the path is a C string. libc stands in for `faccessat2` where Linux lacks it.
    let result =
        unsafe { libc::faccessat(at.directory.0, at.path.as_ptr(), mode.cast_signed(), flags) };
    if result == 0 { Ok(()) } else { Err(raw::last_errno()) }
}

impl FileSystem for HostWorld {
    fn open(&self, who: Caller, at: Location, flags: i32, mode: u32) -> ErrnoResult<Opened> {
        let at = At::named(at)?;
        // The kernel decides whose controlling terminal a file becomes.
        // Guests create their own files.
        let host_flags = flags & !libc::O_CREAT | libc::O_NONBLOCK | libc::O_NOCTTY;
        let call = || open(&at, host_flags, mode);
        self.describe_opened(self.switcher.as_caller(who, call)?, flags)
    }

    fn open_executable(&self, who: Caller, at: Location) -> ErrnoResult<Contents> {
        let found = self.switcher.as_caller(who, || {
            let found = open_owned(at, libc::O_PATH)?;
            let at = Location::of(handle_of(&found));
            match stat(at)?.kind() {
                Kind::Regular => effective_access(&At::named(at)?, libc::X_OK.cast_unsigned())?,
                Kind::Symlink => return Err(Errno::ELOOP),
                _ => return Err(Errno::EACCES),
            }
            Ok(found)
        })?;
        // Executing needs no read permission, so the recorder reads in its own name.
        let file = open_owned(Location::of(handle_of(&found)), libc::O_RDONLY)?;
        self.contents(handle_of(&file))
    }

    fn stat(&self, who: Caller, at: Location) -> ErrnoResult<Stat> {
        if at.path.is_empty() { stat(at) } else { self.switcher.as_caller(who, || stat(at)) }
    }

    fn statx(&self, who: Caller, at: Location, flags: i32, mask: u32) -> ErrnoResult<Statx> {
        let (at, mut statx) = (At::new(at)?, Statx::new_zeroed());
        let (path, flags) = (at.path.as_ptr(), at.flags() | flags);
        // SAFETY: the path is a C string, and `Statx` is as long as `struct statx`.
        let call =
            || unsafe { syscall!(SYS_statx, at.directory, path, flags, mask, &raw mut statx) };
        self.switcher.as_caller(who, call)?;
        Ok(statx)
    }

    fn statfs(&self, who: Caller, at: Location) -> ErrnoResult<[u8; 120]> {
        let (at, mut statfs) = (At::absolute(at)?, [0; 120]);
        // SAFETY: the path is a C string, and the buffer is as long as `struct statfs`.
        let call = || unsafe { syscall!(SYS_statfs, at.path.as_ptr(), statfs.as_mut_ptr()) };
        self.switcher.as_caller(who, call)?;
        Ok(statfs)
    }

    fn access(&self, who: Caller, at: Location, mode: u32) -> ErrnoResult<()> {
        let at = At::named(at)?;
        self.switcher.as_caller(who, || effective_access(&at, mode))
    }

    fn read_link(&self, who: Caller, at: Location) -> ErrnoResult<Vec<u8>> {
        let at = At::new(at)?;
        let call = || answer(rustix::fs::readlinkat(raw::fd(&at.directory), &at.path, Vec::new()));
        Ok(self.switcher.as_caller(who, call)?.into_bytes())
    }
}
