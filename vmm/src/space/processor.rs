//! The helper's processor: entering the cache, and getting exact guest registers back however it is left.

use hindsight_abi::control::{self, Control, SavedRegisters};
use hindsight_abi::fast_path::CallMode;
use hindsight_abi::layout::{VECTOR, VM_VECTOR};
use hindsight_replay_log::{AddrRange, UserAddr};
use hindsight_translator::{
    Access, BlockExtent, Decoded, EntryRequest, Exit, ExitKind, GuestState, LONGEST_BLOCK, Mode,
    Outcome, Phase, Raise, Relay,
};
use hindsight_translator::{MemoryUse, Registers, Step, Unfetchable, VectorState, emulate, flags};
use zerocopy::IntoBytes;

use super::fault::Fault;
use super::memory::Memory;
use super::{RelayStop, Space};
use crate::error::VmmError;
use crate::objects::Objects;

/// Why the guest is out of the cache. Its registers are those before the instruction at `rip`.
#[derive(Clone, Copy, Debug)]
pub enum CacheExit {
    Exit(ExitKind),
    /// An indirect branch did not find `rip`.
    Missed,
    /// The instruction has trapped in direct execution, and must run from the cache.
    Trapped,
    /// Direct execution needs to fetch from this address.
    NotExecutable {
        address: u64,
    },
    /// The processor raised `vector`. `address` is the one that it names, if it does.
    Exception {
        phase: Phase,
        vector: u64,
        address: Option<u64>,
    },
    /// The instruction cannot be fetched.
    Unfetchable(Unfetchable),
    /// It is not out yet, and its registers are unknown. Entering again takes up the run.
    UnderWay,
}

impl CacheExit {
    /// The translation no longer matches the guest's code.
    pub fn is_stale(self) -> bool {
        matches!(self, Self::Exit(ExitKind::Stale) | Self::Exception { phase: Phase::Check, .. })
    }
}

/// How to enter the cache.
#[derive(Clone, Copy, Debug)]
pub enum CacheEntry {
    Once(Step),
    Onward { past_breakpoint: bool },
}

impl CacheEntry {
    /// One instruction, without the checks before `first_check`.
    pub fn single(self, first_check: u16) -> Self {
        let instrumented = !matches!(self, Self::Once(Step { instrumented: false, .. }));
        let relay = if let Self::Once(step) = self { step.relay } else { Relay::Off };
        Self::Once(Step { instrumented, first_check, relay, ..Step::ONE })
    }
}

/// Is told of each store that the VMM is about to make for the guest.
pub type StoreHook<'a> = &'a mut dyn FnMut(&Memory, u64, u64) -> Result<(), VmmError>;

impl Space {
    /// Runs from `rip` until the cache is left, and says in which mode that was. For a step, also says
    /// how many instructions were translated for it.
    pub fn enter(
        &mut self,
        objects: &Objects,
        registers: &mut Registers,
        (mode, last): (Mode, Option<CacheExit>),
        how: CacheEntry,
    ) -> Result<(Mode, CacheExit, u32), VmmError> {
        let (mut now, mut exit, covered) =
            self.enter_as_is(objects, registers, (mode, last), how)?;
        if let CacheExit::Exit(ExitKind::Hot) = exit {
            self.memory.note_hot(registers.rip)?;
        }
        if let CacheExit::Exception { phase: Phase::Ahead, .. } = exit {
            let step = CacheEntry::Once(Step { first_check: u16::MAX, ..Step::ONE });
            (now, exit, _) = self.enter_as_is(objects, registers, (now, None), step)?;
        }
        // Guards come and go with the host's speed, so a step must end where it would without them.
        while self.unguard_stores(objects, registers, exit)?
            || self.grow_stack(objects, registers, exit)?
        {
            let rest = match how {
                CacheEntry::Once(step) => {
                    Step { before: Some(covered.end), first_check: u16::MAX, ..step }
                }
                CacheEntry::Onward { .. } => Step { first_check: u16::MAX, ..Step::ONE },
            };
            (now, exit, _) =
                self.enter_as_is(objects, registers, (now, None), CacheEntry::Once(rest))?;
        }
        Ok((now, exit, covered.instructions))
    }

