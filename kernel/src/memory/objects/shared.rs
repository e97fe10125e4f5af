//! Files that are mapped shared. Each has one object, which is the file itself or its shadow.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_vmm::{Follow, ObjectFile, ObjectId, VmmError, is_in_memory};

use super::{MappedFiles, Origin, is_program, is_stored_whole};
use crate::file::world_file::WorldFile;
use crate::world::{CacheOp, Contents, FileId, Location};

/// A borrowed description cannot be searched for holes, so all of such a file is read.
const LONGEST_BORROWED: u64 = 1 << 20;

/// Nearly every program maps this file of glibc's shared. It is never written, only replaced.
const CHARSET_CACHE: &[u8] = b"/gconv/gconv-modules.cache";

#[derive(Default)]
pub(super) struct SharedFiles(BTreeMap<FileId, SharedFile>);

#[derive(Clone, Copy)]
struct SharedFile {
    object: ObjectId,
    /// A mapping that was made from a writable description may still exist.
    is_writable: bool,
}

impl SharedFiles {
    pub fn object(&self, id: FileId) -> Option<ObjectId> {
        self.0.get(&id).map(|file| file.object)
    }

    /// The object, if guests can store to it.
    pub fn writable_object(&self, id: FileId) -> Option<ObjectId> {
        self.0.get(&id).filter(|file| file.is_writable).map(|file| file.object)
    }

    pub fn unmapped(&mut self, id: FileId, object: ObjectId) {
        let file = self.0.get_mut(&id).filter(|file| file.object == object);
        file.into_iter().for_each(|file| file.is_writable = false);
    }

    pub fn forget(&mut self, id: FileId, object: ObjectId) {
        if self.object(id) == Some(object) {
            self.0.remove(&id);
        }
    }
}

