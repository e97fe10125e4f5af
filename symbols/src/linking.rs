//! What is needed to link code against a recorded file, and to load a library that it never saw.

use std::collections::BTreeMap;
use std::path::Path;

use object::read::elf::{ElfFile64, ProgramHeader, Rela, SectionHeader, Sym};
use object::{LittleEndian as LE, Object, ObjectSymbol, SymbolIndex, elf};

use crate::module::load;
use crate::{Mapping, Symbols};

/// A name that a file defines.
#[derive(Clone, Copy, Debug)]
pub struct Export {
    /// As the linker gave it.
    pub address: u64,
    pub len: u64,
    /// The code there returns the address to use.
    pub is_indirect: bool,
    pub is_global: bool,
}

/// The functions and variables of a file, `static` ones included.
#[derive(Default)]
pub struct Exports(pub BTreeMap<String, Export>);

impl Exports {
    pub fn add(&mut self, bytes: &[u8]) {
        let Ok(file) = ElfFile64::<LE>::parse(bytes) else { return };
        let versions = file.elf_section_table().versions(LE, bytes).ok().flatten();
        let is_current =
            |index| versions.as_ref().is_none_or(|it| !it.version_index(LE, index).is_hidden());
        for symbol in
            file.dynamic_symbols().filter(|it| is_current(it.index())).chain(file.symbols())
        {
            let kind = symbol.elf_symbol().st_type();
            if let (Ok(name), Some(_)) = (symbol.name(), symbol.section_index())
                && [elf::STT_FUNC, elf::STT_OBJECT, elf::STT_NOTYPE, elf::STT_GNU_IFUNC]
                    .contains(&kind)
            {
                let is_indirect = kind == elf::STT_GNU_IFUNC;
                let export = Export {
                    address: symbol.address(),
                    len: symbol.size(),
                    is_indirect,
                    is_global: symbol.is_global(),
                };
                let known = self.0.entry(name.to_owned()).or_insert(export);
                if export.is_global && !known.is_global {
                    *known = export;
                }
            }
        }
    }
}

impl Symbols {
    /// What the stored file at `path` defines, with the help of its debug file.
    pub fn exports(&mut self, path: &Path, name: &[u8]) -> Exports {
        let mut exports = Exports::default();
        let separate = self.debug_files(path, name).separate.map(|file| file.path);
        for content in [path.to_owned()].iter().chain(&separate).filter_map(|file| load(file)) {
            exports.add(&content);
        }
        exports
    }

    /// The offsets in the file at which the functions called `function` start.
    pub fn function_offsets(&mut self, path: &Path, name: &[u8], function: &str) -> Vec<u64> {
        let code =
            self.modules.open(path, name).map(|module| module.layout.code()).unwrap_or_default();
        let mapping = |range: std::ops::Range<u64>| Mapping {
            offset: range.start,
            range,
            name: name.into(),
            path: path.into(),
        };
        self.function_addresses(&code.into_iter().map(mapping).collect::<Vec<Mapping>>(), function)
    }

    /// Whether its debug information says that the function at `address` returns one byte, as a
    /// `bool` is.
    pub fn returns_byte(&mut self, path: &Path, name: &[u8], address: u64) -> bool {
        let module = self.modules.open(path, name);
        module.and_then(|module| {
            crate::types::result_size(&module.debug(&self.search).names.dwarf, address)
        }) == Some(1)
    }
}

pub struct LoadedSegment {
    pub address: u64,
    pub len: u64,
    pub bytes: Vec<u8>,
    pub is_writable: bool,
    pub is_executable: bool,
}

/// What a word of a library must hold.
pub enum Value {
    /// This address of the library's own.
    Own(u64),
    /// What the code at this address of its own returns.
    Chosen(u64),
    Import {
        name: String,
        is_weak: bool,
        addend: u64,
    },
}

pub struct Fixup {
    pub address: u64,
    pub value: Value,
    /// It is in the global offset table.
    pub is_constant: bool,
}

/// A shared library, with the addresses that the linker gave it.
pub struct Library {
    pub segments: Vec<LoadedSegment>,
    pub fixups: Vec<Fixup>,
    /// The words that hold its constructors, in order.
    pub constructors: Vec<u64>,
}

