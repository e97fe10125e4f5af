//! Each process has its own table of descriptors, and its own limit.

use crate::harness::guest;

/// Round-trips a case of `descriptors.c` with a soft and a hard limit on descriptors.
#[track_caller]
fn round_trip_with_limits(case: &str, soft: u32, hard: u32) {
    let script = format!(r#"ulimit -Sn {soft} && ulimit -Hn {hard} && exec "$@""#);
    guest("real/descriptors.c").arg(case).launched_by(["sh", "-c", &script, "-"]).round_trip();
}

#[test]
fn processes_together_hold_more_descriptors_than_the_limit() {
    round_trip_with_limits("together", 256, 256);
}

#[test]
fn a_process_goes_on_with_all_of_its_descriptors_in_use() {
    round_trip_with_limits("exhausted", 256, 1024);
}

#[test]
fn the_highest_descriptors_are_the_guests() {
    round_trip_with_limits("high_numbers", 2048, 2048);
    round_trip_with_limits("lowest_of_the_highest", 2048, 2048);
}

#[test]
fn closing_every_descriptor_closes_none_of_the_recorders() {
    round_trip_with_limits("closing_all", 1100, 1100);
}

round_trips! { "real/descriptors.c":
    a_link_into_proc_leads_to_the_guests_own_files => "linked",
    processes_share_descriptors_without_sharing_memory => "shared_table",
}
