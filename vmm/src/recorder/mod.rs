//! Recording: running threads for a kernel, and turning what happens into events.
//!
//! An event is opened when a thread stops by itself, or when the kernel first acts on one that did
//! not. Changes join the open event, which is closed before its thread runs again.

mod aims;
mod anchors;
mod changes;
mod fast_path;
mod files;
mod forks;
mod groups;
mod host_thread;
mod known_tails;
mod last_digest;
mod leases;
mod lineage;
mod order;
mod outside;
mod processes;
mod questions;
mod relay;
mod ring;
mod robust_lists;
mod runs;
mod shadow_step;
mod snapshots;
mod start_up;
mod storing;
mod tails;
mod tracee;
mod witnesses;

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::ops::ControlFlow::{self, Break, Continue};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use hindsight_abi::call::int;
use hindsight_replay_log::{
    ByteBuf, Cause, CpuDescription, DigestChain, Effect, Ending, Event, ExitStatus, Header,
    ObjectId,
};
use hindsight_replay_log::{
    Register, SpaceId, ThreadId, TickCount, Ticks, Trailer, UserAddr, Writer,
};
use hindsight_translator::{External, VirtualCpu, flags};

use self::aims::Aims;
pub use self::aims::{Aim, AimSite};
use self::anchors::Known;
pub use self::fast_path::{BegunCall, FastPath, Ran, SignalChanges};
pub use self::files::Follow;
use self::files::Followed;
use self::forks::Forks;
pub use self::host_thread::HostThread;
use self::known_tails::Tails;
use self::last_digest::Hashers;
use self::leases::Leases;
use self::order::{Order, Place};
pub use self::processes::Departure;
use self::processes::Processes;
use self::ring::Counter;
use self::robust_lists::RobustLists;
pub use self::runs::Pace;
use self::runs::Run;
use self::snapshots::Snapshots;
pub use self::start_up::StartUp;
use self::start_up::StartUpRun;
use self::storing::Storing;
pub use self::tracee::{LentTracee, TraceeChanges};
use crate::error::{Invalid, VmmError};
use crate::event::{WORK_PER_EVENT, cause_of};
use crate::fingerprint::event_check;
use crate::machine::{Machine, MachinePool};
use crate::platform::PlatformKind;
use crate::regions::RESERVED;
use crate::space::{Fault, RunExit, RunMode, SavedCode, Setup};

/// A thread that only computes still gets an event this often, so that a crash loses little.
const PROGRESS_NANOS: u64 = 250_000_000;

// Digests are spaced by work and not by time, so that the same run always has the same ones. Work is
// counted in ticks, and the gap keeps digests near a hundredth of the run.
const WORK_PER_PAGE: u64 = 100_000;
const LEAST_WORK_PER_DIGEST: u64 = 1 << 28;

/// Run until `ticks` have retired, then for `instructions` more.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    pub ticks: Ticks,
    pub instructions: u32,
}

/// What is left of a slice.
#[derive(Clone, Copy)]
struct Left {
    /// `None` once only instructions are.
    ticks: Option<u64>,
    instructions: u32,
    retired: Ticks,
}

impl Left {
    fn new(ticks: Option<u64>, instructions: u32) -> Self {
        Self { ticks, instructions, retired: Ticks(0) }
    }

    fn spend(&mut self, retired: u64) {
        self.ticks = self.ticks.map(|ticks| ticks.saturating_sub(retired));
        self.retired.0 += retired;
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RawSyscall {
    pub number: u64,
    pub args: [u64; 6],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    Timestamp,
    Random,
}

/// Why a thread is back with the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// `rip`, `rcx` and `r11` are already as after the instruction; `rax` still holds the number.
    Syscall(RawSyscall),
    /// The instruction waits for [`Recorder::answer`].
    Query(Query),
    Fault(Fault),
    SliceSpent,
    Reached(Aim),
}

/// Why the kernel acts on a thread that did not just stop by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Occasion {
    SyscallEnd,
    Signal(u8),
    /// Something is done for its tracer.
    Tracer,
}

