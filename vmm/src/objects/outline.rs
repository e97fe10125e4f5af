//! Where a file says that its code and its functions lie, for a survey.

use std::fs::File;
use std::ops::Range;

use gimli::{BaseAddresses, CieOrFde, EhFrame, UnwindSection};
use hindsight_translator::Outline;
use object::elf::{FileHeader64, SHF_ALLOC, SHT_DYNSYM, SHT_PROGBITS, SHT_SYMTAB, STT_FUNC};
use object::read::elf::{FileHeader, SectionHeader, SectionTable, Sym};
use object::{LittleEndian as LE, ReadRef};

/// The sections that a linker fills with nothing but instructions, and may give no unwind tables.
const STUBS: [&[u8]; 6] = [b".init", b".fini", b".plt", b".plt.got", b".plt.sec", b".iplt"];
/// Less between two functions is mostly padding, and is left to the survey.
const SHORTEST_GAP: u64 = 256;

type Sections<'a, R> = SectionTable<'a, FileHeader64<LE>, R>;

/// It has as much as can be read. The file's executable segments lie in `code`.
pub fn read(file: &File, code: Range<u64>) -> Outline {
    let data = &super::elf::cached(file);
    let sections = FileHeader64::<LE>::parse(data).and_then(|header| header.sections(LE, data));
    let sections = sections.unwrap_or_default();
    Outline {
        code: first(&sections).max(code.start)..code.end,
        functions: functions(&sections, data),
    }
}

/// The lowest address of a section whose bytes the program's author may have chosen.
fn first<'a, R: ReadRef<'a>>(sections: &Sections<'a, R>) -> u64 {
    let chosen = sections.iter().filter(|it| {
        it.sh_type(LE) == SHT_PROGBITS
            && it.sh_flags(LE) & SHF_ALLOC == SHF_ALLOC
            && sections.section_name(LE, it) != Ok(b".interp")
    });
    chosen.map(|it| it.sh_addr(LE)).min().unwrap_or(0)
}

/// Those that have unwind tables, or else a symbol with a size. Assembly and generated code, such as GMP's and V8's,
/// often has only the symbol.
fn functions<'a, R: ReadRef<'a>>(sections: &Sections<'a, R>, data: R) -> Vec<Range<u64>> {
    let stubs = STUBS.into_iter().filter_map(|name| Some(sections.section_by_name(LE, name)?.1));
    let mut functions = Vec::from_iter(stubs.map(|it| range(it.sh_addr(LE), it.sh_size(LE))));
    add_unwind_tables(&mut functions, sections, data);
    functions.sort_unstable_by_key(|it| it.start);
    let ends = functions.iter().cloned().chain(std::iter::once(u64::MAX..u64::MAX));
    let gaps =
        ends.scan(0, |end, next| Some(std::mem::replace(end, next.end.max(*end))..next.start));
    let gaps = Vec::from_iter(gaps.filter(|it| it.end.saturating_sub(it.start) >= SHORTEST_GAP));
    add_symbols(&mut functions, &gaps, sections, data);
    functions
}

fn range(start: u64, len: u64) -> Range<u64> {
    start..start.saturating_add(len)
}

fn add_unwind_tables<'a, R: ReadRef<'a>>(
    functions: &mut Vec<Range<u64>>,
    sections: &Sections<'a, R>,
    data: R,
) {
    let Some((_, section)) = sections.section_by_name(LE, b".eh_frame") else { return };
    let frames = EhFrame::new(section.data(LE, data).unwrap_or_default(), gimli::LittleEndian);
    let bases = BaseAddresses::default().set_eh_frame(section.sh_addr(LE));
    let (mut entries, mut last) = (frames.entries(&bases), None);
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let function = partial.parse(|frames, bases, offset| {
            let known = last.clone().filter(|(at, _)| *at == offset).map(|(_, cie)| Ok(cie));
            let cie = known.unwrap_or_else(|| frames.cie_from_offset(bases, offset))?;
            Ok(last.insert((offset, cie)).1.clone())
        });
        // That of a signal's trampoline starts a byte early, in the padding before it.
        functions.extend(function.map(|it| {
            let early = u64::from(it.is_signal_trampoline());
            range(it.initial_address().wrapping_add(early), it.len().saturating_sub(early))
        }));
    }
}

/// Adds those that lie in one of the sorted `gaps`.
fn add_symbols<'a, R: ReadRef<'a>>(
    functions: &mut Vec<Range<u64>>,
    gaps: &[Range<u64>],
    sections: &Sections<'a, R>,
    data: R,
) {
    let mut tables = [SHT_SYMTAB, SHT_DYNSYM].into_iter().map(|it| sections.symbols(LE, data, it));
    let Some(table) = tables.find_map(|it| it.ok().filter(|it| !it.is_empty())) else { return };
    let named = table.iter().filter(|it| it.st_type() == STT_FUNC);
    functions.extend(named.map(|it| range(it.st_value(LE), it.st_size(LE))).filter(|function| {
        let gap = gaps.get(gaps.partition_point(|gap| gap.end < function.end));
        gap.is_some_and(|gap| gap.start <= function.start)
    }));
}
