//! Checkpoints and notes on disk.
//!
//! They are a cache. Whatever cannot be written is done without, and whatever cannot be read, is
//! damaged, or belongs to another recording or release is passed over.

mod folder;
mod load;
mod save;

use std::collections::BTreeMap;
use std::io;

use hindsight_replay_log::{Effect, Moment, ObjectId, Recording, SpaceId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

pub use self::folder::cached_checkpoints;
use self::folder::{Folder, Frame, MOST_FRAME_BYTES};
use self::save::Saver;
use super::seek::Filter;
use crate::checks::Checks;
use crate::replay::{Place, Replay, Saved, Spot};

const SUFFIX: &str = ".checkpoint";
/// Changes whenever what is written here does.
const LAYOUT: u32 = 1;
/// A tenth of a second of replay, or so: no checkpoint is saved nearer than this to another.
const NEAR: u64 = 1 << 25;
/// Periodic ones are at least this far apart, and a share of the way so far.
const LEAST_GAP: u64 = 1 << 29;
const GAP_SHARE: u64 = 64;
/// Keeps saving to a few hundredths of the time.
const GAP_PER_PAGE: u64 = 50_000;

/// The last frame of a checkpoint's file.
#[derive(Serialize, Deserialize)]
struct Head {
    spot: Spot,
    place: Place,
    manifest: Frame,
}

/// How to make the machine again: the effects of `before`, the pages, and the effects of `after`.
#[derive(Default, Serialize, Deserialize)]
struct Manifest {
    before: Vec<Effect>,
    /// The files that hold the pages, most of which are earlier checkpoints.
    files: Vec<String>,
    pages: Vec<(Source, Target)>,
    after: Vec<Effect>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Source {
    file: usize,
    /// The offset of a frame of pages, and which of them it is.
    frame: u64,
    page: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
enum Target {
    Space(SpaceId, u64),
    Object(ObjectId, u64),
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
        let folders = Folder::of(recording, identity);
        // All the heads together may be as large as one frame.
        let (mut entries, mut budget) = (BTreeMap::new(), MOST_FRAME_BYTES);
        for (index, folder) in folders.iter().enumerate() {
            for name in folder.names().into_iter().filter(|name| name.ends_with(SUFFIX)) {
                if let Ok(head) = folder.open(&name).and_then(|file| file.last::<Head>(&mut budget))
                {
                    entries.insert(head.spot.moment, Entry { folder: index, name, head });
                }
            }
        }
        Self {
            folders,
            entries,
            saver: Saver::default(),
            saves: !checks.is_some_and(|checks| checks.keep_state),
        }
    }

    pub fn latest(&self, target: Moment, filter: Filter<'_>) -> Option<Spot> {
        let mut heads = self.entries.range(..=target).rev().map(|(_, entry)| &entry.head);
        heads.find(|head| filter(&head.place)).map(|head| head.spot)
    }

    /// The work from the last checkpoint, or from the start.
    fn distance(&self, spot: Spot) -> u64 {
        spot.work.saturating_sub(self.latest(spot.moment, &|_| true).map_or(0, |last| last.work))
    }

    pub fn stop_saving(&mut self) {
        self.saves = false;
    }

    pub fn is_near(&self, spot: Spot) -> bool {
        self.distance(spot) < NEAR
    }

    pub fn save_if_far(&mut self, saved: &Saved, heartbeat: Heartbeat<'_>) {
        let gap =
            LEAST_GAP.max(saved.spot.work / GAP_SHARE).max(self.saver.last_pages * GAP_PER_PAGE);
        if self.distance(saved.spot) >= gap {
            self.save(saved, heartbeat);
        }
    }

    pub fn save(&mut self, saved: &Saved, heartbeat: Heartbeat<'_>) {
        let Some(folder) = self.writable().filter(|_| self.saves) else { return };
        let name = format!("{}-{}{SUFFIX}", saved.spot.moment.event, folder::unique());
        match self.saver.save(&self.folders[folder], &name, saved, heartbeat) {
            Ok(head) => drop(self.entries.insert(saved.spot.moment, Entry { folder, name, head })),
            Err(_) => self.saves = false,
        }
    }

    /// If it says false, the checkpoint is forgotten and the replay must be restored from another.
    pub fn load(&mut self, spot: Spot, replay: &mut Replay, heartbeat: Heartbeat<'_>) -> bool {
        let Some(entry) = self.entries.remove(&spot.moment) else { return false };
        let loaded = load::load(&self.folders[entry.folder], &entry, replay, heartbeat);
        let is_sound = loaded.is_ok() && replay.spot() == spot;
        if is_sound {
            self.entries.insert(spot.moment, entry);
        }
        is_sound
    }

    pub fn read_notes<T: DeserializeOwned>(&self, name: &str) -> impl Iterator<Item = T> {
        let mut budget = MOST_FRAME_BYTES;
        self.folders.iter().filter_map(move |folder| folder.open(name).ok()?.last(&mut budget).ok())
    }

    pub fn write_notes(&mut self, name: &str, notes: &impl Serialize) {
        if let Some(folder) = self.writable() {
            let _ = self.folders[folder].create(name).and_then(|file| file.finish(notes));
        }
    }

    fn writable(&mut self) -> Option<usize> {
        self.folders.iter_mut().position(Folder::make_writable)
    }
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}
