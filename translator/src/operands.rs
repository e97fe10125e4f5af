//! The memory that one instruction touches, given the registers before it.
//!
//! KVM reports a bad access without its address, so both platforms work it out from here.

use std::ops::Range;

use iced_x86::{CodeSize, FlowControl, Mnemonic as M, Register, UsedMemory};
use iced_x86::{DecoderError, Instruction, InstructionInfoFactory, OpAccess, OpKind};

use crate::classify::{LONGEST_INSTRUCTION, decoder};
use crate::guest::{GuestCode, Unfetchable};
use crate::registers::{Registers, flags};
use crate::stores::{has_bit_offset, is_load, is_repeated, is_store};
use crate::vector::VectorState;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    Execute,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MemoryUse {
    pub address: u64,
    pub len: u64,
    pub access: Access,
    /// It goes through the stack segment.
    pub stack: bool,
}

/// What is left of a `rep movs` or `rep stos`.
#[derive(Clone, Copy, Debug)]
pub struct Repeat {
    pub element_len: u64,
    pub count: u64,
    pub backward: bool,
    pub destination: u64,
    /// `None` for `stos`, which stores the low bytes of `rax`.
    pub source: Option<u64>,
}

impl Repeat {
    /// Moves the registers past `count` elements.
    pub fn advance(&self, registers: &mut Registers, count: u64) {
        let bytes = count * self.element_len;
        let step = if self.backward { bytes.wrapping_neg() } else { bytes };
        registers.rcx -= count;
        registers.rdi = registers.rdi.wrapping_add(step);
        if self.source.is_some() {
            registers.rsi = registers.rsi.wrapping_add(step);
        }
    }
}

/// One guest instruction.
#[derive(Clone, Copy, Debug)]
pub struct Decoded(pub(crate) Instruction);

impl Decoded {
    /// Whether the state before it is a whole one: it is no `rep` instruction, which may be under way.
    pub fn is_boundary(&self) -> bool {
        !is_repeated(&self.0)
    }

    /// Whether the arithmetic flags are dead before it.
    pub fn replaces_flags(&self) -> bool {
        matches!(self.0.mnemonic(), M::Cmp | M::Test | M::Add | M::Sub | M::And | M::Or | M::Xor)
    }

    /// The arithmetic flags that have the same value on every processor after it, if `defined` had before. Those that
    /// it reads are taken to have.
    pub fn defined_flags(&self, defined: u64) -> u64 {
        use iced_x86::RflagsBits as R;
        let real = |bits: u32| {
            let places = [(R::CF, 0), (R::PF, 2), (R::AF, 4), (R::ZF, 6), (R::SF, 7), (R::OF, 11)];
            places.iter().fold(0, |all, &(bit, place)| all | u64::from(bits & bit != 0) << place)
        };
        // A shift by `cl` may leave them all as they were.
        let is_sure = self.0.op_count() == 0
            || self.0.op_register(self.0.op_count() - 1) != Register::CL && self.is_boundary();
        let written = if is_sure { real(self.0.rflags_modified()) } else { 0 };
        (defined | real(self.0.rflags_read()) | written) & !real(self.0.rflags_undefined())
    }

    pub fn fetch(code: &mut impl GuestCode, rip: u64) -> Result<Self, Unfetchable> {
        let mut bytes = [0; LONGEST_INSTRUCTION];
        let len = code.fetch(rip, &mut bytes).len;
        let mut decoder = decoder(&bytes[..len], rip);
        let instruction = decoder.decode();
        if decoder.last_error() == DecoderError::NoMoreBytes && len < LONGEST_INSTRUCTION {
            return Err(Unfetchable { address: rip.wrapping_add(len as u64) });
        }
        Ok(Self(instruction))
    }

    /// Where in its operand it stores x87 pointers. For most instructions that is nowhere.
    pub fn x87_pointers(&self) -> Range<u64> {
        let (offset, len) = crate::classify::x87_pointers(self.0.code()).unwrap_or_default();
        offset.into()..(offset + len).into()
    }

