//! What a guest reads of memory that an outsider writes is replayed, after the files have gone.

use super::{beside_outsider, record_beside_outsider};
use crate::harness::{Build, Replayed, guest, platforms, variants};

round_trips_beside_outsider! { "real/memory.c":
    a_spin_ends_when_an_outsider_sets_the_flag => "spin",
    no_atomic_update_is_lost_on_either_side => "atomics",
    vector_and_string_instructions_see_an_outsiders_stores => "wide_loads",
    system_calls_read_and_write_the_memory => "calls",
    an_outsider_cuts_the_file_short_and_lengthens_it => "lengths",
    write_back_may_clear_a_store_past_the_end => "tail",
    a_write_that_is_never_read_is_no_divergence => "unread",
    a_memfd_is_followed_once_it_is_given_away => "given_away",
    an_executable_mapping_and_a_masked_store_follow_the_outsider => "unusual",
    the_robust_locks_of_a_killed_guest_are_released => "killed_holder",
}

#[test]
fn a_memfd_can_be_sent_while_calls_wait_on_it() {
    guest("real/memory.c").arg("sent_while_in_use").round_trip();
}

#[test]
fn a_call_fails_on_a_buffer_whose_file_has_been_cut_short() {
    guest("real/memory.c").arg("shrunk_buffer").round_trip();
}

#[test]
fn each_form_of_instruction_acts_on_the_file_as_on_any_memory() {
    guest("real/forms.c").round_trip();
}

#[test]
fn an_assertion_sees_the_write_and_blames_the_outsider() {
    beside_outsider("real/memory.c", "asserted", |recording| {
        for platform in platforms() {
            let Replayed { outcome, report } = recording.replay(platform, &[]);
            outcome.expect_code(1);
            let blame = &report["failures"][0]["blame"][0];
            assert_eq!(blame["by"], "a process outside the recording", "{outcome}");
            assert_eq!(
                recording.replay(platform, &["--no-asserts"]).outcome.expect_code(0).stdout,
                "!\n"
            );
        }
    });
}

/// `ROUNDS` in the environment repeats it.
#[test]
fn a_database_stays_whole_between_a_recorded_writer_and_another() {
    let program = Build::new("real/databases.c").flags(["-lsqlite3", "-llmdb"]).finish();
    let rounds = std::env::var("ROUNDS").map_or(1, |it| it.parse().unwrap());
    for case in ["sqlite", "lmdb"].repeat(rounds) {
        for variant in variants() {
            record_beside_outsider(&program, case, variant).check_replays();
        }
    }
}

#[test]
fn a_masked_store_leaves_an_outsiders_other_bytes_alone() {
    if !is_x86_feature_detected!("avx512bw") {
        return eprintln!("skipping: this needs AVX-512");
    }
    let program = guest("real/memory.c").record_option("--cpu=host");
    for variant in variants() {
        record_beside_outsider(&program, "masked", variant).check_replays();
    }
}