impl MappedFiles<'_> {
    /// The one object that is this file, ready for a mapping of these bytes.
    pub fn shared_object(
        &mut self,
        source: &WorldFile,
        bytes: Range<u64>,
    ) -> Result<ObjectId, VmmError> {
        self.announce(source.id())?;
        if let Some(object) = self.unchanged_short_file(source)? {
            // The description is the guest's own for as long as this is its only mapping, as on Linux.
            let file = ObjectFile::borrow(self.world.shared_file(source.handle())?);
            self.machine.reopen_object(object, file)?;
            self.objects.remembered.remove(object);
            self.objects.requested.insert(object);
            return self.machine.prepare_mapping(object, bytes).map(|()| object);
        }
        if let Some(object) = self.mapped_for_stores(source.id())? {
            return self.machine.prepare_mapping(object, bytes).map(|()| object);
        }
        let contents = self.world.shared_contents(source.handle())?;
        let id = contents.version.id;
        if let Some(old) = self.objects.shared.object(id)
            && self.objects.remembered.contains(old)
            && let Origin { path, version, .. } = &self.objects.origins[&old]
            && (*path != contents.path
                || *version != contents.version && is_program(&contents.file))
        {
            self.release_file_object(old)?;
        }
        let was_writable = self.objects.shared.writable_object(id).is_some();
        let is_writable = source.writable() || was_writable;
        let object = match self.objects.shared.object(id) {
            Some(object)
                if is_writable != was_writable
                    || self.objects.remembered.contains(object)
                    || !self.machine.followed_file(object)?.is_own() =>
            {
                self.machine
                    .reopen_object(object, ObjectFile::reopen(&contents.file, is_writable)?)?;
                object
            }
            Some(object) => object,
            None => {
                let file = ObjectFile::reopen(&contents.file, is_writable)?;
                let whole = is_stored_whole(&contents, &bytes);
                self.machine.follow_file(
                    &contents.path,
                    file,
                    self.way_to_follow(&contents),
                    whole,
                )?
            }
        };
        self.objects.shared.0.insert(id, SharedFile { object, is_writable });
        self.objects.request(object, &contents, &bytes);
        if source.writable() {
            self.await_copies(id)?;
            self.machine.allow_stores(object);
            self.replace_copies(id, object)?;
        }
        self.machine.prepare_mapping(object, bytes)?;
        Ok(object)
    }

    fn way_to_follow(&self, contents: &Contents) -> Follow {
        let has_no_outsider = self.machine.board().is_none()
            || self.objects.unshared.contains(&contents.version.id) && !has_reused_inode(contents)
            || contents.path.ends_with(CHARSET_CACHE);
        if has_no_outsider { Follow::Itself } else { Follow::Shadow }
    }

    /// A real process is about to send a descriptor of the file, perhaps to an outsider.
    pub fn give_away(&mut self, id: FileId) -> Result<(), VmmError> {
        let was_unshared = self.objects.unshared.remove(&id);
        let Some(shared @ SharedFile { object: old, .. }) =
            self.objects.shared.0.get(&id).copied().filter(|_| was_unshared)
        else {
            return Ok(());
        };
        if self.objects.remembered.contains(old) {
            return self.release_file_object(old);
        }
        let (origin, file) =
            (self.objects.origins[&old].clone(), self.machine.followed_file(old)?.clone());
        if file.is_write_sealed() {
            return Ok(());
        }
        let object = self.machine.follow_file(&origin.path, file, Follow::Shadow, false)?;
        self.objects.origins.insert(object, origin);
        self.machine.replace_object(old, object)?;
        self.release_file_object(old)?;
        self.objects.shared.0.insert(id, SharedFile { object, ..shared });
        Ok(())
    }

    /// The object of a file that a further mapping asks nothing new of. A guest kernel makes one for each page fault.
    fn mapped_for_stores(&self, id: FileId) -> Result<Option<ObjectId>, VmmError> {
        let object = self.objects.shared.writable_object(id);
        let Some(object) = object.filter(|&it| self.machine.is_mapped(it)) else { return Ok(None) };
        let is_settled = self.machine.followed_file(object)?.is_own()
            && self.objects.copies.of(id).next().is_none();
        Ok(is_settled.then_some(object))
    }

    /// The remembered object of a file that is read-only and still has its name. A web server maps such
    /// a file for each request, and finding its path and opening it again would cost more than the rest.
    fn unchanged_short_file(&self, source: &WorldFile) -> Result<Option<ObjectId>, VmmError> {
        let object = self.objects.shared.object(source.id()).filter(|_| !source.writable());
        let Some(object) = object.filter(|&it| self.objects.remembered.contains(it)) else {
            return Ok(None);
        };
        let now =
            self.world.stat(self.world.inherited().caller(), Location::of(source.handle()))?;
        let is_same = now.version() == self.objects.origins[&object].version;
        Ok((is_same && now.len <= LONGEST_BORROWED).then_some(object))
    }

    /// Moves every mapping of a writable file to an object that starts from its present content, which
    /// is where debuggers and checks look for symbols.
    pub(super) fn renew_shared(
        &mut self,
        old: ObjectId,
        contents: &Contents,
    ) -> Result<ObjectId, VmmError> {
        let file = self.machine.followed_file(old)?.clone();
        let object =
            self.machine.follow_file(&contents.path, file, self.way_to_follow(contents), true)?;
        self.machine.allow_stores(object);
        self.machine.replace_object(old, object)?;
        self.release_file_object(old)?;
        self.objects.shared.0.insert(contents.version.id, SharedFile { object, is_writable: true });
        Ok(object)
    }

    /// Makes durable what has been stored through mappings of the object, if it is a file.
    pub fn sync_object(&self, object: ObjectId) -> Result<(), VmmError> {
        let id = self.objects.file_of(object);
        if id.and_then(|id| self.objects.shared.writable_object(id)).is_none() {
            return Ok(());
        }
        let file = self.open_origin(object, self.machine.followed_file(object)?)?;
        Ok(self.world.cache_op(file.handle(), CacheOp::SyncData)?)
    }
}

/// Whether it cannot be the nameless file that once had its inode. Only files in memory never inherit one.
fn has_reused_inode(contents: &Contents) -> bool {
    let nameless = format!("/#{} (deleted)", contents.version.id.inode);
    !is_in_memory(&contents.file) && !contents.path.ends_with(nameless.as_bytes())
}
