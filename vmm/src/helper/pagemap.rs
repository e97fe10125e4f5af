//! Finding the pages of a helper's private mappings that may have been written, in memory or in swap.
//!
//! See Documentation/admin-guide/mm/pagemap.rst in Linux.

#![allow(unsafe_code)] // an ioctl that has no safe wrapper

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use hindsight_replay_log::PAGE_SIZE;
use zerocopy::IntoBytes;

use super::usage::occupied_mappings;
use super::{Helper, arg};
use crate::error::{Doing, VmmError};
use crate::index;

const ACTION: &str = "read a helper's page map";
/// Reading the entries of a range this long takes about as long as narrowing it down.
const LONGEST_READ: u64 = 1 << 30;
/// Into how many pieces a longer one is cut, and how many such are cut at a time.
const PIECES: u64 = 64;
const MOST_AT_ONCE: usize = 16;
const HUGE_PAGE_SIZE: u64 = 2 << 20;

// The bits of an entry.
const EXCLUSIVE: u64 = 1 << 56;
const FILE: u64 = 1 << 61;
const SWAPPED: u64 = 1 << 62;
const PRESENT: u64 = 1 << 63;

pub struct PrivatePages<'a> {
    helper: &'a Helper,
    pagemap: PageMap,
}

/// That of a process. Any thread can use it.
pub struct PageMap(pub(super) File);

impl PageMap {
    /// As [`PrivatePages::within`], but without the ioctl it takes time for each page of the range.
    pub fn within(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        self.scan(range.clone())
            .or_else(|_| self.read_entries(range, |entry| entry & (PRESENT | SWAPPED) != 0))
    }

    fn scan(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        const PAGEMAP_SCAN: u32 = 0xc060_6610;
        const IS_FILE: u64 = 1 << 2;
        const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
        const SHARED_ZEROS: u64 = 1 << 5;
        let (mut runs, mut found, mut start) = (Vec::new(), [[0u64; 3]; 256], range.start);
        while start < range.end {
            let (vector, unwanted) =
                (found.as_mut_ptr().expose_provenance() as u64, IS_FILE | SHARED_ZEROS);
            let mut request: [u64; 12] = [
                96,
                0,
                start,
                range.end,
                0,
                vector,
                found.len() as u64,
                0,
                unwanted,
                unwanted,
                PRESENT_OR_SWAPPED,
                0,
            ];
            // SAFETY: `request` is a `struct pm_scan_arg`, and `found` has the room that it states.
            let count = unsafe {
                libc::ioctl(self.0.as_raw_fd(), PAGEMAP_SCAN.into(), request.as_mut_ptr())
            };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            runs.extend(found[..count].iter().map(|&[start, end, _]| start..end));
            start = if count < found.len() { range.end } else { found[count - 1][1] };
        }
        Ok(runs)
    }

    fn read_entries(
        &self,
        range: Range<u64>,
        is_wanted: impl Fn(u64) -> bool,
    ) -> io::Result<Vec<Range<u64>>> {
        const BATCH: u64 = 1 << 15;
        let mut runs: Vec<Range<u64>> = Vec::new();
        for start in range.clone().step_by(index(BATCH * PAGE_SIZE)) {
            let mut entries = vec![0u64; index(BATCH.min((range.end - start) / PAGE_SIZE))];
            self.0.read_exact_at(entries.as_mut_bytes(), start / PAGE_SIZE * 8)?;
            for (page, entry) in (start..).step_by(index(PAGE_SIZE)).zip(entries) {
                match runs.last_mut() {
                    _ if entry & FILE != 0 || !is_wanted(entry) => {}
                    Some(run) if run.end == page => run.end += PAGE_SIZE,
                    _ => runs.push(page..page + PAGE_SIZE),
                }
            }
        }
        Ok(runs)
    }
}

impl Helper {
    pub fn private_pages(&self) -> Result<PrivatePages<'_>, VmmError> {
        self.settle(0..u64::MAX)?;
        Ok(PrivatePages { helper: self, pagemap: PageMap(self.proc_file("pagemap")?) })
    }

    /// About how many such pages it has in memory. It costs nothing for each.
    pub fn private_page_count(&self) -> Result<u64, VmmError> {
        let text = io::read_to_string(self.proc_file("statm")?).doing(ACTION)?;
        let field =
            |index| text.split(' ').nth(index).and_then(|it| it.parse::<u64>().ok()).unwrap_or(0);
        Ok(field(1).saturating_sub(field(2)))
    }
}

