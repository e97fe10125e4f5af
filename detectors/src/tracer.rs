//! The one interface through which tools see a replay.

use std::rc::Rc;

use hindsight_replay_log::{Cause, Effect, Event, Recording};
use hindsight_vmm::{
    MachinePool, Moment, Replay, ReplayOptions, RunLimit, Stepping, TracePlan, Turn, Watched,
};

use crate::ToolError;

/// About as many records lie between two landmarks, and so must be traced again to find one.
const BETWEEN_LANDMARKS: u64 = 1 << 18;
const SHORTEST_BATCH: u64 = 1 << 14;
/// A longer one would push a tool's tables out of the processor's cache.
const LONGEST_BATCH: u64 = 1 << 15;

pub trait Tool {
    /// The next [records](hindsight_abi::trace::Record) of one thread, of which the first has the number `first`. The
    /// thread may be running on, so its registers and memory are out of bounds. Its mappings are as they were.
    fn take(&mut self, replay: &Replay, turn: &Turn, first: u64, records: &[[u64; 2]]);

    /// The thread of an event that is more than a preemption has arrived, and all its records have been taken.
    fn before(&mut self, _replay: &Replay, _event: &Event) -> Result<(), ToolError> {
        Ok(())
    }

    /// The event has been applied.
    fn after(&mut self, _replay: &Replay, _event: &Event) -> Result<(), ToolError> {
        Ok(())
    }
}

pub struct Tracer {
    replay: Replay,
    plan: Rc<dyn TracePlan>,
    records: Vec<[u64; 2]>,
    /// Whose `records` are, until a tool has taken them.
    pending: Option<Turn>,
    /// The number of the next record that a run appends. The first is 1.
    next: u64,
    /// What that was when a tool last had to catch up.
    flushed: u64,
    /// Some such numbers, each with the moment at which it was the next.
    landmarks: Vec<(u64, Moment)>,
}

fn limit(until: Moment) -> RunLimit {
    RunLimit {
        until,
        work: u64::MAX,
        stepping: Stepping::AsNeeded,
        evaluates: false,
        prints: false,
        passes_calls: true,
    }
}

fn is_only_preemption(event: &Event) -> bool {
    let is_fact = |effect: &Effect| {
        matches!(effect, Effect::Clock { .. } | Effect::Anchor(_) | Effect::Digest { .. })
    };
    event.cause == Cause::Preempt && event.effects.iter().all(is_fact)
}

impl Tracer {
    pub fn open(
        recording: &Recording,
        options: ReplayOptions,
        plan: Rc<dyn TracePlan>,
    ) -> Result<Self, ToolError> {
        Self::open_in(&MachinePool::default(), recording, options, plan)
    }

    /// The same, with the translations that earlier tracers of the same plan have left.
    pub fn open_in(
        pool: &MachinePool,
        recording: &Recording,
        options: ReplayOptions,
        plan: Rc<dyn TracePlan>,
    ) -> Result<Self, ToolError> {
        let replay = Replay::open_for_tool(pool, recording, options, plan.clone())?;
        let landmarks = vec![(1, replay.moment())];
        Ok(Self {
            replay,
            plan,
            records: Vec::new(),
            pending: None,
            next: 1,
            flushed: 1,
            landmarks,
        })
    }

    pub fn replay(&self) -> &Replay {
        &self.replay
    }

    /// For what does not move it.
    pub fn replay_mut(&mut self) -> &mut Replay {
        &mut self.replay
    }

    /// Goes to the first moment that is not before `until` with no tracing. Says false if `stop`, which is told the work so far, says true.
    pub fn skip_to(
        &mut self,
        until: Moment,
        stop: &mut dyn FnMut(u64) -> bool,
    ) -> Result<bool, ToolError> {
        while let Some(turn) = self.replay.next_turn()?.filter(|turn| turn.moment < until) {
            if stop(self.replay.work()) {
                return Ok(false);
            }
            if self.replay.check_arrival(&turn)? {
                self.replay.apply_next(false)?;
            } else {
                self.replay.run(&turn, &limit(until), &Watched::default())?;
            }
        }
        Ok(true)
    }

