//! The memory objects that stand for mapped files.
//!
//! A private mapping shows a stored copy of the file. A shared one shows the file itself, so every
//! other change to that file must be reported here, or replay would not see it.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use hindsight_vmm::{ObjectId, Recorder, VmmError};

use super::tail::Tails;
use crate::error::{SysResult, tolerate};
use crate::file::{Contents, FileId, FileVersion, OpenFile, sink};
use crate::kernel::Kernel;
use crate::task::Task;
use crate::world::{Answer, Location, Upkeep};

/// How many stored copies are remembered for reuse before the unmapped ones are let go.
const REMEMBERED_COPIES: usize = 256;
/// A shared file this long is kept while it is unmapped but open, since sharing it again would copy
/// all of it.
const WORTH_KEEPING_BYTES: u64 = 16 << 20;
/// How many short ones are kept while nobody has them, as a server maps the same pages again and again.
const MOST_IDLE: usize = 64;
const LONGEST_IDLE: u64 = 1 << 20;

#[derive(Default)]
pub struct Objects {
    stored: BTreeMap<FileId, FileObject>,
    shared: BTreeMap<FileId, FileObject>,
    pub(super) tails: Tails,
}

struct FileObject {
    object: ObjectId,
    version: FileVersion,
    path: Vec<u8>,
    /// The kernel's own description of a shared file that has been mapped from a writable one.
    writer: Option<Rc<OpenFile>>,
    /// The guest's description from which a shared file was last mapped.
    source: Weak<OpenFile>,
    /// It is shared through a description of our own, and is quick to compare with its stored copy.
    can_idle: bool,
}

impl FileObject {
    fn new(object: ObjectId, contents: &Contents) -> Self {
        let (version, path) = (contents.version, contents.path.clone());
        Self { object, version, path, writer: None, source: Weak::new(), can_idle: false }
    }

    fn is_idle(&self) -> bool {
        self.can_idle && self.writer.is_none()
    }

    fn is_in_use(&self) -> bool {
        self.version.len >= WORTH_KEEPING_BYTES && self.source.strong_count() != 0
    }
}

impl Objects {
    pub fn is_large_and_shared(&self, id: FileId) -> bool {
        self.shared.get(&id).is_some_and(|file| file.version.len >= WORTH_KEEPING_BYTES)
    }

    pub fn file_of(&self, object: ObjectId) -> Option<FileId> {
        let mut files = self.stored.iter().chain(&self.shared);
        files.find(|(_, file)| file.object == object).map(|(&id, _)| id)
    }
}

