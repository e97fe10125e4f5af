//! Objects that follow a file of the host's, and keeping replay's copies of them in step.
//!
//! Replay's copy is right wherever the object is mapped, and may be stale elsewhere. A page is logged
//! when it comes to be mapped, if it differs from what replay has. So the cost is that of what is
//! mapped, and not of the file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::ops::Range;

use hindsight_replay_log::{
    AddrRange, Backing, ByteBuf, Content, Effect, FileHash, ObjectId, PAGE_SIZE, Protection,
    SpaceId,
};
use rangemap::RangeSet;
use rustix::fs::{FallocateFlags, fallocate};
use xxhash_rust::xxh3::xxh3_64;

use super::Recorder;
use super::changes::pieces;
use crate::error::{Doing, Invalid, VmmError};
use crate::fingerprint::object_digest;
use crate::objects::{Object, ObjectFile, memory_file};
use crate::regions::Region;
use crate::{PAGE, index};

/// Fewer changed bytes than this go into the log itself, and more into stored files.
const FEWEST_STORED: usize = 4 << 20;
const MOST_STORED: usize = 32 << 20;
/// A new mapping that is no longer than this brings even those pages of a shadow up to date that others show.
const LONGEST_REREAD: u64 = 16 << 20;
/// From this length on, a shadow is made while its file is stored.
const SHORTEST_TWINNED: u64 = 4 << 20;
const LONGEST_IN_MEMORY: u64 = 256 << 20;

/// How an object follows its file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Follow {
    /// It is the file, for shared mappings of one that no outsider writes. If one does, digests notice.
    Itself,
    /// It is a [shadow](hindsight_abi::relay), for a real process's shared mappings of any other.
    Shadow,
    /// It is a copy, for private mappings. It changes only in ways that are logged.
    Copy,
}

pub(super) struct Followed {
    pub file: ObjectFile,
    how: Follow,
    /// The hashes of the pages of replay's copy that are not zeros, or `None` where that is unknown.
    /// An entry may be out of date while its page is mapped from the file itself. A shadow is that copy.
    pages: BTreeMap<u64, Option<u64>>,
    /// It has just been stored whole.
    is_fresh: bool,
}

/// Pages on their way into the log.
#[derive(Default)]
struct Changes {
    /// The offset and the length of each run.
    runs: Vec<(u64, u64)>,
    bytes: Vec<u8>,
}

impl Changes {
    fn add(&mut self, offset: u64, bytes: &[u8]) {
        match self.runs.last_mut() {
            Some((start, len)) if *start + *len == offset => *len += bytes.len() as u64,
            _ => self.runs.push((offset, bytes.len() as u64)),
        }
        self.bytes.extend_from_slice(bytes);
    }
}

fn page_floor(offset: u64) -> u64 {
    offset - offset % PAGE_SIZE
}

/// The pages that hold the bytes.
fn pages_of(bytes: Range<u64>) -> Range<u64> {
    page_floor(bytes.start)..page_floor(bytes.end.saturating_add(PAGE_SIZE - 1))
}

impl Recorder {
    /// An unchanging object with the file's present content. Every call reads the whole file.
    pub fn store_file(&mut self, name: &[u8], file: &File) -> Result<ObjectId, VmmError> {
        let stored = self.log.store_file(file)?;
        let content = Content::Fixed(stored.hash);
        self.add_object(Object::fixed(name, stored), content)
    }

    /// Whether the file has the content of the object. This reads all of both.
    pub fn is_copy_of(&self, object: ObjectId, file: &ObjectFile) -> bool {
        self.machine.objects.get(object).is_ok_and(|it| it.equals(file).is_ok_and(|same| same))
    }

    /// An object that follows the file. Call [`Self::prepare_mapping`] before each mapping of it, and
    /// report the guests' other changes with [`Self::object_written`] and [`Self::object_resized`].
    /// A file that is stored `whole` can give a debugger its symbols.
    pub fn follow_file(
        &mut self,
        name: &[u8],
        file: ObjectFile,
        how: Follow,
        whole: bool,
    ) -> Result<ObjectId, VmmError> {
        if !whole {
            return self.follow(name, None, None, file, how);
        }
        let (source, len) = (file.get()?, file.size()?);
        let (stored, copy) = if how == Follow::Shadow && len >= SHORTEST_TWINNED {
            let room = self.room_for(how, len)?;
            let (stored, is_copied) = self.log.store_file_twice(&source, &room)?;
            let is_ready = is_copied && stored.len == len;
            (stored, is_ready.then_some(room))
        } else {
            (self.log.store_file(&source)?, None)
        };
        self.follow(name, Some(Object::fixed(name, stored)), copy, file, how)
    }

