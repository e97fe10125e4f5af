//! The programs and libraries of a recording, as places for checks and as sources of symbols.

use std::collections::BTreeSet;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use hindsight_replay_log::{FileHash, IndexedFile, Recording};
use hindsight_symbols::{Exports, Layout, Symbols};
use hindsight_vmm::{Definition, loops_to_start};

use crate::error::Result;

/// No program links to the vDSO. Its `clock_gettime` would hide the C library's, which sets `errno`,
/// and a check on that name would run twice for each call.
const VDSO: &[u8] = b"[vdso]";

pub struct File {
    hash: FileHash,
    pub name: Vec<u8>,
    pub path: PathBuf,
    pub exports: Exports,
    /// What turns an address of the linker's into a distance from the file's start.
    bias: u64,
    is_program: bool,
}

/// Programs come first, and then libraries in the order in which they were loaded.
pub struct Recorded(Vec<File>);

impl Recorded {
    pub fn list(recording: &Recording, symbols: &mut Symbols) -> Result<Self> {
        // Damage is for the replay to report, when it gets there.
        let ((index, _), mut files) = (recording.indexer()?.finish(), Vec::new());
        for &IndexedFile { hash, ref first_name, is_program, .. } in index.files() {
            let Some(name) = first_name.clone().filter(|name| name != VDSO) else { continue };
            let path = recording.open_file(hash)?.path;
            let bias = Layout::read(&path)
                .and_then(|it| it.bias(it.code().first()?.clone(), it.code().first()?.start));
            let exports = bias.map(|_| symbols.exports(&path, &name)).unwrap_or_default();
            files.push(File { hash, name, path, exports, bias: bias.unwrap_or(0), is_program });
        }
        files.retain(|file| !file.exports.0.is_empty());
        files.sort_by_key(|file| !file.is_program);
        Ok(Self(files))
    }

    pub fn entries(&self, function: &str, symbols: &mut Symbols) -> Vec<(FileHash, u64)> {
        let in_file = |file: &File| {
            let (hash, offsets) =
                (file.hash, symbols.function_offsets(&file.path, &file.name, function));
            offsets.into_iter().map(move |offset| (hash, offset))
        };
        self.0.iter().flat_map(in_file).collect()
    }

    /// The compiler's specialised copies of a function, whose arguments are not the function's.
    pub fn clones(&self, function: &str) -> BTreeSet<&str> {
        let prefix = format!("{function}.");
        let names = self.0.iter().flat_map(|file| {
            file.exports
                .0
                .range(prefix.clone()..)
                .map(|it| it.0.as_str())
                .take_while(|name| name.starts_with(&prefix))
        });
        names
            .filter(|name| {
                [".constprop", ".isra", ".part", ".specialized"]
                    .iter()
                    .any(|kind| name.contains(kind))
                    && !name.ends_with(".cold")
            })
            .collect()
    }

    pub fn loops_to_start(&self, function: &str) -> bool {
        self.definitions(function).any(|(file, definition)| {
            let mut code = vec![
                0;
                usize::try_from(file.exports.0[function].len)
                    .map_or(0, |len| len.min(1 << 20))
            ];
            let read = std::fs::File::open(&file.path)
                .and_then(|it| it.read_exact_at(&mut code, definition.address));
            read.is_ok() && loops_to_start(&code)
        })
    }

    /// Whether a program's `static` of this name comes before a library's global.
    pub fn hides_global(&self, name: &str) -> bool {
        let mut globals = self.definitions(name).map(|(file, _)| file.exports.0[name].is_global);
        globals.next() == Some(false) && globals.any(|is_global| is_global)
    }

    /// The programs' come before the libraries', and among either the global ones come first.
    pub fn definitions(&self, name: &str) -> impl Iterator<Item = (&File, Definition)> {
        [(true, true), (true, false), (false, true), (false, false)].into_iter().flat_map(
            move |(is_program, is_global)| {
                self.0.iter().filter(move |file| file.is_program == is_program).filter_map(
                    move |file| {
                        let export = file
                            .exports
                            .0
                            .get(name)
                            .filter(|export| export.is_global == is_global)?;
                        let address = export.address.wrapping_add(file.bias);
                        Some((
                            file,
                            Definition {
                                file: Some(file.hash),
                                address,
                                is_indirect: export.is_indirect,
                            },
                        ))
                    },
                )
            },
        )
    }
}
