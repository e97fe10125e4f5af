//! Replay: runs each event's thread to the event's moment, checks that it is as recorded, and
//! applies the effects. There is no kernel here, so nothing can reach the host.
//!
//! A [`Replay`] only executes. It can be run to its next failure with [`Replay::resume`], or driven a
//! [`Turn`] at a time by a caller that has reasons of its own to stop, such as a debugger.

mod batch;
mod cursor;
mod diversion;
mod effects;
mod error;
mod evaluate;
mod execute;
mod export;
mod limit;
mod overlap;
mod position;
mod ring;
mod snapshot;
mod stops;
mod stride;
mod text;
mod trace;

use std::collections::BTreeMap;
use std::rc::Rc;

use hindsight_replay_log::{Cause, Digest, Effect, Event, ExitStatus, Moment};
use hindsight_replay_log::{ObjectId, Recording, SpaceId, ThreadId, Ticks, UserAddr};
use hindsight_translator::{Registers, VirtualCpu};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use self::cursor::Cursor;
pub use self::error::{Divergence, ReplayError};
pub use self::execute::{MemoryAccess, Outcome, RunResult, Turn, Watched};
pub use self::export::PageAddress;
pub use self::limit::{RunLimit, Stepping};
use self::overlap::Overlap;
pub use self::overlap::Passed;
use self::position::Stage;
pub use self::position::{Mark, Position};
pub use self::ring::PassedCalls;
use self::ring::RingContent;
pub use self::snapshot::ReplaySnapshot;
use self::stops::CompiledConditions;
pub use self::stops::Conditions;
use self::stride::Stride;
use self::text::TextWatch;
pub use self::text::{Written, descriptor_written};
use crate::assertion::Failure;
use crate::checks::Checks;
use crate::console::Console;
use crate::error::VmmError;
use crate::machine::{Machine, MachinePool, Program, ThreadInfo};
use crate::objects::ObjectInfo;
use crate::platform::PlatformKind;
use crate::regions::{RESERVED, RegionMap};
use crate::space::{Setup, Site};

#[derive(Clone, Copy, Debug)]
pub struct ReplayOptions {
    pub platform: PlatformKind,
    pub assertions: bool,
    /// Ticks after which an assertion counts as never ending.
    pub assertion_limit: Ticks,
    pub checks: Option<&'static Checks>,
}

/// A recording being replayed.
pub struct Replay {
    recording: Recording,
    options: ReplayOptions,
    console: Box<dyn Console>,
    machine: Machine,
    cursor: Cursor,
    position: Position,
    stride: Stride,
    ring: RingContent,
    overlap: Overlap,
    text_watch: TextWatch,
    conditions: CompiledConditions,
    /// The ticks of the anchors that have been found, by the event before each.
    anchors: BTreeMap<u64, u64>,
    /// It has come to an event whose thread ran directly.
    has_met_uncounted: bool,
    exit_status: Option<ExitStatus>,
    /// Once it has diverged, a replay never goes on.
    diverged: Option<Box<Divergence>>,
}

impl Replay {
    /// The replay stands at the first instruction. It also gives the first event, which has been applied.
    pub fn open(
        pool: &MachinePool,
        recording: &Recording,
        options: ReplayOptions,
        console: Box<dyn Console>,
    ) -> Result<(Self, Option<Rc<Event>>), ReplayError> {
        // Every space and object takes a descriptor, and the recorder had all that there were.
        let limit = getrlimit(Resource::Nofile);
        let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
        let header = recording.header();
        if header.reserved != RESERVED {
            return Err(ReplayError::Invalid {
                event: 0,
                reason: format!("it reserves {}, not {RESERVED}", header.reserved),
            });
        }
        let cpu = VirtualCpu::from_names(&header.cpu.features).map_err(VmmError::MissingFeatures);
        let ReplayOptions { platform, assertions, checks, .. } = options;
        let machine = cpu.and_then(|cpu| {
            Machine::new(
                Setup {
                    platform,
                    cpu,
                    assertions,
                    checks: checks.filter(|_| assertions),
                    is_real: false,
                },
                pool,
            )
        });
        let mut replay = Self {
            recording: recording.clone(),
            options,
            console,
            cursor: Cursor::at(recording, 0)?,
            machine: machine.map_err(ReplayError::Machine)?,
            position: Position::default(),
            stride: Stride::default(),
            ring: RingContent::default(),
            overlap: Overlap::default(),
            text_watch: TextWatch::default(),
            conditions: CompiledConditions::default(),
            anchors: BTreeMap::new(),
            has_met_uncounted: false,
            exit_status: None,
            diverged: None,
        };
        replay.machine.load_code(&header.command);
        let first = replay.cursor.peek().cloned();
        if let Some(first) = &first {
            if first.cause != Cause::Start {
                let reason = "it is not the start".to_owned();
                return Err(ReplayError::Invalid { event: 0, reason });
            }
            replay.apply_event(0, first, true)?;
            replay.position.current =
                replay.current_thread().map_or(first.thread, |thread| thread.id);
        }
        Ok((replay, first))
    }

