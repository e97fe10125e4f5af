//! The tool that runs the detectors: it keeps each thread's calls and each space's heap, and tells them what happens.

mod events;
mod lookahead;
mod resumed;
mod running;

use std::collections::BTreeSet;
use std::ops::Range;
use std::rc::Rc;

use hindsight_replay_log::Event;
use hindsight_vmm::{Replay, SpaceId, ThreadId, Turn};
use rustc_hash::FxHashMap;

use self::running::Running;
use crate::calls::CallStack;
use crate::finding::Findings;
use crate::heap::Heap;
use crate::races::{Races, Slot, Syscall, View};
use crate::{Finding, Plan, ShapeOf, Tool, ToolError};

/// Something in which a detector cannot find all that it should.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Unchecked {
    /// A static program with no symbol for `malloc`.
    NoAllocator(String),
    /// It has a `malloc` that is not known.
    ForeignAllocator(String),
    /// A program with threads and no debug information.
    NoLines(String),
    /// What was allocated before the snapshot from which the recording starts.
    OldBlocks,
}

#[derive(Default)]
struct Thread {
    space: SpaceId,
    calls: CallStack,
    slot: Slot,
    /// The record of its last `syscall` instruction.
    syscall_record: u64,
    /// The call that it is in.
    syscall: Option<Syscall>,
    /// Its `rsp` at its last event.
    rsp: u64,
    fs_base: u64,
    is_first: bool,
    /// It has frames from before the snapshot that the recording starts from.
    is_old: bool,
    has_allocated: bool,
    /// The operands of a wait on a condition variable that a signal's handler has interrupted, and may cancel.
    interrupted_wait: Option<[u64; 6]>,
    /// Its `rsp` and the registers that its callers kept, when it called `exit`.
    exiting: Option<(u64, [u64; 6])>,
}

#[derive(Default)]
struct Space {
    heap: Heap,
    view: View,
    /// The stacks of threads that have ended, with their thread-local variables.
    dead_stacks: Vec<Range<u64>>,
    /// Its program has threads and debug information.
    knows_atomicity: bool,
    /// The records of the allocations that an unseen `new` may have made.
    unknown_families: Vec<u64>,
}

/// What all threads share.
struct Common {
    plan: Rc<Plan>,
    races: Races,
    findings: Findings,
    /// How many callers tell two findings apart.
    depth: usize,
    blocks: u64,
}

pub struct Detector {
    common: Common,
    shape_of: ShapeOf,
    threads: FxHashMap<ThreadId, Thread>,
    spaces: FxHashMap<SpaceId, Space>,
    /// The number of the last record.
    latest: u64,
    unchecked: BTreeSet<Unchecked>,
}

impl Detector {
    /// `replay` stands at its start. Findings count as one if they have the same `depth` innermost callers.
    pub fn new(
        plan: Rc<Plan>,
        replay: &Replay,
        shape_of: ShapeOf,
        depth: usize,
    ) -> Result<Self, ToolError> {
        let (races, findings, threads, spaces, unchecked) = Default::default();
        let common = Common { plan, races, findings, depth, blocks: 0 };
        let mut detector = Self { common, shape_of, threads, spaces, latest: 0, unchecked };
        let is_resumed = replay.recording().events_dropped().is_some();
        detector.resume_spaces(replay.threads().iter().map(|it| it.space).filter(|_| is_resumed));
        for thread in replay.threads() {
            if !is_resumed {
                detector.common.races.start_process(thread.pid, thread.pid);
            }
            detector.start_thread(replay, thread.id, None)?;
            detector.threads.entry(thread.id).and_modify(|it| it.is_old = is_resumed);
            detector.note_program(replay, thread.space);
        }
        Ok(detector)
    }

    /// The first of each stack, in the order in which they were made.
    pub fn findings(&self) -> &[Finding] {
        &self.common.findings.list
    }

    /// Only what happens from now on is to count.
    pub fn forget_findings(&mut self) {
        self.common.findings = Findings::default();
    }

    /// How many blocks have been allocated.
    pub fn blocks(&self) -> u64 {
        self.common.blocks
    }

    pub fn unchecked(&self) -> Vec<Unchecked> {
        let foreign =
            self.common.plan.files.all().into_iter().filter(|file| file.has_foreign_allocator);
        let foreign = foreign.map(|file| Unchecked::ForeignAllocator(file.name.clone()));
        let wanted = &self.common.plan.wanted;
        let matters = |it: &Unchecked| match it {
            Unchecked::NoLines(_) => wanted.races,
            Unchecked::NoAllocator(_) | Unchecked::ForeignAllocator(_) | Unchecked::OldBlocks => {
                wanted.heap || wanted.leaks
            }
        };
        self.unchecked
            .iter()
            .cloned()
            .chain(foreign)
            .filter(matters)
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect()
    }

    fn running<'a>(&'a mut self, replay: &'a Replay, thread: ThreadId) -> Option<Running<'a>> {
        let thread = self.threads.get_mut(&thread)?;
        let space = self.spaces.get_mut(&thread.space)?;
        Some(Running { replay, common: &mut self.common, thread, space })
    }
}

impl Tool for Detector {
    fn take(&mut self, replay: &Replay, turn: &Turn, first: u64, records: &[[u64; 2]]) {
        self.latest = first + records.len() as u64 - 1;
        self.running(replay, turn.thread).into_iter().for_each(|mut it| it.take(first, records));
    }

    fn before(&mut self, replay: &Replay, event: &Event) -> Result<(), ToolError> {
        self.before_event(replay, event)
    }

    fn after(&mut self, replay: &Replay, event: &Event) -> Result<(), ToolError> {
        self.after_event(replay, event)
    }
}
