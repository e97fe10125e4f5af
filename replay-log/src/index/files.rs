//! The stored files that a log names, and how it uses each.

use std::collections::{BTreeMap, BTreeSet};

use crate::{Backing, Content, Effect, Fact, FileHash, ObjectId};

pub struct IndexedFile {
    pub hash: FileHash,
    pub len: u64,
    /// The paths by which the guests knew it.
    pub names: BTreeSet<Vec<u8>>,
    /// The first of those. It has none if it only fills parts of objects or spaces.
    pub first_name: Option<Vec<u8>>,
    /// A process was started with it.
    pub is_program: bool,
    /// Some of it was mapped as executable.
    pub is_code: bool,
}

#[derive(Default)]
pub(super) struct FileTable {
    files: Vec<IndexedFile>,
    /// Positions in `files`.
    by_hash: BTreeMap<FileHash, usize>,
    by_object: BTreeMap<ObjectId, usize>,
    /// The objects that stand for files and can change.
    changeable: BTreeSet<ObjectId>,
    pub runs_changeable_file: bool,
}

impl FileTable {
    pub fn all(&self) -> &[IndexedFile] {
        &self.files
    }

    pub fn add(&mut self, effect: &Effect) {
        if let Effect::CreateObject { object, content: Content::Copy(_) | Content::Blank, .. } =
            *effect
        {
            self.changeable.insert(object);
        }
        match *effect {
            Effect::CreateObject {
                object,
                ref name,
                len,
                content: Content::Fixed(hash) | Content::Copy(hash),
            } => {
                let position = self.position_of(hash, len);
                self.by_object.insert(object, position);
                let file = &mut self.files[position];
                file.names.insert(name.to_vec());
                file.first_name.get_or_insert_with(|| name.to_vec());
            }
            Effect::FillObject { hash, ref runs, .. } => {
                self.position_of(hash, runs.iter().fold(0, |sum, run| sum.saturating_add(run.1)));
            }
            Effect::Pages { hash, len, .. } => drop(self.position_of(hash, len)),
            Effect::Simulated(ref fact) => {
                if let Fact::Files { hash, len, .. } = **fact {
                    self.position_of(hash, len);
                }
            }
            Effect::ReleaseObject { object } => {
                self.by_object.remove(&object);
                self.changeable.remove(&object);
            }
            Effect::Program { object, .. } => {
                if let Some(file) = self.file_of(object) {
                    file.is_program = true;
                }
            }
            Effect::Map {
                protection,
                backing: Backing::Private { object, .. } | Backing::Shared { object, .. },
                ..
            } => {
                self.runs_changeable_file |=
                    protection.execute && self.changeable.contains(&object);
                if let Some(file) = self.file_of(object) {
                    file.is_code |= protection.execute;
                }
            }
            _ => {}
        }
    }

    fn file_of(&mut self, object: ObjectId) -> Option<&mut IndexedFile> {
        self.files.get_mut(*self.by_object.get(&object)?)
    }

    /// Lists the file if it is new.
    fn position_of(&mut self, hash: FileHash, len: u64) -> usize {
        *self.by_hash.entry(hash).or_insert_with(|| {
            let (names, first_name, is_program, is_code) = Default::default();
            self.files.push(IndexedFile { hash, len, names, first_name, is_program, is_code });
            self.files.len() - 1
        })
    }
}
