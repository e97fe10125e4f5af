//! The guests' vDSO: a shared library whose functions only make their system calls.
//!
//! Its bytes are the same on every machine, and it reads no page that the host updates. A recording
//! stores it like any library, so a change here does not affect the replay of an earlier one.

use std::fs::File;
use std::io::Write;

use hindsight_abi::direct::SHORTCUT;
use hindsight_vmm::{Backing, ObjectId, PAGE_SIZE, Protection, SpaceId, UserAddr};
use rustix::fs::{MemfdFlags, memfd_create};
use syscalls::Sysno;
use zerocopy::{Immutable, IntoBytes};

use crate::errno::Errno;
use crate::error::SysResult;
use crate::kernel::Kernel;
use crate::memory::{self, Zone};

/// The name of its object, which `/proc/PID/maps` shows.
const OBJECT_NAME: &[u8] = b"[vdso]";
/// Its code has the second page to itself, as one with other bytes could not run directly.
const TEXT: u32 = 4096;
const LEN: u64 = 2 * PAGE_SIZE;
const SONAME: &str = "linux-vdso.so.1";
const VERSION: &str = "LINUX_2.6";
/// Each is exported as `__vdso_NAME`, and weakly as `NAME`. None has a fourth argument, which a
/// function and a system call take in different registers.
const CALLS: [Sysno; 5] =
    [Sysno::clock_gettime, Sysno::gettimeofday, Sysno::time, Sysno::clock_getres, Sysno::getcpu];

impl Kernel {
    /// Gives the address for `AT_SYSINFO_EHDR`.
    pub(super) fn map_vdso(&mut self, space: SpaceId) -> SysResult<UserAddr> {
        let object = match self.vdso {
            Some(object) => object,
            None => self.store_vdso()?,
        };
        self.vdso = Some(object);
        let range = memory::place(self.machine.regions(space)?, Zone::Code, LEN, PAGE_SIZE);
        let range = range.ok_or(Errno::ENOMEM)?;
        let protection = Protection { read: true, write: false, execute: true };
        self.machine.map(space, range, protection, Backing::Private { object, offset: 0 })?;
        Ok(range.start)
    }

    fn store_vdso(&mut self) -> SysResult<ObjectId> {
        let memory = memfd_create("hindsight-vdso", MemfdFlags::CLOEXEC).map_err(Errno::from)?;
        let mut file = File::from(memory);
        file.write_all(&image()).map_err(Errno::from)?;
        Ok(self.machine.store_file(OBJECT_NAME, &file)?)
    }
}

/// Joins the bytes of values that have no padding.
macro_rules! bytes {
    ($($field:expr),* $(,)?) => { [$($field.as_bytes()),*].concat() };
}

const FILE_HEADER_LEN: u16 = 64;
const PROGRAM_HEADER_LEN: u16 = 56;
const SEGMENTS: u16 = 3;
const HEADERS_LEN: usize = (FILE_HEADER_LEN + SEGMENTS * PROGRAM_HEADER_LEN) as usize;
const FUNCTION_LEN: u32 = 32;
const INT3: u8 = 0xcc;
const SYMBOL_LEN: u32 = 24;
const DYNAMIC_ENTRY_LEN: u64 = 16;

const SHT_PROGBITS: u32 = 1;
const SHT_STRTAB: u32 = 3;
const SHT_HASH: u32 = 5;
const SHT_DYNAMIC: u32 = 6;
const SHT_DYNSYM: u32 = 11;
const SHT_GNU_VERDEF: u32 = 0x6fff_fffd;
const SHT_GNU_VERSYM: u32 = 0x6fff_ffff;
const SHF_ALLOC: u64 = 2;
const SHF_EXECINSTR: u64 = 4;

const DT_NULL: u32 = 0;
const DT_HASH: u32 = 4;
const DT_STRTAB: u32 = 5;
const DT_SYMTAB: u32 = 6;
const DT_STRSZ: u32 = 10;
const DT_SYMENT: u32 = 11;
const DT_SONAME: u32 = 14;
const DT_VERSYM: u32 = 0x6fff_fff0;
const DT_VERDEF: u32 = 0x6fff_fffc;
const DT_VERDEFNUM: u32 = 0x6fff_fffd;

