//! Reaching into a helper's memory from the VMM.

#![allow(unsafe_code)] // host calls that have no safe wrapper

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use hindsight_replay_log::PAGE_SIZE;
use zerocopy::IntoBytes;

use super::Helper;
use crate::error::{Doing, VmmError};
use crate::index;

/// Less than the most that one call moves.
const MOST: usize = 1 << 30;

impl Helper {
    /// Reads up to the first page that the helper itself could not read.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        let (pid, len) = (self.pid.as_raw_nonzero().get(), bytes.len());
        self.settle(address..address.saturating_add(len as u64))?;
        transfer(address, len, |done, remote| {
            let local = libc::iovec {
                iov_base: bytes[done..].as_mut_ptr().cast(),
                iov_len: remote.iov_len,
            };
            // SAFETY: `local` lies in `bytes`, and the kernel checks the other process's side.
            unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) }
        })
    }

    /// Writes up to the first page that the helper itself could not write.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<usize, VmmError> {
        self.settle(address..address.saturating_add(bytes.len() as u64))?;
        transfer(address, bytes.len(), |done, remote| {
            let local = libc::iovec {
                iov_base: bytes[done..].as_ptr().cast_mut().cast(),
                iov_len: remote.iov_len,
            };
            // SAFETY: `local` lies in `bytes` and is only read; the kernel checks the other side.
            unsafe {
                libc::process_vm_writev(self.pid.as_raw_nonzero().get(), &local, 1, &remote, 1, 0)
            }
        })
    }

    /// The bytes of anonymous memory that it holds, with shared pages divided among their sharers.
    pub fn footprint(&self) -> u64 {
        let path = format!("/proc/{}/smaps_rollup", self.pid.as_raw_nonzero());
        let text = std::fs::read_to_string(path).unwrap_or_default();
        let kibibytes = |name: &str| -> Option<u64> {
            text.lines()
                .find_map(|line| line.strip_prefix(name))?
                .split_whitespace()
                .next()?
                .parse()
                .ok()
        };
        (kibibytes("Pss_Anon:").unwrap_or(0) + kibibytes("SwapPss:").unwrap_or(0)) << 10
    }

    pub fn private_pages(&self) -> Result<PrivatePages, VmmError> {
        self.settle(0..u64::MAX)?;
        let file = File::open(format!("/proc/{}/pagemap", self.pid.as_raw_nonzero()));
        Ok(PrivatePages { pagemap: file.doing("open a helper's page map")? })
    }
}

fn transfer(
    address: u64,
    len: usize,
    mut call: impl FnMut(usize, libc::iovec) -> isize,
) -> Result<usize, VmmError> {
    let mut done = 0;
    while done < len {
        let iov_base = std::ptr::without_provenance_mut(index(address) + done);
        match usize::try_from(call(done, libc::iovec { iov_base, iov_len: MOST.min(len - done) })) {
            Ok(moved) => done += moved,
            Err(_) => match io::Error::last_os_error() {
                error if error.raw_os_error() == Some(libc::EFAULT) => break,
                error if error.raw_os_error() == Some(libc::ESRCH) => {
                    return Err(VmmError::HelperDied);
                }
                error => {
                    return Err(error)
                        .doing("reach the guest's memory (see kernel.yama.ptrace_scope)");
                }
            },
        }
    }
    Ok(done)
}

/// Finds the pages of private mappings that may have been written, in memory or in swap.
///
/// See Documentation/admin-guide/mm/pagemap.rst in Linux.
pub struct PrivatePages {
    pagemap: File,
}

impl PrivatePages {
    /// Runs of such pages in `range`, in order.
    pub fn within(&self, range: Range<u64>) -> Result<Vec<Range<u64>>, VmmError> {
        // Linux has had the ioctl, which skips what was never touched, since 6.7.
        self.scan(range.clone())
            .or_else(|_| self.read_entries(range))
            .doing("read a helper's page map")
    }

    fn scan(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        const PAGEMAP_SCAN: u32 = 0xc060_6610;
        const FILE: u64 = 1 << 2;
        const PRESENT_OR_SWAPPED: u64 = 1 << 3 | 1 << 4;
        const SHARED_ZEROS: u64 = 1 << 5;
        let (mut runs, mut found, mut start) = (Vec::new(), [[0u64; 3]; 256], range.start);
        while start < range.end {
            let (vector, unwanted) =
                (found.as_mut_ptr().expose_provenance() as u64, FILE | SHARED_ZEROS);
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
                libc::ioctl(self.pagemap.as_raw_fd(), PAGEMAP_SCAN.into(), request.as_mut_ptr())
            };
            let count = usize::try_from(count).map_err(|_| io::Error::last_os_error())?;
            runs.extend(found[..count].iter().map(|&[start, end, _]| start..end));
            start = if count < found.len() { range.end } else { found[count - 1][1] };
        }
        Ok(runs)
    }

    fn read_entries(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        const FILE: u64 = 1 << 61;
        const PRESENT_OR_SWAPPED: u64 = 3 << 62;
        const BATCH: u64 = 1 << 15;
        let mut runs: Vec<Range<u64>> = Vec::new();
        for start in range.clone().step_by(index(BATCH * PAGE_SIZE)) {
            let mut entries = vec![0u64; index(BATCH.min((range.end - start) / PAGE_SIZE))];
            self.pagemap.read_exact_at(entries.as_mut_bytes(), start / PAGE_SIZE * 8)?;
            for (page, entry) in (start..).step_by(index(PAGE_SIZE)).zip(entries) {
                match runs.last_mut() {
                    _ if entry & PRESENT_OR_SWAPPED == 0 || entry & FILE != 0 => {}
                    Some(run) if run.end == page => run.end += PAGE_SIZE,
                    _ => runs.push(page..page + PAGE_SIZE),
                }
            }
        }
        Ok(runs)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::helper::{Family, arg};

    #[test]
    fn both_ways_of_reading_the_page_map_find_the_written_pages() {
        let helper = Helper::spawn(&Family::new().unwrap()).unwrap();
        let (start, len) = (0x100_0000, 2000 * PAGE_SIZE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        helper.require("map", libc::SYS_mmap, &[start, len, 3, arg(flags), u64::MAX, 0]).unwrap();
        helper.syscall(libc::SYS_madvise, &[start, len, arg(libc::MADV_NOHUGEPAGE)]).unwrap().ok();
        let written: Vec<_> =
            (0..600).map(|n| start + 3 * n * PAGE_SIZE).map(|at| at..at + PAGE_SIZE).collect();
        for page in &written {
            assert_eq!(helper.write(page.start, &[1]).unwrap(), 1);
        }
        let pages = helper.private_pages().unwrap();
        assert_eq!(pages.within(start..start + len).unwrap(), written);
        assert_eq!(pages.read_entries(start..start + len).unwrap(), written);
    }
}
