//! A recording that keeps only its end.
//!
//! Its log lies in **segments**, and a snapshot is taken between each two. The first file of the log has the header and the
//! snapshot from which the **window** starts, and names the segment that follows that. Moving the window is one rename of
//! that file, so a recording is whole at every instant.

mod pages;
mod save;
mod schedule;
mod snapshot;
mod start;

use std::fs::File;
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

pub(crate) use self::schedule::Window;
pub use self::schedule::{OnTrouble, WindowOptions};
pub use self::snapshot::{Recipe, Snapshot};
pub(crate) use self::start::{FileUses, Preface, Start};
use crate::chunk::Shift;
use crate::directory::{Directory, FILES, LOG, segment_name};
use crate::error::{FileDamage, LogError};
use crate::{Recording, Secret};

/// How often a reader tries again if the window moves, or its files are being removed, while it opens it.
const MOST_TRIES: usize = 200;
const BETWEEN_TRIES: Duration = Duration::from_millis(10);

/// The content of a [`crate::chunk::Kind::Window`].
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct WindowHead {
    /// The segment in which the log goes on.
    pub segment: u64,
    pub shift: Shift,
    pub secrets: Vec<Secret>,
}

impl WindowHead {
    pub fn events_dropped(&self) -> Option<u64> {
        (self.segment != 0).then(|| self.shift.events.saturating_add(1))
    }
}

#[derive(Debug)]
pub(crate) struct OpenWindow {
    pub head: WindowHead,
    /// A shared lock on the stored files, which asks a recorder not to remove any.
    _pin: Option<File>,
}

/// `open_first` opens the first file of the log.
pub(crate) fn open(
    root: &Directory,
    open_first: impl Fn() -> Result<(Recording, Option<WindowHead>), LogError>,
) -> Result<Recording, LogError> {
    let pin = root.open_child(FILES).ok().and_then(|files| files.to_file().ok());
    let is_busy =
        |pin: &File| matches!(pin.try_lock_shared(), Err(std::fs::TryLockError::WouldBlock));
    for _ in (0..MOST_TRIES).take_while(|_| pin.as_ref().is_some_and(is_busy)) {
        std::thread::sleep(BETWEEN_TRIES);
    }
    let identity = || root.status_of(LOG).map(|it| it.st_ino);
    for _ in 0..MOST_TRIES {
        let before = identity();
        let (mut recording, head) = open_first()?;
        let Some(head) = head else { return Ok(recording) };
        let segments = open_segments(root, head.segment)?;
        if identity() == before {
            let file = Arc::make_mut(&mut recording.log.file);
            segments
                .into_iter()
                .try_for_each(|(name, segment)| file.push(segment, root.path_of(&name)))?;
            recording.log.shift = head.shift;
            return Ok(recording.with_window(OpenWindow { head, _pin: pin }));
        }
    }
    Err(LogError::io("open", root.path_of(LOG), std::io::Error::other("it changes too fast")))
}

impl Recording {
    /// Waits, and takes in what its recorder adds meanwhile. Its start stays where it is, even if the window moves.
    pub fn follow(mut self, time: Duration) -> Result<Self, LogError> {
        let end = Instant::now() + time;
        while Instant::now() < end {
            std::thread::sleep(BETWEEN_TRIES);
            let next = self.first_segment().map(|first| first + self.log.file.part_count() - 1);
            let segments = next.map_or(Ok(Vec::new()), |next| open_segments(&self.root, next))?;
            let file = Arc::make_mut(&mut self.log.file);
            file.catch_up()?;
            segments
                .into_iter()
                .try_for_each(|(name, segment)| file.push(segment, self.root.path_of(&name)))?;
        }
        Ok(self)
    }
}

/// All but the last are whole, as a recorder makes one only when it is done with that before.
fn open_segments(root: &Directory, first: u64) -> Result<Vec<(String, File)>, LogError> {
    let mut segments = Vec::new();
    for name in (first..u64::MAX).map(segment_name) {
        match root.open_file(&name) {
            Ok((file, _)) => segments.push((name, file)),
            Err(LogError::DamagedFile { damage: FileDamage::Missing, .. }) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(segments)
}
