//! What a debugger needs to remember of the events so far, and what it has been told.

use std::collections::{BTreeMap, BTreeSet};

use hindsight_replay_log::{Cause, Effect, Event, Pid, SpaceId, ThreadId};
use hindsight_vmm::{Passed, PassedCalls};
use serde::{Deserialize, Serialize};

/// How an address space came to be.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Origin {
    pub event: u64,
    /// The space that it is a fork of.
    pub parent: Option<SpaceId>,
}

/// It has entries only for the threads, processes and spaces that exist.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct History {
    /// The last event applied.
    pub event: u64,
    /// The system call of each thread that has not run since it made one.
    pub(super) calls: BTreeMap<ThreadId, u64>,
    /// The first threads of new programs, until they run or are reported.
    pub(super) fresh: BTreeSet<ThreadId>,
    /// For each process, the event at which it began or last started a program.
    pub births: BTreeMap<Pid, u64>,
    /// The event that made each thread.
    pub starts: BTreeMap<ThreadId, u64>,
    pub origins: BTreeMap<SpaceId, Origin>,
    pub(super) reported: Reported,
}

/// The stops that have been reported at this moment, and are not to be again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Reported {
    /// Where a thread has stopped already, so that a breakpoint there is passed.
    pub breakpoint: Option<(ThreadId, u64)>,
    /// The thread whose return from a system call has been reported.
    pub returned: Option<ThreadId>,
    /// A step is over, and stops when a thread, that one if it still exists, is next about to run.
    pub stepped: Option<ThreadId>,
    pub of_next_event: EventReport,
}

/// The stops before an event is applied, in their order.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum EventReport {
    #[default]
    Nothing,
    /// Its signal or system call.
    Cause,
    LastMoment,
}

impl History {
    /// Takes in an event that has been applied.
    pub(super) fn pass(&mut self, event: &Event) {
        self.event += u64::from(event.cause != Cause::Start);
        self.reported.of_next_event = EventReport::Nothing;
        if !matches!(event.cause, Cause::Preempt | Cause::Outside | Cause::SyscallEnd) {
            self.moved(event.thread);
        }
        if let Cause::Syscall { number, .. } = event.cause {
            self.calls.insert(event.thread, number);
        }
        for effect in &event.effects {
            match *effect {
                Effect::StartProcess { pid, .. } => drop(self.births.insert(pid, self.event)),
                Effect::EndProcess { pid, .. } => drop(self.births.remove(&pid)),
                Effect::CreateSpace { space } => self.began(space, None),
                Effect::ForkSpace { space, parent } => self.began(space, Some(parent)),
                Effect::EndSpace { space, .. } | Effect::LoseSpace { space } => {
                    self.origins.remove(&space);
                }
                Effect::CreateThread { thread, .. } => drop(self.starts.insert(thread, self.event)),
                Effect::EndThread { thread } => {
                    self.moved(thread);
                    self.starts.remove(&thread);
                }
                Effect::Program { space, .. } => {
                    let first = event.effects.iter().find_map(|effect| match *effect {
                        Effect::CreateThread { thread, space: own, pid, .. } if own == space => {
                            Some((thread, pid))
                        }
                        _ => None,
                    });
                    if let Some((thread, pid)) = first {
                        self.births.insert(pid, self.event);
                        self.fresh.extend((self.event > 0).then_some(thread));
                    }
                }
                _ => {}
            }
        }
    }

    /// Takes in the calls that a run of `thread` has passed.
    pub(super) fn pass_calls(&mut self, thread: ThreadId, calls: PassedCalls) {
        if calls.count != 0 {
            self.event += calls.count;
            self.reported.of_next_event = EventReport::Nothing;
            self.calls.extend(calls.returning.map(|number| (thread, number)));
        }
    }

    pub(super) fn pass_overlapped(&mut self, passed: Passed<'_>) {
        match passed {
            Passed::Calls { thread, count, number } => {
                self.moved(thread);
                self.pass_calls(thread, PassedCalls { count, returning: Some(number) });
            }
            Passed::Event { event, has_run } => {
                if has_run {
                    self.moved(event.thread);
                }
                self.pass(event);
            }
        }
    }

    fn began(&mut self, space: SpaceId, parent: Option<SpaceId>) {
        self.origins.insert(space, Origin { event: self.event, parent });
    }

    /// The thread is no longer where it was.
    pub(super) fn moved(&mut self, thread: ThreadId) {
        self.calls.remove(&thread);
        self.fresh.remove(&thread);
        self.reported.breakpoint.take_if(|&mut (reported, _)| reported == thread);
        self.reported.returned.take_if(|&mut reported| reported == thread);
    }
}