    /// An object that starts as the unchanging one, and is a [`Follow::Copy`] of the file.
    pub fn thaw(&mut self, fixed: ObjectId, file: ObjectFile) -> Result<ObjectId, VmmError> {
        self.await_copy(fixed)?;
        let start = self.machine.objects.get(fixed)?.clone();
        self.follow(start.info().name, Some(start.clone()), None, file, Follow::Copy)
    }

    /// `copy` has the content of `start`.
    fn follow(
        &mut self,
        name: &[u8],
        start: Option<Object>,
        copy: Option<File>,
        file: ObjectFile,
        how: Follow,
    ) -> Result<ObjectId, VmmError> {
        let (mut pages, origin) = (BTreeMap::new(), start.as_ref().and_then(Object::origin));
        if let Some(start) = start.as_ref().filter(|_| how != Follow::Shadow) {
            start.each_page(0..u64::MAX, |offset, page| {
                pages.insert(offset, Some(xxh3_64(page)));
                Ok(())
            })?;
        }
        let made = match (how, start) {
            (Follow::Itself, Some(start)) => start.into_host(file.clone()),
            (Follow::Itself, None) => Object::host(name, file.size()?, file.clone()),
            (_, Some(start)) => match copy {
                Some(copy) => start.copied_to(copy)?,
                None => start.copy_to(self.room_for(how, start.info().len)?)?,
            },
            (_, None) => Object::blank(name, file.size()?)?,
        };
        let made = if how == Follow::Shadow { made.into_shadow(file.clone()) } else { made };
        let object = self.add_object(made, origin.map_or(Content::Blank, Content::Copy))?;
        if how == Follow::Shadow {
            self.leases.add(object);
        }
        self.followed.insert(
            object,
            Followed { file, how, pages, is_fresh: how == Follow::Shadow && origin.is_some() },
        );
        Ok(object)
    }

    /// An empty file for a copy. A database may be larger than memory, so a large shadow goes to the disk if it fits.
    fn room_for(&self, how: Follow, len: u64) -> Result<File, VmmError> {
        let is_large = how == Follow::Shadow && len > LONGEST_IN_MEMORY;
        // A disk that filled up later would fault the guest's store.
        let has_room = |file: &File| fallocate(file, FallocateFlags::empty(), 0, len).is_ok();
        is_large
            .then(|| self.log.scratch_file())
            .flatten()
            .filter(has_room)
            .map_or_else(memory_file, Ok)
    }

    /// The object now reaches its file through this description.
    pub fn reopen_object(&mut self, object: ObjectId, file: ObjectFile) -> Result<(), VmmError> {
        let followed = self.followed.get_mut(&object).ok_or(Invalid::NoObject(object))?;
        followed.file = file.clone();
        if followed.how != Follow::Copy {
            self.machine.objects.reopen(object, file)?;
        }
        Ok(())
    }

    /// The object is no longer mapped, and needs [`Self::reopen_object`] before it is again. Says how much
    /// memory it takes at replay.
    pub fn close_object(&mut self, object: ObjectId) -> Result<u64, VmmError> {
        self.await_copy(object)?;
        let Some(followed) = self.followed.get_mut(&object) else { return Ok(0) };
        followed.file = ObjectFile::closed();
        self.machine.objects.close(object)?;
        self.tails.close(object);
        Ok(match followed.how {
            Follow::Shadow => self.machine.objects.get(object)?.allocated(),
            _ => followed.pages.len() as u64 * PAGE_SIZE,
        })
    }

    /// The file that the object follows.
    pub fn followed_file(&self, object: ObjectId) -> Result<&ObjectFile, VmmError> {
        Ok(&self.followed.get(&object).ok_or(Invalid::NoObject(object))?.file)
    }

