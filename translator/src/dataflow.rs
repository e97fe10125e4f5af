//! Where one instruction gets the value that it leaves somewhere.

use iced_x86::{
    Code, FlowControl, InstructionInfoFactory, Mnemonic as M, OpAccess, OpKind, Register,
};

use crate::classify::decoder;
use crate::operands::Decoded;
use crate::registers::{Registers, flags};
use crate::stores::{is_repeated, is_store};

/// What holds a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    /// By its x86 number.
    General(usize),
    Vector {
        number: usize,
        offset: u64,
        len: u64,
    },
    Memory {
        address: u64,
        len: u64,
    },
    /// The address that the last branch has gone to.
    Rip,
    /// The value that the last test of the stack protector to fail has found.
    Canary,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Flow {
    Untouched,
    /// The value is a constant, or comes from the kernel or the flags.
    Made,
    /// It is a copy of one of these, or is computed from them.
    From(Vec<Storage>),
}

fn writes(access: OpAccess) -> bool {
    matches!(
        access,
        OpAccess::Write | OpAccess::CondWrite | OpAccess::ReadWrite | OpAccess::ReadCondWrite
    )
}

fn general(register: Register) -> Option<Storage> {
    register.is_gpr().then(|| Storage::General(register.full_register().number()))
}

fn from(sources: impl IntoIterator<Item = Storage>) -> Flow {
    Some(Vec::from_iter(sources)).filter(|all| !all.is_empty()).map_or(Flow::Made, Flow::From)
}

impl Decoded {
    pub fn from_bytes(bytes: &[u8], rip: u64) -> Option<Self> {
        Some(decoder(bytes, rip).decode()).filter(|it| !it.is_invalid()).map(Self)
    }

    /// Whether it only saves a register or restores one.
    pub fn is_push_or_pop(&self) -> bool {
        matches!(self.0.code(), Code::Push_r64 | Code::Pop_r64 | Code::Leaveq)
    }

    /// What can have made it fault at `address`, or with none, the likeliest first.
    pub fn suspects(&self, registers: &Registers, address: Option<u64>) -> Vec<Storage> {
        if matches!(self.0.mnemonic(), M::Div | M::Idiv) {
            return self.operand(0, registers, 0, 8).into_iter().collect();
        }
        let mut factory = InstructionInfoFactory::new();
        let start = |memory: &iced_x86::UsedMemory| {
            memory.virtual_address(0, |register, _, _| registers.get(register))
        };
        let distance = |at: u64| {
            address.map_or(u64::from(crate::is_canonical(at)), |address| address.abs_diff(at))
        };
        let nearest = factory
            .info(&self.0)
            .used_memory()
            .iter()
            .filter_map(|it| Some((distance(start(it)?), *it)))
            .min_by_key(|it| it.0);
        match nearest {
            // The target is not canonical.
            None | Some((1, _))
                if address.is_none() && self.0.flow_control() != FlowControl::Next =>
            {
                self.target(registers).into_iter().collect()
            }
            Some((_, memory)) => {
                let count = is_repeated(&self.0).then_some(Register::RCX);
                let parts = [memory.base(), memory.index()].into_iter().chain(count);
                parts.filter(|&it| it != Register::RSP).filter_map(general).collect()
            }
            None => Vec::new(),
        }
    }

