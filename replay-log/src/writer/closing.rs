//! Closes a file that has been written, and learns whether the writes were made.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::IntoRawFd;

impl super::Writer {
    /// Dropping a `File` ignores errors, but NFS and FUSE report a full disk or quota only here.
    ///
    /// Linux flushes at every close, so closing a `try_clone` checks a file that stays open.
    pub fn close_file(file: File) -> io::Result<()> {
        // SAFETY: the descriptor is ours, and is closed once: it is gone even after an error.
        match unsafe { libc::close(file.into_raw_fd()) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}
