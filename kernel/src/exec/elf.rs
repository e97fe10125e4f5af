//! Reading and checking the headers of an ELF file. What passes can be mapped without overflow.

use std::fs::File;
use std::os::unix::fs::FileExt;

use hindsight_vmm::{AddrRange, PAGE_SIZE, Protection, USER_RANGE};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::ExecError;
use crate::memory::{is_mappable, page_floor};
use crate::user::PATH_MAX;

pub const MAGIC: &[u8] = b"\x7fELF";
pub const HEADER_ENTRY_SIZE: usize = size_of::<ProgramHeader>();
/// Linux's bound on the size of the program header table.
const LARGEST_TABLE: usize = 1 << 16;

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct FileHeader {
    ident: [u8; 16],
    kind: u16,
    machine: u16,
    version: u32,
    entry: u64,
    table_offset: u64,
    sections_offset: u64,
    flags: u32,
    header_size: u16,
    table_entry_size: u16,
    table_entries: u16,
    sections: [u16; 3],
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct ProgramHeader {
    kind: u32,
    flags: u32,
    pub offset: u64,
    pub address: u64,
    physical_address: u64,
    pub file_size: u64,
    pub memory_size: u64,
    align: u64,
}

impl ProgramHeader {
    pub fn protection(&self) -> Protection {
        Protection {
            read: self.flags & libc::PF_R != 0,
            write: self.flags & libc::PF_W != 0,
            execute: self.flags & libc::PF_X != 0,
        }
    }

    fn check_loadable(&self, file_len: u64) -> Result<(), ExecError> {
        let in_file = self.offset.checked_add(self.file_size).is_some_and(|end| end <= file_len);
        if self.file_size > self.memory_size {
            Err(ExecError::Malformed("a segment is larger in the file than in memory"))
        } else if self
            .address
            .checked_add(self.memory_size)
            .is_none_or(|end| end > USER_RANGE.end.0)
        {
            Err(ExecError::Malformed("a segment lies outside the address space"))
        } else if self.file_size != 0 && !in_file {
            Err(ExecError::Malformed("a segment lies past the end of the file"))
        } else if self.file_size != 0 && self.offset % PAGE_SIZE != self.address % PAGE_SIZE {
            Err(ExecError::Malformed("a segment is misaligned"))
        } else {
            Ok(())
        }
    }
}

/// A checked x86-64 executable or shared object. Addresses are those of the file, before relocation.
pub struct Elf {
    pub relocatable: bool,
    pub entry: u64,
    pub segments: Vec<ProgramHeader>,
    /// The pages from the first segment to the last.
    pub span: AddrRange,
    pub align: u64,
    /// Where the program header table is loaded.
    pub table_address: u64,
    pub table_entries: u16,
    pub interpreter: Option<Vec<u8>>,
    pub executable_stack: bool,
}

fn read(file: &File, offset: u64, into: &mut [u8]) -> Result<(), ExecError> {
    file.read_exact_at(into, offset).map_err(|_| ExecError::Malformed("its headers are cut short"))
}

impl Elf {
    pub fn parse(file: &File, file_len: u64) -> Result<Self, ExecError> {
        let header = read_header(file)?;
        let mut table = vec![ProgramHeader::new_zeroed(); header.table_entries.into()];
        read(file, header.table_offset, table.as_mut_bytes())?;
        let of_kind = |kind| table.iter().filter(move |entry| entry.kind == kind);

        let segments: Vec<_> =
            of_kind(libc::PT_LOAD).filter(|segment| segment.memory_size != 0).copied().collect();
        segments.iter().try_for_each(|segment| segment.check_loadable(file_len))?;
        let start = segments.iter().map(|segment| segment.address).min();
        let end = segments.iter().map(|segment| segment.address + segment.memory_size).max();
        let (start, end) = start.zip(end).ok_or(ExecError::Malformed("it has nothing to load"))?;
        let span = AddrRange::new(page_floor(start), end.next_multiple_of(PAGE_SIZE));
        let relocatable = header.kind == libc::ET_DYN;
        if !relocatable && !is_mappable(span) {
            return Err(ExecError::Misplaced(span));
        }

        let aligns = segments.iter().map(|segment| segment.align).filter(|it| it.is_power_of_two());
        let table_address = segments.iter().find_map(|segment| {
            let within = header.table_offset.checked_sub(segment.offset)?;
            (within < segment.file_size).then(|| segment.address + within)
        });
        let interpreter = of_kind(libc::PT_INTERP).next();
        Ok(Self {
            relocatable,
            entry: header.entry,
            span,
            align: aligns.fold(PAGE_SIZE, u64::max),
            table_address: table_address.unwrap_or(0),
            table_entries: header.table_entries,
            interpreter: interpreter.map(|entry| read_interpreter(file, entry)).transpose()?,
            executable_stack: of_kind(libc::PT_GNU_STACK).any(|entry| entry.protection().execute),
            segments,
        })
    }
}

fn read_header(file: &File) -> Result<FileHeader, ExecError> {
    let mut header = FileHeader::new_zeroed();
    read(file, 0, header.as_mut_bytes())?;
    let table_size = usize::from(header.table_entries) * HEADER_ENTRY_SIZE;
    if !header.ident.starts_with(MAGIC) {
        Err(ExecError::UnknownFormat)
    } else if header.ident[libc::EI_CLASS] == libc::ELFCLASS32 {
        Err(ExecError::ThirtyTwoBit)
    } else if header.machine != libc::EM_X86_64 {
        Err(ExecError::OtherProcessor)
    } else if ![libc::ET_EXEC, libc::ET_DYN].contains(&header.kind) {
        Err(ExecError::NotAProgram)
    } else if usize::from(header.table_entry_size) != HEADER_ENTRY_SIZE
        || table_size > LARGEST_TABLE
    {
        Err(ExecError::Malformed("its program header table has the wrong size"))
    } else {
        Ok(header)
    }
}

fn read_interpreter(file: &File, entry: &ProgramHeader) -> Result<Vec<u8>, ExecError> {
    const BAD: ExecError = ExecError::Malformed("the name of its interpreter is not a path");
    let Ok(len @ 2..=PATH_MAX) = usize::try_from(entry.file_size) else { return Err(BAD) };
    let mut path = vec![0; len];
    read(file, entry.offset, &mut path)?;
    path.truncate(path.iter().position(|&byte| byte == 0).ok_or(BAD)?);
    Ok(path)
}
