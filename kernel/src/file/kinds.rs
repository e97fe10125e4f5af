//! Which [`FileOps`](super::FileOps) a file gets when the kernel knows only what the world says of it.

use std::rc::Rc;

use crate::file::world_file::WorldFile;
use crate::file::{OpenFile, PlainFile};
use crate::procfs::file::ProcFile;
use crate::socket::file::Socket;
use crate::task::Task;
use crate::terminal::file::TerminalFile;
use crate::world::{Kind, Opened};

pub fn open_file(file: WorldFile) -> Rc<OpenFile> {
    match file.kind() {
        Kind::Socket => OpenFile::new(file, Socket::foreign(None)),
        _ if file.may_be_terminal() => OpenFile::new(file, TerminalFile),
        _ => OpenFile::new(file, PlainFile),
    }
}

/// The same for one that has been opened by name. `/proc` itself is real, but its listing is made up.
pub fn open_named(file: WorldFile) -> Rc<OpenFile> {
    match file.in_world_proc()
        && file.kind() == Kind::Directory
        && file
            .world_path()
            .is_ok_and(|it| it == b"/proc" || it.ends_with(b"/proc") && file.id().inode == 1)
    {
        true => OpenFile::new(file, ProcFile::new(b"/proc".to_vec())),
        false => open_file(file),
    }
}

impl Task<'_> {
    /// Takes ownership of a handle that the guest may be given a descriptor of.
    pub fn own(&self, opened: Opened) -> Rc<OpenFile> {
        open_file(self.world_file(opened))
    }
}
