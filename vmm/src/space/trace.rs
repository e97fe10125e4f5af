//! A space's side of the [trace](hindsight_abi::trace).
//!
//! Each instruction that runs or faults leaves its records exactly once, wherever runs happen to end. So a record's
//! number in the whole trace names the same instruction in every replay with the same plan.

use std::time::Duration;

use hindsight_abi::trace::{BUFFER, Record};
use hindsight_translator::{ExitKind, GuestCode, Phase, Probe, Registers, Tracing};
use zerocopy::IntoBytes;

use super::{CacheExit, Memory, Space};
use crate::error::VmmError;
use crate::index;
use crate::objects::{ObjectInfo, Objects};

/// A tool seldom takes longer over a batch, and would then have to wake the helper for the next.
const SPIN_LIMIT: Duration = Duration::from_micros(600);

/// Says what to trace. It must always give the same answer for the same place.
pub trait TracePlan {
    /// `place` is the instruction's object and its offset there, unless its memory is anonymous.
    fn at(&self, place: Option<(ObjectInfo<'_>, u64)>) -> Tracing;
}

#[derive(Default)]
pub struct Trace {
    /// Where the present run's records start.
    start: u64,
    /// Where the cursor was before the last exit took a group back.
    revoked: Option<u64>,
    pub is_full: bool,
}

impl Memory {
    /// The next run may append this many records.
    pub fn begin_trace(&mut self, room: u64) {
        self.cached(|cache, view| cache.set_probe(view, Probe::Tool));
        self.helper.set_spin_limit(SPIN_LIMIT);
        self.trace = Trace { start: BUFFER.end - room * Record::LEN, ..Trace::default() };
        self.shared().slots().undo_cursor.set(self.trace.start);
    }

    /// Gives the run's records, and says whether it ended for want of room.
    pub fn end_trace(&self, records: &mut Vec<[u64; 2]>) -> Result<bool, VmmError> {
        let len = self.trace_cursor().ok_or(VmmError::WildStore(BUFFER))? - self.trace.start;
        // Those that are there already are about to be overwritten, which spares clearing them.
        records.resize(index(len / Record::LEN), [0; 2]);
        self.shared().take(self.trace.start, records.as_mut_bytes());
        Ok(self.trace.is_full)
    }

    /// The guest can write it.
    fn trace_cursor(&self) -> Option<u64> {
        let cursor = self.shared().slots().undo_cursor.get();
        let is_sound =
            (self.trace.start..=BUFFER.end).contains(&cursor) && cursor.is_multiple_of(Record::LEN);
        is_sound.then_some(cursor)
    }

    /// The cache has been left before the instruction at `rip`. Takes back its group, if it had got that far.
    pub(super) fn settle_trace(&mut self, rip: u64, exit: CacheExit) {
        self.trace.revoked = None;
        let had_begun = matches!(
            exit,
            CacheExit::Exception { phase: Phase::Guest, .. }
                | CacheExit::Exit(ExitKind::TicksSpent | ExitKind::BadTarget { .. })
        );
        let Some(end) = self.trace_cursor().filter(|_| had_begun) else { return };
        let mut cursor = end;
        while cursor > self.trace.start {
            cursor -= Record::LEN;
            let mut record = Record([0; 2]);
            self.shared().read(cursor, record.0.as_mut_bytes());
            if record.rip() != rip {
                return;
            }
            if !record.continues() {
                self.trace.revoked = Some(end);
                return self.shared().slots().undo_cursor.set(cursor);
            }
        }
    }

    /// The instruction that last left the cache takes a fault, so its group stands after all.
    pub(super) fn keep_faulting_records(&mut self) {
        self.trace
            .revoked
            .take()
            .into_iter()
            .for_each(|end| self.shared().slots().undo_cursor.set(end));
    }
}

impl Space {
    /// Those of the instruction at `rip`, which translated code has left to us.
    pub fn irregular_records(
        &mut self,
        objects: &Objects,
        registers: &Registers,
    ) -> Result<Vec<Record>, VmmError> {
        let Ok(decoded) = self.decode(objects, registers.rip)? else { return Ok(Vec::new()) };
        let tracing = self.memory.with_code(objects, |_, _, code| code.tracing(registers.rip))?;
        Ok(decoded.records(&tracing, registers, &self.vector_state()?))
    }
}