/// The one handle through which a kernel changes the machine. Every change is applied and logged.
pub struct Recorder {
    machine: Machine,
    log: Writer,
    saved_code: Option<SavedCode>,
    start_up: Option<StartUpRun>,
    aims: Aims,
    open: Option<Event>,
    /// The thread that ran or had an event last.
    current: ThreadId,
    /// Its ticks since the last event, if it has run since.
    unlogged: Option<u64>,
    /// The threads that have run directly since their last events, so that their ticks are estimates.
    uncounted: BTreeMap<ThreadId, Known>,
    waiting: Option<External>,
    /// Threads that owe a trap for an instruction that was an event.
    trapped: BTreeSet<ThreadId>,
    total_ticks: u64,
    time_limit: Option<Duration>,
    clock: u64,
    logged_clock: u64,
    work_before_digest: u64,
    digests: DigestChain,
    event_count: u64,
    /// The slices of real threads that the kernel has not taken up, in the order in which they last left the cache.
    runs: Vec<Run>,
    /// How often each thread has been halted since a run of its own last ended by itself.
    halts: BTreeMap<ThreadId, u32>,
    order: Order,
    leases: Leases,
    hashers: Hashers,
    forks: Forks,
    /// It has them if only the end is kept.
    snapshots: Option<Snapshots>,
    has_timed_out: bool,
    storing: Storing,
    counter: Counter,
    processes: Processes,
    followed: BTreeMap<ObjectId, Followed>,
    tails: Tails,
    /// A relay is under way, so an event is about the thread's next instruction.
    is_relaying: bool,
    stepped_relays: u64,
    robust_lists: RobustLists,
    /// The objects that have lost their last mapping.
    unmapped: BTreeSet<ObjectId>,
    /// The last number given to a thread, a space and an object.
    numbers: [u32; 3],
}

impl Recorder {
    /// Starts the platform, then makes the recording's directory and opens the first event.
    pub fn create(
        path: &Path,
        command: &[OsString],
        platform: PlatformKind,
        cpu: VirtualCpu,
    ) -> Result<Self, VmmError> {
        Self::create_in(&MachinePool::default(), path, command, platform, cpu)
    }

    /// The same for guests that are real processes of the host's.
    pub fn create_real(
        path: &Path,
        command: &[OsString],
        platform: PlatformKind,
        cpu: VirtualCpu,
    ) -> Result<Self, VmmError> {
        let setup = Setup { platform, cpu, assertions: false, checks: None, is_real: true };
        let mut recorder = Self::with(setup, &MachinePool::default(), path, command)?;
        recorder.log.keep_up();
        Ok(recorder)
    }

    /// As [`Self::create`], with what the pool's earlier machines have left.
    pub fn create_in(
        pool: &MachinePool,
        path: &Path,
        command: &[OsString],
        platform: PlatformKind,
        cpu: VirtualCpu,
    ) -> Result<Self, VmmError> {
        let setup = Setup { platform, cpu, assertions: false, checks: None, is_real: false };
        Self::with(setup, pool, path, command)
    }

    fn with(
        setup: Setup,
        pool: &MachinePool,
        path: &Path,
        command: &[OsString],
    ) -> Result<Self, VmmError> {
        let Setup { platform, cpu, .. } = &setup;
        let header = Header {
            release: env!("CARGO_PKG_VERSION").to_owned(),
            command: command.iter().map(|word| ByteBuf::from(word.as_bytes())).collect(),
            directory: ByteBuf::from(
                std::env::current_dir().unwrap_or_default().as_os_str().as_bytes(),
            ),
            platform: platform.name().to_owned(),
            cpu: CpuDescription {
                vendor: VirtualCpu::vendor(),
                brand: VirtualCpu::brand(),
                features: cpu.feature_names().into_iter().map(str::to_owned).collect(),
            },
            reserved: RESERVED,
        };
        let (thread, ticks, rip, check, effects) = Default::default();
        let machine = Machine::new(setup, pool)?;
        Ok(Self {
            log: Writer::create(path, &header)?,
            saved_code: machine.load_code(&header.command),
            machine,
            start_up: None,
            aims: Aims::default(),
            open: Some(Event { thread, ticks, rip, cause: Cause::Start, check, effects }),
            current: thread,
            unlogged: None,
            uncounted: BTreeMap::new(),
            waiting: None,
            trapped: BTreeSet::new(),
            total_ticks: 0,
            time_limit: None,
            clock: 0,
            logged_clock: 0,
            work_before_digest: LEAST_WORK_PER_DIGEST,
            digests: DigestChain::default(),
            event_count: 0,
            runs: Vec::new(),
            halts: BTreeMap::new(),
            order: Order::default(),
            leases: Leases::default(),
            hashers: Hashers::default(),
            forks: Forks::default(),
            snapshots: None,
            has_timed_out: false,
            storing: Storing::default(),
            counter: Counter::default(),
            processes: Processes::default(),
            followed: BTreeMap::new(),
            tails: Tails::default(),
            is_relaying: false,
            stepped_relays: 0,
            robust_lists: RobustLists::default(),
            unmapped: BTreeSet::new(),
            numbers: [0; 3],
        })
    }

