//! Where a program keeps `struct r_debug`, through which its loader talks to debuggers.

use std::fs::File;
use std::path::Path;

use object::read::elf::{Dyn, ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, Object, ObjectSymbol, ReadCache, elf};

/// Addresses are those that the linker gave.
#[derive(Clone, Copy, Debug)]
pub enum Rendezvous {
    /// The loader stores its address here, in the `DT_DEBUG` entry.
    NamedAt(u64),
    /// A program that is its own loader has it here.
    At(u64),
}

impl Rendezvous {
    pub fn read(path: &Path) -> Option<Self> {
        const ENTRY_BYTES: u64 = 16;
        const VALUE_AT: u64 = 8;
        let data = ReadCache::new(File::open(path).ok()?);
        let file = ElfFile64::<LE, _>::parse(&data).ok()?;
        let entry = file.elf_program_headers().iter().find_map(|segment| {
            let entries = segment.dynamic(LE, &data).ok()??;
            let index = entries.iter().position(|entry| entry.d_tag(LE) == elf::DT_DEBUG)?;
            segment.p_vaddr(LE).checked_add(index as u64 * ENTRY_BYTES + VALUE_AT)
        });
        entry.map(Self::NamedAt).or_else(|| {
            let mut symbols = file.symbols().chain(file.dynamic_symbols());
            let symbol = symbols.find(|it| it.name() == Ok("_r_debug") && !it.is_undefined())?;
            Some(Self::At(symbol.address()))
        })
    }
}
