//! Moving the start of a window to a snapshot, and removing what only came before that.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{File, TryLockError};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::WindowHead;
use super::snapshot::WholeSnapshot;
use crate::budget::Budget;
use crate::chunk::{ChunkWriter, Kind, Shift, seal};
use crate::directory::{Directory, LOG, NEXT_LOG, segment_name};
use crate::error::LogError;
use crate::limits::Limit;
use crate::writer::encode;
use crate::{FileHash, Recording, Secret};

/// For how long a reader can keep files from being removed.
const LONGEST_PIN: Duration = Duration::from_secs(600);
/// Looking for secrets takes one part in so many of the time.
const SCAN_SHARE: u32 = 100;

/// For each file that the log names, the last segment that does. A file is stored and entered under one lock.
#[derive(Default)]
pub(crate) struct FileUses(Mutex<BTreeMap<FileHash, u64>>);

impl FileUses {
    pub fn lock(&self) -> MutexGuard<'_, BTreeMap<FileHash, u64>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The chunks of the header and the label.
pub(crate) type Preface = Vec<(Kind, Vec<u8>)>;

pub(crate) struct Start {
    pub(super) files: Arc<Directory>,
    pub(super) budget: Arc<Budget>,
    root: Arc<Directory>,
    uses: Arc<FileUses>,
    preface: Preface,
    /// The first file of the log, whose lock tells that the recording is being made.
    first: File,
    /// Someone may have opened this one just before it was replaced, and be about to try its lock.
    replaced: Option<File>,
    segment: u64,
    /// The stored files that the snapshot names.
    named: BTreeSet<FileHash>,
    secrets: Vec<Secret>,
    /// When the log was last looked through for those.
    scanned: Option<Instant>,
    pinned_since: Option<Instant>,
}

impl Start {
    pub fn new(
        (root, files): (Arc<Directory>, Arc<Directory>),
        (budget, uses): (Arc<Budget>, Arc<FileUses>),
        preface: Preface,
        first: File,
    ) -> Self {
        let (replaced, segment, named, secrets, scanned, pinned_since) = Default::default();
        Self {
            files,
            budget,
            root,
            uses,
            preface,
            first,
            replaced,
            segment,
            named,
            secrets,
            scanned,
            pinned_since,
        }
    }

    /// The log must have been written beyond the snapshot. After an error the window is as it was.
    pub(super) fn move_to(&mut self, snapshot: &WholeSnapshot) -> Result<(), LogError> {
        // A program keeps its secrets in memory. It reads most as it starts, so that part is looked through whole.
        let deadline = self.scanned.map(|last| Instant::now() + last.elapsed() / SCAN_SHARE);
        if let Ok(recording) = Recording::open(self.root.path()) {
            (self.secrets, self.scanned) =
                (recording.secrets_until(deadline), Some(Instant::now()));
        }
        let first =
            self.write_first_file(snapshot).inspect_err(|_| self.remove(&self.root, NEXT_LOG))?;
        self.budget.free(self.first.metadata().map_or(0, |it| it.len()));
        self.replaced = Some(std::mem::replace(&mut self.first, first));
        for old in std::mem::replace(&mut self.segment, snapshot.segment)..snapshot.segment {
            self.remove(&self.root, &segment_name(old));
        }
        self.named.clone_from(&snapshot.files);
        Ok(())
    }

    fn write_first_file(&self, snapshot: &WholeSnapshot) -> Result<File, LogError> {
        let (file, path) = (self.root.create_file(NEXT_LOG)?, self.root.path_of(NEXT_LOG));
        let _ = file.try_lock();
        let copy = file.try_clone().map_err(|cause| LogError::io("write", path.clone(), cause))?;
        let mut log = ChunkWriter::new(copy, path, Arc::clone(&self.budget))?;
        self.preface.iter().try_for_each(|(kind, content)| log.write(*kind, 0, content))?;

        let pieces = Vec::from_iter(snapshot.event.chunks(Limit::Chunk.bytes()));
        let own_chunks = log.next_chunk() + 1 + pieces.len() as u64;
        let shift =
            Shift { chunks: snapshot.chunks.wrapping_sub(own_chunks), events: snapshot.events - 1 };
        let secrets = self.secrets.clone();
        log.write(
            Kind::Window,
            0,
            &encode(&WindowHead { segment: snapshot.segment, shift, secrets }),
        )?;
        log.shift(shift.chunks);
        for (number, piece) in (1..).zip(&pieces) {
            let kind = match pieces.len() {
                1 => Kind::Events,
                count if number == count => Kind::LastPiece,
                _ => Kind::Piece,
            };
            log.write(kind, shift.events, piece)?;
        }
        log.check()?;
        self.root.rename(NEXT_LOG, LOG).map(|()| file)
    }

    /// Removes the stored files that the window does not need, unless a reader may.
    pub(super) fn collect(&mut self) {
        let lock = self.files.to_file();
        let is_pinned =
            lock.as_ref().is_ok_and(|it| matches!(it.try_lock(), Err(TryLockError::WouldBlock)));
        self.pinned_since = is_pinned.then(|| self.pinned_since.unwrap_or_else(Instant::now));
        let reading = self.budget.reading();
        let has_room = reading.max_bytes.is_none_or(|most| reading.used < most / 2);
        if has_room && self.pinned_since.is_some_and(|since| since.elapsed() < LONGEST_PIN) {
            return;
        }
        // A reader that comes from now on finds the window that needs none of them.
        drop(lock);
        for hash in
            self.files.hashes().unwrap_or_default().iter().filter(|it| !self.named.contains(it))
        {
            let mut uses = self.uses.lock();
            if uses.get(hash).is_none_or(|&segment| segment < self.segment) {
                uses.remove(hash);
                self.remove(&self.files, &hash.to_string());
            }
        }
    }

    pub(super) fn remove(&self, directory: &Directory, name: &str) {
        let len = directory.status_of(name).map_or(0, |it| it.st_size.cast_unsigned());
        if directory.remove_file(name).is_ok() {
            self.budget.free(len);
        }
    }

    /// The trailer has been written to the `last` segment.
    pub(super) fn seal(&self, last: u64) {
        let names = (self.segment..=last).map(segment_name).chain([LOG.to_owned()]);
        let lengths = names.map(|name| Some(self.root.status_of(&name)?.st_size.cast_unsigned()));
        lengths.sum::<Option<u64>>().inspect(|&len| seal(&self.first, len));
    }
}
