//! The contract between translated code, the runtime and the VMM: every address and structure that
//! two of them share.
//!
//! [`layout`] is the map of the reserved range. Structures are `repr(C)`, and whoever needs an offset
//! takes it from `offset_of!`. None of this is stored in a recording, so all of it may change.

#![no_std]

pub mod anchor;
pub mod batch;
pub mod board;
pub mod call;
pub mod control;
pub mod direct;
pub mod directory;
pub mod fast_path;
pub mod gate;
pub mod kvm;
pub mod layout;
pub mod relay;
pub mod ring;
mod routine;
pub mod settings;
mod slots;
pub mod tally;
pub mod task;
pub mod trace;
pub mod tracee;
pub mod undo;
mod word;

pub use routine::{Answered, EntryPoint, Jump, RefillCall, Routine, SyscallSite, TwoWayReturn};
pub use slots::{Slot, Slots};
pub use word::{Place, Word, Word32};

/// Which translation of the guest's code runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "derives", derive(serde::Serialize, serde::Deserialize))]
pub enum Mode {
    Normal,
    /// Inside an assertion: old bytes are saved before every store, and ticks count against fuel.
    Body,
}

/// A 16-bit hash of a guest address.
pub const fn hash_address(address: u64) -> usize {
    const MULTIPLIER: u32 = 0x61c8_8647;
    (((address & 0xffff_ffff) as u32).wrapping_mul(MULTIPLIER) >> 16) as usize
}