impl Task<'_> {
    /// The one object that is this file.
    pub fn shared_object(&mut self, source: &Rc<OpenFile>) -> SysResult<ObjectId> {
        let version = sink::stat(self, source)?.version();
        // A stranger's stores through a mapping need not change the file's times.
        let has_changed = |it: &FileObject| {
            it.version != version || it.is_idle() && !self.kernel.machine.is_as_stored(it.object)
        };
        if self.kernel.objects.shared.get(&version.id).is_some_and(has_changed) {
            self.kernel.unshare_if_unmapped(version.id)?;
        }
        if !self.kernel.objects.shared.contains_key(&version.id) {
            self.share(source, version.id)?;
        }
        if source.writable() {
            self.make_writable(source, version.id)?;
        }
        let file = self.kernel.objects.shared.get_mut(&version.id).expect("it has been shared");
        file.can_idle &= file.version == version;
        (file.version, file.source) = (version, Rc::downgrade(source));
        let object = file.object;
        // Someone outside may have resized it.
        if self.kernel.machine.object(object)?.len != version.len {
            self.kernel.machine.object_resized(object, version.len)?;
        }
        Ok(object)
    }

    fn share(&mut self, source: &Rc<OpenFile>, id: FileId) -> SysResult<()> {
        let own = self.reopen(source, source.writable()).unwrap_or_else(|| Rc::clone(source));
        let contents = self.world().shared_contents(own.handle())?;
        let (file, len) = (FileObject::new(ObjectId::default(), &contents), contents.version.len);
        let object = if !Rc::ptr_eq(&own, source) && self.is_sparse(&own) {
            self.share_sparse(&own, contents)?
        } else {
            self.kernel.machine.share_file(&contents.path, contents.file)?
        };
        let can_idle = !Rc::ptr_eq(&own, source) && len <= LONGEST_IDLE;
        let writer = source.writable().then_some(own);
        writer.iter().for_each(|writer| self.watch_tail(object, writer));
        self.kernel.objects.shared.insert(id, FileObject { object, writer, can_idle, ..file });
        let tail = self.kernel.read_tail(object, len)?;
        if tail.iter().any(|&byte| byte != 0) {
            tolerate(self.kernel.log_tail(object, len, &tail))?;
        }
        Ok(())
    }

    /// Lets later mappings of the file write to it, as `source` may.
    fn make_writable(&mut self, source: &Rc<OpenFile>, id: FileId) -> SysResult<()> {
        if self.kernel.objects.shared.get(&id).is_some_and(|file| file.writer.is_none()) {
            let own = self.reopen(source, true).unwrap_or_else(|| Rc::clone(source));
            let contents = self.world().shared_contents(own.handle())?;
            let file = self.kernel.objects.shared.get_mut(&id).expect("it was there just now");
            self.kernel.machine.reopen_object(file.object, contents.file)?;
            let object = file.object;
            file.writer = Some(Rc::clone(&own));
            self.watch_tail(object, &own);
        }
        Ok(())
    }

    /// A file in memory is never written back.
    fn watch_tail(&mut self, object: ObjectId, file: &OpenFile) {
        let found = self.world().statfs(self.caller(), Location::of(file.handle()));
        if !found.is_ok_and(|it| it.starts_with(&libc::TMPFS_MAGIC.to_le_bytes())) {
            self.kernel.objects.tails.insert(object, Vec::new());
        }
    }

    /// Another description of the file, if the guest may still open it. All guests' mappings are
    /// made from the object's, which must therefore not be one that holds a guest's locks.
    fn reopen(&self, file: &OpenFile, writable: bool) -> Option<Rc<OpenFile>> {
        let flags = if writable { libc::O_RDWR } else { libc::O_RDONLY };
        let opened = self.world().open(self.caller(), Location::of(file.handle()), flags, 0);
        opened.ok().map(|opened| self.own(opened))
    }
}

impl Kernel {
    /// An object with the file's present content.
    pub fn private_object(&mut self, contents: &Contents) -> Result<ObjectId, VmmError> {
        let id = contents.version.id;
        // Stores through a shared mapping need not change the file's times.
        if let Some(file) = self.objects.stored.get(&id)
            && (file.version, &file.path) == (contents.version, &contents.path)
            && self.objects.shared.get(&id).is_none_or(|shared| shared.writer.is_none())
        {
            return Ok(file.object);
        }
        if self.objects.stored.len() >= REMEMBERED_COPIES {
            let unmapped = |_: &FileId, file: &mut FileObject| !self.machine.is_mapped(file.object);
            let unmapped: Vec<_> = self.objects.stored.extract_if(.., unmapped).collect();
            unmapped
                .into_iter()
                .try_for_each(|(_, file)| self.machine.release_object(file.object))?;
        }
        self.forget_copy(id)?;
        let object = self.machine.store_file(&contents.path, &contents.file)?;
        self.objects.stored.insert(id, FileObject::new(object, contents));
        Ok(object)
    }

    /// Lets go of shared files that are no longer mapped, and so of their descriptors, but for a few.
    pub fn release_unmapped_files(&mut self) -> Result<(), VmmError> {
        let has_room = self.objects.shared.values().filter(|it| it.is_idle()).count() <= MOST_IDLE;
        self.release_files(|it| !(it.is_in_use() || has_room && it.is_idle()))
    }

