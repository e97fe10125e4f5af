//! Function names and source lines for an address: from DWARF, or else from the symbol tables.

use std::ops::Range;
use std::sync::Arc;

use object::{Object, ObjectSection, ObjectSymbol, SymbolKind, elf};

use crate::Frame;
use crate::demangle::{demangle, has_name, is_mangled};
use crate::module::{Bytes, Elf};

const MAX_INLINED: usize = 128;
const MAX_SYMBOL_BYTES: usize = 4096;

pub(crate) struct Names {
    pub dwarf: Arc<gimli::Dwarf<Bytes>>,
    lines: Option<addr2line::Context<Bytes>>,
    /// Sorted by address. The best of several names for one address is the last.
    functions: Vec<Function>,
}

struct Function {
    range: Range<u64>,
    symbol: String,
    /// The code only chooses, at load time, the function that has this name.
    indirect: bool,
}

impl Names {
    #[allow(clippy::arc_with_non_send_sync, reason = "addr2line shares DWARF only in an `Arc`")]
    pub fn new(own: &Elf, separate: Option<&Elf>, supplement: Option<&Elf>) -> Self {
        let mut dwarf = separate.unwrap_or(own).dwarf();
        if let Some(supplement) = supplement {
            dwarf.set_sup(supplement.dwarf());
        }
        let dwarf = Arc::new(dwarf);
        let mut functions: Vec<_> = [own].into_iter().chain(separate).flat_map(functions).collect();
        // Among aliases, prefer `read` to `__read`.
        functions.sort_by_key(|Function { range, symbol, .. }| {
            (range.start, std::cmp::Reverse((symbol.starts_with('_'), symbol.len())))
        });
        Self { lines: addr2line::Context::from_arc_dwarf(dwarf.clone()).ok(), dwarf, functions }
    }

    /// The starts of the functions with this symbol, or with this name in C++ or Rust.
    pub fn addresses(&self, name: &str) -> Vec<u64> {
        let found =
            self.functions.iter().filter(|each| !each.indirect && has_name(&each.symbol, name));
        let mut addresses: Vec<_> = found.map(|function| function.range.start).collect();
        addresses.dedup();
        addresses
    }

    /// Copies of `bare` for the calls inlined at `address` and, last, the function that holds them.
    pub fn frames(&self, address: u64, bare: &Frame) -> Vec<Frame> {
        let mut frames = self.dwarf_frames(address, bare);
        let mut outermost = frames.pop().unwrap_or_else(|| bare.clone());
        if let Some(symbol) = self.symbol(address) {
            // DWARF gives C++ functions with internal linkage only their unqualified name.
            // It gives glibc's functions the aliases by which they call each other.
            let says_more =
                |name: &str| is_mangled(symbol) && !is_mangled(name) || name.starts_with("__GI_");
            if outermost.function.as_deref().is_none_or(says_more) {
                outermost.function = Some(symbol.to_owned());
            }
        }
        frames.push(outermost);
        for frame in &mut frames {
            frame.symbol = frame.function.take();
            frame.function = frame.symbol.as_deref().map(demangle);
        }
        frames
    }

    fn dwarf_frames(&self, address: u64, bare: &Frame) -> Vec<Frame> {
        let found = self.lines.as_ref().map(|lines| lines.find_frames(address).skip_all_loads());
        let Some(Ok(mut found)) = found else { return Vec::new() };
        std::iter::from_fn(|| found.next().ok()?)
            .take(MAX_INLINED)
            .map(|frame| Frame {
                function: frame.function.and_then(|name| Some(name.raw_name().ok()?.into_owned())),
                file: frame.location.as_ref().and_then(|place| place.file).map(str::to_owned),
                line: frame.location.and_then(|place| place.line),
                ..bare.clone()
            })
            .collect()
    }

    /// A stripped library keeps only its exported symbols, so the nearest one is not good enough:
    /// the address must be inside it.
    fn function(&self, address: u64) -> Option<&Function> {
        let after = self.functions.partition_point(|function| function.range.start <= address);
        self.functions[..after].last().filter(|function| function.range.contains(&address))
    }

    pub fn symbol(&self, address: u64) -> Option<&str> {
        self.function(address).map(|it| &it.symbol[..])
    }

    pub fn function_range(&self, address: u64) -> Option<Range<u64>> {
        self.function(address).map(|it| it.range.clone())
    }
}

fn functions(elf: &Elf) -> Vec<Function> {
    (elf.file.symbols().chain(elf.file.dynamic_symbols()))
        .filter(|symbol| symbol.kind() == SymbolKind::Text && !symbol.is_undefined())
        .filter_map(|symbol| {
            let name = symbol.name().ok()?.split('@').next()?;
            let end = match symbol.size() {
                // Assembly often gives no size. Such a function lasts until the next one starts,
                // or its section ends.
                0 => {
                    let section = elf.file.section_by_index(symbol.section_index()?).ok()?;
                    section.address().checked_add(section.size())?
                }
                size => symbol.address().checked_add(size)?,
            };
            let indirect = symbol.elf_symbol().st_type() == elf::STT_GNU_IFUNC;
            (1..=MAX_SYMBOL_BYTES).contains(&name.len()).then(|| Function {
                range: symbol.address()..end,
                symbol: name.to_owned(),
                indirect,
            })
        })
        .collect()
}
