//! The frames that the launcher and init send each other: over two pipes outside, which are one terminal inside.
//!
//! Each side has at most one frame of data unanswered. So neither blocks in sending, and no buffer on the
//! way can overflow.

use crate::linux::{Errno, Fd, SEED_LEN};

/// A pipe with any room has room for this much, and it leaves the terminal's buffer half empty. Linux 6.1 never
/// again reads from a console that has once been full.
pub const MOST_INPUT: usize = 2048;
pub const MOST_OUTPUT: usize = 32 << 10;
/// It comes after the standard streams.
pub const SDK_STREAM: u8 = 3;
const HEADER_LEN: usize = 4;

pub enum Frame<'a> {
    /// Init is ready to start the program, and waits for a seed.
    Booted,
    /// For the kernel's random numbers. A simulation has only one boot for all its seeds, which ends when the launcher draws this.
    Seed([u8; SEED_LEN]),
    /// Bytes of standard input, output or error, by its descriptor. None is the input's end.
    Data(u8, &'a [u8]),
    /// More data may come. Init also starts with it.
    Taken,
    /// So may more data, but nobody reads this stream any more.
    Refused(u8),
    Signal(u8),
    /// The signal has killed another process than the program, which had this name.
    Crashed(u8, &'a [u8]),
    Exited(u8),
    Killed(u8),
}

pub struct Channel {
    pub input: Fd,
    pub output: Fd,
}

impl Channel {
    pub fn send(&self, frame: Frame) -> Result<(), Errno> {
        let (kind, number, data): (u8, u8, &[u8]) = match frame {
            Frame::Booted => (6, 0, &[]),
            Frame::Seed(ref seed) => (7, 0, seed),
            Frame::Data(stream, data) => (0, stream, data),
            Frame::Taken => (1, 0, &[]),
            Frame::Refused(stream) => (2, stream, &[]),
            Frame::Signal(signal) => (3, signal, &[]),
            Frame::Crashed(signal, name) => (8, signal, name),
            Frame::Exited(code) => (4, code, &[]),
            Frame::Killed(signal) => (5, signal, &[]),
        };
        let [low, high, ..] = data.len().to_le_bytes();
        self.output.write_all(&[kind, number, low, high])?;
        self.output.write_all(data)
    }

    /// Gives `None` if the other side has gone, or sends what is no frame.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<Frame<'a>> {
        let mut header = [0; HEADER_LEN];
        self.input.fill(&mut header).ok()?.then_some(())?;
        let [kind, number, low, high] = header;
        let data = buffer.get_mut(..u16::from_le_bytes([low, high]).into())?;
        self.input.fill(data).ok()?.then_some(())?;
        match (kind, number) {
            (0, 0..=SDK_STREAM) => Some(Frame::Data(number, data)),
            (1, _) => Some(Frame::Taken),
            (2, 0..=2) => Some(Frame::Refused(number)),
            (3, 1..=64) => Some(Frame::Signal(number)),
            (4, _) => Some(Frame::Exited(number)),
            (5, 1..=64) => Some(Frame::Killed(number)),
            (6, _) => Some(Frame::Booted),
            (7, _) => data.first_chunk().map(|&seed| Frame::Seed(seed)),
            (8, 1..=64) => Some(Frame::Crashed(number, data)),
            _ => None,
        }
    }
}
