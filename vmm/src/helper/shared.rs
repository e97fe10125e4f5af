//! The VMM's view of memory that it shares with helpers.

#![allow(unsafe_code)] // owns a mapping

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use rustix::process::{Resource, getrlimit};
use zerocopy::IntoBytes;

use crate::error::{Doing, VmmError};
use crate::index;

const LIKE_MEMORY: &str = "a memfd fails only where its mapping would raise SIGBUS";

/// Addresses are the helper's. They are the VMM's own constants, so one out of range is a bug.
pub struct Shared {
    base: NonNull<u8>,
    range: Range<u64>,
    file: File,
}

impl Shared {
    /// Fresh zeros, for `range` and on up to `file_end`. Only `range` is mapped here, and the rest
    /// is reached through the file.
    pub fn new(range: Range<u64>, file_end: u64) -> Result<Self, VmmError> {
        const ACTION: &str = "make the memory that is shared with a guest";
        let (len, file_len) = (range.end - range.start, file_end - range.start);
        let file = memfd_create("hindsight", MemfdFlags::CLOEXEC).doing(ACTION)?;
        // The limit on file size applies here too, and passing it would kill us.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < file_len) {
            return Err(rustix::io::Errno::FBIG)
                .doing("make 256 MiB of shared memory under this `ulimit -f`");
        }
        ftruncate(&file, file_len).doing(ACTION)?;
        let protection = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing of ours is replaced.
        let base = unsafe {
            mmap(std::ptr::null_mut(), index(len), protection, MapFlags::SHARED, &file, 0)
        };
        let base = NonNull::new(base.doing(ACTION)?.cast()).expect("mmap does not pick address 0");
        Ok(Self { base, range, file: file.into() })
    }

    /// The descriptor by which a helper maps it. Offset 0 is the start of its range.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Makes `range` zeros again.
    pub fn discard(&self, range: Range<u64>) -> Result<(), VmmError> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(&self.file, flags, range.start - self.range.start, range.end - range.start)
            .doing("clear shared memory")
    }

    /// Writes through the file, which is quicker than a fault for each page if they are all new.
    pub fn fill(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all_at(bytes, address - self.range.start)
    }

    /// Reads through the file.
    pub fn fetch(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(bytes, address - self.range.start)
    }

    fn pointer(&self, address: u64, len: usize) -> NonNull<u8> {
        assert!(
            self.range.contains(&address) && len as u64 <= self.range.end - address,
            "{address:#x} is not shared"
        );
        // SAFETY: the assertion keeps the result inside the mapping.
        unsafe { self.base.add(index(address - self.range.start)) }
    }

    pub fn flag(&self, address: u64) -> &AtomicU32 {
        assert!(address.is_multiple_of(4));
        // SAFETY: it is aligned and inside the mapping, which lives as long as `self`, and an atomic
        // may be changed by the helper while we hold it.
        unsafe { self.pointer(address, 4).cast().as_ref() }
    }

    fn word(&self, address: u64) -> &AtomicU64 {
        assert!(address.is_multiple_of(8));
        // SAFETY: as in `flag`.
        unsafe { self.pointer(address, 8).cast().as_ref() }
    }

    pub fn get(&self, address: u64) -> u64 {
        self.word(address).load(Relaxed)
    }

    pub fn set(&self, address: u64, value: u64) {
        self.word(address).store(value, Relaxed);
    }

    pub fn get_all<const N: usize>(&self, address: u64) -> [u64; N] {
        std::array::from_fn(|number| self.get(address + 8 * number as u64))
    }

    pub fn set_all(&self, address: u64, values: &[u64]) {
        (address..).step_by(8).zip(values).for_each(|(at, &value)| self.set(at, value));
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        if address >= self.range.end {
            return self.fetch(address, bytes).expect(LIKE_MEMORY);
        }
        let source = self.pointer(address, bytes.len());
        // SAFETY: `pointer` checked the range, the helper waits while it is the VMM's turn, and no
        // slice into the mapping is ever made, so `bytes` cannot overlap it.
        unsafe { source.as_ptr().copy_to_nonoverlapping(bytes.as_mut_ptr(), bytes.len()) }
    }

    pub fn holds(&self, address: u64, bytes: &[u8]) -> bool {
        let ours = self.pointer(address, bytes.len());
        // SAFETY: `pointer` checked the range, and both sides are only read.
        unsafe { libc::memcmp(ours.as_ptr().cast(), bytes.as_ptr().cast(), bytes.len()) == 0 }
    }

    /// The wrapping sum of the words in `range`.
    pub fn sum(&self, range: Range<u64>) -> u64 {
        const PIECE: usize = 512;
        let (mut words, mut sum) = ([0u64; PIECE], 0u64);
        for start in range.clone().step_by(8 * PIECE) {
            let words = &mut words[..PIECE.min(index(range.end - start) / 8)];
            self.read(start, words.as_mut_bytes());
            sum = words.iter().fold(sum, |sum, &word| sum.wrapping_add(word));
        }
        sum
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        if address >= self.range.end {
            return self.fill(address, bytes).expect(LIKE_MEMORY);
        }
        let destination = self.pointer(address, bytes.len());
        // SAFETY: as in `read`.
        unsafe { destination.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        // SAFETY: this is the mapping made in `new`, and no borrow of it outlives `self`.
        let _ =
            unsafe { munmap(self.base.as_ptr().cast(), index(self.range.end - self.range.start)) };
    }
}
