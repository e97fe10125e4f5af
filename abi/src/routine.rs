//! The runtime's routines, and how translated code calls them.
//!
//! Translated code has no stack of its own. So it jumps to a routine and passes the address of the
//! code that follows, whose form is one of the types here.

use crate::Mode;
use crate::layout::RUNTIME;

/// What translated code jumps to. Each preserves all guest registers and flags unless it says otherwise.
#[derive(Clone, Copy, Debug)]
pub enum Routine {
    /// Leaves the cache by the exit in [`crate::Slot::Exit`].
    Exit,
    /// Leaves the cache to find the guest address in `rax`. `rax` and `rcx` are spilled.
    Miss,
    /// [`Self::Miss`] for the body of an assertion.
    BodyMiss,
    /// Gives the lookup table an entry for [`crate::Slot::Sought`]: the one in the directory, or else
    /// one that leaves the cache. `rcx` is spilled and points to a [`TwoWayReturn`], whose unusual way
    /// is for an address that is not canonical.
    Unlisted,
    /// [`Self::Unlisted`] for the body of an assertion.
    BodyUnlisted,
    /// Refills an empty tick counter. [`crate::Slot::Exit`] has the offset in the cache of a
    /// [`RefillCall`].
    Refill,
    /// Answers a system call, and goes on through the [`SyscallSite`] that [`crate::Slot::SyscallSite`]
    /// names. If it cannot, it is [`Self::Exit`].
    Syscall,
    /// Saves what [`crate::Slot::Unsaved`] stands for and jumps to `rcx`, which is spilled.
    SaveVector,
    /// Tests the access at `rax`, which is spilled. `rcx` is spilled and points to a
    /// [`TwoWayReturn`], whose unusual way is for a watched access.
    Watch,
    /// Saves the machine. `rax` is spilled and points to a [`TwoWayReturn`], whose usual way enters
    /// the body. The unusual one is taken after a rewind, or at once while assertions are off.
    BeginAssertion,
    /// [`Self::BeginAssertion`] for a check, which has a switch of its own.
    BeginCheck,
    /// Compares the words of an [anchor](crate::anchor). It is called as [`Self::BeginAssertion`] is, and its
    /// unusual way is for a visit that the VMM must see.
    Anchor,
    /// Undoes the body and goes on after its site.
    Rewind,
    /// [`Self::Rewind`] for the body of a `VASSERT_SOMETIMES` whose condition is true.
    RewindHappened,
}

impl Routine {
    /// The distance between two entry points.
    const SPACING: u64 = 8;

    pub const fn address(self) -> u64 {
        RUNTIME.start + Self::SPACING * self as u64
    }
}

/// The places at which the VMM has the host start the runtime's code. They follow the [`Routine`]s.
#[derive(Clone, Copy, Debug)]
pub enum EntryPoint {
    /// Where a vCPU starts.
    Vcpu,
    /// The handler of all signals that faults raise.
    SignalHandler,
    /// That of the other signals, in a real process.
    SignalForwarder,
    /// Where [`crate::direct::SHORTCUT`] leads.
    Shortcut,
}

impl EntryPoint {
    pub const fn address(self) -> u64 {
        match self {
            // Recordings have it, so it must not move.
            Self::Shortcut => 0x7e80_f000_00b8,
            _ => Routine::RewindHappened.address() + Routine::SPACING * (1 + self as u64),
        }
    }
}

impl Mode {
    pub const fn unlisted(self) -> Routine {
        match self {
            Self::Normal => Routine::Unlisted,
            Self::Body => Routine::BodyUnlisted,
        }
    }

    pub const fn miss(self) -> Routine {
        match self {
            Self::Normal => Routine::Miss,
            Self::Body => Routine::BodyMiss,
        }
    }
}

/// A `jmp rel32`.
pub type Jump = [u8; 5];

/// The code to which a routine with two outcomes returns.
#[repr(C)]
pub struct TwoWayReturn {
    pub usual: Jump,
    /// Code of any length.
    pub unusual: [u8; 0],
}

/// What follows a jump to [`Routine::Refill`].
#[repr(C)]
pub struct RefillCall {
    /// Taken once the counter is refilled.
    pub retry: Jump,
    /// The number of the empty counter.
    pub counter: u8,
    /// Code of any length, which is run if no tick is left.
    pub ticks_spent: [u8; 0],
}

/// What follows a jump to [`Routine::Syscall`].
#[repr(C)]
pub struct SyscallSite {
    /// The guest address of the instruction.
    pub rip: [u8; 8],
    /// An [`Answered`].
    pub instruction: u8,
    /// The offset of its memory operand from `rsp`, if it has one.
    pub offset: u8,
    /// Code of any length, which goes on after it.
    pub resume: [u8; 0],
}

/// The instructions that [`Routine::Syscall`] may answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Answered {
    Syscall,
    Cpuid,
    Rdtsc,
    Rdtscp,
    Xsave,
    Xsavec,
    Xrstor,
    /// No instruction, but a breakpoint before one. It is passed if its [condition](crate::condition) is false.
    Breakpoint,
}

impl Answered {
    /// The length of the one with this number, which is an event. With a prefix it is not answered.
    #[inline(always)]
    pub const fn len_of(number: u64) -> u64 {
        crate::ring::SYSCALL_LEN + (number == Self::Rdtscp as u64) as u64
    }
}
