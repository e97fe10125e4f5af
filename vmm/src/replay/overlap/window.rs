//! A stretch of the log, cut into tasks.

use std::rc::Rc;

use hindsight_replay_log::{Cause, Effect, Event, Pid, SpaceId, ThreadId};

use super::graph::Graph;
use crate::replay::batch::Batch;
use crate::replay::{Position, Replay, RunLimit};

/// A window takes a few seconds at most, as an interruption wastes it.
const MOST_WORK: u64 = 1 << 28;
const MOST_TASKS: usize = 1 << 14;
const MOST_BYTES: usize = 8 << 20;

/// Some calls of one thread, and then perhaps another event of its own. Nothing else concerns its group in between.
pub struct Task {
    pub thread: ThreadId,
    /// Where the log is before its first event.
    pub start: Position,
    pub calls: Option<Rc<Batch>>,
    pub event: Option<Rc<Event>>,
    /// The number of the event before that one. Other threads' may lie between it and the calls.
    pub before_event: u64,
    /// The task that must be done before its thread runs, and those that must before the event is applied.
    pub runs_after: Option<usize>,
    pub applies_after: Vec<usize>,
}

/// One or more events, in the order of the log.
pub enum Entry {
    /// The last has this number.
    Calls { thread: ThreadId, count: u64, number: u64 },
    /// That of a task, and the clock after it.
    Event { task: usize, clock: u64 },
}

pub struct Window {
    pub tasks: Vec<Task>,
    pub entries: Vec<Entry>,
    /// Its work is an estimate, as are those of the tasks' starts.
    pub end: Position,
    graph: Graph,
    bytes: usize,
}

impl Window {
    /// The task to which the thread's next events can be added.
    fn open_task(&mut self, thread: ThreadId, space: SpaceId) -> Option<usize> {
        let last = self.graph.last_in_group(space).filter(|&it| !self.graph.is_awaited(it))?;
        (self.tasks[last].thread == thread && self.tasks[last].event.is_none()).then_some(last)
    }

    fn add_task(&mut self, thread: ThreadId, space: SpaceId, calls: Option<Rc<Batch>>) -> usize {
        let (index, start) = (self.tasks.len(), self.end.clone());
        let runs_after = self.graph.add_run(index, space);
        self.tasks.push(Task {
            thread,
            start,
            calls,
            event: None,
            before_event: 0,
            runs_after,
            applies_after: Vec::new(),
        });
        index
    }

    /// Takes the calls from `first` on.
    fn add_calls(&mut self, space: SpaceId, batch: &Batch, first: usize, spare: &mut Vec<Batch>) {
        let (thread, count) = (batch.thread, (batch.len() - first) as u64);
        let open = self.open_task(thread, space).and_then(|it| self.tasks[it].calls.as_mut());
        if !open.and_then(Rc::get_mut).is_some_and(|calls| calls.append(batch, first)) {
            let mut calls = Batch::new(thread, spare.pop());
            assert!(calls.append(batch, first), "a batch fits an empty one");
            self.add_task(thread, space, Some(calls.into()));
        }
        let number = batch.expected(batch.len() - 1).0.number;
        self.entries.push(Entry::Calls { thread, count, number });
        self.bytes += batch.bytes().len() - batch.offsets()[first].bytes;
        self.end.clock = batch.clock_before(batch.len()).unwrap_or(self.end.clock);
    }

    fn add_event(&mut self, space: SpaceId, event: &Rc<Event>) {
        let open = self.open_task(event.thread, space);
        let task = open.unwrap_or_else(|| self.add_task(event.thread, space, None));
        self.tasks[task].applies_after = self.graph.add_effects(task, &event.effects);
        (self.tasks[task].event, self.tasks[task].before_event) =
            (Some(event.clone()), self.end.event);
        for effect in &event.effects {
            self.bytes += size_of::<Effect>().saturating_add(effect.byte_len());
            match *effect {
                Effect::Clock { unix_nanos } => self.end.clock = unix_nanos,
                Effect::Digest { digest, .. } | Effect::EndSpace { digest, .. } => {
                    self.end.digests.add(digest);
                    self.end.memory_checked = self.end.event + 1;
                }
                Effect::Output { range, .. } => self.bytes += crate::index(range.len()),
                _ => {}
            }
        }
        self.entries.push(Entry::Event { task, clock: self.end.clock });
    }

    /// Whether the event is one before which a caller may want to stop, or whose output may be too long to hold.
    fn ends_at(&self, event: &Event, followed: Option<Pid>) -> bool {
        let is_end =
            |it: &&Effect| matches!(it, Effect::EndSpace { .. } | Effect::LoseSpace { .. });
        let (mut output, mut ends_followed) = (0u64, false);
        for effect in &event.effects {
            match *effect {
                Effect::EndProcess { pid, .. } => ends_followed |= followed == Some(pid),
                Effect::Output { range, .. } => output = output.saturating_add(range.len()),
                _ => {}
            }
        }
        event.cause == Cause::Start
            || ends_followed
            || output > MOST_BYTES as u64
            || event.effects.iter().filter(is_end).count() >= self.graph.space_count()
    }
}

impl Replay {
    /// Moves the cursor past as many events as `limit` allows and a window holds.
    pub(super) fn read_window(&mut self, limit: &RunLimit, followed: Option<Pid>) -> Window {
        let (graph, end) = (Graph::new(&self.machine), self.position.clone());
        let mut window = Window { tasks: Vec::new(), entries: Vec::new(), end, graph, bytes: 0 };
        let most_work = limit.work.min(self.position.work().saturating_add(MOST_WORK));
        while window.tasks.len() < MOST_TASKS
            && window.bytes < MOST_BYTES
            && let Some(event) = self.cursor.peek()
            && let Some(space) = window.graph.space_of(event.thread)
        {
            let calls = self.cursor.batch().filter(|(batch, _)| batch.suits(space));
            let (count, ticks) = calls.map_or((1, event.ticks.estimate().0), |(batch, first)| {
                let offsets = batch.offsets();
                (batch.len() - first, offsets[batch.len()].ticks - offsets[first].ticks)
            });
            let mut after = window.end.clone();
            after.ticks = ticks;
            after.pass(count as u64);
            let has_more = self.cursor.beyond_batch().is_some();
            if !has_more || after.event >= limit.until.event || after.work() >= most_work {
                break;
            }
            let thread = event.thread;
            match calls {
                Some((batch, first)) => {
                    window.add_calls(space, batch, first, &mut self.overlap.spare)
                }
                None if window.ends_at(event, followed) => break,
                None => window.add_event(space, event),
            }
            (window.end.ticks, window.end.current) = (ticks, thread);
            window.end.pass(count as u64);
            self.cursor.pass(count);
        }
        window
    }
}
