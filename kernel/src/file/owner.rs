//! `F_SETOWN` in a simulation, where a file can be given an owner but sends it no signals.

use std::rc::Weak;

use hindsight_vmm::Pid;

use crate::file::world_file::WorldFile;

#[derive(Clone, Copy)]
pub enum Owner {
    Thread(Pid),
    Process(Pid),
    Group(Pid),
}

#[derive(Default)]
pub struct FileOwners(Vec<(Weak<WorldFile>, Owner)>);

impl FileOwners {
    pub fn get(&self, file: &WorldFile) -> Option<Owner> {
        self.0.iter().find(|it| std::ptr::eq(it.0.as_ptr(), file)).map(|it| it.1)
    }

    pub fn set(&mut self, file: Weak<WorldFile>, owner: Option<Owner>) {
        self.0.retain(|it| it.0.strong_count() != 0 && !it.0.ptr_eq(&file));
        self.0.extend(owner.map(|owner| (file, owner)));
    }
}
