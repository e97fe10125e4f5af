//! Catching the lines that guests write to certain files, even if one then truncates or overwrites another's.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::description::Description;

#[derive(Default)]
pub struct Tap {
    paths: Vec<PathBuf>,
    /// What each open file has of a line.
    begun: RefCell<BTreeMap<u64, Vec<u8>>>,
    pub lines: RefCell<Vec<Vec<u8>>>,
}

impl Tap {
    pub fn new(paths: Vec<PathBuf>) -> Self {
        Self { paths, ..Self::default() }
    }

    /// `is_at` says whether a path leads to the file.
    pub fn see(&self, file: &Description, bytes: &[u8], is_at: impl Fn(&Path) -> bool) {
        let is_named = |path: &&PathBuf| {
            path.file_name() == Some(OsStr::from_bytes(&file.inode.place.borrow().1))
        };
        if !self.paths.iter().filter(is_named).any(|path| is_at(path)) {
            return;
        }
        let mut begun = self.begun.borrow_mut();
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            begun.entry(file.number).or_default().extend(part);
            if part.ends_with(b"\n") {
                self.lines.borrow_mut().extend(begun.remove(&file.number));
            }
        }
    }
}
