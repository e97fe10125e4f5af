//! Recordings that have been altered, damaged or cut short.

use std::fs::{self, File};
use std::process::Command;

use hindsight_replay_log as log;
use hindsight_replay_log::{Cause, Effect, Event, SpaceId};
use rustix::process::Signal;
use serde_json::json;

use super::{exiting_with, expect_words, platform};
use crate::harness::{
    Child, Recording, Replayed, checkout, guest, hindsight, platforms, rewrite, run, scratch,
};

const SEEN: &[u8] = b"is seen.";
const UNSEEN: &[u8] = b"unseen..";

fn record_reader() -> Recording {
    let recording = guest("cli/reader.c").stdin([SEEN, UNSEEN].concat()).record(platform());
    recording.outcome.expect_code(0);
    recording
}

/// Flips a bit in the write of `marker`, and gives that event's number.
fn alter_write(events: &mut [Event], marker: &[u8]) -> usize {
    let alter = |effect: &mut Effect| match effect {
        Effect::Write { bytes, .. } if bytes == marker => {
            bytes[0] ^= 1;
            true
        }
        _ => false,
    };
    events.iter_mut().position(|event| event.effects.iter_mut().any(alter)).unwrap()
}

fn getppid(events: &[Event]) -> usize {
    let wanted = libc::SYS_getppid.cast_unsigned();
    let is_it =
        |event: &Event| matches!(event.cause, Cause::Syscall { number, .. } if number == wanted);
    events.iter().position(is_it).unwrap()
}

/// Checks that every platform diverges at a moment whose event is in `expected`.
#[track_caller]
fn expect_divergence(recording: &Recording, expected: std::ops::RangeInclusive<usize>) {
    for platform in platforms() {
        let Replayed { outcome, report } = recording.replay(platform, &[]);
        outcome.expect_code(3);
        assert_eq!(report["result"], "diverged");
        let moment = report["divergence"]["moment"].as_str().unwrap();
        expect_words(&outcome.stderr, &["diverged", moment, "the recording has", "Likely causes"]);
        let cause = report["divergence"]["likely_causes"][0].as_str().unwrap();
        expect_words(cause, &[env!("CARGO_PKG_VERSION"), &format!("replayed on {platform}")]);
        let event: usize = moment.split(':').next().unwrap().parse().unwrap();
        assert!(expected.contains(&event), "not in {expected:?}: {outcome}");
        // A memory digest is compared after the registers of its own event.
        let is_digest = report["divergence"]["expected"].as_str().unwrap().contains("digest");
        let good = format!("registers at event {}, memory at", event + usize::from(is_digest));
        expect_words(&outcome.stderr, &[&good]);
    }
}

#[test]
fn blame_ends_although_a_forged_space_is_its_own_ancestor() {
    let home = scratch();
    let (frozen, path) = (checkout("tests/formats/1/asserting"), home.path().join("copy"));
    let copied = run(Command::new("cp").arg("-r").arg(frozen).arg(&path));
    let recording = Recording::new(home, path, copied);
    rewrite(&recording, |events| {
        let effects = &mut events[0].effects;
        let made = effects.iter().position(|it| matches!(it, Effect::CreateSpace { .. })).unwrap();
        let (Effect::CreateSpace { space }, other) = (effects[made].clone(), SpaceId(900)) else {
            unreachable!()
        };
        let digest = log::Digest(xxhash_rust::xxh3::xxh3_128(&[]));
        let circle = [
            Effect::ForkSpace { space: other, parent: space },
            Effect::EndSpace { space, digest },
            Effect::ForkSpace { space, parent: other },
        ];
        effects.splice(made + 1..made + 1, circle);
    });
    let Replayed { outcome, report } = recording.replay(platform(), &[]);
    outcome.expect_code(1);
    assert_eq!(report["failures"][0]["blame"], json!([]));
}

#[test]
fn a_span_that_ends_before_the_damage_passes_and_names_it() {
    let recording = record_reader();
    let log = File::options().write(true).open(recording.path().join("log")).unwrap();
    log.set_len(log.metadata().unwrap().len() - 1).unwrap();
    let outcome = recording.replay(platform(), &["--to", "3:0:0x0"]).outcome;
    expect_words(&outcome.expect_code(0).stderr, &["warning", "damaged", "chunk"]);
}

#[test]
fn a_rewrite_that_changes_nothing_replays() {
    let recording = record_reader();
    rewrite(&recording, |_| {});
    recording.check_replays();
}

#[test]
fn changed_input_diverges_where_it_reaches_a_register() {
    let recording = record_reader();
    let (read, call) = rewrite(&recording, |events| (alter_write(events, SEEN), getppid(events)));
    expect_divergence(&recording, read..=call - 1);
    assert_eq!(recording.replay(platform(), &[]).outcome.stdout, "");
}

