//! Memory objects: the files and shared memory that mappings show.

mod code_map;
mod elf;
mod file;
mod keeper;
mod kept_survey;
mod outline;
mod parking;
mod saved;
mod segment;
mod status;
pub mod tail;
mod through;

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::{Rc, Weak};

use hindsight_replay_log::{
    ByteBuf, Content, Effect, FileHash, ObjectId, PAGE_SIZE, SpaceId, StoredFile, UserAddr,
};
use hindsight_translator::VirtualCpu;
use rustix::fs::{MemfdFlags, memfd_create};

use self::code_map::CodeMap;
pub use self::elf::has_section;
pub use self::file::{ObjectFile, is_clean};
use self::saved::Contents;
pub use self::saved::{Pages as SavedPages, SavedObjects};
pub use self::status::FileStatus;
use crate::error::{Doing, Invalid, VmmError};
use crate::fingerprint::PageHash;
use crate::regions::{Region, RegionMap};

#[derive(Clone, Copy, Debug)]
pub struct ObjectInfo<'a> {
    pub name: &'a [u8],
    pub len: u64,
    /// The stored copy that it started as.
    pub stored: Option<&'a Path>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    /// A file of the recording.
    Fixed,
    /// Memory of ours.
    Memory,
    /// A file of the host's, which the kernel changes itself and tells us about.
    Host,
}

/// Clones have the same file.
#[derive(Clone)]
pub struct Object {
    name: Rc<[u8]>,
    len: u64,
    kind: Kind,
    file: ObjectFile,
    /// It stands for a file, and not for anonymous memory.
    is_file: bool,
    /// How far guests have asked to map it.
    asked: u64,
    /// The hash, the path and the length of the stored file that it started as.
    stored: Option<(FileHash, Rc<Path>, u64)>,
    /// How often the file has been made shorter.
    shrinks: Rc<Cell<u64>>,
    /// For a fixed object, the hashes of the runs of pages that digests have needed so far.
    pub hashes: Rc<RefCell<BTreeMap<u64, Vec<PageHash>>>>,
    code_map: Rc<OnceCell<RefCell<CodeMap>>>,
    /// If it is a [shadow](hindsight_abi::relay), the real memory.
    real: Option<Rc<RefCell<ObjectFile>>>,
    /// While it is being stored its file is the original, and this is the copy.
    incoming: Option<ObjectFile>,
    /// A helper has mapped it.
    pub was_mapped: Cell<bool>,
}

/// An empty file in memory.
pub fn memory_file() -> Result<File, VmmError> {
    Ok(memfd_create("hindsight-object", MemfdFlags::CLOEXEC).doing("make shared memory")?.into())
}

/// Whether the file has no disk behind it. Its pages are then never written back, and so a store
/// through a mapping need never change its times.
pub fn is_in_memory(file: &File) -> bool {
    const RAMFS_MAGIC: i64 = 0x8584_58f6;
    let kinds = [libc::TMPFS_MAGIC, libc::HUGETLBFS_MAGIC, RAMFS_MAGIC];
    rustix::fs::fstatfs(file).is_ok_and(|it| kinds.contains(&it.f_type))
}

impl Object {
    fn new(name: &[u8], len: u64, kind: Kind, file: ObjectFile) -> Self {
        let (name, (asked, stored, shrinks, hashes, code_map, was_mapped)) =
            (name.into(), Default::default());
        Self {
            name,
            len,
            kind,
            file,
            is_file: true,
            asked,
            stored,
            shrinks,
            hashes,
            code_map,
            real: None,
            incoming: None,
            was_mapped,
        }
    }

    pub fn fixed(name: &[u8], StoredFile { hash, len, path, file }: StoredFile) -> Self {
        let stored = Some((hash, path.into(), len));
        Self { stored, ..Self::new(name, len, Kind::Fixed, ObjectFile::own(file)) }
    }

