//! Sequences with branches of every kind. Each ends, whatever the instructions in it compute.

use iced_x86::{Code, Instruction, MemoryOperand, Mnemonic as M, Register};

use super::generator::Generator;
use super::program::Mapping;
use super::state::{CODE_LEN, NOT_CANONICAL, PAGE};

/// Functions at the start of the code, whose addresses have the same low 16 bits.
const TWINS: u64 = 4;
const TWIN_SPACING: u64 = 1 << 16;
/// Two NOPs, and the start of an instruction that the end of the mapping cuts off.
pub const LAST_BYTES: [u8; 6] = [0x90, 0x90, 0x48, 0xb8, 1, 2];
const DEEPEST: u32 = 2;
const JMP: &[u8] = &[0xe9];
const CALL: &[u8] = &[0xe8];

/// A branch with no target yet: where it ends, and the length of its displacement.
struct Open(u64, usize);

impl Generator {
    pub fn twins(&mut self) {
        for twin in 0..TWINS {
            self.code.resize(usize::try_from(twin * TWIN_SPACING).unwrap(), 0);
            self.bytes(&[0xc6, 0x44, 0x24, 0xf0, u8::try_from(twin).unwrap()]); // mov byte [rsp - 16], n
            self.bytes(&[0xc3]);
        }
    }

    pub fn sequence(&mut self, pieces: u64, depth: u32) {
        for _ in 0..pieces {
            match self.below(if depth < DEEPEST { 28 } else { 1 }) {
                0..12 => self.any_instruction(),
                12 | 13 => self.skip(depth),
                14 | 15 => self.backward_once(depth),
                16 | 17 => self.counted_loop(depth),
                18 => self.call(depth),
                19 => self.indirect_jump(),
                20 => self.call_twins(),
                24 | 25 => self.epilogue(),
                26 => self.call_past_comparison(),
                27 => self.return_past_comparison(),
                21 => self.flags_and_far_returns(),
                _ if self.options.mapping != Mapping::ReadOnly && !self.one_in(3) => self.rewrite(),
                _ if self.one_in(self.options.fault_rarity / 4 + 1) => self.faulting_branch(),
                _ => self.any_instruction(),
            }
        }
    }

    fn nested(&mut self, depth: u32) {
        let (pieces, stack_was_lost) = (self.below(3), self.stack_is_lost);
        self.sequence(pieces, depth + 1);
        self.stack_is_lost |= stack_was_lost;
    }

    fn open(&mut self, opcode: &[u8], len: usize) -> Open {
        self.bytes(opcode);
        self.bytes(&[0; 4][..len]);
        Open(self.here(), len)
    }

    fn aim(&mut self, Open(end, len): Open, target: u64) {
        let distance = target.wrapping_sub(end);
        assert!(len == 4 || i8::try_from(distance.cast_signed()).is_ok());
        self.patch(end, &distance.to_le_bytes()[..len]);
    }

    fn land(&mut self, branch: Open) {
        self.aim(branch, self.here());
    }

    fn branch(&mut self, opcode: &[u8], len: usize, target: u64) {
        let branch = self.open(opcode, len);
        self.aim(branch, target);
    }

    /// A direct jump of any kind, perhaps with a prefix that changes nothing.
    fn any_jump(&mut self, short: bool) -> Open {
        if self.one_in(6) {
            let prefix = self.pick(&[0x2e, 0x3e, 0xf2, 0x48, 0x67]);
            self.bytes(&[prefix]);
        }
        let condition = u8::try_from(self.below(16)).unwrap();
        match (short, self.below(8)) {
            (true, 0) => self.open(&[0xeb], 1),
            (true, 1) => self.open(&[0xe3], 1),
            (true, 2) if !self.reserved.contains(&Register::RCX) => {
                self.open(&[0xe0 + condition % 3], 1)
            }
            (true, _) => self.open(&[0x70 | condition], 1),
            (false, 0) => self.open(JMP, 4),
            (false, _) => self.open(&[0x0f, 0x80 | condition], 4),
        }
    }

    fn skip(&mut self, depth: u32) {
        let short = self.one_in(2);
        let branch = self.any_jump(short);
        self.nested(if short { DEEPEST } else { depth });
        if short && self.here() - branch.0 > 127 {
            return;
        }
        self.land(branch);
    }

