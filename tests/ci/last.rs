//! `record --last` and `save`.

use std::fs;
use std::time::Duration;

use hindsight_replay_log::Effect;
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Home, expect_words};
use crate::harness::{Child, guest, platform, platforms, rewrite, sample};

fn home() -> Home {
    let home = Home::new();
    home.build("ci/service.c");
    home
}

/// Starts a recorder, and waits until its window has moved.
fn start(home: &Home, options: &str) -> Child {
    let line = format!("exec hindsight record -o r {options}");
    let mut recorder = Child::start(home.command("sh").args(["-c", &line]), b"");
    recorder.wait_until(|it| it.stdout().contains("round") && !home.path("r/log.0").exists());
    recorder
}

fn report(home: &Home, options: &str, status: i32) -> Value {
    home.sh(&format!("hindsight replay --report report.json {options}")).expect_code(status);
    serde_json::from_slice(&fs::read(home.path("report.json")).unwrap()).unwrap()
}

fn span(info: &Value) -> Duration {
    let [started, ended] = ["started", "ended"]
        .map(|it| humantime::parse_rfc3339(info[it].as_str().unwrap()).unwrap());
    ended.duration_since(started).unwrap()
}

#[test]
fn the_end_replays_and_debugs_as_any_recording_does() {
    for platform in sample(platforms()) {
        let home = home();
        let recorded = home.ok(&format!(
            "hindsight record --platform {platform} --last 200ms -o r ./service 1800 assert"
        ));
        assert_eq!(recorded.stderr, "");
        let info = home.ok("hindsight verify r >&2 && hindsight info --json r").json();
        let facts =
            ["complete", "from_snapshot", "processes", "exit_status"].map(|it| info[it].clone());
        assert_eq!(json!(facts), json!([true, true, 2, 0]));
        // The clock is logged to the millisecond.
        assert!(span(&info) >= Duration::from_millis(190), "{info}");
        expect_words(&home.ok("hindsight ps r").stdout, &["./service 1800 assert", "(fork)"]);

        home.ok("hindsight pack r -o p && rm -r r state");
        let replayed = home.ok("hindsight replay p --no-asserts").stdout;
        assert!(
            replayed.contains("round")
                && !replayed.contains("round 0\n")
                && recorded.stdout.ends_with(&replayed)
        );
        let blame = &report(&home, "p", 1)["failures"][0]["blame"][0];
        assert_eq!(
            (&blame["backtrace"][0]["function"], &blame["confirmed"]),
            (&json!("overdraw"), &json!(true))
        );
        let gdb = home.ok("hindsight debug p --at failure -- -batch -ex reverse-continue -ex 'thread apply all bt' 2>&1");
        expect_words(&gdb.stdout, &["the recording ", "starts here", " in work ", "main "]);
        expect_words(&home.ok("hindsight dump p").stdout, &["a snapshot of ./service"]);
    }
}

#[test]
fn detectors_find_what_is_in_the_window_and_raise_no_alarm_for_what_is_not() {
    let home = home();
    home.ok("hindsight record --last 100ms -o r ./service 900 bugs");
    let report = report(&home, "r --detect all --keep-going", 1);
    let mut kinds = Vec::from_iter(
        report["failures"].as_array().unwrap().iter().map(|it| it["kind"].as_str().unwrap()),
    );
    kinds.sort_unstable();
    kinds.dedup();
    assert_eq!(kinds, ["data-race", "heap-overflow", "leak"], "{report:#}");
    let source = fs::read_to_string(crate::harness::checkout("tests/guests/ci/service.c")).unwrap();
    for failure in report["failures"].as_array().unwrap() {
        let line = source
            .lines()
            .nth(usize::try_from(failure["line"].as_u64().unwrap()).unwrap() - 1)
            .unwrap();
        assert!(line.contains("unguarded") || line.contains("malloc(5000)"), "{failure:#}");
        // An arena's pointer to its top chunk, which starts in the last block, must not keep that.
        if failure["kind"] == "leak" {
            expect_words(failure["message"].as_str().unwrap(), &["2 blocks"]);
        }
    }
}

#[test]
fn the_links_of_an_old_arena_keep_no_block() {
    let home = Home::new();
    home.build("ci/old_arena.c");
    home.ok("hindsight record --last 100ms -o r ./old_arena");
    let failures = &report(&home, "r --detect leaks", 1)["failures"];
    expect_words(failures[0]["message"].as_str().unwrap(), &["5000 bytes in 1 block"]);
}

