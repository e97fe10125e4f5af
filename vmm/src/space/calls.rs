//! Letting the runtime answer system calls by itself during a run, and giving it what it lacks for one.

use hindsight_abi::fast_path::CallMode;
use hindsight_abi::layout::CONDITIONS_SOURCE;

use super::Space;
use crate::error::VmmError;
use crate::helper::real::LARGEST_KEPT_SCRATCH;
use crate::objects::Objects;

impl Space {
    /// Says how the system calls of a run are answered. The rest of the fast path's settings are the caller's.
    pub(super) fn set_call_mode(&mut self, mode: CallMode) {
        self.call_mode = mode;
        let shared = self.memory.shared();
        if mode != CallMode::Exit {
            let calls = &shared.control().calls;
            [&calls.count, &calls.wanted_len, &calls.wanted_scratch]
                .into_iter()
                .for_each(|it| it.update(0));
            calls.clocks.iter().for_each(|reading| reading.nanos.update(0));
        }
        if mode == CallMode::Record {
            self.describe_scratch();
        }
    }

    /// Lets the next run pass the breakpoints whose conditions are false.
    pub fn set_conditions(&self, code: &[u8]) -> Result<(), VmmError> {
        let shared = self.memory.shared();
        shared.write(CONDITIONS_SOURCE.start, code);
        shared.settings().run.has_conditions.set(1);
        self.memory.helper.map_conditions()
    }

    fn describe_scratch(&self) {
        let (scratch, settings) =
            (self.memory.helper.selected().scratch(), self.memory.shared().settings());
        settings.calls.scratch.update(scratch.start);
        settings.calls.scratch_len.update(scratch.end - scratch.start);
    }

    /// A call has left the cache. Says whether that was for lack of something that the runtime now has.
    pub(super) fn supply_call(&mut self, objects: &Objects) -> Result<bool, VmmError> {
        let (helper, calls) = (&self.memory.helper, &self.memory.shared().control().calls);
        let [start, len, scratch] = [&calls.wanted_start, &calls.wanted_len, &calls.wanted_scratch]
            .map(|it| {
                let value = it.get();
                it.update(0);
                value
            });
        let is_real = helper.is_real();
        if is_real && helper.selected().has_call() {
            return Ok(false);
        }
        if is_real && (1..=LARGEST_KEPT_SCRATCH).contains(&scratch) {
            return helper.grow_scratch(scratch).inspect(|_| self.describe_scratch());
        }
        match start.checked_add(len).filter(|_| len != 0) {
            // A replay applies this call itself, as a second try would repeat the checks before it.
            Some(end) => Ok(self.memory.open_window(objects, start..end)? && is_real),
            None => Ok(false),
        }
    }
}
