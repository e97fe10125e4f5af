//! Files that are mapped privately.
//!
//! Such a mapping usually shows a stored copy that never changes, which is what lets processes share
//! translations and page hashes. On Linux its untouched pages follow the file. So when a guest changes
//! the file, the mappings move to an object that follows it, or to the file itself if a guest can
//! store to that. A small part of a large file is mapped from such an object from the start,
//! and so is a file that has changed since it was last mapped.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_vmm::{FileStatus, Follow, ObjectFile, ObjectId, VmmError};

use super::settled::{Purpose, is_settled};
use super::{MappedFiles, Origin, is_program, is_stored_whole};
use crate::world::{Contents, FileId, FileVersion};

#[derive(Default)]
pub(super) struct Copies {
    all: BTreeMap<(FileId, ObjectId), PrivateCopy>,
}

enum PrivateCopy {
    Stored {
        /// Held while the copy is mapped, so that no other file is given its inode.
        file: Option<ObjectFile>,
        /// The file cannot differ from the copy unless its version does.
        is_trusted: bool,
    },
    Following {
        /// A guest has changed the file since.
        has_changed: bool,
    },
}

impl Copies {
    pub fn of(&self, id: FileId) -> impl Iterator<Item = ObjectId> {
        self.all.range((id, ObjectId(0))..=(id, ObjectId(u32::MAX))).map(|(&(_, object), _)| object)
    }

    pub fn unmapped(&mut self, id: FileId, object: ObjectId) {
        match self.all.get_mut(&(id, object)) {
            Some(PrivateCopy::Stored { file, .. }) => *file = None,
            Some(PrivateCopy::Following { has_changed }) => *has_changed = false,
            None => {}
        }
    }

    pub fn forget(&mut self, id: FileId, object: ObjectId) {
        self.all.remove(&(id, object));
    }
}

