//! What a kernel can see of the machine, and do to it.

use hindsight_replay_log::{
    AddrRange, Backing, ByteBuf, Content, Effect, ExitStatus, Fact, LeftFile, ObjectId, Pid,
    StoredFile,
};
use hindsight_replay_log::{Protection, Register, SpaceId, Stream, ThreadId, UserAddr};
use hindsight_translator::{Registers, VectorState, flags};

use super::Recorder;
use crate::error::VmmError;
use crate::fingerprint::output_checksum;
use crate::machine::REGISTERS;
use crate::objects::{Object, ObjectInfo};
use crate::regions::{Region, RegionMap, USER_RANGE};

/// The most bytes in one effect.
pub(super) const MOST_BYTES: usize = 1 << 20;

pub(super) enum Numbered {
    Thread,
    Space,
    Object,
}

/// `bytes` in pieces that fit an effect, each with its offset.
pub(super) fn pieces(bytes: &[u8]) -> impl Iterator<Item = (u64, ByteBuf)> {
    (0..).step_by(MOST_BYTES).zip(bytes.chunks(MOST_BYTES).map(ByteBuf::from))
}

/// Threads and spaces.
impl Recorder {
    pub(super) fn next_number(&mut self, of: Numbered) -> u32 {
        let number = &mut self.numbers[of as usize];
        *number = number.wrapping_add(1);
        *number
    }

    pub fn create_space(&mut self) -> Result<SpaceId, VmmError> {
        let space = SpaceId(self.next_number(Numbered::Space));
        self.change(Effect::CreateSpace { space })?;
        let helper = self.machine.memory(space)?.helper();
        self.processes.unclaimed = helper.is_real().then(|| helper.selected());
        Ok(space)
    }

    /// A space with a copy of the private pages of `parent`, and the same shared ones.
    pub fn fork_space(&mut self, parent: SpaceId) -> Result<SpaceId, VmmError> {
        let space = SpaceId(self.next_number(Numbered::Space));
        self.change(Effect::ForkSpace { space, parent }).map(|()| space)
    }

    /// Its threads must have ended.
    pub fn end_space(&mut self, space: SpaceId) -> Result<(), VmmError> {
        let last =
            self.processes.last_digest.take().map_or_else(|| self.take_last_digest(space), Ok)?;
        let effect = self.note_last_digest(space, last)?;
        self.take_away(space, USER_RANGE, effect)
    }

    /// The thread starts with all the registers and the name of `parent`, or with initial ones.
    pub fn create_thread(
        &mut self,
        space: SpaceId,
        pid: Pid,
        tid: Pid,
        parent: Option<ThreadId>,
    ) -> Result<ThreadId, VmmError> {
        let thread = ThreadId(self.next_number(Numbered::Thread));
        self.change(Effect::CreateThread { thread, space, pid, tid, parent })?;
        self.machine.thread_mut(thread)?.task = self.processes.unclaimed.take();
        self.count_passes();
        Ok(thread)
    }

    pub fn end_thread(&mut self, thread: ThreadId) -> Result<(), VmmError> {
        self.drop_robust_list(thread)?;
        self.halts.remove(&thread);
        self.change(Effect::EndThread { thread })
    }

    pub fn name_thread(&mut self, thread: ThreadId, name: &[u8]) -> Result<(), VmmError> {
        self.change(Effect::NameThread { thread, name: ByteBuf::from(name) })
    }

    /// Tells debuggers the executable and its auxiliary vector, `AT_NULL` included.
    pub fn set_program(
        &mut self,
        space: SpaceId,
        object: ObjectId,
        auxv: Vec<(u64, u64)>,
    ) -> Result<(), VmmError> {
        self.change(Effect::Program { space, object, auxv })
    }

    /// Call before the process's first thread is made.
    pub fn start_process(&mut self, pid: Pid, parent: Pid) -> Result<(), VmmError> {
        self.note(Effect::StartProcess { pid, parent })
    }

    /// Keeps the command line of a program that the process starts to run.
    pub fn note_exec(&mut self, pid: Pid, path: &[u8], words: &[Vec<u8>]) -> Result<(), VmmError> {
        let bytes: Vec<u8> =
            words.iter().flat_map(|word| word.iter().chain(&[0])).copied().collect();
        self.note(Effect::Exec { pid, path: ByteBuf::from(path), arguments: ByteBuf::from(bytes) })
    }

