//! Open files and descriptor tables: what each guest process holds of the world.

pub mod blocking;
pub mod buffers;
pub mod locks;
mod open_file;
pub mod owner;
mod passed_outputs;
pub mod path;
pub mod proc;
mod proc_node;
mod root;
pub mod sink;
mod table;
mod task;
pub mod unix;

use std::cell::RefCell;
use std::rc::Rc;

pub use self::open_file::{OWN_TERMINAL, OpenFile};
pub use self::proc_node::ProcNode;
pub use self::root::Root;
pub use self::table::FdTable;
use crate::errno::Errno;
pub use crate::world::{Contents, FileId, FileVersion, Kind};
use crate::world::{Location, World};

/// A thread's descriptors, directories and umask. Other threads, of any process, may share the
/// first or the rest.
pub struct Files {
    pub table: FdTable,
    context: Rc<RefCell<Context>>,
}

#[derive(Clone)]
struct Context {
    cwd: Rc<OpenFile>,
    root: Option<Root>,
    umask: u32,
}

impl Files {
    /// What the first process starts with.
    pub fn inherit(world: &Rc<dyn World>) -> Result<Self, Errno> {
        let mut table = FdTable::default();
        for (fd, opened) in world.take_inherited() {
            table.replace(fd, Rc::new(OpenFile::foreign(world, opened)), false);
        }
        let inherited = world.inherited();
        let who = inherited.caller();
        // Unlike `.`, this needs no right to search the directory.
        let cwd = world.open(who, Location::new(b"/proc/self/cwd"), libc::O_PATH, 0)?;
        let context =
            Context { cwd: Rc::new(OpenFile::new(world, cwd)), root: None, umask: inherited.umask };
        Ok(Self { table, context: Rc::new(RefCell::new(context)) })
    }

    /// What a new thread gets: each part is shared or copied.
    pub fn for_clone(&self, share_table: bool, share_context: bool) -> Self {
        let mut files = Self { table: self.table.share(), context: Rc::clone(&self.context) };
        files.unshare(!share_table, !share_context);
        files
    }

    /// Takes copies of the parts that are named, if others share them.
    pub fn unshare(&mut self, table: bool, context: bool) {
        if table {
            self.table.unshare();
        }
        if context {
            Rc::make_mut(&mut self.context);
        }
    }

    pub fn cwd(&self) -> Rc<OpenFile> {
        Rc::clone(&self.context.borrow().cwd)
    }

    pub fn set_cwd(&mut self, directory: Rc<OpenFile>) {
        self.context.borrow_mut().cwd = directory;
    }

    pub fn root(&self) -> Option<Root> {
        self.context.borrow().root.clone()
    }

    pub fn set_root(&mut self, root: Root) {
        self.context.borrow_mut().root = Some(root);
    }

    pub fn umask(&self) -> u32 {
        self.context.borrow().umask
    }

    /// Gives the old one.
    pub fn set_umask(&mut self, umask: u32) -> u32 {
        std::mem::replace(&mut self.context.borrow_mut().umask, umask)
    }
}
