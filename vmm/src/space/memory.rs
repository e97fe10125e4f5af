//! The memory of one address space.
//!
//! The region table, the helper's mappings and the code cache change together here, so that no
//! translation outlives the bytes that it was made from.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::rc::Rc;

use hindsight_replay_log::{AddrRange, Backing, ObjectId, PAGE_SIZE, Protection, UserAddr};
use hindsight_translator::{CodeCache, View};
use rangemap::RangeSet;

use super::access::{ReadPages, whole};
use super::aliases::Aliases;
use super::anchor::Search;
use super::code::Code;
use super::deferred::Deferred;
use super::direct::Direct;
use super::guards::Guards;
use super::host::{Host, Written};
use super::shadows::Shadows;
use super::tallies::Entries;
use super::trace::Trace;
use super::windows::Windows;
use crate::checks::{GATE, ZONE};
use crate::error::{Doing, Invalid, VmmError};
use crate::helper::{Call, Helper, Shared, Usage, arg};
use crate::objects::{Object, Objects};
use crate::platform::Platform;
use crate::regions::{Region, RegionMap, is_mappable, is_page_aligned, usable_parts};

/// Far below the host's limit, near which it could refuse a mapping.
pub(super) const FEW_REGIONS: usize = 1 << 13;

pub type Runs = Vec<Range<u64>>;

/// How closely written pages are looked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scan {
    Exact,
    /// Most anonymous regions count as one run, which takes no time. The page map of a fork can narrow those down.
    Coarse,
}

/// Whether a space has the memory that its tables describe.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Contents {
    #[default]
    Real,
    /// Mappings are entered in the tables, and the helper stays empty. The space cannot run or be read.
    TablesOnly,
}

pub struct Memory {
    pub(super) contents: Contents,
    pub(super) host: Rc<Host>,
    pub(super) helper: Helper,
    pub(super) platform: Box<dyn Platform>,
    pub(super) regions: RegionMap,
    pub(super) view: View<Written>,
    /// Copies of pages of code that cannot change without our knowing.
    pub(super) code_pages: BTreeMap<u64, Vec<u8>>,
    pub(super) changed_pages: BTreeSet<u64>,
    /// Addresses that have been writable since they were mapped. Only their ranges mean anything.
    pub(super) writable_once: RegionMap,
    /// What the helper was last told is watched.
    pub(super) watched: Vec<AddrRange>,
    pub(super) guards: Guards,
    pub(super) direct: Direct,
    pub(super) search: Option<Search>,
    pub(super) tallied: Entries,
    pub(super) trace: Trace,
    /// A descriptor that the selected task's guest has of the file that is mapped next.
    pub source: Option<u64>,
    pub(super) shadows: Shadows,
    pub(super) aliases: Aliases,
    pub(super) windows: Windows,
    pub(super) deferred: Deferred,
    pub(super) read_pages: ReadPages,
    /// It has had a private mapping of an object that can change.
    pub(super) files_may_shrink: bool,
    /// Such a mapping may have been writable.
    pub(super) may_copy_changeable_pages: bool,
    /// It is a real process's fork, and has not been forked itself.
    pub(super) is_leaf: Cell<bool>,
    /// The addresses that must not have huge pages.
    pub(super) small_pages: RangeSet<u64>,
}

impl Memory {
    /// Another helper needs the core.
    pub fn rest(&self) {
        self.helper.stop_spinning();
    }

    pub fn regions(&self) -> &RegionMap {
        &self.regions
    }

    pub fn helper(&self) -> &Helper {
        &self.helper
    }

    pub fn shared(&self) -> &Shared {
        self.helper.shared()
    }

    pub fn usage(&self) -> Usage {
        self.helper.usage()
    }

    /// Has blocks relay the instruction at `rip` from now on.
    pub fn relay(&self, rip: u64) {
        self.host.cache.borrow_mut().relay(rip);
    }

    pub fn relays(&self, rip: u64) -> bool {
        self.host.cache.borrow().relays(rip)
    }

    /// Runs `change` on the cache and this space's view of it.
    pub(super) fn cached(
        &mut self,
        change: impl FnOnce(&mut CodeCache<Written>, &mut View<Written>),
    ) {
        change(&mut self.host.cache.borrow_mut(), &mut self.view);
    }

