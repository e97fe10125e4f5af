//! The memory objects that stand for mapped files.
//!
//! A shared mapping shows the file itself, and a private one a copy of it. Either way, each change
//! that a guest makes to the file by other means must be reported here.

mod private;
mod remembered;
mod segments;
mod settled;
mod shared;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::rc::Rc;

use hindsight_vmm::{ObjectFile, ObjectId, Recorder, VmmError};

use self::private::Copies;
use self::remembered::Remembered;
use self::shared::SharedFiles;
use crate::errno::Errno;
use crate::file::world_file::WorldFile;
use crate::world::{Contents, FileId, FileVersion, World};

/// A file is stored whole if it is at most so many times what is mapped of it, and so much more.
const MOST_WASTE: (u64, u64) = (4, 64 << 10);
/// A shorter file is quick to store whole, even if it is all holes.
const SHORTEST_SPARSE: u64 = 16 << 20;
const BLOCK_LEN: u64 = 512;

#[derive(Default)]
pub struct Objects {
    copies: Copies,
    shared: SharedFiles,
    remembered: Remembered,
    origins: BTreeMap<ObjectId, Origin>,
    /// Objects that were wanted for a mapping, which may have failed.
    requested: BTreeSet<ObjectId>,
    /// The files for which [`Self::is_shared`] may have changed.
    changed: BTreeSet<FileId>,
    /// The files that the fast path has been told are mapped.
    announced: BTreeSet<FileId>,
    /// The memfds and other nameless files that guests have made, and have not sent to anybody.
    unshared: BTreeSet<FileId>,
    /// The host's System V segments that are mapped, by their ids.
    segments: BTreeMap<i32, ObjectId>,
}

/// The objects, with what it takes to change them.
pub struct MappedFiles<'k> {
    objects: &'k mut Objects,
    machine: &'k mut Recorder,
    world: &'k Rc<dyn World>,
}

/// The file that an object stands for, as it was when last mapped.
#[derive(Clone)]
struct Origin {
    pub path: Vec<u8>,
    pub version: FileVersion,
    mode: u32,
    /// The length of that mapping.
    mapped: u64,
}

impl Objects {
    pub fn with<'k>(
        &'k mut self,
        machine: &'k mut Recorder,
        world: &'k Rc<dyn World>,
    ) -> MappedFiles<'k> {
        MappedFiles { objects: self, machine, world }
    }

    pub fn file_of(&self, object: ObjectId) -> Option<FileId> {
        self.origins.get(&object).map(|origin| origin.version.id)
    }

    /// The object is about to be mapped.
    fn request(&mut self, object: ObjectId, contents: &Contents, bytes: &Range<u64>) {
        let Contents { ref path, version, mode, .. } = *contents;
        let mapped = bytes.end - bytes.start;
        self.origins.insert(object, Origin { path: path.clone(), version, mode, mapped });
        self.renew(version.id, object);
    }

    /// The same for one whose origin is up to date.
    fn renew(&mut self, id: FileId, object: ObjectId) {
        self.remembered.remove(object);
        self.requested.insert(object);
        self.changed.insert(id);
    }

    /// A real process has made such a file.
    pub fn note_unshared(&mut self, id: FileId) {
        self.unshared.insert(id);
    }

    /// One that can be given a name may have the inode of an earlier one that could not.
    pub fn note_temporary(&mut self, id: FileId, stays_nameless: bool) {
        match stays_nameless {
            true => self.note_unshared(id),
            false => _ = self.unshared.remove(&id),
        }
    }

    /// Whether the object stands for something that has a name in the world.
    pub fn is_hosts(&self, object: ObjectId) -> bool {
        self.origins.contains_key(&object) || self.is_segment(object)
    }

    /// The object that is the file itself, if it is mapped.
    fn mapped_itself(&self, id: FileId) -> Option<ObjectId> {
        self.shared.object(id).filter(|&object| !self.remembered.contains(object))
    }

    /// Whether changes to the file must be reported to [`MappedFiles`].
    pub fn is_shared(&self, id: FileId) -> bool {
        let mut all = self.copies.of(id).chain(self.shared.object(id));
        all.any(|object| !self.remembered.contains(object))
    }
}

/// Whether it is an executable or a library, which is stored whole. A debugger needs more of it than is mapped, and its code
/// then need not check itself as it runs. Those of .NET are PE files.
fn is_program(file: &File) -> bool {
    let mut head = [0; 18];
    file.read_exact_at(&mut head, 0).is_ok()
        && matches!(head, [0x7f, b'E', b'L', b'F', .., 2 | 3, 0] | [b'M', b'Z', 0x90, 0, ..])
}

