//! The records that `vassert.h` leaves in the section `vassert_sites`.
//!
//! A record is six 32-bit words: version and kind, line, site, file, text, and one reserved. The
//! site, file and text are offsets from their own addresses. The linker may pad with zero words.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;

use object::read::elf::{FileHeader, SectionHeader};
use object::{LittleEndian as LE, ReadCache, elf};

use crate::module::{Elf, load};
use crate::{Layout, Site};

const SECTION: &str = "vassert_sites";
const VERSION: u16 = 1;
const RECORD_WORDS: usize = 6;
const MAX_TEXT_BYTES: usize = 1 << 16;
/// Records can share a text, so a small file could otherwise fill all memory.
const MAX_LISTED_BYTES: usize = 64 << 20;

/// An assertion in a file.
pub struct SiteRecord {
    /// Where the site is in the file.
    pub offset: u64,
    /// 0 for an assertion, 1 for a log or a block, and 2 for `VASSERT_SOMETIMES`.
    pub kind: u16,
    pub site: Site,
}

/// All the assertions of a file. Of one that has none, only the headers are read.
pub fn list_sites(path: &Path) -> Vec<SiteRecord> {
    let list = || {
        path.symlink_metadata().ok().filter(|metadata| metadata.is_file())?;
        let data = &ReadCache::new(File::open(path).ok()?);
        let sections = elf::FileHeader64::<LE>::parse(data).ok()?.sections(LE, data).ok()?;
        let (_, section) = sections.section_by_name(LE, SECTION.as_bytes())?;
        let sites = Sites::parse(section.data(LE, data).ok()?, section.sh_addr(LE));
        let (layout, content) = (Layout::read(path)?, load(path)?);
        let records = sites.0.iter().filter_map(|(&address, record)| {
            let site = sites.find(address, |address| layout.bytes_at(&content, address))?;
            Some(SiteRecord {
                offset: layout.offsets_from(address)?.start,
                kind: record.kind,
                site,
            })
        });
        let mut listed = 0;
        let fits = |SiteRecord { site, .. }: &SiteRecord| {
            listed += site.file.len() + site.expression.len();
            listed <= MAX_LISTED_BYTES
        };
        Some(records.take_while(fits).collect())
    };
    list().unwrap_or_default()
}

struct Record {
    kind: u16,
    line: u32,
    file: u64,
    text: u64,
}

/// One file's records, by the address of the site.
pub(crate) struct Sites(BTreeMap<u64, Record>);

impl Sites {
    pub fn new(elf: &Elf) -> Self {
        Self::parse(&elf.section(SECTION), elf.address(SECTION))
    }

    fn parse(section: &[u8], address: u64) -> Self {
        let (words, _) = section.as_chunks::<4>();
        let target = |index: usize| {
            let offset = i32::from_le_bytes(words[index]);
            address.wrapping_add(4 * index as u64).wrapping_add_signed(offset.into())
        };
        let mut records = BTreeMap::new();
        let mut index = 0;
        while index + RECORD_WORDS <= words.len() {
            match words[index] {
                [0, 0, 0, 0] => index += 1,
                [low, high, kind @ ..] if u16::from_le_bytes([low, high]) == VERSION => {
                    let line = u32::from_le_bytes(words[index + 1]);
                    let kind = u16::from_le_bytes(kind);
                    let record =
                        Record { kind, line, file: target(index + 3), text: target(index + 4) };
                    records.insert(target(index + 2), record);
                    index += RECORD_WORDS;
                }
                // Another version may have another length, so nothing after it can be found.
                _ => break,
            }
        }
        Self(records)
    }

    pub fn find<'a>(&self, site: u64, bytes_at: impl Fn(u64) -> Option<&'a [u8]>) -> Option<Site> {
        let string = |address| {
            let bytes = bytes_at(address)?;
            let text = bytes[..bytes.len().min(MAX_TEXT_BYTES)].split(|&byte| byte == 0).next()?;
            Some(String::from_utf8_lossy(text).into_owned())
        };
        let record = self.0.get(&site)?;
        Some(Site {
            file: string(record.file)?,
            line: record.line,
            expression: string(record.text)?,
        })
    }
}
