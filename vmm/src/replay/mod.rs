//! Replay: runs each event's thread to the event's moment, checks that it is as recorded, and
//! applies the effects. There is no kernel here, so nothing can reach the host.

mod advance;
mod course;
mod cursor;
mod effects;
mod error;
mod evaluate;
mod lookout;
mod place;
mod signal_info;
mod stride;

use hindsight_replay_log::{Cause, Digest, ExitStatus, Moment};
use hindsight_replay_log::{ObjectId, Pid, Recording, SpaceId, Stream, ThreadId, Ticks, UserAddr};
use hindsight_translator::{Registers, VirtualCpu};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub(crate) use self::course::Course;
use self::cursor::Cursor;
pub use self::error::{Divergence, ReplayError};
pub use self::evaluate::Silence;
pub(crate) use self::lookout::Lookout;
pub use self::lookout::{Hit, Watch, WatchKind, Writer};
pub use self::place::WORK_PER_EVENT;
pub(crate) use self::place::{Place, Saved, Spot, Stage};
use self::stride::Stride;
use crate::assertion::Failure;
use crate::checks::Checks;
use crate::error::VmmError;
use crate::machine::{Machine, Program, ThreadInfo};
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

/// Where a replay's text goes.
pub trait Console {
    /// The recorded time of the text that follows.
    fn clock(&mut self, _unix_nanos: u64) {}
    /// The recorded program's output.
    fn output(&mut self, stream: Stream, bytes: &[u8]);
    /// What an assertion wrote to descriptor 1 or 2.
    fn assertion_output(&mut self, bytes: &[u8]);
    /// One `VASSERT_LOG`.
    fn assertion_log(&mut self, moment: Moment, tid: Pid, text: &[u8]);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resume {
    Continue,
    /// Until this thread has executed one instruction. Others run as recorded.
    Step(ThreadId),
    /// Until a thread of this process is about to run, which pauses as a step does.
    UntilProcess(Pid),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Pause {
    /// Before the instruction. Resuming executes it, whether or not the breakpoint is still set.
    Breakpoint,
    Stepped,
    /// Rewound, with `rip` at the site. Resuming goes on after the site.
    Failure(Failure),
    /// The current thread is about to take this Linux signal.
    Signal(u8),
    /// After the access when going forward, and before it when going back.
    Watch(Hit),
    /// The current thread is at the `syscall` instruction.
    SyscallEntry(u64),
    /// It is past it, with the result.
    SyscallReturn(u64),
    /// At the moment that was asked for.
    Arrived,
    /// Going back has reached the start of the program that is followed.
    FirstMoment,
    /// The current thread is at the first instruction of a new program. Breakpoints are gone.
    Exec,
    /// The last event is next: this is the last moment at which the program can be looked at.
    LastMoment,
    Interrupted,
    /// Nothing is left, and the digest has been checked. Resuming gives `End` again.
    End,
}

impl Pause {
    /// Whether an [`crate::Observer`] may pass it over.
    pub(crate) fn is_optional(&self) -> bool {
        use Pause::{Breakpoint, Signal, SyscallEntry, SyscallReturn, Watch};
        matches!(self, Breakpoint | Watch(_) | Signal(_) | SyscallEntry(_) | SyscallReturn(_))
    }
}

/// A recording being replayed.
pub struct Replay {
    recording: Recording,
    pub(crate) options: ReplayOptions,
    console: Box<dyn Console>,
    pub(crate) machine: Machine,
    cursor: Cursor,
    pub(crate) place: Place,
    stride: Stride,
    /// The process whose end is the last moment, if not the end of everything.
    pub(crate) followed: Option<Pid>,
    /// What is to pause the replay, and what the machine is set up for at present.
    pub(crate) lookout: Lookout,
    armed: Lookout,
    /// The last moments at which the thread that the course names was about to run an instruction.
    pub(crate) trail: Vec<Spot>,
    exit_status: Option<ExitStatus>,
    /// Once it has diverged, a replay never goes on.
    diverged: Option<Box<Divergence>>,
}

impl Replay {
    /// The replay stands at the first instruction.
    pub fn open(
        recording: &Recording,
        options: ReplayOptions,
        console: Box<dyn Console>,
    ) -> Result<Self, ReplayError> {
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
            Machine::new(Setup { platform, cpu, assertions, checks: checks.filter(|_| assertions) })
        });
        let mut replay = Self {
            recording: recording.clone(),
            options,
            console,
            cursor: Cursor::at(recording, 0)?,
            machine: machine.map_err(ReplayError::Machine)?,
            place: Place::default(),
            stride: Stride::default(),
            followed: None,
            lookout: Lookout::default(),
            armed: Lookout::default(),
            trail: Vec::new(),
            exit_status: None,
            diverged: None,
        };
        replay.machine.open_shelf(&header.command);
        if let Some(first) = replay.cursor.peek().cloned() {
            if first.cause != Cause::Start {
                let reason = "it is not the start".to_owned();
                return Err(ReplayError::Invalid { event: 0, reason });
            }
            replay.apply_event(0, &first, true)?;
            replay.place.current = replay.current_thread().map_or(first.thread, |thread| thread.id);
        }
        Ok(replay)
    }

