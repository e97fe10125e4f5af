//! The contexts of asynchronous I/O, each named by an address in its space.

use std::collections::{BTreeMap, VecDeque};

use hindsight_vmm::{SpaceId, UserAddr};

use crate::scheduler::WaitQueue;

/// `struct io_event`: the request's data, its address, its result, and a zero.
pub type Completion = [u64; 4];

#[derive(Default)]
pub struct IoContext {
    pub capacity: usize,
    pub completions: VecDeque<Completion>,
    pub sleepers: WaitQueue,
}

#[derive(Default)]
pub struct IoContexts(BTreeMap<(SpaceId, UserAddr), IoContext>);

impl IoContexts {
    pub fn create(&mut self, space: SpaceId, id: UserAddr, capacity: usize) {
        self.0.insert((space, id), IoContext { capacity, ..IoContext::default() });
    }

    pub fn get_mut(&mut self, space: SpaceId, id: UserAddr) -> Option<&mut IoContext> {
        self.0.get_mut(&(space, id))
    }

    pub fn remove(&mut self, space: SpaceId, id: UserAddr) -> Option<IoContext> {
        self.0.remove(&(space, id))
    }

    pub fn remove_all(&mut self, space: SpaceId) {
        self.0.retain(|&(owner, _), _| owner != space);
    }
}