    /// How it has changed `storage`, in taking the registers from `before` to `after`. For memory, `before` is enough.
    pub fn flow(&self, storage: Storage, before: &Registers, after: &Registers) -> Flow {
        let mut factory = InstructionInfoFactory::new();
        let info = factory.info(&self.0);
        let is_written = |is_it: &dyn Fn(Register) -> bool| {
            info.used_registers()
                .iter()
                .any(|used| writes(used.access()) && is_it(used.register().full_register()))
        };
        let read: Vec<u32> = (0..self.0.op_count())
            .filter(|&it| {
                !matches!(
                    info.op_access(it),
                    OpAccess::Write | OpAccess::CondWrite | OpAccess::NoMemAccess | OpAccess::None
                )
            })
            .collect();
        let sources =
            |offset, len| read.iter().filter_map(move |&it| self.operand(it, before, offset, len));
        match storage {
            Storage::Rip => from(self.target(before)),
            Storage::Canary => {
                let is_test = self.0.segment_prefix() == Register::FS
                    && self.0.memory_displacement64() == 0x28
                    && self.0.rflags_modified() != 0;
                if is_test && after.rflags & flags::ZERO == 0 {
                    from(sources(0, 8).take(1))
                } else {
                    Flow::Untouched
                }
            }
            Storage::General(number) => {
                let has_changed = before.to_array()[number] != after.to_array()[number];
                match self.0.mnemonic() {
                    M::Syscall if number == 0 => Flow::Made,
                    _ if !is_written(&|it| it.is_gpr() && it.number() == number) => {
                        if has_changed {
                            Flow::Made
                        } else {
                            Flow::Untouched
                        }
                    }
                    M::Cmpxchg if !has_changed => Flow::Untouched,
                    _ if self.0.condition_code() != iced_x86::ConditionCode::None
                        && self.0.op_count() == 2 =>
                    {
                        if has_changed {
                            from(self.operand(1, before, 0, 8))
                        } else {
                            Flow::Untouched
                        }
                    }
                    M::Pop => from([Storage::Memory { address: before.rsp, len: 8 }]),
                    M::Leave => from([Storage::Memory { address: before.rbp, len: 8 }]),
                    M::Lea => from(
                        [self.0.memory_base(), self.0.memory_index()]
                            .into_iter()
                            .filter(|&it| it != Register::RSP)
                            .filter_map(general),
                    ),
                    M::Xchg | M::Xadd | M::Cmpxchg => {
                        from(sources(0, 8).filter(|&it| it != storage).take(1))
                    }
                    M::Cdqe | M::Cwde | M::Cdq | M::Cqo | M::Div | M::Idiv => {
                        from([Storage::General(0)])
                    }
                    M::Pextrq | M::Vpextrq => {
                        from(sources(u64::from(self.0.immediate8() & 1) * 8, 8))
                    }
                    M::Pmovmskb | M::Vpmovmskb => Flow::Made,
                    _ if self.0.is_string_instruction() && number != 0 => from([storage]),
                    _ if self.cancels_itself() => Flow::Made,
                    _ => from(sources(0, 8)),
                }
            }
            Storage::Vector { number, offset, len } => match self.0.mnemonic() {
                M::Vzeroupper => Flow::Untouched,
                _ if !is_written(&|it| it.is_vector_register() && it.number() == number) => {
                    Flow::Untouched
                }
                _ if self.cancels_itself() => Flow::Made,
                _ => self
                    .lane(before, offset, len)
                    .map_or_else(|| from(sources(offset, len).next_back()), |it| from([it])),
            },
            Storage::Memory { address, len } => {
                let mut stores = info.used_memory().iter().filter(|memory| is_store(memory));
                let Some(memory) = stores.next() else { return Flow::Untouched };
                let Some(start) = memory.virtual_address(0, |register, _, _| before.get(register))
                else {
                    return Flow::Untouched;
                };
                let size = match is_repeated(&self.0) {
                    true => before.rcx.saturating_mul(self.0.memory_size().size() as u64),
                    false => memory.memory_size().size() as u64,
                };
                let (first, end) = (
                    address.max(start),
                    address.saturating_add(len).min(start.saturating_add(size)),
                );
                let high =
                    if matches!(self.0.mnemonic(), M::Movhps | M::Movhpd | M::Vmovhps | M::Vmovhpd)
                    {
                        8
                    } else {
                        0
                    };
                match self.0.mnemonic() {
                    _ if first >= end => Flow::Untouched,
                    M::Call => Flow::Made,
                    _ if self.0.is_string_instruction()
                        && self.0.op1_kind() != OpKind::Register =>
                    {
                        from([Storage::Memory {
                            address: before.rsi.wrapping_add(first - start),
                            len: end - first,
                        }])
                    }
                    // What is added to memory says more than what was there.
                    _ => from(sources(first - start + high, end - first).rev()),
                }
            }
        }
    }

