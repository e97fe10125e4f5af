//! Memory operands: an address, and every way to spell it.

use iced_x86::{Instruction, MemoryOperand, Register};
use rand::Rng;

use super::generator::Generator;
use super::state::{FS_BASE, LOW_PAGE, NOT_CANONICAL, PAGE};

/// The 32-bit half of a 64-bit register.
pub fn half(register: Register) -> Register {
    Register::EAX + u32::try_from(register.number()).unwrap()
}

pub fn set_memory(instruction: &mut Instruction, memory: MemoryOperand) {
    instruction.set_memory_base(memory.base);
    instruction.set_memory_index(memory.index);
    instruction.set_memory_index_scale(memory.scale);
    instruction.set_memory_displacement64(memory.displacement.cast_unsigned());
    instruction.set_memory_displ_size(memory.displ_size);
    instruction.set_segment_prefix(memory.segment_prefix);
}

impl Generator {
    /// Usually the address of `len` bytes of data, and otherwise one at which an access may fault.
    pub fn target(&mut self, len: u64) -> u64 {
        if let Some(target) = self.only_target {
            return target;
        }
        let page = self.pick(&[self.options.place.home_page(), LOW_PAGE]);
        let alignment = if self.one_in(12) { 1 } else { len.next_power_of_two().min(64) };
        if !self.one_in(self.options.fault_rarity) {
            // Few addresses, so that loads often meet earlier stores.
            return (page + 0x400 + self.below(256)) & !(alignment - 1);
        }
        match self.below(8) {
            0..3 => page + PAGE - self.below(len + 1),
            3 => page - 1 - self.below(len),
            4 => page + PAGE + 64,
            5 => self.pick(&[0, page - 64, page + 8 * PAGE, 0xffff_9000_0000_0000]),
            6 => page | NOT_CANONICAL,
            _ => page + PAGE - len,
        }
    }

    /// An operand for `target`. The code that sets its registers is written now.
    pub fn memory(&mut self, target: u64) -> MemoryOperand {
        loop {
            let (segment, base) = self.segment();
            if let Some(memory) = self.spell(target.wrapping_sub(base)) {
                return MemoryOperand { segment_prefix: segment, ..memory };
            }
        }
    }

    /// A prefix and its base.
    pub fn segment(&mut self) -> (Register, u64) {
        match self.below(12) {
            0 => (Register::FS, FS_BASE),
            1 => (Register::GS, self.options.place.gs_base()),
            2 => (self.pick(&[Register::CS, Register::DS, Register::ES]), 0),
            _ => (Register::None, 0),
        }
    }

    /// With `narrow`, only the low half counts, and the high half is noise.
    pub fn set_address(&mut self, register: Register, value: u64, narrow: bool) -> Register {
        let noise = if narrow { self.random.random::<u64>() << 32 } else { 0 };
        self.set(register, value ^ noise);
        if narrow { half(register) } else { register }
    }

    fn spell(&mut self, offset: u64) -> Option<MemoryOperand> {
        let narrow = offset >> 32 == 0 && self.one_in(4);
        let wide_displacement = if narrow { 4 } else { 8 };
        let operand = |base, index, scale, displacement: i64, size| {
            let displacement = if narrow { displacement & 0xffff_ffff } else { displacement };
            Some(MemoryOperand::new(base, index, scale, displacement, size, false, Register::None))
        };
        let (none, signed) = (Register::None, offset.cast_signed());
        let form = self.below(8);
        if form < 3 {
            let reaches = narrow || offset.abs_diff(self.here()) < 0x7fff_0000;
            let base = if narrow { Register::EIP } else { Register::RIP };
            return operand(base, none, 1, signed, wide_displacement).filter(|_| reaches);
        }
        let is_short = narrow || i32::try_from(signed).is_ok();
        if form == 3 {
            return operand(none, none, 1, signed, wide_displacement).filter(|_| is_short);
        }

        let displacement: i64 = match self.below(4) {
            0 => 0,
            1 => self.random.random::<i8>().into(),
            2 => 64 * i64::from(self.random.random::<i8>()),
            _ => self.random.random::<i32>().into(),
        };
        let (mut base, mut index, mut scale) = (self.free_register(), self.free_register(), 1);
        let mut rest = signed.wrapping_sub(displacement);
        if form == 4 && is_short {
            let count = self.below(64);
            index = self.set_address(index, count, narrow);
            let rest = signed - 8 * count.cast_signed();
            return operand(none, index, 8, rest, wide_displacement);
        } else if form > 5 && index != base {
            let count = i64::from(self.random.random::<i16>());
            scale = self.pick(&[1, 2, 4, 8]);
            rest = rest.wrapping_sub(count * i64::from(scale));
            index = self.set_address(index, count.cast_unsigned(), narrow);
        } else {
            index = none;
        }
        base = self.set_address(base, rest.cast_unsigned(), narrow);
        operand(base, index, scale, displacement, 1)
    }
}
