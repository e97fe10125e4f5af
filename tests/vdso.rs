//! The vDSO that guests are given.

use crate::harness::{Build, Program, guest, hindsight, platform, platforms, run};
use hindsight_replay_log::{Content, Effect, Recording};

const SOURCE: &str = "process/vdso.c";

round_trips! { "process/vdso.c":
    the_auxiliary_vector_the_maps_and_the_loader_name_it => "named",
    its_functions_are_exported_with_linuxs_names_and_version => "functions",
    a_guest_unwinds_through_it => "unwinding",
}

#[test]
fn static_programs_use_it_and_unwind_through_it() {
    for linking in ["-static", "-static-pie"] {
        Build::new(SOURCE).flags([linking, "-DSTATIC"]).finish().arg("unwinding").round_trip();
    }
}

#[test]
fn a_report_unwinds_through_it() {
    let recording = guest(SOURCE).arg("unwinding").env("FAIL_INSIDE", "1").record(platform());
    let replayed = recording.replay(platform(), &[]);
    replayed.outcome.expect_code(1);
    let frames = replayed.report["failures"][0]["backtrace"].as_array().unwrap();
    let inside = frames.iter().skip_while(|frame| frame["module"] != "[vdso]");
    let mut functions = inside.map(|frame| &frame["function"]);
    assert_eq!(functions.next(), Some(&"clock_gettime".into()), "{}", replayed.outcome);
    for name in ["read_clock", "main"] {
        assert!(functions.any(|it| it == name), "{name}: {}", replayed.outcome);
    }
}

#[test]
fn assertions_read_the_clocks_through_it() {
    for platform in platforms() {
        let replayed = guest(SOURCE).arg("asserting").record(platform).replay(platform, &[]);
        replayed.outcome.expect_code(0);
        assert_eq!(replayed.report["assertions"]["evaluated"], 1);
    }
}

#[test]
fn checks_find_the_c_librarys_functions_and_not_its_aliases() {
    let program = guest(SOURCE).arg("failing_call");
    let options = ["--check-at", "clock_gettime=is_no_clock"];
    let replayed = program.record(platform()).replay(platform(), &options);
    replayed.outcome.expect_code(0);
    assert_eq!(replayed.report["assertions"]["evaluated"], 1);
}

#[test]
fn a_simulation_has_it() {
    let program = guest(SOURCE);
    for case in ["named", "functions", "unwinding"] {
        let data = crate::harness::scratch();
        let mut command = hindsight();
        command.args(["run", "--platform", platform(), "--"]).arg(program.path()).arg(case);
        run(command.env("XDG_DATA_HOME", data.path())).expect_code(0);
    }
}

#[test]
fn a_program_that_has_replaced_its_own_passes_a_whole_one_on() {
    let recording = guest(SOURCE).arg("replaced").record(platform());
    recording.outcome.expect_code(0);
    recording.check_replays();
}

#[test]
fn it_is_stored_once_and_has_the_same_bytes_everywhere() {
    let script = "/bin/true; /bin/true; exec /bin/true";
    let recording = Program::new("sh").args(["-c", script]).record(platform());
    let events = Recording::open(recording.path()).unwrap().events().unwrap();
    let stored: Vec<_> = events
        .flat_map(|event| event.unwrap().effects)
        .filter_map(|effect| match effect {
            Effect::CreateObject { name, content: Content::Fixed(hash), .. } => {
                (name[..] == *b"[vdso]").then(|| hash.to_string())
            }
            _ => None,
        })
        .collect();
    assert_eq!(stored, ["bdb5c524624b0b573d0a9ba80ab71d7762babc821eca5a91fa347eb5c1fb817e"]);
}
