//! Replaying the groups of a process tree at the same time.
//!
//! A [window](window) of the log is cut into tasks, and each starts as soon as [those that it depends on](graph) are
//! done. A task is replayed by the same code as any event, with a cursor and a position of its own. Only once the whole
//! window is done is the machine at a moment again, and is its output printed.
//!
//! If anything goes wrong, code with an assertion is met, or a slow window is interrupted, the replay is **torn**. Its owner restores a snapshot, and
//! the window is replayed in order.

mod graph;
mod window;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::mem::swap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hindsight_replay_log::{Event, Moment, Pid, Stream, ThreadId};

use self::window::{Entry, Task, Window};
use super::batch::Batch;
use super::cursor::Cursor;
use super::execute::Flight;
use super::ring::RingContent;
use super::{Position, Replay, ReplayError, RunLimit, Stepping, Watched};
use crate::assertion::CheckProgress;
use crate::console::Console;
use crate::error::VmmError;
use crate::helper::Helper;
use crate::space::RunExit;

/// As many as Linux can wait for.
const MOST_AT_ONCE: usize = 128;
const MOST_SPARE: usize = 64;
/// An interruption waits this long for the end of a window.
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Overlap {
    /// The events that are replayed in order.
    in_order: std::ops::Range<u64>,
    /// An event after which no window can begin.
    refused: Option<u64>,
    /// Where the window began that has left the machine at no moment.
    pub torn_at: Option<Moment>,
    /// What was wrong with the recording there.
    trouble: Option<ReplayError>,
    spare: Vec<Batch>,
}

/// Events that have been replayed out of order.
pub enum Passed<'a> {
    /// The last has this number, and the thread has executed nothing since.
    Calls { thread: ThreadId, count: u64, number: u64 },
    /// Says whether its thread has executed anything since its previous event.
    Event { event: &'a Event, has_run: bool },
}

/// What the event of one task has printed, with its process and moment.
#[derive(Default)]
struct Output {
    origin: Option<(Pid, Moment)>,
    pieces: Vec<(Stream, Vec<u8>)>,
}

struct Buffer(Rc<RefCell<Output>>);

impl Console for Buffer {
    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.0.borrow_mut().pieces.push((stream, bytes.to_vec()));
    }

    fn origin(&mut self, pid: Pid, moment: Moment) {
        self.0.borrow_mut().origin = Some((pid, moment));
    }

    fn assertion_output(&mut self, _: &[u8]) {}
    fn assertion_log(&mut self, _: Moment, _: Pid, _: &[u8]) {}
}

/// A task that has begun.
struct Lane {
    task: usize,
    cursor: Cursor,
    position: Position,
    ring: RingContent,
    flight: Option<Flight>,
    /// The last event after which its thread has run.
    ran_after: Option<u64>,
}

#[derive(Default)]
struct State {
    is_done: bool,
    has_run: bool,
    waiters: Vec<usize>,
    lane: Option<Box<Lane>>,
    output: Output,
}

/// The tasks of a window, as they are replayed.
struct Board<'a> {
    tasks: &'a [Task],
    states: Vec<State>,
    ready: BTreeSet<usize>,
    running: Vec<Lane>,
    printed: Rc<RefCell<Output>>,
    limit: RunLimit,
    /// That of the tasks that are done.
    work: u64,
}

enum Progress {
    Running,
    WaitsFor(usize),
    Done,
}

impl Replay {
    /// Where the window began that has left the machine at no moment. Nothing but restoring a snapshot is of use then.
    pub fn torn_at(&self) -> Option<Moment> {
        self.overlap.torn_at
    }

