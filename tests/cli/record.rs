//! `hindsight record`.

use std::fs;
use std::io::Write;
use std::os::unix::fs::{MetadataExt, symlink};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::{exiting_with, expect_refusal, expect_words, platform};
use crate::harness::{Build, Child, HINDSIGHT, guest, hindsight, platforms, run, scratch};

fn is_empty(directory: &Path) -> bool {
    fs::read_dir(directory).unwrap().next().is_none()
}

#[test]
fn the_status_and_output_are_the_programs() {
    for platform in platforms() {
        let recording = exiting_with("7").record(platform);
        let outcome = recording.outcome.expect_code(7);
        assert_eq!((&*outcome.stdout, &*outcome.stderr), ("out\n", ""));
        recording.check_replays();
    }
}

#[test]
fn it_dies_of_the_programs_signal_and_leaves_no_core() {
    let program = guest("cli/ending.c");
    for signal in [libc::SIGABRT, libc::SIGSEGV, libc::SIGPIPE, libc::SIGKILL, libc::SIGRTMAX()] {
        let (home, work) = (scratch(), scratch());
        let recording = home.path().join("recording");
        let mut command = Command::new("bash");
        command.args(["-c", r#"ulimit -c hard; exec "$@""#, "-", HINDSIGHT, "record", "-o"]);
        command.arg(&recording).arg(program.path()).args(["raise", &signal.to_string()]);
        let outcome = run(command.current_dir(&work));
        assert_eq!(outcome.status.signal(), Some(signal), "{outcome}");
        assert!(!outcome.status.core_dumped() && is_empty(work.path()), "{outcome}");

        let info = run(hindsight().args(["info", "--json"]).arg(&recording)).json();
        let ending = json!([info["complete"], info["exit_status"], info["signal"]]);
        assert_eq!(ending, json!([true, null, signal]));
        run(hindsight().arg("replay").arg(&recording)).expect_code(0);
    }
}

#[test]
fn the_program_inherits_nothing_from_the_recorder() {
    guest("cli/inherited.c").env("ODD", "a=b\n").env("XDG_CACHE_HOME", "/dev/null").round_trip();
}

#[test]
fn wrong_usage_is_125_for_record_and_2_for_the_others() {
    for arguments in
        [&["record"][..], &["record", "--nope", "true"], &["record", "--cpu=z80", "true"]]
    {
        assert!(!run(hindsight().args(arguments)).expect_code(125).stderr.is_empty());
    }
    for arguments in [&[][..], &["nope"], &["replay", "--nope"], &["replay", "--assert-limit=0"]] {
        assert!(!run(hindsight().args(arguments)).expect_code(2).stderr.is_empty());
    }
    expect_words(&run(hindsight().args(["record", "--help"])).expect_code(0).stdout, &["--cpu"]);
}

#[test]
fn a_program_that_cannot_start_gets_one_line_and_no_recording() {
    let (files, home) = (scratch(), scratch());
    let text = files.path().join("text");
    fs::write(&text, "not a program").unwrap();
    let narrow = Build::new("cli/bare.c").flags(["-m32", "-nostdlib", "-static"]).finish();
    for (program, code, words) in [
        (Path::new("no-such\nprogram"), 127, [r"no-such\nprogram", "not found"]),
        (&text, 126, ["text", "ermission"]),
        (narrow.path(), 126, ["bare", "32-bit"]),
    ] {
        for options in [&["-o", "recording"][..], &[]] {
            let mut command = hindsight();
            command.arg("record").args(options).arg("--").arg(program);
            command.current_dir(&home).env("XDG_DATA_HOME", home.path());
            expect_refusal(&run(&mut command), code, &words);
            assert!(is_empty(home.path()));
        }
    }
}

#[test]
fn an_existing_output_is_never_touched() {
    let home = scratch();
    fs::create_dir(home.path().join("empty")).unwrap();
    fs::create_dir(home.path().join("full")).unwrap();
    fs::write(home.path().join("full/log"), "precious").unwrap();
    symlink("nowhere", home.path().join("link")).unwrap();
    for name in ["empty", "full", "full/log", "link"] {
        let outcome = run(hindsight().args(["record", "-o", name, "echo"]).current_dir(&home));
        expect_refusal(&outcome, 125, &[name, "already exists"]);
    }
    assert_eq!(fs::read(home.path().join("full/log")).unwrap(), b"precious");
    assert_eq!(fs::read_dir(&home).unwrap().count(), 3);
    assert!(is_empty(&home.path().join("empty")));
}

#[test]
fn an_output_that_cannot_be_made_is_named() {
    let home = scratch();
    let outcome = run(hindsight().args(["record", "-o", "missing/rec", "echo"]).current_dir(&home));
    expect_refusal(&outcome, 125, &["missing/rec", "No such file"]);
}

/// `hindsight`, where `/dev/kvm` is no KVM. `None` if this machine cannot arrange that.
fn without_kvm() -> Option<Command> {
    if fs::File::options().read(true).write(true).open("/dev/kvm").is_err() {
        return Some(hindsight());
    }
    let hiding = |program| {
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--mount", "sh", "-c"]).env_remove("HINDSIGHT_PLATFORM");
        command.args([r#"mount --bind /dev/null /dev/kvm && exec "$@""#, "-", program]);
        command
    };
    run(&mut hiding("true")).status.success().then(|| hiding(HINDSIGHT))
}

#[test]
fn an_unusable_kvm_is_an_error_when_named_and_avoided_otherwise() {
    if without_kvm().is_none() {
        let _ = writeln!(std::io::stderr(), "skipping an unusable /dev/kvm: cannot unshare");
        return;
    }
    let home = scratch();
    let run = |arguments: &[&str]| run(without_kvm().unwrap().args(arguments).current_dir(&home));
    expect_refusal(&run(&["record", "--platform=kvm", "-o", "rec", "echo"]), 125, &["/dev/kvm"]);
    assert!(is_empty(home.path()));

    run(&["record", "-o", "rec", "echo"]).expect_code(0);
    assert_eq!(run(&["info", "--json", "rec"]).json()["platform"], "process");
    expect_refusal(&run(&["replay", "rec", "--platform=kvm"]), 2, &["/dev/kvm"]);
    expect_words(&run(&["doctor"]).expect_code(0).stdout, &["unavailable", "picks process"]);
}

#[test]
fn the_variable_picks_the_platform_unless_the_option_does() {
    let home = scratch();
    let record = |variable: &str, options: &[&str]| {
        let mut command = hindsight();
        command.arg("record").args(options).arg("true").current_dir(&home);
        run(command.env("HINDSIGHT_PLATFORM", variable))
    };
    for platform in platforms() {
        record(platform, &["-o", platform]).expect_code(0);
        let info = run(hindsight().args(["info", "--json", platform]).current_dir(&home)).json();
        assert_eq!(info["platform"], platform);
    }
    expect_refusal(&record("xen", &["-o", "a"]), 125, &["HINDSIGHT_PLATFORM", "xen"]);
    record("xen", &["-o", "a", "--platform", platform()]).expect_code(0);
    record("", &["-o", "b"]).expect_code(0);
}

#[test]
fn the_cpu_option_limits_the_features() {
    let recording = exiting_with("0").record_option("--cpu=x86-64-v2").record(platform());
    let features = recording.info()["cpu"]["features"].to_string();
    assert!(features.contains("sse4_2") && !features.contains("avx"), "{features}");
}

#[test]
fn recordings_go_to_the_data_directory_and_the_latest_is_meant() {
    let home = scratch();
    let run = |arguments: &[&str]| {
        run(hindsight().args(arguments).env_remove("XDG_DATA_HOME").env("HOME", home.path()))
    };
    expect_refusal(&run(&["replay"]), 2, &["none in", ".local/share/hindsight"]);
    expect_words(&run(&["record", "printf", "one"]).expect_code(0).stderr, &["printf-1"]);
    run(&["record", "echo", "two"]).expect_code(0);
    run(&["cflags"]).expect_code(0);
    assert_eq!(run(&["replay"]).expect_code(0).stdout, "two\n");

    let data = home.path().join(".local/share/hindsight");
    for private in [&data, &data.join("echo-2"), &data.join("echo-2/log")] {
        assert_eq!(private.metadata().unwrap().mode() & 0o077, 0, "{private:?}");
    }
    fs::remove_dir_all(data.join("echo-2")).unwrap();
    assert_eq!(run(&["replay"]).expect_code(0).stdout, "one");
}

#[test]
fn recorders_that_start_together_get_different_names() {
    let data = scratch();
    let start = |_| {
        Child::start(hindsight().args(["record", "true"]).env("XDG_DATA_HOME", data.path()), b"")
    };
    for child in [(); 6].map(start) {
        child.wait().expect_code(0);
    }
    assert_eq!(fs::read_dir(data.path().join("hindsight")).unwrap().count(), 6);
}
