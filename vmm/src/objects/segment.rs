//! A System V segment of the host's. It has no descriptor, so the recorder attaches it to read it.

#![allow(unsafe_code)] // a mapping of our own

use std::io;

use hindsight_replay_log::PAGE_SIZE;

use crate::{PAGE, index};

pub struct Segment {
    pub id: i32,
    start: *mut u8,
    /// In whole pages.
    pub len: u64,
}

impl Segment {
    /// Needs the right to read it.
    pub fn attach(id: i32) -> io::Result<Self> {
        // SAFETY: Linux picks the address, and zeros are a valid `shmid_ds`.
        unsafe {
            let start = libc::shmat(id, std::ptr::null(), libc::SHM_RDONLY);
            if start.addr() == usize::MAX {
                return Err(io::Error::last_os_error());
            }
            let mut segment = Self { id, start: start.cast(), len: 0 };
            let mut status: libc::shmid_ds = std::mem::zeroed();
            if libc::shmctl(id, libc::IPC_STAT, &raw mut status) != 0 {
                return Err(io::Error::last_os_error());
            }
            segment.len = status.shm_segsz.next_multiple_of(PAGE) as u64;
            Ok(segment)
        }
    }

    /// Fills as much of `bytes` as it has, and says how much that is.
    pub fn read(&self, offset: u64, bytes: &mut [u8]) -> io::Result<usize> {
        let iov_len = bytes.len().min(index(self.len.saturating_sub(offset)));
        let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len };
        let mapped =
            libc::iovec { iov_base: self.start.wrapping_add(index(offset)).cast(), iov_len };
        // SAFETY: `local` lies in `bytes`. Linux makes the copy, so others may store meanwhile.
        let len = unsafe { libc::process_vm_readv(libc::getpid(), &local, 1, &mapped, 1, 0) };
        usize::try_from(len).map_err(|_| io::Error::last_os_error())
    }

    /// The first page from `offset` on that may have been written. Reading any other would allocate it.
    pub fn next_data(&self, offset: u64) -> Option<u64> {
        let (mut resident, swap) = ([0; PAGE], rustix::system::sysinfo());
        for start in (offset..self.len).step_by(PAGE * resident.len()) {
            let len = index(self.len - start).min(PAGE * resident.len());
            let at = self.start.wrapping_add(index(start)).cast();
            // SAFETY: `resident` has a byte for each page.
            let has_failed = unsafe { libc::mincore(at, len, resident.as_mut_ptr()) != 0 };
            // A page in swap does not count as resident.
            if has_failed || swap.freeswap != swap.totalswap {
                return Some(start);
            }
            if let Some(page) = resident[..len / PAGE].iter().position(|it| it & 1 != 0) {
                return Some(start + page as u64 * PAGE_SIZE);
            }
        }
        None
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the mapping.
        unsafe { libc::shmdt(self.start.cast()) };
    }
}
