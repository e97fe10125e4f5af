//! Bytes that go in by reference.

use super::calls::{call, piece};
use super::*;

fn reading(bytes: &[u8]) -> Event {
    call(0).to_event([piece(bytes)])
}

fn naming(stored: &StoredFile) -> Event {
    let (len, content) = (stored.len, Content::Fixed(stored.hash));
    event(vec![Effect::CreateObject { object: ObjectId(1), name: ByteBuf::new(), len, content }])
}

fn log_len(path: &Path) -> usize {
    path.join("log").metadata().unwrap().len().try_into().unwrap()
}

/// Checks that the events come back, and gives the size of their log.
fn cost(events: &[Event]) -> usize {
    let (_home, path) = record(events);
    assert!(read(&path).unwrap().0 == events);
    log_len(&path)
}

#[test]
fn a_file_through_a_pipe_is_kept_once() {
    let file = noise(1, (5 << 20) + 1000);
    let mut events = Vec::new();
    for part in file.chunks(128 << 10) {
        events.push(reading(part));
        events.extend(part.chunks(12 << 10).map(|it| event(vec![write(it.to_vec())])));
    }
    events.push(reading(&file));
    assert!(cost(&events) < file.len() + 20_000);
}

#[test]
fn an_event_of_very_many_repeats_stays_within_the_limits() {
    let page = noise(1, 4096);
    let scattered = noise(2, 1024 * 600);
    let pieces = [piece(&page.repeat(15_000))].map(|it| call(0).to_event([it]));
    let many = call(0).to_event(scattered.chunks(600).map(piece));
    assert!(cost(&[pieces[0].clone(), many.clone(), many]) < 4 << 20);
}

#[test]
fn what_lies_too_far_back_is_written_again() {
    let old = noise(1, 1 << 20);
    let filler = |number: u32| reading(&number.to_le_bytes().repeat(1 << 18));
    for (count, copies) in [(300, 1), (1100, 2)] {
        let (_home, path, mut writer) = start();
        let events = [reading(&old)].into_iter().chain((0..count).map(filler));
        events.chain([reading(&old)]).for_each(|event| writer.append(&event).unwrap());
        writer.finish(TRAILER).unwrap();
        assert_eq!(log_len(&path) >> 20, copies);
        let recording = Recording::open(&path).unwrap();
        let at = |number: u32| recording.events_from(number.into()).unwrap().next().unwrap();
        assert!(at(count + 1).unwrap() == reading(&old));
        assert!([count, 1, 200, 129].iter().all(|&it| at(it).unwrap() == filler(it - 1)));
    }
}

#[test]
fn scattered_repeats_of_old_bytes_are_mostly_written_again() {
    let file = noise(1, 48 << 20);
    let mut events = Vec::from_iter(file.chunks(1 << 20).map(reading));
    events.extend((0..1024).map(|it| reading(&file[(it * 32 + it / 256) % 8192 * 4096..][..4096])));
    assert!((50 << 20..52 << 20).contains(&cost(&events)));
}

#[test]
fn a_stored_file_is_referred_to_once_it_is_named_and_travels_in_a_pack() {
    let (library, unnamed) = (noise(1, (3 << 20) + 5000), noise(2, 100_000));
    let (home, path, mut writer) = start();
    writer.store_file(&file_with(&unnamed)).unwrap();
    let stored = writer.store_file(&file_with(&library)).unwrap();
    let mut events = vec![naming(&stored), reading(&unnamed)];
    events.extend(library.chunks(32 << 10).map(reading));
    events.iter().for_each(|event| writer.append(event).unwrap());
    writer.finish(TRAILER).unwrap();
    assert!((100_000..105_000).contains(&log_len(&path)), "{}", log_len(&path));

    let recording = Recording::open(&path).unwrap();
    let index = recording.indexer().unwrap().read_all().unwrap();
    let hashes = Vec::from_iter(index.files().iter().map(|file| file.hash));
    let [pack, copy] = ["pack", "copy"].map(|name| home.path().join(name));
    write_pack(&recording, &hashes, &Default::default(), &[], &pack).unwrap();
    unpack(&pack, &copy).unwrap();
    assert!(read(&copy).unwrap().0 == events);

    let damage = || match read(&path) {
        Err(LogError::DamagedFile { path, damage }) if path == stored.path => damage,
        other => panic!("no damage in {:?}", other.map(drop)),
    };
    for changed in [&noise(3, library.len()), &library[..1 << 20]] {
        fs::write(&stored.path, changed).unwrap();
        assert_eq!(damage(), FileDamage::Hash);
    }
    fs::remove_file(&stored.path).unwrap();
    assert_eq!(damage(), FileDamage::Missing);
}

#[test]
fn a_log_that_is_cut_anywhere_keeps_its_whole_chunks() {
    let file = noise(1, 3 << 20);
    let events = Vec::from_iter(file.chunks(1 << 18).flat_map(|it| [reading(it), reading(it)]));
    let (_home, path, mut writer) = start();
    events.iter().for_each(|event| writer.append(event).unwrap());
    drop(writer);
    let log = File::options().write(true).open(path.join("log")).unwrap();
    for len in (1000..=log_len(&path)).rev().step_by(50_001) {
        log.set_len(len as u64).unwrap();
        let (found, trailer) = read(&path).unwrap();
        assert!(events.starts_with(&found) && trailer.is_none(), "at {len}");
        assert!(found.len() >= (len - 1000) / 525_000 * 4, "{} at {len}", found.len());
    }
}

#[test]
fn damage_to_bulk_is_found_at_the_first_event_that_needs_it() {
    let (_home, path) = record(&[reading(b"small"), reading(&noise(1, 5000))]);
    let mut bytes = fs::read(path.join("log")).unwrap();
    bytes[2500] ^= 1;
    fs::write(path.join("log"), bytes).unwrap();
    let mut events = Recording::open(&path).unwrap().events().unwrap();
    assert!(events.next_call(|_, _| true) && !events.next_call(|_, _| true));
    let error = events.next().unwrap().unwrap_err();
    assert!(
        matches!(error, LogError::DamagedLog { damage: Damage::ContentChecksum, offset, .. } if offset < 2500)
    );
}