    fn enter_as_is(
        &mut self,
        objects: &Objects,
        registers: &mut Registers,
        (mode, last): (Mode, Option<CacheExit>),
        how: CacheEntry,
    ) -> Result<(Mode, CacheExit, BlockExtent), VmmError> {
        if self.is_entered {
            self.memory.host.count_under_way(-1);
            let (mode, exit) = self.execute(registers, true)?;
            return Ok((mode, exit, BlockExtent::default()));
        }
        let (rip, eager) = (registers.rip, self.memory.helper.is_slow());
        if self.may_go_direct
            && matches!(how, CacheEntry::Onward { .. })
            && self.memory.goes_direct(objects, rip, last)?
        {
            self.memory.cached(|cache, view| cache.prepare_view(view));
            self.map_what_may_run(mode)?;
            self.load(registers, rip, true);
            let (mode, exit) = self.execute(registers, self.may_leave)?;
            return Ok((mode, exit, BlockExtent::default()));
        }
        let entry = self.memory.with_code(objects, |cache, view, code| {
            if last.is_some_and(CacheExit::is_stale) {
                cache.invalidate(view, code.note_stale(rip));
            }
            cache.set_eager(eager);
            let indirect = matches!(
                last,
                Some(CacheExit::Missed | CacheExit::Trapped | CacheExit::NotExecutable { .. })
            );
            match how {
                CacheEntry::Once(step) => cache.step(view, code, (mode, rip), step),
                CacheEntry::Onward { past_breakpoint } => {
                    code.trusts_guards = true;
                    let request = EntryRequest { mode, rip, indirect, past_breakpoint };
                    Ok((cache.entry(view, code, request)?, BlockExtent::default()))
                }
            }
        })?;
        match entry {
            Ok((entry, covered)) => {
                self.map_what_may_run(mode)?;
                let runs_freely = matches!(how, CacheEntry::Onward { .. });
                self.load(registers, entry, runs_freely);
                let (mode, exit) = self.execute(registers, runs_freely && self.may_leave)?;
                Ok((mode, exit, covered))
            }
            Err(unfetchable) => {
                Ok((mode, CacheExit::Unfetchable(unfetchable), BlockExtent::default()))
            }
        }
    }

    /// Whether the instruction at `rip` has faulted on a guarded page, which it may now write.
    fn unguard_stores(
        &mut self,
        objects: &Objects,
        registers: &Registers,
        exit: CacheExit,
    ) -> Result<bool, VmmError> {
        let CacheExit::Exception {
            phase: Phase::Guest,
            vector: control::PAGE_FAULT | control::REFUSED_ACCESS,
            ..
        } = exit
        else {
            return Ok(false);
        };
        if self.memory.guards.is_empty() {
            return Ok(false);
        }
        let Ok(decoded) = self.decode(objects, registers.rip)? else { return Ok(false) };
        let mut was_guarded = false;
        for (address, len) in
            decoded.store_extents(registers, &self.vectors_for(&decoded)?).unwrap_or_default()
        {
            was_guarded |=
                self.memory.unguard(AddrRange::new(address, address.saturating_add(len)))?;
        }
        Ok(was_guarded)
    }

    /// Whether the instruction at `rip` has faulted for lack of stack, which the helper now has.
    fn grow_stack(
        &mut self,
        objects: &Objects,
        registers: &Registers,
        exit: CacheExit,
    ) -> Result<bool, VmmError> {
        /// A fast string operation may stop this far short of the element that faults.
        const REACH: u64 = 64 << 10;
        let is_guests = matches!(exit, CacheExit::Exception { phase: Phase::Guest, .. });
        if !is_guests || self.memory.helper.is_stack_whole() {
            return Ok(false);
        }
        let Ok(decoded) = self.decode(objects, registers.rip)? else { return Ok(false) };
        let uses = decoded.memory_uses(registers, &self.vectors_for(&decoded)?);
        let mut has_grown = false;
        for MemoryUse { address, len, .. } in uses.into_iter().chain(decoded.stack_probe(registers))
        {
            let range = address.saturating_sub(REACH)..address.saturating_add(len.max(REACH));
            has_grown |= self.memory.helper.grow_stack(range)?;
        }
        Ok(has_grown)
    }

