//! The VMM's part in evaluating an assertion.
//!
//! An assertion that holds, and needs nothing from us, is entered and rewound by the runtime alone.
//! As soon as its body leaves the cache for any reason, the VMM sees it through and rewinds it.

mod call;
mod reads;
mod sandbox;
mod undo;

use hindsight_abi::layout::{CHECK_SHIFT, SITE_VECTOR};
use hindsight_abi::undo::{LIBRARY_MARK, LOAD_MARK};
use hindsight_replay_log::{AddrRange, Moment, PAGE_SIZE, Pid, Ticks, UserAddr};
use hindsight_translator::{
    Access, ExitKind, External, Hypercall, Mode, Outcome, Phase, Raise, Registers, SITE_LEN, Step,
    Unfetchable,
};
use serde::{Deserialize, Serialize};

pub use self::call::{Called, Calls};
pub use self::reads::Reads;
use self::sandbox::Sandbox;
use self::undo::Undo;
use crate::checks::GATE;
use crate::console::Console;
use crate::error::VmmError;
use crate::helper::wild;
use crate::index;
use crate::objects::Objects;
use crate::space::{CacheEntry, CacheExit, Fault, Site, Space, Tally, guest_registers};

pub const DEFAULT_ASSERTION_LIMIT: Ticks = Ticks(1 << 32);

/// The longest message or line of log.
const MOST_TEXT: u64 = 64 << 10;
/// What a service of ours costs in fuel, so that a body that loops over one also ends in good time.
const FUEL_PER_SERVICE: u64 = 4096;
/// Of a repeated instruction's accesses, only so many bytes are traced.
const MOST_TRACED: u64 = 1 << 20;
/// The ticks of assertions in one run: a few milliseconds' worth.
const ALLOWANCE: u64 = 1 << 22;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FailureKind {
    False,
    Crashed,
    Timeout,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Failure {
    pub kind: FailureKind,
    pub site: UserAddr,
    /// The number of the check, if it is one, in which case `site` is its function's entry.
    pub check: Option<u16>,
    /// The text of `VASSERT_MSG`, or how the body ended.
    pub message: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AssertionCounts {
    /// Bodies entered, failed and skipped ones included.
    pub evaluated: u64,
    pub failed: u64,
    pub skipped: u64,
}

/// How far the checks before one instruction have got.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct CheckProgress {
    pub next: u16,
    /// It has failed and was undone, model and all. It runs again for the model's sake alone.
    pub is_reported: bool,
}

pub enum Ending {
    SiteDone,
    CheckDone,
    Failed(Failure),
}

/// How far a replay has got.
#[derive(Clone, Copy)]
pub struct Progress {
    /// The last event, and the ticks since.
    pub event: u64,
    pub ticks: u64,
    /// The recorded wall clock, in nanoseconds since 1970.
    pub clock: u64,
}

/// What bodies may learn of the replay, and where their results go.
pub struct Assertions<'a> {
    pub console: &'a mut dyn Console,
    /// If there is one, the evaluation is only repeated to learn what it reads, and is not counted.
    pub reads: Option<Reads>,
    /// If not, sites are passed, and checks run only if they keep a model.
    pub counts: bool,
    pub checks: CheckProgress,
    pub limit: Ticks,
    /// Where the run is once the runtime has answered these system calls, and so many ticks have retired.
    pub progress: &'a dyn Fn(&hindsight_abi::fast_path::Calls, u64) -> Result<Progress, VmmError>,
    pub pid: Pid,
    pub tid: Pid,
}

impl Assertions<'_> {
    /// Call before the space runs.
    pub fn prepare(&self, space: &Space) {
        let shared = space.memory.shared();
        let (run, control) = (&shared.settings().run, shared.control());
        let keeps_state = space.checks().is_some_and(|checks| checks.keep_state);
        run.full_fuel.set(self.limit.0.saturating_add(1));
        run.evaluates_sites.set(self.counts.into());
        run.evaluates_checks.set((self.counts || keeps_state).into());
        control.allowance.set(ALLOWANCE);
        let vmm_rewinds = self.reads.is_some() || space.memory.may_copy_changeable_pages();
        control.mailbox.vmm_rewinds.set(vmm_rewinds.into());
    }
}

#[derive(PartialEq, Eq)]
enum Verdict {
    Held,
    Happened,
    /// It would have had to wait for a thread that is frozen, or for a guest kernel.
    Skipped,
    Failed(FailureKind, Vec<u8>),
}

