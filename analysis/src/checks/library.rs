//! Loading each library of checks, as far as that can be done with no process in view.

use std::path::PathBuf;

use hindsight_symbols::{Exports, Fixup, Library, LoadedSegment, Value};
use hindsight_vmm::{
    AddrRange, CHECK_LIBRARIES, Definition, PAGE_SIZE, Protection, Relocation, Segment, Symbol,
    UserAddr,
};

use super::{LibraryError, LinkError, Linker};

type Result<T, E = LibraryError> = std::result::Result<T, E>;

/// As much as any section asks for.
const ALIGNMENT: u64 = 2 << 20;

pub struct Placed {
    pub path: PathBuf,
    pub bytes: Vec<u8>,
    pub exports: Exports,
    base: u64,
    library: Option<Library>,
}

pub fn place(paths: &[PathBuf]) -> Result<Vec<Placed>, LinkError> {
    let mut next = CHECK_LIBRARIES.start.0;
    let mut read = |path: &PathBuf| -> Result<Placed> {
        if !path.metadata()?.is_file() {
            return Err(LibraryError::NotAFile);
        }
        let (bytes, base, mut exports) = (std::fs::read(path)?, next, Exports::default());
        let library = Library::parse(&bytes).map_err(LibraryError::Unreadable)?;
        let len =
            library.segments.iter().map(|it| it.address.saturating_add(it.len)).max().unwrap_or(0);
        if len > CHECK_LIBRARIES.end.0 - base {
            return Err(LibraryError::TooLarge);
        }
        next = (base + len).next_multiple_of(ALIGNMENT);
        exports.add(&bytes);
        Ok(Placed { path: path.clone(), bytes, exports, base, library: Some(library) })
    };
    paths
        .iter()
        .map(|path| read(path).map_err(|source| LinkError::Library { path: path.clone(), source }))
        .collect()
}

impl Placed {
    pub fn definition(&self, name: &str) -> Option<Definition> {
        let export = self.exports.0.get(name).filter(|export| export.is_global)?;
        Some(Definition {
            file: None,
            address: self.base.wrapping_add(export.address),
            is_indirect: export.is_indirect,
        })
    }
}

fn index(offset: u64) -> usize {
    usize::try_from(offset).expect("usize has 64 bits")
}

fn segment(
    base: u64,
    LoadedSegment { address, len, bytes, is_writable, is_executable }: LoadedSegment,
) -> Result<Segment> {
    if bytes.len() as u64 > len {
        return Err(LibraryError::SegmentTooSmall);
    }
    let (start, padding) = (base + address, address % PAGE_SIZE);
    Ok(Segment {
        range: AddrRange::new(start - padding, (start + len).next_multiple_of(PAGE_SIZE)),
        protection: Protection { read: true, write: is_writable, execute: is_executable },
        bytes: [vec![0; index(padding)], bytes].concat(),
    })
}

/// The eight writable bytes at `address`.
fn word(segments: &mut [Segment], address: u64) -> Result<&mut [u8; 8]> {
    let holds = |it: &&mut Segment| {
        it.protection.write && it.range.contains(UserAddr(address)) && it.range.end.0 - address >= 8
    };
    let segment = segments.iter_mut().find(holds).ok_or(LibraryError::TextRelocation)?;
    let offset = index(address - segment.range.start.0);
    segment.bytes.resize(segment.bytes.len().max(offset + 8), 0);
    Ok(segment.bytes[offset..].first_chunk_mut().expect("it has just been made long enough"))
}

impl Linker<'_> {
    pub(super) fn load(&mut self, index: usize) -> Result<()> {
        let base = self.libraries[index].base;
        let Some(Library { segments, fixups, constructors }) = self.libraries[index].library.take()
        else {
            return Ok(());
        };
        let segments = segments.into_iter().filter(|it| it.len > 0).map(|it| segment(base, it));
        let (mut segments, mut missing) = (segments.collect::<Result<Vec<Segment>>>()?, Vec::new());
        for Fixup { address, value, is_constant } in fixups {
            let at = base.wrapping_add(address);
            let place = word(&mut segments, at)?;
            let (symbol, addend) = match value {
                Value::Own(address) => {
                    place.copy_from_slice(&base.wrapping_add(address).to_le_bytes());
                    continue;
                }
                Value::Chosen(address) => {
                    let definitions = vec![Definition {
                        file: None,
                        address: base.wrapping_add(address),
                        is_indirect: true,
                    }];
                    (
                        self.add_symbol(Symbol {
                            name: String::new(),
                            definitions,
                            is_weak: false,
                        }),
                        0,
                    )
                }
                Value::Import { name, is_weak, addend } => match self.symbol(&name, is_weak) {
                    Some(symbol) => (symbol, addend),
                    None => {
                        missing.push(name);
                        continue;
                    }
                },
            };
            self.checks.relocations.push(Relocation { at, symbol, addend, is_constant });
        }
        if !missing.is_empty() {
            missing.sort();
            missing.dedup();
            return Err(LibraryError::Undefined(missing));
        }
        for address in constructors {
            let function = u64::from_le_bytes(*word(&mut segments, base.wrapping_add(address))?);
            self.checks.constructors.extend((function != 0).then_some(function));
        }
        self.checks.segments.append(&mut segments);
        Ok(())
    }
}
