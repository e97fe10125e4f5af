//! From a call's shape and the guest's arguments to the host's arguments and the outputs.
//!
//! Other threads may run while a call waits, so the host writes to scratch memory, and structures that
//! point to buffers are copied there and changed. Only a read that cannot wait fills guest memory itself.

use super::{Arg, BAD_ADDRESS, Len, Output, Role, Shape, int};

/// The most that Linux moves in one call.
const MOST_BYTES: u64 = 0x7fff_f000;
const MOST_VECTORS: u64 = 1024;
const LONGEST_ADDRESS: u64 = 128;
const O_NOCTTY: u64 = 0o400;
const MSG_TRUNC: u64 = 0x20;
const MSG_WAITALL: u64 = 0x100;

// `struct msghdr`, and `struct mmsghdr`, which starts with one.
const NAME_LEN: u64 = 8;
const VECTORS: u64 = 16;
const CONTROL: u64 = 32;
const CONTROL_LEN: u64 = 40;
const MESSAGE: u64 = 56;
const BATCH_ENTRY: u64 = 64;

/// Guest memory and scratch memory, as one of the two paths reaches them.
pub trait Memory {
    type Error;

    /// The host will read these bytes of the guest's. Gives the address to pass.
    fn input(&mut self, at: u64, len: u64) -> Result<u64, Self::Error>;

    /// The same for bytes that are sent, as part of the message of this number.
    fn sent(&mut self, at: u64, len: u64, _message: u64) -> Result<u64, Self::Error> {
        self.input(at, len)
    }

    /// The same for control messages.
    fn control(&mut self, at: u64, len: u64) -> Result<u64, Self::Error>;

    /// The guest's little-endian number of `len` bytes.
    fn load(&mut self, at: u64, len: u64) -> Result<u64, Self::Error>;

    /// Copies the guest's bytes to scratch memory, and says where.
    fn copy(&mut self, at: u64, len: u64) -> Result<u64, Self::Error>;

    /// Changes a word of a copy.
    fn patch(&mut self, at: u64, value: u64);

    /// Gives `output` its place in scratch memory, with the guest's bytes if it is `preset`.
    fn place(&mut self, output: &mut Output, preset: bool) -> Result<(), Self::Error>;

    /// The host will fill `output` in guest memory.
    fn expose(&mut self, output: &mut Output) -> Result<(), Self::Error>;

    fn add(&mut self, output: Output) -> Result<(), Self::Error>;

    /// No descriptor of the guest's is as high as this.
    fn descriptor_end(&self) -> i32;
}

#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub args: [u64; 6],
    /// If not zero: the call is over only when it has moved this many bytes, or is interrupted.
    pub whole_len: u64,
}

/// `done` bytes have been moved already, by the same call before it was interrupted. If it is `direct`,
/// what is read goes straight to guest memory.
#[inline]
pub fn plan<M: Memory>(
    memory: &mut M,
    shape: &Shape,
    args: [u64; 6],
    done: u64,
    direct: bool,
) -> Result<Plan, M::Error> {
    let flags = shape.position(Arg::MessageFlags).map_or(0, |index| args[index]);
    let mut planner = Planner { memory, args, skipped: done, len: 0, direct, flags };
    let mut is_whole = flags & MSG_WAITALL != 0;
    for (index, &arg) in shape.args.iter().enumerate() {
        is_whole |= matches!(arg, Arg::Sent | Arg::Gather | Arg::SentMessage);
        if arg != Arg::Value {
            planner.args[index] = planner.argument(arg, index)?;
        }
    }
    let is_batch = matches!(shape.args[1], Arg::SentMessages | Arg::ReceivedMessages);
    Ok(Plan { args: planner.args, whole_len: if is_whole && !is_batch { planner.len } else { 0 } })
}

struct Planner<'a, M> {
    memory: &'a mut M,
    args: [u64; 6],
    /// How many more bytes of data to leave out.
    skipped: u64,
    /// The bytes of data in this message so far.
    len: u64,
    direct: bool,
    flags: u64,
}

/// What data is part of.
#[derive(Clone, Copy)]
struct Part {
    is_received: bool,
    /// The number of the message in its batch, and the host's address of its length.
    batch: Option<(u64, u64)>,
}