impl Verdict {
    fn crashed(how: impl std::fmt::Display) -> Self {
        Self::Failed(FailureKind::Crashed, how.to_string().into_bytes())
    }
}

struct Evaluation<'a, 'b> {
    space: &'a mut Space,
    objects: &'a Objects,
    context: &'a mut Assertions<'b>,
    /// That of the site.
    moment: Moment,
    unix_nanos: u64,
    registers: Registers,
    undo: Undo,
    sandbox: Sandbox,
    is_muted: bool,
    /// The body has said that its condition is false, and is making the message.
    is_false: bool,
}

/// Takes over a body that has left the cache, `ticks` into the run. Afterwards the machine is as it
/// was at the site, where `registers` then stand.
pub fn finish(
    space: &mut Space,
    objects: &Objects,
    context: &mut Assertions<'_>,
    registers: &mut Registers,
    exit: CacheExit,
    ticks: u64,
) -> Result<Ending, VmmError> {
    let name = space.memory.shared().slots().site.get();
    let site = UserAddr(name & ((1 << CHECK_SHIFT) - 1));
    let check = u16::try_from(name >> CHECK_SHIFT).ok().and_then(|number| number.checked_sub(1));
    let counts = !std::mem::take(&mut context.checks.is_reported) && context.counts;
    let progress = (context.progress)(&space.memory.shared().control().calls, ticks)?;
    context.console.clock(progress.clock);
    space.memory.shared().control().mailbox.vmm_rewinds.set(1);
    let untouched = match space.memory.shared().slots().unsaved.get() {
        0 => None,
        _ => Some((space.vector_state()?, registers.fs_base, registers.gs_base)),
    };
    space.memory.shared().slots().unsaved.set(0);
    let reads = context.reads.take();
    let mut evaluation = Evaluation::new(space, objects, context, *registers, (progress, site));
    (evaluation.undo.reads, evaluation.is_muted) = (reads, !counts);
    let verdict = evaluation.run(exit)?;

    let Evaluation { mut undo, sandbox, .. } = evaluation;
    let fails = counts && matches!(verdict, Verdict::Failed(..));
    undo.restore(&mut space.memory, objects, fails)?;
    sandbox.restore(&mut space.memory)?;
    let saved = guest_registers(&space.memory.shared().control().site_registers, registers.rflags);
    let (vector, fs_base, gs_base) = untouched
        .unwrap_or_else(|| (space.vector_state_at(SITE_VECTOR), saved.fs_base, saved.gs_base));
    space.set_vector_state(vector);
    *registers = Registers { rip: site.0, fs_base, gs_base, ..saved };
    space
        .memory
        .shared()
        .control()
        .mailbox
        .vmm_rewinds
        .set(space.memory.may_copy_changeable_pages().into());
    let ticks =
        context.limit.0.saturating_add(1).saturating_sub(space.memory.shared().slots().fuel.get());
    if let Some(reads) = &mut undo.reads {
        reads.close();
        (reads.has_held, reads.ticks) =
            (matches!(verdict, Verdict::Held | Verdict::Happened), ticks);
    }
    context.reads = undo.reads;
    if counts && context.reads.is_none() {
        let tally = Tally {
            evaluated: 1,
            happened: (verdict == Verdict::Happened).into(),
            ticks,
            failed: fails.into(),
            skipped: (verdict == Verdict::Skipped).into(),
        };
        let id = check.map_or_else(|| space.memory.site(objects, site), Site::Check);
        space.memory.tally(id, UserAddr(name), tally);
    }
    let next = check.map_or(u16::MAX, |number| number + u16::from(!fails));
    context.checks = CheckProgress { next, is_reported: fails && check.is_some() };
    Ok(match verdict {
        Verdict::Failed(kind, message) if fails => {
            Ending::Failed(Failure { kind, site, check, message })
        }
        _ if check.is_some() => Ending::CheckDone,
        _ => Ending::SiteDone,
    })
}

impl<'a, 'b> Evaluation<'a, 'b> {
    fn new(
        space: &'a mut Space,
        objects: &'a Objects,
        context: &'a mut Assertions<'b>,
        registers: Registers,
        (Progress { event, ticks, clock: unix_nanos }, site): (Progress, UserAddr),
    ) -> Self {
        let moment = Moment { event, ticks: Ticks(ticks), rip: site };
        let (undo, sandbox, is_muted, is_false) = Default::default();
        Self {
            space,
            objects,
            context,
            moment,
            unix_nanos,
            registers,
            undo,
            sandbox,
            is_muted,
            is_false,
        }
    }

