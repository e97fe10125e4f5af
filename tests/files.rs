//! Files, descriptors, sockets and polling. Each guest passes natively first.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

use crate::harness::{
    Child, HINDSIGHT, Program, Recording, fast_path_on_and_off, guest, hindsight, platform, run,
    scratch, variants,
};
use rustix::fs::{OFlags, fcntl_getfl};

#[test]
fn paths_name_files_as_on_linux() {
    guest("files/paths.c").round_trip();
}

#[test]
fn reads_writes_and_transfers_behave_as_on_linux() {
    guest("files/read_write.c").round_trip();
}

/// Checks the guest natively, recorded, and in the simulation's world.
#[track_caller]
fn passes_in_both_worlds(source: &str) {
    let (program, home) = (guest(source), scratch());
    program.round_trip();
    let mut command = hindsight();
    command.args(["run", "--platform", platform(), "-o"]).arg(home.path().join("recording"));
    run(command.arg("--").arg(program.path()).current_dir(&home)).expect_code(0);
}

#[test]
fn a_read_into_bad_memory_answers_and_keeps_what_linux_does() {
    passes_in_both_worlds("files/bad_buffers.c");
}

#[test]
fn odd_arguments_get_the_errors_of_linux() {
    passes_in_both_worlds("files/errors.c");
}

#[test]
fn link_counts_in_proc_count_threads() {
    passes_in_both_worlds("files/proc_links.c");
}

#[test]
fn descriptors_and_locks_behave_as_on_linux() {
    guest("files/descriptors.c").round_trip();
}

#[test]
fn an_unknown_ioctl_is_named_once() {
    let program = guest("files/descriptors.c");
    for variant in fast_path_on_and_off() {
        let recorded = program.record_as(variant).outcome;
        assert_eq!(recorded.stderr.matches("ioctl 0x1234abcd").count(), 1, "{recorded}");
    }
}

#[test]
fn pipes_block_restart_and_raise_sigpipe() {
    let native = guest("files/pipes.c").matches_native();
    assert_eq!(native.stdout, "dying of SIGPIPE\n", "{native}");
    assert_eq!(native.status.signal(), Some(13), "{native}");
}

#[test]
fn nameless_files_and_terminals_behave_as_on_linux() {
    guest("files/special.c").round_trip();
}

#[test]
fn internet_sockets_behave_as_on_linux() {
    guest("files/sockets.c").round_trip();
}

#[test]
fn unix_sockets_have_names_and_pass_descriptors() {
    guest("files/unix_sockets.c").round_trip();
}

#[test]
fn poll_select_and_epoll_behave_as_on_linux() {
    guest("files/polling.c").round_trip();
}

#[test]
fn proc_self_describes_the_guest() {
    guest("files/proc.c").round_trip();
}

#[test]
fn shared_mappings_see_every_change_to_their_file() {
    guest("files/shared_mapping.c").round_trip();
}

#[test]
fn a_file_that_is_mapped_again_shows_its_changes() {
    guest("files/mapped_again.c").round_trip();
}

#[test]
fn a_guest_that_drops_root_loses_it() {
    guest("files/dropped_root.c").round_trip();
}

#[test]
fn output_is_replayed_however_it_was_written() {
    let program = guest("files/output.c");
    let expected = "write\nwritev\ndup\nsendfile\ncopy_file_range\nsplice\n/dev/stdout\n";
    assert_eq!(program.round_trip().stdout, expected);
    for variant in fast_path_on_and_off() {
        let replayed = program.record_as(variant).replay(platform(), &[]).outcome;
        assert!(replayed.stderr.contains("link to /dev/stderr\n"), "{replayed}");
        assert!(!replayed.stderr.contains("hidden"), "{replayed}");
    }
}

#[test]
fn cat_copies_its_input() {
    let text = "a line of text\n".repeat(200_000);
    assert!(Program::new("cat").stdin(text.clone()).round_trip().stdout == text);
}

#[test]
fn inherited_pipes_block_one_thread_and_keep_their_flags() {
    let program = guest("files/inherited.c");
    let text = "0123456789".repeat(50_000);
    for variant in variants() {
        let home = scratch();
        let path = home.path().join("recording");
        let (input, mut to_guest) = std::io::pipe().unwrap();
        let (mut from_guest, output) = std::io::pipe().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", r#"exec "$@" 7>seven"#, "sh", HINDSIGHT, "record", "--platform"]);
        variant.switch_fast_path(&mut command);
        command.args([variant.platform, "-o"]).arg(&path).arg("--").arg(program.path());
        command.current_dir(home.path()).stdin(input.try_clone().unwrap()).stdout(output);
        let child = Child::start_uncaptured(&mut command);
        drop(command);

        let text = text.clone();
        let talk = std::thread::spawn(move || {
            let mut heard = vec![0; "ready\n".len()];
            from_guest.read_exact(&mut heard).unwrap();
            assert!(!fcntl_getfl(input).unwrap().contains(OFlags::NONBLOCK));
            to_guest.write_all(text.as_bytes()).unwrap();
            drop(to_guest);
            from_guest.read_to_end(&mut heard).unwrap();
            assert!(heard == format!("ready\n{text}").as_bytes());
            heard
        });
        let mut outcome = child.wait();
        outcome.expect_code(0);
        outcome.stdout_bytes = talk.join().unwrap();
        assert_eq!(std::fs::read(home.path().join("seven")).unwrap(), b"seven\n");
        Recording::new(home, path, outcome).made_as(variant).check_replays();
    }
}
