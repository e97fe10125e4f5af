//! What a thread holds of the file system: its descriptors, its directories and its umask.

use std::cell::RefCell;
use std::rc::Rc;

use super::open_file::OpenFile;
use super::table::FdTable;

#[derive(Clone)]
pub struct Root {
    pub directory: Rc<OpenFile>,
}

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
    pub fn new(table: FdTable, cwd: Rc<OpenFile>, umask: u32) -> Self {
        Self { table, context: Rc::new(RefCell::new(Context { cwd, root: None, umask })) }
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

    pub fn shares_context(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.context, &other.context)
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