    /// The same, with the guest's code.
    pub(super) fn with_code<T>(
        &mut self,
        objects: &Objects,
        translate: impl FnOnce(&mut CodeCache<Written>, &mut View<Written>, &mut Code<'_>) -> T,
    ) -> Result<T, VmmError> {
        let Self { host, helper, regions, view, code_pages: pages, writable_once, guards, .. } =
            self;
        let mut code = Code {
            helper,
            regions,
            writable_once,
            objects,
            checks: host.setup.checks,
            plan: host.trace_plan.get().map(|plan| &**plan),
            pages,
            changed_pages: &mut self.changed_pages,
            guards,
            trusts_guards: false,
            last_read: Default::default(),
            error: None,
        };
        let result = translate(&mut host.cache.borrow_mut(), view, &mut code);
        code.error.map_or(Ok(result), Err)
    }

    pub fn map(&mut self, objects: &Objects, region: Region) -> Result<(), VmmError> {
        let range = mappable(region.range)?;
        if self.contents == Contents::TablesOnly {
            return self.forget(range).and_then(|()| self.enter_mapping(region));
        }
        let sharing = match region.backing {
            Backing::Anonymous => libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
            Backing::Private { .. } => libc::MAP_PRIVATE,
            Backing::Shared { .. } => libc::MAP_SHARED,
        };
        // Whether memory is promised must not depend on the machine that replays.
        let flags = arg(sharing | libc::MAP_FIXED | libc::MAP_NORESERVE);
        let source = self.source.take();
        if let Some((id, offset)) = region.object() {
            let object = objects.get(id)?;
            offset.checked_add(range.len()).ok_or(Invalid::Range(range))?;
            if object.is_shadow() && sharing == libc::MAP_SHARED {
                self.shadows.objects.insert(id, object.clone());
                self.prepare_alias(&region, object, source)?;
            }
            let protection = self.protection_of(&region);
            if self.defer(&region, object)? {
                self.insert(region);
                return Ok(());
            }
            if self.shows_already(&region, object) {
                self.change(libc::SYS_mprotect, range, &[protection])?;
                self.enter_mapping(region)?;
                return self.platform.mapped(&self.helper, &region);
            }
            self.files_may_shrink |= sharing == libc::MAP_PRIVATE && !object.is_fixed();
            self.forget(range)?;
            self.make_deferred()?;
            let arguments = [range.start.0, range.len(), protection, flags, u64::MAX, offset];
            let may_wait = sharing == libc::MAP_PRIVATE && self.may_change_soon(range);
            let map = |it: &[u64]| {
                let arguments = std::array::from_fn(|index| it[index]);
                let queued = may_wait.then(|| self.helper.map_from_arena(object, arguments));
                queued.flatten().unwrap_or_else(|| self.map_object(object, source, arguments))
            };
            self.helper.memory_call(libc::SYS_mmap, &arguments, map)?.map_err(VmmError::Refused)?;
            object.was_mapped.set(true);
        } else {
            self.change(
                libc::SYS_mmap,
                range,
                &[host_protection(region.protection), flags, u64::MAX, 0],
            )?;
        }
        self.enter_mapping(region)?;
        self.drop_unused_shadows()?;
        self.platform.mapped(&self.helper, &region)
    }

    /// Whether the region differs only in its protection from what is there, as when a loader maps the segments of a
    /// library over the whole of it. That needs no descriptor, and so no turn of its own.
    fn shows_already(&self, region: &Region, object: &Object) -> bool {
        let is_same = |old: Region| (old.range, old.backing) == (region.range, region.backing);
        object.is_fixed()
            && object.file_to_map(false).1 == object.file_to_map(region.protection.write).1
            && matches!(region.backing, Backing::Private { .. })
            && self.regions.within(region.range).next().is_some_and(is_same)
            && self.writable_once.within(region.range).next().is_none()
    }

    /// Makes a call of `mmap` that lacks its descriptor. A process loses its locks on a file when it closes
    /// any descriptor of that, so one of the host's is mapped from the guest's `source` or from another table.
    fn map_object(
        &self,
        object: &Object,
        source: Option<u64>,
        arguments @ [start, len, protection, flags, _, offset]: [u64; 6],
    ) -> Result<io::Result<u64>, VmmError> {
        let helper = &self.helper;
        let (file, is_hosts) = object.file_to_map(protection & arg(libc::PROT_WRITE) != 0);
        let lend = || helper.map_file(file.get()?.as_fd(), &[arguments]);
        match source {
            _ if !helper.is_real() || !is_hosts => lend(),
            Some(source) => helper.batch(&[Call::new(
                libc::SYS_mmap,
                &[start, len, protection, flags, source, offset],
            )]),
            None => helper.apart(lend),
        }
    }

    /// Has the mappings that show the original of an object show its copy, which has the same bytes.
    pub fn show_copy(&self, objects: &Objects, id: ObjectId) -> Result<(), VmmError> {
        let (file, flags) =
            (objects.get(id)?.file()?, libc::MAP_PRIVATE | libc::MAP_FIXED | libc::MAP_NORESERVE);
        for region in self.regions.of(id) {
            let Some((_, first)) = region.object() else { continue };
            let (range, protection) =
                (region.range.start.0..region.range.end.0, host_protection(region.protection));
            let copied =
                self.writable_once.within(region.range).map(|it| it.range.start.0..it.range.end.0);
            for Range { start, end } in RangeSet::from_iter(copied).gaps(&range) {
                let arguments =
                    [start, end - start, protection, arg(flags), 0, first + (start - range.start)];
                self.helper.map_file(file.as_fd(), &[arguments])?.doing("map a stored file")?;
            }
        }
        Ok(())
    }

    /// Enters a new mapping in the tables, in place of what was there.
    fn enter_mapping(&mut self, region: Region) -> Result<(), VmmError> {
        self.writable_once.remove(region.range);
        self.small_pages.remove(region.range.start.0..region.range.end.0);
        self.insert(region);
        self.rebind_checks(&[region])
    }

    /// If code has come or gone, the next check binds its symbols again.
    fn rebind_checks(&mut self, changed: &[Region]) -> Result<(), VmmError> {
        let is_code = |region: &Region| region.protection.execute && region.object().is_some();
        if changed.iter().any(is_code) && !self.regions.remove(GATE).is_empty() {
            self.change(libc::SYS_munmap, GATE, &[])?;
        }
        Ok(())
    }

    /// Maps part of the checks' zone, which starts with `bytes`.
    pub fn map_hidden(
        &mut self,
        range: AddrRange,
        protection: Protection,
        bytes: &[u8],
    ) -> Result<(), VmmError> {
        if range.intersection(ZONE) != range || bytes.len() as u64 > range.len() {
            return Err(Invalid::Range(range).into());
        }
        let flags =
            arg(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE);
        self.change(
            libc::SYS_mmap,
            range,
            &[host_protection(Protection::READ_WRITE), flags, u64::MAX, 0],
        )?;
        whole(range.start, self.helper.write(range.start.0, bytes)?, bytes.len())?;
        self.change(libc::SYS_mprotect, range, &[host_protection(protection)])?;
        self.regions.insert(Region { range, protection, backing: Backing::Anonymous });
        Ok(())
    }

    pub fn unmap(&mut self, range: AddrRange) -> Result<(), VmmError> {
        for part in self.occupied_parts(range)? {
            if !self.cancel_deferred(part) {
                self.change(libc::SYS_munmap, part, &[])?;
            }
            let removed = self.regions.remove(part);
            self.rebind_checks(&removed)?;
            self.writable_once.remove(part);
            self.small_pages.remove(part.start.0..part.end.0);
        }
        self.drop_unused_shadows()
    }

    pub fn protect(&mut self, range: AddrRange, protection: Protection) -> Result<(), VmmError> {
        let before = self.covering(range)?;
        if before.iter().all(|region| region.protection == protection) {
            return Ok(());
        }
        let after = Vec::from_iter(before.iter().map(|&region| Region { protection, ..region }));
        for region in &after {
            if let Some((_, object, _)) = self.shadow_of(region) {
                self.prepare_alias(region, &object.clone(), None)?;
            }
        }
        let set = |memory: &mut Self, regions: &[Region]| {
            let wanted =
                Vec::from_iter(regions.iter().map(|it| (it.range, memory.protection_of(it))));
            wanted.chunk_by(|first, second| first.1 == second.1).try_for_each(|run| {
                let range = AddrRange { end: run[run.len() - 1].0.end, ..run[0].0 };
                memory.change(libc::SYS_mprotect, range, &[run[0].1])
            })
        };
        if let Err(error) = set(self, &after) {
            // mprotect stops where it fails, so put back what it did change.
            return set(self, &before).and(Err(error));
        }
        after.into_iter().for_each(|region| self.insert(region));
        Ok(())
    }

    pub fn move_to(&mut self, range: AddrRange, to: UserAddr) -> Result<(), VmmError> {
        let destination = mappable(AddrRange::at(to, range.len()).ok_or(Invalid::Range(range))?)?;
        let moved = self.covering(range)?;
        if range.overlaps(destination) {
            return Err(Invalid::Range(destination).into());
        }
        self.forget(destination)?;
        let small = self.small_pages_in(range);
        self.small_pages.remove(range.start.0..range.end.0);
        self.small_pages.remove(destination.start.0..destination.end.0);
        let carried = |addr: UserAddr| addr.0 - range.start.0 + to.0;
        self.small_pages.extend(small.iter().map(|part| carried(part.start)..carried(part.end)));
        for region in moved {
            let start = carried(region.range.start);
            self.remap(region.range, start)?;
            let written = !self.writable_once.remove(region.range).is_empty();
            self.regions.remove(region.range);
            let range = AddrRange::new(start, start + region.range.len());
            self.insert(Region { range, ..region });
            if written {
                self.note_writable(range);
            }
        }
        self.drop_unused_shadows()
    }

    /// Linux moves one of its own mappings at a time, and may have split what is one region to us.
    fn remap(&mut self, range: AddrRange, to: u64) -> Result<(), VmmError> {
        let flags = arg(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED);
        match self.change(libc::SYS_mremap, range, &[range.len(), flags, to]) {
            Err(VmmError::Refused(error))
                if error.raw_os_error() == Some(libc::EFAULT) && range.len() > PAGE_SIZE =>
            {
                let half = range.len() / 2 / PAGE_SIZE * PAGE_SIZE;
                self.remap(AddrRange::new(range.start.0, range.start.0 + half), to)?;
                self.remap(AddrRange::new(range.start.0 + half, range.end.0), to + half)
            }
            // Part of the range may have moved, so this is past undoing.
            Err(VmmError::Refused(source)) => {
                Err(VmmError::Host { action: "move a mapping", source })
            }
            result => result,
        }
    }

    pub fn discard(&mut self, range: AddrRange) -> Result<(), VmmError> {
        self.occupied_parts(range)?;
        for region in self.regions.within(range).collect::<Vec<Region>>() {
            self.change(libc::SYS_madvise, region.range, &[arg(libc::MADV_DONTNEED)])?;
        }
        Ok(())
    }

    /// The range may have holes.
    pub fn advise_huge_pages(&mut self, range: AddrRange, wanted: bool) -> Result<(), VmmError> {
        self.occupied_parts(range)?;
        let advice = arg(if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE });
        for Region { range, .. } in self.regions.within(range).collect::<Vec<_>>() {
            match wanted {
                true => self.small_pages.remove(range.start.0..range.end.0),
                false => self.small_pages.insert(range.start.0..range.end.0),
            }
            if self.contents == Contents::Real {
                // A host that has no huge pages refuses the advice.
                let _ = self
                    .helper
                    .syscall(libc::SYS_madvise, &[range.start.0, range.len(), advice])?;
            }
        }
        Ok(())
    }

