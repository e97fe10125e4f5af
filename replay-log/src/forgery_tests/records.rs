//! Forged records and references.

use super::*;
use crate::records::varint;

fn numbers(values: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    values.iter().for_each(|&value| varint::put(&mut bytes, value));
    bytes
}

/// Has one bulk chunk, stored raw, whose head lies `DISTANCE` before the end.
fn with_bulk() -> Forgery {
    let bulk = Vec::from_iter((0..=255).cycle().take(1000));
    Forgery::with_version(2).numbered(Kind::Bulk as u32 + 256, 0, bulk.len(), &bulk)
}

const DISTANCE: u64 = 1044;
const SOURCES: [u64; 4] = [1, 0, 1, DISTANCE];

fn records(records: &[u8], checks: &[u8], sources: &[u64]) -> Vec<u8> {
    let lens = [records, checks].map(|it| u32::try_from(it.len()).unwrap().to_le_bytes());
    [records, checks, &numbers(sources), lens.as_flattened()].concat()
}

/// A call in slot 0 with check 7 and one write of `len` bytes.
fn reading(len: u64, runs: &[u64], sources: &[u64]) -> Vec<u8> {
    let call = numbers(&[&[0, 1 << 6 | 1 << 11, 4 * len, 4], runs].concat());
    records(&call, &[7, 0, 0, 0], sources)
}

#[test]
fn records_built_from_the_specification_are_read() {
    // Every field becomes its own number, but for the forms and the shape.
    let fields = (0..23).map(|field| match field {
        6 => 2 * 64,
        11 => 2 * 7,
        13 => 2 * 3,
        _ => 2 * field,
    });
    let first = [numbers(&[5, (1 << 23) - 1]), numbers(&Vec::from_iter(fields)), b"t".into()];
    let third_piece = numbers(&[99, 2 * 600, 0, 1, 100, 0, 0, 500]);
    // The result falls by 1, and the call has no pieces and no clock.
    let second = numbers(&[5, 1 << 1 | 1 << 11, 1, 13]);
    // One `Write` to space 1 at 2, with its bytes in a run.
    let third = numbers(&[64, 1, 300, 5, 6, 7, 1, 2, 1, 2, 0, 1, 0, 2, 0, 3, 2]);
    let content = [first.concat(), third_piece, second, third].concat();
    let content = records(&content, &[1, 0, 0, 0, 2, 0, 0, 0], &SOURCES);
    let (events, _) = with_bulk().chunk(Kind::Records, 0, &content).read().unwrap();

    let call = Call {
        thread: ThreadId(19),
        space: SpaceId(0),
        ticks: TickCount(0),
        rip: UserAddr(21),
        check: 1,
        number: 20,
        args: [8, 4, 9, 10, 16, 17],
        next: UserAddr(21 + 22),
        r11: 18,
        result: 1,
        clock: Some(2),
    };
    let words = [7u64, 3, 14, 15].map(u64::to_le_bytes);
    let gathered = Vec::from_iter((1..=100).chain((0..=255).cycle().take(500)));
    let pieces = [
        Piece { kind: PieceKind::Write, addr: UserAddr(5), bytes: words.as_flattened() },
        Piece { kind: PieceKind::Text, addr: UserAddr(12), bytes: b"t" },
        Piece { kind: PieceKind::Write, addr: UserAddr(99), bytes: &gathered },
    ];
    assert_eq!(events[0], call.to_event(pieces));
    assert_eq!(events[1], Call { check: 2, result: 0, clock: None, ..call }.to_event([]));
    let write = Effect::Write { space: SpaceId(1), addr: UserAddr(2), bytes: vec![3, 4].into() };
    assert_eq!(events[2].effects, [write]);
}