    pub fn cpu(&self) -> &VirtualCpu {
        self.machine.cpu()
    }

    /// For settings of the log, before the first event.
    pub fn log_mut(&mut self) -> &mut Writer {
        &mut self.log
    }

    /// Whether a replay with assertions might have evaluated one by now. No thread must have run directly.
    pub fn has_skipped_sites(&self) -> bool {
        self.machine.has_skipped_sites()
    }

    /// How many events have been logged, but for the fast path's.
    pub fn event_count(&self) -> u64 {
        self.event_count
    }

    /// Ticks retired by all threads so far.
    pub fn total_ticks(&self) -> Ticks {
        Ticks(self.total_ticks)
    }

    /// From now on a slice also ends after about this long. Not for a run that must be repeatable.
    pub fn limit_slices(&mut self, time: Duration) {
        self.time_limit = Some(time);
    }

    /// For a thread that is not real. One that is has [`Self::start`].
    pub fn run(&mut self, thread: ThreadId, slice: Slice) -> Result<Stop, VmmError> {
        self.run_for(thread, Left::new(Some(slice.ticks.0), slice.instructions))
    }

    pub fn step(&mut self, thread: ThreadId, instructions: u32) -> Result<Stop, VmmError> {
        self.run_for(thread, Left::new(None, instructions))
    }

    fn run_for(&mut self, thread: ThreadId, mut left: Left) -> Result<Stop, VmmError> {
        self.begin_slice(thread)?;
        loop {
            let mode = match self.next_mode(thread, left)? {
                Continue(mode) => mode,
                Break(stop) => return Ok(stop),
            };
            if let Some(aim) = self.reach_aim(thread)? {
                return Ok(Stop::Reached(aim));
            }
            self.close()?;
            let (retired, exit) = self.run_guest(thread, mode)?;
            if retired != 0 {
                self.aims.note_ticks(thread);
            }
            self.unlogged = Some(self.unlogged.unwrap_or(0) + retired);
            self.count_ticks(retired);
            left.spend(retired);
            if let Some(stop) = self.take_exit(thread, &mut left, exit)? {
                return Ok(stop);
            }
        }
    }

    fn begin_slice(&mut self, thread: ThreadId) -> Result<(), VmmError> {
        if thread != self.current {
            self.turn_to(thread)?;
        }
        self.take_in_digest(false)?;
        if self.work_before_digest == 0 && !self.forks.is_hashing() {
            self.log_digest(self.machine.thread(thread)?.info.space)?;
        }
        if self.clock.saturating_sub(self.logged_clock) >= PROGRESS_NANOS {
            self.event()?;
        }
        self.close()
    }

    /// How the thread is to run next, or else how its slice ends.
    fn next_mode(
        &mut self,
        thread: ThreadId,
        Left { ticks, instructions, .. }: Left,
    ) -> Result<ControlFlow<Stop, RunMode>, VmmError> {
        if self.trapped.remove(&thread) {
            let next = UserAddr(self.registers(thread)?.rip);
            return Ok(Break(Stop::Fault(Fault::Debug { next })));
        }
        Ok(match (ticks, self.time_limit) {
            (Some(ticks), Some(time)) => Continue(RunMode::TicksWithin(ticks, time)),
            (Some(ticks), None) => Continue(RunMode::Ticks(ticks)),
            (None, _) if instructions == 0 => Break(Stop::SliceSpent),
            (None, _) => Continue(RunMode::Step { instructions, before: None, may_tick: true }),
        })
    }

    fn count_ticks(&mut self, retired: u64) {
        self.total_ticks += retired;
        self.work_before_digest = self.work_before_digest.saturating_sub(retired);
    }

