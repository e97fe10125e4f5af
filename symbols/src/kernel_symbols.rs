//! A debug file for a stripped User-Mode Linux, made from its [kallsyms](crate::kallsyms). Then every search, and
//! any debugger, finds its functions in the usual way.

use std::fs::{self, DirBuilder};
use std::io::Write;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use object::elf::{self, SectionHeader64, Sym64};
use object::read::elf::ElfFile64;
use object::{LittleEndian as LE, Object, ObjectSection, ObjectSegment, bytes_of, bytes_of_slice};

use crate::identity::BuildId;
use crate::kallsyms;
use crate::module::load;

/// Only User-Mode Linux has this section.
pub(crate) const MARK: &str = ".uml.setup.init";

/// It is made anew each time, as any file can claim an id.
pub(crate) fn make(kernel: &Path, id: &BuildId, directory: &Path) -> Option<PathBuf> {
    let bytes = debug_file(&ElfFile64::parse(&*load(kernel)?).ok()?)?;
    let path = directory.join(format!("{}.debug", id.as_str()));
    if !fs::read(&path).is_ok_and(|known| known == bytes) {
        DirBuilder::new().recursive(true).mode(0o700).create(directory).ok()?;
        let mut file = tempfile::NamedTempFile::new_in(directory).ok()?;
        file.write_all(&bytes).ok()?;
        file.persist(&path).ok()?;
    }
    Some(path)
}

/// It has the kernel's sections, of which only the notes and the names keep their content, and two more.
fn debug_file(kernel: &ElfFile64<LE>) -> Option<Vec<u8>> {
    let start = kernel.segments().map(|it| it.address()).min()?;
    let data = kernel.section_by_name(".rodata")?.data().ok()?;
    let (table, names) = symbol_table(kernel, &kallsyms::functions(data, start..u64::MAX)?)?;

    let mut header = *kernel.elf_header();
    let mut sections = Vec::from_iter(kernel.elf_section_table().iter().copied());
    let mut file = vec![0; size_of_val(&header)];
    let mut fill = |section: &mut SectionHeader64<LE>, content: &[u8]| {
        section.sh_offset.set(LE, file.len() as u64);
        section.sh_size.set(LE, content.len() as u64);
        file.extend(content);
        file.resize(file.len().next_multiple_of(8), 0);
    };
    let titles_index = usize::from(header.e_shstrndx.get(LE).0);
    let content = |index| kernel.section_by_index(object::SectionIndex(index)).ok()?.data().ok();
    let mut titles = content(titles_index)?.to_vec();
    let mut has_notes = false;
    for (index, section) in sections.iter_mut().enumerate().skip(1) {
        if section.sh_type.get(LE) == elf::SHT_NOTE && !std::mem::replace(&mut has_notes, true) {
            fill(section, content(index)?);
        } else if index != titles_index {
            section.sh_type.set(LE, elf::SHT_NOBITS);
        }
    }
    for (title, kind, content) in
        [(".strtab", elf::SHT_STRTAB, &names[..]), (".symtab", elf::SHT_SYMTAB, &table)]
    {
        let mut section = *sections.first()?;
        section.sh_name.set(LE, titles.len().try_into().ok()?);
        section.sh_type.set(LE, kind);
        if kind == elf::SHT_SYMTAB {
            section.sh_link.set(LE, (sections.len() - 1).try_into().ok()?);
            section.sh_info.set(LE, 1);
            section.sh_entsize.set(LE, size_of::<Sym64<LE>>() as u64);
        }
        titles.extend(title.bytes().chain([0]));
        fill(&mut section, content);
        sections.push(section);
    }
    fill(&mut sections[titles_index], &titles);
    header.e_phoff.set(LE, 0);
    header.e_phnum.set(LE, 0);
    header.e_shoff.set(LE, file.len() as u64);
    header.e_shnum.set(LE, sections.len().try_into().ok()?);
    file[..size_of_val(&header)].copy_from_slice(bytes_of(&header));
    file.extend(bytes_of_slice(&sections));
    Some(file)
}

/// The table, and its strings. Each function lasts until the next.
fn symbol_table(
    kernel: &ElfFile64<LE>,
    functions: &[(u64, Vec<u8>)],
) -> Option<(Vec<u8>, Vec<u8>)> {
    const GLOBAL_FUNCTION: u8 = 0x12;
    let code = kernel.sections().filter(|it| it.kind() == object::SectionKind::Text).take(64);
    let code = Vec::from_iter(code.map(|it| (it.index().0, it.address(), it.size())));
    let (mut table, mut names) = (vec![0; size_of::<Sym64<LE>>()], vec![0]);
    for (address, name) in functions {
        let holds = |&&(_, start, len): &&(_, u64, u64)| address.wrapping_sub(start) < len;
        let Some(&(section, start, len)) = code.iter().find(holds) else { continue };
        let next = functions.get(functions.partition_point(|it| it.0 <= *address));
        let size = next.map_or(u64::MAX, |it| it.0 - address);
        table.extend(u32::try_from(names.len()).ok()?.to_le_bytes());
        table.extend([GLOBAL_FUNCTION, 0]);
        table.extend(u16::try_from(section).ok()?.to_le_bytes());
        table.extend(address.to_le_bytes());
        table.extend(size.min(len - address.wrapping_sub(start)).to_le_bytes());
        names.extend(name.iter().chain(&[0]));
    }
    Some((table, names))
}
