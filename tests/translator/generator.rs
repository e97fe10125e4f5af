//! The generator's state, and the code that it has written so far.

use iced_x86::{Code, Encoder, Instruction, Register};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::opcodes;
use super::program::Options;

pub struct Generator {
    pub random: ChaCha8Rng,
    pub options: Options,
    pub code: Vec<u8>,
    /// Loop counters, which nothing else may write.
    pub reserved: Vec<Register>,
    /// A drawn instruction has written `rsp`.
    pub stack_is_lost: bool,
    /// If set, the address of every memory operand.
    pub only_target: Option<u64>,
    pub basic: Vec<Code>,
    groups: Vec<Vec<Code>>,
}

impl Generator {
    pub fn new(options: Options, codes: &[Code]) -> Self {
        Self {
            random: ChaCha8Rng::seed_from_u64(options.seed),
            options,
            code: Vec::new(),
            reserved: Vec::new(),
            stack_is_lost: false,
            only_target: None,
            basic: codes.iter().copied().filter(|&code| opcodes::is_basic(code)).collect(),
            groups: opcodes::by_feature(codes),
        }
    }

    pub fn one_in(&mut self, count: u32) -> bool {
        self.random.random_ratio(1, count)
    }

    pub fn below(&mut self, limit: u64) -> u64 {
        self.random.random_range(0..limit)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        *choices.choose(&mut self.random).expect("there is a choice")
    }

    pub fn any_opcode(&mut self) -> Code {
        let basic = self.one_in(2);
        let group = if basic { &self.basic } else { self.groups.choose(&mut self.random).unwrap() };
        *group.choose(&mut self.random).unwrap()
    }

    /// A 64-bit register that is neither `rsp` nor reserved.
    pub fn free_register(&mut self) -> Register {
        loop {
            let register = Register::RAX + self.random.random_range(0..16u32);
            if register != Register::RSP && !self.reserved.contains(&register) {
                return register;
            }
        }
    }

    pub fn here(&self) -> u64 {
        self.options.place.code() + self.code.len() as u64
    }

    pub fn bytes(&mut self, bytes: &[u8]) {
        self.code.extend_from_slice(bytes);
    }

    /// Overwrites the bytes that end at `end`.
    pub fn patch(&mut self, end: u64, bytes: &[u8]) {
        let end = usize::try_from(end - self.options.place.code()).unwrap();
        self.code[end - bytes.len()..end].copy_from_slice(bytes);
    }

    pub fn encode(&self, instruction: &Instruction) -> Option<Vec<u8>> {
        let mut encoder = Encoder::new(64);
        encoder.encode(instruction, self.here()).ok()?;
        Some(encoder.take_buffer())
    }

    #[track_caller]
    pub fn emit(&mut self, instruction: Result<Instruction, iced_x86::IcedError>) {
        let bytes = self.encode(&instruction.unwrap()).expect("the instruction is valid");
        self.bytes(&bytes);
    }

    /// `mov register, value`. The value is the last eight bytes.
    pub fn set(&mut self, register: Register, value: u64) {
        self.emit(Instruction::with2(Code::Mov_r64_imm64, register, value));
    }

    /// Pushes `value`, and gives the end of its eight bytes in the code.
    pub fn push(&mut self, value: u64) -> u64 {
        let register = self.free_register();
        self.set(register, value);
        let end = self.here();
        self.emit(Instruction::with1(Code::Push_r64, register));
        end
    }

    pub fn recover_stack(&mut self) {
        if std::mem::take(&mut self.stack_is_lost) {
            self.set(Register::RSP, self.options.place.stack_page() + 0x400);
        }
    }
}