    /// Keeps the `siginfo_t` of the signal whose event is open.
    pub fn note_signal(&mut self, info: [u8; 128]) -> Result<(), VmmError> {
        self.note(Effect::SignalInfo { bytes: ByteBuf::from(info) })
    }

    pub fn end_process(&mut self, pid: Pid, status: ExitStatus) -> Result<(), VmmError> {
        self.note(Effect::EndProcess { pid, status })
    }

    /// Runs that differ only in their facts share a start-up.
    pub fn note_fact(&mut self, fact: Fact) -> Result<(), VmmError> {
        self.event().map(|event| event.effects.push(Effect::Simulated(Box::new(fact))))
    }

    /// `all` holds the files' bytes.
    pub fn keep_left_files(
        &mut self,
        all: &std::fs::File,
        files: Vec<LeftFile>,
    ) -> Result<(), VmmError> {
        let StoredFile { hash, len, .. } = self.log.store_file(all)?;
        self.note_fact(Fact::Files { hash, len, files })
    }
}

/// Registers.
impl Recorder {
    pub fn registers(&self, thread: ThreadId) -> Result<Registers, VmmError> {
        Ok(self.machine.thread(thread)?.registers)
    }

    /// Flags that user code cannot set are ignored. `fs_base` and `gs_base` must be canonical.
    pub fn set_registers(
        &mut self,
        thread: ThreadId,
        registers: &Registers,
    ) -> Result<(), VmmError> {
        let old = self.registers(thread)?.to_array();
        let new = Registers { rflags: flags::settable(registers.rflags), ..*registers }.to_array();
        // The log's short form of a system call always has its result.
        let has_moved = new[Register::Rip as usize] != old[Register::Rip as usize];
        let changed = REGISTERS.into_iter().zip(new).filter(|&(register, value)| {
            value != old[register as usize] || has_moved && register == Register::Rax
        });
        let values: Vec<(Register, u64)> = changed.collect();
        if values.is_empty() { Ok(()) } else { self.change(Effect::Registers { thread, values }) }
    }

    /// Takes a whole image, its first 512 bytes, or no bytes for the initial state. Gives false, with
    /// nothing changed, if `xrstor` would fault on it.
    pub fn set_vector_state(&mut self, thread: ThreadId, image: &[u8]) -> Result<bool, VmmError> {
        if VectorState::from_image(self.cpu(), image).is_none() {
            return Ok(false);
        }
        self.change(Effect::VectorState { thread, image: ByteBuf::from(image) }).map(|()| true)
    }
}

/// Memory. A range to map is page-aligned, not empty, in `USER_RANGE` and outside `RESERVED`.
impl Recorder {
    pub fn regions(&self, space: SpaceId) -> Result<&RegionMap, VmmError> {
        Ok(self.machine.memory(space)?.regions())
    }

    /// Writes up to the first byte that the guest could not write, and says how many.
    pub fn write(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        bytes: &[u8],
    ) -> Result<usize, VmmError> {
        let written = self.write_guest(space, addr, bytes)?;
        self.note_write(space, addr, &bytes[..written]).map(|()| written)
    }

    pub(super) fn note_write(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        bytes: &[u8],
    ) -> Result<(), VmmError> {
        pieces(bytes).try_for_each(|(offset, bytes)| {
            self.note(Effect::Write { space, addr: UserAddr(addr.0 + offset), bytes })
        })
    }

    /// Keeps a path or other string argument at `addr` for `hindsight dump`.
    pub fn note_text(&mut self, addr: UserAddr, bytes: &[u8]) -> Result<(), VmmError> {
        self.note(Effect::Text {
            addr,
            bytes: ByteBuf::from(&bytes[..bytes.len().min(MOST_BYTES)]),
        })
    }

    /// The kernel has read `bytes` there during the open event. Only memory that shows an object which is not fixed can have changed since.
    fn still_holds(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        bytes: &[u8],
    ) -> Result<bool, VmmError> {
        let is_private = |it: Region| {
            let is_fixed = |(id, _)| self.machine.objects.get(id).is_ok_and(Object::is_fixed);
            it.object().is_none_or(is_fixed) && bytes.len() as u64 <= it.range.end.0 - addr.0
        };
        if self.regions(space)?.find(addr).is_some_and(is_private) {
            return Ok(true);
        }
        let mut held = vec![0; bytes.len()];
        Ok(self.read(space, addr, &mut held)? == bytes.len() && held == bytes)
    }

