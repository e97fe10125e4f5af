//! What the runtime must know to tell whether a call is going to wait.

use super::{Arg, Plan, Shape, Wait, int};
use crate::fast_path::FileKind;

const MSG_DONTWAIT: u64 = 0x40;
/// A pipe that polls as writable takes this much at once.
const PIPE_BUF: u64 = 4096;
/// A socket that does, nearly always takes this much.
const SOCKET_ROOM: u64 = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blocking {
    /// The call stays with its thread's turn, however long it takes.
    Pinned,
    Unlikely,
    Likely,
    /// It waits unless argument 0 has these events of `poll`, or `O_NONBLOCK`. With none, only the flag counts.
    Unless(u16),
    /// It waits unless it has a result with this argument, its timeout, set to zero.
    UnlessReady(u8),
}

impl Blocking {
    /// `kind` is that of the descriptor in argument 0, for a call that reads or writes one.
    #[inline]
    pub fn of(shape: &Shape, plan: &Plan, kind: FileKind) -> Self {
        const POLLIN: u16 = 1;
        const POLLOUT: u16 = 4;
        let flags = shape.position(Arg::MessageFlags).map_or(0, |index| plan.args[index]);
        let room = if kind == FileKind::Socket { SOCKET_ROOM } else { PIPE_BUF };
        match shape.wait {
            Wait::Never => Self::Pinned,
            Wait::Input | Wait::Output if kind.never_waits() => Self::Pinned,
            Wait::Input | Wait::Output if flags & MSG_DONTWAIT != 0 => Self::Unlikely,
            Wait::Input if plan.whole_len == 0 => Self::Unless(POLLIN),
            Wait::Output if plan.whole_len <= room => Self::Unless(POLLOUT),
            Wait::Input | Wait::Output => Self::Unless(0),
            Wait::Rarely => Self::Unlikely,
            Wait::Often => Self::Likely,
            Wait::Poll => match shape.position(Arg::Millis) {
                Some(index) if int(plan.args[index]) == 0 => Self::Unlikely,
                Some(index) => Self::UnlessReady(index.to_le_bytes()[0]),
                None => Self::Likely,
            },
        }
    }

    pub fn to_words(self) -> [u64; 2] {
        match self {
            Self::Pinned => [0, 0],
            Self::Unlikely => [1, 0],
            Self::Likely => [2, 0],
            Self::Unless(events) => [3, events.into()],
            Self::UnlessReady(index) => [4, index.into()],
        }
    }

    #[inline]
    pub fn from_words([kind, value]: [u64; 2]) -> Self {
        match kind {
            0 => Self::Pinned,
            1 => Self::Unlikely,
            3 => Self::Unless((value & 0xffff) as u16),
            4 => Self::UnlessReady((value & 7) as u8),
            _ => Self::Likely,
        }
    }
}