    /// Replays some events with their groups at the same time, and shows them to `pass` in order. It stops
    /// short of `limit` and of the end of the process that is `followed`, or of the last. Says
    /// whether it has moved, or is [torn](Self::torn_at).
    pub fn overlap(
        &mut self,
        limit: &RunLimit,
        followed: Option<Pid>,
        pass: &mut dyn FnMut(Passed<'_>),
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<bool, ReplayError> {
        let (start, evaluates) = (self.moment(), limit.evaluates && self.options.assertions);
        if self.overlap.in_order.contains(&start.event) || self.overlap.refused == Some(start.event)
        {
            return Ok(false);
        }
        // A divergence that a second try does not show is one all the same.
        if let Some(error) =
            self.overlap.trouble.take_if(|_| start.event >= self.overlap.in_order.end)
        {
            return Err(self.latch(error));
        }
        let may_meet_assertion =
            evaluates && (self.machine.has_met_sites() || self.options.checks.is_some());
        if self.space_count() < 2
            || may_meet_assertion
            || self.position.checks != CheckProgress::default()
        {
            return Ok(false);
        }
        let mut window = self.read_window(limit, followed);
        if window.tasks.is_empty() {
            self.overlap.refused = Some(start.event);
            return Ok(false);
        }
        let (stepping, until, work) = (Stepping::AsNeeded, Moment::END, u64::MAX);
        let mut board = Board {
            tasks: &window.tasks,
            states: window.tasks.iter().map(|_| State::default()).collect(),
            ready: BTreeSet::new(),
            running: Vec::new(),
            printed: Rc::default(),
            work: 0,
            limit: RunLimit {
                until,
                work,
                stepping,
                evaluates,
                prints: limit.prints,
                passes_calls: true,
            },
        };
        let console = std::mem::replace(&mut self.console, Box::new(Buffer(board.printed.clone())));
        let outcome = self.run_tasks(&mut board, interrupted);
        for flight in board.running.iter().filter_map(|lane| lane.flight.as_ref()) {
            while let Ok((_, RunExit::UnderWay)) = self.machine.resume(flight.turn.thread) {}
        }
        self.machine.note_busy_cores(0);
        (self.console, self.ring) = (console, RingContent::default());
        if let Ok(true) = outcome {
            let Board { states, work, .. } = board;
            window.end.set_work(self.work().saturating_add(work));
            self.leave_window(window, states, pass);
            return Ok(true);
        }
        tracing::debug!(%start, ?outcome, "a window is torn");
        // More spaces may have existed at a time than the host has room for.
        let is_shortage = |it: &_| {
            matches!(it, ReplayError::Machine(VmmError::Refused(_) | VmmError::Host { .. }))
        };
        self.overlap.trouble = outcome.err().filter(|error| !is_shortage(error));
        (self.overlap.in_order, self.overlap.torn_at) =
            (start.event..window.end.event, Some(start));
        Ok(true)
    }

    fn leave_window(
        &mut self,
        window: Window,
        states: Vec<State>,
        pass: &mut dyn FnMut(Passed<'_>),
    ) {
        for entry in window.entries {
            match entry {
                Entry::Calls { thread, count, number } => {
                    pass(Passed::Calls { thread, count, number })
                }
                Entry::Event { task, clock } => {
                    let State { has_run, ref output, .. } = states[task];
                    window.tasks[task]
                        .event
                        .iter()
                        .for_each(|event| pass(Passed::Event { event, has_run }));
                    if let Some((pid, moment)) = output.origin {
                        self.console.clock(clock);
                        self.console.origin(pid, moment);
                    }
                    output
                        .pieces
                        .iter()
                        .for_each(|(stream, bytes)| self.console.output(*stream, bytes));
                }
            }
        }
        self.set_position(window.end);
        let batches = window.tasks.into_iter().filter_map(|task| Rc::into_inner(task.calls?));
        self.overlap.spare.extend(batches);
        self.overlap.spare.truncate(MOST_SPARE);
    }

    /// Says false if it has given up, as there may be an assertion to evaluate or it is interrupted.
    fn run_tasks(
        &mut self,
        board: &mut Board<'_>,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<bool, ReplayError> {
        let start = Instant::now();
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |it| it.count() as usize);
        let most = if self.machine.can_patch_cache() { cores.min(MOST_AT_ONCE) } else { 1 };
        for (index, task) in board.tasks.iter().enumerate() {
            match task.runs_after {
                Some(earlier) => board.states[earlier].waiters.push(index),
                None => drop(board.ready.insert(index)),
            }
        }
        loop {
            let has_room = board.running.len() < most && !self.machine.is_jammed();
            let mut lane = match has_room.then(|| board.ready.pop_first()).flatten() {
                Some(task) => board.states[task]
                    .lane
                    .take()
                    .map_or_else(|| Lane::new(task, board.tasks), |it| *it),
                None if board.running.is_empty() => {
                    return Ok(board.states.iter().all(|it| it.is_done));
                }
                None => {
                    let threads = board.running.iter().map(|lane| board.tasks[lane.task].thread);
                    let helpers: Result<Vec<_>, _> =
                        threads.map(|it| self.machine.helper(it)).collect();
                    board.running.remove(Helper::await_any(&helpers.map_err(|it| self.failed(it))?))
                }
            };
            self.machine.note_busy_cores(board.running.len());
            self.swap_with(&mut lane);
            let progress = self.advance_lane(&mut lane, board);
            self.swap_with(&mut lane);
            let task = lane.task;
            match progress? {
                Progress::Running => board.running.push(lane),
                Progress::WaitsFor(other) => {
                    if other == task {
                        board.ready.insert(task);
                    } else {
                        board.states[other].waiters.push(task);
                    }
                    board.states[task].lane = Some(Box::new(lane));
                }
                Progress::Done => {
                    board.work += lane.position.work() - board.tasks[task].start.work();
                    let state = &mut board.states[task];
                    state.has_run = lane.ran_after == Some(lane.position.event - 1);
                    (state.is_done, state.output) = (true, board.printed.take());
                    board.ready.extend(std::mem::take(&mut state.waiters));
                }
            }
            if board.limit.evaluates && self.machine.has_met_sites()
                || start.elapsed() > PATIENCE && interrupted()
            {
                return Ok(false);
            }
        }
    }

    fn swap_with(&mut self, lane: &mut Lane) {
        swap(&mut self.cursor, &mut lane.cursor);
        swap(&mut self.position, &mut lane.position);
        swap(&mut self.ring, &mut lane.ring);
    }

    /// The replay has the lane's cursor and position. A task that waits for itself wants the cache to itself.
    fn advance_lane(
        &mut self,
        lane: &mut Lane,
        board: &Board<'_>,
    ) -> Result<Progress, ReplayError> {
        let task = &board.tasks[lane.task];
        loop {
            let (flight, ran) = match lane.flight.take() {
                Some(flight) => (flight, self.machine.resume(task.thread)),
                None => {
                    if self.cursor.batch().is_none() && self.cursor.peek().is_some() {
                        let last = std::mem::replace(&mut self.position.event, task.before_event);
                        lane.ran_after =
                            (lane.ran_after == Some(last)).then_some(task.before_event);
                    }
                    let Some(turn) = self.next_turn()? else { return Ok(Progress::Done) };
                    if self.check_arrival(&turn)? {
                        let mut earlier =
                            task.applies_after.iter().filter(|_| self.cursor.batch().is_none());
                        if let Some(&other) = earlier.find(|&&it| !board.states[it].is_done) {
                            return Ok(Progress::WaitsFor(other));
                        }
                        self.apply_next(board.limit.prints)?;
                        continue;
                    }
                    if self.machine.is_jammed() {
                        return Ok(Progress::WaitsFor(lane.task));
                    }
                    let flight = self.prepare_run(&turn, &board.limit, &Watched::default());
                    let flight = flight.map_err(|error| self.failed(error))?;
                    let ran = self.machine.start(task.thread, flight.mode, flight.calls());
                    (flight, ran)
                }
            };
            match ran.map_err(|error| self.failed(error))? {
                (_, RunExit::UnderWay) => {
                    lane.flight = Some(flight);
                    return Ok(Progress::Running);
                }
                (ticks, exit) => {
                    let before = flight.turn.moment;
                    let calls =
                        self.finish_run(flight, ticks, exit, CheckProgress::default())?.calls;
                    if self.moment() != before && calls.returning.is_none() {
                        lane.ran_after = Some(self.position.event);
                    }
                }
            }
        }
    }
}

impl Lane {
    fn new(task: usize, tasks: &[Task]) -> Self {
        let Task { calls, event, start, .. } = &tasks[task];
        let (cursor, position) = (Cursor::of(calls.clone(), event.clone()), start.clone());
        Self { task, cursor, position, ring: RingContent::default(), flight: None, ran_after: None }
    }
}