impl Part {
    fn least_result(self) -> u64 {
        self.batch.map_or(0, |(number, _)| number + 1)
    }
}

fn count(argument: u64) -> u64 {
    u64::try_from(int(argument)).unwrap_or(0)
}

impl<M: Memory> Planner<'_, M> {
    #[inline]
    fn argument(&mut self, arg: Arg, index: usize) -> Result<u64, M::Error> {
        let (at, next) = (self.args[index], (index + 1) % self.args.len());
        let single = |is_received| Part { is_received, batch: None };
        match arg {
            // The kernel decides whose controlling terminal a file becomes.
            Arg::OpenFlags => Ok(at | O_NOCTTY),
            Arg::FdCount => Ok(int(at).min(self.memory.descriptor_end()).cast_unsigned().into()),
            Arg::Mask => Ok(0),
            Arg::Sent | Arg::Received => {
                let (at, len) = self.data(at, self.args[next], single(arg == Arg::Received))?;
                self.args[next] = len;
                Ok(at)
            }
            _ if at == 0 => Ok(0),
            Arg::Timeout => self.memory.copy(at, 16),
            Arg::Remaining => self.output(Output::new(at, 16, Role::Updated)),
            Arg::In(len) => self.memory.input(at, self.bytes(len)),
            Arg::Out(len) => {
                let (role, unit, offset) = match len {
                    Len::Fixed(_) | Len::Set => (Role::Whole, 1, 0),
                    Len::Bytes(_) => (Role::Counted, 1, 0),
                    Len::Message(_) => (Role::Counted, 1, 8),
                    Len::Items(_, size) => (Role::Counted, size.into(), 0),
                };
                self.output(Output { unit, offset, ..Output::new(at, self.bytes(len), role) })
            }
            Arg::InOut(len) => self.output(Output::new(at, self.bytes(len), Role::Updated)),
            Arg::Stat => self.output(Output::new(at, 144, Role::Whole)),
            Arg::Statx => self.output(Output::new(at, 256, Role::Whole)),
            Arg::PollList => {
                let len = (8 * (self.args[next] & 0xffff_ffff)).min(MOST_BYTES);
                self.output(Output::new(at, len, Role::PollList))
            }
            Arg::Sized => self.sized(at, next),
            Arg::Gather | Arg::Scatter => {
                self.vectors(at, self.args[next] & 0xffff_ffff, single(arg == Arg::Scatter))
            }
            Arg::SentMessage | Arg::ReceivedMessage => {
                let copy = self.memory.copy(at, MESSAGE)?;
                self.message(at, copy, single(arg == Arg::ReceivedMessage)).map(|()| copy)
            }
            Arg::SentMessages | Arg::ReceivedMessages => {
                self.messages(at, self.args[next] & 0xffff_ffff, arg == Arg::ReceivedMessages)
            }
            _ => Ok(at),
        }
    }

    #[inline]
    fn bytes(&self, len: Len) -> u64 {
        let argument = |index: u8| self.args[usize::from(index) % self.args.len()];
        match len {
            Len::Fixed(len) => len.into(),
            Len::Bytes(index) => argument(index),
            Len::Message(index) => argument(index).saturating_add(8),
            Len::Items(index, size) => count(argument(index)) * u64::from(size),
            Len::Set => 8 * count(self.args[0]).div_ceil(64),
        }
        .min(MOST_BYTES)
    }

    #[inline]
    fn output(&mut self, output: Output) -> Result<u64, M::Error> {
        self.placed(output, matches!(output.role, Role::Updated | Role::PollList))
    }

    #[inline]
    fn placed(&mut self, mut output: Output, preset: bool) -> Result<u64, M::Error> {
        self.memory.place(&mut output, preset)?;
        self.memory.add(output).map(|()| output.host)
    }

    /// Some socket options read a question from the buffer first.
    fn sized(&mut self, at: u64, len_index: usize) -> Result<u64, M::Error> {
        let len_at = self.args[len_index];
        let room = count(self.memory.load(len_at, 4)?);
        let count_at = self.output(Output::new(len_at, 4, Role::Updated))?;
        self.args[len_index] = count_at;
        self.placed(Output { count_at, ..Output::new(at, room, Role::Counted) }, true)
    }

    /// Gives the address and the length for the host.
    #[inline]
    fn data(&mut self, at: u64, len: u64, part: Part) -> Result<(u64, u64), M::Error> {
        let skipped = self.skipped.min(len);
        self.skipped -= skipped;
        let (at, len, before) = (at.wrapping_add(skipped), len - skipped, self.len);
        let room = len.min(MOST_BYTES - before);
        self.len += room;
        let (number, count_at) = part.batch.unwrap_or((0, 0));
        if !part.is_received {
            return Ok((self.memory.sent(at, room, number)?, len));
        }
        let (least_result, offset) = (part.least_result(), -before.cast_signed());
        let mut output =
            Output { least_result, count_at, offset, ..Output::new(at, room, Role::Counted) };
        match self.direct {
            true => self.memory.expose(&mut output)?,
            // With this flag, TCP counts bytes that it does not store.
            false => self.memory.place(&mut output, self.flags & MSG_TRUNC != 0)?,
        }
        self.memory.add(output).map(|()| (output.host, len))
    }

    fn vectors(&mut self, at: u64, count: u64, part: Part) -> Result<u64, M::Error> {
        if count > MOST_VECTORS {
            return Ok(BAD_ADDRESS);
        }
        let copy = self.memory.copy(at, 16 * count)?;
        for offset in (0..count).map(|index| 16 * index) {
            let start = self.memory.load(at + offset, 8)?;
            let len = self.memory.load(at + offset + 8, 8)?;
            let (start, len) = self.data(start, len, part)?;
            self.memory.patch(copy + offset, start);
            self.memory.patch(copy + offset + 8, len);
        }
        Ok(copy)
    }

    fn message(&mut self, at: u64, copy: u64, part: Part) -> Result<(), M::Error> {
        let mut fields = [0; 6];
        for (offset, field) in (0..).step_by(8).zip(&mut fields) {
            *field = self.memory.load(at + offset, 8)?;
        }
        let [mut name, name_len, vectors, vector_count, mut control, control_len] = fields;
        let (name_len, least_result) = (count(name_len).min(LONGEST_ADDRESS), part.least_result());
        let counted = |at, room, role, field| Output {
            least_result,
            count_at: copy + field,
            ..Output::new(at, room, role)
        };
        let fields_at = |field, len| Output {
            least_result,
            host: copy + field,
            ..Output::new(at + field, len, Role::Whole)
        };
        if part.is_received {
            if name != 0 {
                name = self.output(counted(name, name_len, Role::Counted, NAME_LEN))?;
                self.memory.add(fields_at(NAME_LEN, 4))?;
            }
            if control != 0 {
                let room = control_len.min(MOST_BYTES);
                control = self.output(counted(control, room, Role::Control, CONTROL_LEN))?;
            }
            // The flags follow the length.
            self.memory.add(fields_at(CONTROL_LEN, 12))?;
        } else if self.skipped != 0 {
            self.memory.patch(copy + CONTROL_LEN, 0);
        } else {
            name = if name == 0 { 0 } else { self.memory.input(name, name_len)? };
            control =
                if control_len == 0 { 0 } else { self.memory.control(control, control_len)? };
        }
        let vectors = self.vectors(vectors, vector_count, part)?;
        for (field, value) in [(0, name), (VECTORS, vectors), (CONTROL, control)] {
            self.memory.patch(copy + field, value);
        }
        Ok(())
    }

    fn messages(&mut self, at: u64, count: u64, is_received: bool) -> Result<u64, M::Error> {
        let count = count.min(MOST_VECTORS);
        self.args[2] = count;
        let copy = self.memory.copy(at, BATCH_ENTRY * count)?;
        for number in 0..count {
            let (entry, copied) = (at + BATCH_ENTRY * number, copy + BATCH_ENTRY * number);
            let part = Part { is_received, batch: Some((number, copied + MESSAGE)) };
            self.len = 0;
            self.message(entry, copied, part)?;
            let (host, least_result) = (copied + MESSAGE, part.least_result());
            let len = Output::new(entry + MESSAGE, 4, Role::Whole);
            self.memory.add(Output { host, least_result, ..len })?;
        }
        Ok(copy)
    }
}