    /// Why the instruction at `rip` needs the recorder's help with a shadow, if it does.
    pub(super) fn relay_stop(
        &mut self,
        objects: &Objects,
        registers: &Registers,
        exit: CacheExit,
    ) -> Result<Option<RelayStop>, VmmError> {
        if !self.memory.has_shadows() || self.memory.shadows.is_open {
            return Ok(None);
        }
        let code_in = |range| {
            let mut parts = self.memory.shadowed(range).into_iter();
            Some(RelayStop::Code(parts.rfind(|it| it.region.protection.execute)?.region.range))
        };
        let is_emulated = match exit {
            CacheExit::Exit(ExitKind::Changed) => return Ok(Some(RelayStop::Changed)),
            CacheExit::Exception { phase: Phase::Relay, .. } => return Ok(Some(RelayStop::Failed)),
            CacheExit::Unfetchable(Unfetchable { address }) => {
                return Ok(code_in(address..address.saturating_add(1)));
            }
            CacheExit::Exception { phase: Phase::Check, .. } => {
                return Ok(code_in(registers.rip..registers.rip.saturating_add(LONGEST_BLOCK)));
            }
            CacheExit::Exception {
                phase: Phase::Guest,
                vector: control::PAGE_FAULT | control::REFUSED_ACCESS,
                ..
            } => false,
            CacheExit::Exit(ExitKind::Emulate) => true,
            _ => return Ok(None),
        };
        let Ok(decoded) = self.decode(objects, registers.rip)? else { return Ok(None) };
        let vector = self.vectors_for(&decoded)?;
        // A repeated instruction would fault at the fence, and may have been under way.
        let extents = match !decoded.is_boundary() && self.memory.are_shadows_fenced() {
            true => decoded.next_extents(registers, &vector),
            false => decoded.extents(registers, &vector),
        };
        // What is emulated stores to the real memory by itself.
        let needs_help = !is_emulated
            || extents.iter().all(|&(_, access)| access == Access::Read)
            || extents.iter().any(|(range, _)| self.memory.is_withheld(range.clone()));
        let is_shadowed =
            extents.into_iter().any(|(range, _)| !self.memory.shadowed(range).is_empty());
        Ok((needs_help && is_shadowed).then_some(RelayStop::Unrouted))
    }

    /// Has the helper map all of ours that code entered in `mode` can reach.
    fn map_what_may_run(&self, mode: Mode) -> Result<(), VmmError> {
        let (Memory { helper, view, .. }, cache) = (&self.memory, self.memory.host.cache.borrow());
        helper.extend_cache(cache.area_ends())?;
        if mode == Mode::Body || cache.has_bodies() || view.is_traced() {
            helper.map_body_data()?;
        }
        if view.is_watched() { helper.map_watch_data() } else { Ok(()) }
    }

    /// Readies the helper to enter the cache at `entry`.
    fn load(&mut self, registers: &Registers, entry: u64, runs_freely: bool) {
        let real = Registers {
            rip: entry,
            rflags: registers.rflags & flags::REAL | flags::FIXED,
            ..*registers
        };
        let control = self.memory.shared().control();
        control.registers.set(real.to_array());
        let virtual_flags = registers.rflags & flags::VIRTUAL | flags::FIXED;
        let calls = &self.memory.shared().settings().calls;
        calls.virtual_flags.update(virtual_flags);
        calls.mode.update(if runs_freely { self.call_mode } else { CallMode::Exit } as u32);
        let host = &self.memory.host;
        let writes = host.cache.borrow().memory().writes;
        let is_new = std::mem::replace(&mut self.writes_seen, writes) != writes;
        control.mailbox.serialize.update((is_new && host.serializes).into());
    }

    fn execute(
        &mut self,
        registers: &mut Registers,
        may_leave: bool,
    ) -> Result<(Mode, CacheExit), VmmError> {
        let (mode, exit) = self.await_exit(registers, may_leave)?;
        if self.memory.view.has_tool() {
            self.memory.settle_trace(registers.rip, exit);
        }
        Ok((mode, exit))
    }

