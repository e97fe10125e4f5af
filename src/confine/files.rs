//! A Landlock ruleset that refuses to execute any file, or to change those that are not named.
//!
//! Helpers run from a memfd, which is in no file system and so outside Landlock: see landlock(7).
//! Where no memfd may run, they have a file, which is the one exception.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::path::PathBuf;

use libc::{
    SYS_landlock_add_rule, SYS_landlock_create_ruleset, SYS_landlock_restrict_self, syscall,
};
use rustix::fs::{Mode, OFlags};

const CREATE_RULESET_VERSION: u32 = 1;
const RULE_PATH_BENEATH: u32 = 1;

const EXECUTE: u64 = 1 << 0;
const WRITE_FILE: u64 = 1 << 1;
const REMOVE: u64 = 1 << 4 | 1 << 5;
const MAKE_DIRECTORY_OR_FILE: u64 = 1 << 7 | 1 << 8;
/// Devices, sockets, pipes and symbolic links.
const MAKE_SPECIAL: u64 = 1 << 6 | 0xf << 9;
const TRUNCATE: u64 = 1 << 14;
const FIRST_VERSION_WITH_TRUNCATE: i64 = 3;

#[repr(C, packed)]
struct PathBeneath {
    allowed: u64,
    parent: RawFd,
}

fn checked(result: i64) -> io::Result<i64> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// `None` where the kernel lacks Landlock, or a container withholds it.
pub fn version() -> Option<i64> {
    // SAFETY: with this flag, the call reads no memory.
    checked(unsafe { syscall(SYS_landlock_create_ruleset, 0usize, 0usize, CREATE_RULESET_VERSION) })
        .ok()
}

pub fn restrict(writable: &[PathBuf]) -> io::Result<()> {
    let Some(version) = version() else { return Ok(()) };
    let write = WRITE_FILE | if version >= FIRST_VERSION_WITH_TRUNCATE { TRUNCATE } else { 0 };
    let change = write | REMOVE | MAKE_DIRECTORY_OR_FILE;
    let handled = change | MAKE_SPECIAL | EXECUTE;
    // SAFETY: the kernel reads the first field of `struct landlock_ruleset_attr`, which this is.
    let ruleset = checked(unsafe {
        syscall(SYS_landlock_create_ruleset, &raw const handled, size_of_val(&handled), 0)
    })?;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let ruleset = unsafe { OwnedFd::from_raw_fd(ruleset.try_into().map_err(io::Error::other)?) };
    let allow = |allowed: u64, parent: RawFd| {
        let rule = PathBeneath { allowed, parent };
        // SAFETY: the kernel reads a `struct landlock_path_beneath_attr`, which this is.
        checked(unsafe {
            syscall(
                SYS_landlock_add_rule,
                ruleset.as_raw_fd(),
                RULE_PATH_BENEATH,
                &raw const rule,
                0,
            )
        })
    };
    for path in writable {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let Ok(parent) = rustix::fs::open(path, flags, Mode::empty()) else { continue };
        allow(if path.is_dir() { change } else { write }, parent.as_raw_fd())?;
    }
    if let Some(file) = hindsight_vmm::helper_file() {
        allow(EXECUTE, file.as_raw_fd())?;
    }
    // SAFETY: the call reads no memory.
    checked(unsafe { syscall(SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) }).map(drop)
}
