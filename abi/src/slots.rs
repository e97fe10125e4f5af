//! The words that translated code reads and writes.

use core::mem::offset_of;

use crate::control::Control;
use crate::layout::CONTROL;
use crate::{Word, Word32};

/// Declares each slot once: as a field for Rust code, and as a value for the translator to emit.
macro_rules! slots {
    ($($(#[$doc:meta])* $variant:ident => $field:ident: $kind:ty,)*) => {
        #[repr(C)]
        pub struct Slots {
            $($(#[$doc])* pub $field: $kind,)*
        }

        /// Names a field of [`Slots`].
        #[derive(Clone, Copy, Debug)]
        #[repr(usize)]
        pub enum Slot {
            $($(#[$doc])* $variant = offset_of!(Slots, $field),)*
        }
    };
}

slots! {
    SpilledRax => spilled_rax: Word,
    SpilledRcx => spilled_rcx: Word,
    SpilledRdx => spilled_rdx: Word,
    /// A register borrowed to reach a distant `rip`-relative operand.
    SpilledOther => spilled_other: Word,
    SpilledRbx => spilled_rbx: Word,
    /// What a [relay](crate::relay) keeps: the guest's flags, as `lahf` and `seto al` leave them in `rax`.
    RelayFlags => relay_flags: Word,
    /// The instruction's register operand.
    RelayOperand => relay_operand: Word,
    /// How far a bit offset leads from the memory operand.
    RelayBias => relay_bias: Word,
    /// The addresses of the access in the two aliases.
    RelayReal => relay_real: Word,
    RelayShadow => relay_shadow: Word,
    /// What an update is about to store.
    RelayNew => relay_new: crate::relay::Pair,
    /// What the real memory held.
    RelaySeen => relay_seen: [Word; crate::relay::WIDEST / 8 + 1],
    /// The ticks that may still retire, apart from those that the tick counters hold.
    Ticks => ticks: Word,
    /// One more than the ticks that the body of an assertion may still take.
    Fuel => fuel: Word,
    /// The address at which the next undo entry goes.
    UndoCursor => undo_cursor: Word,
    /// Minus the stack pointer at the assertion's site.
    NegatedSiteRsp => negated_site_rsp: Word,
    /// The guest address of the assertion's site.
    Site => site: Word,
    /// The length of the access that [`crate::Routine::Watch`] is asked about.
    WatchedLen => watched_len: Word,
    /// The guest address that [`crate::Routine::Unlisted`] is to find.
    Sought => sought: Word,
    /// Not zero while a body has not touched the vector state or the segment bases.
    Unsaved => unsaved: Word,
    /// How many more times code in private memory may compare its source bytes before it reports
    /// that it is hot.
    ComparisonsLeft => comparisons_left: Word,
    /// The `pause` that takes this to zero leaves the cache. So from zero there is no limit.
    PausesLeft => pauses_left: Word,
    /// How many elements each of a hook's two scans has covered.
    FirstScan => first_scan: Word,
    SecondScan => second_scan: Word,
    /// Where a string instruction that starts at this slot goes next, which shows the direction flag.
    Direction => direction: Word,
    /// The number of the exit by which the cache was left.
    Exit => exit: Word32,
    /// The offset in the cache of a [`crate::SyscallSite`].
    SyscallSite => syscall_site: Word32,
}

impl Slot {
    pub const fn address(self) -> u64 {
        CONTROL.address() + offset_of!(Control, slots) as u64 + self as u64
    }

    /// The gate of the checks is guest code, and yet it stores to two slots.
    #[inline]
    pub const fn is_written_by_gate(address: u64) -> bool {
        address == Self::Fuel.address() || address == Self::NegatedSiteRsp.address()
    }
}
