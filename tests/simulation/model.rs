//! What a program sees of the model, and how `run` ends.

use std::fs;
use std::net::TcpListener;
use std::os::unix::process::ExitStatusExt;
use std::time::SystemTime;

use rustix::process::Signal;

use super::{Place, reported, text};
use crate::harness::{Build, Child, guest};

/// These pass natively, in the tests of `record`.
#[test]
fn the_model_behaves_as_linux_does() {
    let place = Place::new();
    let guests =
        ["paths", "read_write", "descriptors", "special", "unix_sockets", "polling", "proc"];
    for name in guests.into_iter().chain(["shared_mapping", "dropped_root", "sockets"]) {
        let program = Build::new(format!("files/{name}.c")).flags(["-DWITHOUT_FILTERS"]).finish();
        let run = place.run(&["--seed", "3", text(program.path())]);
        run.expect_code(0);
        assert_eq!(run.recording.replay("process", &[]).report["digest"], run.report["digest"]);
    }
    let pipes = place.run(&[text(guest("files/pipes.c").path())]);
    assert_eq!(
        (&*pipes.stdout, pipes.status.signal()),
        ("dying of SIGPIPE\n", Some(13)),
        "{}",
        *pipes
    );
    assert_eq!(place.path().read_dir().unwrap().count(), 0);
}

#[test]
fn senseless_calls_get_answers() {
    let (place, program) = (Place::new(), guest("simulation/nonsense.c"));
    for seed in ["1", "2"] {
        let run = place.run(&["--seed", seed, text(program.path()), "10000"]);
        run.expect_code(0);
        assert_eq!(run.recording.replay("process", &[]).report["digest"], run.report["digest"]);
    }
}

#[test]
fn the_hosts_files_are_read_and_never_changed() {
    let place = Place::new();
    fs::create_dir(place.path().join("directory")).unwrap();
    for name in ["b", "a", "directory/c"] {
        fs::write(place.path().join(name), name).unwrap();
    }
    let script = "ls -fil . ; echo more >>a; mv directory moved; rm b; cat a moved/c; ls";
    let first = place.shell(script);
    assert!(first.expect_code(0).stdout.ends_with("amore\ndirectory/ca\nmoved\n"), "{}", *first);
    assert_eq!(fs::read(place.path().join("a")).unwrap(), b"a");

    // The same tree, with other inodes and times.
    fs::write(place.path().join("new"), "b").unwrap();
    fs::rename(place.path().join("new"), place.path().join("b")).unwrap();
    fs::File::open(place.path().join("a")).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    assert_eq!(place.shell(script).report["digest"], first.report["digest"]);
}

#[test]
fn a_mapping_of_a_hosts_file_sees_the_guests_writes() {
    let place = Place::new();
    fs::write(place.path().join("file"), "old").unwrap();
    let program = "import mmap; f = open('file'); view = mmap.mmap(f.fileno(), 0, prot=mmap.PROT_READ)\n\
                   open('file', 'r+b', 0).write(b'new'); print(view[:])";
    let run = place.run(&["python3", "-S", "-c", program]);
    assert_eq!(run.expect_code(0).stdout, "b'new'\n");
    assert_eq!(fs::read(place.path().join("file")).unwrap(), b"old");
}

#[test]
fn the_hosts_servers_cannot_be_reached() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect =
        format!("echo hello >/dev/tcp/127.0.0.1/{}", listener.local_addr().unwrap().port());
    let run = Place::new().run(&["bash", "-c", &connect]);
    assert!(run.expect_code(1).stderr.contains("Connection refused"), "{}", *run);
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}

#[test]
fn a_years_sleep_is_jumped_over() {
    let run = Place::new().shell("date +%F; sleep 365d; date +%F; timeout 1h sleep 2h; echo $?");
    assert_eq!(run.expect_code(0).stdout, "2025-01-01\n2026-01-01\n124\n");
}

#[test]
fn the_environment_is_fixed_but_for_what_is_passed() {
    let mut command = Place::new().command("run");
    command.current_dir("/").env("PASSED", "yes").env("KEPT_OUT", "yes");
    let run = reported(command, &["--env", "PASSED", "--env", "HOME=/a=b", "env"], b"");
    let expected = "ANTITHESIS_OUTPUT_DIR=/dev/antithesis\nANTITHESIS_SDK_LOCAL_OUTPUT=/dev/antithesis/sdk.jsonl\n\
                    HINDSIGHT_NODE=checker\nHOME=/a=b\nLANG=C\nPASSED=yes\n\
                    PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin\nTZ=UTC0\n";
    assert_eq!(run.expect_code(0).stdout, expected);
}

#[test]
fn the_status_is_the_programs_or_says_why_there_is_none() {
    let place = Place::new();
    fs::write(place.path().join("text"), "").unwrap();
    place.shell("sleep 1d & exit 7").expect_code(7);
    assert_eq!(place.shell("kill -SEGV $$").status.signal(), Some(11));
    for (words, status, cause) in [
        (&["no-such-program"][..], 127, "not found"),
        (&["./text"], 126, "Permission denied"),
        (&["--seed", "x", "true"], 125, "--seed"),
        (&["--faults", "fire", "true"], 125, "power-loss"),
        (&["--node", "a", "true"], 125, "NAME=COMMAND"),
        (&["--node", "a b=true", "true"], 125, "host name"),
        (&["--node", "a=true", "--node", "A=true", "true"], 125, "two nodes"),
        (&["--only", "eio:0:1", "true"], 125, "not among --faults"),
        (&["--env", "HINDSIGHT_UNSET", "true"], 125, "not set"),
    ] {
        let run = place.run(words);
        assert!(run.expect_code(status).stderr.contains(cause), "{}", *run);
        assert!(!run.recording.path().exists());
    }
}

#[test]
fn a_deadlock_is_told_from_a_long_wait() {
    let place = Place::new();
    for script in ["mkfifo fifo; cat fifo", "flock lock flock lock true", "kill -STOP $$"] {
        let run = place.shell(script);
        assert!(run.expect_code(124).stderr.contains("deadlock"), "{}", *run);
        assert_eq!(run.report["result"], "deadlock");
    }
    place.shell("flock lock sleep 3m & sleep 1; flock lock true").expect_code(0);
}

#[test]
fn a_run_that_is_stopped_from_outside_still_replays() {
    let place = Place::new();
    let spinning = place.run(&["--timeout", "1", "sh", "-c", "while :; do :; done"]);
    assert!(spinning.expect_code(124).stderr.contains("timed out"), "{}", *spinning);
    spinning.recording.replay("process", &[]).outcome.expect_code(0);

    let mut command = place.command("run");
    let script = "trap '' INT; echo started; while :; do sleep 1; done";
    let mut child = Child::start(command.args(["sh", "-c", script]), b"");
    child.wait_until(|child| child.stdout() == "started\n");
    child.signal(Signal::INT);
    assert_eq!(child.wait().status.signal(), Some(2));
    crate::harness::run(&mut place.command("replay")).expect_code(0);
}
