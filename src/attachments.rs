//! Where debug files and sources lie in a pack, and how they are found there again.
//!
//! `debug/` is laid out as `/usr/lib/debug` is. Below `sources/`, a file has the path that it was
//! compiled under, in one tree for absolute paths and one for relative ones.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;
use hindsight_replay_log::{Attachment, DEBUG, Recording, SOURCES, is_attachable};
use hindsight_symbols::{DebugFile, Search};

const ABSOLUTE: &str = "absolute";
const RELATIVE: &str = "relative";
/// Each becomes an argument of gdb's.
const MOST_RULES: usize = 256;

#[derive(Default)]
pub struct Attachments(pub BTreeMap<String, Attachment>);

impl Attachments {
    /// `owner` is the path by which the program knew the file that this one describes. False if no
    /// name in a pack can stand for it.
    pub fn add_debug_file(&mut self, file: &DebugFile, owner: &[u8]) -> bool {
        let beside =
            || Some(Path::new(OsStr::from_bytes(owner)).with_file_name(file.link_name.as_ref()?));
        let place = file.build_id.as_ref().map(|id| id.path()).or_else(beside);
        place.as_deref().and_then(Path::to_str).is_some_and(|it| self.add(DEBUG, it, &file.path))
    }

    /// The same for a file of split DWARF, which gdb looks for under this path.
    pub fn add_split_file(&mut self, path: &str, found: &Path) -> bool {
        self.add(DEBUG, path, found)
    }

    /// The same for the file that was compiled as `compiled`.
    pub fn add_source(&mut self, compiled: &str, found: &Path) -> bool {
        let tree = if compiled.starts_with('/') { ABSOLUTE } else { RELATIVE };
        self.add(&format!("{SOURCES}/{tree}"), compiled, found)
    }

    /// A debugger will use `path` as it is, so each directory that a `..` leaves must exist.
    fn add(&mut self, tree: &str, path: &str, content: &Path) -> bool {
        let (mut parts, mut entries) = (vec![tree], Vec::new());
        for part in path.split('/') {
            match part {
                "" | "." => {}
                ".." if parts.len() == 1 => return false,
                ".." => {
                    entries.push((parts.join("/"), Attachment::Directory));
                    parts.pop();
                }
                _ => parts.push(part),
            }
        }
        entries.push((parts.join("/"), Attachment::File(content.into())));
        let fits = entries.iter().all(|(name, _)| is_attachable(name));
        self.0.extend(entries.into_iter().filter(|_| fits));
        fits
    }
}

/// Adds what the recording's pack brought to the places that the user named.
pub fn search_in(recording: &Recording, mut search: Search) -> Result<Search> {
    let attachments = recording.attachments()?;
    search.directories.extend(attachments.debug);
    let Some(sources) = attachments.sources else { return Ok(search) };
    // A rule for the root itself would also catch the files that the pack lacks.
    for (tree, prefix) in [(ABSOLUTE, "/"), (RELATIVE, ""), (RELATIVE, "./")] {
        let tops = sources.join(tree).read_dir().into_iter().flatten().flatten();
        for top in tops.take(MOST_RULES) {
            if let (Some(name), Some(path)) = (top.file_name().to_str(), top.path().to_str())
                && !name.contains(char::is_control)
            {
                search.source_map.add(&format!("{prefix}{name}"), path);
            }
        }
    }
    if let Some(relative) = sources.join(RELATIVE).to_str().filter(|it| Path::new(it).is_dir()) {
        search.source_map.add(".", relative);
    }
    Ok(search)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_keeps_the_directories_on_its_way_and_never_climbs_out() {
        let (mut attachments, file) = (Attachments::default(), Path::new("file"));
        assert!(attachments.add_source("/b/obj/../src/./a.c", file));
        assert!(attachments.add_source("./a.c", file));
        for path in ["../a.c", "/b/../../a.c", "/c/../a\n.c"] {
            assert!(!attachments.add_source(path, file));
        }
        let names =
            ["sources/absolute/b/obj", "sources/absolute/b/src/a.c", "sources/relative/a.c"];
        assert!(attachments.0.keys().eq(names));
    }
}
