//! The kernel's processes: loading, exec, memory, threads, signals, time and identity.
//!
//! Linux is the oracle: each guest passes natively before it is recorded and replayed.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use crate::harness::{Build, Program, guest, platforms, scratch, variants};
use rustix::process::Signal;

fn case(family: &str, name: &str) -> Program {
    guest(&format!("process/{family}.c")).arg(name)
}

round_trips! { "process/exec.c":
    exec_from_a_thread_keeps_what_linux_keeps => "from_thread",
    exec_by_descriptor => "by_descriptor",
    exec_follows_nested_scripts => "nested_scripts",
    a_failed_exec_leaves_its_caller_running => "failures",
}

round_trips! { "process/memory.c":
    anonymous_mappings_split_and_replace => "anonymous",
    bad_mappings_get_linuxs_errors => "bad_arguments",
    the_heap_grows_and_shrinks => "heap",
    remapping_keeps_content => "remap",
    private_file_mappings_copy_on_write => "private_file",
    shared_file_mappings_follow_writes_and_truncation => "shared_file",
    code_can_change_itself => "changing_code",
    code_can_change_through_another_mapping => "dual_mapped_code",
}

round_trips! { "process/threads.c":
    a_mutex_loses_no_updates => "locked",
    spinning_and_yielding_threads_make_progress => "spinning",
    each_of_many_threads_has_its_own_storage => "many",
    a_process_outlives_its_main_thread => "main_ends_first",
    a_blocked_thread_can_be_cancelled => "cancel",
    futexes_wait_wake_and_requeue => "futexes",
    priority_inheriting_locks_are_handed_over => "inheriting",
    robust_locks_report_a_dead_owner => "robust",
}

round_trips! { "process/signals.c":
    handlers_follow_their_flags_and_masks => "actions",
    only_realtime_signals_queue => "queues",
    a_stack_overflow_is_handled_on_the_alternate_stack => "alternate_stack",
    interrupted_calls_restart_as_on_linux => "restarting",
    signals_can_be_waited_for => "waiting",
    a_signal_finds_the_thread_that_accepts_it => "between_threads",
    dispositions_are_those_of_a_native_start => "inherited",
}

round_trips! { "process/faults.c":
    memory_faults_show_exact_addresses_and_registers => "memory",
    faulting_instructions_show_exact_registers => "instructions",
    the_trap_flag_stops_after_one_instruction => "single_step",
    a_faulting_instruction_can_be_retried => "retried",
}

round_trips! { "process/time.c":
    sleeps_end_no_earlier_than_asked => "sleeps",
    interval_timers_interrupt_a_busy_thread => "interval_timers",
    posix_timers_signal_and_count_overruns => "posix_timers",
}

round_trips! { "process/identity.c":
    the_machine_is_the_host => "machine",
    the_first_process_has_the_recorders_relatives => "relatives",
    limits_are_inherited_and_enforced => "limits",
    dropping_root_loses_its_rights => "credentials",
    proc_describes_the_guest => "proc",
}

round_trips! { "process/tracing.c":
    a_tracer_sees_changes_and_answers_system_calls => "calls",
    a_tracer_drops_and_replaces_signals => "signals",
    a_tracer_plants_breakpoints_and_steps => "breakpoints",
    a_step_is_one_round_of_a_repeated_instruction => "rounds",
    debug_registers_break_and_watch => "debug_registers",
    a_tracer_changes_vector_registers => "vector_registers",
    a_tracer_makes_the_same_requests_at_many_stops => "many_stops",
    a_tracer_follows_children_threads_and_exec => "events",
    requests_do_not_reach_the_thread_that_replaces_a_leader => "replaced_leader",
    a_seized_thread_is_interrupted_stopped_and_continued => "job_control",
    a_tracees_sleep_restarts => "restarting",
    a_tracers_end_can_kill_its_tracees => "tracer_ends",
}

round_trips! { "process/filters.c":
    a_filter_binds_the_guests_calls_and_no_others => "errors",
    a_filter_traps_to_a_handler => "traps",
    a_filter_kills_a_thread_or_its_process => "kills",
    a_filter_asks_the_tracer => "traced",
    landlock_binds_opens_and_lets_programs_start => "landlock",
}

round_trips! { "process/namespaces.c":
    a_program_starts_under_a_pivoted_root => "mounts",
    a_namespace_has_its_own_name_and_ports => "names_and_network",
    a_namespace_has_its_own_segments => "segments",
    a_pid_namespace_has_its_own_ids_and_init => "pids",
    namespaces_can_be_joined => "joining",
}

round_trips! { "process/rare.c":
    openat2_restricts_its_paths => "resolving",
    a_thread_waits_on_several_futexes => "several_futexes",
    clocks_files_and_options_can_be_asked_about => "queries",
    a_process_patches_its_own_code => "own_memory",
}

#[test]
fn a_script_with_no_interpreter_goes_to_the_shell() {
    let directory = scratch();
    let program = Program::new(write_program(directory.path(), b"echo \"bare $1\"\n"));
    let recording = program.arg("script").record(platforms()[0]);
    assert_eq!(recording.outcome.expect_code(0).stdout, "bare script\n");
}

