//! A thread with no rival runs its own code, and is placed by an anchor where it needs a place.

use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::Duration;

use crate::harness::{Build, Outcome, Program, Recording, Variant};
use crate::harness::{guest, platform, rewrite, run, scratch, variants};
use hindsight_replay_log::{self as log, Anchor, Cause, Effect, Event, TickCount, Ticks};
use rustix::process::Signal;

const LOOPS: [&str; 10] = [
    "memory",
    "forever",
    "flags",
    "vector",
    "x87",
    "shared",
    "rep",
    "heap",
    "recursion",
    "interpreter",
];
const ENDS: [&str; 4] = ["signal", "thread", "kill", "timeout"];

round_trips! { "direct/anchors.c":
    a_loop_in_memory_is_killed => "memory/kill",
    an_interpreter_is_killed => "interpreter/kill",
    a_loop_in_vector_registers_takes_a_signal => "vector/signal",
    a_loop_in_shared_memory_gives_way_to_a_thread => "shared/thread",
}

fn events(recording: &Recording) -> Vec<Event> {
    log::Recording::open(recording.path()).unwrap().events().unwrap().map(Result::unwrap).collect()
}

fn is_uncounted(event: &Event) -> bool {
    event.ticks.exact().is_none()
}

/// An old Linux, or QEMU, cannot run guests directly.
fn is_supported() -> bool {
    let is_supported = events(&Program::new("true").record("process")).iter().any(is_uncounted);
    let release = rustix::system::uname().release().to_string_lossy().into_owned();
    let mut numbers = release.split(['.', '-']).map_while(|it| it.parse::<u32>().ok());
    let is_recent = (numbers.next(), numbers.next()) >= (Some(5), Some(11));
    assert!(is_supported || !is_recent || hindsight_vmm::VirtualCpu::is_emulated());
    if !is_supported {
        eprintln!("skipping: this host has no direct execution");
    }
    is_supported
}

fn direct_variant() -> Option<Variant> {
    variants().find(|it| it.platform == "process" && it.has_fast_path).filter(|_| is_supported())
}

fn looping(name: &str, end: &str) -> Program {
    let program = guest("direct/anchors.c").arg(format!("{name}/{end}"));
    if end == "timeout" { program.record_option("--timeout=300ms") } else { program }
}

/// On a busy machine the end can come before the loop has begun, so each try waits twice as long.
fn record_anchored(program: &Program) -> Recording {
    let record = |delay: u32| {
        let recording = program.clone().env("DELAY_MS", delay.to_string()).record("process");
        recording.check_replays();
        let is_whole = |event: &Event| event.anchor().is_some_and(|it| it.pages.is_some());
        events(&recording).iter().any(is_whole).then_some(recording)
    };
    (0..9).map(|round| 8 << round).find_map(record).expect("some recording has an anchor")
}

fn check_loop(name: &str, end: &str) {
    eprintln!("{name}/{end}");
    record_anchored(&looping(name, end)).outcome.expect_code(if end == "timeout" {
        124
    } else {
        0
    });
}

/// Without one, replay leaves the cache each time round, and takes minutes.
#[test]
fn an_anchor_has_its_witness_however_slow_the_recorder_is() {
    let Some(variant) = direct_variant() else { return };
    let program = looping("flags", "thread").env("DELAY_MS", "1500");
    let recording = program.record_watched(variant, |child, _| {
        child.wait_for(|child| {
            child.signal(Signal::STOP);
            std::thread::sleep(Duration::from_millis(3));
            child.signal(Signal::CONT);
            std::thread::sleep(Duration::from_micros(100));
            !child.stdout().is_empty()
        });
    });
    recording.outcome.expect_code(0);
    let events = events(&recording);
    let mut anchors = events.iter().filter_map(Event::anchor);
    assert!(anchors.all(|it| !it.witnesses.is_empty()));
    recording.replay(platform(), &[]).outcome.expect_code(0);
}

#[test]
fn each_loop_is_interrupted_and_replays() {
    if is_supported() {
        LOOPS.iter().zip(ENDS[..3].iter().cycle()).for_each(|(name, end)| check_loop(name, end));
        check_loop("forever", "timeout");
    }
}

#[test]
#[ignore = "takes minutes: make anchors"]
fn every_loop_is_interrupted_in_every_way() {
    assert!(is_supported());
    for (name, end) in LOOPS.iter().flat_map(|name| ENDS.map(|end| (name, end))) {
        check_loop(name, end);
    }
    for end in ENDS[..3].iter() {
        record_anchored(&looping("heap", end).env("HEAP_MB", "2048")).outcome.expect_code(0);
    }
}

