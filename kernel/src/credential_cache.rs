//! A speed hack: the recorder keeps a guest's credentials through a run of path lookups.
//!
//! To act for a guest that has changed its ids, the host's world takes those ids and gives them back,
//! which costs five system calls. Lookups come in runs, so the world may skip the way back after
//! one. Nothing that the recorder does in its own name may happen meanwhile. This module decides when
//! the world may keep the credentials, and nothing else in the kernel does.

use std::rc::Rc;

use hindsight_vmm::Recorder;

use crate::world::World;

pub struct CredentialCache {
    world: Rc<dyn World>,
}

impl CredentialCache {
    /// A digest reads the recorder's own files and can fall due in any event, so it flushes the cache.
    pub fn new(world: &Rc<dyn World>, recorder: &mut Recorder) -> Self {
        let for_digests = Self { world: Rc::clone(world) };
        recorder.before_digests(Box::new(move || for_digests.flush()));
        Self { world: Rc::clone(world) }
    }

    /// Call before each system call. Any but a path lookup ends the run of lookups.
    pub fn enter_syscall(&self, is_lookup: bool) {
        self.world.keep_credentials(is_lookup);
    }

    /// Gives the recorder its own credentials again. Call when a thread blocks or its turn ends.
    pub fn flush(&self) {
        self.world.keep_credentials(false);
    }
}
