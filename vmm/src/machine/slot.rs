//! One address space of the machine, which after a restore is copied only once it has to change.

use std::rc::Rc;

use hindsight_replay_log::ThreadId;

use super::Program;
use crate::error::VmmError;
use crate::space::{Memory, Space};

/// It has a live space, a frozen copy, or both if they are equal.
pub struct SpaceSlot {
    live: Option<Space>,
    frozen: Option<Rc<Memory>>,
    /// The thread whose vector state is in the live space's processor.
    pub resident: Option<ThreadId>,
    pub program: Option<Program>,
}

impl SpaceSlot {
    pub fn live(memory: Memory, program: Option<Program>) -> Self {
        Self { live: Some(Space::new(memory)), frozen: None, resident: None, program }
    }

    pub fn frozen(memory: Rc<Memory>, program: Option<Program>) -> Self {
        Self { live: None, frozen: Some(memory), resident: None, program }
    }

    pub fn memory(&self) -> &Memory {
        self.live_memory().or(self.frozen.as_deref()).expect("a slot is live or frozen")
    }

    pub fn live_memory(&self) -> Option<&Memory> {
        self.live.as_ref().map(|space| &space.memory)
    }

    /// The space, if it has been left running.
    pub fn under_way(&mut self) -> Option<&mut Space> {
        self.live.as_mut().filter(|space| space.is_under_way())
    }

    pub fn is_frozen(&self) -> bool {
        self.frozen.is_some()
    }

    /// The space, which the caller must leave equal to the frozen copy.
    pub fn unchanged(&mut self) -> Result<&mut Space, VmmError> {
        if self.under_way().is_some() {
            return Err(VmmError::UnderWay);
        }
        if self.live.is_none() {
            self.live = Some(Space::new(self.memory().fork()?));
        }
        Ok(self.live.as_mut().expect("it has just been made"))
    }

    pub fn space(&mut self) -> Result<&mut Space, VmmError> {
        self.unchanged()?;
        self.frozen = None;
        self.unchanged()
    }

    pub fn freeze(&mut self) -> Result<Rc<Memory>, VmmError> {
        let frozen = match self.frozen.take() {
            Some(frozen) => frozen,
            None => Rc::new(self.memory().freeze()?),
        };
        Ok(self.frozen.insert(frozen).clone())
    }

    pub fn is_copy_of(&self, memory: &Rc<Memory>) -> bool {
        self.frozen.as_ref().is_some_and(|frozen| Rc::ptr_eq(frozen, memory))
    }

    pub fn into_memory(self) -> Option<Memory> {
        self.live.map(|space| space.memory)
    }
}