#[test]
fn a_forged_reference_is_damage() {
    let log = |content: Vec<u8>| with_bulk().chunk(Kind::Records, 0, &content);
    assert!(log(reading(600, &[0, 400, 600], &SOURCES)).read().is_ok());
    let header = with_bulk().bytes.len() as u64 - 40;
    for content in [
        reading(600, &[0, 401, 600], &SOURCES),
        reading(600, &[0, u64::MAX, 600], &SOURCES),
        reading(600, &[1, 0, 600], &SOURCES),
        reading(600, &[0, 0, 0], &SOURCES),
        reading(600, &[0, 0, 601], &SOURCES),
        reading(1 << 40, &[0, 0, 600], &SOURCES),
        reading(4097, &[0, 0, 1].repeat(4097), &SOURCES),
        // Itself, the header, and before the start.
        reading(600, &[0, 0, 600], &[1, 0, 0, 0]),
        reading(600, &[0, 0, 600], &[1, 0, 2, header]),
        reading(600, &[0, 0, 600], &[1, 0, 3, DISTANCE]),
        reading(600, &[0, 0, 600], &[1, 0, 1, u64::MAX]),
        reading(600, &[0, 0, 600], &[4097]),
    ] {
        assert_eq!(log(content).damage(), Damage::Reference);
    }
    let astray = reading(600, &[0, 0, 600], &[1, 0, 1, DISTANCE - 1]);
    assert_eq!(log(astray).damage(), Damage::HeadChecksum);
}

#[test]
fn a_source_that_is_too_large_or_too_far_back_is_damage() {
    let refer = |log: Forgery, chunks, start: usize| {
        let sources = [1, 0, chunks, (log.bytes.len() - start) as u64];
        log.chunk(Kind::Records, 0, &reading(600, &[0, 0, 600], &sources))
    };
    let start = Forgery::with_version(2).bytes.len();
    let large = Forgery::with_version(2).chunk(Kind::Bulk, 0, &vec![0; (128 << 10) + 1]);
    assert_eq!(refer(large, 1, start).damage(), Damage::Reference);
    let far = |chunks| {
        let log = (1..chunks).fold(with_bulk(), |log, _| log.raw(Kind::Bulk, 0, 0, &[]));
        refer(log, chunks, start)
    };
    assert!(far(2048).read().is_ok());
    assert_eq!(far(2049).damage(), Damage::Reference);
}

#[test]
fn format_1_has_no_records() {
    let log = Forgery::new().chunk(Kind::Records, 0, &records(&[0, 0], &[0; 4], &[0]));
    assert_eq!(log.damage(), Damage::Encoding);
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(2000) })]

    #[test]
    fn any_changed_records_are_events_or_damage_however_they_are_read(
        changes in prop::collection::vec((0..64usize, prop_oneof![0..4u8, any::<u8>()]), 1..4),
    ) {
        let calls = [0, 1 << 6 | 1 << 11, 4 * 600, 4, 0, 0, 600, 0, 3, 9, 9, 0, 1, 600];
        let event = [64, 1, 300, 5, 6, 7, 1, 2, 1, 2, 0, 1, 0, 2, 0, 3, 2];
        let mut content = records(&numbers(&[&calls[..], &event].concat()), &[0; 8], &SOURCES);
        let len = content.len();
        changes.into_iter().for_each(|(position, byte)| content[position % len] = byte);
        let directory = tempfile::tempdir().unwrap();
        let log = with_bulk().chunk(Kind::Records, 0, &content);
        fs::write(directory.path().join("log"), log.bytes).unwrap();
        let recording = Recording::open(directory.path()).unwrap();
        let mut peeking = recording.events().unwrap();
        for item in recording.events().unwrap() {
            prop_assert!(item.as_ref().err().is_none_or(LogError::is_damage));
            prop_assert!(!peeking.next_call(|_, _| false));
            prop_assert_eq!(format!("{:?}", peeking.next()), format!("{:?}", Some(item)));
        }
        prop_assert!(recording.events_from(2).err().is_none_or(|it| it.is_damage()));
    }
}
