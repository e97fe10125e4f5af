//! Scheduling, and what processes share: memory, futexes, System V objects, locks and signals.
//!
//! Linux is the oracle: each guest passes natively before it is recorded and replayed.

use crate::harness::{Program, fast_path_on_and_off, guest, platforms};

fn case(family: &str, name: &str) -> Program {
    guest(&format!("ipc/{family}.c")).arg(name)
}

round_trips! { "ipc/memory.c":
    fork_wipes_and_omits_what_it_is_told_to => "fork_advice",
    removed_pages_are_zeros_for_everyone => "removal",
    seals_hold_against_mappings => "seals",
    named_objects_are_coherent_between_processes => "named_objects",
    remapping_gives_a_second_view_of_shared_memory => "second_view",
    terabytes_can_be_reserved_and_forked => "reservations",
    the_holes_of_a_shared_file_cost_nothing => "sparse_files",
}

round_trips! { "ipc/system_v.c":
    a_segment_lasts_until_it_is_removed_and_detached => "segments",
    semaphores_are_atomic_and_undone => "semaphores",
    messages_are_chosen_by_type => "messages",
    system_v_objects_have_modes_and_owners => "permissions",
}

round_trips! { "ipc/named_queues.c":
    named_queues_sort_block_and_poll => "priorities",
    a_named_queue_signals_its_first_message => "notification",
}

round_trips! { "ipc/locks.c":
    shared_mutexes_work_between_processes_and_outlive_their_owner => "mutexes",
    waiters_are_requeued_to_words_and_to_locks => "requeueing",
    a_record_lock_names_its_holder => "record_locks",
    a_cycle_of_record_locks_is_a_deadlock => "deadlock",
    whole_file_locks_exclude_other_guests => "whole_file_locks",
    a_lock_dies_with_its_holder_though_others_map_the_file => "lock_of_mapped_file",
    leases_and_directory_notices_signal_their_owner => "leases_and_notices",
}

round_trips! { "ipc/signal_files.c":
    a_signalfd_describes_each_kind_of_signal => "records",
    a_signalfd_shows_each_thread_its_own_signals => "viewpoints",
    each_signal_is_an_edge_for_epoll => "edges",
}

round_trips! { "ipc/asynchronous.c":
    asynchronous_requests_complete_and_tell_an_eventfd => "requests",
}

round_trips! { "ipc/schedules.c":
    scheduling_hints_are_remembered => "hints",
}

#[test]
fn stores_past_the_end_of_a_shared_file_replay() {
    case("memory", "past_the_end").round_trip_varying();
    case("memory", "written_back").round_trip_varying();
}

round_trips! { "ipc/bad_arguments.c":
    a_bad_pointer_gets_efault => "pointers",
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn senseless_arguments_upset_neither_recorder_nor_replay() {
    let program = case("bad_arguments", "nonsense");
    for variant in fast_path_on_and_off() {
        let recording = program.record_as(variant);
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn spinning_starves_neither_threads_nor_processes() {
    let program = case("schedules", "spinning");
    program.round_trip();
    for variant in fast_path_on_and_off() {
        let recording = program.clone().record_option("--chaos=1").record_as(variant);
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}

#[test]
fn chaos_finds_a_schedule_that_plain_recording_does_not() {
    let (program, platform) = (case("schedules", "hopeful"), *platforms().last().unwrap());
    for _ in 0..10 {
        assert_eq!(program.record(platform).outcome.expect_code(0).stdout, "in time\n");
    }
    let found = (0..100)
        .map(|seed| program.clone().record_option(format!("--chaos={seed}")).record(platform))
        .find(|recording| recording.outcome.expect_code(0).stdout == "overtaken\n");
    found.expect("no seed starved the thread").check_replays();
}

#[test]
fn chaos_names_the_seed_that_it_chose() {
    let recording = Program::new("true").record_option("--chaos").record(platforms()[0]);
    let said = &recording.outcome.expect_code(0).stderr;
    let (_, seed) = said.trim_end().split_once("--chaos=").expect(said);
    assert!(seed.parse::<u64>().is_ok(), "{said}");
}
