//! What the kernel is told of a descriptor that the recorder has got.

use hindsight_kernel::world::{ErrnoResult, FileId, Handle, Kind, Opened};

use super::HostWorld;
use super::raw::{self, answer};

impl HostWorld {
    /// Closes the handle if it cannot be described.
    pub(super) fn describe(&self, handle: Handle) -> ErrnoResult<Opened> {
        let found = answer(rustix::fs::fstat(raw::fd(&handle)))
            .and_then(|stat| Ok((stat, raw::status_flags(handle)?)));
        let (stat, flags) = found.inspect_err(|_| _ = raw::close(handle))?;
        Ok(Opened {
            handle,
            kind: Kind::of_mode(stat.st_mode),
            id: FileId { device: stat.st_dev, inode: stat.st_ino },
            special_device: stat.st_rdev,
            flags,
            in_proc: stat.st_dev == self.proc_device,
            stream: None,
        })
    }

    /// The same for one that was opened with `O_NONBLOCK`, which it keeps only if `flags` have that too.
    pub(super) fn describe_opened(&self, handle: Handle, flags: i32) -> ErrnoResult<Opened> {
        let opened = self.describe(handle)?;
        if flags & (libc::O_NONBLOCK | libc::O_PATH) == 0 {
            raw::set_status_flags(handle, opened.flags & !libc::O_NONBLOCK)
                .inspect_err(|_| _ = raw::close(handle))?;
        }
        Ok(Opened { flags, ..opened })
    }
}