    /// A file that loses its name should be gone, and our descriptor would keep it.
    pub fn release_idle_files(&mut self) -> Result<(), VmmError> {
        let files = self.objects.shared.values_mut();
        let count = files.map(|it| std::mem::take(&mut it.can_idle)).filter(|&could| could).count();
        if count == 0 { Ok(()) } else { self.release_unmapped_files() }
    }

    fn release_files(&mut self, is_unwanted: impl Fn(&FileObject) -> bool) -> Result<(), VmmError> {
        let unwanted = self.objects.shared.iter().filter(|(_, it)| is_unwanted(it));
        let mut unwanted: BTreeMap<_, _> = unwanted.map(|(&id, it)| (it.object, id)).collect();
        let spaces = self.spaces.keys().filter_map(|&space| self.machine.regions(space).ok());
        let mut regions = spaces.flat_map(|regions| regions.iter());
        while !unwanted.is_empty()
            && let Some(region) = regions.next()
        {
            if let Some((object, _)) = region.object() {
                unwanted.remove(&object);
            }
        }
        drop(regions);
        unwanted.into_values().try_for_each(|id| self.unshare_if_unmapped(id))
    }

    /// Makes durable what has been stored through mappings of the object, if it is a file.
    pub fn sync_object(&self, object: ObjectId) -> Answer<()> {
        let file = self.objects.shared.values().find(|file| file.object == object);
        let writer = file.and_then(|file| file.writer.as_ref());
        writer.map_or(Ok(()), |writer| self.world.upkeep(writer.handle(), Upkeep::SyncData))
    }

    /// Whether changes to the file must be reported with the two methods below.
    pub fn is_shared(&self, id: FileId) -> bool {
        self.objects.shared.contains_key(&id) || self.objects.stored.contains_key(&id)
    }

    pub fn file_written(&mut self, id: FileId, offset: u64, bytes: &[u8]) -> SysResult<()> {
        let end = offset.saturating_add(bytes.len() as u64);
        self.file_changed(id, end, |machine, object| machine.object_written(object, offset, bytes))
    }

    pub fn file_resized(&mut self, id: FileId, len: u64) -> SysResult<()> {
        self.file_changed(id, len, |machine, object| machine.object_resized(object, len))
    }

    /// Drops what a change to the file makes stale, and reports it to the object that must show it.
    /// The change reaches as far as `end`.
    fn file_changed(
        &mut self,
        id: FileId,
        end: u64,
        report: impl FnOnce(&mut Recorder, ObjectId) -> Result<(), VmmError>,
    ) -> SysResult<()> {
        self.forget_copy(id)?;
        self.unshare_if_unmapped(id)?;
        let Some(file) = self.objects.shared.get(&id) else { return Ok(()) };
        let (object, may_have_tail) = (file.object, file.writer.is_some());
        let old_len = self.machine.object(object)?.len;
        report(&mut self.machine, object)?;
        if may_have_tail && end >= old_len {
            let tail = self.read_tail(object, old_len)?;
            tolerate(self.log_tail(object, old_len, &tail))?;
        }
        Ok(())
    }

    fn forget_copy(&mut self, id: FileId) -> Result<(), VmmError> {
        self.objects.stored.remove(&id).map_or(Ok(()), |it| self.machine.release_object(it.object))
    }

    fn unshare_if_unmapped(&mut self, id: FileId) -> Result<(), VmmError> {
        match self.objects.shared.get(&id) {
            Some(&FileObject { object, .. }) if !self.machine.is_mapped(object) => {
                if self.objects.shared.remove(&id).is_some_and(|file| file.writer.is_some()) {
                    self.forget_copy(id)?;
                }
                self.objects.tails.remove(&object);
                self.machine.release_object(object)
            }
            _ => Ok(()),
        }
    }
}
