//! Signal numbers, and sets of them.

use std::ops::{BitAnd, BitOr, Not};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::errno::Errno;

/// A signal number from 1 to 64.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Signal(u8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DefaultAction {
    Terminate,
    Ignore,
    Stop,
}

const NAMES: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2",
    "PIPE", "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG",
    "XCPU", "XFSZ", "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

/// A name such as `SIGSEGV`, or `SIG34` for a signal that has none.
pub fn signal_name(number: u8) -> String {
    match usize::from(number).checked_sub(1).and_then(|index| NAMES.get(index)) {
        Some(name) => format!("SIG{name}"),
        None => format!("SIG{number}"),
    }
}

impl Signal {
    pub const SIGHUP: Self = Self(1);
    pub const SIGINT: Self = Self(2);
    pub const SIGQUIT: Self = Self(3);
    pub const SIGILL: Self = Self(4);
    pub const SIGTRAP: Self = Self(5);
    pub const SIGBUS: Self = Self(7);
    pub const SIGFPE: Self = Self(8);
    pub const SIGKILL: Self = Self(9);
    pub const SIGSEGV: Self = Self(11);
    pub const SIGPIPE: Self = Self(13);
    pub const SIGALRM: Self = Self(14);
    pub const SIGTERM: Self = Self(15);
    pub const SIGCHLD: Self = Self(17);
    pub const SIGCONT: Self = Self(18);
    pub const SIGSTOP: Self = Self(19);
    pub const SIGTSTP: Self = Self(20);
    pub const SIGTTIN: Self = Self(21);
    pub const SIGTTOU: Self = Self(22);
    pub const SIGURG: Self = Self(23);
    pub const SIGXCPU: Self = Self(24);
    pub const SIGXFSZ: Self = Self(25);
    pub const SIGVTALRM: Self = Self(26);
    pub const SIGPROF: Self = Self(27);
    pub const SIGWINCH: Self = Self(28);
    pub const SIGSYS: Self = Self(31);

    pub fn new(number: i32) -> Result<Self, Errno> {
        match u8::try_from(number) {
            Ok(number @ 1..=64) => Ok(Self(number)),
            _ => Err(Errno::EINVAL),
        }
    }

    /// As [`Self::new`], for the calls that take 0 to mean no signal.
    pub fn optional(number: i32) -> Result<Option<Self>, Errno> {
        if number == 0 { Ok(None) } else { Self::new(number).map(Some) }
    }

    pub fn number(self) -> u8 {
        self.0
    }

    pub(super) const fn index(self) -> usize {
        self.0 as usize - 1
    }

    /// Real-time signals queue. The others are pending once at most.
    pub fn is_realtime(self) -> bool {
        self.0 >= 32
    }

    pub(super) fn default_action(self) -> DefaultAction {
        match self {
            Self::SIGCHLD | Self::SIGCONT | Self::SIGURG | Self::SIGWINCH => DefaultAction::Ignore,
            _ if SigSet::STOPPING.contains(self) => DefaultAction::Stop,
            _ => DefaultAction::Terminate,
        }
    }
}

/// The kernel's `sigset_t`: bit n - 1 stands for signal n.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct SigSet(pub u64);

impl SigSet {
    pub const EMPTY: Self = Self(0);
    pub const ALL: Self = Self(u64::MAX);
    pub const STOPPING: Self =
        Self::of(&[Signal::SIGSTOP, Signal::SIGTSTP, Signal::SIGTTIN, Signal::SIGTTOU]);
    pub const TIMERS: Self = Self::of(&[Signal::SIGALRM, Signal::SIGVTALRM, Signal::SIGPROF]);
    /// Those that instructions raise, which are delivered before the others.
    const SYNCHRONOUS: Self = Self::of(&[
        Signal::SIGSEGV,
        Signal::SIGBUS,
        Signal::SIGILL,
        Signal::SIGTRAP,
        Signal::SIGFPE,
        Signal::SIGSYS,
    ]);

    pub const fn of(signals: &[Signal]) -> Self {
        match signals {
            [] => Self::EMPTY,
            [first, rest @ ..] => Self(1 << first.index() | Self::of(rest).0),
        }
    }

    /// Checks the size that system calls are given with a set.
    pub fn check_size(size: usize) -> Result<(), Errno> {
        if size == size_of::<Self>() { Ok(()) } else { Err(Errno::EINVAL) }
    }

    pub fn is_empty(self) -> bool {
        self == Self::EMPTY
    }

    pub fn contains(self, signal: Signal) -> bool {
        !(self & signal.into()).is_empty()
    }

    /// Without the two signals that cannot be blocked, caught or ignored.
    pub fn blockable(self) -> Self {
        self & !Self::of(&[Signal::SIGKILL, Signal::SIGSTOP])
    }

    pub fn iter(self) -> impl Iterator<Item = Signal> {
        (1..=64).map(Signal).filter(move |&signal| self.contains(signal))
    }

    /// The one to deliver first.
    pub fn most_urgent(self) -> Option<Signal> {
        let candidates = [self & Signal::SIGKILL.into(), self & Self::SYNCHRONOUS, self];
        candidates.into_iter().find(|set| !set.is_empty())?.iter().next()
    }
}

impl From<Signal> for SigSet {
    fn from(signal: Signal) -> Self {
        Self(1 << signal.index())
    }
}

impl FromIterator<Signal> for SigSet {
    fn from_iter<I: IntoIterator<Item = Signal>>(signals: I) -> Self {
        signals.into_iter().fold(Self::EMPTY, |set, signal| set | signal.into())
    }
}

impl BitAnd for SigSet {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl BitOr for SigSet {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl Not for SigSet {
    type Output = Self;

    fn not(self) -> Self {
        Self(!self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cover_every_number() {
        assert_eq!(
            [0, 1, 11, 31, 34].map(signal_name),
            ["SIG0", "SIGHUP", "SIGSEGV", "SIGSYS", "SIG34"]
        );
    }

    #[test]
    fn faults_come_before_lower_numbers() {
        assert_eq!(SigSet::of(&[Signal(1), Signal::SIGSEGV]).most_urgent(), Some(Signal::SIGSEGV));
        assert_eq!(SigSet::of(&[Signal(64), Signal(2)]).most_urgent(), Some(Signal(2)));
        assert_eq!(SigSet::EMPTY.most_urgent(), None);
    }
}