    /// The parts of `range` that must not have huge pages.
    pub fn small_pages_in(&self, range: AddrRange) -> Vec<AddrRange> {
        let parts = self.small_pages.overlapping(range.start.0..range.end.0);
        parts.map(|part| AddrRange::new(part.start, part.end).intersection(range)).collect()
    }

    /// Whether a store, even of what is there already, can keep a page from following its object.
    pub fn may_copy_changeable_pages(&self) -> bool {
        self.may_copy_changeable_pages
    }

    /// Each of the program's regions, with the runs of its pages that may no longer be as they were mapped.
    pub fn written_runs(&self) -> Result<Vec<(Region, Runs)>, VmmError> {
        self.written_runs_in(self.regions.iter().filter(|region| !region.range.overlaps(ZONE)))
    }

    pub fn written_runs_in(
        &self,
        regions: impl Iterator<Item = Region>,
    ) -> Result<Vec<(Region, Runs)>, VmmError> {
        self.scan_for_writes(regions, Scan::Exact)
    }

    pub fn scan_for_writes(
        &self,
        regions: impl Iterator<Item = Region>,
        scan: Scan,
    ) -> Result<Vec<(Region, Runs)>, VmmError> {
        /// Some hosts take time for each page of a range that is scanned later.
        const LONGEST_UNSCANNED: u64 = 64 << 30;
        let private = self.helper.private_pages()?;
        let runs = |Region { range, backing, protection }| match backing {
            Backing::Anonymous
                if scan == Scan::Coarse && protection.write && range.len() <= LONGEST_UNSCANNED =>
            {
                Ok(Vec::from_iter(Some(range.start.0..range.end.0)))
            }
            Backing::Shared { .. } => Ok(Vec::new()),
            _ if self.writable_once.within(range).next().is_none() => Ok(Vec::new()),
            _ => private.within(range.start.0..range.end.0),
        };
        regions.map(|region| Ok((region, runs(region)?))).collect()
    }