    /// How many anchors it knows the moments of. Only toward those can it [step](Stepping::NearEnd).
    pub fn anchors_found(&self) -> usize {
        self.anchors.len()
    }

    pub fn has_diverged(&self) -> bool {
        self.diverged.is_some()
    }

    pub fn options(&self) -> ReplayOptions {
        self.options
    }

    /// `None` at the end of the log, and before damage.
    pub fn next_event(&self) -> Option<&Event> {
        self.cursor.peek().map(Rc::as_ref)
    }

    pub fn is_next_event_last(&self) -> bool {
        self.cursor.is_last()
    }

    /// Whether the next event's thread is at the event's moment, so that the event can be applied.
    pub fn has_arrived(&self) -> bool {
        self.position.stage == Stage::Arrived
    }

    /// Whether the current thread stands at an assertion that has just failed.
    pub fn is_at_failure(&self) -> bool {
        self.position.stage == Stage::AtFailure
    }

    /// The `siginfo_t` of the signal that `thread` is about to take, if it stands at one.
    pub fn signal_info(&self, thread: ThreadId) -> Option<&[u8]> {
        let event =
            self.next_event().filter(|event| event.thread == thread && self.has_arrived())?;
        event.effects.iter().find_map(|effect| match effect {
            Effect::SignalInfo { bytes } => Some(bytes.as_slice()),
            _ => None,
        })
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    pub fn moment(&self) -> Moment {
        let Position { event, ticks, current, .. } = self.position;
        let next = self.cursor.peek().map_or(current, |event| event.thread);
        let rip = self.machine.thread(next).map_or(0, |thread| thread.registers.rip);
        Moment { event, ticks: Ticks(ticks), rip: UserAddr(rip) }
    }

    /// The recorded wall clock at the last event, in nanoseconds since 1970.
    pub fn clock(&self) -> u64 {
        self.position.clock
    }

    /// The ticks so far, and [`crate::WORK_PER_EVENT`] for each event: a measure of the time that replay takes.
    pub fn work(&self) -> u64 {
        self.position.work()
    }

    /// The text of the check of this number.
    pub fn check_text(&self, number: u16) -> Option<&str> {
        Some(&self.options.checks?.checks.get(usize::from(number))?.text)
    }

    /// Where the assertion is that the current thread has just failed.
    pub fn site(&self, failure: &Failure) -> Option<Site> {
        let memory = self.machine.memory(self.current_thread()?.space).ok()?;
        Some(
            failure
                .check
                .map_or_else(|| memory.site(&self.machine.objects, failure.site), Site::Check),
        )
    }

    /// The memory digests so far, recomputed from the machine and combined.
    pub fn digest(&self) -> Digest {
        self.position.digests.value()
    }

    /// The digest that each space's memory has now.
    pub fn state_digests(&self) -> Result<Vec<Digest>, VmmError> {
        self.machine.space_ids().map(|space| Ok(self.machine.digest(space)?.0)).collect()
    }

    /// After [`Self::finish`]: how the program ended, or `None` if the recording is incomplete.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.exit_status
    }

    /// The thread whose turn it is or last was. There is none after the program has ended.
    pub fn current_thread(&self) -> Option<ThreadInfo> {
        let thread = self
            .machine
            .thread(self.position.current)
            .ok()
            .or_else(|| self.machine.threads().next());
        thread.map(|thread| thread.info.clone())
    }

    /// The thread whose turn it is or last was, even if it has ended.
    pub fn current_thread_id(&self) -> ThreadId {
        self.position.current
    }

    pub fn thread(&self, id: ThreadId) -> Option<&ThreadInfo> {
        self.machine.thread(id).ok().map(|thread| &thread.info)
    }

    pub fn threads(&self) -> Vec<ThreadInfo> {
        self.machine.threads().map(|thread| thread.info.clone()).collect()
    }

    pub fn registers(&self, thread: ThreadId) -> Result<Registers, VmmError> {
        Ok(self.machine.thread(thread)?.registers)
    }

    /// A canonical image in the standard XSAVE layout.
    pub fn vector_state(&mut self, thread: ThreadId) -> Result<Vec<u8>, VmmError> {
        Ok(self.machine.vector_state(thread)?.image())
    }

    /// Reads up to the first byte that the guest could not read, and says how many it got.
    pub fn read(&self, space: SpaceId, addr: UserAddr, buf: &mut [u8]) -> Result<usize, VmmError> {
        self.machine.memory(space)?.read(addr, buf)
    }

    pub fn regions(&self, space: SpaceId) -> Result<&RegionMap, VmmError> {
        Ok(self.machine.memory(space)?.regions())
    }

    pub fn object(&self, object: ObjectId) -> Result<ObjectInfo<'_>, VmmError> {
        Ok(self.machine.objects.get(object)?.info())
    }

    pub fn program(&self, space: SpaceId) -> Option<&Program> {
        self.machine.program(space)
    }

    /// Whether the object is a stored file that never changes.
    pub fn is_fixed(&self, object: ObjectId) -> bool {
        self.machine.objects.get(object).is_ok_and(|object| object.is_fixed())
    }

    pub fn space_count(&self) -> usize {
        self.machine.space_ids().len()
    }
}
