//! The buffers that a system call is given.

use hindsight_abi::call::{Arg, Len, Shape, int};
use hindsight_vmm::{Replay, SpaceId, UserAddr};

use crate::hooks::Buffer;

/// The shapes are the kernel's, which a replay does not have.
pub type ShapeOf = fn(u64, [u64; 6]) -> Option<Shape>;

/// `IOV_MAX` and `PATH_MAX`.
const MOST_PARTS: u64 = 1024;
const LONGEST_PATH: usize = 4096;
/// The sizes of `struct msghdr` and `struct mmsghdr`.
const MESSAGE: u64 = 56;
const COUNTED_MESSAGE: u64 = 64;

struct Walker<'a> {
    replay: &'a Replay,
    space: SpaceId,
    found: Vec<Buffer>,
}

/// All that the call may touch, however little it then does.
pub fn buffers(replay: &Replay, space: SpaceId, shape: &Shape, args: [u64; 6]) -> Vec<Buffer> {
    let mut walker = Walker { replay, space, found: Vec::new() };
    let count = |argument: u64| u64::try_from(int(argument)).unwrap_or(0);
    let len_of = |len| match len {
        Len::Fixed(len) => len.into(),
        Len::Bytes(place) => args[usize::from(place)],
        Len::Message(place) => args[usize::from(place)].saturating_add(8),
        Len::Items(place, size) => count(args[usize::from(place)]) * u64::from(size),
        Len::Set => count(args[0]).div_ceil(8),
    };
    for (place, (&arg, &at)) in shape.args.iter().zip(&args).enumerate() {
        let next = args.get(place + 1).copied().unwrap_or(0);
        match arg {
            Arg::Path(_) | Arg::Name => walker.string(at),
            Arg::Timeout => walker.add(at, 16, false),
            Arg::Remaining => walker.add(at, 16, true),
            Arg::In(len) => walker.add(at, len_of(len), false),
            Arg::Out(len) | Arg::InOut(len) => walker.add(at, len_of(len), true),
            Arg::Stat => walker.add(at, 144, true),
            Arg::Statx => walker.add(at, 256, true),
            Arg::PollList => walker.add(at, count(next) * 8, true),
            Arg::Sized => walker.add(at, count(walker.word(next)), true),
            Arg::Sent | Arg::Received => walker.add(at, next, arg == Arg::Received),
            Arg::Gather | Arg::Scatter => walker.parts(at, next, arg == Arg::Scatter),
            Arg::SentMessage | Arg::ReceivedMessage => {
                walker.message(at, arg == Arg::ReceivedMessage)
            }
            Arg::SentMessages | Arg::ReceivedMessages => {
                for number in 0..count(next).min(MOST_PARTS) {
                    walker.message(
                        at.wrapping_add(number * COUNTED_MESSAGE),
                        arg == Arg::ReceivedMessages,
                    );
                }
            }
            _ => {}
        }
    }
    walker.found
}

impl Walker<'_> {
    fn add(&mut self, start: u64, len: u64, is_written: bool) {
        self.found.extend((start != 0 && len != 0).then_some(Buffer { start, len, is_written }));
    }

    /// What cannot be read is zeros.
    fn read(&self, at: u64, bytes: &mut [u8]) {
        let len = self.replay.read(self.space, UserAddr(at), bytes).unwrap_or(0);
        bytes[len..].fill(0);
    }

    fn word(&self, at: u64) -> u64 {
        let mut bytes = [0; 8];
        self.read(at, &mut bytes);
        u64::from_le_bytes(bytes)
    }

    fn string(&mut self, at: u64) {
        let mut bytes = [0; 256];
        for offset in (0..LONGEST_PATH).step_by(bytes.len()) {
            self.read(at.wrapping_add(offset as u64), &mut bytes);
            if let Some(end) = bytes.iter().position(|&byte| byte == 0) {
                return self.add(at, (offset + end + 1) as u64, false);
            }
        }
    }

    /// An array of `struct iovec`.
    fn parts(&mut self, at: u64, count: u64, is_written: bool) {
        let mut bytes = vec![0; crate::index(count.min(MOST_PARTS) * 16)];
        self.add(at, bytes.len() as u64, false);
        self.read(at, &mut bytes);
        for [start, len] in bytes.as_chunks::<8>().0.as_chunks::<2>().0 {
            self.add(u64::from_le_bytes(*start), u64::from_le_bytes(*len), is_written);
        }
    }

    fn message(&mut self, at: u64, is_written: bool) {
        let mut bytes = [0; 48];
        self.read(at, &mut bytes);
        let [name, name_len, parts, count, control, control_len] =
            std::array::from_fn(|field| u64::from_le_bytes(bytes.as_chunks().0[field]));
        self.add(at, MESSAGE, false);
        self.add(name, name_len & 0xffff_ffff, is_written);
        self.parts(parts, count, is_written);
        self.add(control, control_len, is_written);
    }
}