const GLOBAL_FUNCTION: u8 = 0x12;
const WEAK_FUNCTION: u8 = 0x22;
/// The index of [`VERSION`]. Definition 1 names the file.
const VERSION_INDEX: u16 = 2;

const DW_EH_PE_UDATA4: u8 = 0x03;
const DW_EH_PE_PCREL_SDATA4: u8 = 0x1b;
const DW_EH_PE_DATAREL_SDATA4: u8 = 0x3b;

/// The ELF file. It is one segment at address 0, so an offset is also an address.
///
/// The segment includes the section headers, since debuggers read a vDSO from memory. There is no
/// build id, so that none of them asks a server for a debug file.
fn image() -> Vec<u8> {
    let mut file = ElfWriter::new();
    let text = file.add_text(CALLS.map(function).concat());
    let entries: Vec<u32> = (text.start..text.end).step_by(FUNCTION_LEN as usize).collect();
    let frame_table = add_call_frames(&mut file, &entries);
    let dynamic = add_exports(&mut file, text, &entries);
    file.finish(dynamic, frame_table)
}

/// `mov eax, NUMBER; lea rcx, [rip]`, the [`SHORTCUT`], and `syscall; ret`.
fn function(call: Sysno) -> Vec<u8> {
    bytes![0xb8u8, call.id(), [0x48u8, 0x8d, 0x0d], 0u32, SHORTCUT, [0x0fu8, 0x05, 0xc3, INT3]]
}

/// Adds `.eh_frame` and gives `.eh_frame_hdr`, as the Linux Standard Base specifies them.
fn add_call_frames(file: &mut ElfWriter, entries: &[u32]) -> Section {
    // No function moves `rsp`, so the rules that hold at a call are all that is needed.
    let mut frames = bytes![
        [20u32, 0],                   // the length, and the id of a CIE
        b"\x01zR\0",                  // the version and the augmentation
        [1u8, 0x78, 16],              // code and data alignment (1, -8), and the column of `rip`
        [1u8, DW_EH_PE_PCREL_SDATA4], // the augmentation's data
        [0x0cu8, 7, 8],               // DW_CFA_def_cfa: rsp + 8
        [0x90u8, 1, 0, 0],            // DW_CFA_offset: rip is at cfa - 8; padding
    ];
    let (start, mut descriptions) = (file.next_address(), Vec::new());
    for &entry in entries {
        let offset: u32 = len(&frames);
        descriptions.push([entry, start + offset]);
        // The length, the way back to the CIE, the code's range, and no augmentation or rules.
        let distance = entry.wrapping_sub(start + offset + 8);
        frames.extend(bytes![[20, offset + 4, distance, FUNCTION_LEN, 0, 0]]);
    }
    frames.extend(bytes![0u32]);
    file.add(".eh_frame", header(SHT_PROGBITS, 0, 0), &frames);

    let base = file.next_address();
    let sorted: Vec<u32> = descriptions.iter().flatten().map(|it| it.wrapping_sub(base)).collect();
    let table = bytes![
        [1, DW_EH_PE_PCREL_SDATA4, DW_EH_PE_UDATA4, DW_EH_PE_DATAREL_SDATA4],
        [start.wrapping_sub(base + 4), len(entries)],
        sorted,
    ];
    file.add(".eh_frame_hdr", header(SHT_PROGBITS, 0, 0), &table)
}

