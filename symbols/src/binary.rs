//! All of a file's functions and lines at once, for tools that prepare its code before that runs.

use std::ops::Range;
use std::path::Path;

use object::{Object, ObjectSymbol, SymbolKind, elf};

use crate::demangle::has_name;
use crate::lines::LineTable;
use crate::module::{Bytes, Elf, load};
use crate::{Layout, SYSTEM_DEBUG_DIRECTORY, Search};

#[derive(Clone, Debug)]
pub struct FunctionSymbol {
    /// As the linker has it, without a version.
    pub name: String,
    /// It is empty if the symbol has no size.
    pub range: Range<u64>,
    /// The code only chooses, at load time, the function that has this name.
    pub is_indirect: bool,
    pub is_global: bool,
}

/// An ELF file. Addresses are those that the linker gave.
pub struct Binary {
    pub layout: Layout,
    /// In order of address.
    pub functions: Vec<FunctionSymbol>,
    /// Its DWARF is in a distribution's debug package.
    pub has_system_debug_file: bool,
    content: Bytes,
    /// The separate debug file and its supplement.
    debug: [Option<Bytes>; 2],
}

impl Binary {
    /// `name` is the path by which the program knew it. With no `search`, no debug file is read.
    pub fn read(path: &Path, name: &[u8], search: Option<&Search>) -> Option<Self> {
        let (layout, content) = (Layout::read(path)?, load(path)?);
        let files = search.map(|search| search.debug_files(path, name)).unwrap_or_default();
        let debug = [&files.separate, &files.supplement].map(|file| load(&file.as_ref()?.path));
        let mut functions = function_symbols(&Elf::parse(&content)?);
        functions
            .extend(debug[0].iter().filter_map(Elf::parse).flat_map(|it| function_symbols(&it)));
        functions.sort_by(|a, b| (a.range.start, &a.name).cmp(&(b.range.start, &b.name)));
        functions.dedup_by(|a, b| (a.range.start, &a.name) == (b.range.start, &b.name));
        let has_system_debug_file =
            files.separate.is_some_and(|file| file.path.starts_with(SYSTEM_DEBUG_DIRECTORY));
        Some(Self { layout, functions, has_system_debug_file, content, debug })
    }

    /// The functions with this symbol, or with this name in C++ or Rust.
    pub fn functions_named<'a>(
        &'a self,
        name: &'a str,
    ) -> impl Iterator<Item = &'a FunctionSymbol> {
        self.functions.iter().filter(move |function| has_name(&function.name, name))
    }

    /// As much of the range as the file has.
    pub fn bytes(&self, range: &Range<u64>) -> &[u8] {
        let rest = self.layout.bytes_at(&self.content, range.start).unwrap_or_default();
        usize::try_from(range.end - range.start)
            .ok()
            .and_then(|len| rest.get(..len))
            .unwrap_or(rest)
    }

    /// It is empty if there is no debug information.
    pub fn lines(&self) -> LineTable {
        let [separate, supplement] = &self.debug;
        let Some(holder) = Elf::parse(separate.as_ref().unwrap_or(&self.content)) else {
            return LineTable::default();
        };
        let mut dwarf = holder.dwarf();
        supplement.iter().filter_map(Elf::parse).for_each(|file| dwarf.set_sup(file.dwarf()));
        LineTable::read(&dwarf, &self.layout)
    }
}

fn function_symbols(elf: &Elf) -> Vec<FunctionSymbol> {
    let defined = (elf.file.symbols().chain(elf.file.dynamic_symbols()))
        .filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined());
    let functions = defined.filter_map(|symbol| {
        Some(FunctionSymbol {
            name: symbol.name().ok()?.split('@').next()?.to_owned(),
            range: symbol.address()..symbol.address().checked_add(symbol.size())?,
            is_indirect: symbol.elf_symbol().st_type() == elf::STT_GNU_IFUNC,
            is_global: symbol.is_global(),
        })
    });
    functions.collect()
}
