//! One ELF file, parsed once into the tables that the rest of the crate searches.

use std::cell::OnceCell;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use object::{CompressionFormat, LittleEndian, Object, ObjectSection};

use crate::cfi::CallFrames;
use crate::names::Names;
use crate::sites::Sites;
use crate::{DebugFiles, Layout, Search, Site};

/// A larger file is not read, and so has no symbols.
const MAX_FILE_BYTES: u64 = 8 << 30;
/// The largest size that a compressed section may claim, and how many times its stored size.
const MAX_EXPANDED_BYTES: u64 = 2 << 30;
const MAX_EXPANSION: u64 = 1024;

/// A shared view of some of a file's bytes.
pub(crate) type Bytes = gimli::EndianRcSlice<gimli::LittleEndian>;

pub(crate) struct Module {
    pub layout: Layout,
    cfi: CallFrames,
    sites: Sites,
    content: Bytes,
    path: PathBuf,
    name: Vec<u8>,
    /// Not every question needs it, and finding it may take a download.
    debug: OnceCell<DebugInformation>,
}

pub(crate) struct DebugInformation {
    pub files: DebugFiles,
    pub names: Names,
    /// Stripping moves `.debug_frame` to the debug file.
    cfi: Option<CallFrames>,
}

impl Module {
    /// `name` is the path by which the program knew it.
    pub fn open(path: &Path, name: &[u8]) -> Option<Self> {
        let (layout, content) = (Layout::read(path)?, load(path)?);
        let elf = Elf::parse(&content)?;
        let (cfi, sites) = (CallFrames::new(&elf), Sites::new(&elf));
        let (path, name) = (path.to_owned(), name.to_owned());
        Some(Self { layout, cfi, sites, content, path, name, debug: OnceCell::new() })
    }

    pub fn debug(&self, search: &Search) -> &DebugInformation {
        self.debug.get_or_init(|| {
            let files = search.debug_files(&self.path, &self.name);
            let contents = [&files.separate, &files.supplement]
                .map(|file| file.as_ref().and_then(|file| load(&file.path)));
            let [separate, supplement] =
                contents.each_ref().map(|content| Elf::parse(content.as_ref()?));
            let own = Elf::parse(&self.content).expect("it was parsed when it was opened");
            let names = Names::new(&own, separate.as_ref(), supplement.as_ref());
            DebugInformation { files, names, cfi: separate.as_ref().map(CallFrames::new) }
        })
    }

    /// The table that describes the code at `address`.
    pub fn cfi(&self, address: u64, search: &Search) -> &CallFrames {
        let separate = self.debug(search).cfi.as_ref();
        separate.filter(|cfi| cfi.covers(address)).unwrap_or(&self.cfi)
    }

    pub fn site(&self, address: u64) -> Option<Site> {
        self.sites.find(address, |address| self.layout.bytes_at(&self.content, address))
    }
}

/// A file while it is being parsed.
pub(crate) struct Elf<'a> {
    pub file: object::read::elf::ElfFile64<'a, LittleEndian>,
    content: &'a Bytes,
}

impl<'a> Elf<'a> {
    pub fn parse(content: &'a Bytes) -> Option<Self> {
        Some(Self { file: object::read::elf::ElfFile64::parse(&**content).ok()?, content })
    }

    /// The DWARF that names functions and lines. Expanding the rest would be wasted.
    pub fn dwarf(&self) -> gimli::Dwarf<Bytes> {
        use gimli::SectionId::{DebugLoc, DebugLocLists, DebugMacinfo, DebugMacro, DebugTypes};
        let Ok(dwarf) = gimli::Dwarf::load(|id| match id {
            DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugTypes => Ok(share(&[])),
            _ => Ok::<_, std::convert::Infallible>(self.section(id.name())),
        });
        dwarf
    }

    /// A section's content, which is empty if the section is missing or damaged.
    pub fn section(&self, name: &str) -> Bytes {
        self.try_section(name).unwrap_or_else(|| share(&[]))
    }

    /// A section's address, or 0 if it is missing.
    pub fn address(&self, name: &str) -> u64 {
        self.file.section_by_name(name).map_or(0, |section| section.address())
    }

    fn try_section(&self, name: &str) -> Option<Bytes> {
        // Older tools renamed the sections that they compressed.
        let renamed = || self.file.section_by_name(&name.replacen(".debug_", ".zdebug_", 1));
        let section = self.file.section_by_name(name).or_else(renamed)?;
        let stored = section.compressed_file_range().ok()?;
        if stored.format == CompressionFormat::None {
            let start = usize::try_from(stored.offset).ok()?;
            let end = start.checked_add(usize::try_from(stored.compressed_size).ok()?)?;
            return (end <= self.content.len()).then(|| self.content.range(start..end));
        }
        let most = stored.compressed_size.saturating_mul(MAX_EXPANSION).min(MAX_EXPANDED_BYTES);
        if stored.uncompressed_size > most {
            return None;
        }
        Some(share(&stored.data(self.content.bytes()).ok()?.decompress().ok()?))
    }
}

pub(crate) fn load(path: &Path) -> Option<Bytes> {
    let mut file = File::open(path).ok()?;
    let len = Some(file.metadata().ok()?.len()).filter(|&len| len <= MAX_FILE_BYTES)?;
    // Made in place, where a `Vec` would have to be copied.
    let mut bytes: Rc<[u8]> = std::iter::repeat_n(0, len.try_into().ok()?).collect();
    file.read_exact(Rc::get_mut(&mut bytes)?).ok()?;
    Some(Bytes::new(bytes, gimli::LittleEndian))
}

fn share(bytes: &[u8]) -> Bytes {
    Bytes::new(Rc::from(bytes), gimli::LittleEndian)
}