impl Library {
    /// The error says what is wrong with it.
    pub fn parse(bytes: &[u8]) -> Result<Self, String> {
        let file = ElfFile64::<LE>::parse(bytes).map_err(|_| "it is not a 64-bit ELF file")?;
        if (file.kind(), file.architecture())
            != (object::ObjectKind::Dynamic, object::Architecture::X86_64)
        {
            return Err("it is not an x86-64 shared library; build it with -shared -fPIC".into());
        }
        let damaged = |error: object::Error| format!("it is damaged: {error}");
        let mut library =
            Self { segments: Vec::new(), fixups: Vec::new(), constructors: Vec::new() };
        for header in file.elf_program_headers().iter().filter(|it| it.p_type(LE) == elf::PT_LOAD) {
            library.segments.push(LoadedSegment {
                address: header.p_vaddr(LE),
                len: header.p_memsz(LE),
                bytes: header.data(LE, bytes).map_err(|_| "it is cut short")?.to_vec(),
                is_writable: header.p_flags(LE).contains(elf::PF_W),
                is_executable: header.p_flags(LE).contains(elf::PF_X),
            });
        }
        if file.elf_section_table().is_empty() {
            return Err("it has no section headers".into());
        }
        for section in file.elf_section_table().iter().filter(|it| it.sh_addr(LE) != 0) {
            if section.sh_type(LE) == elf::SHT_INIT_ARRAY {
                let words = section.data(LE, bytes).map_err(damaged)?.len() / 8;
                library.constructors.extend(
                    (0..words as u64).map(|index| section.sh_addr(LE).wrapping_add(8 * index)),
                );
            }
            for address in section.relr(LE, bytes).map_err(damaged)?.into_iter().flatten() {
                let value =
                    Value::Own(library.word(address).ok_or("it has a relocation outside itself")?);
                library.fixups.push(Fixup { address, value, is_constant: false });
            }
            for entry in section.rela(LE, bytes).map_err(damaged)?.into_iter().flat_map(|it| it.0) {
                library.fixups.extend(fixup(&file, entry)?);
            }
        }
        Ok(library)
    }

    fn word(&self, address: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let rest = segment
                .bytes
                .get(usize::try_from(address.checked_sub(segment.address)?).ok()?..)?;
            rest.first_chunk().copied().map(u64::from_le_bytes)
        })
    }
}

fn fixup(file: &ElfFile64<'_, LE>, entry: &elf::Rela64<LE>) -> Result<Option<Fixup>, String> {
    let (kind, addend) = (entry.r_type(LE, false), entry.r_addend(LE).cast_unsigned());
    let value = match kind {
        elf::R_X86_64_NONE => return Ok(None),
        elf::R_X86_64_RELATIVE => Value::Own(addend),
        elf::R_X86_64_IRELATIVE => Value::Chosen(addend),
        elf::R_X86_64_64 | elf::R_X86_64_GLOB_DAT | elf::R_X86_64_JUMP_SLOT => {
            let table = file.elf_dynamic_symbol_table();
            let symbol = table.symbol(SymbolIndex(entry.r_sym(LE, false) as usize));
            let named = symbol.and_then(|symbol| Ok((symbol, table.symbol_name(LE, symbol)?)));
            let (symbol, name) = named.map_err(|error| format!("it is damaged: {error}"))?;
            match (symbol.is_undefined(LE), symbol.st_type() == elf::STT_GNU_IFUNC) {
                (true, _) => Value::Import {
                    name: String::from_utf8_lossy(name).into(),
                    is_weak: symbol.is_weak(),
                    addend,
                },
                (false, true) => Value::Chosen(symbol.st_value(LE)),
                (false, false) => Value::Own(symbol.st_value(LE).wrapping_add(addend)),
            }
        }
        elf::R_X86_64_DTPMOD64
        | elf::R_X86_64_DTPOFF64
        | elf::R_X86_64_TPOFF64
        | elf::R_X86_64_TLSDESC => {
            return Err("it uses thread-local variables, which checks cannot".into());
        }
        _ => {
            return Err(format!(
                "it has a relocation of type {kind:?}; build it with -shared -fPIC"
            ));
        }
    };
    Ok(Some(Fixup { address: entry.r_offset(LE), value, is_constant: kind != elf::R_X86_64_64 }))
}
