//! The root directory of a guest that has called `chroot`.
//!
//! The world keeps the recorder's root, so all such a guest's paths are walked by the kernel. As on
//! Linux, that confines no one who holds a directory outside.

use super::Root;
use std::rc::Rc;

use super::OpenFile;
use crate::task::Task;
use crate::world::Location;

impl Root {
    pub fn new(task: &Task, directory: Rc<OpenFile>) -> Self {
        let at = Location { directory: Some(directory.handle()), path: b"proc", follow: false };
        let proc = task.world().open(task.caller(), at, libc::O_PATH, 0);
        Self { has_proc: proc.is_ok_and(|opened| task.own(opened).in_proc()), directory }
    }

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
    /// The absolute path by which the task knows the file, or `None` if that is outside its root.
    pub fn path_in_root(&self, file: &OpenFile, path: Vec<u8>) -> Option<Vec<u8>> {
        match self.files().root() {
            Some(root) if file.proc_path().is_none() => root.name_inside(&path),
            _ => Some(path),
        }
    }
}