/// Whether to store all of a file of which these bytes are mapped.
fn is_stored_whole(contents: &Contents, bytes: &Range<u64>) -> bool {
    let len = contents.version.len;
    let mapped = bytes.end.min(len).saturating_sub(bytes.start);
    let is_little_more =
        |part: u64| len <= part.saturating_mul(MOST_WASTE.0).saturating_add(MOST_WASTE.1);
    let is_dense =
        || contents.file.metadata().is_ok_and(|it| is_little_more(it.blocks() * BLOCK_LEN));
    is_little_more(mapped) && (len < SHORTEST_SPARSE || is_dense()) || is_program(&contents.file)
}

impl MappedFiles<'_> {
    /// The file is about to be read for a mapping, so the kernel must see every change from now on.
    fn announce(&mut self, id: FileId) -> Result<(), VmmError> {
        self.objects.changed.insert(id);
        match self.objects.announced.insert(id) {
            true => self.machine.note_mapped([id.device, id.inode], true),
            false => Ok(()),
        }
    }

    /// Leaves the files that are no longer mapped to the fast path again.
    pub fn withdraw_unmapped(&mut self) -> Result<(), VmmError> {
        for id in std::mem::take(&mut self.objects.changed) {
            if !self.objects.is_shared(id) && self.objects.announced.remove(&id) {
                self.machine.note_mapped([id.device, id.inode], false)?;
            }
        }
        Ok(())
    }

    pub fn file_written(&mut self, id: FileId, offset: u64, bytes: &[u8]) -> Result<(), VmmError> {
        self.file_changed(id, |machine, object| machine.object_written(object, offset, bytes))
    }

    pub fn file_resized(&mut self, id: FileId, len: u64) -> Result<(), VmmError> {
        self.file_changed(id, |machine, object| machine.object_resized(object, len))
    }

    /// Call before a guest overwrites these bytes of the file or cuts them off, or lengthens it to reach them.
    pub fn file_will_change(&mut self, id: FileId, bytes: Range<u64>) -> Result<(), VmmError> {
        self.await_copies(id)?;
        self.objects
            .mapped_itself(id)
            .map_or(Ok(()), |it| self.machine.object_will_change(it, bytes))
    }

    fn file_changed(
        &mut self,
        id: FileId,
        report: impl Fn(&mut Recorder, ObjectId) -> Result<(), VmmError>,
    ) -> Result<(), VmmError> {
        let copies = self.copies_that_follow(id)?;
        let mut objects = copies.into_iter().chain(self.objects.mapped_itself(id));
        objects.try_for_each(|object| report(self.machine, object))
    }

    /// Closes the files that are no longer mapped, and remembers their objects for a while.
    pub fn release_unmapped_files(&mut self) -> Result<(), VmmError> {
        let mut candidates = std::mem::take(&mut self.objects.requested);
        candidates.extend(self.machine.take_unmapped());
        for object in candidates {
            self.release_if_unmapped_segment(object)?;
            self.objects.changed.extend(self.objects.file_of(object));
            let origin =
                self.objects.origins.get(&object).filter(|_| !self.machine.is_mapped(object));
            let Some(&Origin { version, mapped, .. }) = origin else { continue };
            self.objects.shared.unmapped(version.id, object);
            self.objects.copies.unmapped(version.id, object);
            let bytes = self.machine.close_object(object)?;
            for evicted in self.objects.remembered.insert(object, bytes, mapped) {
                self.release_file_object(evicted)?;
            }
        }
        Ok(())
    }

    fn release_file_object(&mut self, object: ObjectId) -> Result<(), VmmError> {
        if let Some(Origin { version, .. }) = self.objects.origins.remove(&object) {
            self.objects.shared.forget(version.id, object);
            self.objects.copies.forget(version.id, object);
        }
        self.objects.remembered.remove(object);
        self.machine.release_object(object)
    }

    /// A handle of the world's on the file that the object stands for.
    fn open_origin(&self, object: ObjectId, file: &ObjectFile) -> Result<WorldFile, VmmError> {
        let Origin { path, version, mode, .. } =
            self.objects.origins.get(&object).ok_or(Errno::EIO)?.clone();
        let file = file.get()?.try_clone().map_err(Errno::from)?;
        let opened = self.world.open_contents(&Contents { file, path, version, mode })?;
        Ok(WorldFile::new(self.world, opened))
    }
}