    fn run(&mut self, mut exit: CacheExit) -> Result<Verdict, VmmError> {
        loop {
            let mut how = CacheEntry::Onward { past_breakpoint: false };
            let verdict = match exit {
                CacheExit::Exit(ExitKind::Unlogged)
                | CacheExit::Exception { phase: Phase::Undo, .. } => {
                    how = CacheEntry::Once(Step { instrumented: false, ..Step::ONE });
                    self.save_extents()?
                }
                CacheExit::Exit(ExitKind::Hypercall(call)) => self.hypercall(call)?,
                CacheExit::Exit(ExitKind::Syscall { len }) => {
                    self.registers.pass_syscall(self.registers.rip + u64::from(len));
                    self.syscall()?.or_else(|| self.burn(FUEL_PER_SERVICE))
                }
                CacheExit::Exit(ExitKind::Emulate) => {
                    self.emulate()?.or_else(|| self.burn(FUEL_PER_SERVICE))
                }
                CacheExit::Unfetchable(Unfetchable { address })
                    if GATE.contains(UserAddr(address))
                        && self.space.memory.regions().find(GATE.start).is_none()
                        && let Some(checks) = self.space.checks() =>
                {
                    checks.link(&mut self.space.memory, self.objects).map(|()| None)?
                }
                CacheExit::Exit(ExitKind::TicksSpent) => Some(self.timeout()),
                CacheExit::Exit(ExitKind::Escape) => {
                    Some(Verdict::crashed("it was left by a return, a throw or a longjmp"))
                }
                _ => {
                    let undo = &mut self.undo;
                    let save = &mut |memory: &_, address, len| undo.save(memory, address, len);
                    self.space
                        .fault(self.objects, &mut self.registers, exit, save)?
                        .map(|fault| self.faulted(fault))
                }
            };
            match verdict {
                Some(Verdict::Skipped) if self.is_false => {
                    return Ok(Verdict::Failed(FailureKind::False, Vec::new()));
                }
                Some(verdict) => return Ok(verdict),
                None => {}
            }
            let before = self.registers;
            exit = self
                .space
                .enter(self.objects, &mut self.registers, (Mode::Body, Some(exit)), how)?
                .1;
            if matches!(how, CacheEntry::Once(_)) && self.undo.reads.is_some() {
                self.trace_step(&before)?;
            }
        }
    }

    /// Notes the accesses of an instruction that has run without logging them.
    fn trace_step(&mut self, before: &Registers) -> Result<(), VmmError> {
        let is_library = self.space.is_library(self.objects, before.rip)?;
        let library = if is_library { LIBRARY_MARK } else { 0 };
        for memory in self.space.accesses_made(self.objects, before, &self.registers)? {
            let len = memory.len.min(MOST_TRACED);
            let start = memory.address.wrapping_add(memory.len - len);
            let bytes = self.read(start, len)?;
            let Some(reads) = &mut self.undo.reads else { break };
            let marks = if memory.access == Access::Write { 0 } else { LOAD_MARK } | library;
            for (address, word) in (start..).step_by(8).zip(bytes.chunks(8)) {
                let bytes = std::array::from_fn(|index| word.get(index).copied().unwrap_or(0));
                reads.add(reads::Access { address, len: word.len(), marks, bytes });
            }
        }
        Ok(())
    }

    /// What the body reads from here on is for its message, and not for its verdict.
    fn close_reads(&mut self) -> Result<Option<&mut Reads>, VmmError> {
        if self.undo.reads.is_some() {
            self.undo.drain_log(&self.space.memory)?;
        }
        self.undo.reads.iter_mut().for_each(Reads::close);
        Ok(self.undo.reads.as_mut())
    }

