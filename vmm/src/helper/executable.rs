//! The file that a helper is started from.
//!
//! It is a memfd, unless `vm.memfd_noexec` forbids running one. Then it is an unnamed file on a file
//! system that allows programs.

use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::OnceLock;

use hindsight_cache::user_cache;
use rustix::fs::{MemfdFlags, Mode, OFlags, StatVfsMountFlags, memfd_create};
use rustix::io::Errno;

use crate::error::{Doing, VmmError};

const RUNTIME: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/runtime"));
const ACTION: &str = "start a helper process";

/// Its number is above those of the first descriptors, which the child replaces before it runs the file.
pub(super) fn open() -> Result<OwnedFd, VmmError> {
    let duplicate = |file| rustix::io::fcntl_dupfd_cloexec(file, 3).doing(ACTION);
    match memfd() {
        Ok(mut file) => {
            file.write_all(RUNTIME).doing(ACTION)?;
            duplicate(file.as_fd())
        }
        Err(Errno::ACCESS) => duplicate(on_disk().ok_or(VmmError::NoPlaceForHelper)?),
        Err(error) => Err(error).doing(ACTION),
    }
}

/// The file that helpers run from, if that cannot be a memfd. A sandbox must let it be executed.
pub fn helper_file() -> Option<BorrowedFd<'static>> {
    matches!(memfd(), Err(Errno::ACCESS)).then(on_disk).flatten()
}

fn memfd() -> Result<File, Errno> {
    let create = |flags| memfd_create("hindsight-guest", flags | MemfdFlags::CLOEXEC);
    // Linux before 6.3 does not know the flag, and lets every memfd run.
    match create(MemfdFlags::EXEC) {
        Err(Errno::INVAL) => create(MemfdFlags::empty()),
        result => result,
    }
    .map(File::from)
}

fn on_disk() -> Option<BorrowedFd<'static>> {
    static FILE: OnceLock<Option<File>> = OnceLock::new();
    let in_cache = || {
        let cache = user_cache()?;
        DirBuilder::new().recursive(true).mode(0o700).create(&cache).ok()?;
        write_unnamed(&cache).ok()
    };
    FILE.get_or_init(|| write_unnamed(&std::env::temp_dir()).ok().or_else(in_cache))
        .as_ref()
        .map(File::as_fd)
}

fn write_unnamed(directory: &Path) -> io::Result<File> {
    if rustix::fs::statvfs(directory)?.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(Errno::ACCESS.into());
    }
    let flags = OFlags::TMPFILE | OFlags::EXCL | OFlags::WRONLY | OFlags::CLOEXEC;
    let mut file = File::from(rustix::fs::open(directory, flags, Mode::empty())?);
    file.write_all(RUNTIME)?;
    // A guest executes it again after any change of user.
    rustix::fs::fchmod(&file, Mode::RUSR | Mode::XUSR | Mode::XGRP | Mode::XOTH)?;
    // A file that is open for writing cannot be executed.
    File::open(format!("/proc/self/fd/{}", file.as_raw_fd()))
}
