//! The kinds of number that a recording holds, each with a type of its own.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The size of a guest page in bytes.
pub const PAGE_SIZE: u64 = 4096;

macro_rules! number {
    ($(#[$doc:meta])* $name:ident($inner:ty), $format:literal) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, $format, self.0)
            }
        }
    };
}

number!(
    /// A virtual address chosen by the guest, and so untrusted.
    UserAddr(u64), "{:#x}"
);
number!(
    /// A count of retired instructions that could have moved backward: the replay clock.
    Ticks(u64), "{}"
);
number!(
    /// A thread of the machine. Unlike a Linux thread id it is never reused, and exec makes a new one.
    ThreadId(u32), "{}"
);
number!(
    /// An address space. Never reused.
    SpaceId(u32), "{}"
);
number!(
    /// A memory object: a file or shared memory that mappings can name. Never reused.
    ObjectId(u32), "{}"
);
number!(
    /// A process id or thread id as the guest saw it.
    Pid(i32), "{}"
);
number!(
    /// A hash of guest memory.
    Digest(u128), "{:032x}"
);

impl UserAddr {
    /// The address `bytes` further on, unless that wraps.
    pub fn checked_add(self, bytes: u64) -> Option<Self> {
        self.0.checked_add(bytes).map(Self)
    }
}

/// A run of guest addresses. `end` is exclusive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct AddrRange {
    pub start: UserAddr,
    pub end: UserAddr,
}

impl AddrRange {
    pub const fn new(start: u64, end: u64) -> Self {
        Self { start: UserAddr(start), end: UserAddr(end) }
    }

    /// The `len` bytes from `start`, unless they wrap.
    pub fn at(start: UserAddr, len: u64) -> Option<Self> {
        Some(Self { start, end: start.checked_add(len)? })
    }

    pub fn len(self) -> u64 {
        self.end.0.saturating_sub(self.start.0)
    }

    pub fn is_empty(self) -> bool {
        self.end <= self.start
    }

    pub fn contains(self, addr: UserAddr) -> bool {
        self.start <= addr && addr < self.end
    }

    /// The addresses in both ranges, which may be none.
    pub fn intersection(self, other: Self) -> Self {
        Self { start: self.start.max(other.start), end: self.end.min(other.end) }
    }

    pub fn overlaps(self, other: Self) -> bool {
        !self.intersection(other).is_empty()
    }
}

impl fmt::Display for AddrRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.start, self.end)
    }
}

/// The BLAKE3 hash of a stored file's content, which is also its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FileHash(pub [u8; 32]);

impl fmt::Display for FileHash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// The ticks before an event: exact, or else estimated from the time for which its thread ran directly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TickCount(pub u64);

impl TickCount {
    const UNCOUNTED: u64 = 1 << 63;
    /// Above an estimate's bits lies how often the least slack is doubled.
    const ESTIMATE_BITS: u32 = 56;
    const LEAST_SLACK: u64 = 1 << 24;
    /// No processor retires this many times the ticks that are estimated from its time.
    const MOST_ERROR: u64 = 128;

    pub const fn new(Ticks(ticks): Ticks, is_exact: bool) -> Self {
        Self(ticks & !Self::UNCOUNTED | if is_exact { 0 } else { Self::UNCOUNTED })
    }

    /// What to add to an estimate, if replay may have fallen behind by as much as `earlier` ones stand for.
    pub fn allowance(Ticks(earlier): Ticks) -> Ticks {
        let times = earlier.saturating_mul(Self::MOST_ERROR) / Self::LEAST_SLACK + 1;
        Ticks(u64::from(times.ilog2() + 1) << Self::ESTIMATE_BITS)
    }

    pub fn exact(self) -> Option<Ticks> {
        (self.0 & Self::UNCOUNTED == 0).then_some(Ticks(self.0))
    }

    pub fn estimate(self) -> Ticks {
        self.exact().unwrap_or(Ticks(self.0 & ((1 << Self::ESTIMATE_BITS) - 1)))
    }

    /// A replay that takes more has diverged.
    pub fn most(self) -> Ticks {
        let doublings = (self.0 & !Self::UNCOUNTED) >> Self::ESTIMATE_BITS;
        let most =
            || self.estimate().0 * Self::MOST_ERROR + (Self::LEAST_SLACK << doublings.min(38));
        self.exact().unwrap_or_else(|| Ticks(most()))
    }
}

/// The state before one executed instruction.
///
/// Between ticks `rip` only rises, so moments sort in the order in which they happen.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment {
    /// The last event that has happened, counted from 0.
    pub event: u64,
    /// Ticks since that event.
    pub ticks: Ticks,
    pub rip: UserAddr,
}

impl Moment {
    /// `EVENT[:TICKS[:RIP]]`, with `-` for the ticks that lead to the next event.
    pub fn parse(text: &str) -> Option<Self> {
        let mut fields = text.splitn(3, ':');
        let event = fields.next()?.parse().ok()?;
        let ticks = match fields.next().unwrap_or("0") {
            "-" => Self::AT_STOP,
            digits => Ticks(digits.parse().ok()?),
        };
        let rip = fields.next().unwrap_or("0x0").strip_prefix("0x")?;
        Some(Self { event, ticks, rip: UserAddr(u64::from_str_radix(rip, 16).ok()?) })
    }

    /// Later than every moment.
    pub const END: Self = Self { event: u64::MAX, ticks: Ticks(u64::MAX), rip: UserAddr(u64::MAX) };

    /// In place of ticks, it names the moment at which the next event's thread stops.
    pub const AT_STOP: Ticks = Ticks(u64::MAX - 1);

    /// A bound between the moments before this event and those after it.
    pub fn after(event: u64) -> Self {
        Self { event, ticks: Ticks(0), rip: UserAddr(0) }
    }

    /// The least bound that lies after this moment.
    pub fn just_after(self) -> Self {
        Self { rip: UserAddr(self.rip.0.saturating_add(1)), ..self }
    }

    /// The greatest bound that lies before it, if there is one.
    pub fn just_before(self) -> Self {
        let Self { event, ticks, rip } = self;
        match (event.checked_sub(1), ticks.0.checked_sub(1), rip.0.checked_sub(1)) {
            (_, _, Some(rip)) => Self { event, ticks, rip: UserAddr(rip) },
            (_, Some(ticks), _) => Self { event, ticks: Ticks(ticks), ..Self::END },
            (Some(event), ..) => Self { event, ..Self::END },
            _ => self,
        }
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ticks {
            Self::AT_STOP => write!(f, "{}:-:{}", self.event, self.rip),
            ticks => write!(f, "{}:{ticks}:{}", self.event, self.rip),
        }
    }
}