    fn await_exit(
        &mut self,
        registers: &mut Registers,
        may_leave: bool,
    ) -> Result<(Mode, CacheExit), VmmError> {
        let mut refusals = Refusals::default();
        let shared = self.memory.helper.shared().clone();
        let (number, vector, address) = loop {
            if !std::mem::take(&mut self.is_entered) {
                shared.control().mailbox.load_vector.update(self.pending_vector.is_some().into());
                if let Some(state) = self.pending_vector.take() {
                    shared.write(VECTOR, &state.to_hardware());
                }
                self.memory.helper.start_run()?;
                if may_leave {
                    self.is_entered = true;
                    self.memory.host.count_under_way(1);
                    return Ok((Mode::Normal, CacheExit::UnderWay));
                }
            }
            let number = self.memory.helper.finish_run()?;
            let Control { fault_vector, fault_address, .. } = shared.control();
            let (vector, address) = (fault_vector.get(), fault_address.get());
            // The registers that the fault left are the very ones to try again with. It may have been at code that
            // another space has added meanwhile.
            let is_access = matches!(vector, control::PAGE_FAULT | control::REFUSED_ACCESS);
            let ends = self.memory.host.cache.borrow().area_ends();
            if number == control::FAULTED
                && (self.memory.helper.extend_cache(ends)?
                    || is_access && self.memory.make_deferred()?
                    || is_access && self.memory.expose_masked(address)?
                    || !is_access && refusals.may_be_false(&self.memory))
            {
                shared.slots().exit.set(shared.control().exit_before_fault.get());
                continue;
            }
            let Memory { helper, platform, regions, .. } = &mut self.memory;
            if (number, vector) != (control::FAULTED, control::PAGE_FAULT)
                || !platform.admit(helper, regions, address)?
            {
                break (number, vector, address);
            }
            self.memory.close_windows(AddrRange::new(0, u64::MAX));
        };

        let (shared, cache) = (self.memory.shared(), self.memory.host.cache.borrow());
        *registers = guest_registers(&shared.control().registers, registers.rflags);
        match number {
            control::MISSED => Ok((Mode::Normal, CacheExit::Missed)),
            control::MISSED_IN_BODY => Ok((Mode::Body, CacheExit::Missed)),
            control::TRAPPED => Ok((Mode::Normal, CacheExit::Trapped)),
            control::NOT_EXECUTABLE => Ok((Mode::Normal, CacheExit::NotExecutable { address })),
            control::KVM_FAILED => {
                let Control { kvm_exit_reason, kvm_result, .. } = shared.control();
                Err(VmmError::Kvm {
                    reason: kvm_exit_reason.get(),
                    result: kvm_result.get().cast_signed(),
                })
            }
            control::FAULTED => {
                let recovery =
                    cache.recover(registers.rip).ok_or(VmmError::Corrupted(registers.rip))?;
                for (index, slot) in recovery.spilled() {
                    let mut value = 0u64;
                    shared.read(slot.address(), value.as_mut_bytes());
                    registers.set_index(index, value);
                }
                registers.rip = recovery.rip;
                if recovery.phase == Phase::Relay {
                    let [overflow, others, ..] = shared.slots().relay_flags.get().to_le_bytes();
                    let saved = u64::from(overflow & 1) << 11 | u64::from(others);
                    registers.rflags =
                        registers.rflags & !flags::ARITHMETIC | saved & flags::ARITHMETIC;
                }
                if recovery.ticked {
                    self.refund_tick(recovery.mode);
                }
                let address = (vector == control::PAGE_FAULT).then_some(address);
                Ok((recovery.mode, CacheExit::Exception { phase: recovery.phase, vector, address }))
            }
            _ => {
                let Exit { mode, rip, kind } =
                    cache.exit(number).ok_or(VmmError::Corrupted(registers.rip))?;
                registers.rip = rip;
                if kind == (ExitKind::BadTarget { ticked: true }) {
                    self.refund_tick(mode);
                }
                Ok((mode, CacheExit::Exit(kind)))
            }
        }
    }

    /// Gives back the tick of a branch that was charged and has not retired.
    fn refund_tick(&self, mode: Mode) {
        let slots = self.memory.shared().slots();
        if mode == Mode::Normal { &slots.ticks } else { &slots.fuel }.add(1);
    }

    /// The vector state of the thread that ran last, or that is set to run next.
    pub fn vector_state(&mut self) -> Result<VectorState, VmmError> {
        if let Some(state) = &self.pending_vector {
            return Ok(state.clone());
        }
        Ok(VectorState::from_hardware(self.cpu(), &self.memory.helper.save_vector()?))
    }

    /// As much of that as decides what the instruction accesses. Few need any, which takes a turn of the helper's.
    pub fn vectors_for(&mut self, next: &Decoded) -> Result<VectorState, VmmError> {
        match next.is_steered_by_vectors() {
            true => self.vector_state(),
            false => Ok(VectorState::initial(self.cpu())),
        }
    }

    /// A tracer asks for it at every stop, which would wake the tracee each time. So it is then saved at each exit.
    pub fn note_vector_request(&mut self) {
        const MANY: u32 = 32;
        self.vector_requests = self.vector_requests.saturating_add(1);
        if self.vector_requests == MANY && !self.memory.helper.has_vm() {
            self.memory.shared().settings().saves_vectors.set(1);
        }
    }

    /// That of a thread which may be in a call, and whose task has saved it at `address` unless there is a VM.
    pub fn vector_state_in_call(
        &mut self,
        address: u64,
        is_resident: bool,
    ) -> Result<VectorState, VmmError> {
        if let Some(state) = self.pending_vector.as_ref().filter(|_| is_resident) {
            return Ok(state.clone());
        }
        if self.memory.helper.has_vm() {
            return Ok(self.vector_state_at(VM_VECTOR));
        }
        let mut area = [0; VectorState::HARDWARE_LEN];
        let is_whole = self.memory.helper.read(address, &mut area)? == area.len();
        is_whole.then(|| VectorState::from_hardware(self.cpu(), &area)).ok_or(VmmError::HelperDied)
    }

