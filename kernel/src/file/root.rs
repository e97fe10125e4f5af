//! The root directory of a guest that has called `chroot`, or has a mount namespace of its own.
//!
//! The world keeps the recorder's root, so all such a guest's paths are walked by the kernel. As on
//! Linux, that confines no one who holds a directory outside.

use super::OpenFile;
use super::Root;
use crate::task::Task;
use crate::world::Location;

impl Root {
    /// What the guest calls the world's `path`, if that lies inside.
    pub fn name_inside(&self, path: &[u8]) -> Option<Vec<u8>> {
        let root = self.directory.path().ok()?;
        match path.strip_prefix(root.strip_suffix(b"/").unwrap_or(&root))? {
            [] => Some(b"/".to_vec()),
            rest @ [b'/', ..] => Some(rest.to_vec()),
            _ => None,
        }
    }
}

impl Task<'_> {
    /// Whether the recorder's `/proc` is mounted under its root.
    pub fn sees_proc(&self) -> bool {
        self.files().root().is_none_or(|Root { directory }| {
            let at = Location { directory: Some(directory.handle()), path: b"proc", follow: false };
            self.world()
                .open(self.caller(), at, libc::O_PATH, 0)
                .is_ok_and(|opened| self.own(opened).in_proc())
        })
    }

    /// The absolute path by which the task knows the file, or `None` if that is outside its root.
    pub fn path_in_root(&self, file: &OpenFile, path: Vec<u8>) -> Option<Vec<u8>> {
        match self.files().root() {
            Some(root) if file.proc_path().is_none() => root.name_inside(&path),
            _ => Some(path),
        }
    }
}