#[test]
fn the_recorder_names_a_leftover_child_that_it_waits_for() {
    let program = Program::new("sh").args(["-c", "sleep 1000 &"]);
    program.record_while(platforms()[0], |recorder| {
        recorder.wait_until(|it| it.stderr().contains("sleep"));
        recorder.signal(rustix::process::Signal::TERM);
    });
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn tracers_and_sandboxes_record_and_replay() {
    let debugged =
        "gdb -nx -batch -ex 'break _exit' -ex run -ex 'print $rdi' /bin/false | tail -n 1";
    let sandboxed =
        "bwrap --unshare-all --ro-bind / / --proc /proc --hostname box sh -c 'uname -n; echo $$'";
    for script in [
        "strace -f -qq -e trace=exit_group -e signal=none sh -c '/bin/false; exit 0' 2>&1 | grep -o 'exit_group(.)'",
        debugged,
        sandboxed,
    ] {
        Program::new("sh").args(["-c", script]).round_trip();
    }
}

#[test]
fn programs_load_however_they_were_linked() {
    for flags in [
        ["-pie", "-fPIE"],
        ["-no-pie", "-fno-PIE"],
        ["-static", "-fno-PIE"],
        ["-static-pie", "-fPIE"],
    ] {
        let program = Build::new("process/loading.c").flags(flags).finish();
        let native = program.args(["one", "", "two words"]).env("GREETING", "hello").round_trip();
        assert!(native.stdout.ends_with("[one]\n[]\n[two words]\n"), "{native}");
    }
}

fn write_program(directory: &Path, bytes: &[u8]) -> PathBuf {
    let path = directory.join("program");
    fs::write(&path, bytes).unwrap();
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

#[test]
fn a_script_runs_under_its_interpreter() {
    let directory = scratch();
    let script = write_program(directory.path(), b"#!/bin/sh -e\necho \"$1\"\n");
    for variant in variants() {
        let recording = Program::new(&script).arg("scripted").record_as(variant);
        assert_eq!(recording.outcome.expect_code(0).stdout, "scripted\n");
        recording.check_replays();
    }
}

#[test]
fn files_that_cannot_be_loaded_are_refused_with_the_cause() {
    let good = fs::read(guest("process/loading.c").path()).unwrap();
    let patched = |offset: usize, bytes: &[u8]| {
        let mut file = good.clone();
        file[offset..][..bytes.len()].copy_from_slice(bytes);
        file
    };
    let loader = good.windows(9).position(|text| text == b"/lib64/ld").unwrap();
    for (file, status, cause) in [
        (patched(4, &[1]), 126, "32-bit"),
        (patched(18, &[183]), 126, "another processor"),
        (patched(16, &[1]), 126, "not a program"),
        (patched(32, &[0xff; 8]), 126, "cut short"),
        (good[..5000].to_vec(), 126, "past the end of the file"),
        (patched(loader, b"/nil"), 127, "dynamic loader"),
        (b"#!/missing\r\n".to_vec(), 127, r#"interpreter "/missing\r""#),
        (vec![0; 9], 126, "neither an ELF program nor a script"),
    ] {
        let directory = scratch();
        let recording = Program::new(write_program(directory.path(), &file)).record(platforms()[0]);
        let outcome = recording.outcome.expect_code(status);
        assert!(outcome.stderr.contains(cause) && outcome.stderr.lines().count() == 1, "{outcome}");
        assert!(!recording.path().exists());
    }
}

#[test]
fn an_unlocked_counter_loses_updates_and_replay_loses_the_same() {
    for recording in case("threads", "race").round_trip_varying() {
        let lost: u64 = recording.outcome.stdout.trim().parse().unwrap();
        assert!(lost > 0, "{}", recording.outcome);
    }
}

#[test]
fn any_thread_can_end_the_process() {
    case("threads", "exit_from_thread").matches_native().expect_code(7);
}

#[test]
fn signals_land_in_a_loop_without_system_calls() {
    case("signals", "busy_loop").round_trip_varying();
}

#[test]
fn unhandled_signals_kill() {
    for (family, name, signal) in [
        ("signals", "fatal", Signal::TERM),
        ("faults", "blocked", Signal::SEGV),
        ("faults", "no_stack", Signal::SEGV),
    ] {
        assert_eq!(case(family, name).matches_native().status.signal(), Some(signal.as_raw()));
    }
}

#[test]
fn signals_sent_to_the_recorder_reach_the_guest() {
    let program = case("signals", "from_outside");
    for variant in variants() {
        let recording = program.record_as_while(variant, |child| {
            child.wait_until(|child| child.stdout().contains("asleep"));
            child.signal(Signal::USR1);
            child.wait_until(|child| child.stdout().contains("busy"));
            child.signal(Signal::TERM);
        });
        let outcome = &recording.outcome;
        assert_eq!(outcome.status.signal(), Some(Signal::TERM.as_raw()), "{outcome}");
        recording.check_replays();
    }
}

#[test]
fn the_vsyscall_page_is_emulated() {
    let program = case("faults", "vsyscall");
    for variant in variants() {
        let recording = program.record_as(variant);
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}

#[test]
fn clocks_advance_and_replay_reads_the_same_times() {
    case("time", "clocks").round_trip_varying();
}

#[test]
fn an_unknown_call_is_named_once() {
    for recording in case("identity", "unknown_call").round_trip_varying() {
        let outcome = &recording.outcome;
        assert_eq!(outcome.stderr.matches("tuxcall").count(), 1, "{outcome}");
        assert_eq!(outcome.stderr.matches("9999").count(), 1, "{outcome}");
    }
}

#[test]
fn senseless_arguments_upset_neither_recorder_nor_replay() {
    let program = guest("process/nonsense.c").arg("1");
    for variant in variants() {
        let recording = program.record_as(variant);
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}

#[test]
fn hot_writable_code_sees_every_change() {
    guest("process/hot_code.c").round_trip();
}