    /// Deals with the end of the current thread's run. Gives a stop if that ends its slice too.
    fn take_exit(
        &mut self,
        thread: ThreadId,
        left: &mut Left,
        exit: RunExit,
    ) -> Result<Option<Stop>, VmmError> {
        match (&exit, left.ticks) {
            (RunExit::TicksSpent, _) => left.ticks = None,
            (RunExit::Stepped { instructions: done }, None) => {
                left.instructions = left.instructions.saturating_sub(*done)
            }
            (RunExit::Stepped { .. }, Some(_)) | (RunExit::Breakpoint, _) => {}
            (&RunExit::Relay(stop), _) => return self.relay(thread, stop).map(Some),
            (_, ticks) => {
                // An event counts as a tick here, so that a loop of far jumps is preempted too.
                match ticks {
                    Some(ticks) => left.ticks = ticks.checked_sub(1),
                    None => left.instructions = left.instructions.saturating_sub(1),
                }
                return self.stopped(exit);
            }
        }
        Ok(None)
    }

    /// Opens the event for a thread that stopped by itself, and deals with what needs no kernel.
    fn stopped(&mut self, exit: RunExit) -> Result<Option<Stop>, VmmError> {
        let registers = self.registers(self.current)?;
        let cause = cause_of(&exit, &registers).ok_or(VmmError::Corrupted(registers.rip))?;
        let was_direct = self.uncounted.contains_key(&self.current);
        self.open_event(cause)?;
        if let (RunExit::Fault(fault), true) = (&exit, was_direct) {
            self.log_traces_of_fault(*fault, &registers)?;
        }
        Ok(match (exit, cause) {
            (RunExit::Syscall { next }, Cause::Syscall { number, args }) => {
                // The log has a short form for a call that names all three.
                let values = vec![
                    (Register::Rcx, next),
                    (Register::R11, registers.rflags),
                    (Register::Rip, next),
                ];
                self.change(Effect::Registers { thread: self.current, values })?;
                Some(Stop::Syscall(RawSyscall { number, args }))
            }
            (RunExit::External(external), _) => {
                self.waiting = Some(external);
                match external {
                    External::Rdtsc { .. } | External::Rdtscp { .. } => {
                        Some(Stop::Query(Query::Timestamp))
                    }
                    External::Rdrand { .. } | External::Rdseed { .. } => {
                        Some(Stop::Query(Query::Random))
                    }
                    _ => {
                        self.answer(0)?;
                        if let (External::Cpuid { .. }, Some(board)) = (external, self.board()) {
                            let (low, after) =
                                (|word| int(word).cast_unsigned(), self.registers(self.current)?);
                            let answer = [after.rax, after.rbx, after.rcx, after.rdx].map(low);
                            board.publish_leaf([registers.rax, registers.rcx].map(low), answer);
                        }
                        None
                    }
                }
            }
            (RunExit::Fault(fault), _) => Some(Stop::Fault(fault)),
            _ => None,
        })
    }

    /// Finishes the instruction that stopped with a [`Query`].
    pub fn answer(&mut self, value: u64) -> Result<(), VmmError> {
        let mut registers = self.registers(self.current)?;
        self.trapped.extend((registers.rflags & flags::TRAP != 0).then_some(self.current));
        self.waiting.take().ok_or(Invalid::NoQuery)?.complete(
            &mut registers,
            self.machine.cpu(),
            value,
        );
        self.set_registers(self.current, &registers)
    }

    /// Opens a new event for `thread`, where it stands.
    pub fn begin(&mut self, thread: ThreadId, occasion: Occasion) -> Result<(), VmmError> {
        self.turn_to(thread)?;
        self.open_event(match occasion {
            Occasion::SyscallEnd => Cause::SyscallEnd,
            Occasion::Tracer => Cause::Preempt,
            Occasion::Signal(signal) => Cause::Signal(signal),
        })
    }

    /// Hands the open event to the log. Call before sleeping, so that a crash does not lose it.
    pub fn flush(&mut self) -> Result<(), VmmError> {
        // With no thread, a later change would have no moment for an event of its own.
        if self.machine.threads().next().is_none() {
            return Ok(());
        }
        self.take_in_copies()?;
        self.close().and_then(|()| self.write_what_is_due())
    }

