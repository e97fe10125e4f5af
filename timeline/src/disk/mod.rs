//! Checkpoints and notes on disk.
//!
//! They are a cache. Whatever cannot be written is done without, and whatever cannot be read, is
//! damaged, or belongs to another recording or release is passed over.

mod load;
mod pace;
mod save;

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use hindsight_cache::{Compression, Folder, Frame, MOST_FRAME_BYTES, unique_name, user_cache};
use hindsight_replay_log::{CHECKPOINTS, Moment, Recording};
use hindsight_vmm::{Checks, Mark, PageAddress, Position, Recipe};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use self::pace::Pace;
use self::save::Saver;
use crate::seek::Filter;
use crate::session::{Checkpoint, History, ReplaySession};

const PAGE: usize = 4096;
const SUFFIX: &str = ".checkpoint";
/// Changes whenever what is written here does.
const LAYOUT: u32 = 3;
/// A tenth of a second of replay, or so: no checkpoint is saved nearer than this to another.
const NEAR: u64 = 1 << 25;
const NEAR_TIME: Duration = Duration::from_millis(100);
/// A place that took this much to reach is saved for the next debugger.
const SLOW: u64 = 4 * NEAR;
const SLOW_TIME: Duration = Duration::from_millis(400);
/// Periodic ones are at least this far apart, and a share of the way so far.
const LEAST_GAP: u64 = 1 << 29;
const GAP_SHARE: u64 = 64;
/// Keeps saving to a few hundredths of the time.
const GAP_PER_PAGE: u64 = 50_000;
/// Where little work takes long, they go by time: at least this, and so many times what the last took to save.
const LEAST_TIME_GAP: Duration = Duration::from_secs(4);
const TIME_GAP_PER_SAVE: u32 = 30;

/// The last frame of a checkpoint's file.
#[derive(Serialize, Deserialize)]
struct Head {
    mark: Mark,
    position: Position,
    history: History,
    manifest: Frame,
    /// It is loaded only if that spares more work than this.
    worth: u64,
}

/// How to make the machine again.
#[derive(Serialize, Deserialize)]
struct Manifest {
    recipe: Recipe,
    /// The files that hold the pages, most of which are earlier checkpoints.
    files: Vec<String>,
    pages: Vec<(Source, PageAddress)>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Source {
    file: usize,
    /// A frame of pages, and which of them it is.
    frame: Frame,
    page: usize,
}

struct Entry {
    folder: usize,
    name: String,
    head: Head,
}

pub struct Disk {
    /// That in the recording, and that in the user's cache.
    folders: Vec<Folder>,
    entries: BTreeMap<Moment, Entry>,
    saver: Saver,
    pace: Pace,
    time_gap: Duration,
    /// Not after an error, nor with checks whose model a checkpoint would lack.
    saves: bool,
}

/// Is called every few milliseconds during long work.
pub type Heartbeat<'a> = &'a mut dyn FnMut();

impl Disk {
    pub fn open(recording: &Recording, checks: Option<&Checks>) -> Self {
        let facts = (
            LAYOUT,
            env!("CARGO_PKG_VERSION"),
            recording.identity().ok(),
            checks.filter(|checks| checks.keep_state).map(|checks| checks.identity),
        );
        let identity = xxh3_128(&postcard::to_stdvec(&facts).unwrap_or_default());
        let fallback = cached_checkpoints(recording).map(|it| it.join(format!("{identity:032x}")));
        let paths = [recording.path().join(CHECKPOINTS)].into_iter().chain(fallback);
        let folders: Vec<_> =
            paths.map(|path| Folder::new(path, identity, Compression::Zstd)).collect();
        // All the heads together may be as large as one frame.
        let (mut entries, mut budget) = (BTreeMap::new(), MOST_FRAME_BYTES);
        for (index, folder) in folders.iter().enumerate() {
            for name in folder.names().into_iter().filter(|name| name.ends_with(SUFFIX)) {
                if let Ok(head) = read_last::<Head>(folder, &name, &mut budget) {
                    entries.insert(head.mark.moment, Entry { folder: index, name, head });
                }
            }
        }
        Self {
            folders,
            entries,
            saver: Saver::default(),
            pace: Pace::default(),
            time_gap: LEAST_TIME_GAP,
            saves: !checks.is_some_and(|checks| checks.keep_state),
        }
    }

    pub fn latest(&self, target: Moment, filter: Filter<'_>) -> Option<Mark> {
        let mut heads = self.entries.range(..=target).rev().map(|(_, entry)| &entry.head);
        heads.find(|head| filter(&head.history)).map(|head| head.mark)
    }

