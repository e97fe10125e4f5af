//! The ids of guests, and signals between guests and outsiders.

use std::path::Path;

use rustix::process::Signal;

use crate::harness::{Child, guest, variants};

round_trips_beside_outsider! { "real/pids.c":
    an_outsider_finds_processes_and_threads_in_proc => "visible",
    a_process_keeps_its_pid_through_an_exec_from_a_thread => "exec_from_thread",
    sockets_name_the_first_process_its_child_and_an_outsider => "credentials",
}

#[test]
fn a_guest_reads_the_capabilities_of_an_outsider() {
    guest("real/pids.c").arg("outsiders_capabilities").round_trip();
}

round_trips_beside_outsider! { "real/signals.c":
    an_outsider_stops_continues_and_terminates_a_child => "signalled",
    a_signal_for_the_recorder_always_wakes_it => "woken",
}

#[track_caller]
fn await_pid(recorder: &mut Child) -> u32 {
    recorder.wait_until(|it| it.stdout().ends_with('\n'));
    recorder.stdout().trim().parse().unwrap()
}

#[test]
fn recordings_that_run_together_hand_out_different_pids() {
    let program = guest("real/pids.c").arg("keeping");
    for variant in variants() {
        let recording = program.record_as_while(variant, |one| {
            let beside = program.record_as_while(variant, |other| {
                let pids = [await_pid(one), await_pid(other)];
                assert_ne!(pids[0], pids[1]);
                assert!(pids.iter().all(|pid| Path::new(&format!("/proc/{pid}")).exists()));
                other.signal(Signal::USR1);
            });
            beside.outcome.expect_code(0);
            one.signal(Signal::USR1);
        });
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}

/// Never run natively, where the signals would reach outsiders.
#[test]
fn a_signal_for_the_group_or_for_everyone_reaches_only_guests() {
    let bystander = guest("real/bystander.c");
    let program = guest("real/signals.c").arg("broadcasting").launched_by([bystander.path()]);
    for variant in variants() {
        let recording = program.record_as(variant);
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}
