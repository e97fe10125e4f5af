//! Files that are mapped shared. Each has one object, which is the file itself.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::{Rc, Weak};

use hindsight_vmm::{Follow, ObjectFile, ObjectId, VmmError};

use super::objects::{Objects, Origin, is_stored_whole};
use crate::error::SysResult;
use crate::file::{FileId, OpenFile};
use crate::kernel::Kernel;
use crate::world::Upkeep;

/// A file this long is kept while it is unmapped but open, since replay then has most of it already.
const WORTH_KEEPING_BYTES: u64 = 16 << 20;
/// How many short ones are kept while nobody has them, as a server maps the same pages again and again.
const MOST_IDLE: usize = 64;
const LONGEST_IDLE: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct SharedFiles {
    all: BTreeMap<FileId, SharedFile>,
    /// The long ones and the short ones that are kept although they are not mapped.
    open: BTreeSet<FileId>,
    idle: BTreeSet<FileId>,
}

struct SharedFile {
    object: ObjectId,
    /// It has been mapped from a writable description.
    is_writable: bool,
    /// The guest's description from which it was last mapped.
    source: Weak<OpenFile>,
}

impl SharedFiles {
    pub fn object(&self, id: FileId) -> Option<ObjectId> {
        self.all.get(&id).map(|file| file.object)
    }

    /// The object, if guests can store to it.
    pub fn writable_object(&self, id: FileId) -> Option<ObjectId> {
        self.all.get(&id).filter(|file| file.is_writable).map(|file| file.object)
    }
}

impl Objects {
    /// Whether only a guest's descriptor keeps the file's object.
    pub fn is_large_and_shared(&self, id: FileId) -> bool {
        self.shared.open.contains(&id)
    }
}

impl Kernel {
    /// The one object that is this file, ready for a mapping of these bytes.
    pub fn shared_object(
        &mut self,
        source: &Rc<OpenFile>,
        bytes: Range<u64>,
    ) -> SysResult<ObjectId> {
        let contents = self.world.shared_contents(source.handle())?;
        let (id, is_writable) = (contents.version.id, source.writable());
        if self
            .objects
            .shared
            .object(id)
            .is_some_and(|it| self.objects.origins[&it].path != contents.path)
        {
            self.release_if_idle(id)?;
        }
        let was_writable = self.objects.shared.writable_object(id).is_some();
        let object = match self.objects.shared.object(id) {
            Some(object) if is_writable && !was_writable => {
                self.machine.reopen_object(object, ObjectFile::reopen(&contents.file, true)?)?;
                object
            }
            Some(object) => object,
            None => {
                let file = ObjectFile::reopen(&contents.file, is_writable)?;
                let whole = is_stored_whole(&contents, &bytes);
                self.machine.follow_file(&contents.path, file, Follow::Itself, whole)?
            }
        };
        let file = SharedFile {
            object,
            is_writable: is_writable || was_writable,
            source: Rc::downgrade(source),
        };
        self.objects.shared.all.insert(id, file);
        self.objects.origins.insert(object, Origin::of(&contents));
        if is_writable {
            self.machine.allow_stores(object)?;
            self.replace_copies(id, object)?;
        }
        self.prepare_shared(id, object, bytes)?;
        Ok(object)
    }

    pub(super) fn prepare_shared(
        &mut self,
        id: FileId,
        object: ObjectId,
        bytes: Range<u64>,
    ) -> Result<(), VmmError> {
        self.objects.shared.open.remove(&id);
        self.objects.shared.idle.remove(&id);
        self.objects.requested.insert(object);
        self.machine.prepare_mapping(object, bytes)
    }

    /// Makes durable what has been stored through mappings of the object, if it is a file.
    pub fn sync_object(&self, object: ObjectId) -> SysResult<()> {
        if self
            .objects
            .file_of(object)
            .and_then(|id| self.objects.shared.writable_object(id))
            .is_none()
        {
            return Ok(());
        }
        let file = self.open_origin(object, self.machine.followed_file(object)?)?;
        Ok(self.world.upkeep(file.handle(), Upkeep::SyncData)?)
    }

    pub(super) fn shared_file_unmapped(&mut self, id: FileId) -> Result<(), VmmError> {
        let shared = &mut self.objects.shared;
        let Some(file) = shared.all.get(&id) else { return Ok(()) };
        let len = self.machine.object(file.object)?.len;
        if len >= WORTH_KEEPING_BYTES {
            shared.open.insert(id);
        } else if len <= LONGEST_IDLE
            && !file.is_writable
            && shared.idle.len() < MOST_IDLE
            && self.machine.followed_file(file.object)?.is_harmless_to_keep()
        {
            shared.idle.insert(id);
        } else {
            self.unshare(id)?;
        }
        Ok(())
    }

    /// Lets go of the long files that are neither mapped nor open any more.
    pub(super) fn release_closed_files(&mut self) -> Result<(), VmmError> {
        let SharedFiles { all, open, .. } = &self.objects.shared;
        let closed =
            Vec::from_iter(open.iter().copied().filter(|id| all[id].source.strong_count() == 0));
        closed.into_iter().try_for_each(|id| self.unshare(id))
    }

    /// A file that loses its name should be gone, and our descriptor would keep it.
    pub fn release_idle_files(&mut self) -> Result<(), VmmError> {
        std::mem::take(&mut self.objects.shared.idle)
            .into_iter()
            .try_for_each(|id| self.unshare(id))
    }

    pub(super) fn release_if_idle(&mut self, id: FileId) -> Result<(), VmmError> {
        if self.objects.shared.idle.contains(&id) { self.unshare(id) } else { Ok(()) }
    }

    fn unshare(&mut self, id: FileId) -> Result<(), VmmError> {
        let SharedFiles { all, open, idle } = &mut self.objects.shared;
        open.remove(&id);
        idle.remove(&id);
        all.remove(&id).map_or(Ok(()), |file| self.release_file_object(file.object))
    }
}
