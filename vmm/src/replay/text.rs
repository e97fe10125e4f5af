//! What a thread writes to its descriptors. The log has only where that lies in memory.

use std::collections::BTreeSet;

use hindsight_abi::call::{int, is_error};
use hindsight_replay_log::{Cause, Effect, Event, Register, SpaceId, Stream, UserAddr};

use super::Replay;

/// `IOV_MAX`.
const MOST_PARTS: u64 = 1024;

/// The bytes of one call.
pub struct Written {
    pub descriptor: i32,
    pub bytes: Vec<u8>,
    /// The offset in `bytes` at which each buffer starts, and its address.
    parts: Vec<(usize, u64)>,
}

impl Written {
    /// Where the byte at this offset lies in memory, if it does.
    pub fn address_of(&self, offset: usize) -> Option<UserAddr> {
        let &(start, address) = self.parts.iter().rfind(|part| part.0 <= offset)?;
        UserAddr(address).checked_add((offset - start) as u64)
    }
}

/// Picks out events by what they write to the standard error of any process, or to the recorder's output.
#[derive(Default)]
pub(super) struct TextWatch {
    is_wanted: Option<fn(&[u8]) -> bool>,
    events: BTreeSet<u64>,
}

impl TextWatch {
    pub fn look_at(&mut self, number: u64, text: &[u8]) {
        self.events
            .extend(self.is_wanted.is_some_and(|is_wanted| is_wanted(text)).then_some(number));
    }
}

/// Whether it is such a call, which therefore must not be passed in a run.
pub(super) fn writes_errors(number: u64, args: &[u64; 6]) -> bool {
    matches!(number.cast_signed(), libc::SYS_write | libc::SYS_writev)
        && int(args[0]) == libc::STDERR_FILENO
}

/// The descriptor that the event's call writes or sends to.
pub fn descriptor_written(event: &Event) -> Option<i32> {
    use libc::{
        SYS_pwrite64, SYS_pwritev, SYS_pwritev2, SYS_sendmsg, SYS_sendto, SYS_write, SYS_writev,
    };
    let Cause::Syscall { number, args } = event.cause else { return None };
    [SYS_write, SYS_pwrite64, SYS_sendto, SYS_writev, SYS_pwritev, SYS_pwritev2, SYS_sendmsg]
        .contains(&number.cast_signed())
        .then(|| int(args[0]))
}

impl Replay {
    /// From now on it notes the events whose text this says true of.
    pub fn watch_text(&mut self, is_wanted: fn(&[u8]) -> bool) {
        self.text_watch.is_wanted = Some(is_wanted);
    }

    pub fn has_noted_events(&self) -> bool {
        !self.text_watch.events.is_empty()
    }

    /// The numbers of those that it has noted since it was last asked.
    pub fn take_noted_events(&mut self) -> BTreeSet<u64> {
        std::mem::take(&mut self.text_watch.events)
    }

    /// What goes to the recorder's own output is looked at as that is checked.
    pub(super) fn watch_errors(&mut self, number: u64, event: &Event) {
        if let (Some(_), Cause::Syscall { number: call, args }) =
            (self.text_watch.is_wanted, event.cause)
            && writes_errors(call, &args)
            && !event
                .effects
                .iter()
                .any(|it| matches!(it, Effect::Output { .. } | Effect::OutputBytes { .. }))
            && let Some(written) = self.written(event, 1 << 16)
        {
            self.text_watch.look_at(number, &written.bytes);
        }
    }

    /// The first `most` bytes that the next event writes. Its thread must have arrived.
    pub fn written(&self, event: &Event, most: u64) -> Option<Written> {
        let space = self.thread(event.thread)?.space;
        let (Some(descriptor), Cause::Syscall { number, args }) =
            (descriptor_written(event), event.cause)
        else {
            return self.printed(event, most);
        };
        // A call that a signal has come before is made again, and one that waits has no result yet.
        event.new_value(Register::Rip)?;
        let mut left = Some(event.new_value(Register::Rax).unwrap_or(most))
            .filter(|&it| !is_error(it))?
            .min(most);
        let buffers = match number.cast_signed() {
            libc::SYS_write | libc::SYS_pwrite64 | libc::SYS_sendto => vec![[args[1], args[2]]],
            libc::SYS_sendmsg => {
                let [parts, count] = *self.pairs(space, args[1].wrapping_add(16), 1).first()?;
                self.pairs(space, parts, count)
            }
            _ => self.pairs(space, args[1], args[2]),
        };
        let mut written = Written { descriptor, bytes: Vec::new(), parts: Vec::new() };
        for [address, len] in buffers {
            let bytes = self.bytes_at(space, address, len.min(left));
            left -= bytes.len() as u64;
            written.parts.push((written.bytes.len(), address));
            written.bytes.extend(bytes);
        }
        Some(written)
    }

    /// What a call that has waited, or that copies from a file, gives the recorder's output.
    fn printed(&self, event: &Event, most: u64) -> Option<Written> {
        let (stream, bytes) = event.effects.iter().find_map(|effect| match *effect {
            Effect::Output { stream, space, range, .. } => {
                Some((stream, self.bytes_at(space, range.start.0, range.len().min(most))))
            }
            Effect::OutputBytes { stream, ref bytes } => {
                Some((stream, bytes.iter().copied().take(crate::index(most)).collect()))
            }
            _ => None,
        })?;
        Some(Written {
            descriptor: 1 + i32::from(stream == Stream::Stderr),
            bytes,
            parts: Vec::new(),
        })
    }

    /// As many as can be read.
    fn bytes_at(&self, space: SpaceId, address: u64, len: u64) -> Vec<u8> {
        let mut bytes = vec![0; crate::index(len)];
        let len = self.read(space, UserAddr(address), &mut bytes).unwrap_or(0);
        bytes.truncate(len);
        bytes
    }

    fn pairs(&self, space: SpaceId, address: u64, count: u64) -> Vec<[u64; 2]> {
        let bytes = self.bytes_at(space, address, 16 * count.min(MOST_PARTS));
        bytes
            .as_chunks::<8>()
            .0
            .as_chunks::<2>()
            .0
            .iter()
            .map(|pair| pair.map(u64::from_le_bytes))
            .collect()
    }
}
