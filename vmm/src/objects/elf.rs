//! Reading parts of an ELF file whose position may be a guest's.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use object::elf::FileHeader64;
use object::read::elf::FileHeader;
use object::{LittleEndian as LE, ReadCache};

pub fn has_section(file: &File, name: &[u8]) -> bool {
    let data = &cached(file);
    let sections = FileHeader64::<LE>::parse(data).and_then(|header| header.sections(LE, data));
    sections.is_ok_and(|all| all.section_by_name(LE, name).is_some())
}

pub(super) fn cached(file: &File) -> ReadCache<Positioned<'_>> {
    ReadCache::new(Positioned(file, 0))
}

/// A file that is read without moving its position.
pub(super) struct Positioned<'a>(&'a File, u64);

impl Read for Positioned<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read_at(bytes, self.1).inspect(|&len| self.1 += len as u64)
    }
}

impl Seek for Positioned<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.1 = match to {
            SeekFrom::Start(offset) => offset,
            SeekFrom::End(distance) => self.0.metadata()?.len().saturating_add_signed(distance),
            SeekFrom::Current(distance) => self.1.saturating_add_signed(distance),
        };
        Ok(self.1)
    }
}
