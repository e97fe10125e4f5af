//! Opening a file by a path that may hold any link.
//!
//! The first process has the recorder's id, so to the host a link into its part of `/proc` leads to the recorder's own
//! files. Only the kernel can follow one.

use hindsight_abi::call::{Arg, Shape, is_doubtful_open, is_error};

use crate::linux::{self, syscall};

const SYS_READLINKAT: u64 = 267;
const ENOENT: u64 = 2;
const O_CREAT: u64 = 0o100;
const O_TMPFILE: u64 = 0o2000_0000;
const O_PATH: u64 = 0o1000_0000;
const O_NOCTTY: u64 = 0o400;
const O_ASYNC: u64 = 0o20000;
const F_SETFL: u64 = 4;
const RESOLVE_NO_MAGICLINKS: u64 = 2;

/// An `open` or an `openat`, as `openat2` takes it.
pub struct Open {
    directory: u64,
    path: u64,
    how: [u64; 3],
    /// The guest's flags, if it has not asked for the `O_NONBLOCK` in ours.
    blocking_flags: Option<u64>,
}

impl Open {
    /// One that `is_pinned` must not wait for the holder of a lease, who may be a guest.
    pub fn of(shape: &Shape, args: &[u64; 6], is_pinned: bool) -> Option<Self> {
        let index = shape.position(Arg::OpenFlags).filter(|it| (1..=2).contains(it))?;
        let flags = args[index] & 0xffff_ffff;
        let flags = if flags & O_PATH == 0 { flags } else { flags & !O_NOCTTY };
        let mode = if flags & (O_CREAT | O_TMPFILE) == 0 { 0 } else { args[index + 1] & 0o7777 };
        let added = if is_pinned { linux::O_NONBLOCK & !flags } else { 0 };
        Some(Self {
            directory: if index == 2 { args[0] } else { linux::AT_FDCWD },
            path: args[index - 1],
            how: [flags | added, mode, RESOLVE_NO_MAGICLINKS],
            blocking_flags: (added != 0).then_some(flags),
        })
    }

    pub fn call(&self) -> (u64, [u64; 6]) {
        let how = self.how.as_ptr().expose_provenance() as u64;
        (linux::SYS_OPENAT2, [self.directory, self.path, how, size_of_val(&self.how) as u64, 0, 0])
    }

    /// Whether the kernel must try again. A link to a descriptor that the recorder lacks leads nowhere.
    pub fn is_doubtful(&self, result: u64) -> bool {
        let mut byte = 0_u8;
        let at = (&raw mut byte).expose_provenance() as u64;
        // SAFETY: it writes one byte.
        let is_link =
            || unsafe { !is_error(syscall(SYS_READLINKAT, [self.directory, self.path, at, 1])) };
        is_doubtful_open(result) || result == ENOENT.wrapping_neg() && is_link()
    }

    pub fn finish(&self, result: u64) {
        if let Some(flags) = self.blocking_flags.filter(|_| !is_error(result)) {
            // SAFETY: it changes no memory. `open` ignores `O_ASYNC`, so this must too.
            unsafe { syscall(linux::SYS_FCNTL, [result, F_SETFL, flags & !O_ASYNC]) };
        }
    }
}
