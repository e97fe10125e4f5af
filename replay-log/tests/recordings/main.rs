//! Recordings written and read through the public interface.

mod calls;
mod references;

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use hindsight_replay_log::*;
use proptest::prelude::*;
use tempfile::TempDir;

const TRAILER: Trailer = Trailer { ending: Ending::Killed(9), digest: Digest(u128::MAX) };

fn header() -> Header {
    Header {
        release: "1.2.3".into(),
        command: vec![ByteBuf::from(*b"not \xff text")],
        directory: ByteBuf::from("/"),
        platform: "process".into(),
        cpu: CpuDescription { vendor: "v".into(), brand: "b".into(), features: vec!["f".into()] },
        reserved: AddrRange::new(1, 2),
    }
}

fn start() -> (TempDir, PathBuf, Writer) {
    let home = tempfile::tempdir().unwrap();
    let path = home.path().join("recording");
    let writer = Writer::create(&path, &header()).unwrap();
    (home, path, writer)
}

fn record(events: &[Event]) -> (TempDir, PathBuf) {
    let (home, path, mut writer) = start();
    writer.store_file(&file_with(b"program")).unwrap();
    events.iter().for_each(|event| writer.append(event).unwrap());
    writer.finish(TRAILER).unwrap();
    (home, path)
}

fn read(path: &Path) -> Result<(Vec<Event>, Option<Trailer>), LogError> {
    let recording = Recording::open(path)?;
    let mut events = recording.events()?;
    let found = events.by_ref().collect::<Result<_, _>>()?;
    assert_eq!(recording.trailer().unwrap(), events.trailer());
    Ok((found, events.trailer()))
}

fn event(effects: Vec<Effect>) -> Event {
    let (thread, ticks, rip) = (ThreadId(1), TickCount(2), UserAddr(3));
    Event { thread, ticks, rip, cause: Cause::Preempt, check: 4, effects }
}

fn write(bytes: Vec<u8>) -> Effect {
    Effect::Write { space: SpaceId(0), addr: UserAddr(0x1000), bytes: bytes.into() }
}

fn event_of(len: usize) -> Event {
    event(vec![write((0..=250).cycle().take(len).collect())])
}

/// Bytes that do not compress.
fn noise(seed: u8, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    blake3::Hasher::new().update(&[seed]).finalize_xof().fill(&mut bytes);
    bytes
}

fn file_with(content: &[u8]) -> File {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(content).unwrap();
    file
}

/// Three events that fill a chunk each and compress to little.
fn three_chunks() -> Vec<Event> {
    (1..=3).map(|byte| event(vec![write(vec![byte; 1 << 20])])).collect()
}

#[test]
fn the_header_is_kept() {
    let (_home, path) = record(&[]);
    assert_eq!(Recording::open(&path).unwrap().header(), &header());
}

#[test]
fn events_around_and_past_the_size_of_a_chunk_are_kept() {
    let chunk = Limit::Chunk.bytes();
    let lens = (chunk - 16..chunk - 10).chain([9, chunk - 20, 9, 2 * chunk - 14, 9, 3 * chunk, 9]);
    let mut events: Vec<_> = lens.map(event_of).collect();
    events.push(event(vec![write(vec![7; 1 << 20]); 20]));
    let (_home, path) = record(&events);
    assert!(read(&path).unwrap() == (events, Some(TRAILER)));
}

#[test]
fn an_event_past_a_limit_is_an_error_and_the_log_before_it_survives() {
    // Untouched zeros cost no memory.
    let huge = vec![write(vec![0; Limit::Event.bytes()])];
    let auxv = vec![(u64::MAX, u64::MAX); Limit::EventStructure.bytes() / 20 + 1];
    let long = vec![Effect::Program { space: SpaceId(0), object: ObjectId(0), auxv }];
    for (effects, limit) in [(huge, Limit::Event), (long, Limit::EventStructure)] {
        let (_home, path, mut writer) = start();
        writer.append(&event_of(1)).unwrap();
        let error = writer.append(&event(effects)).unwrap_err();
        assert!(matches!(error, LogError::TooLarge(found) if found == limit), "{error}");
        assert!(writer.append(&event_of(1)).is_err() && writer.finish(TRAILER).is_err());
        assert_eq!(read(&path).unwrap(), (vec![event_of(1)], None));
    }
}

#[test]
fn an_idle_writer_flushes_by_itself() {
    let (_home, path, mut writer) = start();
    for count in 1..=2 {
        writer.append(&event_of(count)).unwrap();
        let flushed = (0..6000).any(|_| {
            std::thread::sleep(Duration::from_millis(10));
            read(&path).unwrap().0.len() == count
        });
        assert!(flushed);
    }
}