    /// Any backward jump, after an instruction that the translator may fuse with it.
    fn backward_once(&mut self, depth: u32) {
        let to_test = self.open(JMP, 4);
        let (back, stack_was_lost) = (self.here(), self.stack_is_lost);
        self.nested(depth);
        let to_end = self.open(JMP, 4);
        let stack_is_lost = std::mem::replace(&mut self.stack_is_lost, stack_was_lost);
        self.land(to_test);
        let wanted = self.pick(&[M::Cmp, M::Cmp, M::Test, M::Add, M::Sub, M::And, M::Inc, M::Dec]);
        let codes: Vec<_> = self.basic.iter().copied().filter(|c| c.mnemonic() == wanted).collect();
        let code = self.pick(&codes);
        self.instruction(code);
        let short = self.here() - back < 120 && self.one_in(2);
        let branch = self.any_jump(short);
        self.aim(branch, back);
        self.land(to_end);
        self.stack_is_lost |= stack_is_lost;
    }

    fn counted_loop(&mut self, depth: u32) {
        let by_rcx = !self.reserved.contains(&Register::RCX) && self.one_in(3);
        let counter = if by_rcx { Register::RCX } else { self.free_register() };
        let turns = 1 + self.below(if depth == 0 { self.options.most_turns } else { 3 });
        self.recover_stack();
        self.set(counter, turns);
        self.reserved.push(counter);
        let top = self.here();
        self.nested(depth);
        self.recover_stack();
        self.reserved.pop();

        let step = MemoryOperand::with_base_displ(counter, -1);
        let step = Instruction::with2(Code::Lea_r64_m, counter, step);
        match self.below(5) {
            _ if by_rcx && self.here() - top < 120 => {
                let opcode = self.pick(&[&[0xe0][..], &[0xe1], &[0xe2], &[0xe2], &[0x67, 0xe2]]);
                return self.branch(opcode, 1, top);
            }
            0 => self.emit(Instruction::with1(Code::Dec_rm64, counter)),
            1 => self.emit(Instruction::with2(Code::Sub_rm64_imm8, counter, 1)),
            2 => self.emit(Instruction::with2(Code::Add_rm64_imm8, counter, -1)),
            3 => {
                self.emit(step);
                self.emit(Instruction::with2(Code::Test_rm64_r64, counter, counter));
            }
            _ => {
                let slot = MemoryOperand::with_base_displ(Register::RSP, -8);
                self.emit(step);
                self.emit(Instruction::with2(Code::Mov_rm64_r64, slot, counter));
                self.emit(Instruction::with2(Code::Cmp_rm64_imm8, slot, 0));
            }
        }
        if self.one_in(4) {
            self.bytes(&[0x90]); // so that nothing is fused
        }
        let condition = self.pick(&[0x85, 0x8f]); // jne, jg
        self.branch(&[0x0f, condition], 4, top);
    }

    /// The end of a function, where the translator may look the return up ahead of time.
    fn epilogue(&mut self) {
        self.recover_stack();
        let end = self.push(0);
        let (pops, frame) = (self.below(3), i32::try_from(8 * self.below(3)).unwrap());
        (0..pops).for_each(|_| self.bytes(&[0x6a, 5]));
        self.emit(Instruction::with2(Code::Sub_rm64_imm8, Register::RSP, frame));
        self.emit(Instruction::with2(Code::Add_rm64_imm8, Register::RSP, frame));
        for _ in 0..pops {
            let register = self.free_register();
            self.emit(Instruction::with1(Code::Pop_r64, register));
            if self.one_in(3) {
                let source = self.target(8);
                let memory = self.memory(source);
                let register = self.free_register();
                self.emit(Instruction::with2(Code::Mov_r64_rm64, register, memory));
            }
        }
        self.bytes(&[0xc3, 0xcc]);
        self.patch(end, &self.here().to_le_bytes());
    }

    /// A call whose tick the translator may charge right after the branch before it.
    fn call_past_comparison(&mut self) {
        self.recover_stack();
        let (twin, left, right) = (self.any_twin(), self.free_register(), self.free_register());
        self.emit(Instruction::with2(Code::Cmp_rm64_r64, left, right));
        let condition = u8::try_from(self.below(16)).unwrap();
        let over = self.open(&[0x70 | condition], 1);
        self.branch(CALL, 4, twin);
        self.land(over);
    }