    /// A guest is about to map these bytes of the object. If it follows a file, this logs what replay
    /// lacks of them.
    pub fn prepare_mapping(&mut self, object: ObjectId, bytes: Range<u64>) -> Result<(), VmmError> {
        let Some(Followed { file, how, is_fresh, .. }) = self.followed.get_mut(&object) else {
            return Ok(());
        };
        let is_fresh = std::mem::take(is_fresh);
        let (how, len, old_len) = (*how, file.size()?, self.object(object)?.len);
        if len != old_len {
            self.object_will_change(object, len..len.max(old_len))?;
            self.log_length(object, len)?;
        }
        self.machine.objects.ask_for(object, bytes.end)?;
        let pages = pages_of(bytes);
        let new = match how {
            Follow::Shadow if is_fresh => Vec::new(),
            Follow::Shadow if pages.end - pages.start <= LONGEST_REREAD => vec![pages],
            Follow::Itself | Follow::Shadow => self.unmapped_parts(object, pages),
            Follow::Copy => vec![pages],
        };
        for part in new {
            let has_tail = how == Follow::Itself && part.contains(&len);
            self.log_pages(object, part)?;
            if has_tail {
                self.log_tail_for_mapping(object)?;
            }
        }
        Ok(())
    }

    /// A guest has written the bytes to the object's file.
    pub fn object_written(
        &mut self,
        object: ObjectId,
        start: u64,
        bytes: &[u8],
    ) -> Result<(), VmmError> {
        let (end, old_len) = (start.saturating_add(bytes.len() as u64), self.object(object)?.len);
        for part in self.mapped_parts(object, start..end.min(old_len)) {
            let written = &bytes[index(part.start - start)..index(part.end - start)];
            self.write_object(object, part.start, written)?;
            self.forget_hashes(object, part);
        }
        if end > old_len { self.object_resized(object, end) } else { Ok(()) }
    }

    /// A guest has given the object's file this length.
    pub fn object_resized(&mut self, object: ObjectId, len: u64) -> Result<(), VmmError> {
        if self.is_mapped(object) { self.log_length(object, len) } else { Ok(()) }
    }

    /// These bytes of the object are about to be overwritten or cut off, or it is about to grow to reach
    /// them. That would hide what an outsider has written there, so a file itself gets a digest first.
    pub fn object_will_change(
        &mut self,
        object: ObjectId,
        bytes: Range<u64>,
    ) -> Result<(), VmmError> {
        if self.followed.get(&object).is_none_or(|it| it.how != Follow::Itself) {
            return Ok(());
        }
        self.halt_users(object);
        let len = self.object(object)?.len;
        let parts = self.mapped_parts(object, pages_of(bytes.start.min(len)..bytes.end.min(len)));
        parts.into_iter().try_for_each(|part| self.log_object_digest(object, part))
    }

    /// Makes the mappings of one object show another. Written private pages stay as they are.
    pub fn replace_object(&mut self, old: ObjectId, new: ObjectId) -> Result<(), VmmError> {
        let views: Vec<_> = self.machine.views(old).collect();
        views.iter().for_each(|&(space, _)| self.halt(space));
        // A call that waits may have a buffer there, which the host is about to lose sight of.
        let sees_it = |space| self.is_shadow(new) && views.iter().any(|view| view.0 == space);
        for thread in self.machine.threads().filter(|it| sees_it(it.info.space)) {
            self.machine.helper(thread.info.id)?.interrupt(self.machine.task(thread.info.id)?)?;
        }
        for (space, Region { range, protection, backing }) in views {
            let (backing, offset) = match backing {
                Backing::Private { offset, .. } => {
                    (Backing::Private { object: new, offset }, offset)
                }
                Backing::Shared { offset, .. } => (Backing::Shared { object: new, offset }, offset),
                Backing::Anonymous => continue,
            };
            let written = self.written_pages(space, range)?;
            self.prepare_mapping(new, offset..offset + range.len())?;
            if written.is_empty() {
                self.map(space, range, protection, backing)?;
                continue;
            }
            self.map(space, range, Protection::READ_WRITE, backing)?;
            for (addr, bytes) in written {
                // What lies past the new end is lost, as it is on Linux.
                self.write(space, addr, &bytes)?;
            }
            self.protect(space, range, protection)?;
        }
        Ok(())
    }

    /// Logs all that these pages of the object hold, as replay may hold anything there.
    pub(super) fn log_whole(
        &mut self,
        object: ObjectId,
        pages: Range<u64>,
    ) -> Result<(), VmmError> {
        const STEP: u64 = 64 * PAGE_SIZE;
        self.halt_users(object);
        let source = self.machine.objects.get(object)?.clone();
        let (mut changes, mut next, end) =
            (Changes::default(), pages.start, pages.end.min(source.info().len));
        while let Some(start) = source.next_data(next)?.filter(|&start| start < end) {
            let mut bytes = vec![0; index(STEP.min(end - start))];
            source.read(start, &mut bytes)?;
            self.add_change(object, &mut changes, start, &bytes)?;
            next = start + STEP;
            self.forget_hashes(object, start..next.min(end));
        }
        self.log_changes(object, changes)
    }