#[test]
fn a_dropped_writer_leaves_an_incomplete_recording_or_none() {
    let (_home, path, mut writer) = start();
    writer.append(&event_of(5)).unwrap();
    drop(writer);
    assert_eq!(read(&path).unwrap(), (vec![event_of(5)], None));

    let (_home, path, writer) = start();
    drop(writer);
    assert!(!path.exists());
}

#[test]
fn every_truncation_keeps_the_whole_chunks_and_is_damage_if_the_log_was_finished() {
    let events = three_chunks();
    for finished in [false, true] {
        let (_home, path, mut writer) = start();
        writer.set_label("label").unwrap();
        writer.store_file(&file_with(b"program")).unwrap();
        events.iter().for_each(|event| writer.append(event).unwrap());
        if finished {
            writer.finish(TRAILER).unwrap()
        } else {
            drop(writer)
        }
        let log = File::options().write(true).open(path.join("log")).unwrap();
        let mut counts = Vec::new();
        for len in (0..log.metadata().unwrap().len()).rev() {
            log.set_len(len).unwrap();
            let opened = Recording::open(&path).inspect_err(|it| assert!(it.is_damage(), "{it}"));
            counts.push(opened.ok().map(|recording| {
                let found: Vec<_> = recording.events().unwrap().map_while(Result::ok).collect();
                assert!(
                    events.starts_with(&found) && !matches!(recording.trailer(), Ok(Some(_))),
                    "at {len}"
                );
                assert_eq!(read(&path).is_err_and(|it| it.is_damage()), finished, "at {len}");
                found.len()
            }));
        }
        counts.dedup();
        assert_eq!(counts, [Some(3), Some(2), Some(1), Some(0), None][usize::from(!finished)..]);
    }
}

#[test]
fn every_flipped_bit_is_damage_with_its_place() {
    let (_home, path) = record(&[event_of(10), event_of(20)]);
    let log = path.join("log");
    let intact = fs::read(&log).unwrap();
    for bit in 0..intact.len() * 8 {
        let mut bytes = intact.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        fs::write(&log, bytes).unwrap();
        let error = read(&path).expect_err("the flip went unnoticed");
        let message = error.to_string();
        assert!(error.is_damage(), "{message}");
        assert!(message.contains("recording/log") && message.contains("at byte"), "{message}");
        if let LogError::DamagedLog { offset, .. } = error {
            assert!(offset <= bit as u64 / 8, "{message}");
        }
    }
}

#[test]
fn the_events_before_damage_are_read_and_none_after() {
    let (_home, path) = record(&three_chunks());
    let mut bytes = fs::read(path.join("log")).unwrap();
    let in_third_chunk = bytes.len() - 100;
    bytes[in_third_chunk] ^= 1;
    fs::write(path.join("log"), bytes).unwrap();
    let events = Recording::open(&path).unwrap().events().unwrap();
    assert_eq!(events.map(|event| event.is_ok()).collect::<Vec<_>>(), [true, true, false]);
}

#[test]
fn an_outline_leaves_a_huge_first_event_unread() {
    for (len, started) in [(9 << 20, Some(7)), (40 << 20, None)] {
        let (_home, path) =
            record(&[event(vec![Effect::Clock { unix_nanos: 7 }, write(vec![0; len])])]);
        let outline = Outline::read(&path).unwrap();
        assert_eq!((outline.started, outline.ending), (started, Some(TRAILER.ending)));
    }
}

#[test]
fn nothing_is_overwritten() {
    let home = tempfile::tempdir().unwrap();
    let [file, directory, link] = ["file", "directory", "link"].map(|name| home.path().join(name));
    fs::write(&file, "precious").unwrap();
    fs::create_dir(&directory).unwrap();
    symlink("nowhere", &link).unwrap();
    for path in [&file, &directory, &link] {
        assert!(matches!(Writer::create(path, &header()), Err(LogError::Exists { .. })));
        assert!(matches!(Recording::open(path), Err(error) if !error.is_damage()));
        assert!(path.symlink_metadata().is_ok());
    }
    assert_eq!(fs::read(file).unwrap(), b"precious");
}

