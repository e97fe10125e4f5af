//! Calls that wait in the host.

use crate::harness::guest;

round_trips_beside_outsider! { "real/waits.c":
    ignored_signals_neither_shorten_nor_restart_timeouts => "timeouts",
    ignored_signals_do_not_cut_a_long_write_short => "long_writes",
}

#[test]
fn a_thread_changes_the_buffer_that_another_is_reading_into() {
    guest("real/waits.c").arg("changing_buffer").round_trip_varying();
}

round_trips! { "real/waits.c":
    a_waiting_read_keeps_its_file_when_a_child_ends => "replaced_descriptor",
    truncating_a_leased_file_lets_the_holder_run => "leased",
}

round_trips! { "real/herd.c":
    the_polls_of_a_herd_behave_as_any_others => "semantics",
}

/// Each of 150 tokens could wake all of 8 threads, and so be lost 7 times.
#[test]
fn threads_that_poll_for_one_thing_do_not_all_wake_for_it() {
    for case in ["by_epoll", "by_poll", "by_select"] {
        for recording in guest("real/herd.c").arg(case).round_trip_varying() {
            let losses: u32 = recording.outcome.stdout.trim().parse().unwrap();
            assert!(losses < 200, "{case}: {losses} reads found nothing");
        }
    }
}
