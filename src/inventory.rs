//! One pass over a whole log, which checks it and notes the files that it needs.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use hindsight_replay_log::{Content, DigestChain, Effect, FileHash, LOG, Recording, Trailer};
use hindsight_vmm::ReplayError;

#[derive(Default)]
pub struct Inventory {
    pub events: u64,
    /// In order of first use.
    pub files: Vec<NeededFile>,
    pub trailer: Option<Trailer>,
}

pub struct NeededFile {
    pub hash: FileHash,
    /// The paths by which the program knew it.
    pub names: BTreeSet<Vec<u8>>,
    pub is_program: bool,
}

impl Inventory {
    /// Gives what came before any damage, too.
    pub fn take(recording: &Recording) -> (Self, Result<()>) {
        let mut inventory = Self::default();
        let read = inventory.read(recording);
        (inventory, read)
    }

    /// Gives its place in `self.files`.
    fn need(&mut self, places: &mut BTreeMap<FileHash, usize>, hash: FileHash) -> usize {
        *places.entry(hash).or_insert_with(|| {
            self.files.push(NeededFile { hash, names: BTreeSet::new(), is_program: false });
            self.files.len() - 1
        })
    }

    fn read(&mut self, recording: &Recording) -> Result<()> {
        let (mut events, mut digests) = (recording.events()?, DigestChain::default());
        // Places in `self.files`.
        let (mut by_hash, mut by_object) = (BTreeMap::new(), BTreeMap::new());
        for event in &mut events {
            for effect in event?.effects {
                match effect {
                    Effect::FillObject { hash, .. } => drop(self.need(&mut by_hash, hash)),
                    Effect::CreateObject {
                        object,
                        name,
                        content: Content::Fixed(hash) | Content::Copy(hash),
                        ..
                    } => {
                        let index = self.need(&mut by_hash, hash);
                        self.files[index].names.insert(name.into_vec());
                        by_object.insert(object, index);
                    }
                    Effect::Program { object, .. } => {
                        if let Some(&index) = by_object.get(&object) {
                            self.files[index].is_program = true;
                        }
                    }
                    Effect::ReleaseObject { object } => drop(by_object.remove(&object)),
                    Effect::Digest { digest, .. } | Effect::EndSpace { digest, .. } => {
                        digests.add(digest);
                    }
                    _ => {}
                }
            }
            self.events += 1;
        }
        self.trailer = events.trailer();
        if self.trailer.is_some_and(|trailer| trailer.digest != digests.value()) {
            let log = recording.path().join(LOG);
            let reason =
                format!("the digest that ends {} is not that of its events", log.display());
            return Err(ReplayError::Invalid { event: self.events, reason }.into());
        }
        Ok(())
    }
}