    fn hypercall(&mut self, call: Hypercall) -> Result<Option<Verdict>, VmmError> {
        let text = || self.read(self.registers.rdi, self.registers.rsi.min(MOST_TEXT));
        Ok(match call {
            Hypercall::Held => Some(Verdict::Held),
            Hypercall::Happened => Some(Verdict::Happened),
            Hypercall::Blame => {
                self.is_false = true;
                let named = AddrRange::at(UserAddr(self.registers.rdi), self.registers.rsi);
                if let Some(reads) = self.close_reads()? {
                    reads.named = named.filter(|range| !range.is_empty());
                }
                self.registers.rip += SITE_LEN;
                self.burn(FUEL_PER_SERVICE)
            }
            Hypercall::False => Some(Verdict::Failed(FailureKind::False, text()?)),
            Hypercall::Log => {
                let text = text()?;
                if !self.is_muted {
                    self.context.console.assertion_log(self.moment, self.context.tid, &text);
                }
                self.registers.rip += SITE_LEN;
                self.burn(FUEL_PER_SERVICE)
            }
            Hypercall::Unknown(code) => {
                Some(Verdict::crashed(format_args!("hypercall {code} needs a newer Hindsight")))
            }
        })
    }

    /// Saves all that the next instruction may store. This also empties a full log.
    fn save_extents(&mut self) -> Result<Option<Verdict>, VmmError> {
        let vector = self.space.vector_state()?;
        let decoded = self.space.decode(self.objects, self.registers.rip)?;
        let uses = decoded.iter().flat_map(|it| it.memory_uses(&self.registers, &vector));
        let mut stores = uses.filter(|it| it.access == Access::Write);
        if let Some(wild) = stores.find(|it| wild::is_exposed(it.address)) {
            let raise = Raise::Page { address: wild.address, access: wild.access };
            return Ok(Some(self.faulted(self.space.raised(raise))));
        }
        let Some(extents) =
            decoded.ok().and_then(|decoded| decoded.store_extents(&self.registers, &vector))
        else {
            let rip = self.registers.rip;
            return Ok(Some(Verdict::crashed(format_args!(
                "the stores of the instruction at {rip:#x} cannot be undone"
            ))));
        };
        let mut fuel = FUEL_PER_SERVICE + 8 * self.undo.drain_log(&self.space.memory)?;
        for (address, len) in extents {
            self.undo.save(&self.space.memory, address, len)?;
            fuel +=
                self.space.memory.regions().accessible(UserAddr(address), len, Access::Write) / 16;
        }
        Ok(self.burn(fuel))
    }

    fn emulate(&mut self) -> Result<Option<Verdict>, VmmError> {
        let undo = &mut self.undo;
        let save = &mut |memory: &_, address, len| undo.save(memory, address, len);
        match self.space.emulate(self.objects, &mut self.registers, save)? {
            Outcome::Done => {}
            Outcome::Raise(raise) => return Ok(Some(self.faulted(self.space.raised(raise)))),
            Outcome::External(external) => self.answer(external),
        }
        Ok(None)
    }

    fn answer(&mut self, external: External) {
        let value = match external {
            External::Rdrand { .. } | External::Rdseed { .. } => self.sandbox.random(),
            _ => self.unix_nanos,
        };
        external.complete(&mut self.registers, self.space.cpu(), value);
    }

    fn burn(&mut self, amount: u64) -> Option<Verdict> {
        let fuel = &self.space.memory.shared().slots().fuel;
        let unspent = fuel.get().saturating_sub(amount);
        fuel.set(unspent);
        (unspent == 0).then(|| self.timeout())
    }

    fn timeout(&self) -> Verdict {
        let message = format!("it was still running after {} ticks", self.context.limit);
        Verdict::Failed(FailureKind::Timeout, message.into_bytes())
    }

    fn is_inside_kernel(&self) -> bool {
        self.space.memory.is_paged_by_guest(self.objects, self.moment.rip)
    }

    fn faulted(&self, fault: Fault) -> Verdict {
        if matches!(fault, Fault::Page { addr, .. } if addr.0 >= PAGE_SIZE)
            && self.is_inside_kernel()
        {
            return Verdict::Skipped;
        }
        if let Fault::Page { addr, .. } = fault
            && let Some(name) = self.space.checks().and_then(|checks| checks.missing_at(addr.0))
        {
            return Verdict::crashed(format_args!(
                "it needs {name}, which this process has not loaded"
            ));
        }
        Verdict::crashed(format_args!("{fault}, at {:#x}", self.registers.rip))
    }

    /// As many of the bytes as can be read.
    fn read(&self, address: u64, len: u64) -> Result<Vec<u8>, VmmError> {
        let mut bytes = vec![0; index(len)];
        let len = self.space.memory.read(UserAddr(address), &mut bytes)?;
        bytes.truncate(len);
        Ok(bytes)
    }
}