    /// Its accesses, loads first. A repeated instruction gives those of its next element. `vector`
    /// gives the indices of a gather or scatter.
    pub fn memory_uses(&self, registers: &Registers, vector: &VectorState) -> Vec<MemoryUse> {
        let mut factory = InstructionInfoFactory::new();
        let mut uses = Vec::new();
        for memory in factory.info(&self.0).used_memory() {
            if memory.access() == OpAccess::NoMemAccess {
                continue;
            }
            let access = if is_store(memory) { Access::Write } else { Access::Read };
            let len = match is_repeated(&self.0) {
                true => self.0.memory_size().size(),
                false => memory.memory_size().size(),
            };
            // In 64-bit mode, only the prefixes for fs and gs choose a segment.
            let stack = matches!(memory.base().full_register(), Register::RSP | Register::RBP)
                && !matches!(memory.segment(), Register::FS | Register::GS);
            for element in self.active_elements(memory, vector) {
                let address = memory.virtual_address(element, |register, element, size| {
                    registers.get(register).or_else(|| vector.element(register, element, size))
                });
                let address = address.map(|at| self.add_bit_offset(at, memory, registers));
                uses.extend(address.map(|address| MemoryUse {
                    address,
                    len: len as u64,
                    access,
                    stack,
                }));
            }
        }
        uses.sort_by_key(|memory| memory.access == Access::Write);
        match (self.0.mnemonic(), &uses[..]) {
            (M::Vmaskmovps | M::Vmaskmovpd | M::Vpmaskmovd | M::Vpmaskmovq, &[whole]) => {
                self.selected_parts(whole, vector)
            }
            _ => uses,
        }
    }

    /// The elements of one of its operands that a mask leaves on, or all of one that has no mask. It stores to no others,
    /// though some instructions load the others too, or fault on them.
    pub fn selected_parts(&self, whole: MemoryUse, vector: &VectorState) -> Vec<MemoryUse> {
        let top_bits = |register: Register, size: usize| {
            let is_on = |&index: &usize| {
                vector.element(register, index, size).is_none_or(|it| it >> (8 * size - 1) & 1 != 0)
            };
            (size, (0..register.size() / size).filter(is_on).fold(0, |all, it| all | 1 << it))
        };
        let is_by_element = self.has_opmask() && !self.0.is_vsib() && !self.0.is_broadcast();
        let (size, mut mask): (usize, u64) = match (self.0.mnemonic(), self.0.op_mask()) {
            (M::Vmaskmovps | M::Vpmaskmovd, _) if whole.len > 4 => {
                top_bits(self.0.op1_register(), 4)
            }
            (M::Vmaskmovpd | M::Vpmaskmovq, _) if whole.len > 8 => {
                top_bits(self.0.op1_register(), 8)
            }
            (M::Maskmovq | M::Maskmovdqu | M::Vmaskmovdqu, _) => top_bits(self.0.op2_register(), 1),
            (_, register) if is_by_element => {
                let size = self.0.memory_size().element_size().max(1);
                (size, vector.element(register, 0, 8).unwrap_or(u64::MAX))
            }
            _ => return vec![whole],
        };
        let offsets = (0..whole.len).step_by(size).zip(0..64);
        if is_packing(self.0.mnemonic()) {
            let count = offsets.clone().filter(|(_, index)| mask >> index & 1 != 0).count();
            mask = (0..count).fold(0, |all, index| all | 1 << index);
        }
        let element =
            |at| MemoryUse { address: whole.address.wrapping_add(at), len: size as u64, ..whole };
        offsets.filter(|(_, index)| mask >> index & 1 != 0).map(|(at, _)| element(at)).collect()
    }

