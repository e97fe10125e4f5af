//! Process trees: making and ending processes, what they learn of each other, and how a recording
//! shows them. Each guest passes natively before it is recorded and replayed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::Command;

use crate::harness::{
    Build, HINDSIGHT, Program, fast_path_on_and_off, guest, platforms, run, scratch, variants,
};
use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::json;

fn shell(script: &str) -> Program {
    Program::new("/bin/sh").args(["-c", script])
}

round_trips! { "tree/children.c":
    a_forked_child_inherits_what_linux_lists => "forking",
    a_thread_can_fork => "from_thread",
    vfork_lends_the_address_space => "vforking",
    clone_shares_what_its_flags_name => "sharing",
    clone3_gives_ids_pidfds_and_siblings => "cloning3",
    posix_spawn_runs_scripts_and_reports_failure => "spawning",
    a_child_execs_by_descriptor_from_any_thread => "exec_from_thread",
}

round_trips! { "tree/waiting.c":
    waiting_gives_statuses_and_errors => "statuses",
    a_signal_interrupts_or_restarts_a_wait => "interrupted",
    children_stop_and_continue => "stopping",
    pidfds_signal_poll_and_wait => "pidfds",
    orphans_go_to_a_subreaper => "orphans",
    groups_and_sessions_follow_linuxs_rules => "groups",
    signals_between_processes_name_their_sender => "signalling",
}

round_trips! { "tree/privileges.c":
    a_child_drops_root_for_itself_alone => "dropping_root",
    chroot_changes_what_paths_name => "changing_root",
    ambient_capabilities_survive_exec => "ambient",
}

round_trips! { "tree/neighbours.c":
    proc_describes_every_guest => "proc",
    sockets_name_their_peers_and_pass_descriptors => "peers",
    each_process_can_use_netlink => "netlink",
    a_parent_reads_and_writes_its_childs_memory => "memory",
    a_tracer_holds_and_reads_a_thread => "tracing",
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn leak_sanitizer_scans_the_threads_at_exit() {
    let program = Build::new("tree/leaking.c").flags(["-fsanitize=address"]).finish();
    program.round_trip();
    let recording = program.arg("leak").record(platforms()[0]);
    let report = &recording.outcome.expect_code(1).stderr;
    assert!(report.contains("77 byte(s) leaked in 1 allocation(s)"), "{report}");
    recording.check_replays();
}

#[test]
fn the_recording_lasts_until_a_daemon_ends() {
    let script = "setsid sh -c \"while kill -0 $$ 2>&-; do sleep 0.05; done; echo late\" & exit 3";
    for variant in variants() {
        let recording = shell(script).record_as(variant);
        assert_eq!(recording.outcome.expect_code(3).stdout, "late\n");
        recording.check_replays();
    }
}

/// Prints `ready` once the parent has ended, and `bye` at `SIGTERM`.
#[test]
fn a_signal_for_the_recorder_reaches_the_daemon_that_is_left() {
    let script = "(trap 'echo bye; exit' TERM; while kill -0 $$ 2>&-; do sleep 0.05; done
        echo ready; while :; do sleep 0.05; done) &";
    for variant in fast_path_on_and_off() {
        let recording = shell(script).record_as_while(variant, |recorder| {
            recorder.wait_until(|it| it.stdout() == "ready\n");
            recorder.signal(Signal::TERM);
        });
        assert_eq!(recording.outcome.expect_code(0).stdout, "ready\nbye\n");
        recording.check_replays();
    }
}

#[test]
fn a_signal_for_the_recorders_group_reaches_every_member() {
    let program = shell("sh -c 'echo ready; exec sleep 1000'; echo survived");
    for variant in fast_path_on_and_off() {
        let recording = program.record_as_while(variant, |recorder| {
            recorder.wait_until(|it| it.stdout() == "ready\n");
            let group = Pid::from_raw(recorder.id().cast_signed()).unwrap();
            kill_process_group(group, Signal::TERM).unwrap();
        });
        assert_eq!(recording.outcome.status.signal(), Some(Signal::TERM.as_raw()));
        recording.check_replays();
    }
}

