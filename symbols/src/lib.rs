//! Backtraces, source lines and assertion records from recorded programs.
//!
//! The caller supplies mappings, registers and memory. All of them, and the files, are untrusted:
//! what cannot be understood gives a shorter or barer answer, never an error.

mod binary;
mod cfi;
mod debuginfod;
mod demangle;
mod epilogue;
mod identity;
mod kallsyms;
mod kernel_symbols;
mod layout;
mod lines;
mod linking;
mod module;
mod names;
mod rendezvous;
mod search;
mod sites;
mod sources;
mod split;
mod tail_calls;
mod thread_locals;
mod types;
mod unwind;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::{Path, PathBuf};

pub use binary::{Binary, FunctionSymbol};
pub use debuginfod::{Debuginfod, DebuginfodServers};
pub use identity::BuildId;
pub use layout::Layout;
pub use lines::{LineRow, LineTable};
pub use linking::{Export, Exports, Fixup, Library, LoadedSegment, Value};
use module::Module;
pub use rendezvous::Rendezvous;
pub use search::{DebugFile, DebugFiles, SYSTEM_DEBUG_DIRECTORY, Search};
pub use sites::{SiteRecord, list_sites};
pub use sources::{SourceFile, SourceMap, read_source};
pub use thread_locals::ThreadLocalClues;
use unwind::{Activation, Memory};

/// The most machine frames in a backtrace. A stack that overflowed has far more.
const MAX_DEPTH: usize = 256;

/// The name of the frame between a signal handler and the code that it interrupted.
pub const SIGNAL_FRAME: &str = "<signal handler called>";

/// Part of a file in the program's memory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    /// The position in the file of `range.start`.
    pub offset: u64,
    /// The path by which the program knew the file.
    pub name: Vec<u8>,
    /// Where its content is now.
    pub path: PathBuf,
}

/// One call in a backtrace. An inlined call has the same address as its caller.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// The next instruction that the frame will execute.
    pub address: u64,
    pub function: Option<String>,
    /// The same, as the linker has it.
    pub symbol: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The name of the mapping that holds the code.
    pub module: Option<Vec<u8>>,
}

/// Where an assertion is written, and what it says.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    pub file: String,
    pub line: u32,
    pub expression: String,
}

/// A cache of parsed files.
#[derive(Default)]
pub struct Symbols {
    search: Search,
    modules: Modules,
}

impl Symbols {
    pub fn new(search: Search) -> Self {
        Self { search, modules: Modules::default() }
    }

    /// A thread's calls, innermost first.
    ///
    /// `gprs` are in the order of their x86 encoding. `read` fills its buffer from the program's
    /// memory, or returns false.
    pub fn backtrace(
        &mut self,
        mappings: &[Mapping],
        gprs: [u64; 16],
        rip: u64,
        read: &mut dyn FnMut(u64, &mut [u8]) -> bool,
    ) -> Vec<Frame> {
        let mut memory = Memory(read);
        let mut frames = Vec::new();
        let mut activation = Activation::innermost(gprs, rip);
        // Where the last frame is, and where its function starts.
        let mut above = None;
        for _ in 0..MAX_DEPTH {
            let mapping = mapping_at(mappings, activation.instruction());
            let code =
                mapping.and_then(|mapping| self.modules.locate(mapping, activation.instruction()));
            let bare = Frame {
                address: activation.pc,
                module: mapping.map(|mapping| mapping.name.clone()),
                ..Frame::default()
            };
            let caller = if activation.returns_from_signal(&mut memory) {
                frames.push(Frame { function: Some(SIGNAL_FRAME.to_owned()), ..bare });
                above = None;
                activation.interrupted_by_signal(&mut memory)
            } else {
                let (at, mut start) = (activation.instruction(), None);
                match code {
                    Some((module, address)) => {
                        let (names, bias) =
                            (&module.debug(&self.search).names, at.wrapping_sub(address));
                        let above =
                            above.filter(|_| mapping.is_some_and(|it| !is_c_library(&it.name)));
                        if let Some(above) = above {
                            frames.extend(tail_calls::frames(
                                (names, bias),
                                &bare,
                                above,
                                &mut memory,
                            ));
                        }
                        frames.extend(names.frames(address, &bare));
                        start = names.function_range(address).map(|it| it.start.wrapping_add(bias));
                    }
                    None => frames.push(bare),
                }
                above = Some((at, start));
                activation.caller(
                    code.map(|(module, at)| (module.cfi(at, &self.search), at)),
                    &mut memory,
                )
            };
            match caller {
                Some(caller) => activation = caller,
                None => break,
            }
        }
        for frame in &mut frames {
            frame.file = frame.file.as_deref().map(|file| self.search.source_map.apply(file));
        }
        frames
    }