    /// All that it has read and written in taking the registers from `before` to `after`. An operand
    /// of no fixed size, such as that of `xsave`, counts as `area_len` bytes.
    pub fn accesses_made(
        &self,
        (before, after): (&Registers, &Registers),
        vector: &VectorState,
        area_len: u64,
    ) -> Vec<MemoryUse> {
        let mut uses = self.memory_uses(before, vector);
        if is_repeated(&self.0) {
            let count = self.count(before).wrapping_sub(self.count(after));
            for memory in &mut uses {
                let len = count.wrapping_mul(memory.len);
                if before.rflags & flags::DIRECTION != 0 {
                    memory.address = memory.address.wrapping_add(memory.len).wrapping_sub(len);
                }
                memory.len = len;
            }
            uses.retain(|memory| memory.len > 0);
            return uses;
        }
        if before.rip == after.rip && self.0.flow_control() == FlowControl::Next {
            return Vec::new(); // it faulted
        }
        uses.iter_mut().filter(|memory| memory.len == 0).for_each(|memory| memory.len = area_len);
        let reads_too = InstructionInfoFactory::new()
            .info(&self.0)
            .used_memory()
            .iter()
            .any(|memory| is_load(memory) && is_store(memory));
        let written = uses.last().filter(|_| reads_too).copied();
        uses.splice(..0, written.map(|memory| MemoryUse { access: Access::Read, ..memory }));
        uses
    }

    /// All that it may read and write from here on, loads first.
    pub fn extents(
        &self,
        registers: &Registers,
        vector: &VectorState,
    ) -> Vec<(Range<u64>, Access)> {
        /// More elements than any mapping holds.
        const MOST: u64 = 1 << 47;
        self.extents_within(MOST, registers, vector)
    }

    /// The same, but of a repeated instruction only the next element counts.
    pub fn next_extents(
        &self,
        registers: &Registers,
        vector: &VectorState,
    ) -> Vec<(Range<u64>, Access)> {
        self.extents_within(1, registers, vector)
    }

    /// Whether a mask in a vector register or an opmask may keep it from some of its extents. That of `maskmovq` is in
    /// an x87 register, and a fault can change those.
    pub fn is_masked(&self) -> bool {
        self.has_opmask() && !self.0.is_vsib()
            || matches!(self.0.mnemonic(), M::Maskmovdqu | M::Vmaskmovdqu)
    }

    /// Whether the vector state has a say in what it accesses.
    pub fn is_steered_by_vectors(&self) -> bool {
        self.0.is_vsib()
            || self.is_masked()
            || matches!(
                self.0.mnemonic(),
                M::Maskmovq | M::Vmaskmovps | M::Vmaskmovpd | M::Vpmaskmovd | M::Vpmaskmovq
            )
    }

    fn extents_within(
        &self,
        elements: u64,
        registers: &Registers,
        vector: &VectorState,
    ) -> Vec<(Range<u64>, Access)> {
        let rcx = registers.rcx - self.count(registers).min(elements);
        let after = Registers { rcx, rip: !registers.rip, ..*registers };
        let extent = |MemoryUse { address, len, access, .. }| match address.checked_add(len) {
            Some(end) => (address..end, access),
            None => (0..address.wrapping_add(len), access),
        };
        self.accesses_made((registers, &after), vector, VectorState::HARDWARE_LEN as u64)
            .into_iter()
            .map(extent)
            .collect()
    }

    /// Runs of bytes, as (address, length), that hold everything that it may store. `None` if the
    /// table does not know.
    pub fn store_extents(
        &self,
        registers: &Registers,
        vector: &VectorState,
    ) -> Option<Vec<(u64, u64)>> {
        let mut stores = self.memory_uses(registers, vector);
        stores.retain(|memory| memory.access == Access::Write);
        if is_repeated(&self.0) && !stores.is_empty() {
            let MemoryUse { address, len: element_len, .. } = stores[0];
            let len = self.count(registers).saturating_mul(element_len);
            let end = address.saturating_add(element_len);
            return Some(vec![match registers.rflags & flags::DIRECTION {
                0 => (address, len),
                _ => (end.saturating_sub(len), len.min(end)),
            }]);
        }
        stores
            .into_iter()
            .map(|memory| (memory.len > 0).then_some((memory.address, memory.len)))
            .collect()
    }

    /// The rest of the work, if this is a repeated store with 64-bit addresses.
    pub fn repeat(&self, registers: &Registers) -> Option<Repeat> {
        if !is_repeated(&self.0) || self.0.op0_kind() != OpKind::MemoryESRDI {
            return None;
        }
        let source = match self.0.mnemonic() {
            M::Movsb | M::Movsw | M::Movsd | M::Movsq => Some(self.address(1, registers)),
            M::Stosb | M::Stosw | M::Stosd | M::Stosq => None,
            _ => return None,
        };
        Some(Repeat {
            element_len: self.0.memory_size().size() as u64,
            count: registers.rcx,
            backward: registers.rflags & flags::DIRECTION != 0,
            destination: registers.rdi,
            source,
        })
    }