#[test]
fn recording_needs_no_root() {
    let directory = scratch();
    fs::set_permissions(directory.path(), fs::Permissions::from_mode(0o777)).unwrap();
    // The build directory may be closed to others.
    let binary = directory.path().join("hindsight");
    run(Command::new("cp").arg(HINDSIGHT).arg(&binary)).expect_code(0);
    let as_user = |arguments: &[&str]| {
        let mut command = Command::new(&binary);
        if geteuid().is_root() {
            command.uid(65534).gid(65534);
        }
        command.env_remove("HINDSIGHT_PLATFORM").env("HOME", directory.path());
        run(command.args(arguments).current_dir(directory.path())).expect_code(0).stdout.clone()
    };
    let script = "test $(id -u) != 0 && echo tree | cat /dev/stdin";
    assert_eq!(as_user(&["record", "-o", "rec", "--", "/bin/sh", "-c", script]), "tree\n");
    assert_eq!(as_user(&["replay", "rec"]), "tree\n");
}

#[test]
fn ps_info_and_dump_show_the_tree() {
    let recording = shell("(exit 2); sh -c 'kill $$' '\x1b[31m'; exit 5").record(platforms()[0]);
    recording.outcome.expect_code(5);
    let list = run(recording.command("ps").arg("--json")).expect_code(0).json();
    let [first, forked, execed] = list.as_array().unwrap().as_slice() else { panic!("{list}") };
    assert_eq!([&forked["parent"], &execed["parent"]], [&first["pid"]; 2]);
    assert_eq!([&first["exit_status"], &forked["exit_status"], &execed["signal"]], [5, 2, 15]);
    assert_eq!([&forked["execed"], &execed["execed"]], [false, true]);
    assert_eq!(execed["command"], json!(["sh", "-c", "kill $$", "\x1b[31m"]));

    let table = run(&mut recording.command("ps")).expect_code(0).stdout.clone();
    assert_eq!(table.lines().count(), 4, "{table}");
    assert!(table.contains("(fork)") && table.contains("SIGTERM"), "{table}");
    let dump = run(&mut recording.command("dump")).expect_code(0).stdout.clone();
    assert!(dump.contains(&execed["pid"].to_string()) && dump.contains("SIGTERM"), "{dump}");
    assert!(!table.contains('\x1b') && !dump.contains('\x1b'));
    assert_eq!(recording.info()["processes"], 3);
}

#[test]
fn assertions_run_in_children_their_threads_and_their_libraries() {
    let library = Build::new("tree/asserting.c").flags(["-DLIBRARY", "-shared", "-fPIC"]).finish();
    let program = guest("tree/asserting.c").arg(library.path());
    for recording in program.clone().arg("none").round_trip_varying() {
        let report = recording.replay(platforms()[0], &[]).report;
        assert_eq!(report["assertions"], json!({"evaluated": 7, "failed": 0, "skipped": 0}));
    }
    let places = [
        ("child", "check_at"),
        ("thread", "in_thread"),
        ("library", "check_in_library"),
        ("exec", "main"),
    ];
    for ((place, function), platform) in places.into_iter().zip(platforms().into_iter().cycle()) {
        let recording = program.clone().arg(place).record(platform);
        let replayed = recording.replay(platform, &[]);
        replayed.outcome.expect_code(1);
        let failure = &replayed.report["failures"][0];
        assert_eq!(failure["pid"].to_string(), recording.outcome.expect_code(0).stdout);
        assert_eq!(failure["pid"] != failure["tid"], place == "thread", "{failure}");
        let frames = failure["backtrace"].as_array().unwrap();
        assert!(frames.iter().any(|frame| frame["function"] == function), "{failure}");
    }
}
