//! Finding the debug information that was split off a file.
//!
//! The places are gdb's ("Separate Debug Files" in its manual) and a few more. A name is never
//! enough: a candidate must have the right build id or, where there is none to compare, CRC.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::debuginfod::Debuginfod;
use crate::identity::{BuildId, Identity, crc};
use crate::kernel_symbols;
use crate::sources::SourceMap;

/// Where distributions install debug files.
pub const SYSTEM_DEBUG_DIRECTORY: &str = "/usr/lib/debug";

/// Where to look for debug files and sources.
#[derive(Clone, Debug)]
pub struct Search {
    /// Tried in order, and before [`SYSTEM_DEBUG_DIRECTORY`].
    pub directories: Vec<PathBuf>,
    pub source_map: SourceMap,
    /// Asked last. It is there only if the user has asked for it.
    pub debuginfod: Option<Debuginfod>,
    /// Where a debug file may be made, for a kernel that has none.
    pub cache: Option<PathBuf>,
    /// Hears of a debug file from another build, and of a server that fails.
    pub warn: fn(&str),
}

impl Default for Search {
    fn default() -> Self {
        let source_map = SourceMap::default();
        Self { directories: Vec::new(), source_map, debuginfod: None, cache: None, warn: |_| {} }
    }
}

/// A file that holds debug information for another.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DebugFile {
    pub path: PathBuf,
    /// A search finds the file again at [`BuildId::path`] in any of its directories.
    pub build_id: Option<BuildId>,
    /// The name that its owner's `.gnu_debuglink` gives. That too is found in any of them.
    pub link_name: Option<PathBuf>,
}

/// What was found for one file. Both are empty if it holds all of its own DWARF.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DebugFiles {
    pub separate: Option<DebugFile>,
    /// What dwz moved out of the DWARF, to share it with other files.
    pub supplement: Option<DebugFile>,
}

impl DebugFiles {
    pub fn iter(&self) -> impl Iterator<Item = &DebugFile> {
        self.separate.iter().chain(&self.supplement)
    }
}

impl Search {
    /// The debug files of the file at `path`, which the program knew as `name`.
    pub fn debug_files(&self, path: &Path, name: &[u8]) -> DebugFiles {
        let Some(owner) = Identity::read(path) else { return DebugFiles::default() };
        let name = Path::new(OsStr::from_bytes(name));
        let separate = if owner.has_dwarf { None } else { self.separate(&owner, name) };
        let separate = separate.or_else(|| {
            let id = owner.build_id.clone().filter(|_| owner.is_kernel && !owner.is_informative)?;
            let path = kernel_symbols::make(path, &id, self.cache.as_ref()?)?;
            Some(DebugFile { path, build_id: Some(id), link_name: None })
        });
        let supplement = match &separate {
            Some(DebugFile { path, .. }) => {
                Identity::read(path).and_then(|holder| self.supplement(&holder, path))
            }
            None => self.supplement(&owner, name),
        };
        DebugFiles { separate, supplement }
    }

    fn separate(&self, owner: &Identity, name: &Path) -> Option<DebugFile> {
        let link_name = owner.link.as_ref().map(|(name, _)| name.clone());
        let mut candidates = Vec::new();
        if let Some(id) = &owner.build_id {
            candidates.extend(self.roots().map(|root| root.join(id.path())));
        }
        let home = name.parent().unwrap_or(name);
        let usual = name.file_name().map(|file| Path::new(file).with_added_extension("debug"));
        for file in link_name.iter().chain(&usual) {
            candidates.extend(self.directories.iter().map(|root| root.join(file)));
            candidates.extend([home.join(file), home.join(".debug").join(file)]);
            candidates.extend(self.roots().map(|root| below(&root, home).join(file)));
        }
        // A copy from before it was stripped.
        if let Some(file) = name.file_name() {
            candidates.extend(self.directories.iter().map(|root| root.join(file)));
        }

        let checksum = owner.link.as_ref().map(|&(_, crc)| crc);
        let path = self.choose(candidates, owner.build_id.as_ref(), checksum, name)?;
        let build_id = owner.build_id.clone().filter(|id| {
            Identity::read(&path).is_some_and(|found| found.build_id.as_ref() == Some(id))
        });
        Some(DebugFile { path, build_id, link_name })
    }

    /// `holder` is the file with the DWARF, and lies or lay at `place`.
    fn supplement(&self, holder: &Identity, place: &Path) -> Option<DebugFile> {
        let (name, id) = holder.supplement.as_ref()?;
        let mut candidates: Vec<_> = self.roots().map(|root| root.join(id.path())).collect();
        let resolved = place.canonicalize().unwrap_or_else(|_| place.to_owned());
        candidates.extend(resolved.parent().map(|home| home.join(name)));
        // A package that was unpacked elsewhere still names the place where it would be installed.
        let inside = name.strip_prefix(SYSTEM_DEBUG_DIRECTORY).unwrap_or(name);
        candidates.extend(self.roots().map(|root| below(&root, inside)));
        candidates.extend(self.roots().filter_map(|root| Some(root.join(name.file_name()?))));
        let path = self.choose(candidates, Some(id), None, place)?;
        Some(DebugFile { path, build_id: Some(id.clone()), link_name: None })
    }

    /// The first match that has DWARF, or else the first that has anything.
    fn choose(
        &self,
        candidates: Vec<PathBuf>,
        id: Option<&BuildId>,
        checksum: Option<u32>,
        owner: &Path,
    ) -> Option<PathBuf> {
        let (mut bare, mut stranger) = (None, None);
        for path in candidates {
            let Some(found) = Identity::read(&path).filter(|found| found.is_informative) else {
                continue;
            };
            let matches = match (id, &found.build_id) {
                (Some(wanted), Some(found)) => wanted == found,
                _ => checksum.is_some() && crc(&path) == checksum,
            };
            match (matches, found.has_dwarf) {
                (true, true) => return Some(path),
                (true, false) => bare = bare.or(Some(path)),
                (false, _) => stranger = stranger.or(Some(path)),
            }
        }
        let fetched = id.and_then(|id| self.debuginfod.as_ref()?.fetch(id, self.warn));
        let chosen = fetched.or(bare);
        if let (None, Some(stranger)) = (&chosen, stranger) {
            let (stranger, owner) = (stranger.display(), owner.display());
            (self.warn)(&format!("{stranger} is not from the same build as {owner}"));
        }
        chosen
    }

    /// Each directory may also be the root of an unpacked package.
    fn roots(&self) -> impl Iterator<Item = PathBuf> {
        let system = Path::new(SYSTEM_DEBUG_DIRECTORY);
        let chosen = self.directories.iter().flat_map(|root| [root.clone(), below(root, system)]);
        chosen.chain([system.to_owned()])
    }
}

fn below(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}