impl PrivatePages<'_> {
    /// Runs of such pages in `range`, in order.
    pub fn within(&self, range: Range<u64>) -> Result<Vec<Range<u64>>, VmmError> {
        // Linux has had the ioctl, which skips what was never touched, since 6.7.
        self.pagemap.scan(range.clone()).or_else(|_| self.search(range))
    }

    /// Without the ioctl each page has an entry to read, and a sanitizer maps billions.
    fn search(&self, range: Range<u64>) -> Result<Vec<Range<u64>>, VmmError> {
        let (mut waiting, mut runs) = (vec![range], Vec::new());
        while !waiting.is_empty() {
            for short in waiting.extract_if(.., |it| it.end - it.start <= LONGEST_READ) {
                runs.extend(
                    self.pagemap
                        .read_entries(short, |entry| entry & (PRESENT | SWAPPED) != 0)
                        .doing(ACTION)?,
                );
            }
            let long = waiting.split_off(waiting.len().saturating_sub(MOST_AT_ONCE));
            waiting.extend(self.occupied_pieces(&long)?);
        }
        runs.sort_by_key(|run| run.start);
        Ok(runs)
    }

    /// Cuts the ranges into pieces, and gives those that may hold a private page.
    ///
    /// `smaps` skips empty page tables, but counts by mapping. So advice that changes nothing else makes
    /// each piece a mapping for a moment. Where the host refuses, neighbours are just counted together.
    fn occupied_pieces(&self, ranges: &[Range<u64>]) -> Result<Vec<Range<u64>>, VmmError> {
        if ranges.is_empty() {
            return Ok(Vec::new());
        }
        let advise = |range: &Range<u64>, advice: i32| {
            let arguments = [range.start, range.end - range.start, arg(advice)];
            self.helper.syscall(libc::SYS_madvise, &arguments).map(drop)
        };
        let mut pieces = Vec::new();
        for range in ranges {
            let len = ((range.end - range.start) / PIECES).next_multiple_of(HUGE_PAGE_SIZE);
            let cuts = (range.start - range.start % HUGE_PAGE_SIZE..range.end).step_by(index(len));
            pieces.extend(cuts.map(|cut| cut.max(range.start)..(cut + len).min(range.end)));
        }
        pieces.iter().step_by(2).try_for_each(|piece| advise(piece, libc::MADV_DONTDUMP))?;
        let occupied = occupied_mappings(self.helper.proc_file("smaps")?).doing(ACTION)?;
        ranges.iter().try_for_each(|range| advise(range, libc::MADV_DODUMP))?;
        pieces.retain(|piece| occupied.overlaps(piece));
        Ok(pieces)
    }

    /// Runs of those in `range` that another process has too.
    pub fn shared_within(&self, range: Range<u64>) -> Result<Vec<Range<u64>>, VmmError> {
        let runs =
            if range.end - range.start <= LONGEST_READ { vec![range] } else { self.within(range)? };
        let is_shared = |entry| entry & (PRESENT | EXCLUSIVE) == PRESENT;
        let found =
            runs.into_iter().map(|run| self.pagemap.read_entries(run, is_shared).doing(ACTION));
        Ok(found.collect::<Result<Vec<_>, _>>()?.concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::helper::HelperPool;

    #[test]
    fn both_ways_of_reading_the_page_map_find_the_written_pages() {
        let helper = Helper::spawn(&HelperPool::new(false).unwrap()).unwrap();
        let (start, len) = (0x100_0000, 16 << 40);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
        helper.require("map", libc::SYS_mmap, &[start, len, 3, arg(flags), u64::MAX, 0]).unwrap();
        helper.syscall(libc::SYS_madvise, &[start, len, arg(libc::MADV_NOHUGEPAGE)]).unwrap().ok();
        let near = (0..600).map(|n| start + 3 * n * PAGE_SIZE);
        let far = (1..40).map(|n| start + n * ((400 << 30) + PAGE_SIZE));
        let written: Vec<_> = near.chain(far).map(|at| at..at + PAGE_SIZE).collect();
        for page in &written {
            assert_eq!(helper.write(page.start, &[1]).unwrap(), 1);
        }
        let pages = helper.private_pages().unwrap();
        assert_eq!(pages.within(start..start + len).unwrap(), written);
        assert_eq!(pages.search(start..start + len).unwrap(), written);
    }
}