/// Adds what a dynamic loader looks symbols up in, and gives `.dynamic`.
fn add_exports(file: &mut ElfWriter, text: Section, entries: &[u32]) -> Section {
    let mut names = StringTable::new();
    let (soname, version) = (names.add(SONAME), names.add(VERSION));
    let mut symbols = vec![0; SYMBOL_LEN as usize];
    for (call, &entry) in CALLS.iter().zip(entries) {
        for (prefix, info) in [("__vdso_", GLOBAL_FUNCTION), ("", WEAK_FUNCTION)] {
            let name = names.add(&format!("{prefix}{}", call.name()));
            let extent = [entry, FUNCTION_LEN].map(u64::from);
            symbols.extend(bytes![name, [info, 0], text.index, extent]);
        }
    }
    let count = len::<_, u32>(&symbols) / SYMBOL_LEN;
    let strings = file.add(".dynstr", header(SHT_STRTAB, 0, 0), &names.0);
    let table = SectionHeader { info: 1, ..header(SHT_DYNSYM, strings.index, SYMBOL_LEN.into()) };
    let symbols = file.add(".dynsym", table, &symbols);

    // One bucket, whose chain goes from the last symbol down to the first.
    let chain: Vec<u32> = (0..count).map(|index| index.saturating_sub(1)).collect();
    let hash = bytes![[1, count, count - 1], chain];
    let hash = file.add(".hash", header(SHT_HASH, symbols.index, 4), &hash);

    let versions: Vec<u16> = (0..count).map(|it| if it == 0 { 0 } else { VERSION_INDEX }).collect();
    let table = header(SHT_GNU_VERSYM, symbols.index, 2);
    let versions = file.add(".gnu.version", table, versions.as_bytes());
    // Each is an `Elf64_Verdef` of 20 bytes, and its one `Elf64_Verdaux` of 8.
    let definitions = bytes![
        [1u16, 1, 1, 1],
        [elf_hash(SONAME), 20, 28, soname, 0],
        [1, 0, VERSION_INDEX, 1],
        [elf_hash(VERSION), 20, 0, version, 0],
    ];
    let table =
        SectionHeader { info: VERSION_INDEX.into(), ..header(SHT_GNU_VERDEF, strings.index, 0) };
    let definitions = file.add(".gnu.version_d", table, &definitions);

    let tags = [
        [DT_SONAME, soname],
        [DT_HASH, hash.start],
        [DT_STRTAB, strings.start],
        [DT_STRSZ, len(&names.0)],
        [DT_SYMTAB, symbols.start],
        [DT_SYMENT, SYMBOL_LEN],
        [DT_VERSYM, versions.start],
        [DT_VERDEF, definitions.start],
        [DT_VERDEFNUM, VERSION_INDEX.into()],
        [DT_NULL, 0],
    ];
    let tags = tags.map(|entry| entry.map(u64::from));
    file.add(".dynamic", header(SHT_DYNAMIC, strings.index, DYNAMIC_ENTRY_LEN), tags.as_bytes())
}

/// The System V ABI's hash of a name.
fn elf_hash(name: &str) -> u32 {
    name.bytes().fold(0, |hash, byte| {
        let hash = (hash << 4).wrapping_add(byte.into());
        (hash ^ ((hash >> 24) & 0xf0)) & 0x0fff_ffff
    })
}

fn len<T, Len: TryFrom<usize>>(items: &[T]) -> Len {
    items.len().try_into().ok().expect("the image is small")
}

struct StringTable(Vec<u8>);

impl StringTable {
    fn new() -> Self {
        Self(vec![0])
    }

    fn add(&mut self, text: &str) -> u32 {
        let offset = len(&self.0);
        self.0.extend(bytes![text, 0u8]);
        offset
    }
}

#[derive(Clone, Copy, Default, IntoBytes, Immutable)]
#[repr(C)]
struct SectionHeader {
    name: u32,
    kind: u32,
    flags: u64,
    address: u64,
    offset: u64,
    size: u64,
    link: u32,
    info: u32,
    align: u64,
    entry_size: u64,
}

fn header(kind: u32, link: u16, entry_size: u64) -> SectionHeader {
    SectionHeader { kind, flags: SHF_ALLOC, link: link.into(), entry_size, ..Default::default() }
}

/// Where a section has been put.
#[derive(Clone, Copy)]
struct Section {
    index: u16,
    start: u32,
    end: u32,
}