    /// The record of the assertion whose site is at `address`.
    pub fn site(&mut self, mappings: &[Mapping], address: u64) -> Option<Site> {
        let (module, address) = self.modules.locate(mapping_at(mappings, address)?, address)?;
        let site = module.site(address)?;
        Some(Site { file: self.search.source_map.apply(&site.file), ..site })
    }

    /// Where the functions called `name` start in memory, in order of address.
    ///
    /// `name` is a symbol, or a C++ or Rust path with or without its parameters. There may be several:
    /// overloads, static functions, and one in each library. Calls that were inlined are not among
    /// them, nor are indirect functions such as glibc's `memcpy`, whose symbol only picks the code.
    pub fn function_addresses(&mut self, mappings: &[Mapping], name: &str) -> Vec<u64> {
        let mut found = BTreeSet::new();
        for Mapping { range, offset, name: file, path } in mappings {
            if let Some(module) = self.modules.open(path, file)
                && let Some(bias) = module.layout.bias(range.clone(), *offset)
            {
                let linked = module.debug(&self.search).names.addresses(name);
                let loaded = linked.into_iter().map(|address| address.wrapping_add(bias));
                found.extend(loaded.filter(|address| range.contains(address)));
            }
        }
        found.into_iter().collect()
    }

    /// The debug files in use for the stored file at `path`, which the program knew as `name`.
    pub fn debug_files(&mut self, path: &Path, name: &[u8]) -> DebugFiles {
        let module = self.modules.open(path, name);
        module.map(|module| module.debug(&self.search).files.clone()).unwrap_or_default()
    }

    /// The files that it was compiled from.
    pub fn source_files(&mut self, path: &Path, name: &[u8]) -> Vec<SourceFile> {
        let Some(module) = self.modules.open(path, name) else { return Vec::new() };
        sources::list(&module.debug(&self.search).names.dwarf, &self.search.source_map)
    }

    /// The files into which `-gsplit-dwarf` has put the rest of its debug information.
    pub fn split_files(&mut self, path: &Path, name: &[u8]) -> Vec<SourceFile> {
        let Some(module) = self.modules.open(path, name) else { return Vec::new() };
        split::list(&module.debug(&self.search).names.dwarf, name, &self.search)
    }
}

#[derive(Default)]
struct Modules(BTreeMap<PathBuf, Option<Module>>);

impl Modules {
    fn open(&mut self, path: &Path, name: &[u8]) -> Option<&Module> {
        self.0.entry(path.to_owned()).or_insert_with(|| Module::open(path, name)).as_ref()
    }

    /// The file whose code is at `address`, and the address that the linker gave that code.
    fn locate(&mut self, mapping: &Mapping, address: u64) -> Option<(&Module, u64)> {
        let module = self.open(&mapping.path, &mapping.name)?;
        let offset = mapping.offset.checked_add(address - mapping.range.start)?;
        let bias = module.layout.bias(address..address + 1, offset)?;
        Some((module, address.wrapping_sub(bias)))
    }
}

/// Whether the shared library at this path is glibc or musl, going by its name.
pub fn is_c_library(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    ["libc.so", "libc-2.", "libc.musl", "ld-musl", "libpthread"]
        .iter()
        .any(|it| name.starts_with(it.as_bytes()))
}

/// The same for glibc's dynamic loader.
pub fn is_loader(path: &[u8]) -> bool {
    let name = path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
    name.starts_with(b"ld-linux") || name.starts_with(b"ld-2.")
}

fn mapping_at(mappings: &[Mapping], address: u64) -> Option<&Mapping> {
    mappings.iter().find(|mapping| mapping.range.contains(&address))
}
