//! The two ways out of translated code: a planned exit, and a fault.

pub use hindsight_abi::Mode;
use hindsight_abi::Slot;
use iced_x86::Register;
use serde::{Deserialize, Serialize};

use crate::spot::Spot;

/// A planned exit. All guest registers are exact, and the instruction at `rip` has not run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exit {
    pub mode: Mode,
    pub rip: u64,
    pub kind: ExitKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitKind {
    /// Nothing is wrong: the code is not translated yet, or a step is over.
    Continue,
    /// The instruction would tick, and no tick is left.
    TicksSpent,
    Breakpoint,
    /// The guest's bytes are no longer those that were translated.
    Stale,
    /// They are, and it is one of many times that code in private memory has had to check.
    Hot,
    /// The instruction is `pause`, and the last that the run was allowed.
    Spinning,
    Syscall {
        len: u8,
    },
    /// The instruction is for [`crate::emulate`].
    Emulate,
    /// The branch's target is not canonical.
    BadTarget {
        /// The counter was already charged for it.
        ticked: bool,
    },
    /// The instruction's accesses cannot be logged in line: save what it may write, then step it.
    Unlogged,
    /// The instruction may touch watched memory.
    Watch,
    /// The branch would take an assertion's body above the stack frame of its site.
    Escape,
    Hypercall(Hypercall),
    /// A relay has found other bytes in the real memory than in the shadow. An update has been made there.
    Changed,
}

/// What the body of an assertion asks of the machine. Text is at `rdi`, with its length in `rsi`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hypercall {
    Held,
    False,
    Log,
    /// The condition is false. If `rsi` is not zero, the bytes at `rdi` are the ones to blame.
    Blame,
    /// The condition of a `VASSERT_SOMETIMES` is true. The body ends as if it had held.
    Happened,
    Unknown(u32),
}

impl From<u32> for Hypercall {
    fn from(code: u32) -> Self {
        match code {
            0 => Self::Held,
            1 => Self::False,
            2 => Self::Log,
            3 => Self::Blame,
            4 => Self::Happened,
            _ => Self::Unknown(code),
        }
    }
}

/// On whose behalf translated code was running when it faulted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// The guest's instruction itself.
    Guest,
    /// Saving old bytes. Such a fault is never the guest's.
    Undo,
    /// Comparing the guest's code with what was translated.
    Check,
    /// Reading the stack for a later return. The guest may never get there: step it.
    Ahead,
    /// Measuring a string for a hook. The function may not read that far.
    Scan,
    /// Using an alias for a relay. The flags are in [`Slot::RelayFlags`].
    Relay,
}

/// How to get from the registers at a fault to the guest's before the instruction at `rip`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Recovery {
    pub mode: Mode,
    pub rip: u64,
    pub phase: Phase,
    /// The counter was already charged for this instruction, or for a branch after it.
    pub ticked: bool,
    pub(crate) spilled: Spilled,
}

/// The guest registers whose values are in slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Spilled {
    /// That many of `rax`, `rcx` and `rdx`.
    First(u8),
    Other(#[serde(with = "numbered")] Register),
    Rcx,
    /// `rcx`, and a register that holds the target of a branch.
    Branch(#[serde(with = "numbered")] Register),
    /// Any two.
    Pair(#[serde(with = "numbered")] Register, #[serde(with = "numbered")] Register),
    /// `rax`, `rcx` and another.
    Relay(#[serde(with = "numbered")] Register),
    /// Those, and also `rdx` and `rbx`.
    WideRelay(#[serde(with = "numbered")] Register),
}

impl Spilled {
    pub const NONE: Self = Self::First(0);
    pub const RAX_RCX: Self = Self::First(2);
    pub const RAX_RCX_RDX: Self = Self::First(3);

    pub fn slots(self) -> impl Iterator<Item = (Register, Slot)> {
        let all = [
            (Register::RAX, Slot::SpilledRax),
            (Register::RCX, Slot::SpilledRcx),
            (Register::RDX, Slot::SpilledRdx),
            (Register::RBX, Slot::SpilledRbx),
        ];
        let second = match self {
            Self::Pair(_, register) => Some((register, Slot::SpilledRbx)),
            _ => None,
        };
        let (first, other) = match self {
            Self::First(count) => (0..count.into(), None),
            Self::Other(register) | Self::Pair(register, _) => {
                (0..0, Some((register, Slot::SpilledOther)))
            }
            Self::Relay(register) => (0..2, Some((register, Slot::SpilledOther))),
            Self::WideRelay(register) => (0..4, Some((register, Slot::SpilledOther))),
            Self::Rcx => (1..2, None),
            Self::Branch(register) => (1..2, Some((register, Slot::SpilledRax))),
        };
        first.map(move |index: usize| all[index]).chain(other).chain(second)
    }
}

impl Recovery {
    /// Each general register, by number, whose guest value is in a slot.
    pub fn spilled(&self) -> impl Iterator<Item = (usize, Slot)> {
        self.spilled.slots().map(|(register, slot)| (register.number(), slot))
    }
}

/// A [`Recovery`] that holds from `host` up to the next point.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Point {
    pub host: Spot,
    pub recovery: Recovery,
    /// The code is a copy, so that guest addresses advance with host addresses.
    pub copied: bool,
}

/// Looks `host` up in points sorted by address.
pub(crate) fn recover(points: &[Point], host: u64) -> Option<Recovery> {
    let point = points[..points.partition_point(|point| point.host.address() <= host)].last()?;
    let advance = if point.copied { host - point.host.address() } else { 0 };
    Some(Recovery { rip: point.recovery.rip.wrapping_add(advance), ..point.recovery })
}

/// A register by iced's number for it.
mod numbered {
    use iced_x86::Register;
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    pub fn serialize<S: Serializer>(register: &Register, to: S) -> Result<S::Ok, S::Error> {
        (*register as usize).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Register, D::Error> {
        Register::try_from(usize::deserialize(from)?).map_err(de::Error::custom)
    }
}
