//! What the targets and their seeds share.
//!
//! A mutated log or pack would hardly ever pass its checksums. So an input may instead be a list of
//! *parts*, each a kind, a first event, a 16-bit length and that much content, which are sealed as
//! `docs/format.md` says. A kind of 128 or more is stored raw. An input that starts with the magic is
//! taken as it is.

use std::path::{Path, PathBuf};

use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

const MAGIC: &[u8] = b"HINDSIGHT";
const PREAMBLE_BYTES: usize = 24;
/// Marks content that is not compressed, in a chunk's kind and in a part's.
const RAW: usize = 256;
const RAW_PART: u8 = 128;

/// Where a container's first chunk or block starts, and where that has its fields.
pub struct Layout {
    first: usize,
    first_event: Option<usize>,
    kind: usize,
    head: usize,
    tail: usize,
}

pub const LOG: Layout =
    Layout { first: PREAMBLE_BYTES + 16, first_event: Some(8), kind: 16, head: 44, tail: 0 };
pub const PACK: Layout =
    Layout { first: PREAMBLE_BYTES, first_event: None, kind: 0, head: 12, tail: 8 };

/// One of the recordings that the tests keep.
pub fn frozen(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/formats/1").join(name)
}

/// For each part: its first event, its kind and lengths as both containers have them, and its
/// compressed content.
fn parts(mut input: &[u8]) -> impl Iterator<Item = (u8, Vec<u8>, Vec<u8>)> {
    std::iter::from_fn(move || {
        let (&[kind, first_event, low, high], rest) = input.split_first_chunk()?;
        let content;
        (content, input) = rest.split_at(rest.len().min(u16::from_le_bytes([low, high]).into()));
        let (kind, stored) = match kind.checked_sub(RAW_PART) {
            Some(kind) => (u32::from(kind) + RAW as u32, content.to_vec()),
            None => (kind.into(), zstd::bulk::compress(content, 1).unwrap()),
        };
        let fields = [kind, content.len() as u32, stored.len() as u32];
        Some((first_event, fields.map(u32::to_le_bytes).concat(), stored))
    })
}

fn with_checksum(bytes: &[u8]) -> Vec<u8> {
    [bytes, &xxh3_64(bytes).to_le_bytes()].concat()
}

pub fn seal_log(input: &[u8]) -> Vec<u8> {
    if input.starts_with(MAGIC) {
        return input.into();
    }
    let mut log = [with_checksum(b"HINDSIGHTLOG\x02\0\0\0"), with_checksum(&[0; 8])].concat();
    for (number, (first_event, fields, stored)) in (0u64..).zip(parts(input)) {
        let place = [number, first_event.into()].map(u64::to_le_bytes).concat();
        let head = [place, fields, xxh3_64(&stored).to_le_bytes().into()];
        log.extend([with_checksum(&head.concat()), stored].concat());
    }
    log
}

pub fn seal_pack(input: &[u8]) -> Vec<u8> {
    if input.starts_with(MAGIC) {
        return input.into();
    }
    let preamble = b"HINDSIGHTPAK\x01\0\0\0";
    let (mut pack, mut checksum) = (with_checksum(preamble), xxh3_64(preamble));
    for (_, fields, stored) in parts(input) {
        checksum = xxh3_64_with_seed(&stored, xxh3_64_with_seed(&fields, checksum));
        pack.extend([fields, stored, checksum.to_le_bytes().into()].concat());
    }
    pack
}

/// The parts of a small, sound log or pack.
pub fn unseal(layout: &Layout, sealed: &[u8]) -> Vec<u8> {
    let (mut rest, mut input) = (&sealed[layout.first..], Vec::new());
    while !rest.is_empty() {
        let field = |index: usize| {
            u32::from_le_bytes(*rest[layout.kind + 4 * index..].first_chunk().unwrap()) as usize
        };
        let stored = &rest[layout.head..][..field(2)];
        let (kind, content) = match field(0).checked_sub(RAW) {
            Some(kind) => (kind + usize::from(RAW_PART), stored.to_vec()),
            None => (field(0), zstd::bulk::decompress(stored, field(1)).unwrap()),
        };
        input.push(kind.try_into().unwrap());
        input.push(layout.first_event.map_or(0, |at| rest[at]));
        input.extend(u16::try_from(content.len()).unwrap().to_le_bytes());
        input.extend(content);
        rest = &rest[layout.head + field(2) + layout.tail..];
    }
    input
}