    /// The same, among those that are quicker to load than to reach from `from`.
    pub fn shortcut(&self, from: Mark, target: Moment, filter: Filter<'_>) -> Option<Mark> {
        let heads = self.entries.range(..=target).rev().map(|(_, entry)| &entry.head);
        heads
            .take_while(|head| head.mark.work > from.work)
            .find(|head| head.mark.work - from.work > head.worth && filter(&head.history))
            .map(|head| head.mark)
    }

    pub fn note_replay(&mut self, time: Duration, work: u64) {
        self.pace.add(time, work);
    }

    /// Whether it takes long to get there from the last checkpoint, and one could be saved.
    pub fn is_slow_to_reach(&self, mark: Mark) -> bool {
        let distance = self.distance(mark);
        self.saves && (distance >= SLOW || self.pace.time_of(distance) >= SLOW_TIME)
    }

    /// The work from the last checkpoint, or from the start.
    fn distance(&self, mark: Mark) -> u64 {
        mark.work.saturating_sub(self.latest(mark.moment, &|_| true).map_or(0, |last| last.work))
    }

    pub fn stop_saving(&mut self) {
        self.saves = false;
    }

    pub fn is_near(&self, mark: Mark) -> bool {
        self.distance(mark) < NEAR
    }

    pub fn save_if_far(&mut self, checkpoint: &Checkpoint, heartbeat: Heartbeat<'_>) {
        let gap = LEAST_GAP
            .max(checkpoint.mark.work / GAP_SHARE)
            .max(self.saver.last_pages * GAP_PER_PAGE);
        let distance = self.distance(checkpoint.mark);
        let is_late = distance >= checkpoint.mark.work / GAP_SHARE
            && self.pace.time_of(distance) >= self.time_gap;
        if distance >= gap || is_late {
            self.save(checkpoint, heartbeat);
        }
    }

    pub fn save(&mut self, checkpoint: &Checkpoint, heartbeat: Heartbeat<'_>) {
        let Some(folder) = self.writable().filter(|_| self.saves) else { return };
        let name = format!("{}-{}{SUFFIX}", checkpoint.mark.moment.event, unique_name());
        let worth = std::mem::take(&mut self.pace).work_in(NEAR_TIME).unwrap_or(NEAR).min(NEAR);
        let began = Instant::now();
        let saved = self.saver.save(&self.folders[folder], &name, (checkpoint, worth), heartbeat);
        self.time_gap = LEAST_TIME_GAP.max(TIME_GAP_PER_SAVE * began.elapsed());
        match saved {
            Ok(head) => {
                drop(self.entries.insert(checkpoint.mark.moment, Entry { folder, name, head }))
            }
            Err(error) => {
                tracing::debug!(%error, "no more checkpoints go to disk");
                self.saves = false;
            }
        }
    }

    /// If it says false, the checkpoint is forgotten and the replay must be restored from another.
    pub fn load(
        &mut self,
        mark: Mark,
        session: &mut ReplaySession,
        heartbeat: Heartbeat<'_>,
    ) -> bool {
        let Some(entry) = self.entries.remove(&mark.moment) else { return false };
        let loaded = load::load(&self.folders[entry.folder], &entry, session, heartbeat);
        tracing::debug!(moment = %mark.moment, ?loaded, "read a checkpoint from disk");
        let is_sound = loaded.is_ok() && session.mark() == mark;
        if is_sound {
            self.entries.insert(mark.moment, entry);
        }
        is_sound
    }

    pub fn read_notes<T: DeserializeOwned>(&self, name: &str) -> impl Iterator<Item = T> {
        let mut budget = MOST_FRAME_BYTES;
        self.folders.iter().filter_map(move |folder| read_last(folder, name, &mut budget).ok())
    }

    pub fn write_notes(&mut self, name: &str, notes: &impl Serialize) {
        if let Some(folder) = self.writable() {
            let _ = self.folders[folder]
                .create(name)
                .and_then(|mut file| file.value(notes).and_then(|last| file.finish(last)));
        }
    }

    fn writable(&mut self) -> Option<usize> {
        self.folders.iter_mut().position(Folder::make_writable)
    }
}

/// Where checkpoints go, whatever their release and checks, if the recording cannot take them.
pub fn cached_checkpoints(recording: &Recording) -> Option<PathBuf> {
    let first = recording.events().ok()?.next()?.ok()?;
    let name = xxh3_128(&postcard::to_stdvec(&(recording.header(), first)).ok()?);
    Some(user_cache()?.join(format!("checkpoints/{name:032x}")))
}

fn read_last<T: DeserializeOwned>(folder: &Folder, name: &str, budget: &mut u64) -> io::Result<T> {
    let file = folder.open(name)?;
    file.value_within(file.last_frame()?, budget)
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}
