//! Logs with good checksums and bad content, which the writer would never make.

mod records;

use std::fs::{self, File};

use proptest::prelude::*;
use xxhash_rust::xxh3::xxh3_64;

use crate::chunk::Kind;
use crate::*;

/// Builds a log from `docs/format.md`, without the crate's writer.
struct Forgery {
    bytes: Vec<u8>,
    chunks: u64,
}

impl Forgery {
    fn with_version(version: u32) -> Self {
        let mut forgery = Self { bytes: Vec::new(), chunks: 0 };
        forgery.seal(&[b"HINDSIGHTLOG", &version.to_le_bytes()]);
        forgery.seal(&[&0u64.to_le_bytes()]);
        // A header in which every string and list is empty.
        forgery.chunk(Kind::Header, 0, &[0; 9])
    }

    fn new() -> Self {
        Self::with_version(1)
    }

    fn seal(&mut self, fields: &[&[u8]]) {
        let fields = fields.concat();
        self.bytes.extend(&fields);
        self.bytes.extend(xxh3_64(&fields).to_le_bytes());
    }

    fn chunk(self, kind: Kind, first_event: u64, content: &[u8]) -> Self {
        self.raw(kind, first_event, content.len(), &zstd::bulk::compress(content, 1).unwrap())
    }

    fn raw(self, kind: Kind, first_event: u64, content_len: usize, stored: &[u8]) -> Self {
        self.numbered(kind as u32, first_event, content_len, stored)
    }

    fn numbered(mut self, kind: u32, first_event: u64, content_len: usize, stored: &[u8]) -> Self {
        self.seal(&[
            &self.chunks.to_le_bytes(),
            &first_event.to_le_bytes(),
            &kind.to_le_bytes(),
            &u32::try_from(content_len).unwrap().to_le_bytes(),
            &u32::try_from(stored.len()).unwrap().to_le_bytes(),
            &xxh3_64(stored).to_le_bytes(),
        ]);
        self.bytes.extend(stored);
        self.chunks += 1;
        self
    }

    fn read(self) -> Result<(Vec<Event>, Option<Trailer>), LogError> {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("log"), self.bytes).unwrap();
        let mut events = Recording::open(directory.path())?.events()?;
        Ok((events.by_ref().collect::<Result<_, _>>()?, events.trailer()))
    }

    fn damage(self) -> Damage {
        match self.read() {
            Err(LogError::DamagedLog { damage, .. }) => damage,
            other => panic!("no damage in {other:?}"),
        }
    }
}

/// Thread 1, 300 ticks, rip 5, `Preempt`, check 7, one `EndThread`.
const EVENT: [u8; 9] = [1, 0xac, 2, 5, 6, 7, 1, 16, 1];
/// `Exited(3)` and digest 9.
const TRAILER: [u8; 3] = [0, 3, 9];

#[test]
fn a_log_built_from_the_specification_is_read() {
    let log = Forgery::new()
        .chunk(Kind::Events, 0, &EVENT)
        .chunk(Kind::Piece, 1, &EVENT[..2])
        .chunk(Kind::LastPiece, 1, &EVENT[2..])
        .chunk(Kind::Trailer, 2, &TRAILER);
    let event = Event {
        thread: ThreadId(1),
        ticks: TickCount(300),
        rip: UserAddr(5),
        cause: Cause::Preempt,
        check: 7,
        effects: vec![Effect::EndThread { thread: ThreadId(1) }],
    };
    let trailer = Trailer { ending: ExitStatus::Exited(3).into(), digest: Digest(9) };
    assert_eq!(log.read().unwrap(), (vec![event; 2], Some(trailer)));
}

#[test]
fn another_version_is_refused_and_is_not_damage() {
    let error = Forgery::with_version(3).read().unwrap_err();
    assert!(matches!(error, LogError::Version { found: 3, .. }) && !error.is_damage(), "{error}");
}