    /// Makes a system call whose first arguments are `range`, and which may change what is there.
    fn change(&mut self, number: i64, range: AddrRange, rest: &[u64]) -> Result<(), VmmError> {
        self.forget(range)?;
        if self.contents == Contents::TablesOnly {
            return Ok(());
        }
        self.make_deferred()?;
        let arguments = [&[range.start.0, range.len()], rest].concat();
        let made = match number != libc::SYS_mremap && self.may_change_soon(range) {
            true => self
                .helper
                .memory_call(number, &arguments, |it| self.helper.change_soon(number, it)),
            false => self.helper.syscall(number, &arguments),
        };
        made?.map(drop).map_err(VmmError::Refused)
    }

    /// See [`Helper::change_soon`].
    fn may_change_soon(&self, range: AddrRange) -> bool {
        let is_private = |it: Region| !matches!(it.backing, Backing::Shared { .. });
        self.regions.count() < FEW_REGIONS && self.regions.within(range).all(is_private)
    }

    /// What is in `range` is about to change.
    fn forget(&mut self, range: AddrRange) -> Result<(), VmmError> {
        self.unguard(range)?;
        self.guards.forget(range);
        self.forget_executable(range)?;
        self.changed_pages.extract_if(range.start.0..range.end.0, |_| true).for_each(drop);
        self.make_way(range)?;
        self.close_windows(range);
        self.read_pages = ReadPages::default();
        self.forget_code(range);
        Ok(())
    }

