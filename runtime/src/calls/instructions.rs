//! `cpuid` and the readings of the timestamp counter, of which every program has dozens at its start.

use core::sync::atomic::Ordering::Acquire;

use hindsight_abi::Answered;
use hindsight_abi::board::has_subleaves;
use hindsight_abi::call::int;
use hindsight_abi::layout::BOARD;

use super::record::Record;
use super::{Next, RAX, RCX, Slow, register};
use crate::cpu;
use crate::shared::{settings, view};

const RBX: usize = 3;

pub fn answer(instruction: u8) -> Result<Next, Slow> {
    if instruction == Answered::Cpuid as u8 {
        let [leaf, subleaf] = [RAX, RCX].map(|index| int(register(index)).cast_unsigned());
        let (board, subleaf) = (view(BOARD), if has_subleaves(leaf) { subleaf } else { 0 });
        let mut known = board.leaves.iter().take(board.leaf_count.load(Acquire) as usize);
        let [_, _, a, b, c, d] =
            known.find(|it| (it[0].get(), it[1].get()) == (leaf, subleaf)).ok_or(Slow)?;
        let values = [a, c, d, b].map(|word| word.get().into());
        return Ok(Record::begin().commit_instruction(Answered::Cpuid, values));
    }
    // A VM has a counter of its own.
    if settings().vcpu.is_set() {
        return Err(Slow);
    }
    let now = cpu::timestamp();
    let (instruction, rcx) = match instruction == Answered::Rdtscp as u8 {
        true => (Answered::Rdtscp, 0),
        false => (Answered::Rdtsc, register(RCX)),
    };
    let values = [now & 0xffff_ffff, rcx, now >> 32, register(RBX)];
    Ok(Record::begin().commit_instruction(instruction, values))
}