    /// It is logged with the next event, if a millisecond has passed.
    pub fn set_clock(&mut self, unix_nanos: u64) {
        self.clock = unix_nanos;
    }

    /// The guests are being ended as their time is up.
    pub fn note_timeout(&mut self) {
        self.has_timed_out = true;
    }

    /// Every space must have ended.
    pub fn finish(mut self, status: ExitStatus) -> Result<(), VmmError> {
        self.await_all_copies()?;
        if self.open.is_some() {
            self.take_in_digest(true)?;
        }
        self.close()?;
        self.write_all()?;
        let ending = if self.has_timed_out { Ending::TimedOut(status) } else { status.into() };
        self.log.finish(Trailer { ending, digest: self.digests.value() })?;
        self.saved_code.into_iter().for_each(|saved_code| self.machine.save_code(saved_code));
        Ok(())
    }

    /// Logs where the thread that ran last stands, if `thread` is another.
    fn turn_to(&mut self, thread: ThreadId) -> Result<(), VmmError> {
        if let Ok(space) = self.machine.thread(thread).map(|it| it.info.space) {
            self.capture_if_owed(space);
        }
        if thread != self.current && self.unlogged.is_some() {
            self.open_event(Cause::Preempt)?;
        }
        self.current = thread;
        self.close()
    }

    fn open_event(&mut self, cause: Cause) -> Result<(), VmmError> {
        self.close()?;
        let (thread, registers) = (self.current, self.registers(self.current)?);
        let is_exact = self.uncounted.remove(&thread).is_none();
        let ticks = TickCount::new(Ticks(self.unlogged.take().unwrap_or(0)), is_exact);
        let rip = UserAddr(registers.rip);
        self.open = Some(Event {
            thread,
            ticks,
            rip,
            cause,
            check: event_check(cause, ticks, &registers),
            effects: Vec::new(),
        });
        if matches!(cause, Cause::Syscall { .. }) && !self.runs.is_empty() {
            self.order.open = Place::Opened(self.next_in_sequence());
        }
        self.work_before_digest = self.work_before_digest.saturating_sub(WORK_PER_EVENT);
        Ok(())
    }

    /// The open event. Call before a change, as a new event checks the registers before its effects.
    fn event(&mut self) -> Result<&mut Event, VmmError> {
        if self.open.is_none() {
            if self.machine.thread(self.current).is_err() {
                self.current =
                    self.machine.threads().next().map_or(self.current, |thread| thread.info.id);
            }
            self.halt_thread(self.current);
            self.open_event(if self.is_relaying { Cause::Outside } else { Cause::Preempt })?;
        }
        Ok(self.open.as_mut().expect("an event was just opened"))
    }

    fn close(&mut self) -> Result<(), VmmError> {
        self.open.take().map_or(Ok(()), |event| self.log_in_order(event))
    }

    /// Logs a fact, or a change that has been made.
    fn note(&mut self, effect: Effect) -> Result<(), VmmError> {
        self.start_up.iter_mut().for_each(|start_up| start_up.see(&effect, &self.machine));
        self.event()?;
        self.order.see(&effect);
        self.tell_snapshots(&effect);
        self.event()?.effects.push(effect);
        Ok(())
    }

    /// Makes a change and logs it.
    fn change(&mut self, effect: Effect) -> Result<(), VmmError> {
        self.prepare_copies_for(&effect)?;
        self.make_way_for(&effect)?;
        self.event()?;
        self.machine.apply(&effect)?;
        // It may have joined another group.
        if let Effect::Map { space, .. } | Effect::Protect { space, .. } = effect {
            self.halt(space);
        }
        self.note(effect)
    }

    fn log_digest(&mut self, space: SpaceId) -> Result<(), VmmError> {
        // A service would feel the pause.
        let deferred = if self.snapshots.is_some() { self.defer_digest(space) } else { Ok(None) };
        let pages = match self.unless_lost(deferred)?.flatten() {
            Some(pages) => pages,
            None => {
                let Some((digest, pages)) = self.digest(space, &[])? else { return Ok(()) };
                self.note(Effect::Digest { space, digest }).map(|()| pages)?
            }
        };
        self.work_before_digest = LEAST_WORK_PER_DIGEST.max(pages * WORK_PER_PAGE);
        Ok(())
    }
}
