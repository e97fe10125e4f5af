//! Direct execution: a real thread that runs its own code, untranslated, until that traps.
//!
//! A trap costs as much as some microseconds of translated code lose. So a space has a **balance**, to which
//! direct time adds and from which each trap takes. It runs directly only while that is positive. Times are in
//! timestamp counts.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::layout::{HOST_VDSO, RUNTIME};
use crate::{EntryPoint, Word, Word32};

/// The arguments of the `prctl` after which a task's system calls raise `SIGSYS`, but for those of the runtime and of
/// the host's vDSO. It is `PR_SET_SYSCALL_USER_DISPATCH`.
pub const DISPATCH: [u64; 5] = [59, 1, RUNTIME.start, HOST_VDSO.end - RUNTIME.start, 0];

/// What the guests' vDSO has before each `syscall`, with its own address in `rcx`: a jump through the operand of the
/// `mov r11` that follows. Run directly, it enters the runtime with no trap. The translator takes the jump for a NOP.
pub const SHORTCUT: [u8; 16] = {
    let [a, b, c, d, e, f, g, h] = EntryPoint::Shortcut.address().to_le_bytes();
    [0xff, 0x25, 2, 0, 0, 0, 0x49, 0xbb, a, b, c, d, e, f, g, h]
};

pub const TRAP_COST: i64 = 10_000;
/// What a trap costs on top while the timestamp counter is hidden.
pub const HIDING_COST: i64 = 15_000;
pub const MOST_BALANCE: i64 = 3000 * TRAP_COST;

/// Direct time is charged to the run as ticks, at about the rate of ordinary code.
pub const COUNTS_PER_TICK: u64 = 8;

/// The VMM is shown one in so many faults on [`DirectSettings::refused`] pages, and may change its mind.
pub const SAMPLED_FAULTS: u32 = 128;
pub const REFUSED_PAGES: usize = 64;

/// What the VMM tells the runtime.
#[repr(C)]
pub struct DirectSettings {
    /// The run may go direct.
    pub is_allowed: Word32,
    /// Some executable page has `rdtsc`, which must then trap.
    pub hides_counter: Word32,
    /// The tags of some pages of code that are not executable. See [`refused_entry`].
    pub refused: [Word32; REFUSED_PAGES],
}

/// The index and the tag that the page of `address` has in [`DirectSettings::refused`].
#[inline]
pub const fn refused_entry(address: u64) -> (usize, u32) {
    let page = address >> 12;
    (crate::hash_address(page) % REFUSED_PAGES, (page & 0x7fff_ffff) as u32 | 1 << 31)
}

/// The addresses from which direct execution has lately trapped sooner than it had paid for that. All spaces share them, as they
/// do the translations that take its place. Each entry is part of an address, and in the low bits how often in a row that has happened.
#[repr(C)]
pub struct ShortStints([AtomicU32; 2048]);

impl ShortStints {
    /// So many traps cost about as much as a translation.
    const MOST: u32 = 3;

    #[inline(always)]
    fn entry(&self, address: u64) -> (&AtomicU32, u32) {
        let tag = ((address << 2) & 0xffff_ffff) as u32;
        (&self.0[crate::hash_address(address) % self.0.len()], tag)
    }

    /// Whether the code at `address` is better translated.
    #[inline(always)]
    pub fn are_usual_at(&self, address: u64) -> bool {
        let (entry, tag) = self.entry(address);
        entry.load(Relaxed) == tag | Self::MOST
    }

    /// Direct execution from `address` has ended in a trap that will recur.
    #[inline(always)]
    pub fn note(&self, address: u64, is_short: bool) {
        let (entry, tag) = self.entry(address);
        match (entry.load(Relaxed) ^ tag, is_short) {
            (count @ 0..Self::MOST, true) => entry.store(tag | (count + 1), Relaxed),
            (1..=Self::MOST, false) => entry.store(tag, Relaxed),
            (Self::MOST, true) | (_, false) => {}
            (_, true) => entry.store(tag | 1, Relaxed),
        }
    }
}

/// What the runtime keeps.
#[repr(C)]
pub struct Direct {
    /// It is signed.
    pub balance: Word,
    /// While the thread runs directly: the timestamp at which it began to. Otherwise zero.
    pub since: Word,
    /// Where it last went direct, and when. Unlike `since`, that stays as it is when the clock is read.
    pub start: Word,
    pub started: Word,
    /// If set, [`crate::control::Command::Run`] starts directly, and its `rip` is the guest's.
    pub is_wanted: Word32,
    /// The thread has run directly since the last call in the ring, or else since the run's start.
    pub is_uncounted: Word32,
    /// How many faults the runtime has dealt with by itself.
    pub faults: Word32,
    /// How many of the run's calls have read the clock, which takes no trap.
    pub clock_reads: Word,
}