    /// The objects that have lost their last mapping since this was last asked.
    pub fn take_unmapped(&mut self) -> impl Iterator<Item = ObjectId> + use<> {
        std::mem::take(&mut self.unmapped).into_iter()
    }

    /// Makes a change that takes away what is mapped in `range`.
    ///
    /// No memory digest will see those pages again, so a file itself gets a digest of its own. Without
    /// it, an outsider's write would go unnoticed, and replay would pass with other data.
    pub(super) fn take_away(
        &mut self,
        space: SpaceId,
        range: AddrRange,
        effect: Effect,
    ) -> Result<(), VmmError> {
        let lost: Vec<_> =
            self.regions(space)?.within(range).filter_map(|it| it.offsets()).collect();
        self.change(effect)?;
        self.unlist_unmapped(space)?;
        for (object, offsets) in lost {
            if self.followed.get(&object).is_some_and(|it| it.how == Follow::Itself) {
                for part in self.unmapped_parts(object, offsets) {
                    self.log_object_digest(object, part)?;
                }
            }
            if !self.is_mapped(object) {
                self.unmapped.insert(object);
                self.end_lease_if_gone(object);
            }
        }
        Ok(())
    }

    pub fn is_shadow(&self, object: ObjectId) -> bool {
        self.followed.get(&object).is_some_and(|it| it.how == Follow::Shadow)
    }

    pub(super) fn mapped_offsets(&self, object: ObjectId) -> RangeSet<u64> {
        self.machine.views(object).filter_map(|(_, region)| Some(region.offsets()?.1)).collect()
    }

    fn mapped_parts(&self, object: ObjectId, range: Range<u64>) -> Vec<Range<u64>> {
        let mapped = self.mapped_offsets(object);
        let parts = mapped.iter().map(|it| it.start.max(range.start)..it.end.min(range.end));
        parts.filter(|part| !part.is_empty()).collect()
    }

    fn unmapped_parts(&self, object: ObjectId, range: Range<u64>) -> Vec<Range<u64>> {
        // That is quick to see, where an object has thousands of views.
        let covers = |(_, it): (_, Range<u64>)| it.start <= range.start && range.end <= it.end;
        if self.machine.views(object).filter_map(|(_, region)| region.offsets()).any(covers) {
            return Vec::new();
        }
        self.mapped_offsets(object).gaps(&range).collect()
    }

    fn hashes(&mut self, object: ObjectId) -> Result<&mut BTreeMap<u64, Option<u64>>, Invalid> {
        Ok(&mut self.followed.get_mut(&object).ok_or(Invalid::NoObject(object))?.pages)
    }

    fn forget_hashes(&mut self, object: ObjectId, bytes: Range<u64>) {
        if !self.is_shadow(object)
            && let Ok(hashes) = self.hashes(object)
        {
            hashes.extend(pages_of(bytes).step_by(PAGE).map(|page| (page, None)));
        }
    }

    /// Some replay has only the pages that are mapped now of a file itself.
    pub(super) fn forget_unmapped_pages(&mut self, object: ObjectId) {
        self.hashes(object)
            .into_iter()
            .flat_map(BTreeMap::values_mut)
            .for_each(|hash| *hash = None);
        self.tails.forget_mapping(object);
    }

    fn log_object_digest(&mut self, object: ObjectId, pages: Range<u64>) -> Result<(), VmmError> {
        self.halt_users(object);
        let (digest, found) = object_digest(self.machine.objects.get(object)?, pages.clone())?;
        let hashes = self.hashes(object)?;
        hashes.extract_if(pages.clone(), |_, _| true).for_each(drop);
        hashes.extend(found.into_iter().map(|[offset, hash]| (offset, Some(hash))));
        let (offset, len) = (pages.start, pages.end - pages.start);
        self.note(Effect::ObjectDigest { object, offset, len, digest })
    }

