//! The bytes of a regular file.
//!
//! Changed pages lie in memory over the host's file, which is only ever read. A file that is mapped
//! moves into a memory file of the host's, because a mapping needs a descriptor.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;

use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;
use rustix::fs::{MemfdFlags, Mode, OFlags, memfd_create};

use crate::convert::index;

const PAGE_LEN: usize = 4096;
const PAGE: u64 = PAGE_LEN as u64;
/// What guests can write in all, in pages: 4 GiB.
pub const DISK_PAGES: u64 = 1 << 20;
/// As on ext4.
pub const LONGEST_FILE: u64 = 1 << 44;

/// The number of pages that all files hold in memory.
pub type Usage = Rc<Cell<u64>>;

pub struct Data {
    len: u64,
    /// The host's file, and how much of it still shows.
    base: Option<(PathBuf, u64)>,
    pages: BTreeMap<u64, Box<[u8; PAGE_LEN]>>,
    /// If this is set, it holds all the bytes.
    mapped: Option<File>,
    is_changed: bool,
    usage: Usage,
}

impl Data {
    pub fn empty(usage: &Usage) -> Self {
        let (pages, usage) = (BTreeMap::new(), Rc::clone(usage));
        Self { len: 0, base: None, pages, mapped: None, is_changed: false, usage }
    }

