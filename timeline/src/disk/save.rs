//! Writing a checkpoint. Only the pages that the last one lacks are stored again.

use std::io;

use hindsight_cache::{Folder, Writer};
use hindsight_vmm::PageAddress;
use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::xxh3_128;

use super::{Head, Heartbeat, Manifest, PAGE, Source};
use crate::session::Checkpoint;

const FRAME_BYTES: usize = 256 * PAGE;

#[derive(Default)]
pub struct Saver {
    files: Vec<String>,
    /// Where the pages of the last checkpoint are, by the hash of their content.
    known: FxHashMap<u128, Source>,
    pub last_pages: u64,
}

struct Saving<'a, 'b> {
    saver: &'a Saver,
    file: Writer<'b>,
    pages: Vec<(Source, PageAddress)>,
    known: FxHashMap<u128, Source>,
    /// The pages of the next frame.
    pending: Vec<u8>,
}

impl Saver {
    pub fn save(
        &mut self,
        folder: &Folder,
        name: &str,
        (checkpoint, worth): (&Checkpoint, u64),
        heartbeat: Heartbeat<'_>,
    ) -> io::Result<Head> {
        let (pages, known, pending) = Default::default();
        let mut saving = Saving { saver: self, file: folder.create(name)?, pages, known, pending };
        let Checkpoint { mark, history, snapshot } = checkpoint;
        let recipe =
            snapshot.export(&mut |address, bytes| saving.page(address, bytes), heartbeat)?;
        saving.flush()?;

        let Saving { mut file, mut pages, known, .. } = saving;
        pages.sort_by_key(|&(source, _)| source);
        let files = self.files.iter().cloned().chain([name.to_owned()]).collect();
        let manifest = Manifest { recipe, files, pages };
        let (position, history) = (snapshot.position().clone(), history.clone());
        let head = Head { mark: *mark, position, history, manifest: file.value(&manifest)?, worth };
        let last = file.value(&head)?;
        file.finish(last)?;
        *self = Self { files: manifest.files, known, last_pages: manifest.pages.len() as u64 };
        Ok(head)
    }
}

impl Saving<'_, '_> {
    fn page(&mut self, target: PageAddress, bytes: &[u8]) -> io::Result<()> {
        let hash = xxh3_128(bytes);
        let source =
            self.known.get(&hash).or(self.saver.known.get(&hash)).copied().unwrap_or_else(|| {
                let (file, page) = (self.saver.files.len(), self.pending.len() / PAGE);
                self.pending.extend_from_slice(bytes);
                Source { file, frame: self.file.next_frame(), page }
            });
        self.known.insert(hash, source);
        self.pages.push((source, target));
        if self.pending.len() >= FRAME_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.bytes(&self.pending)?;
        self.pending.clear();
        Ok(())
    }
}
