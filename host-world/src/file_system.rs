//! The host's file system.

use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd};

use rustix::fs::{AtFlags, Mode, RenameFlags, XattrFlags};
use zerocopy::FromZeros;

use super::HostWorld;
use super::raw::{self, At, answer, c_string, syscall};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{
    Caller, Change, Contents, Descriptors, ErrnoResult, FileSystem, Handle, Kind, Location,
    NewEntry, Opened, Stat, Statx,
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

fn set_mode(at: Location, mode: u32) -> ErrnoResult<()> {
    if (!at.follow || at.path.is_empty()) && stat(at)?.kind() == Kind::Symlink {
        return Err(Errno::EOPNOTSUPP);
    }
    let at = At::named(at)?;
    // SAFETY: the path is a C string.
    unsafe { syscall!(SYS_fchmodat, at.directory, at.path.as_ptr(), mode) }.map(drop)
}

fn change(at: Location, change: Change) -> ErrnoResult<()> {
    match change {
        Change::Mode(mode) => set_mode(at, mode),
        Change::Owner { uid, gid } => {
            let at = At::new(at)?;
            // SAFETY: the path is a C string.
            unsafe { syscall!(SYS_fchownat, at.directory, at.path.as_ptr(), uid, gid, at.flags()) }
                .map(drop)
        }
        Change::Times(times) => {
            let at = At::named(at)?;
            let (path, times) = (at.path.as_ptr(), times.as_ptr());
            // SAFETY: the path is a C string, and the times are two `struct timespec`.
            unsafe { syscall!(SYS_utimensat, at.directory, path, times, at.flags()) }.map(drop)
        }
        Change::Length(len) => {
            let at = At::absolute(at)?;
            // SAFETY: the path is a C string.
            unsafe { syscall!(SYS_truncate, at.path.as_ptr(), len) }.map(drop)
        }
        Change::SetAttribute { name, value, flags } => {
            let (at, flags) = (At::absolute(at)?, XattrFlags::from_bits_retain(flags));
            let set = if at.follow { rustix::fs::setxattr } else { rustix::fs::lsetxattr };
            answer(set(&at.path, name, value, flags))
        }
        Change::RemoveAttribute { name } => {
            let at = At::absolute(at)?;
            let remove = if at.follow { rustix::fs::removexattr } else { rustix::fs::lremovexattr };
            answer(remove(&at.path, name))
        }
    }
}

fn create(at: &At, entry: NewEntry) -> ErrnoResult<()> {
    let (directory, path) = (raw::fd(&at.directory), &at.path);
    match entry {
        NewEntry::Directory { mode } => {
            answer(rustix::fs::mkdirat(directory, path, Mode::from_bits_retain(mode)))
        }
        NewEntry::Node { mode, device } => {
            // SAFETY: the path is a C string.
            unsafe { syscall!(SYS_mknodat, at.directory, path.as_ptr(), mode, device) }.map(drop)
        }
        NewEntry::Symlink { target } => answer(rustix::fs::symlinkat(target, directory, path)),
        NewEntry::Link { to } => {
            let to = At::named(to)?;
            let flags = if to.follow { AtFlags::SYMLINK_FOLLOW } else { AtFlags::empty() };
            answer(rustix::fs::linkat(raw::fd(&to.directory), &to.path, directory, path, flags))
        }
    }
}

impl FileSystem for HostWorld {
    fn open(&self, who: Caller, at: Location, flags: i32, mode: u32) -> ErrnoResult<Opened> {
        let at = At::named(at)?;
        // The kernel decides whose controlling terminal a file becomes.
        let call = || open(&at, flags | libc::O_NONBLOCK | libc::O_NOCTTY, mode);
        let creates = flags & libc::O_CREAT != 0 || flags & libc::O_TMPFILE == libc::O_TMPFILE;
        let handle = if creates {
            self.switcher.creating(who, call)
        } else {
            self.switcher.as_caller(who, call)
        }?;
        self.table.add_opened(handle, flags, libc::O_NONBLOCK | libc::O_NOFOLLOW)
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

    fn create(&self, who: Caller, at: Location, entry: NewEntry) -> ErrnoResult<()> {
        let at = At::named(at)?;
        self.switcher.creating(who, || create(&at, entry))
    }

    fn rename(&self, who: Caller, from: Location, to: Location, flags: u32) -> ErrnoResult<()> {
        let (from, to) = (At::named(from)?, At::named(to)?);
        let (from_directory, to_directory) = (raw::fd(&from.directory), raw::fd(&to.directory));
        let flags = RenameFlags::from_bits_retain(flags);
        self.switcher.as_caller(who, || {
            answer(rustix::fs::renameat_with(
                from_directory,
                &from.path,
                to_directory,
                &to.path,
                flags,
            ))
        })
    }

    fn remove(&self, who: Caller, at: Location, directory: bool) -> ErrnoResult<()> {
        let at = At::named(at)?;
        let flags = if directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
        let call = || answer(rustix::fs::unlinkat(raw::fd(&at.directory), &at.path, flags));
        self.switcher.as_caller(who, call)
    }

    fn change(&self, who: Caller, at: Location, what: Change) -> ErrnoResult<()> {
        self.switcher.as_caller(who, || change(at, what))
    }

    fn attribute(
        &self,
        who: Caller,
        at: Location,
        name: Option<&[u8]>,
        buf: &mut [u8],
    ) -> ErrnoResult<usize> {
        let (at, name) = (At::absolute(at)?, name.map(c_string).transpose()?);
        let (path, start, len) = (at.path.as_ptr(), buf.as_mut_ptr(), buf.len());
        // SAFETY: the path and the name are C strings, and at most `len` bytes go to `start`.
        self.switcher.as_caller(who, || unsafe {
            match (&name, at.follow) {
                (Some(name), true) => syscall!(SYS_getxattr, path, name.as_ptr(), start, len),
                (Some(name), false) => syscall!(SYS_lgetxattr, path, name.as_ptr(), start, len),
                (None, true) => syscall!(SYS_listxattr, path, start, len),
                (None, false) => syscall!(SYS_llistxattr, path, start, len),
            }
        })
    }

    fn add_watch(&self, who: Caller, inotify: Handle, at: Location, mask: u32) -> ErrnoResult<i32> {
        let at = At::absolute(at)?;
        let mask = mask & !libc::IN_DONT_FOLLOW | if at.follow { 0 } else { libc::IN_DONT_FOLLOW };
        let mask = rustix::fs::inotify::WatchFlags::from_bits_retain(mask);
        let call = || answer(rustix::fs::inotify::add_watch(raw::fd(&inotify), &at.path, mask));
        self.switcher.as_caller(who, call)
    }

    fn remove_watch(&self, inotify: Handle, watch: i32) -> ErrnoResult<()> {
        answer(rustix::fs::inotify::remove_watch(raw::fd(&inotify), watch))
    }

    fn sync_all(&self) {
        rustix::fs::sync();
    }
}