    /// Logs a new length, and what mappings show of the part that has come or gone.
    pub(super) fn log_length(&mut self, object: ObjectId, len: u64) -> Result<(), VmmError> {
        let old_len = self.object(object)?.len;
        let edge = len.min(old_len);
        let last_page = pages_of(edge..edge);
        if len != old_len {
            self.change(Effect::ResizeObject { object, len })?;
            self.hashes(object)?.split_off(&edge);
            self.forget_hashes(object, last_page.clone());
        }
        if !self.mapped_parts(object, last_page.clone()).is_empty() {
            self.log_rest_of_page(object, edge)?;
        }
        for part in self.mapped_parts(object, last_page.end..pages_of(len..len).end) {
            self.log_pages(object, part)?;
        }
        Ok(())
    }

    /// Logs the pages of the file that differ from replay's.
    fn log_pages(&mut self, object: ObjectId, pages: Range<u64>) -> Result<(), VmmError> {
        let (file, len) = (self.followed_file(object)?.clone(), self.object(object)?.len);
        let in_file = |offset: u64| index(len.saturating_sub(offset).min(PAGE_SIZE));
        let mut old: BTreeMap<_, _> =
            self.hashes(object)?.extract_if(pages.clone(), |_, _| true).collect();
        let (mut changes, is_shadow) = (Changes::default(), self.is_shadow(object));
        if is_shadow {
            self.halt_users(object);
            self.machine.objects.get(object)?.each_page(pages.clone(), |offset, page| {
                old.insert(offset, Some(xxh3_64(page)));
                Ok(())
            })?;
        }
        file.each_page(pages.start..pages.end.min(len), |offset, page| {
            let hash = Some(xxh3_64(page));
            self.hashes(object)?.extend((!is_shadow).then_some((offset, hash)));
            match old.remove(&offset) == Some(hash) {
                true => Ok(()),
                false => self.add_change(object, &mut changes, offset, &page[..in_file(offset)]),
            }
        })?;
        for offset in old.into_keys().filter(|&offset| offset < len) {
            self.add_change(object, &mut changes, offset, &[0; PAGE][..in_file(offset)])?;
        }
        self.log_changes(object, changes)
    }

    fn add_change(
        &mut self,
        object: ObjectId,
        changes: &mut Changes,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), VmmError> {
        changes.add(offset, bytes);
        match changes.bytes.len() {
            ..MOST_STORED => Ok(()),
            _ => self.log_changes(object, std::mem::take(changes)),
        }
    }

    fn log_changes(
        &mut self,
        object: ObjectId,
        Changes { runs, bytes }: Changes,
    ) -> Result<(), VmmError> {
        let is_stored = bytes.len() >= FEWEST_STORED;
        if is_stored {
            self.halt_users(object);
        }
        let mut rest = &bytes[..];
        for &(offset, len) in &runs {
            let run = rest.split_off(..index(len)).expect("the runs add up to the bytes");
            match is_stored {
                true => self.machine.objects.write(object, offset, run)?,
                false => self.write_object(object, offset, run)?,
            }
        }
        if is_stored {
            let hash = self.store_bytes(&bytes)?;
            self.note(Effect::FillObject { object, hash, runs })?;
        }
        Ok(())
    }

    fn store_bytes(&mut self, bytes: &[u8]) -> Result<FileHash, VmmError> {
        let mut file = memory_file()?;
        file.write_all(bytes).doing("copy part of a mapped file")?;
        Ok(self.log.store_file(&file)?.hash)
    }

    fn write_object(&mut self, object: ObjectId, start: u64, bytes: &[u8]) -> Result<(), VmmError> {
        pieces(bytes).try_for_each(|(offset, bytes): (u64, ByteBuf)| {
            self.change(Effect::WriteObject { object, offset: start + offset, bytes })
        })
    }

    /// Logs what the file shows from `offset` to the end of that page.
    fn log_rest_of_page(&mut self, object: ObjectId, offset: u64) -> Result<(), VmmError> {
        let Followed { file, how, .. } =
            self.followed.get(&object).ok_or(Invalid::NoObject(object))?;
        if *how == Follow::Itself {
            return self.log_tail_from(object, offset);
        }
        if *how == Follow::Shadow {
            return self.log_outside_writes(object, offset..pages_of(offset..offset).end).map(drop);
        }
        let end = self.object(object)?.len.min(pages_of(offset..offset).end);
        let mut bytes = vec![0; index(end - offset)];
        file.read(offset, &mut bytes)?;
        self.write_object(object, offset, &bytes)
    }
}