    pub(super) fn forget_code(&mut self, range: AddrRange) {
        self.forget_sites(range);
        self.cached(|cache, view| cache.invalidate(view, range.start.0..range.end.0));
        self.code_pages.extract_if(range.start.0..range.end.0, |_, _| true).for_each(drop);
    }

    fn insert(&mut self, region: Region) {
        self.regions.insert(region);
        if region.protection.write {
            self.note_writable(region.range);
            let is_private = matches!(region.backing, Backing::Private { .. });
            self.may_copy_changeable_pages |= is_private && self.files_may_shrink;
        }
    }

    fn note_writable(&mut self, range: AddrRange) {
        self.writable_once.insert(Region {
            range,
            protection: Protection::READ_WRITE,
            backing: Backing::Anonymous,
        });
    }

    fn covering(&self, range: AddrRange) -> Result<Vec<Region>, Invalid> {
        let covered = self.regions.covers(mappable(range)?);
        covered.then(|| self.regions.within(range).collect()).ok_or(Invalid::NotMapped(range))
    }

    /// The parts of `range` on either side of our own addresses that hold a mapping.
    fn occupied_parts(&self, range: AddrRange) -> Result<Vec<AddrRange>, Invalid> {
        let parts = usable_parts(range)
            .into_iter()
            .filter(|&part| self.regions.within(part).next().is_some());
        is_page_aligned(range).then(|| parts.collect()).ok_or(Invalid::Range(range))
    }
}

fn mappable(range: AddrRange) -> Result<AddrRange, Invalid> {
    if is_mappable(range) { Ok(range) } else { Err(Invalid::Range(range)) }
}

/// Only [direct execution](super::direct) makes a page executable.
pub(super) fn host_protection(protection: Protection) -> u64 {
    arg(match protection {
        Protection { write: true, .. } => libc::PROT_READ | libc::PROT_WRITE,
        Protection::NONE => libc::PROT_NONE,
        _ => libc::PROT_READ,
    })
}