struct ElfWriter {
    /// Its length is a multiple of [`Self::ALIGN`].
    bytes: Vec<u8>,
    sections: Vec<SectionHeader>,
    section_names: StringTable,
    text: Vec<u8>,
}

impl ElfWriter {
    const ALIGN: usize = 8;

    fn new() -> Self {
        let (bytes, sections) = (vec![0; HEADERS_LEN], vec![SectionHeader::default()]);
        Self { bytes, sections, section_names: StringTable::new(), text: Vec::new() }
    }

    fn next_address(&self) -> u32 {
        len(&self.bytes)
    }

    fn add(&mut self, name: &str, header: SectionHeader, content: &[u8]) -> Section {
        let name = self.section_names.add(name);
        self.append(SectionHeader { name, address: self.next_address().into(), ..header }, content)
    }

    /// It goes after all the others.
    fn add_text(&mut self, code: Vec<u8>) -> Section {
        let text =
            Section { index: len(&self.sections), start: TEXT, end: TEXT + len::<_, u32>(&code) };
        self.sections.push(SectionHeader {
            name: self.section_names.add(".text"),
            flags: SHF_ALLOC | SHF_EXECINSTR,
            address: TEXT.into(),
            offset: TEXT.into(),
            size: len(&code),
            align: FUNCTION_LEN.into(),
            ..header(SHT_PROGBITS, 0, 0)
        });
        self.text = code;
        text
    }

    fn append(&mut self, header: SectionHeader, content: &[u8]) -> Section {
        let (index, start) = (len(&self.sections), self.next_address());
        let (offset, size, align) = (start.into(), len(content), Self::ALIGN as u64);
        self.sections.push(SectionHeader { offset, size, align, ..header });
        self.bytes.extend(content);
        let end = self.next_address();
        self.bytes.resize(self.bytes.len().next_multiple_of(Self::ALIGN), 0);
        Section { index, start, end }
    }

    fn finish(mut self, dynamic: Section, frame_table: Section) -> Vec<u8> {
        let name = self.section_names.add(".shstrtab");
        let names = self.section_names.0.clone();
        let names =
            self.append(SectionHeader { name, kind: SHT_STRTAB, ..Default::default() }, &names);
        let section_table = self.next_address();
        self.bytes.extend(self.sections.as_bytes());
        assert!(self.next_address() <= TEXT, "the other sections fit before the code");
        self.bytes.resize(TEXT as usize, 0);
        self.bytes.append(&mut self.text);
        self.bytes.resize(2 * TEXT as usize, INT3);

        let segment = |kind: u32, flags: u32, start: u32, end: u32, align: u64| {
            let place = [start, start, start, end - start, end - start].map(u64::from);
            bytes![kind, flags, place, align]
        };
        let align = Self::ALIGN as u64;
        let headers = bytes![
            b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0", // 64 bits, little-endian, System V
            [libc::ET_DYN, libc::EM_X86_64],
            libc::EV_CURRENT,
            [0, u64::from(FILE_HEADER_LEN), section_table.into()], // the entry and the two tables
            0u32,
            [FILE_HEADER_LEN, PROGRAM_HEADER_LEN, SEGMENTS],
            [len(self.sections[0].as_bytes()), len(&self.sections), names.index],
            segment(libc::PT_LOAD, libc::PF_R | libc::PF_X, 0, self.next_address(), PAGE_SIZE),
            segment(libc::PT_DYNAMIC, libc::PF_R, dynamic.start, dynamic.end, align),
            segment(libc::PT_GNU_EH_FRAME, libc::PF_R, frame_table.start, frame_table.end, align),
        ];
        self.bytes[..HEADERS_LEN].copy_from_slice(&headers);
        self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_fills_its_mapping() {
        assert_eq!(image().len() as u64, LEN);
    }

    #[test]
    fn the_version_has_the_hash_that_glibc_and_go_have_built_in() {
        assert_eq!(elf_hash(VERSION), 0x3ae_75f6);
    }
}