#[test]
fn a_long_stretch_has_partial_anchors_on_its_way() {
    if !is_supported() {
        return;
    }
    // Each state of the second is like the last, so replay finds its partial anchors at once.
    for name in ["heap", "forever"] {
        let recording = looping(name, "thread").env("DELAY_MS", "800").record("process");
        recording.outcome.expect_code(0);
        recording.replay(platform(), &[]).outcome.expect_code(0);
        let is_partial = |event: &Event| event.anchor().is_some_and(|it| it.pages.is_none());
        assert!(events(&recording).iter().any(is_partial));
    }
}

fn record_beside_shadow(case: &str, variant: Variant) -> Recording {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(4096).unwrap();
    let program = guest("direct/shadow.c").arg(case).arg(file.path());
    let recording = program.record_watched(variant, |child, _| {
        for round in 1..=6_u32 {
            child.wait_until(|child| child.stdout().ends_with(&format!("{round}\n")));
            file.as_file().write_all_at(&round.to_ne_bytes(), 0).unwrap();
        }
    });
    recording.outcome.expect_code(0);
    recording.check_replays();
    recording
}

#[test]
fn a_thread_runs_directly_between_its_uses_of_memory_that_outsiders_write() {
    let Some(variant) = direct_variant() else { return };
    let gather = is_x86_feature_detected!("avx2").then_some("gather");
    let cases = ["load", "based", "mmx", "copy", "add", "cross", "overrun", "contested"];
    for case in cases.into_iter().chain(gather) {
        let events = events(&record_beside_shadow(case, variant));
        let is_placed = |event: &Event| event.cause == Cause::Outside && is_uncounted(event);
        assert_eq!(events.iter().any(is_placed), case != "cross", "{case}");
    }
}

#[test]
fn a_thread_that_reads_the_clock_stays_direct() {
    if !is_supported() {
        return;
    }
    let program = Build::new("direct/clock.c").flags(["-fno-plt"]).finish();
    for case in ["plain", "counter", "signals"] {
        let recording = program.clone().arg(case).record("process");
        recording.outcome.expect_code(0);
        recording.check_replays();
        // A balance pays for a thousand traps.
        let direct = events(&recording).iter().filter(|it| is_uncounted(it)).count();
        assert!(direct > 10_000 || case == "signals", "{case}: {direct}");
    }
}

#[test]
fn a_loop_with_no_event_is_charged_its_time() {
    let recording = looping("forever", "limit").record("process");
    recording.outcome.expect_code(0);
    recording.replay(platform(), &[]).outcome.expect_code(0);
}

#[test]
fn a_forged_anchor_is_a_divergence_and_no_endless_search() {
    if !is_supported() {
        return;
    }
    let recording = record_anchored(&looping("interpreter", "signal"));
    let genuine = events(&recording);
    let at =
        genuine.iter().position(|it| it.anchor().is_some_and(|it| it.pages.is_some())).unwrap();
    let forgeries: [fn(&mut Anchor); 5] = [
        |anchor| anchor.registers[4] += 8,
        |anchor| anchor.vector[400] ^= 1,
        |anchor| anchor.pages.as_mut().unwrap()[8] ^= 1,
        |anchor| anchor.witnesses[0].0.0 = u64::MAX - 3,
        |anchor| anchor.vector.clear(),
    ];
    for forge in forgeries {
        rewrite(&recording, |events| {
            events[at].clone_from(&genuine[at]);
            events[at].ticks = TickCount::new(Ticks(0), false);
            for effect in &mut events[at].effects {
                if let Effect::Anchor(anchor) = effect {
                    forge(anchor);
                }
            }
        });
        let outcome = recording.replay(platform(), &[]).outcome;
        let words = ["did not get there", "into the middle of an instruction"];
        assert!(words.iter().all(|it| outcome.expect_code(3).stderr.contains(it)), "{outcome}");
    }
}

#[test]
fn a_loop_with_no_event_survives_the_recorder() {
    let Some(variant) = direct_variant() else { return };
    let has_anchor = |path: &std::path::Path| {
        let events = log::Recording::open(path).and_then(|it| it.events());
        events.is_ok_and(|it| it.map_while(Result::ok).any(|event| event.anchor().is_some()))
    };
    let recording = looping("interpreter", "never").record_watched(variant, |child, path| {
        child.wait_until(|_| {
            std::thread::sleep(Duration::from_millis(50));
            has_anchor(path)
        });
        child.signal(Signal::KILL);
    });
    assert_eq!(recording.outcome.status.signal(), Some(9));
    let report = recording.replay(platform(), &[]).report;
    assert_eq!(report["result"], "incomplete", "{report}");
}

fn special(case: &str) -> Program {
    guest("direct/special.c").arg(case)
}