    /// The access by which `enter` tests that it could write where it leaves the stack pointer.
    pub fn stack_probe(&self, registers: &Registers) -> Option<MemoryUse> {
        (self.0.mnemonic() == M::Enter).then(|| {
            let address =
                registers.rsp.wrapping_add_signed(self.0.stack_pointer_increment().into());
            MemoryUse { address, len: 1, access: Access::Write, stack: true }
        })
    }

    pub fn has_opmask(&self) -> bool {
        self.0.op_mask() != Register::None
    }

    pub fn has_segment_base(&self) -> bool {
        matches!(self.0.segment_prefix(), Register::FS | Register::GS)
    }

    /// Whether the value of an operand can make it raise #GP or #SS.
    pub fn may_raise_protection_fault(&self) -> bool {
        let uses = InstructionInfoFactory::new().info(&self.0).used_memory().len();
        uses > 0 || matches!(self.0.mnemonic(), M::Wrfsbase | M::Wrgsbase)
    }

    /// How many elements a repeated instruction has left.
    fn count(&self, registers: &Registers) -> u64 {
        let is_narrow = self
            .0
            .op_kinds()
            .any(|kind| matches!(kind, OpKind::MemoryESEDI | OpKind::MemorySegESI));
        if is_narrow { registers.rcx & 0xffff_ffff } else { registers.rcx }
    }

    /// The address of a memory operand that has no vector index.
    pub(crate) fn address(&self, operand: u32, registers: &Registers) -> u64 {
        self.0.virtual_address(operand, 0, |register, _, _| registers.get(register)).unwrap_or(0)
    }

    /// For `bt` and its kin, goes from the operand at `address` to the word that holds the bit.
    fn add_bit_offset(&self, address: u64, memory: &UsedMemory, registers: &Registers) -> u64 {
        if !has_bit_offset(&self.0) {
            return address;
        }
        let register = self.0.op1_register();
        let unused = 64 - 8 * register.size();
        let bit = (registers.get(register).unwrap_or(0) << unused).cast_signed() >> unused;
        let base = registers.get(memory.segment()).unwrap_or(0);
        let bytes = (bit >> 3) & !(register.size() as u64 - 1).cast_signed();
        let offset = address.wrapping_sub(base).wrapping_add_signed(bytes);
        let is_narrow = memory.address_size() == CodeSize::Code32;
        base.wrapping_add(if is_narrow { offset & 0xffff_ffff } else { offset })
    }

    /// The elements of a gather or scatter that its mask leaves on; of anything else, element 0.
    fn active_elements(&self, memory: &UsedMemory, vector: &VectorState) -> Vec<usize> {
        if memory.vsib_size() == 0 {
            return vec![0];
        }
        let data = self.0.op_register(u32::from(self.0.op0_kind() != OpKind::Register));
        let size = memory.memory_size().size().max(1);
        let count = (memory.index().size() / memory.vsib_size() as usize).min(data.size() / size);
        let is_on = |&element: &usize| match self.0.op_mask() {
            Register::None => vector.element(self.0.op2_register(), element, size).map(|m| m >> (8 * size - 1)),
            mask => vector.element(mask, 0, 8).map(|m| m >> element & 1),
        } == Some(1);
        (0..count).filter(is_on).collect()
    }
}

/// Whether the elements that its mask selects lie side by side in memory.
#[rustfmt::skip]
fn is_packing(mnemonic: M) -> bool {
    matches!(
        mnemonic,
        M::Vcompressps | M::Vcompresspd | M::Vpcompressb | M::Vpcompressw | M::Vpcompressd | M::Vpcompressq
            | M::Vexpandps | M::Vexpandpd | M::Vpexpandb | M::Vpexpandw | M::Vpexpandd | M::Vpexpandq
    )
}
