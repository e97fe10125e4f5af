//! What is left when the recorder is killed, or runs out of room.

use std::fs;
use std::io::Write;
use std::time::Duration;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rustix::process::Signal;

use super::{Home, expect_words};
use crate::harness::{Child, Outcome, platforms};

/// The living processes of a session.
fn members(session: u32) -> Vec<String> {
    let entries = fs::read_dir("/proc").unwrap().flatten();
    let stats = entries.filter_map(|entry| fs::read_to_string(entry.path().join("stat")).ok());
    let is_member = |stat: &String| {
        let fields: Vec<_> = stat.rsplit(')').next().unwrap().split_whitespace().collect();
        fields.len() > 3 && fields[0] != "Z" && fields[3] == session.to_string()
    };
    stats.filter(is_member).collect()
}

/// The processes that descend from this one.
pub fn descendants(pid: u32) -> Vec<u32> {
    let tasks = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists = tasks.filter_map(|task| fs::read_to_string(task.path().join("children")).ok());
    let lists = Vec::from_iter(lists).join(" ");
    let children = lists.split_whitespace().map(|child| child.parse().unwrap());
    children.flat_map(|child| descendants(child).into_iter().chain([child])).collect()
}

fn start(home: &Home, platform: &str, mode: &str) -> Child {
    home.ok("rm -rf r");
    let arguments = ["record", "--platform", platform, "-o", "r", "./restless", mode];
    Child::start(home.command("hindsight").args(arguments), b"")
}

/// Kills the recorder alone, and checks that its helpers follow.
#[track_caller]
fn kill(recorder: Child) -> Outcome {
    let helpers = descendants(recorder.id());
    assert!(!helpers.is_empty(), "the helpers are not where this test looks");
    recorder.signal(Signal::KILL);
    let outcome = await_end(recorder);
    let is_alive = |pid| fs::read(format!("/proc/{pid}/cmdline")).is_ok_and(|it| !it.is_empty());
    let are_gone = |_| {
        std::thread::sleep(Duration::from_millis(10));
        !helpers.iter().any(is_alive)
    };
    assert!((0..6000).any(are_gone), "left behind: some of {helpers:?}");
    outcome
}

/// Checks that no process of the recorder's session outlives it.
#[track_caller]
pub fn await_end(recorder: Child) -> Outcome {
    let session = recorder.id();
    let outcome = recorder.wait();
    let is_gone = |_| {
        std::thread::sleep(Duration::from_millis(10));
        members(session).is_empty()
    };
    assert!((0..6000).any(is_gone), "left behind: {:?}", members(session));
    outcome
}

/// Checks that `r` is an intact start of the run, and gives the lines that it replays.
#[track_caller]
fn replay_prefix(home: &Home, recorded: &Outcome) -> usize {
    expect_words(&home.ok("hindsight verify r").stderr, &["incomplete"]);
    let replayed = home.sh("hindsight replay r");
    expect_words(&replayed.expect_code(5).stderr, &["incomplete"]);
    assert!(recorded.stdout.starts_with(&replayed.stdout), "{recorded}\n{replayed}");
    replayed.stdout.lines().count()
}

#[test]
fn a_recorder_killed_at_any_point_leaves_a_recording_and_no_process() {
    let home = Home::new();
    home.build("ci/restless.c");
    let seed = std::env::var("HINDSIGHT_TEST_SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    for platform in platforms() {
        for mode in ["read", "fork", "map"].repeat(2) {
            let (mut recorder, lines) = (start(&home, platform, mode), random.random_range(0..40));
            recorder.wait_until(|it| {
                home.path("r/files").exists() && it.stdout().lines().count() >= lines
            });
            std::thread::sleep(Duration::from_micros(random.random_range(0..5000)));
            replay_prefix(&home, &kill(recorder));
        }
    }
}

#[test]
fn what_a_computing_or_blocked_program_did_reaches_the_disk_by_itself() {
    let home = Home::new();
    home.build("ci/restless.c");
    for platform in platforms() {
        for (mode, last) in [("compute", "write(1"), ("block", "0x20000 <unfinished")] {
            let mut recorder = start(&home, platform, mode);
            recorder.wait_until(|_| home.sh("hindsight dump r").stdout.contains(last));
            assert_eq!(replay_prefix(&home, &kill(recorder)), 1);
        }
    }
}

#[track_caller]
fn expect_stopped(home: &Home, recorded: &Outcome, reason: &str) {
    expect_words(&recorded.expect_code(7).stderr, &["recording stopped", reason]);
    assert_eq!((recorded.stdout.lines().count(), recorded.stderr.lines().count()), (80, 1));
    assert!((1..80).contains(&replay_prefix(home, recorded)));
}

#[test]
fn at_the_size_limit_the_recording_stops_and_the_program_runs_on() {
    let home = Home::new();
    home.build("ci/restless.c");
    let any = platforms().pop().unwrap();
    let mapping = platforms().into_iter().map(|platform| (platform, "map"));
    for (platform, mode) in mapping.chain([(any, "read"), (any, "fork")]) {
        let record = format!("hindsight record --platform {platform} -o r --max-size 7M");
        let recorded = home.sh(&format!("rm -rf r; {record} ./restless {mode} 80"));
        let bytes = home.ok("cat r/log r/files/* | wc -c").stdout.trim().parse().unwrap();
        assert!((5 << 20..=7 << 20).contains(&bytes), "{bytes}");
        expect_stopped(&home, &recorded, "size limit");
    }
}

#[test]
fn a_limit_too_small_for_the_program_itself_still_runs_it() {
    let home = Home::new();
    let recorded = home.ok("hindsight record -o r --max-size 1 sh -c 'echo a | cat'");
    assert_eq!(recorded.stdout, "a\n");
    assert_eq!(replay_prefix(&home, &recorded), 0);
}

#[test]
fn on_a_full_disk_the_recording_stops_and_the_program_runs_on() {
    let home = Home::new();
    let on_small_disk = |line: &str| {
        let mount = "mount -t tmpfs -o size=7m none small";
        home.sh(&format!(
            "mkdir -p small; unshare --map-root-user --mount sh -c '{mount} && {line}'"
        ))
    };
    if !on_small_disk("true").status.success() {
        let _ = writeln!(std::io::stderr(), "skipping a full disk: cannot mount a tmpfs");
        return;
    }
    home.build("ci/restless.c");
    for mode in ["read", "map"] {
        let record = format!("hindsight record -o small/r ./restless {mode} 80");
        let recorded =
            on_small_disk(&format!("{record}; s=$?; rm -rf r; cp -r small/r .; exit $s"));
        expect_stopped(&home, &recorded, "No space left");
    }
    let fill = "head -c 6M /dev/zero > small/filler";
    let packed =
        on_small_disk(&format!("{fill}; hindsight pack r -o small/p; echo $? $(ls -A small)"));
    assert_eq!(packed.stdout, "2 filler\n", "{packed}");
}