#[test]
fn files_are_stored_once_and_privately() {
    let (_home, path, mut writer) = start();
    let content = [vec![1; 300_000], vec![0; 900_000]].concat();
    let mut source = file_with(&content);
    source.seek(SeekFrom::Start(7)).unwrap();
    let stored = writer.store_file(&source).unwrap();
    assert_eq!(source.stream_position().unwrap(), 7);
    assert_eq!(stored.hash.0, *blake3::hash(&content).as_bytes());
    assert_eq!(writer.store_file(&file_with(&content)).unwrap().path, stored.path);
    assert_eq!(writer.store_file(&file_with(b"")).unwrap().len, 0);
    writer.finish(TRAILER).unwrap();
    assert_eq!(fs::read_dir(path.join("files")).unwrap().count(), 2);

    let mut found = Vec::new();
    let mut opened = Recording::open(&path).unwrap().open_file(stored.hash).unwrap();
    opened.file.read_to_end(&mut found).unwrap();
    assert!(found == content && opened.len == 1_200_000);
    for private in [path.join("log"), path.join("files"), stored.path, path] {
        assert_eq!(private.metadata().unwrap().mode() & 0o077, 0, "{private:?}");
    }
}

#[test]
fn a_second_copy_is_the_stored_one_or_is_said_to_have_failed() {
    let (_home, _, mut writer) = start();
    let content = [vec![1; 300_000], vec![0; 900_000], vec![2; 5]].concat();
    let (source, target) = (file_with(&content), file_with(b""));
    let (stored, is_copied) = writer.store_file_twice(&source, &target).unwrap();
    let copy = fs::read(format!("/proc/self/fd/{}", target.as_raw_fd()));
    assert!(is_copied && copy.unwrap() == content && fs::read(&stored.path).unwrap() == content);

    let (again, is_copied) = writer.store_file_twice(&source, &stored.file).unwrap();
    assert!(!is_copied && again.hash == stored.hash);
}

#[test]
fn a_stored_file_that_is_changed_missing_or_replaced_is_damage() {
    let (_home, path, mut writer) = start();
    let stored = writer.store_file(&file_with(b"content")).unwrap();
    writer.finish(TRAILER).unwrap();
    let damage = || match Recording::open(&path).unwrap().open_file(stored.hash) {
        Err(LogError::DamagedFile { path, damage }) if path == stored.path => damage,
        other => panic!("no damage in {other:?}"),
    };
    fs::write(&stored.path, "contenu").unwrap();
    assert_eq!(damage(), FileDamage::Hash);
    fs::remove_file(&stored.path).unwrap();
    assert_eq!(damage(), FileDamage::Missing);
    rustix::fs::mkfifoat(rustix::fs::CWD, &stored.path, rustix::fs::Mode::RWXU).unwrap();
    assert_eq!(damage(), FileDamage::WrongType);
    fs::remove_file(&stored.path).unwrap();
    symlink("../log", &stored.path).unwrap();
    assert_eq!(damage(), FileDamage::WrongType);
}

#[test]
fn a_recording_can_be_moved_while_it_is_written() {
    let (home, path, mut writer) = start();
    let moved = home.path().join("moved");
    fs::rename(path, &moved).unwrap();
    let stored = writer.store_file(&file_with(b"content")).unwrap();
    writer.finish(TRAILER).unwrap();
    assert_eq!(Recording::open(&moved).unwrap().open_file(stored.hash).unwrap().len, 7);
}

fn any_event() -> impl Strategy<Value = Event> {
    let effect = prop_oneof![
        8 => prop::collection::vec(any::<u8>(), 0..100).prop_map(write),
        1 => (any::<u8>(), 0..600_000usize).prop_map(|(byte, len)| write(vec![byte; len])),
        8 => any::<(u32, u64)>().prop_map(|(thread, value)| Effect::Registers {
            thread: ThreadId(thread),
            values: vec![(Register::Rax, value)],
        }),
        4 => any::<u128>()
            .prop_map(|digest| Effect::Digest { space: SpaceId(1), digest: Digest(digest) }),
    ];
    (any::<(u32, u64, u64, u64, [u64; 6], u32)>(), prop::collection::vec(effect, 0..5)).prop_map(
        |((thread, ticks, rip, number, args, check), effects)| Event {
            thread: ThreadId(thread),
            ticks: TickCount(ticks),
            rip: UserAddr(rip),
            cause: Cause::Syscall { number, args },
            check,
            effects,
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, ..ProptestConfig::with_cases(64) })]

    #[test]
    fn any_events_are_read_back(events in prop::collection::vec(any_event(), 0..100)) {
        let (_home, path) = record(&events);
        prop_assert!(read(&path).unwrap() == (events, Some(TRAILER)));
    }
}
