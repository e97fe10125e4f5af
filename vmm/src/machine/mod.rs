//! The machine's whole state, and the one function that changes it.
//!
//! Recording and replay both go through [`Machine::apply`]. It trusts no effect, since a log may
//! come from anywhere.

mod branch;
mod pool;
mod real;
pub mod recipe;
mod slot;
mod snapshot;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use hindsight_abi::fast_path::CallMode;
use hindsight_replay_log::{
    AddrRange, ByteBuf, Digest, Effect, FileHash, ObjectId, Pid, Register, SpaceId, ThreadId,
    UserAddr,
};
use hindsight_translator::{Access, Registers, VectorState, VirtualCpu, flags, is_canonical};

pub use self::branch::BranchPoint;
use self::pool::HostLease;
pub use self::pool::MachinePool;
use self::slot::SpaceSlot;
pub use self::snapshot::Snapshot;
use crate::assertion::Assertions;
use crate::error::{Invalid, VmmError};
use crate::fingerprint::Pages;
use crate::helper::real::HostTask;
use crate::id_map::IdMap;
use crate::objects::Objects;
use crate::regions::Region;
use crate::space::{
    Contents, Memory, RunContext, RunExit, RunMode, SavedCode, Setup, Space, Tallies, TracePlan,
    whole,
};

/// At one time. Each space is a process of the host's.
const MOST_SPACES: usize = 1 << 12;
const MOST_THREADS: usize = 1 << 16;

/// In the order of `Registers::to_array`.
#[rustfmt::skip]
pub const REGISTERS: [Register; 20] = {
    use Register::*;
    [Rax, Rcx, Rdx, Rbx, Rsp, Rbp, Rsi, Rdi, R8, R9, R10, R11, R12, R13, R14, R15, Rip, Rflags, FsBase, GsBase]
};

/// Flags that user code cannot set are ignored.
pub fn set_all_registers(thread: ThreadId, registers: &Registers) -> Effect {
    let values = Registers { rflags: flags::settable(registers.rflags), ..*registers }.to_array();
    Effect::Registers { thread, values: REGISTERS.into_iter().zip(values).collect() }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadInfo {
    pub id: ThreadId,
    pub space: SpaceId,
    pub pid: Pid,
    pub tid: Pid,
    pub name: Vec<u8>,
}

/// What a debugger needs to know of the program in a space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Program {
    pub object: ObjectId,
    pub auxv: Vec<(u64, u64)>,
}

#[derive(Clone)]
pub struct Thread {
    pub info: ThreadInfo,
    pub registers: Registers,
    /// `None` while a processor holds it: its space's, if it is the resident there, or its own task's.
    pub vector: Option<VectorState>,
    /// Where it runs, if it is a real thread.
    pub task: Option<Rc<HostTask>>,
}

pub struct Machine {
    slots: BTreeMap<SpaceId, SpaceSlot>,
    threads: IdMap<ThreadId, Thread>,
    pub objects: Objects,
    host: HostLease,
    /// What its new spaces have. See [`Self::await_branch`].
    contents: Contents,
}

impl Machine {
    /// Fails at once if the platform is unavailable.
    pub fn new(setup: Setup, pool: &MachinePool) -> Result<Self, VmmError> {
        let (slots, threads, objects, contents) = Default::default();
        Ok(Self { slots, threads, objects, contents, host: pool.lease(setup)? })
    }

    pub fn cpu(&self) -> &VirtualCpu {
        &self.host.setup.cpu
    }

    /// Takes up the translations that an earlier recording of `command` left on disk.
    pub fn load_code(&self, command: &[ByteBuf]) -> Option<SavedCode> {
        SavedCode::open(&self.host, command.first()?)
    }

    pub fn save_code(&self, saved_code: SavedCode) {
        saved_code.close(&self.host);
    }

    /// What has been translated of one file is known by another hash from now on.
    pub fn rename_code(&self, old: FileHash, new: FileHash) {
        self.host.cache.borrow_mut().rename_content(old.0, new.0);
    }

    /// They stop every space.
    pub fn set_breakpoints(&mut self, addresses: BTreeSet<u64>) {
        self.host.cache.borrow_mut().set_breakpoints(addresses);
    }