    /// `interrupted` is asked every few milliseconds and at every event, so keep it cheap.
    pub fn resume(
        &mut self,
        how: Resume,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Pause, ReplayError> {
        self.forward(&Course::forward(how, Moment::END), interrupted)
    }

    /// Continues, and pauses at the latest at the first moment that is not before `until`.
    pub fn resume_until(
        &mut self,
        until: Moment,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Pause, ReplayError> {
        self.forward(&Course::forward(Resume::Continue, until), interrupted)
    }

    fn forward(
        &mut self,
        course: &Course,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<Pause, ReplayError> {
        self.place.shown.stepped = None;
        loop {
            let pause = self.advance(course, interrupted)?;
            if !matches!(pause, Pause::Failure(_)) || self.follows_current_thread() {
                return Ok(pause);
            }
        }
    }

    pub(crate) fn follows_current_thread(&self) -> bool {
        self.machine.thread(self.place.current).is_ok_and(|thread| self.follows(thread.info.pid))
    }

    /// Whether it stands at a [`Pause::LastMoment`].
    pub fn is_at_last_moment(&self) -> bool {
        self.place.stage == Stage::LastMomentShown
    }

    pub(crate) fn has_diverged(&self) -> bool {
        self.diverged.is_some()
    }

    /// Makes the end of this process a [`Pause::LastMoment`]. The breakpoints, signals, failures and
    /// new programs of other processes no longer pause.
    pub fn follow(&mut self, pid: Pid) {
        self.followed = Some(pid);
    }

    pub fn followed(&self) -> Option<Pid> {
        self.followed
    }

    pub fn recording(&self) -> &Recording {
        &self.recording
    }

    pub fn moment(&self) -> Moment {
        let Place { event, ticks, current, .. } = self.place;
        let next = self.cursor.peek().map_or(current, |event| event.thread);
        let rip = self.machine.thread(next).map_or(0, |thread| thread.registers.rip);
        Moment { event, ticks: Ticks(ticks), rip: UserAddr(rip) }
    }

    /// The recorded wall clock at the last event, in nanoseconds since 1970.
    pub fn clock(&self) -> u64 {
        self.place.clock
    }

    /// The ticks so far, and [`WORK_PER_EVENT`] for each event: a measure of the time that replay takes.
    pub fn work(&self) -> u64 {
        self.place.work()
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
        self.place.digests.value()
    }

    /// The digest that each space's memory has now.
    pub fn state_digests(&self) -> Result<Vec<Digest>, VmmError> {
        self.place.origins.keys().map(|&space| Ok(self.machine.digest(space)?.0)).collect()
    }

    /// After [`Pause::End`]: how the program ended, or `None` if the recording is incomplete.
    pub fn exit_status(&self) -> Option<ExitStatus> {
        self.exit_status
    }

    /// The thread that paused. There is none after the program has ended.
    pub fn current_thread(&self) -> Option<ThreadInfo> {
        let thread =
            self.machine.thread(self.place.current).ok().or_else(|| self.machine.threads().next());
        thread.map(|thread| thread.info.clone())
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
    pub fn read(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        buf: &mut [u8],
    ) -> Result<usize, VmmError> {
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

    pub fn set_breakpoint(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        enabled: bool,
    ) -> Result<(), VmmError> {
        self.machine.memory(space)?;
        let (breakpoints, breakpoint) = (&mut self.lookout.breakpoints, (space, addr.0));
        if enabled {
            breakpoints.insert(breakpoint)
        } else {
            breakpoints.remove(&breakpoint)
        };
        Ok(())
    }

    pub fn set_watch(&mut self, watch: Watch, enabled: bool) {
        self.lookout.watches.retain(|&other| other != watch);
        self.lookout.watches.extend(enabled.then_some(watch));
    }

    pub fn catch_syscalls(&mut self, enabled: bool) {
        self.lookout.syscalls = enabled;
    }
}