    /// A fixed object whose file is still being copied.
    pub fn incoming(
        name: &[u8],
        (hash, len): (FileHash, u64),
        original: ObjectFile,
        copy: ObjectFile,
    ) -> Self {
        let stored = Some((hash, Path::new("").into(), len));
        Self { stored, incoming: Some(copy), ..Self::new(name, len, Kind::Fixed, original) }
    }

    pub fn host(name: &[u8], len: u64, file: ObjectFile) -> Self {
        Self::new(name, len, Kind::Host, file)
    }

    /// The file that this unchanging object is a copy of.
    pub fn into_host(self, file: ObjectFile) -> Self {
        Self { stored: self.stored, ..Self::host(&self.name, self.len, file) }
    }

    /// Makes memory of ours the shadow of a file.
    pub fn into_shadow(self, real: ObjectFile) -> Self {
        Self { real: Some(Rc::new(real.into())), ..self }
    }

    pub fn real(&self) -> Option<ObjectFile> {
        self.real.as_ref().map(|real| real.borrow().clone())
    }

    pub fn is_shadow(&self) -> bool {
        self.real.is_some()
    }

    /// As [`ObjectFile::read_mapped`].
    pub fn read_mapped(&self, offset: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        self.file.read_mapped(offset, bytes)
    }

    /// Zeros that stand for a file.
    pub fn blank(name: &[u8], len: u64) -> Result<Self, VmmError> {
        Self::blank_in(memory_file()?, name, len)
    }

    /// The same in an empty file of ours.
    fn blank_in(file: File, name: &[u8], len: u64) -> Result<Self, VmmError> {
        file.set_len(len).map_err(VmmError::Refused)?;
        Ok(Self::new(name, len, Kind::Memory, ObjectFile::own(file)))
    }

    pub fn zeros(name: &[u8], len: u64) -> Result<Self, VmmError> {
        Ok(Self { is_file: false, ..Self::blank(name, len)? })
    }

    /// One that starts as this, and may change.
    pub fn copy(&self) -> Result<Self, VmmError> {
        self.copy_to(memory_file()?)
    }

    /// The same in an empty file of ours.
    pub fn copy_to(&self, file: File) -> Result<Self, VmmError> {
        const BATCH: usize = 1 << 18;
        let copy = Self::blank_in(file, &self.name, self.len)?;
        let (mut start, mut run) = (0, Vec::new());
        let write = |start, run: &[u8]| {
            let len = run.len().min(crate::index(self.len - start));
            copy.file()?.write_all_at(&run[..len], start).doing("copy a mapped file")
        };
        self.each_page(0..self.len, |offset, page| {
            if offset != start + run.len() as u64 || run.len() >= BATCH {
                write(std::mem::replace(&mut start, offset), &run)?;
                run.clear();
            }
            run.extend_from_slice(page);
            Ok(())
        })?;
        write(start, &run)?;
        Ok(Self { stored: self.stored.clone(), ..copy })
    }

    /// The same, given a file of ours that has its content already.
    pub fn copied_to(&self, file: File) -> Result<Self, VmmError> {
        Ok(Self { stored: self.stored.clone(), ..Self::blank_in(file, &self.name, self.len)? })
    }