    /// `bytes` reached the recorder's own output. They are stored unless they have just been read `from` a place that still holds them.
    pub fn output(
        &mut self,
        stream: Stream,
        from: Option<(SpaceId, UserAddr)>,
        bytes: &[u8],
    ) -> Result<(), VmmError> {
        if let Some((space, addr)) = from
            && self.still_holds(space, addr, bytes)?
        {
            return (addr.0..).step_by(MOST_BYTES).zip(bytes.chunks(MOST_BYTES)).try_for_each(
                |(start, piece)| {
                    let range = AddrRange::new(start, start + piece.len() as u64);
                    let checksum = Some(output_checksum(piece));
                    self.note(Effect::Output { stream, space, range, checksum })
                },
            );
        }
        pieces(bytes).try_for_each(|(_, bytes)| self.note(Effect::OutputBytes { stream, bytes }))
    }

    /// Replaces what was there.
    pub fn map(
        &mut self,
        space: SpaceId,
        range: AddrRange,
        protection: Protection,
        backing: Backing,
    ) -> Result<(), VmmError> {
        self.take_away(space, range, Effect::Map { space, range, protection, backing })
    }

    /// The range may have holes, and may reach where nothing can be mapped.
    pub fn unmap(&mut self, space: SpaceId, range: AddrRange) -> Result<(), VmmError> {
        self.take_away(space, range, Effect::Unmap { space, range })
    }

    /// The range must be all mapped.
    pub fn protect(
        &mut self,
        space: SpaceId,
        range: AddrRange,
        protection: Protection,
    ) -> Result<(), VmmError> {
        self.change(Effect::Protect { space, range, protection })
    }

    /// The range must be all mapped, and must not overlap its destination.
    pub fn move_mapping(
        &mut self,
        space: SpaceId,
        range: AddrRange,
        to: UserAddr,
    ) -> Result<(), VmmError> {
        let replaced = AddrRange::new(to.0, to.0.saturating_add(range.len()));
        self.take_away(space, replaced, Effect::Move { space, range, to })
    }

    /// `MADV_DONTNEED`. The range may have holes.
    pub fn discard(&mut self, space: SpaceId, range: AddrRange) -> Result<(), VmmError> {
        self.change(Effect::Discard { space, range })
    }

    /// `MADV_HUGEPAGE` or `MADV_NOHUGEPAGE`. The range may have holes.
    pub fn advise_huge_pages(
        &mut self,
        space: SpaceId,
        range: AddrRange,
        wanted: bool,
    ) -> Result<(), VmmError> {
        self.change(Effect::HugePages { space, range, wanted })
    }
}

/// Memory objects.
impl Recorder {
    pub(super) fn add_object(
        &mut self,
        made: Object,
        content: Content,
    ) -> Result<ObjectId, VmmError> {
        let (object, ObjectInfo { name, len, .. }) =
            (ObjectId(self.next_number(Numbered::Object)), made.info());
        self.note(Effect::CreateObject { object, name: ByteBuf::from(name), len, content })?;
        self.machine.objects.insert(object, made)?;
        Ok(object)
    }

    /// Zeros, for anonymous shared mappings.
    pub fn create_object(&mut self, name: &[u8], len: u64) -> Result<ObjectId, VmmError> {
        self.add_object(Object::zeros(name, len)?, Content::Zeros)
    }

    pub fn object(&self, object: ObjectId) -> Result<ObjectInfo<'_>, VmmError> {
        Ok(self.machine.objects.get(object)?.info())
    }

    /// Whether it is the executable of some space.
    pub fn is_program(&self, object: ObjectId) -> bool {
        self.machine
            .views(object)
            .any(|(space, _)| self.machine.program(space).is_some_and(|it| it.object == object))
    }

    pub fn is_mapped(&self, object: ObjectId) -> bool {
        self.machine.is_mapped(object)
    }

    /// The kernel is done with the object. It lives on, and can be named, for as long as it is mapped.
    pub fn release_object(&mut self, object: ObjectId) -> Result<(), VmmError> {
        self.await_copy(object)?;
        self.followed.remove(&object);
        self.tails.forget(object);
        self.change(Effect::ReleaseObject { object }).map(|()| self.end_lease_if_gone(object))
    }
}
