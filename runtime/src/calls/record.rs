//! Appending a call to the ring.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use hindsight_abi::control::MISSED;
use hindsight_abi::layout::{BEGUN, BELL, REGISTERS, RING};
use hindsight_abi::ring::IS_UNCOUNTED;
use hindsight_abi::ring::{
    HAS_REQUEST, IS_INSTRUCTION, LEN, PieceHead, Recorded, Request, SYSCALL_LEN, register_check,
};
use hindsight_abi::task::{LEAVE, STOP};
use hindsight_abi::{Answered, Word};

use super::memory::copy;
use super::{
    Next, RFLAGS, after_site, answer, calls, given, pass_instruction, register, ticks_left,
};
use crate::shared::{control, pointer, settings, task, view};
use crate::{bell, cpu, direct};

/// A run ends once the ring has less room than this, which most reads fit in.
const RESERVE: u64 = 288 << 10;
/// The VMM is woken each time that this much has been added.
const PORTION: u64 = LEN / 4;

/// A call on its way into the ring. Until it is committed, the VMM sees nothing of it.
pub struct Record {
    start: u64,
    end: u64,
    has_request: bool,
    /// That of a call that sends.
    sequence: Option<u64>,
    /// When it happens, if that is known already.
    pub timestamp: Option<u64>,
}

#[inline(always)]
fn put(position: u64, value: u64) {
    // SAFETY: the position is a multiple of eight, and the VMM maps the ring before it asks for records.
    unsafe { &*pointer::<Word>(RING.start + position % LEN) }.set(value);
}

impl Record {
    /// The bytes that a piece of `len` takes.
    pub const fn piece_len(len: u64) -> u64 {
        size_of::<PieceHead>() as u64 + len.next_multiple_of(8)
    }

    #[inline(always)]
    pub fn begin() -> Self {
        let start = calls().head.load(Relaxed) & !7;
        let (count, mut end) = (calls().count.get(), start + size_of::<Recorded>() as u64);
        let last = &view(BEGUN).answered[(!count & 1) as usize];
        let changes = Request::REGISTERS.map(|index| last[index].get() ^ register(index));
        let has_request = count == 0 || changes.iter().fold(0, |all, it| all | it) != 0;
        if has_request {
            for index in Request::REGISTERS {
                put(end, register(index));
                end += 8;
            }
        }
        Self { start, end, has_request, sequence: None, timestamp: None }
    }

    /// The call is about to begin, and what it does must come before whatever other processes learn of that.
    #[inline(always)]
    pub fn send(&mut self) {
        let sequence = &view(BELL).sequence;
        calls().sending.store(sequence.load(Relaxed) | 1, Relaxed);
        self.sequence = Some(sequence.fetch_add(2, SeqCst) | 1);
    }

    /// What can be added. Two paths and a few words always can.
    #[inline(always)]
    pub fn room(&self) -> u64 {
        LEN.saturating_sub(self.end.wrapping_sub(calls().tail.load(Acquire)))
    }

    /// Adds the `len` bytes at `source`, as those that the guest has at `address`.
    #[inline(always)]
    pub fn add(&mut self, address: u64, source: u64, len: u64, is_text: bool) {
        put(self.end, address);
        put(self.end + 8, len | u64::from(is_text) << 32);
        let offset = (self.end + size_of::<PieceHead>() as u64) % LEN;
        let first = len.min(LEN - offset);
        copy(RING.start + offset, source, first);
        if first < len {
            copy(RING.start, source + first, len - first);
        }
        self.end += Self::piece_len(len);
    }

    /// Ends the call with `result`.
    #[inline(always)]
    pub fn commit(self, result: u64) -> Next {
        let rip = control().registers.rip.get();
        self.publish(result, 0);
        answer(result, register(RFLAGS));
        self.go_on(rip.wrapping_add(SYSCALL_LEN))
    }

    /// Ends an instruction, after which the first four registers have these values.
    pub fn commit_instruction(mut self, instruction: Answered, values: [u64; 4]) -> Next {
        for value in values {
            put(self.end, value);
            self.end += 8;
        }
        self.publish(instruction as u64, IS_INSTRUCTION);
        control().registers.general.iter().zip(values).for_each(|(word, value)| word.set(value));
        pass_instruction();
        self.go_on(after_site())
    }

    #[inline(always)]
    fn publish(&self, result: u64, mut flags: u32) {
        let kept = &view(BEGUN).answered[(calls().count.get() & 1) as usize];
        kept.iter().zip(view(REGISTERS)).for_each(|(word, value)| word.set(value.get()));
        kept[RFLAGS].set(register(RFLAGS));
        let now = self.timestamp.unwrap_or_else(cpu::timestamp);
        if direct::is_uncounted() {
            direct::note_event(now);
            flags |= IS_UNCOUNTED;
        }
        let check = match flags {
            IS_UNCOUNTED => super::uncounted_check(),
            _ => register_check(|index| kept[index].get()),
        };
        let len = self.end - self.start
            + u64::from(flags | if self.has_request { HAS_REQUEST } else { 0 });
        let sequence = self.sequence.unwrap_or_else(|| view(BELL).sequence.load(SeqCst));
        let head = [len | u64::from(check) << 32, ticks_left(), now, sequence, result];
        for (index, value) in head.into_iter().enumerate() {
            put(self.start + 8 * index as u64, value);
        }
        calls().head.store(self.end, Release);
        calls().sending.store(0, Release);
    }

    /// `next` is the address after the call.
    #[inline(always)]
    fn go_on(&self, next: u64) -> Next {
        let mut is_over = calls().count.get() >= given().most_calls.get().into()
            || task().state.load(Relaxed) & (STOP | LEAVE) != 0
            || task().is_interrupted.get() != 0;
        // The VMM's line of the cache is looked at only now and then.
        if (self.start ^ self.end) >= 1 << 14 {
            is_over |= self.room() < RESERVE;
            if (self.start ^ self.end) >= PORTION && !settings().vcpu.is_set() {
                bell::ring();
            }
        }
        if !is_over {
            return Next::Cache;
        }
        let control = control();
        control.registers.rip.set(next);
        control.slots.exit.set(MISSED);
        control.is_late.set(1);
        Next::Vmm
    }
}
