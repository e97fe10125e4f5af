//! What ties an ELF file to its debug information, read without loading the whole file.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ReadCache};

/// Ids are hashes. One of another size could not name a file.
const BUILD_ID_BYTES: std::ops::RangeInclusive<usize> = 2..=64;

/// The content of a GNU build id note, in hexadecimal.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct BuildId(String);

impl BuildId {
    fn new(bytes: &[u8]) -> Option<Self> {
        let digits = bytes.iter().map(|byte| format!("{byte:02x}"));
        BUILD_ID_BYTES.contains(&bytes.len()).then(|| Self(digits.collect()))
    }

    /// The reverse of [`Self::as_str`].
    pub(crate) fn parse(digits: &str) -> Option<Self> {
        let is_hex = digits.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
        let is_whole =
            digits.len().is_multiple_of(2) && BUILD_ID_BYTES.contains(&(digits.len() / 2));
        (is_hex && is_whole).then(|| Self(digits.to_owned()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Where debuggers look for it, below a directory of debug files.
    pub fn path(&self) -> PathBuf {
        format!(".build-id/{}/{}.debug", &self.0[..2], &self.0[2..]).into()
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Identity {
    pub build_id: Option<BuildId>,
    /// From `.gnu_debuglink`: the debug file's name, without a directory, and its CRC.
    pub link: Option<(PathBuf, u32)>,
    /// From `.gnu_debugaltlink`: the file into which dwz moved what several files had in common.
    pub supplement: Option<(PathBuf, BuildId)>,
    pub has_dwarf: bool,
    pub is_kernel: bool,
    /// It is a `.dwo` or a `.dwp` file.
    pub is_split: bool,
    /// It has DWARF, strings for another file's DWARF, or a full symbol table.
    pub is_informative: bool,
}

impl Identity {
    /// None unless it is a regular file in ELF format.
    pub fn read(path: &Path) -> Option<Self> {
        // A recording chooses some of the paths, and opening a FIFO would wait for ever.
        let data = ReadCache::new(path.is_file().then(|| File::open(path).ok())??);
        let file = ElfFile64::<LittleEndian, _>::parse(&data).ok()?;
        let has = |name| file.section_by_name(name).is_some();
        let path = |bytes| Path::new(OsStr::from_bytes(bytes));
        let link = file.gnu_debuglink().ok().flatten();
        let supplement = file.gnu_debugaltlink().ok().flatten();
        Some(Self {
            build_id: file.build_id().ok().flatten().and_then(BuildId::new),
            link: link.and_then(|(name, crc)| Some((path(name).file_name()?.into(), crc))),
            supplement: supplement
                .and_then(|(name, id)| Some((path(name).into(), BuildId::new(id)?))),
            has_dwarf: has(".debug_info") || has(".zdebug_info"),
            is_kernel: has(crate::kernel_symbols::MARK),
            is_split: has(".debug_info.dwo"),
            is_informative: [".debug_info", ".zdebug_info", ".debug_str", ".symtab"]
                .into_iter()
                .any(has),
        })
    }
}

/// The checksum that `.gnu_debuglink` gives.
pub(crate) fn crc(path: &Path) -> Option<u32> {
    let (mut file, mut hasher) = (File::open(path).ok()?, crc32fast::Hasher::new());
    let mut block = vec![0; 1 << 16];
    loop {
        match file.read(&mut block).ok()? {
            0 => return Some(hasher.finalize()),
            len => hasher.update(&block[..len]),
        }
    }
}
