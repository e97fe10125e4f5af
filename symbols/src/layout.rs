//! What an ELF file's program headers say about how it is loaded.

use std::fs::File;
use std::ops::Range;
use std::path::Path;

use object::read::elf::{FileHeader, ProgramHeader};
use object::{LittleEndian as LE, ReadCache, ReadRef, elf};

/// Where the parts of an ELF file belong in memory. Addresses are those that the linker gave.
#[derive(Clone, Debug, Default)]
pub struct Layout {
    segments: Vec<Segment>,
    /// The address of the dynamic section.
    pub dynamic: Option<u64>,
    /// The path of the dynamic loader.
    pub interpreter: Option<Vec<u8>>,
    /// How far below the thread pointer its thread-local variables start, if it is the program.
    pub thread_local_distance: Option<u64>,
}

#[derive(Clone, Debug)]
struct Segment {
    address: u64,
    in_file: Range<u64>,
    executable: bool,
}

impl Layout {
    /// Reads only the file's headers. None unless it is a little-endian 64-bit ELF file.
    pub fn read(path: &Path) -> Option<Self> {
        Self::parse(&ReadCache::new(File::open(path).ok()?))
    }

    fn parse<'data>(data: impl ReadRef<'data>) -> Option<Self> {
        let header = elf::FileHeader64::<LE>::parse(data).ok()?;
        let mut layout = Self::default();
        for segment in header.program_headers(header.endian().ok()?, data).ok()? {
            let (offset, len) = segment.file_range(LE);
            match segment.p_type(LE) {
                elf::PT_LOAD => layout.segments.push(Segment {
                    address: segment.p_vaddr(LE),
                    in_file: offset..offset.checked_add(len)?,
                    executable: segment.p_flags(LE).contains(elf::PF_X),
                }),
                elf::PT_DYNAMIC => layout.dynamic = Some(segment.p_vaddr(LE)),
                elf::PT_TLS => {
                    // The block ends as near the thread pointer as its alignment allows.
                    let size = segment.p_memsz(LE);
                    let end = segment.p_vaddr(LE).wrapping_add(size);
                    let padding = end.wrapping_neg() & segment.p_align(LE).saturating_sub(1);
                    layout.thread_local_distance = size.checked_add(padding);
                }
                elf::PT_INTERP if layout.interpreter.is_none() => {
                    layout.interpreter = Some(segment.interpreter(LE, data).ok()??.to_vec());
                }
                _ => {}
            }
        }
        Some(layout)
    }

    /// The parts of the file that hold code.
    pub fn code(&self) -> Vec<Range<u64>> {
        self.segments.iter().filter(|it| it.executable).map(|it| it.in_file.clone()).collect()
    }

    /// How far the file was moved when it was loaded, given that `range` shows it from `offset`.
    /// None if that part of the file holds no code.
    pub fn bias(&self, range: Range<u64>, offset: u64) -> Option<u64> {
        let end = offset.checked_add(range.end.checked_sub(range.start)?)?;
        let segment = self.segments.iter().find(|segment| {
            segment.executable && segment.in_file.start < end && offset < segment.in_file.end
        })?;
        let linked = segment.address.wrapping_add(offset.wrapping_sub(segment.in_file.start));
        Some(range.start.wrapping_sub(linked))
    }

    /// Whether the linker put code at this address.
    pub fn is_code(&self, address: u64) -> bool {
        let offset = self.offsets_from(address).map(|offsets| offsets.start);
        offset.and_then(|offset| self.code_address(offset)) == Some(address)
    }

    /// The address that the linker gave the code at this offset of the file.
    pub fn code_address(&self, offset: u64) -> Option<u64> {
        Some(offset.wrapping_sub(self.bias(offset..offset.checked_add(1)?, offset)?))
    }

    /// The part of the file from `address` to the end of its segment.
    pub(crate) fn offsets_from(&self, address: u64) -> Option<Range<u64>> {
        self.segments.iter().find_map(|segment| {
            let start = segment.in_file.start.checked_add(address.checked_sub(segment.address)?)?;
            Some(start..segment.in_file.end).filter(|offsets| !offsets.is_empty())
        })
    }

    /// The file's bytes there.
    pub(crate) fn bytes_at<'a>(&self, file: &'a [u8], address: u64) -> Option<&'a [u8]> {
        let Range { start, end } = self.offsets_from(address)?;
        file.get(usize::try_from(start).ok()?..usize::try_from(end).ok()?)
    }
}