#[test]
fn a_window_is_saved_on_request_and_at_a_crash_and_survives_the_recorder() {
    let home = home();
    let mut recorder = start(&home, "--last 150ms ./service 4000 crash");
    home.ok(&format!("hindsight save {} -o saved", recorder.id()));
    recorder.wait_until(|it| it.stderr().contains("was killed by SIGSEGV; saved"));
    recorder.signal(Signal::KILL);
    let printed = recorder.wait().stdout;
    let saved = home.ok("hindsight replay saved").stdout;
    assert!(saved.contains("round") && printed.contains(&saved));
    assert_eq!(report(&home, "r.crash1", 0)["crashes"][0]["signal"], 11);
    home.ok("hindsight verify r && { hindsight replay r || [ $? = 5 ]; }");
    expect_words(&home.ok("hindsight ls .").stdout, &[" saved "]);
    home.ok("hindsight rm r r.crash1 && hindsight replay saved");
    expect_words(&home.sh("hindsight save $$").expect_code(2).stderr, &["is no recorder"]);
}

#[test]
fn a_snapshot_has_each_process_as_it_was_before_another_changed_it() {
    let home = Home::new();
    home.build("ci/siblings.c");
    let recorder = start(&home, "--last 30ms ./siblings");
    for index in 0..8 {
        home.ok(&format!("sleep 0.06 && hindsight save {} -o saved{index}", recorder.id()));
    }
    home.ok("touch stop");
    let recorded = recorder.wait();
    assert_eq!(recorded.expect_code(0).stderr, "");
    for name in (0..8).map(|index| format!("saved{index}")).chain(["r".into()]) {
        assert!(recorded.stdout.contains(&home.ok(&format!("hindsight replay {name}")).stdout));
    }
}

#[test]
fn a_limited_size_keeps_the_end() {
    let home = home();
    let recorded = home.ok("hindsight record --last 1h --max-size 40M -o r ./service 2000 noise");
    assert_eq!(recorded.stderr, "");
    assert!(home.listed(".", "bytes")[0].as_u64().unwrap() <= 40 << 20);
    let replayed = home.ok("hindsight replay r").stdout;
    assert!(replayed.contains("done 7") && recorded.stdout.ends_with(&replayed));
}

#[test]
fn a_lost_segment_is_damage() {
    let home = home();
    home.ok("hindsight record --last 100ms -o r ./service 600 && rm $(ls r/log.* | head -1)");
    home.sh("hindsight verify r").expect_code(4);
    home.sh("hindsight replay r").expect_code(4);
}

#[test]
fn a_digest_that_is_made_from_a_fork_is_checked() {
    let program = guest("ci/service.c").args(["0", "compute"]);
    let recording =
        program.record_option("--last=1h").record_option("--counted").record(platform());
    recording.replay(platform(), &[]).outcome.expect_code(0);
    rewrite(&recording, |events| {
        let mut effects = events.iter_mut().flat_map(|it| &mut it.effects);
        effects
            .find_map(|it| if let Effect::LateDigest { digest } = it { Some(digest) } else { None })
            .unwrap()
            .0 ^= 1;
    });
    expect_words(
        &recording.replay(platform(), &[]).outcome.expect_code(3).stderr,
        &["memory digest"],
    );
}

#[test]
fn a_snapshot_cuts_no_call_short() {
    let script = "import os, socket, time
a, b = socket.socketpair()
file = open('big', 'wb+')
file.truncate(4 << 20)
if not os.fork():
    a.close()
    while b.recv(100000):
        time.sleep(0.01)
    os._exit(0)
print(os.sendfile(a.fileno(), file.fileno(), 0, 4 << 20) / 2.0)
a.close()
os.wait()";
    for platform in platforms() {
        let home = Home::new();
        fs::write(home.path("send.py"), script).unwrap();
        let line = format!(
            "hindsight record --platform {platform} --last 50ms -o r /usr/bin/python3 send.py"
        );
        assert_eq!(home.ok(&line).stdout, "2097152.0\n");
        home.ok("hindsight replay r");
    }
}

#[test]
fn processes_that_wait_in_calls_hold_up_no_snapshot() {
    for platform in platforms() {
        let home = Home::new();
        home.build("ci/waiters.c");
        let line = format!("hindsight record --platform {platform} --last 20ms -o r ./waiters");
        assert_eq!(home.ok(&line).stdout, "450\n1.5\n");
        assert!(!home.path("r/log.1").exists());
        assert!(home.ok("hindsight replay r").stdout.ends_with("1.5\n"));
    }
}

#[test]
fn snapshots_do_not_keep_a_call_from_timing_out() {
    // Its poll lets a snapshot fork it, and the other process gives the later ones something new.
    let script = "import os, select, socket, struct, time
a, b = socket.socketpair()
if not os.fork():
    a.close()
    while not select.select([b], [], [], 0.01)[0]:
        pass
    os._exit(0)
a.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack('qq', 1, 0))
select.select([], [], [], 0.3)
try:
    a.recv(1)
except BlockingIOError:
    print('timed out')";
    let home = Home::new();
    fs::write(home.path("wait.py"), script).unwrap();
    let line = "hindsight record --last 50ms --timeout 30s -o r /usr/bin/python3 wait.py";
    assert_eq!(home.ok(line).stdout, "timed out\n");
    home.ok("hindsight replay r");
}