    /// `len` bytes from `offset` of one operand, unless that is a constant.
    fn operand(
        &self,
        operand: u32,
        registers: &Registers,
        offset: u64,
        len: u64,
    ) -> Option<Storage> {
        let register = self.0.op_register(operand);
        match self.0.op_kind(operand) {
            OpKind::Register if register.is_vector_register() => {
                Some(Storage::Vector { number: register.number(), offset, len })
            }
            OpKind::Register => general(register),
            OpKind::Memory | OpKind::MemorySegRSI => {
                let size = (self.0.memory_size().size() as u64).max(1);
                let offset = offset % size;
                Some(Storage::Memory {
                    address: self.address(operand, registers).wrapping_add(offset),
                    len: len.min(size - offset),
                })
            }
            _ => None,
        }
    }

    /// Where a branch finds its target.
    fn target(&self, registers: &Registers) -> Option<Storage> {
        match self.0.flow_control() {
            FlowControl::Return => Some(Storage::Memory { address: registers.rsp, len: 8 }),
            FlowControl::IndirectBranch | FlowControl::IndirectCall => {
                self.operand(0, registers, 0, 8)
            }
            _ => None,
        }
    }

    /// As `xor eax, eax` does.
    fn cancels_itself(&self) -> bool {
        let last = self.0.op_count().saturating_sub(1);
        let is_same = last > 0
            && self.0.op_kind(last) == OpKind::Register
            && self.0.op_register(last) == self.0.op_register(last - 1);
        is_same
            && matches!(
                self.0.mnemonic(),
                M::Xor
                    | M::Sub
                    | M::Sbb
                    | M::Pxor
                    | M::Vpxor
                    | M::Xorps
                    | M::Vxorps
                    | M::Xorpd
                    | M::Vxorpd
                    | M::Pcmpeqd
                    | M::Vpcmpeqd
            )
    }

    /// For the instructions with which compilers put two words into one register, the source of the bytes at `offset`.
    fn lane(&self, registers: &Registers, offset: u64, len: u64) -> Option<Storage> {
        let is_insert = matches!(self.0.mnemonic(), M::Pinsrq | M::Vpinsrq);
        let second = self.0.op_count().checked_sub(1 + u32::from(is_insert))?;
        let takes_second = match self.0.mnemonic() {
            M::Punpcklqdq
            | M::Vpunpcklqdq
            | M::Movlhps
            | M::Vmovlhps
            | M::Movhps
            | M::Vmovhps
            | M::Movhpd
            | M::Vmovhpd => offset % 16 >= 8,
            M::Movlps | M::Movlpd | M::Vmovlps | M::Vmovlpd => offset % 16 < 8,
            M::Pinsrq | M::Vpinsrq => offset / 8 == u64::from(self.0.immediate8() & 1),
            M::Vpbroadcastb | M::Vpbroadcastd | M::Vpbroadcastq | M::Movddup | M::Vmovddup => {
                return self.operand(second, registers, 0, len);
            }
            _ => return None,
        };
        if takes_second {
            self.operand(second, registers, offset % 8, len)
        } else {
            self.operand(second.checked_sub(1)?, registers, offset, len)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_followed_through_copies_and_ends_at_a_constant() {
        let before = Registers { rdi: 0x100, rsi: 0x200, rcx: 16, ..Registers::default() };
        let flow = |code: &[u8], storage| {
            Decoded::from_bytes(code, 0).unwrap().flow(storage, &before, &before)
        };
        let memory = |address, len| Storage::Memory { address, len };
        let (load, rep_movsb, store_xmm1, zero) =
            (b"\x8b\x47\x04", b"\xf3\xa4", b"\x0f\x11\x0f", b"\x31\xc0");
        assert_eq!(flow(load, Storage::General(0)), Flow::From(vec![memory(0x104, 4)]));
        assert_eq!(flow(load, Storage::General(7)), Flow::Untouched);
        assert_eq!(flow(rep_movsb, memory(0x10c, 8)), Flow::From(vec![memory(0x20c, 4)]));
        assert_eq!(flow(rep_movsb, memory(0x110, 8)), Flow::Untouched);
        let high_half = Storage::Vector { number: 1, offset: 8, len: 8 };
        assert_eq!(flow(store_xmm1, memory(0x108, 8)), Flow::From(vec![high_half]));
        assert_eq!(flow(zero, Storage::General(0)), Flow::Made);
    }
}
