//! Leaving the recording for a while, so that a debugger can call a function.

use hindsight_replay_log::{SpaceId, ThreadId, UserAddr};
use hindsight_vmm::{Called, Calls, Registers, ReplayError, VmmError};

use crate::{Bookmark, Observer, ReplaySession, Timeline};

pub struct Diversion {
    origin: Bookmark,
    calls: Calls,
}

impl Timeline {
    pub fn is_diverted(&self) -> bool {
        self.diversion.is_some()
    }

    /// Undoes every change and call.
    pub fn end_diversion(&mut self) -> Result<(), ReplayError> {
        self.diversion.take().map_or(Ok(()), |diversion| self.return_to(&diversion.origin))
    }

    /// Writes up to the first byte that the guest could not write, and says how many.
    pub fn write(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        bytes: &[u8],
    ) -> Result<usize, ReplayError> {
        self.divert(|session, _| session.replay_mut().write(space, addr, bytes))
    }

    pub fn set_registers(
        &mut self,
        thread: ThreadId,
        registers: Registers,
    ) -> Result<(), ReplayError> {
        self.divert(|session, _| session.replay_mut().set_registers(thread, registers))
    }

    /// Takes an image in the standard XSAVE layout.
    pub fn set_vector_state(&mut self, thread: ThreadId, image: &[u8]) -> Result<(), ReplayError> {
        self.divert(|session, _| session.replay_mut().set_vector_state(thread, image))
    }

    /// Runs one thread alone, with its system calls answered as an assertion's are.
    pub fn call(
        &mut self,
        thread: ThreadId,
        single_step: bool,
        observer: &mut dyn Observer,
    ) -> Result<Called, ReplayError> {
        self.divert(|session, calls| {
            session.arm(true);
            loop {
                let called = session.replay_mut().run_in_sandbox(thread, calls, single_step)?;
                let rip = session.registers(thread)?.rip;
                let is_marked = session
                    .thread(thread)
                    .is_some_and(|it| session.breakpoints().addresses.contains(&(it.space, rip)));
                match called {
                    None | Some(Called::Fault(_)) if is_marked => return Ok(Called::Breakpoint),
                    Some(called) => return Ok(called),
                    None if observer.interrupted() => return Ok(Called::Interrupted),
                    None => {}
                }
            }
        })
    }

    fn divert<T>(
        &mut self,
        change: impl FnOnce(&mut ReplaySession, &mut Calls) -> Result<T, VmmError>,
    ) -> Result<T, ReplayError> {
        let diversion = match self.diversion.take() {
            Some(diversion) => diversion,
            None => Diversion { origin: self.bookmark()?, calls: Calls::default() },
        };
        change(&mut self.session, &mut self.diversion.insert(diversion).calls)
            .map_err(ReplayError::Machine)
    }
}
