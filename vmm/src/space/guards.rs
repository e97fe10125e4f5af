//! Hot code in writable memory, which is guarded by write protection in place of checks.
//!
//! Such code starts out comparing its source bytes as it runs, and reports now and then where it is.
//! A private page that reports often enough is made read-only in the helper and translated again with
//! no checks. The first write to it, by the guest or by us, undoes that, and doubles the wait.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_replay_log::{AddrRange, PAGE_SIZE, UserAddr};

use super::Memory;
use crate::error::VmmError;
use crate::helper::{Helper, arg};

/// Each splits a mapping of the helper's in three, and Linux allows about 65,000.
const MOST_GUARDED: usize = 4096;
const MOST_DOUBLINGS: u32 = 10;
/// How many blocks check their source between two that report it.
const CHECKS_PER_REPORT: u64 = 1 << 13;

#[derive(Clone, Copy, Default)]
struct Page {
    is_guarded: bool,
    reports: u32,
    writes: u32,
}

#[derive(Clone, Default)]
pub struct Guards {
    pages: BTreeMap<u64, Page>,
    guarded: usize,
}

fn page_of(address: u64) -> u64 {
    address - address % PAGE_SIZE
}

/// Says whether the host has done it.
fn write_protect(helper: &Helper, page: u64) -> Result<bool, VmmError> {
    Ok(helper.syscall(libc::SYS_mprotect, &[page, PAGE_SIZE, arg(libc::PROT_READ)])?.is_ok())
}

impl Guards {
    pub fn covers(&self, address: u64) -> bool {
        self.pages.get(&page_of(address)).is_some_and(|page| page.is_guarded)
    }

    /// How many of the `len` bytes from `address` are guarded.
    pub fn reach(&self, address: u64, len: u64) -> u64 {
        let pages = (page_of(address)..address + len).step_by(crate::index(PAGE_SIZE));
        pages
            .into_iter()
            .find(|&page| !self.covers(page))
            .map_or(len, |page| page.saturating_sub(address))
    }

    /// The pages in `range` that the helper cannot write for our sake.
    pub fn protected(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        let guarded = self.pages.range(range).filter(|(_, page)| page.is_guarded);
        guarded.map(|(&start, _)| start)
    }

    /// What is mapped in `range` next has a clean record.
    pub fn forget(&mut self, range: AddrRange) {
        self.pages.extract_if(range.start.0..range.end.0, |_, _| true).for_each(drop);
    }

    pub fn is_empty(&self) -> bool {
        self.guarded == 0
    }
}

impl Memory {
    pub(super) fn restart_checks(&self) {
        self.shared().slots().comparisons_left.set(CHECKS_PER_REPORT);
    }

    /// Code at `address`, in private and writable memory, has run for a while.
    pub(super) fn note_hot(&mut self, address: u64) -> Result<(), VmmError> {
        self.restart_checks();
        let start = page_of(address);
        let page = self.guards.pages.entry(start).or_default();
        page.reports += 1;
        let is_due = !page.is_guarded && page.reports >= 1 << page.writes.min(MOST_DOUBLINGS);
        let is_writable =
            self.regions.find(UserAddr(start)).is_some_and(|region| region.protection.write);
        if is_due
            && is_writable
            && self.guards.guarded < MOST_GUARDED
            && write_protect(&self.helper, start)?
        {
            page.is_guarded = true;
            self.guards.guarded += 1;
            self.close_windows(AddrRange::new(start, start + PAGE_SIZE));
            self.forget_code(AddrRange::new(start, start + PAGE_SIZE));
        }
        Ok(())
    }

    /// Makes the pages that `range` touches writable again. Says whether one was not.
    pub(super) fn unguard(&mut self, range: AddrRange) -> Result<bool, VmmError> {
        if self.guards.is_empty() || range.is_empty() {
            return Ok(false);
        }
        let pages = page_of(range.start.0)..range.end.0;
        let touched = self.guards.pages.range_mut(pages);
        let mut starts = Vec::new();
        for (&start, page) in touched.filter(|(_, page)| page.is_guarded) {
            *page = Page { is_guarded: false, reports: 0, writes: page.writes + 1 };
            starts.push(start);
        }
        for &start in &starts {
            self.guards.guarded -= 1;
            self.forget_code(AddrRange::new(start, start + PAGE_SIZE));
        }
        for &start in &starts {
            let arguments = [start, PAGE_SIZE, arg(libc::PROT_READ | libc::PROT_WRITE)];
            self.helper.require("make a page writable again", libc::SYS_mprotect, &arguments)?;
        }
        Ok(!starts.is_empty())
    }
}