#[test]
fn a_changed_tick_count_diverges_at_that_event() {
    for change in [-1, 1, 1_000_000] {
        let reader = guest("cli/reader.c").stdin([SEEN, UNSEEN].concat());
        let recording = reader.record_option("--counted").record(platform());
        let call = rewrite(&recording, |events| {
            let call = getppid(events);
            events[call].ticks.0 = events[call].ticks.0.checked_add_signed(change).unwrap();
            call
        });
        expect_divergence(&recording, call - 1..=call - 1);
    }
}

#[test]
fn a_changed_byte_that_no_register_sees_diverges_at_the_next_digest() {
    let recording = record_reader();
    let (read, count) = rewrite(&recording, |events| (alter_write(events, UNSEEN), events.len()));
    expect_divergence(&recording, read..=count - 1);
}

/// Checks that the replay ends as damaged, and names the place.
#[track_caller]
fn expect_damage(recording: &Recording, words: &[&str]) {
    let Replayed { outcome, report } = recording.replay(platform(), &[]);
    expect_words(&outcome.expect_code(4).stderr, words);
    assert_eq!(report["result"], "damaged");
    expect_words(report["error"].as_str().unwrap(), words);
}

#[test]
fn an_event_that_makes_no_sense_is_damage() {
    let recording = record_reader();
    let call = rewrite(&recording, |events| {
        let call = getppid(events);
        let range = log::AddrRange::new(0x1_0000, 0x2_0000);
        events[call].effects.push(Effect::Unmap { space: SpaceId(999), range });
        call
    });
    expect_damage(&recording, &[&format!("event {call}")]);
}

#[test]
fn a_flipped_bit_in_the_log_is_damage_to_every_verb() {
    let recording = exiting_with("0").record(platform());
    let path = recording.path().join("log");
    let intact = fs::read(&path).unwrap();
    for at in [0, 12, 30, 80, intact.len() / 2, intact.len() - 1] {
        let mut bytes = intact.clone();
        bytes[at] ^= 4;
        fs::write(&path, bytes).unwrap();
        expect_damage(&recording, &["recording/log", "at byte"]);
        run(&mut recording.command("info")).expect_code(4);
        run(&mut recording.command("dump")).expect_code(4);
    }
}

#[test]
fn a_changed_or_missing_stored_file_is_damage() {
    let recording = exiting_with("0").record(platform());
    for entry in fs::read_dir(recording.path().join("files")).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_str().unwrap();
        let intact = fs::read(&path).unwrap();
        fs::write(&path, [&intact[..], b"!"].concat()).unwrap();
        expect_damage(&recording, &[name, "content"]);
        fs::remove_file(&path).unwrap();
        expect_damage(&recording, &[name, "missing"]);
        fs::write(&path, intact).unwrap();
    }
    recording.check_replays();
}

/// Checks that it replays with no failure, and is no pass, and gives what it printed.
#[track_caller]
fn expect_incomplete(recording: &Recording) -> String {
    let info = recording.info();
    assert_eq!(
        json!([info["complete"], info["exit_status"], info["signal"]]),
        json!([false, null, null])
    );
    expect_words(&run(&mut recording.command("dump")).expect_code(0).stderr, &["incomplete"]);
    let mut stdout = String::new();
    for platform in platforms() {
        let Replayed { outcome, report } = recording.replay(platform, &[]);
        expect_words(&outcome.expect_code(5).stderr, &["warning", "incomplete"]);
        let found = json!([report["result"], report["complete"], report["digest"]]);
        assert_eq!(found, json!(["incomplete", false, info["digest"]]));
        stdout = outcome.stdout;
    }
    stdout
}

#[test]
fn a_finished_log_that_was_cut_is_damage_after_its_whole_chunks_replay() {
    let recording = exiting_with("0").record(platform());
    let file = File::options().write(true).open(recording.path().join("log")).unwrap();
    let len = file.metadata().unwrap().len();
    file.set_len(len - 1).unwrap();
    assert_eq!(recording.replay(platform(), &[]).outcome.stdout, "out\n");
    for len in [len - 1, len / 2, 100, 30] {
        file.set_len(len).unwrap();
        expect_damage(&recording, &["recording/log", "at byte"]);
        run(&mut recording.command("verify")).expect_code(4);
    }
}

#[test]
fn what_an_idle_program_did_survives_a_killed_recorder() {
    let program = guest("cli/ending.c");
    for platform in platforms() {
        let home = scratch();
        let path = home.path().join("recording");
        let mut command = hindsight();
        command.args(["record", "--platform", platform, "-o"]).arg(&path).arg(program.path());
        let mut recorder = Child::start(command.arg("pause"), b"");
        recorder.wait_until(|_| run(hindsight().arg("dump").arg(&path)).stdout.contains("pause("));
        recorder.signal(Signal::KILL);
        let recording = Recording::new(home, path, recorder.wait());
        assert_eq!(expect_incomplete(&recording), "out\n");
    }
}
