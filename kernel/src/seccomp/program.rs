//! Classic BPF, as far as a seccomp filter may use it.

use libc::{
    BPF_ABS, BPF_ADD, BPF_ALU, BPF_AND, BPF_DIV, BPF_IMM, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT,
    BPF_JMP, BPF_JSET, BPF_LD, BPF_LDX, BPF_LEN, BPF_LSH, BPF_MEM, BPF_MISC, BPF_MUL, BPF_NEG,
    BPF_OR, BPF_RET, BPF_RSH, BPF_ST, BPF_STX, BPF_SUB, BPF_X, BPF_XOR,
};
use zerocopy::{FromBytes, IntoBytes};

const DATA_LEN: u32 = 64;
const SLOTS: usize = 16;
const RETURN_A: u32 = 0x10;
const TXA: u32 = 0x80;

/// `struct sock_filter`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Instruction {
    code: u16,
    skips: [u8; 2],
    k: u32,
}

/// It has been checked: each jump goes forward to an instruction, and the last one returns.
pub struct Program(Vec<Instruction>);

impl Instruction {
    /// Its class, and the rest of its code.
    fn parts(self) -> (u32, u32) {
        (u32::from(self.code) & 7, u32::from(self.code) & !7)
    }

    /// Whether it may stand before so many others.
    fn is_valid(self, following: usize) -> bool {
        let (k, (class, rest)) = (self.k, self.parts());
        match (class, rest) {
            (BPF_LD, BPF_ABS) => k < DATA_LEN && k.is_multiple_of(4),
            (BPF_LD | BPF_LDX, BPF_MEM) | (BPF_ST | BPF_STX, 0) => (k as usize) < SLOTS,
            (BPF_LD | BPF_LDX, BPF_IMM | BPF_LEN)
            | (BPF_RET, 0 | RETURN_A)
            | (BPF_MISC, 0 | TXA)
            | (BPF_ALU, BPF_NEG) => true,
            (BPF_ALU, BPF_DIV) => k != 0,
            (BPF_ALU, BPF_LSH | BPF_RSH) => k < 32,
            (BPF_ALU, _) => {
                [BPF_ADD, BPF_SUB, BPF_MUL, BPF_DIV, BPF_AND, BPF_OR, BPF_XOR, BPF_LSH, BPF_RSH]
                    .contains(&(rest & !BPF_X))
            }
            (BPF_JMP, BPF_JA) => (k as usize) < following,
            (BPF_JMP, _) => {
                [BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JSET].contains(&(rest & !BPF_X))
                    && self.skips.iter().all(|&it| usize::from(it) < following)
            }
            _ => false,
        }
    }
}

/// Whether each slot has been stored to on every way to a load from it.
fn loads_only_stored(instructions: &[Instruction]) -> bool {
    let (mut at_targets, mut stored) = (vec![u16::MAX; instructions.len()], 0);
    instructions.iter().enumerate().all(|(index, it)| {
        stored &= at_targets[index];
        match it.parts() {
            (BPF_ST | BPF_STX, _) => stored |= 1 << it.k,
            (BPF_LD | BPF_LDX, BPF_MEM) => return stored >> it.k & 1 != 0,
            (BPF_JMP, rest) => {
                let skips =
                    if rest == BPF_JA { [it.k as usize; 2] } else { it.skips.map(usize::from) };
                skips.into_iter().for_each(|skip| at_targets[index + 1 + skip] &= stored);
                stored = u16::MAX;
            }
            _ => {}
        }
        true
    })
}

impl Program {
    pub fn new(instructions: Vec<Instruction>) -> Option<Self> {
        let is_valid = instructions.last()?.parts().0 == BPF_RET
            && instructions.iter().rev().enumerate().all(|(following, it)| it.is_valid(following))
            && loads_only_stored(&instructions);
        is_valid.then_some(Self(instructions))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// `None` if it loads a word that `data` lacks.
    pub fn run(&self, data: &[u32]) -> Option<u32> {
        let (mut a, mut x, mut slots, mut next) = (0_u32, 0, [0; SLOTS], 0);
        loop {
            let instruction @ Instruction { skips, k, .. } = self.0[next];
            let (class, rest) = instruction.parts();
            let (operation, operand) = (rest & !BPF_X, if rest & BPF_X == 0 { k } else { x });
            next += 1;
            match (class, operation) {
                (BPF_LD | BPF_LDX, _) => {
                    *(if class == BPF_LD { &mut a } else { &mut x }) = match rest {
                        BPF_ABS => *data.get(k as usize / 4)?,
                        BPF_MEM => slots[k as usize],
                        BPF_LEN => DATA_LEN,
                        _ => k,
                    }
                }
                (BPF_ST, _) => slots[k as usize] = a,
                (BPF_STX, _) => slots[k as usize] = x,
                (BPF_ALU, BPF_DIV) if operand == 0 => return Some(0),
                (BPF_ALU, _) => a = compute(operation, a, operand),
                (BPF_JMP, BPF_JA) => next += k as usize,
                (BPF_JMP, _) => {
                    next += usize::from(skips[usize::from(!holds(operation, a, operand))])
                }
                (BPF_RET, _) => return Some(if rest == RETURN_A { a } else { k }),
                (_, TXA) => a = x,
                _ => x = a,
            }
        }
    }
}

fn compute(operation: u32, a: u32, operand: u32) -> u32 {
    match operation {
        BPF_ADD => a.wrapping_add(operand),
        BPF_SUB => a.wrapping_sub(operand),
        BPF_MUL => a.wrapping_mul(operand),
        BPF_DIV => a / operand,
        BPF_AND => a & operand,
        BPF_OR => a | operand,
        BPF_XOR => a ^ operand,
        BPF_LSH => a.wrapping_shl(operand),
        BPF_RSH => a.wrapping_shr(operand),
        _ => a.wrapping_neg(),
    }
}

fn holds(operation: u32, a: u32, operand: u32) -> bool {
    match operation {
        BPF_JEQ => a == operand,
        BPF_JGE => a >= operand,
        BPF_JGT => a > operand,
        _ => a & operand != 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_random_program_is_refused_or_gives_a_result() {
        let (mut random, mut accepted) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..100_000 {
            let codes = [random.u16(..256), random.u16(..256), 0x16];
            let mut instruction = |code| Instruction {
                code,
                skips: [random.u8(..3), random.u8(..3)],
                k: random.u32(..20),
            };
            if let Some(program) = Program::new(codes.map(&mut instruction).into()) {
                assert!(program.run(&[7; 16]).is_some());
                accepted += 1;
            }
        }
        assert!(accepted > 100, "{accepted}");
    }
}
