//! The source files that DWARF names, and where they are now.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use gimli::{Dwarf, FileEntry, LineProgramHeader, Reader, Unit};

use crate::module::Bytes;

/// Rules that replace the start of a source file's path, as gdb's `substitute-path` does: the first
/// that fits applies, and only to whole components.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceMap(Vec<(String, String)>);

impl SourceMap {
    pub fn add(&mut self, from: &str, to: &str) {
        let [from, to] = [from, to].map(|path| path.trim_end_matches('/').to_owned());
        self.0.push((from, to));
    }

    /// Neither side ends in a slash, so the root is empty.
    pub fn rules(&self) -> &[(String, String)] {
        &self.0
    }

    pub fn apply(&self, path: &str) -> String {
        let mapped = self.0.iter().find_map(|(from, to)| {
            let rest = path.strip_prefix(from)?;
            (rest.is_empty() || rest.starts_with('/')).then(|| format!("{to}{rest}"))
        });
        mapped.unwrap_or_else(|| path.to_owned())
    }
}

/// The content of a source file. The path is a recording's, so it may name anything.
pub fn read_source(path: &str) -> Option<Vec<u8>> {
    const MOST_BYTES: u64 = 32 << 20;
    let metadata = std::fs::metadata(path).ok()?;
    // What is in /proc has no length, and may never end.
    let is_plain = metadata.is_file() && (1..MOST_BYTES).contains(&metadata.len());
    is_plain.then(|| std::fs::read(path).ok()).flatten()
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SourceFile {
    /// Its path when it was compiled.
    pub compiled: String,
    /// Its path after the source map, if a regular file is there. The DWARF chose that path, so
    /// it may be any file on this machine.
    pub found: Option<PathBuf>,
}

/// Every file in the line tables, headers included, in order of path.
pub(crate) fn list(dwarf: &Dwarf<Bytes>, map: &SourceMap) -> Vec<SourceFile> {
    let mut paths = BTreeSet::new();
    let mut headers = dwarf.units();
    while let Ok(Some(header)) = headers.next() {
        if let Ok(unit) = dwarf.unit(header) {
            paths.extend(unit_files(dwarf, &unit));
        }
    }
    let locate = |compiled: String| {
        let found = Some(PathBuf::from(map.apply(&compiled))).filter(|path| path.is_file());
        SourceFile { compiled, found }
    };
    paths.into_iter().map(locate).collect()
}

fn unit_files(dwarf: &Dwarf<Bytes>, unit: &Unit<Bytes>) -> Vec<String> {
    let Some(header) = unit.line_program.as_ref().map(|program| program.header()) else {
        return Vec::new();
    };
    header.file_names().iter().filter_map(|file| file_path(dwarf, unit, header, file)).collect()
}

pub(crate) fn file_path(
    dwarf: &Dwarf<Bytes>,
    unit: &Unit<Bytes>,
    header: &LineProgramHeader<Bytes>,
    file: &FileEntry<Bytes>,
) -> Option<String> {
    let text = |bytes: &Bytes| Some(bytes.to_string_lossy().ok()?.into_owned());
    let attribute = |value| text(&dwarf.attr_string(unit, value).ok()?);
    let home = unit.comp_dir.as_ref().and_then(text).unwrap_or_default();
    // Directory 0 is the compiler's own.
    let directory = file.directory(header).filter(|_| file.directory_index() != 0);
    let directory = Path::new(&home).join(directory.and_then(attribute).unwrap_or_default());
    directory.join(attribute(file.path_name())?).into_os_string().into_string().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_rule_that_fits_whole_components_applies() {
        let mut map = SourceMap::default();
        map.add("/build/", "/src/");
        map.add("/build/lib", "/never");
        map.add(".", "/glibc");
        assert_eq!(map.apply("/build/lib/a.c"), "/src/lib/a.c");
        assert_eq!(map.apply("/builder/a.c"), "/builder/a.c");
        assert_eq!(map.apply("./io/read.c"), "/glibc/io/read.c");
        assert_eq!(map.apply("../a.c"), "../a.c");
    }
}