impl MappedFiles<'_> {
    /// An object that shows the file as it is now, ready for a private mapping of these bytes.
    pub fn private_object(
        &mut self,
        contents: &Contents,
        bytes: Range<u64>,
    ) -> Result<ObjectId, VmmError> {
        self.announce(contents.version.id)?;
        let object = match self.objects.shared.writable_object(contents.version.id) {
            None => return self.copy_of(contents, bytes, Purpose::Mmap),
            // A loader maps a library's start first.
            Some(old) if bytes.start == 0 && is_program(&contents.file) => {
                self.renew_shared(old, contents)?
            }
            Some(object) => object,
        };
        self.objects.request(object, contents, &bytes);
        self.machine.prepare_mapping(object, bytes).map(|()| object)
    }

    /// The same for a file that is as it was when last stored, which then need not be looked at. `replaced` is the object that
    /// the mapping takes the place of.
    pub fn known_copy(
        &mut self,
        status: FileStatus,
        bytes: Range<u64>,
        replaced: Option<ObjectId>,
    ) -> Result<Option<ObjectId>, VmmError> {
        let FileStatus { device, inode, len, modified, changed, .. } = status;
        let id = FileId { device, inode };
        let latest = self.objects.copies.of(id).last();
        let Some(object) = latest.filter(|_| self.objects.shared.writable_object(id).is_none())
        else {
            return Ok(None);
        };
        self.announce(id)?;
        let (Some(origin), Some(PrivateCopy::Stored { file, is_trusted: true })) =
            (self.objects.origins.get_mut(&object), self.objects.copies.all.get_mut(&(id, object)))
        else {
            return Ok(None);
        };
        if origin.version != (FileVersion { id, len, modified, changed }) {
            return Ok(None);
        }
        let has_name = match file {
            Some(_) => replaced == Some(object) || status.is_at(&origin.path),
            None => {
                *file = status.open_at(&origin.path);
                file.is_some()
            }
        };
        if has_name {
            origin.mapped = bytes.end - bytes.start;
            self.objects.renew(id, object);
        }
        Ok(has_name.then_some(object))
    }

    /// The same for a program or its loader, which is always a copy and never the file itself.
    pub fn program_object(&mut self, contents: &Contents) -> Result<ObjectId, VmmError> {
        self.copy_of(contents, 0..contents.version.len, Purpose::Exec)
    }

    fn copy_of(
        &mut self,
        contents: &Contents,
        bytes: Range<u64>,
        purpose: Purpose,
    ) -> Result<ObjectId, VmmError> {
        self.announce(contents.version.id)?;
        let object = match self.reuse_copy(contents, &bytes, purpose)? {
            Some(object) => object,
            None => self.make_copy(contents, &bytes, purpose)?,
        };
        self.objects.request(object, contents, &bytes);
        self.machine.prepare_mapping(object, bytes).map(|()| object)
    }

    fn reuse_copy(
        &mut self,
        contents: &Contents,
        bytes: &Range<u64>,
        purpose: Purpose,
    ) -> Result<Option<ObjectId>, VmmError> {
        // The host's world has opened a program for us alone.
        let is_own = purpose == Purpose::Exec && self.machine.board().is_some();
        let reopen = || match is_own {
            true => Ok(ObjectFile::own(contents.file.try_clone().map_err(VmmError::Refused)?)),
            false => ObjectFile::reopen(&contents.file, false),
        };
        let id = contents.version.id;
        for object in Vec::from_iter(self.objects.copies.of(id)).into_iter().rev() {
            let Origin { path, version, .. } = &self.objects.origins[&object];
            let copy = self.objects.copies.all.get_mut(&(id, object));
            let is_remembered = self.objects.remembered.contains(object);
            match copy.filter(|_| *path == contents.path) {
                None => {}
                Some(PrivateCopy::Following { .. }) if is_program(&contents.file) => {}
                Some(PrivateCopy::Following { .. }) => {
                    if is_remembered {
                        self.machine.reopen_object(object, reopen()?)?;
                    }
                    return Ok(Some(object));
                }
                Some(PrivateCopy::Stored { file, is_trusted }) => {
                    let own = file.clone().map_or_else(reopen, Ok)?;
                    // Stores through a mapping need not change the version.
                    let will_be_trusted = *is_trusted || is_settled(&contents.file, purpose);
                    if *version == contents.version
                        && (*is_trusted || self.machine.is_copy_of(object, &own))
                    {
                        (*file, *is_trusted) = (Some(own), will_be_trusted);
                        return Ok(Some(object));
                    }
                    if is_stored_whole(contents, bytes) && !is_program(&contents.file) {
                        return self.thaw(id, object, own).map(Some);
                    }
                    if is_remembered {
                        self.release_file_object(object)?;
                    }
                }
            }
        }
        Ok(None)
    }

    fn make_copy(
        &mut self,
        contents: &Contents,
        bytes: &Range<u64>,
        purpose: Purpose,
    ) -> Result<ObjectId, VmmError> {
        let file = ObjectFile::reopen(&contents.file, false)?;
        let (object, copy) = if is_stored_whole(contents, bytes) {
            let is_trusted = is_settled(&contents.file, purpose);
            let object = match is_trusted {
                true => self.machine.store_settled_file(
                    &contents.path,
                    &file,
                    is_program(&contents.file),
                )?,
                false => self.machine.store_file(&contents.path, &contents.file)?,
            };
            (object, PrivateCopy::Stored { file: Some(file), is_trusted })
        } else {
            let object = self.machine.follow_file(&contents.path, file, Follow::Copy, false)?;
            (object, PrivateCopy::Following { has_changed: false })
        };
        self.objects.copies.all.insert((contents.version.id, object), copy);
        Ok(object)
    }

    /// A guest is about to change the file, so no copy may still be reading it.
    pub(super) fn await_copies(&mut self, id: FileId) -> Result<(), VmmError> {
        self.objects.copies.of(id).try_for_each(|object| self.machine.await_copy(object))
    }

    /// Replaces a stored copy, in all its mappings, with an object that follows the file.
    fn thaw(&mut self, id: FileId, old: ObjectId, file: ObjectFile) -> Result<ObjectId, VmmError> {
        let new = self.machine.thaw(old, file)?;
        self.objects.origins.insert(new, self.objects.origins[&old].clone());
        self.objects.copies.all.insert((id, new), PrivateCopy::Following { has_changed: false });
        self.machine.replace_object(old, new)?;
        self.release_file_object(old).map(|()| new)
    }

    /// A mapping of the object is about to grow, perhaps because an outsider has appended to the file.
    pub fn follow_growth(&mut self, object: ObjectId) -> Result<(), VmmError> {
        if let Some(id) = self.objects.file_of(object)
            && let Some(PrivateCopy::Stored { file: Some(file), .. }) =
                self.objects.copies.all.get(&(id, object))
            && file.size()? > self.machine.object(object)?.len
        {
            self.copies_that_follow(id)?;
        }
        Ok(())
    }

    /// The file has changed. Gives the objects of its private mappings, which can all follow it now.
    pub(super) fn copies_that_follow(&mut self, id: FileId) -> Result<Vec<ObjectId>, VmmError> {
        let mut following = Vec::new();
        for old in self.mapped_copies(id) {
            let object = match &self.objects.copies.all[&(id, old)] {
                PrivateCopy::Following { has_changed: true } => old,
                PrivateCopy::Following { has_changed: false } => {
                    let file = self.present_file(old, self.machine.followed_file(old)?)?;
                    self.machine.reopen_object(old, file).map(|()| old)?
                }
                PrivateCopy::Stored { file: None, .. } => continue,
                PrivateCopy::Stored { file: Some(file), .. } => {
                    self.thaw(id, old, self.present_file(old, file)?)?
                }
            };
            self.objects
                .copies
                .all
                .insert((id, object), PrivateCopy::Following { has_changed: true });
            following.push(object);
        }
        Ok(following)
    }

    /// A simulated file moves out of the host's when it is first changed. A real one stays where it is.
    fn present_file(&self, object: ObjectId, old: &ObjectFile) -> Result<ObjectFile, VmmError> {
        match self.open_origin(object, old).and_then(|it| Ok(it.contents()?)) {
            Ok(contents) => ObjectFile::reopen(&contents.file, false),
            Err(VmmError::Refused(_)) => Ok(old.clone()),
            Err(error) => Err(error),
        }
    }

    /// Guests can now store to the file through `shared`, so private mappings must show that.
    pub(super) fn replace_copies(&mut self, id: FileId, shared: ObjectId) -> Result<(), VmmError> {
        self.mapped_copies(id).into_iter().try_for_each(|old| {
            self.machine.replace_object(old, shared)?;
            self.release_file_object(old)
        })
    }

    /// The copies whose mappings must follow a file that is changing. That of a running program is left
    /// alone, as Linux lets nobody write to one.
    fn mapped_copies(&mut self, id: FileId) -> Vec<ObjectId> {
        let mut copies = Vec::from_iter(self.objects.copies.of(id));
        for &object in &copies {
            if let Some(PrivateCopy::Stored { is_trusted, .. }) =
                self.objects.copies.all.get_mut(&(id, object))
            {
                *is_trusted = false;
            }
        }
        copies.retain(|&it| self.machine.is_mapped(it) && !self.machine.is_program(it));
        copies
    }
}