    /// The same with a return, called twice so that its lookup both misses and hits.
    fn return_past_comparison(&mut self) {
        self.recover_stack();
        let over = self.open(JMP, 4);
        let (function, other) = (self.here(), self.free_register());
        let register = if self.one_in(2) { Register::RCX } else { self.free_register() };
        self.emit(Instruction::with2(Code::Cmp_rm64_r64, register, other));
        let condition = u8::try_from(self.below(16)).unwrap();
        self.bytes(&[0x70 | condition, 1, 0xc3, 0xc3]); // jcc to the second of two returns
        self.land(over);
        self.set(other, 1);
        (0..2).for_each(|_| self.branch(CALL, 4, function));
    }

    /// A function that lies before or after its call.
    fn call(&mut self, depth: u32) {
        self.recover_stack();
        let forward_call = self.one_in(2).then(|| self.open(CALL, 4));
        let return_address = self.here();
        let over = self.open(JMP, 4);
        let function = self.here();
        self.nested(depth);
        let way_back = self.stack_is_lost.then(|| {
            self.recover_stack();
            self.push(return_address)
        });
        let ret = self.pick(&[&[0xc3][..], &[0xf3, 0xc3], &[0xf2, 0xc3], &[0xc2, 0, 0]]);
        self.bytes(ret);
        self.land(over);
        match forward_call {
            Some(call) => self.aim(call, function),
            None => {
                match self.below(3) {
                    0 => self.branch(CALL, 4, function),
                    1 => self.branch(&[0x66, 0x66, 0x48, 0xe8], 4, function),
                    _ => drop(self.indirect(Code::Call_rm64, function)),
                }
                if let Some(end) = way_back {
                    self.patch(end, &self.here().to_le_bytes());
                }
            }
        }
        self.stack_is_lost = way_back.is_some();
    }

    /// Branches through a register or memory. Gives the end of the target's bytes in the code.
    fn indirect(&mut self, code: Code, target: u64) -> u64 {
        self.recover_stack();
        let register = self.free_register();
        self.set(register, target);
        let end = self.here();
        if self.one_in(2) {
            self.emit(Instruction::with1(code, register));
            return end;
        }
        self.reserved.push(register);
        let slot = self.target(8);
        let memory = match self.one_in(4) {
            true => MemoryOperand::with_base_displ(Register::RSP, -8),
            false => self.memory(slot),
        };
        self.reserved.pop();
        self.emit(Instruction::with2(Code::Mov_rm64_r64, memory, register));
        self.emit(Instruction::with1(code, memory));
        end
    }

    fn indirect_jump(&mut self) {
        self.recover_stack();
        let end = if self.one_in(3) {
            self.bytes(&[0x6a, 7, 0x6a, 9]); // two arguments
            let end = self.push(0);
            self.bytes(&[0xc2, 16, 0]);
            end
        } else {
            self.indirect(Code::Jmp_rm64, 0)
        };
        self.bytes(&[0xcc]);
        self.patch(end, &self.here().to_le_bytes());
    }

    fn any_twin(&mut self) -> u64 {
        self.options.place.code() + self.below(TWINS) * TWIN_SPACING
    }

    fn call_twins(&mut self) {
        for _ in 0..2 {
            let twin = self.any_twin();
            self.indirect(Code::Call_rm64, twin);
        }
    }

    fn flags_and_far_returns(&mut self) {
        self.recover_stack();
        let end = match self.below(4) {
            0 => {
                self.bytes(&[0x6a, 0x33]);
                let end = self.push(0);
                self.bytes(&[0x48, 0xcb]); // retfq
                end
            }
            1 => {
                // push ss; push rsp; add qword [rsp], 8; pushfq; push cs
                self.bytes(&[0x6a, 0x2b, 0x54, 0x48, 0x83, 0x04, 0x24, 8, 0x9c, 0x6a, 0x33]);
                let end = self.push(0);
                self.bytes(&[0x48, 0xcf]); // iretq
                end
            }
            _ => {
                // Every flag that user code can change but AC and NT, and some that it cannot.
                let trap = if self.options.traced && self.one_in(3) { 0x100 } else { 0 };
                let flipped = u32::try_from(self.below(1 << 22) & 0x38_beff | trap).unwrap();
                self.bytes(&[0x9c, 0x81, 0x34, 0x24]); // pushfq; xor dword [rsp], ...
                self.bytes(&flipped.to_le_bytes());
                return self.bytes(&[0x9d]);
            }
        };
        self.patch(end, &self.here().to_le_bytes());
    }

