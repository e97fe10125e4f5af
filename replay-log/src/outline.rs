//! What can be said of a recording without reading its events, or unpacking it.

use std::path::Path;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::error::{Damage, LogError};
use crate::pack::{PackReader, is_pack};
use crate::{Effect, Ending, Limit, Recording};

/// A larger first event is left unread, so that a small log cannot make a listing slow.
const MOST_FIRST_BYTES: usize = 32 << 20;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Outline {
    pub command: Vec<ByteBuf>,
    pub label: Option<String>,
    /// The wall clock at the first event, in nanoseconds since 1970.
    pub started: Option<u64>,
    /// `None` if the recording is incomplete.
    pub ending: Option<Ending>,
}

impl Outline {
    /// Misses most damage.
    pub fn read(path: &Path) -> Result<Self, LogError> {
        match is_pack(path) {
            true => Ok(PackReader::open(path)?.outline),
            false => Self::of(&Recording::open(path)?),
        }
    }

    pub fn of(recording: &Recording) -> Result<Self, LogError> {
        let mut events = recording.events()?;
        events.most_bytes = MOST_FIRST_BYTES;
        let first = match events.next().transpose() {
            Err(LogError::DamagedLog { damage: Damage::TooLarge(Limit::Event), .. }) => None,
            first => first?,
        };
        let started = first.iter().flat_map(|it| &it.effects).find_map(|effect| match effect {
            Effect::Clock { unix_nanos } => Some(*unix_nanos),
            _ => None,
        });
        let ending = recording.trailer()?.map(|trailer| trailer.ending);
        let command = recording.header().command.clone();
        Ok(Self { command, label: recording.label().map(str::to_owned), started, ending })
    }
}
