//! Memory objects: the files and shared memory that mappings show.

mod saved;
mod tail;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::{Rc, Weak};

use hindsight_replay_log::{FileHash, ObjectId, PAGE_SIZE, StoredFile, UserAddr};
use rustix::fs::{MemfdFlags, memfd_create};

use self::saved::Contents;
pub use self::saved::SavedObjects;
use crate::error::{Doing, Invalid, VmmError};
use crate::fingerprint::PageHash;
use crate::regions::RegionMap;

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
    file: Rc<File>,
    stored: Option<(FileHash, Rc<Path>)>,
    /// How often the file has been made shorter.
    shrinks: Rc<Cell<u64>>,
    /// For a fixed object, the hashes of the runs of pages that digests have needed so far.
    pub hashes: Rc<RefCell<BTreeMap<u64, Vec<PageHash>>>>,
    /// A helper has mapped it.
    pub was_mapped: Cell<bool>,
}

impl Object {
    fn new(name: &[u8], len: u64, kind: Kind, file: File) -> Self {
        let (stored, shrinks, hashes, was_mapped) = Default::default();
        Self {
            name: name.into(),
            len,
            kind,
            file: Rc::new(file),
            stored,
            shrinks,
            hashes,
            was_mapped,
        }
    }

    pub fn fixed(name: &[u8], StoredFile { hash, len, path, file }: StoredFile) -> Self {
        Self { stored: Some((hash, path.into())), ..Self::new(name, len, Kind::Fixed, file) }
    }

    /// `stored` is a copy of what `file` holds now.
    pub fn host(name: &[u8], file: File, stored: StoredFile) -> Self {
        Self { kind: Kind::Host, file: Rc::new(file), ..Self::fixed(name, stored) }
    }

    pub fn zeros(name: &[u8], len: u64) -> Result<Self, VmmError> {
        let file = File::from(
            memfd_create("hindsight-object", MemfdFlags::CLOEXEC).doing("make shared memory")?,
        );
        file.set_len(len).map_err(VmmError::Refused)?;
        Ok(Self::new(name, len, Kind::Memory, file))
    }

    pub fn copy(name: &[u8], stored: StoredFile) -> Result<Self, VmmError> {
        let (source, copy) = (Self::fixed(name, stored), Self::zeros(name, 0)?);
        copy.file.set_len(source.len).map_err(VmmError::Refused)?;
        let (mut buffer, mut offset) = (vec![0; 1 << 16], 0);
        while let Some(start) = source.next_data(offset) {
            let len = source.read(start, &mut buffer)?;
            if buffer.iter().any(|&byte| byte != 0) {
                copy.file.write_all_at(&buffer[..len], start).doing("copy a stored file")?;
            }
            offset = start + buffer.len() as u64;
        }
        Ok(Self { len: source.len, stored: source.stored, ..copy })
    }

    pub fn info(&self) -> ObjectInfo<'_> {
        let stored = self.stored.as_ref().map(|(_, path)| &**path);
        ObjectInfo { name: &self.name, len: self.len, stored }
    }

    /// The stored file that it started as.
    pub fn origin(&self) -> Option<FileHash> {
        self.stored.as_ref().map(|&(hash, _)| hash)
    }

    /// That of its content, if that never changes.
    pub fn hash(&self) -> Option<FileHash> {
        self.origin().filter(|_| self.is_fixed())
    }

    fn set_file_len(&self, len: u64) -> std::io::Result<()> {
        let shrinks = len < self.file.metadata()?.len();
        self.shrinks.set(self.shrinks.get() + u64::from(shrinks));
        self.file.set_len(len)
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_fixed(&self) -> bool {
        self.kind == Kind::Fixed
    }

    /// The offset from which an access is a bus error.
    pub fn end(&self) -> u64 {
        self.len.checked_next_multiple_of(PAGE_SIZE).unwrap_or(u64::MAX)
    }

    /// Fills `bytes`, with zeros past the end, and says how many were the object's.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        let mut done = 0;
        while done < bytes.len() {
            match self
                .file
                .read_at(&mut bytes[done..], offset + done as u64)
                .doing("read a mapped file")?
            {
                0 => break,
                len => done += len,
            }
        }
        bytes[done..].fill(0);
        Ok(done)
    }

    /// The first page from `offset` on that may not be a hole.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        use rustix::fs::{SeekFrom, seek};
        if offset >= self.len {
            return None;
        }
        // The guest may share the descriptor's position.
        let position = seek(self.file(), SeekFrom::Current(0));
        let found = seek(self.file(), SeekFrom::Data(offset));
        let _ = position.and_then(|position| seek(self.file(), SeekFrom::Start(position)));
        match found {
            Ok(found) => Some((found - found % PAGE_SIZE).max(offset)),
            Err(rustix::io::Errno::NXIO) => None,
            Err(_) => Some(offset),
        }
    }
}

#[derive(Clone, Default)]
pub struct Objects {
    all: BTreeMap<ObjectId, Object>,
    /// Those that live only while they are mapped.
    released: BTreeSet<ObjectId>,
    /// The next snapshot shares the pages that are still the same.
    last_saved: Weak<Contents>,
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

    /// Each with whether it is released.
    pub fn iter(&self) -> impl Iterator<Item = (ObjectId, &Object, bool)> {
        self.all.iter().map(|(&id, object)| (id, object, self.released.contains(&id)))
    }

    /// The names of the objects that stand for a file mapped shared.
    pub fn shared_files(&self) -> impl Iterator<Item = &[u8]> {
        let shared =
            self.all.values().filter(|object| !object.is_fixed() && object.stored.is_some());
        shared.map(|object| &*object.name)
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

    pub fn reopen(&mut self, id: ObjectId, file: File) -> Result<(), Invalid> {
        self.changeable(id)?.file = Rc::new(file);
        Ok(())
    }

    pub fn write(&mut self, id: ObjectId, offset: u64, bytes: &[u8]) -> Result<(), VmmError> {
        let object = self.changeable(id)?;
        let end = offset.checked_add(bytes.len() as u64).filter(|&end| i64::try_from(end).is_ok());
        object.len = object.len.max(end.ok_or(Invalid::ObjectChange(id))?);
        if object.kind == Kind::Memory {
            object.file.write_all_at(bytes, offset).doing("write to shared memory")?;
        }
        Ok(())
    }

    pub fn write_tail(&mut self, id: ObjectId, offset: u64, bytes: &[u8]) -> Result<(), VmmError> {
        let object = self.changeable(id)?;
        let mut rest = vec![0; crate::index(PAGE_SIZE - offset % PAGE_SIZE)];
        let start = rest.get_mut(..bytes.len()).filter(|_| offset < object.end());
        start.ok_or(Invalid::ObjectChange(id))?.copy_from_slice(bytes);
        if object.kind == Kind::Memory {
            tail::write(&object.file, offset, &rest).doing("write to shared memory")?;
        }
        Ok(())
    }

    pub fn resize(&mut self, id: ObjectId, len: u64) -> Result<(), VmmError> {
        let object = self.changeable(id)?;
        if object.kind == Kind::Memory {
            object.set_file_len(len).map_err(|_| Invalid::ObjectChange(id))?;
        }
        object.len = len;
        Ok(())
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
            }
        }
    }
}