    pub fn over(path: PathBuf, len: u64, usage: &Usage) -> Self {
        let mut data = Self::empty(usage);
        (data.len, data.base) = (len, Some((path, len)));
        data
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    pub fn has_been_written(&self) -> bool {
        self.is_changed && self.len != 0
    }

    /// Whether it is the host's file of this path, unchanged.
    pub fn is_hosts(&self, path: &[u8]) -> bool {
        let is_there = |(base, _): &(PathBuf, u64)| base.as_os_str().as_encoded_bytes() == path;
        !self.is_changed && self.base.as_ref().is_some_and(is_there)
    }

    /// Whether the host lets its file be read.
    pub fn check_readable(&self) -> ErrnoResult<()> {
        self.open_base().map(drop)
    }

    fn open_base(&self) -> ErrnoResult<Option<File>> {
        let Some((path, _)) = &self.base else { return Ok(None) };
        // It may have been replaced by a FIFO, or by a link to a terminal.
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOFOLLOW;
        Ok(Some(rustix::fs::open(path, flags, Mode::empty())?.into()))
    }

    pub fn read(&self, offset: u64, buf: &mut [u8]) -> ErrnoResult<usize> {
        let len = buf.len().min(index(self.len.saturating_sub(offset)));
        if len == 0 {
            return Ok(0);
        }
        let (buf, end) = (&mut buf[..len], offset + len as u64);
        if let Some(file) = &self.mapped {
            file.read_exact_at(buf, offset)?;
            return Ok(len);
        }
        let shown = self.base.as_ref().map_or(0, |&(_, shown)| shown.saturating_sub(offset));
        let (from_base, past_base) = buf.split_at_mut(len.min(index(shown)));
        past_base.fill(0);
        if !from_base.is_empty()
            && let Some(file) = self.open_base()?
        {
            file.read_exact_at(from_base, offset)?;
        }
        for (&number, page) in self.pages.range(offset / PAGE..end.div_ceil(PAGE)) {
            let (from, to) = (offset.max(number * PAGE), end.min((number + 1) * PAGE));
            let part = &page[index(from % PAGE)..][..index(to - from)];
            buf[index(from - offset)..index(to - offset)].copy_from_slice(part);
        }
        Ok(len)
    }

    /// The first byte from `offset` on that may not be zero.
    pub fn next_filled(&self, offset: u64) -> Option<u64> {
        match (&self.mapped, &self.base) {
            (Some(file), _) => rustix::fs::seek(file, rustix::fs::SeekFrom::Data(offset)).ok(),
            (_, Some((_, shown))) if offset < *shown => Some(offset),
            _ => self
                .pages
                .range(offset / PAGE..)
                .next()
                .map(|(number, _)| offset.max(number * PAGE)),
        }
    }

    /// Up to `len` bytes.
    pub fn copy(&self, offset: u64, len: u64) -> ErrnoResult<Vec<u8>> {
        let mut bytes = vec![0; index(len.min(self.len.saturating_sub(offset)))];
        self.read(offset, &mut bytes)?;
        Ok(bytes)
    }

    /// Writes all of the bytes, or none.
    pub fn write(&mut self, offset: u64, bytes: &[u8]) -> ErrnoResult<()> {
        if bytes.is_empty() {
            return Ok(());
        }
        let end = offset.checked_add(bytes.len() as u64).filter(|&end| end <= LONGEST_FILE);
        let end = end.ok_or(Errno::EFBIG)?;
        match &self.mapped {
            Some(file) => file.write_all_at(bytes, offset)?,
            None => self.write_pages(offset, end, bytes)?,
        }
        (self.len, self.is_changed) = (self.len.max(end), true);
        Ok(())
    }

    fn write_pages(&mut self, offset: u64, end: u64, bytes: &[u8]) -> ErrnoResult<()> {
        let numbers = offset / PAGE..end.div_ceil(PAGE);
        let missing: Vec<_> = numbers.clone().filter(|it| !self.pages.contains_key(it)).collect();
        if self.usage.get() + missing.len() as u64 > DISK_PAGES {
            return Err(Errno::ENOSPC);
        }
        for number in missing {
            let mut page = Box::new([0; PAGE_LEN]);
            self.read(number * PAGE, &mut *page)?;
            self.pages.insert(number, page);
            self.usage.update(|pages| pages + 1);
        }
        for (&number, page) in self.pages.range_mut(numbers) {
            let (from, to) = (offset.max(number * PAGE), end.min((number + 1) * PAGE));
            let part = &bytes[index(from - offset)..index(to - offset)];
            page[index(from % PAGE)..][..part.len()].copy_from_slice(part);
        }
        Ok(())
    }

    pub fn resize(&mut self, len: u64) -> ErrnoResult<()> {
        if len > LONGEST_FILE {
            return Err(Errno::EFBIG);
        }
        if let Some(file) = &self.mapped {
            file.set_len(len)?;
        }
        self.base = self.base.take().map(|(path, shown)| (path, shown.min(len)));
        self.drop_pages_from(len.div_ceil(PAGE));
        if let Some(page) = self.pages.get_mut(&(len / PAGE)) {
            page[index(len % PAGE)..].fill(0);
        }
        (self.len, self.is_changed) = (len, true);
        Ok(())
    }

    fn drop_pages_from(&mut self, number: u64) {
        let dropped = self.pages.split_off(&number).len() as u64;
        self.usage.update(|pages| pages - dropped);
    }

    /// A descriptor with the present content. If `shared`, it stays the file itself.
    pub fn descriptor(&mut self, shared: bool) -> ErrnoResult<File> {
        if let Some(file) = &self.mapped {
            return Ok(file.try_clone()?);
        }
        if !shared
            && !self.is_changed
            && let Some(file) = self.open_base()?
        {
            return Ok(file);
        }
        let mut file = File::from(memfd_create("hindsight-model", MemfdFlags::CLOEXEC)?);
        if let (Some(base), Some((_, shown))) = (self.open_base()?, &self.base) {
            std::io::copy(&mut std::io::Read::take(base, *shown), &mut file)?;
        }
        for (&number, page) in &self.pages {
            file.write_all_at(&**page, number * PAGE)?;
        }
        file.set_len(self.len)?;
        let copy = file.try_clone()?;
        self.adopt(file, self.len);
        Ok(copy)
    }

    /// From now on the file is the content.
    pub fn adopt(&mut self, file: File, len: u64) {
        self.drop_pages_from(0);
        (self.base, self.mapped, self.len) = (None, Some(file), len);
    }
}

impl Drop for Data {
    fn drop(&mut self) {
        self.drop_pages_from(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_changes_match_a_plain_vector_and_spare_the_host() {
        let path = std::env::current_exe().unwrap();
        let mut original = vec![0; 20_000];
        File::open(&path).unwrap().read_exact_at(&mut original, 0).unwrap();
        for seed in 0..20 {
            let (usage, mut random) = (Usage::default(), fastrand::Rng::with_seed(seed));
            let (mut data, mut plain) =
                (Data::over(path.clone(), 20_000, &usage), original.clone());
            for step in 0..40 {
                let (offset, len) = (random.usize(..30_000), random.usize(1..9000));
                match random.u8(..20) {
                    0 => drop(data.descriptor(true).unwrap()),
                    1..6 => {
                        data.resize(offset as u64).unwrap();
                        plain.resize(offset, 0);
                    }
                    _ => {
                        data.write(offset as u64, &vec![step; len]).unwrap();
                        plain.resize(plain.len().max(offset + len), 0);
                        plain[offset..offset + len].fill(step);
                    }
                }
                assert!(data.copy(0, u64::MAX).unwrap() == plain, "seed {seed}, step {step}");
            }
            drop(data);
            assert_eq!(usage.get(), 0);
        }
        assert!(Data::over(path, 20_000, &Usage::default()).copy(0, 20_000).unwrap() == original);
    }
}