    /// What the runtime's `xsave` wrote at `address`.
    pub fn vector_state_at(&self, address: u64) -> VectorState {
        let mut area = [0; VectorState::HARDWARE_LEN];
        self.memory.shared().read(address, &mut area);
        VectorState::from_hardware(self.cpu(), &area)
    }

    /// The state that was set for a thread which has not run since.
    pub fn take_vector_state(&mut self) -> Option<VectorState> {
        self.pending_vector.take()
    }

    pub fn set_vector_state(&mut self, state: VectorState) {
        self.pending_vector = Some(state);
    }

    pub fn decode(
        &mut self,
        objects: &Objects,
        rip: u64,
    ) -> Result<Result<Decoded, Unfetchable>, VmmError> {
        self.memory.with_code(objects, |_, _, code| Decoded::fetch(code, rip))
    }

    /// Carries out an instruction that translated code left to us.
    pub fn emulate(
        &mut self,
        objects: &Objects,
        registers: &mut Registers,
        before_store: StoreHook<'_>,
    ) -> Result<Outcome, VmmError> {
        match self.decode(objects, registers.rip)? {
            Ok(decoded) => emulate(
                decoded,
                registers,
                &self.cpu().clone(),
                &mut Emulated { space: self, objects, before_store },
            ),
            Err(Unfetchable { address }) => {
                Ok(Outcome::Raise(Raise::Page { address, access: Access::Execute }))
            }
        }
    }

    /// The fault that the guest takes for leaving the cache like this, if it takes one.
    pub fn fault(
        &mut self,
        objects: &Objects,
        registers: &mut Registers,
        exit: CacheExit,
        before_store: StoreHook<'_>,
    ) -> Result<Option<Fault>, VmmError> {
        Ok(match exit {
            CacheExit::Exit(ExitKind::BadTarget { .. }) => Some(Fault::GeneralProtection),
            CacheExit::Unfetchable(Unfetchable { address }) => {
                Some(self.bad_access(address, Access::Execute))
            }
            CacheExit::Exception { phase: Phase::Guest, vector, address } => {
                Some(self.diagnose(objects, registers, vector, address, before_store)?)
            }
            _ => None,
        })
    }
}

/// Exceptions that one execution of an instruction has raised.
#[derive(Default)]
struct Refusals {
    /// The registers, the ticks and the fuel.
    place: Option<([u64; 20], u64, u64)>,
    count: u32,
}

impl Refusals {
    /// Counts the one that has just been raised, and says whether the platform may have made them all up.
    fn may_be_false(&mut self, memory: &Memory) -> bool {
        let (registers, slots) =
            (memory.shared().control().registers.get(), memory.shared().slots());
        let place = Some((registers, slots.ticks.get(), slots.fuel.get()));
        self.count =
            if std::mem::replace(&mut self.place, place) == place { self.count + 1 } else { 1 };
        self.count <= memory.platform.false_refusals(Registers::from_array(registers).rsp)
    }
}

/// Registers that the runtime has saved, with the flags that only we keep taken from `rflags`.
pub fn guest_registers(saved: &SavedRegisters, rflags: u64) -> Registers {
    let real = Registers::from_array(saved.get());
    Registers { rflags: real.rflags & flags::REAL | rflags & flags::VIRTUAL | flags::FIXED, ..real }
}

struct Emulated<'a> {
    space: &'a mut Space,
    objects: &'a Objects,
    before_store: StoreHook<'a>,
}

impl GuestState for Emulated<'_> {
    type Error = VmmError;

    fn first_inaccessible(&self, address: u64, len: u64, access: Access) -> Option<u64> {
        let reach = self.space.memory.reach(self.objects, address, len, access);
        (reach < len).then(|| address + reach)
    }

    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), VmmError> {
        self.space.memory.read_exact(UserAddr(address), bytes)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), VmmError> {
        (self.before_store)(&self.space.memory, address, bytes.len() as u64)?;
        self.space.memory.write_all(UserAddr(address), bytes)
    }

    fn vector_state(&mut self) -> Result<VectorState, VmmError> {
        self.space.vector_state()
    }

    fn set_vector_state(&mut self, state: VectorState) {
        self.space.set_vector_state(state);
    }
}
