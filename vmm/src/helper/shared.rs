//! The VMM's view of memory that it shares with helpers: a vm-memory mapping, by the helper's addresses.

#![allow(unsafe_code)] // views of the ABI's structures, reading in place, and a store to running code

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use hindsight_abi::control::Control;
use hindsight_abi::layout::{CONTROL, SETTINGS};
use hindsight_abi::settings::Settings;
use hindsight_abi::{Place, Slots};
use rustix::fs::{FallocateFlags, MemfdFlags, fallocate, ftruncate, memfd_create};
use rustix::process::{Resource, getrlimit};
use vm_memory::mmap::MmapRegionError;
use vm_memory::{FileOffset, MmapRegion, VolatileMemory, VolatileSlice};
use zerocopy::IntoBytes;

use crate::error::{Doing, VmmError};
use crate::index;

const LIKE_MEMORY: &str = "a memfd fails only where its mapping would raise SIGBUS";

/// Addresses are the VMM's own constants, so one out of range is a bug.
pub struct Shared {
    mapping: MmapRegion,
    range: Range<u64>,
    file: Arc<File>,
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
        let file = Arc::new(File::from(file));
        let mapping = MmapRegion::from_file(FileOffset::from_arc(file.clone(), 0), index(len));
        let mapping = mapping.map_err(|error| match error {
            MmapRegionError::Mmap(error) => error,
            error => io::Error::other(error),
        });
        Ok(Self { mapping: mapping.doing(ACTION)?, range, file })
    }

    /// The descriptor by which a helper maps it. Offset 0 is the start of its range.
    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    /// Makes `range` zeros again.
    pub fn discard(&self, range: Range<u64>) -> Result<(), VmmError> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(self.file(), flags, range.start - self.range.start, range.end - range.start)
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

    #[inline]
    fn slice(&self, address: u64, len: usize) -> VolatileSlice<'_> {
        let slice = self.mapping.get_slice(index(address.wrapping_sub(self.range.start)), len);
        slice.unwrap_or_else(|_| panic!("{address:#x} is not shared"))
    }

    /// One of the ABI's structures.
    #[inline]
    pub fn view<T>(&self, place: Place<T>) -> &T {
        let start = self.slice(place.address(), size_of::<T>()).ptr_guard_mut().as_ptr();
        // SAFETY: it lies in the mapping, which lives as long as `self`. A place is aligned and holds
        // only atomics, which the helper may change while we refer to them.
        unsafe { &*start.cast() }
    }

    #[inline]
    pub fn control(&self) -> &Control {
        self.view(CONTROL)
    }

    #[inline]
    pub fn slots(&self) -> &Slots {
        &self.control().slots
    }

    #[inline]
    pub fn settings(&self) -> &Settings {
        self.view(SETTINGS)
    }

    pub fn read(&self, address: u64, bytes: &mut [u8]) {
        if address >= self.range.end {
            return self.fetch(address, bytes).expect(LIKE_MEMORY);
        }
        self.slice(address, bytes.len()).copy_to(bytes);
    }

    /// As [`Self::read`], for bytes that the helper is to overwrite next. It leaves their cache lines to this core alone:
    /// a core far from it is four times slower to store to lines that it still shares.
    pub fn take(&self, address: u64, bytes: &mut [u8]) {
        const LINE: usize = 64;
        let start = self.slice(address, bytes.len()).ptr_guard_mut().as_ptr();
        let (lines, rest) = bytes.as_chunks_mut::<LINE>();
        for (index, line) in lines.iter_mut().enumerate() {
            // SAFETY: the line lies in the mapping, and nothing refers to it. A prefetch cannot fault.
            unsafe {
                let at = start.add(index * LINE);
                std::arch::asm!("prefetchw [{} + 2048]", in(reg) at, options(readonly, nostack, preserves_flags));
                *line = at.cast::<[u8; LINE]>().read();
                at.write_volatile(line[0]);
            }
        }
        self.read(address + (lines.len() * LINE) as u64, rest);
    }

    pub fn append_to(&self, bytes: &mut Vec<u8>, address: u64, len: usize) {
        vm_memory::WriteVolatile::write_all_volatile(bytes, &self.slice(address, len))
            .expect("a vector takes everything");
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        if address >= self.range.end {
            return self.fill(address, bytes).expect(LIKE_MEMORY);
        }
        self.slice(address, bytes.len()).copy_from(bytes);
    }

    /// Stores a value that the runtime reads as the same type.
    pub fn put<T: Copy>(&self, address: u64, value: T) {
        let start = self.slice(address, size_of::<T>()).ptr_guard_mut().as_ptr();
        // SAFETY: it lies in the mapping, and nothing refers to those bytes.
        unsafe { start.cast::<T>().write_unaligned(value) };
    }

    /// Whether all of it up to `end` is mapped here.
    pub fn reaches(&self, end: u64) -> bool {
        end <= self.range.end
    }

    /// Writes by one store, if the bytes are mapped here.
    pub fn patch(&self, address: u64, bytes: [u8; 4]) {
        if address >= self.range.end {
            return self.write(address, &bytes);
        }
        let (start, value) = (self.slice(address, 4).ptr_guard_mut(), u32::from_le_bytes(bytes));
        // SAFETY: it lies in the mapping. Rust has no store that is both unaligned and undivided.
        unsafe {
            std::arch::asm!("mov [{}], {:e}", in(reg) start.as_ptr(), in(reg) value, options(nostack))
        };
    }

    pub fn write_words(&self, address: u64, words: &[u64]) {
        self.write(address, words.as_bytes());
    }

    /// Whether `bytes` are at `address`.
    pub fn holds(&self, address: u64, bytes: &[u8]) -> bool {
        let ours = self.slice(address, bytes.len()).ptr_guard();
        // SAFETY: both sides have that many bytes, and are only read.
        unsafe { libc::memcmp(ours.as_ptr().cast(), bytes.as_ptr().cast(), bytes.len()) == 0 }
    }

    /// The wrapping sum of the words in `range`. The helper must not be running.
    pub fn sum(&self, range: Range<u64>) -> u64 {
        assert!(range.start.is_multiple_of(8), "they are words");
        let words = self.slice(range.start, index(range.end - range.start)).ptr_guard();
        // SAFETY: they lie in the mapping, are aligned, and change only while the helper runs, which it does not.
        let words =
            unsafe { std::slice::from_raw_parts(words.as_ptr().cast::<u64>(), words.len() / 8) };
        words.iter().fold(0, |sum, &word| sum.wrapping_add(word))
    }

    /// The same for whole cache lines, which it leaves zeros. It writes only those that are not.
    pub fn take_sum(&self, range: Range<u64>) -> u64 {
        const LINE: usize = 64;
        let bytes = self.slice(range.start, index(range.end - range.start)).ptr_guard_mut();
        assert!((bytes.as_ptr().addr() | bytes.len()).is_multiple_of(LINE), "they are lines");
        // SAFETY: as above, and nothing else refers to them.
        let lines = unsafe {
            std::slice::from_raw_parts_mut(
                bytes.as_ptr().cast::<[u64; LINE / 8]>(),
                bytes.len() / LINE,
            )
        };
        let used = lines.iter_mut().filter(|line| line.iter().fold(0, |all, word| all | word) != 0);
        used.flat_map(std::mem::take).fold(0, u64::wrapping_add)
    }
}