#[test]
fn sizes_past_the_limits_are_refused() {
    let log = Forgery::new().raw(Kind::Events, 0, Limit::Chunk.bytes() + 1, &[]);
    assert_eq!(log.damage(), Damage::TooLarge(Limit::Chunk));
    let log = Forgery::new().raw(Kind::Events, 0, 1, &vec![0; Limit::StoredChunk.bytes() + 1]);
    assert_eq!(log.damage(), Damage::TooLarge(Limit::StoredChunk));
}

#[test]
fn decompression_stops_at_the_stated_size() {
    let bomb = zstd::bulk::compress(&vec![0; 64 << 20], 1).unwrap();
    assert_eq!(Forgery::new().raw(Kind::Events, 0, 100, &bomb).damage(), Damage::Compression);
    let short = zstd::bulk::compress(&EVENT, 1).unwrap();
    assert_eq!(Forgery::new().raw(Kind::Events, 0, 100, &short).damage(), Damage::Compression);
}

#[test]
fn an_endless_list_is_refused() {
    // One `Registers` effect that claims 2^28 values, and zeros to supply them.
    let mut log =
        Forgery::new().chunk(Kind::Piece, 0, &[0, 0, 0, 0, 0, 1, 0, 0, 128, 128, 128, 128, 1]);
    for kind in [Kind::Piece, Kind::Piece, Kind::LastPiece] {
        log = log.chunk(kind, 0, &vec![0; Limit::Chunk.bytes()]);
    }
    assert_eq!(log.damage(), Damage::TooLarge(Limit::EventStructure));
}

#[test]
fn chunks_out_of_sequence_are_damage() {
    let piece = || Forgery::new().chunk(Kind::Piece, 0, &EVENT[..2]);
    let mut skipping = Forgery::new();
    skipping.chunks += 1;
    for log in [
        skipping.chunk(Kind::Events, 0, &EVENT),
        Forgery::new().chunk(Kind::Events, 1, &EVENT),
        Forgery::new().chunk(Kind::Header, 0, &[0; 9]),
        Forgery::new().chunk(Kind::LastPiece, 0, &EVENT),
        piece().chunk(Kind::Events, 0, &EVENT),
        piece().chunk(Kind::Trailer, 0, &TRAILER),
    ] {
        assert_eq!(log.damage(), Damage::Sequence);
    }
    let log = Forgery::new().chunk(Kind::Trailer, 0, &TRAILER).chunk(Kind::Events, 0, &EVENT);
    assert_eq!(log.damage(), Damage::AfterTrailer);
}

#[test]
fn a_log_that_ends_inside_an_event_is_incomplete() {
    let log = Forgery::new().chunk(Kind::Events, 0, &EVENT).chunk(Kind::Piece, 1, &EVENT[..2]);
    let (events, trailer) = log.read().unwrap();
    assert_eq!((events.len(), trailer), (1, None));
}

#[test]
fn a_failed_write_is_reported_with_its_cause() {
    let (reader, writer) = std::io::pipe().unwrap();
    let file = File::from(std::os::fd::OwnedFd::from(writer));
    let chunks = chunk::ChunkWriter::new(file, "pipe".into(), Default::default()).unwrap();
    drop(reader);
    let home = tempfile::tempdir().unwrap();
    let files = std::sync::Arc::new(directory::Directory::open(home.path()).unwrap());
    let log = compressor::Log { chunks, root: files.clone() };
    let mut compressor = compressor::Compressor::start(log, files, Default::default()).unwrap();
    let event: Event = decode::whole(&EVENT).unwrap();
    let error = std::iter::repeat_with(|| compressor.append(&event)).find_map(Result::err).unwrap();
    assert!(matches!(error, LogError::Io { action: "write", .. }), "{error}");
    assert!(matches!(compressor.append(&event), Err(LogError::Stopped)));
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_content_is_events_or_damage(
        content in prop::collection::vec(prop_oneof![4 => 0..24u8, 1 => any::<u8>()], 0..200),
    ) {
        if let Err(error) = Forgery::new().chunk(Kind::Events, 0, &content).read() {
            prop_assert!(error.is_damage(), "{error}");
        }
    }
}