    /// Shows the tool all that comes before `until`. Says false if it is stopped, and can then go on.
    pub fn show<T: Tool>(
        &mut self,
        tool: &mut T,
        until: Moment,
        stop: &mut dyn FnMut(&T, &Replay) -> bool,
    ) -> Result<bool, ToolError> {
        while let Some(turn) = self.replay.next_turn()?.filter(|turn| turn.moment < until) {
            if stop(tool, &self.replay) {
                self.flush(tool);
                return Ok(false);
            }
            if self.replay.check_arrival(&turn)? {
                // A preemption tells a tool nothing, so it can take the last records while the next thread runs.
                if self.replay.next_event().is_some_and(is_only_preemption) {
                    self.replay.apply_next(true)?;
                    continue;
                }
                self.flush(tool);
                self.replay
                    .next_event()
                    .map_or(Ok(()), |event| tool.before(&self.replay, event))?;
                let event = self.replay.apply_next(true)?;
                event.map_or(Ok(()), |event| tool.after(&self.replay, &event))?;
                continue;
            }
            let last = self.landmarks.last().map_or(0, |landmark| landmark.0);
            if self.next - last >= BETWEEN_LANDMARKS && self.replay.is_between_records() {
                self.landmarks.push((self.next, turn.moment));
            }
            let (pending, next) = (self.pending.replace(turn), self.next);
            // Nothing runs beside the first batch after an event, or the last before the next. So they are short where
            // events are frequent.
            let room = ((next - self.flushed) / 8).clamp(SHORTEST_BATCH, LONGEST_BATCH);
            let mut meanwhile = |replay: &Replay, records: &[[u64; 2]]| {
                let first = next - records.len() as u64;
                pending.iter().for_each(|turn| tool.take(replay, turn, first, records));
            };
            self.replay.run_traced(
                &turn,
                &limit(until),
                room,
                &mut self.records,
                &mut meanwhile,
            )?;
            self.next += self.records.len() as u64;
        }
        self.flush(tool);
        Ok(true)
    }

    fn flush(&mut self, tool: &mut impl Tool) {
        self.flushed = self.next;
        if let Some(turn) = self.pending.take() {
            tool.take(&self.replay, &turn, self.next - self.records.len() as u64, &self.records);
        }
    }

    /// Replays again, and calls `visit` just before the instruction of each record. The numbers are in order. Says false
    /// if it is stopped.
    pub fn locate<E: From<ToolError>>(
        &self,
        numbers: impl Iterator<Item = u64>,
        stop: &mut dyn FnMut(u64) -> bool,
        visit: &mut dyn FnMut(u64, &Replay) -> Result<(), E>,
    ) -> Result<bool, E> {
        let mut again =
            Self::open(self.replay.recording(), self.replay.options(), self.plan.clone())?;
        for number in numbers {
            let nearest = self.landmarks.partition_point(|landmark| landmark.0 <= number);
            let (first, moment) = self.landmarks[nearest.saturating_sub(1)];
            if first > again.next {
                if !again.skip_to(moment, stop)? {
                    return Ok(false);
                }
                again.next = first;
            }
            again.trace_to(number)?;
            visit(number, &again.replay)?;
        }
        Ok(true)
    }

    /// Gives runs only as much room as there are records before this one.
    fn trace_to(&mut self, number: u64) -> Result<(), ToolError> {
        while let Some(turn) = self.replay.next_turn()? {
            if self.replay.check_arrival(&turn)? {
                self.replay.apply_next(false)?;
                continue;
            }
            let (room, limit) = (number.saturating_sub(self.next), limit(Moment::END));
            let is_full =
                self.replay.run_traced(&turn, &limit, room, &mut self.records, &mut |_, _| {})?;
            self.next += self.records.len() as u64;
            if is_full && room <= hindsight_abi::trace::CAPACITY {
                return Ok(());
            }
        }
        Err(ToolError::NotRepeated(number))
    }
}