    pub fn info(&self) -> ObjectInfo<'_> {
        let stored = self.stored.as_ref().map(|(_, path, _)| &**path);
        ObjectInfo { name: &self.name, len: self.len, stored }
    }

    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// The stored file that it started as.
    pub fn origin(&self) -> Option<FileHash> {
        self.stored.as_ref().map(|&(hash, ..)| hash)
    }

    /// That of its content, if that never changes.
    pub fn hash(&self) -> Option<FileHash> {
        self.origin().filter(|_| self.is_fixed())
    }

    /// The effects that make an object like this, with zeros unless it is fixed.
    pub fn creation(&self, object: ObjectId) -> Vec<Effect> {
        let (len, content) = match self.stored {
            Some((hash, ..)) if self.is_fixed() => (self.len, Content::Fixed(hash)),
            Some((hash, _, len)) => (len, Content::Copy(hash)),
            None => (self.len, if self.is_file { Content::Blank } else { Content::Zeros }),
        };
        let mut effects =
            vec![Effect::CreateObject { object, name: ByteBuf::from(&*self.name), len, content }];
        if matches!(content, Content::Copy(_)) {
            effects.extend([0, self.len].map(|len| Effect::ResizeObject { object, len }));
        }
        effects
    }

    fn set_file_len(&self, len: u64) -> Result<(), VmmError> {
        self.shrinks.set(self.shrinks.get() + u64::from(len < self.file.size()?));
        self.file()?.set_len(len).map_err(VmmError::Refused)
    }

    pub fn file(&self) -> Result<Rc<File>, VmmError> {
        self.file.get()
    }

    /// The bytes that are not in holes.
    pub fn allocated(&self) -> u64 {
        self.file.allocated()
    }

    pub fn is_fixed(&self) -> bool {
        self.kind == Kind::Fixed
    }

    /// Whether it is a file of the host's.
    pub fn is_hosts(&self) -> bool {
        self.kind == Kind::Host
    }

    /// It must be fixed.
    pub fn code_map(&self, cpu: &VirtualCpu) -> RefMut<'_, CodeMap> {
        self.code_map.get_or_init(|| CodeMap::new(&self.file, cpu).into()).borrow_mut()
    }

    /// The file that a new mapping shows, and whether that is the host's, on which guests may hold locks.
    pub fn file_to_map(&self, is_writable: bool) -> (&ObjectFile, bool) {
        match &self.incoming {
            Some(copy) if is_writable => (copy, false),
            copy => (&self.file, copy.is_some() || self.kind == Kind::Host),
        }
    }

    /// Offsets around `offset` at which no access is a bus error, until it is made shorter. A file of the host's may
    /// need room for any page, but for those that it has in memory.
    pub fn backed_around(&self, offset: u64) -> Range<u64> {
        if self.kind != Kind::Host {
            return 0..self.end();
        }
        let page = offset - offset % PAGE_SIZE;
        page..self.file.end_of_resident(page).map_or(page, |end| end.min(self.end()))
    }

    /// The offset from which an access is a bus error.
    pub fn end(&self) -> u64 {
        self.len.checked_next_multiple_of(PAGE_SIZE).unwrap_or(u64::MAX)
    }

    /// The same as its file has it now, which a clone may not know.
    pub fn present_end(&self) -> Result<u64, VmmError> {
        Ok(self.file.size()?.next_multiple_of(PAGE_SIZE))
    }

    /// The end of the bytes that count. An outsider may append to a file of the host's, which matters
    /// only to a guest that has asked to map that far.
    fn counted_len(&self) -> u64 {
        if self.kind == Kind::Host { self.len.max(self.asked) } else { self.len }
    }

    /// Fills `bytes`, with zeros past the end, and says how many were the object's.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        let len = bytes.len().min(crate::index(self.counted_len().saturating_sub(offset)));
        bytes[len..].fill(0);
        self.file.read(offset, &mut bytes[..len])
    }

    /// The first page from `offset` on that may not be a hole.
    pub fn next_data(&self, offset: u64) -> Result<Option<u64>, VmmError> {
        if offset < self.counted_len() { self.file.next_data(offset) } else { Ok(None) }
    }

    /// Shows each of the pages that is not all zeros.
    pub fn each_page(
        &self,
        pages: Range<u64>,
        show: impl FnMut(u64, &[u8]) -> Result<(), VmmError>,
    ) -> Result<(), VmmError> {
        self.file.each_page(pages.start..pages.end.min(self.counted_len()), show)
    }

    /// Whether the file has its length and its content.
    pub fn equals(&self, file: &ObjectFile) -> Result<bool, VmmError> {
        const BATCH: usize = 1 << 16;
        let (mut own, mut other) = (vec![0; BATCH], vec![0; BATCH]);
        for offset in (0..=self.len).step_by(BATCH) {
            if self.read(offset, &mut own)? != file.read(offset, &mut other)? || own != other {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

#[derive(Clone, Default)]
pub struct Objects {
    all: BTreeMap<ObjectId, Object>,
    /// Those that live only while they are mapped.
    released: BTreeSet<ObjectId>,
    /// The next snapshot shares the pages that are still the same.
    last_saved: Weak<Contents>,
    /// Those that only one space is known to use at present.
    lent: BTreeMap<ObjectId, SpaceId>,
    /// How often one has been made shorter.
    pub cuts: u64,
}

impl Objects {
    pub fn get(&self, id: ObjectId) -> Result<&Object, Invalid> {
        self.all.get(&id).ok_or(Invalid::NoObject(id))
    }

    /// The last part of the name of what is mapped at `address`, which may be nothing.
    pub fn file_name(&self, regions: &RegionMap, address: UserAddr) -> &[u8] {
        let object = regions.find(address).and_then(|region| self.all.get(&region.object()?.0));
        object
            .and_then(|object| object.name.rsplit(|&byte| byte == b'/').next())
            .unwrap_or_default()
    }

    /// Whether the region shows an object that can. If that shrinks, Linux drops even the private copies of its pages.
    pub fn may_change(&self, region: &Region) -> bool {
        region.object().is_some_and(|(id, _)| self.all.get(&id).is_none_or(|it| !it.is_fixed()))
    }

    /// Each with whether it is released.
    pub fn iter(&self) -> impl Iterator<Item = (ObjectId, &Object, bool)> {
        self.all.iter().map(|(&id, object)| (id, object, self.released.contains(&id)))
    }

    /// The objects that stand for a file that has content and can change, with their names.
    pub fn changeable_files(&self) -> impl Iterator<Item = (ObjectId, &[u8])> {
        let files = self.all.iter().filter(|(_, it)| it.is_file && !it.is_fixed() && it.len != 0);
        files.map(|(&id, object)| (id, &*object.name))
    }

    /// At least what a snapshot copies of them.
    pub fn changeable_bytes(&self) -> u64 {
        self.all.values().filter(|it| !it.is_fixed()).map(|it| it.file.allocated()).sum()
    }

    fn changeable(&mut self, id: ObjectId) -> Result<&mut Object, Invalid> {
        let object = self.all.get_mut(&id).ok_or(Invalid::NoObject(id))?;
        if object.is_fixed() { Err(Invalid::ObjectChange(id)) } else { Ok(object) }
    }

    pub fn insert(&mut self, id: ObjectId, object: Object) -> Result<(), Invalid> {
        self.all.insert(id, object).map_or(Ok(()), |_| Err(Invalid::Exists("the memory object")))
    }

    /// Shares the page hashes of those objects of `other` that have the same id and content.
    pub fn adopt_hashes(&mut self, other: &Self) {
        for (id, object) in &mut self.all {
            if let Some(twin) = other.all.get(id).filter(|it| it.hash() == object.hash()) {
                object.hashes = twin.hashes.clone();
            }
        }
    }

    /// An incoming object's copy is over. It takes the original's place if it is whole, and then has the `hashes` of
    /// its pages. Gives what has stood for the hash of its content.
    pub fn settle(
        &mut self,
        id: ObjectId,
        hashes: Option<impl IntoIterator<Item = (u64, Vec<PageHash>)>>,
    ) -> Result<FileHash, Invalid> {
        let object = self.all.get_mut(&id).ok_or(Invalid::NoObject(id))?;
        if let Some((copy, hashes)) = object.incoming.take().zip(hashes) {
            object.file = copy;
            object.hashes.borrow_mut().extend(hashes);
        }
        object.hash().ok_or(Invalid::NoObject(id))
    }

    /// Its copy has been given a place in the recording.
    pub fn name_content(&mut self, id: ObjectId, stored: StoredFile) -> Result<(), Invalid> {
        let object = self.all.get_mut(&id).ok_or(Invalid::NoObject(id))?;
        let (hashes, code_map) = (object.hashes.clone(), object.code_map.clone());
        *object = Object { hashes, code_map, ..Object::fixed(&object.name, stored) };
        Ok(())
    }

    pub fn reopen(&mut self, id: ObjectId, file: ObjectFile) -> Result<(), Invalid> {
        let object = self.changeable(id)?;
        match &object.real {
            Some(real) => drop(real.replace(file)),
            None => object.file = file,
        }
        Ok(())
    }

    /// Lets go of a file of the host's that is no longer mapped.
    pub fn close(&mut self, id: ObjectId) -> Result<(), Invalid> {
        let object = self.changeable(id)?;
        object.asked = 0;
        object.real.iter().for_each(|real| drop(real.replace(ObjectFile::closed())));
        if object.kind == Kind::Host {
            object.file = ObjectFile::closed();
        }
        Ok(())
    }

    /// A guest asks to map it as far as `end`.
    pub fn ask_for(&mut self, id: ObjectId, end: u64) -> Result<(), Invalid> {
        let object = self.changeable(id)?;
        object.asked = object.asked.max(end);
        Ok(())
    }

    pub fn write(&mut self, id: ObjectId, offset: u64, bytes: &[u8]) -> Result<(), VmmError> {
        let object = self.changeable(id)?;
        let end = offset.checked_add(bytes.len() as u64).filter(|&end| i64::try_from(end).is_ok());
        object.len = object.len.max(end.ok_or(Invalid::ObjectChange(id))?);
        if object.kind == Kind::Memory {
            object.file()?.write_all_at(bytes, offset).doing("write to shared memory")?;
        }
        Ok(())
    }

    /// Writes bytes that may lie in the rest of the last page.
    pub fn overwrite(&mut self, id: ObjectId, offset: u64, bytes: &[u8]) -> Result<(), VmmError> {
        let object = self.changeable(id)?;
        let fits = offset.checked_add(bytes.len() as u64).is_some_and(|end| end <= object.end());
        if !fits || object.kind != Kind::Memory {
            return Err(Invalid::ObjectChange(id).into());
        }
        let (inside, past) =
            bytes.split_at(bytes.len().min(crate::index(object.len.saturating_sub(offset))));
        object.file()?.write_all_at(inside, offset).doing("write to shared memory")?;
        if !past.is_empty() {
            tail::write(&*object.file()?, offset + inside.len() as u64, past)
                .doing("write to shared memory")?;
        }
        Ok(())
    }

    pub fn write_tail(&mut self, id: ObjectId, offset: u64, bytes: &[u8]) -> Result<(), VmmError> {
        let object = self.changeable(id)?;
        let mut rest = vec![0; crate::index(PAGE_SIZE - offset % PAGE_SIZE)];
        let start = rest.get_mut(..bytes.len()).filter(|_| offset < object.end());
        start.ok_or(Invalid::ObjectChange(id))?.copy_from_slice(bytes);
        if object.kind == Kind::Memory {
            tail::write(&*object.file()?, offset, &rest).doing("write to shared memory")?;
        }
        Ok(())
    }

    pub fn resize(&mut self, id: ObjectId, len: u64) -> Result<(), VmmError> {
        let object = self.changeable(id)?;
        if object.kind == Kind::Memory {
            object.set_file_len(len)?;
        }
        self.cuts += u64::from(len < std::mem::replace(&mut object.len, len));
        Ok(())
    }

    pub fn lend(&mut self, id: ObjectId, to: Option<SpaceId>) -> Result<(), Invalid> {
        self.changeable(id)?;
        self.lent.remove(&id);
        self.lent.extend(to.map(|space| (id, space)));
        Ok(())
    }

    pub fn lent(&self) -> &BTreeMap<ObjectId, SpaceId> {
        &self.lent
    }

    pub fn release(&mut self, id: ObjectId) -> Result<(), Invalid> {
        self.get(id)?;
        self.released.insert(id);
        Ok(())
    }

    /// Drops those of `candidates` that are released and no longer mapped.
    pub fn collect(
        &mut self,
        candidates: impl IntoIterator<Item = ObjectId>,
        is_mapped: impl Fn(ObjectId) -> bool,
    ) {
        for id in candidates {
            if self.released.contains(&id) && !is_mapped(id) {
                self.released.remove(&id);
                self.all.remove(&id);
                self.lent.remove(&id);
            }
        }
    }
}