#[test]
fn special_instructions_do_what_their_translations_do() {
    let [direct, counted] =
        [special("instructions"), special("instructions").record_option("--counted")]
            .map(|program| program.record("process"));
    direct.check_replays();
    assert!(!events(&counted).iter().any(is_uncounted));
    let repeatable = |recording: &Recording| {
        let lines = recording.outcome.expect_code(0).stdout.lines();
        let varies =
            |line: &str| ["rdtsc", "rdrand", "rdseed"].iter().any(|it| line.starts_with(it));
        Vec::from_iter(lines.filter(|line| !varies(line)).map(str::to_owned))
    };
    assert_eq!(repeatable(&direct), repeatable(&counted));
    assert!(repeatable(&direct).len() > 150);
    let is_instruction = |it: &&Event| matches!(it.cause, Cause::Instruction(_));
    let after_direct =
        events(&direct).iter().filter(is_instruction).filter(|it| is_uncounted(it)).count();
    assert!(after_direct >= 28 || !is_supported(), "{after_direct}");
}

#[test]
fn code_that_is_read_rewritten_or_withdrawn_replays() {
    for case in ["rewritten", "not_executable", "frequent_rdtsc", "vsyscall"] {
        let recording = special(case).record("process");
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}

#[test]
fn a_masked_page_runs_directly_and_shows_its_own_bytes() {
    let Some(variant) = direct_variant() else { return };
    let has_keys = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains(" ospke");
    let program =
        guest("direct/masked.c").env("HINDSIGHT_LOG", "hindsight_vmm::space::direct=debug");
    let counted = program.clone().arg("loaded").record_option("--counted").record("process");
    let identity = counted.outcome.expect_code(0).stdout.lines().next().unwrap();
    let looks = ["loaded", "in_handler", "in_thread", "in_child", "through_proc", "from_afar"];
    let others = ["sent", "sent_later", "made_writable", "beside_writable", "moved", "discarded"];
    for way in looks.into_iter().chain(others) {
        let recording = program.clone().arg(way).record_watched(variant, |_, _| ());
        let Outcome { stdout, stderr, .. } = recording.outcome.expect_code(0);
        assert!(stdout.lines().all(|line| line == identity), "{way}: {stdout}");
        let is_masked = |line: &str| line.contains("masked=Yes") && line.contains("/masked");
        assert_eq!(stderr.lines().any(is_masked), has_keys, "{way}: {stderr}");
        recording.replay(platform(), &[]).outcome.expect_code(0);
    }
}

#[test]
fn what_is_known_of_a_file_serves_later_recordings_until_its_code_changes() {
    if !is_supported() {
        return;
    }
    let (built, home) = (Build::new("direct/patched.c").flags(["-static"]).finish(), scratch());
    let mut bytes = std::fs::read(built.path()).unwrap();
    let path = home.path().join("program");
    let record = |bytes: &[u8]| {
        // Another test's fork could keep a descriptor of ours open, and the program from being executed.
        std::fs::write(home.path().join("bytes"), bytes).unwrap();
        run(Command::new("install").arg(home.path().join("bytes")).arg(&path)).expect_code(0);
        let program = Program::new(&path).env("XDG_CACHE_HOME", home.path());
        let log = "hindsight_vmm::objects::kept_survey=debug";
        let recording = program.env("HINDSIGHT_LOG", log).record("process");
        recording.check_replays();
        let Outcome { stdout, stderr, .. } = recording.outcome.expect_code(0);
        let mut counts = stderr.split("loaded_pages=").skip(1);
        (counts.any(|it| !it.starts_with('0')), stdout == "0\n")
    };
    assert_eq!([record(&bytes), record(&bytes)], [(false, true), (true, true)]);
    let marker = [&0x1122_3344_5566_7788_u64.to_le_bytes()[..], &[0x90; 2]].concat();
    let at = bytes.windows(marker.len()).position(|it| it == marker).unwrap();
    bytes[at + 8..][..2].copy_from_slice(&[0x0f, 0x31]);
    assert_eq!(record(&bytes), (false, false));
}

#[test]
fn events_with_no_count_are_places_and_bounds() {
    if !is_supported() {
        return;
    }
    let recording = special("rewritten").record("process");
    let counted =
        events(&recording).iter().filter_map(|it| it.ticks.exact()).map(|it| it.0).sum::<u64>();
    assert_eq!(recording.info()["ticks"], counted);
    let dump = run(&mut recording.command("dump"));
    let line = dump.expect_code(0).stdout.lines().rfind(|it| it.contains(" write(1,")).unwrap();
    let place = line.split(' ').next().unwrap();
    assert!(place.contains(":-:0x"), "{line}");
    let [before, after] =
        ["--to", "--from"].map(|flag| recording.replay(platform(), &[flag, place]));
    assert_eq!(before.outcome.expect_code(0).stdout, "");
    assert_eq!(after.outcome.expect_code(0).stdout, recording.outcome.stdout);
}
