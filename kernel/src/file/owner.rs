//! `F_SETOWN`: which guests get a file's `SIGIO` and `SIGURG`.
//!
//! To the world the owner is always the recorder, which passes the signals on.

use std::rc::Weak;

use hindsight_vmm::Pid;

use crate::file::world_file::WorldFile;
use crate::signal::{SigInfo, Signal};
use crate::world::{Handle, Kind};

#[derive(Clone, Copy)]
pub enum Owner {
    Thread(Pid),
    Process(Pid),
    Group(Pid),
}

#[derive(Default)]
pub struct FileOwners(Vec<OwnedFile>);

struct OwnedFile {
    file: Weak<WorldFile>,
    /// The descriptor through which it got its owner.
    fd: i32,
    owner: Owner,
}

impl FileOwners {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, file: &WorldFile) -> Option<Owner> {
        self.0.iter().find(|it| std::ptr::eq(it.file.as_ptr(), file)).map(|it| it.owner)
    }

    /// `fd` is the descriptor that the file's signals will name.
    pub fn set(&mut self, file: Weak<WorldFile>, fd: i32, owner: Option<Owner>) {
        self.0.retain(|it| it.file.strong_count() != 0 && !it.file.ptr_eq(&file));
        self.0.extend(owner.map(|owner| OwnedFile { file, fd, owner }));
    }

    /// The descriptor and the owner of each file that may have caused a signal from outside.
    pub fn causes(&self, signal: Signal, info: SigInfo) -> Vec<(i32, Owner)> {
        let is_cause = |file: &WorldFile| match (info.descriptor(), signal) {
            (Some(handle), _) => file.handle() == Handle(handle),
            _ if info.code != libc::SI_KERNEL => false,
            // These two name no file, so any that might have caused them counts.
            (None, Signal::SIGIO) if file.kind() == Kind::Directory => true,
            (None, Signal::SIGIO) => file.is_async(),
            (None, Signal::SIGURG) => file.has_events(libc::POLLPRI),
            (None, _) => false,
        };
        let mut causes: Vec<_> = self
            .0
            .iter()
            .filter_map(|it| {
                Some((it.file.upgrade().filter(|file| is_cause(file))?, it.fd, it.owner))
            })
            .collect();
        if causes.iter().any(|(file, ..)| file.has_events(libc::POLLIN)) {
            causes.retain(|(file, ..)| file.has_events(libc::POLLIN | libc::POLLPRI));
        }
        causes.into_iter().map(|(_, fd, owner)| (fd, owner)).collect()
    }
}
