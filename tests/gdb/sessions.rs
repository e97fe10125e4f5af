//! How a session starts and ends, and the files that it is given.

use std::fs::File;
use std::io::Write;
use std::os::unix::fs::symlink;

use hindsight_replay_log::Effect;

use super::*;

/// A program that loads a library by a relative path, through a link, from a directory whose name
/// means something to gdb, to a shell and to XML. Only the recordings outlive the call.
fn record_with_plugin() -> Vec<(&'static str, Recording)> {
    let work = scratch();
    let directory = work.path().join("a b;\nshell echo <&'\"$#>");
    fs::create_dir(&directory).unwrap();
    let (host, plugin) = (build("host.c", &[]), build("plugin.c", &["-shared", "-fPIC"]));
    fs::copy(host.path(), directory.join("host")).unwrap();
    fs::copy(plugin.path(), directory.join("libplugin.so.1")).unwrap();
    symlink(directory.join("libplugin.so.1"), work.path().join("link.so")).unwrap();
    record(Program::new(directory.join("host")).arg("./link.so").current_dir(work.path()))
}

#[test]
fn a_pending_breakpoint_finds_a_library_each_time_it_is_loaded() {
    let commands = [
        "set auto-load safe-path /",
        "set breakpoint pending on",
        "break scale",
        "continue",
        "continue",
        "info sharedlibrary",
        "continue",
        "backtrace",
        "print factor",
    ];
    let site = line("plugin.c", "VASSERT(");
    for (platform, recording) in record_with_plugin() {
        let outcome = run(&mut debug_command(&recording, platform, "start", &commands));
        let hits = ["pending", "Breakpoint 1, scale (value=1)", "Breakpoint 1, scale (value=2)"];
        shows(outcome.expect_code(0), &hits);
        shows(&outcome, &["Syms Read", "libc.so.6", "libplugin.so.1", "assertion failed"]);
        shows(&outcome, &["#0", &site, "#1", "in main (", "$1 = 21"]);
        lacks(&outcome, "the script ran");
    }
}

#[test]
fn a_listener_serves_the_stored_files_and_no_others() {
    for (platform, recording) in record_with_plugin() {
        let (server, address) = listen(&recording, &["--platform", platform, "--at", "failure"]);
        let work = scratch();
        let [private, copy] = ["private", "copy"].map(|name| work.path().join(name));
        fs::write(&private, "not in the recording").unwrap();
        let commands = [
            &format!("target remote {address}"),
            "backtrace",
            "print scaled",
            &format!("remote get {} {}", private.display(), copy.display()),
            &format!("remote put {} {}", private.display(), copy.display()),
            "info proc mappings",
            "continue",
        ];
        let outcome = run(&mut batch(&Command::new("gdb"), &commands));
        shows(&outcome, &["#0", &line("plugin.c", "VASSERT("), "in main (", "$1 = 42"]);
        shows(&outcome, &["No such file", "Read-only file system", "r-xp", END]);
        assert!(!copy.exists());
        server.wait().expect_code(0);
    }
}

#[test]
fn a_divergence_can_be_inspected_and_sets_the_status() {
    let work = scratch();
    let flag = work.path().join("flag");
    let program = build("outside.c", &[]).arg(&flag);
    for platform in platforms() {
        fs::write(&flag, "0").unwrap();
        let recording = program.record_while(platform, |child| {
            child.wait_until(|child| child.stdout().contains("mapped"));
            File::options().write(true).open(&flag).unwrap().write_all(b"1").unwrap();
        });
        crate::harness::rewrite(&recording, |events| {
            let is_kept = |effect: &Effect| !matches!(effect, Effect::OutsideWrite { .. });
            events.iter_mut().for_each(|event| event.effects.retain(is_kept));
        });
        let commands = ["continue", "continue", "print *flag", "tbreak main", "reverse-continue"];
        let outcome = run(&mut debug_command(&recording, platform, "start", &commands));
        shows(
            outcome.expect_code(3),
            &["replay diverged at", "replay diverged at", "'0'", "main (argc=2"],
        );
    }
}

#[test]
fn replay_opens_gdb_at_the_failure() {
    for (platform, recording) in record(build("ledger.c", &[])) {
        let mut command = recording.command("replay");
        command.args(["--platform", platform, "--on-failure", "gdb"]).env_remove("DEBUGINFOD_URLS");
        let outcome = Child::start(&mut command, b"print account->balance\nquit\n").wait();
        shows(outcome.expect_code(1), &[&line("ledger.c", "VASSERT_MSG"), "$1 = -21"]);
    }
}

#[test]
fn a_missing_gdb_is_named() {
    let (recording, empty) = (build("ledger.c", &[]).record(platforms()[0]), scratch());
    let outcome = run(recording.command("debug").env("PATH", empty.path()));
    assert!(outcome.expect_code(2).stderr.contains("gdb is not installed"), "{outcome}");
}
