//! The content of a chunk of records: calls as differences from earlier calls, and other events whole.
//!
//! A chunk starts with empty slots, and lists the sources of its references, so it is decoded alone.

mod decode;
mod encode;
mod fields;
pub(crate) mod varint;

pub(crate) use decode::{RecordReader, Scratch};
pub(crate) use encode::{RecordWriter, Records};

use crate::{ByteBuf, Effect};

/// A record starts with a byte. One below this is the slot of a call.
const SLOTS: u8 = 64;
const EVENT_TAG: u8 = SLOTS;
/// The pieces of a call, and also the effects of an event whose bytes are in runs.
pub(crate) const MOST_PIECES: usize = 1024;
/// A write of this size has its bytes in runs.
const FEWEST_IN_RUNS: usize = 512;

/// The bytes of an effect that can have them in runs.
fn written_bytes(effect: &mut Effect) -> Option<&mut ByteBuf> {
    match effect {
        Effect::Write { bytes, .. } | Effect::WriteObject { bytes, .. } => Some(bytes),
        _ => None,
    }
}