    /// Only the first plan counts.
    pub fn set_trace_plan(&self, plan: Rc<dyn TracePlan>) {
        self.host.trace_plan.get_or_init(|| plan);
    }

    pub fn tallies(&self) -> Tallies {
        let mut sums = self.host.tallies.borrow().clone();
        self.slots.values().for_each(|slot| slot.memory().add_tallies_to(&mut sums));
        sums
    }

    pub fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.values()
    }

    pub fn thread(&self, id: ThreadId) -> Result<&Thread, Invalid> {
        self.threads.get(&id).ok_or(Invalid::NoThread(id))
    }

    pub fn thread_mut(&mut self, id: ThreadId) -> Result<&mut Thread, Invalid> {
        self.threads.get_mut(&id).ok_or(Invalid::NoThread(id))
    }

    pub fn space_ids(&self) -> impl ExactSizeIterator<Item = SpaceId> {
        self.slots.keys().copied()
    }

    pub fn memory(&self, id: SpaceId) -> Result<&Memory, Invalid> {
        self.slots.get(&id).map(SpaceSlot::memory).ok_or(Invalid::NoSpace(id))
    }

    pub fn memory_mut(&mut self, id: SpaceId) -> Result<&mut Memory, VmmError> {
        Ok(&mut slot(&mut self.slots, id)?.space()?.memory)
    }

    pub fn program(&self, id: SpaceId) -> Option<&Program> {
        self.slots.get(&id)?.program.as_ref()
    }

    pub fn is_mapped(&self, object: ObjectId) -> bool {
        is_mapped(&self.slots, object)
    }

    /// Every mapping of the object.
    pub fn views(&self, object: ObjectId) -> impl Iterator<Item = (SpaceId, Region)> {
        self.slots.iter().flat_map(move |(&id, slot)| {
            slot.memory().regions().of(object).map(move |region| (id, region))
        })
    }

    /// As [`Memory::read`], but quicker for shared memory.
    pub fn read(&self, id: SpaceId, addr: UserAddr, bytes: &mut [u8]) -> Result<usize, VmmError> {
        let memory = self.memory(id)?;
        match self.objects.read_shared(memory.regions(), addr, bytes, Access::Read) {
            true => Ok(bytes.len()),
            false => memory.read(addr, bytes),
        }
    }

    /// The same for [`Memory::write`].
    pub fn write(&mut self, id: SpaceId, addr: UserAddr, bytes: &[u8]) -> Result<usize, VmmError> {
        match self.objects.write_shared(self.memory(id)?.regions(), addr, bytes) {
            true => Ok(bytes.len()),
            false => {
                let (memory, objects) = self.memory_and_objects(id)?;
                memory.write_with(objects, addr, bytes)
            }
        }
    }

    /// Also says how many pages are not zero.
    pub fn digest(&self, id: SpaceId) -> Result<(Digest, u64), VmmError> {
        self.digest_without(id, &[])
    }

    pub fn digest_without(
        &self,
        id: SpaceId,
        omitted: &[AddrRange],
    ) -> Result<(Digest, u64), VmmError> {
        let memory = self.memory(id)?;
        Pages::of(memory, &self.objects, omitted)?
            .digest(|start, bytes| memory.read_protected(start, bytes))
    }

    pub fn vector_state(&mut self, id: ThreadId) -> Result<VectorState, VmmError> {
        if self.thread(id)?.task.as_ref().is_some_and(|task| task.has_saved_vectors()) {
            match self.saved_vector_state(id) {
                // To ask a process that has been killed is no error.
                Ok(None) | Err(VmmError::HelperDied) => {}
                Ok(Some(state)) => return Ok(state),
                Err(error) => return Err(error),
            }
        }
        match self.threads.get(&id).ok_or(Invalid::NoThread(id))? {
            Thread { vector: Some(state), .. } => Ok(state.clone()),
            Thread { task: Some(_), .. } => {
                let space = self.ready(id)?.0;
                space.note_vector_request();
                space.vector_state()
            }
            Thread { info, .. } => slot(&mut self.slots, info.space)?.unchanged()?.vector_state(),
        }
    }

    /// As [`Self::vector_state`] for a real thread, but it leaves the thread's call alone. Tasks must have been told to
    /// save that state.
    pub fn vector_state_in_call(&mut self, id: ThreadId) -> Result<VectorState, VmmError> {
        self.saved_vector_state(id)?.map_or_else(|| self.vector_state(id), Ok)
    }

    fn saved_vector_state(&mut self, id: ThreadId) -> Result<Option<VectorState>, VmmError> {
        let thread = self.thread(id)?;
        let saved = thread
            .task
            .as_ref()
            .and_then(|it| it.saved_vectors())
            .filter(|_| thread.vector.is_none());
        let (Some(address), space) = (saved, thread.info.space) else {
            return Ok(None);
        };
        let slot = slot(&mut self.slots, space)?;
        let is_resident = slot.resident == Some(id);
        slot.unchanged()?.vector_state_in_call(address, is_resident).map(Some)
    }

    /// Runs a thread, and says how many ticks retired.
    pub fn run(
        &mut self,
        id: ThreadId,
        pace: RunMode,
        assertions: Option<&mut Assertions<'_>>,
    ) -> Result<(u64, RunExit), VmmError> {
        self.run_with(id, pace, assertions, CallMode::Exit)
    }

    /// The same, with the runtime's fast path.
    pub fn run_with(
        &mut self,
        id: ThreadId,
        pace: RunMode,
        assertions: Option<&mut Assertions<'_>>,
        calls: CallMode,
    ) -> Result<(u64, RunExit), VmmError> {
        let (space, objects, registers) = self.ready(id)?;
        space.run(RunContext { objects, assertions, calls, may_leave: false }, registers, pace)
    }

    /// The same, but it may give [`RunExit::UnderWay`]. Until [`Self::resume`] gives another exit, nothing may
    /// change what the thread can see, or look at what it can change.
    pub fn start(
        &mut self,
        id: ThreadId,
        pace: RunMode,
        calls: CallMode,
    ) -> Result<(u64, RunExit), VmmError> {
        let (space, objects, registers) = self.ready(id)?;
        space.run(RunContext { objects, assertions: None, calls, may_leave: true }, registers, pace)
    }

    pub fn resume(&mut self, id: ThreadId) -> Result<(u64, RunExit), VmmError> {
        let thread = self.threads.get_mut(&id).ok_or(Invalid::NoThread(id))?;
        let space = slot(&mut self.slots, thread.info.space)?.under_way();
        space.ok_or(Invalid::NoThread(id))?.resume(&self.objects, &mut thread.registers)
    }

    /// Whether any code that has been translated has the site of an assertion.
    pub fn has_met_sites(&self) -> bool {
        self.host.cache.borrow().has_bodies()
    }

    /// The same, of a machine without assertions.
    pub fn has_skipped_sites(&self) -> bool {
        self.host.cache.borrow().has_skipped_sites()
    }

    /// How often a free run has entered the cache, which it does again after each miss.
    pub fn cache_entries(&self) -> u64 {
        self.host.cache.borrow().entries()
    }

    /// Whether all runs must end before another can begin.
    pub fn is_jammed(&self) -> bool {
        self.host.is_jammed()
    }

    pub fn memory_and_objects(
        &mut self,
        space: SpaceId,
    ) -> Result<(&mut Memory, &Objects), VmmError> {
        Ok((&mut slot(&mut self.slots, space)?.space()?.memory, &self.objects))
    }

    /// Puts the thread on its space's processor.
    pub fn ready(
        &mut self,
        id: ThreadId,
    ) -> Result<(&mut Space, &Objects, &mut Registers), VmmError> {
        let space = self.thread(id)?.info.space;
        let slot = slot(&mut self.slots, space)?;
        let previous = slot.resident.replace(id).filter(|&previous| previous != id);
        let space = slot.space()?;
        if let Some(previous) = previous.and_then(|previous| self.threads.get_mut(&previous))
            && previous.vector.is_none()
        {
            let helper = space.memory.helper();
            let stays_in_task = helper.is_real() && !helper.has_vm();
            previous.vector =
                if stays_in_task { space.take_vector_state() } else { Some(space.vector_state()?) };
        }
        let thread = self.threads.get_mut(&id).ok_or(Invalid::NoThread(id))?;
        thread.task.iter().try_for_each(|task| space.memory.helper().select(task))?;
        if let Some(state) = thread.vector.take() {
            space.set_vector_state(state);
        }
        Ok((space, &self.objects, &mut thread.registers))
    }

    /// Makes the change that `effect` describes. Those that only state a fact, and those that need a
    /// stored file, are the caller's.
    pub fn apply(&mut self, effect: &Effect) -> Result<(), VmmError> {
        match *effect {
            Effect::Registers { thread, ref values } => {
                let mut registers = self.thread(thread)?.registers;
                values
                    .iter()
                    .for_each(|&(register, value)| registers.set_index(register as usize, value));
                let Registers { rflags, fs_base, gs_base, .. } = registers;
                if rflags != flags::settable(rflags)
                    || !is_canonical(fs_base)
                    || !is_canonical(gs_base)
                {
                    return Err(Invalid::Registers.into());
                }
                self.thread_mut(thread)?.registers = registers;
            }
            Effect::VectorState { thread, ref image } => {
                let state = VectorState::from_image(self.cpu(), image).ok_or(Invalid::Registers)?;
                self.thread_mut(thread)?.vector = Some(state);
            }
            Effect::Write { space, addr, ref bytes } => {
                whole(addr, self.write(space, addr, bytes)?, bytes.len())?
            }
            Effect::Map { space, range, protection, backing } => {
                let region = Region { range, protection, backing };
                self.replace(space, range, |memory, objects| memory.map(objects, region))?;
            }
            Effect::Unmap { space, range } => {
                self.replace(space, range, |memory, _| memory.unmap(range))?
            }
            Effect::Protect { space, range, protection } => {
                self.memory_mut(space)?.protect(range, protection)?
            }
            Effect::Move { space, range, to } => {
                let destination = AddrRange::at(to, range.len()).ok_or(Invalid::Range(range))?;
                self.replace(space, destination, |memory, _| memory.move_to(range, to))?;
            }
            Effect::Discard { space, range } => self.memory_mut(space)?.discard(range)?,
            Effect::HugePages { space, range, wanted } => {
                self.memory_mut(space)?.advise_huge_pages(range, wanted)?
            }
            Effect::WriteObject { object, offset, ref bytes } => {
                self.objects.write(object, offset, bytes)?
            }
            Effect::WriteTail { object, offset, ref bytes } => {
                self.objects.write_tail(object, offset, bytes)?
            }
            Effect::OutsideWrite { object, offset, ref bytes } => {
                self.objects.overwrite(object, offset, bytes)?
            }
            Effect::Lend { object, to } => self.objects.lend(object, to)?,
            Effect::ResizeObject { object, len } => self.objects.resize(object, len)?,
            Effect::ReleaseObject { object } => {
                self.objects.release(object)?;
                self.collect(vec![object]);
            }
            Effect::CreateSpace { space } => self.create_space(space, None)?,
            Effect::ForkSpace { space, parent } => self.create_space(space, Some(parent))?,
            Effect::EndSpace { space, .. } | Effect::LoseSpace { space } => {
                self.end_space(space)?
            }
            Effect::CreateThread { thread, space, pid, tid, parent } => {
                self.create_thread(
                    ThreadInfo { id: thread, space, pid, tid, name: Vec::new() },
                    parent,
                )?;
            }
            Effect::EndThread { thread } => {
                drop(self.threads.remove(&thread).ok_or(Invalid::NoThread(thread))?)
            }
            Effect::NameThread { thread, ref name } => {
                self.thread_mut(thread)?.info.name = name.to_vec()
            }
            Effect::Program { space, object, ref auxv } => {
                slot(&mut self.slots, space)?.program =
                    Some(Program { object, auxv: auxv.clone() });
            }
            Effect::CreateObject { .. }
            | Effect::StartProcess { .. }
            | Effect::Exec { .. }
            | Effect::SignalInfo { .. }
            | Effect::EndProcess { .. }
            | Effect::FillObject { .. }
            | Effect::ObjectDigest { .. }
            | Effect::UncheckedOutput { .. }
            | Effect::Output { .. }
            | Effect::OutputBytes { .. }
            | Effect::Digest { .. }
            | Effect::Omitted { .. }
            | Effect::Anchor(_)
            | Effect::Resume { .. }
            | Effect::Pages { .. }
            | Effect::DeferredDigest { .. }
            | Effect::LateDigest { .. }
            | Effect::Simulated(_)
            | Effect::Clock { .. }
            | Effect::Text { .. } => {}
        }
        Ok(())
    }

    /// Makes a change that takes away what is mapped in `range`.
    fn replace(
        &mut self,
        id: SpaceId,
        range: AddrRange,
        change: impl FnOnce(&mut Memory, &Objects) -> Result<(), VmmError>,
    ) -> Result<(), VmmError> {
        let memory = &mut slot(&mut self.slots, id)?.space()?.memory;
        let shown = objects_of(memory.regions().within(range));
        change(memory, &self.objects)?;
        self.collect(shown);
        Ok(())
    }

    fn collect(&mut self, candidates: Vec<ObjectId>) {
        self.objects.collect(candidates, |object| is_mapped(&self.slots, object));
    }

    fn create_space(&mut self, id: SpaceId, parent: Option<SpaceId>) -> Result<(), VmmError> {
        if self.slots.contains_key(&id) {
            return Err(Invalid::Exists("the address space").into());
        }
        within(self.slots.len(), MOST_SPACES)?;
        let (memory, program) = match parent {
            Some(parent) => (self.memory(parent)?.fork(), self.program(parent).cloned()),
            None => (Memory::new(&self.host, self.contents), None),
        };
        self.slots.insert(id, SpaceSlot::live(memory.map_err(VmmError::into_refusal)?, program));
        Ok(())
    }

    fn end_space(&mut self, id: SpaceId) -> Result<(), VmmError> {
        if self.threads().any(|thread| thread.info.space == id) {
            return Err(Invalid::InUse(id).into());
        }
        let slot = self.slots.remove(&id).ok_or(Invalid::NoSpace(id))?;
        self.collect(objects_of(slot.memory().regions().iter()));
        slot.into_memory().map_or(Ok(()), Memory::end)
    }

    fn create_thread(
        &mut self,
        mut info: ThreadInfo,
        parent: Option<ThreadId>,
    ) -> Result<(), VmmError> {
        self.memory(info.space)?;
        if self.threads.contains_key(&info.id) {
            return Err(Invalid::Exists("the thread").into());
        }
        within(self.threads.len(), MOST_THREADS)?;
        let (registers, vector) = match parent {
            Some(parent) => {
                info.name.clone_from(&self.thread(parent)?.info.name);
                (self.thread(parent)?.registers, self.vector_state(parent)?)
            }
            None => (Registers::initial(), VectorState::initial(self.cpu())),
        };
        self.threads.insert(info.id, Thread { info, registers, vector: Some(vector), task: None });
        Ok(())
    }
}

/// A guest is refused as Linux would refuse it, and a log cannot flood the host.
fn within(count: usize, most: usize) -> Result<(), VmmError> {
    if count < most { Ok(()) } else { Err(VmmError::Refused(rustix::io::Errno::AGAIN.into())) }
}

/// Gives back its helpers and translations, as its host may go on to serve another machine.
impl Drop for Machine {
    fn drop(&mut self) {
        self.clear();
    }
}

fn slot(slots: &mut BTreeMap<SpaceId, SpaceSlot>, id: SpaceId) -> Result<&mut SpaceSlot, Invalid> {
    slots.get_mut(&id).ok_or(Invalid::NoSpace(id))
}

fn objects_of(regions: impl Iterator<Item = Region>) -> Vec<ObjectId> {
    regions.filter_map(|region| Some(region.object()?.0)).collect()
}

fn is_mapped(slots: &BTreeMap<SpaceId, SpaceSlot>, object: ObjectId) -> bool {
    slots.values().any(|slot| slot.memory().regions().of(object).next().is_some())
}