    /// Changes code that runs next, or that has run before and runs again.
    fn rewrite(&mut self) {
        let place = self.options.place;
        let shift =
            if self.options.mapping == Mapping::Aliased { place.alias() - place.code() } else { 0 };
        self.recover_stack();
        let (pointer, twin) = (self.free_register(), self.any_twin());
        let at_pointer = MemoryOperand::with_base(pointer);
        self.set(pointer, twin + 4 + shift);
        let end = self.here();
        let changed = match self.below(5) {
            0 => {
                self.emit(Instruction::with1(Code::Inc_rm8, at_pointer));
                return self.branch(CALL, 4, twin);
            }
            1 => {
                self.emit(Instruction::with2(Code::Xor_rm8_imm8, at_pointer, 1));
                self.bytes(&[0xf8]); // clc and stc take turns
                self.here() - 1
            }
            2 => {
                self.emit(Instruction::with2(Code::Xor_rm8_imm8, at_pointer, 0x43));
                self.bytes(&[0xa8, 1, 0xf5]); // `test al, 1` turns into a jump over the `cmc`
                self.here() - 3
            }
            3 if !self.reserved.iter().any(|r| matches!(r, Register::RDI | Register::RCX)) => {
                self.emit(Instruction::with2(Code::Mov_r64_rm64, Register::RDI, pointer));
                self.set(Register::RCX, 3);
                self.bytes(&[0xf3, 0xaa]); // rep stosb
                self.set(pointer, 0);
                self.here() - 4
            }
            _ => {
                self.emit(Instruction::with2(Code::Add_rm32_imm8, at_pointer, 77));
                self.set(pointer, 0);
                self.here() - 8
            }
        };
        self.patch(end, &(changed + shift).to_le_bytes());
    }

    fn faulting_branch(&mut self) {
        let place = self.options.place;
        let (code, cut_off) =
            (self.pick(&[Code::Jmp_rm64, Code::Call_rm64]), place.code() + CODE_LEN);
        let (twin, home) = (self.any_twin(), place.home_page());
        let targets =
            [0, twin | NOT_CANONICAL, u64::MAX << 47, home, home - 1, cut_off - 6, cut_off];
        let target = self.pick(&targets);
        self.recover_stack();
        match self.below(8) {
            0 | 1 => drop(self.indirect(code, target)),
            2 => {
                self.push(target);
                let ret = self.pick(&[&[0xc3][..], &[0x48, 0x39, 0xd8, 0xc3]]); // or cmp rax, rbx first
                self.bytes(ret);
            }
            3 => {
                let (opcode, distance) = (self.pick(&[JMP, CALL]), self.pick(&[-9, 9]) << 20);
                self.branch(opcode, 4, place.code().wrapping_add_signed(distance));
            }
            4 => {
                let trap = [&[0xcc][..], &[0xcd, 3], &[0xcd, 4], &[0xcd, 0x21], &[0xf1], &[0xf4]];
                let bytes = self.pick(&trap);
                self.bytes(bytes);
            }
            5 => {
                let address = self.pick(&[0, home - 4, home | NOT_CANONICAL]);
                let memory = self.memory(address);
                self.emit(Instruction::with1(code, memory));
            }
            _ => {
                let (offset, register) =
                    (self.pick(&[0, 4, PAGE + 4, 1 << 63]), self.free_register());
                self.set(register, twin);
                self.set(Register::RSP, place.stack_page() + offset);
                match self.below(5) {
                    4 => self.bytes(&[0x48, 0x83, 0xec, 5, 0xc3]), // sub rsp, 5; ret
                    0 => self.branch(CALL, 4, twin),
                    1 => self.branch(CALL, 4, self.here() + 5),
                    2 => self.emit(Instruction::with1(Code::Call_rm64, register)),
                    _ => self.bytes(&[0x48, 0x8d, 0x64, 0x24, 0xfb, 0xc3]), // lea rsp, [rsp - 5]; ret
                }
            }
        }
    }
}
