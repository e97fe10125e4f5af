//! Hosts with limits and with hardening, and the guest's wild accesses to Hindsight's own memory.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Command;

use crate::harness::{HINDSIGHT, Outcome, Program, guest, platforms, run, scratch};

const SIGSEGV: i32 = 11;
const OWN_FAILURE: i32 = 125;

round_trips! { "hosts/memory.c":
    a_program_may_touch_ever_new_addresses => "scattered_in_turn",
    a_program_may_use_more_addresses_at_once_than_a_vm_holds => "scattered_at_once",
}

fn skip(reason: &str) {
    // Not `eprintln!`, which the test runner hides when tests pass.
    let _ = writeln!(std::io::stderr(), "skipping a test: {reason}");
}

/// Runs `words` from a shell, after the commands `setup`. `shell` is a command that starts one.
fn after(shell: &[&str], setup: &str, words: &[&str]) -> Outcome {
    let (mut command, cache) = (Command::new(shell[0]), scratch());
    command.args(&shell[1..]).args(["-c", &format!(r#"{setup} && exec "$@""#), "-"]).args(words);
    run(command.env("XDG_CACHE_HOME", cache.path()))
}

/// A case of `memory.c` passes after `setup`: natively, recorded and replayed.
fn round_trip_after(shell: &[&str], setup: &str, case: &str) {
    let guest = guest("hosts/memory.c");
    let program = guest.path().to_str().unwrap();
    after(shell, setup, &[program, case]).expect_code(0);
    for platform in platforms() {
        let home = scratch();
        let path = home.path().join("recording");
        let path = path.to_str().unwrap();
        let record = [HINDSIGHT, "record", "--platform", platform, "-o", path, "--", program, case];
        after(shell, setup, &record).expect_code(0);
        after(shell, setup, &[HINDSIGHT, "replay", "--platform", platform, path]).expect_code(0);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn many_processes_fit_a_limit_on_addresses() {
    round_trip_after(&["sh"], "ulimit -v 1000000", "many_processes");
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn a_program_goes_on_when_it_has_used_up_a_small_limit_on_addresses() {
    round_trip_after(&["sh"], "ulimit -v 200000", "exhaustion");
}

fn can_lift_stack_limit() -> bool {
    let can = after(&["sh"], "ulimit -s unlimited", &["true"]).status.success();
    if !can {
        skip("the stack has a hard limit");
    }
    can
}

#[test]
fn only_the_used_stack_counts_against_a_limit_on_data() {
    if can_lift_stack_limit() {
        round_trip_after(&["sh"], "ulimit -s unlimited && ulimit -d 1048576", "deep_stack");
    }
}

#[test]
fn only_the_used_stack_counts_against_a_limit_on_addresses() {
    if can_lift_stack_limit() {
        round_trip_after(&["sh"], "ulimit -s unlimited && ulimit -v 1048576", "deep_stack");
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn no_memfd_need_be_executable() {
    // The setting belongs to the new pid namespace alone.
    let shell = ["unshare", "--pid", "--fork", "--mount-proc", "sh"];
    let setup = "echo 2 >/proc/sys/vm/memfd_noexec";
    if !after(&shell, setup, &["true"]).status.success() {
        return skip("vm.memfd_noexec needs root and Linux 6.3");
    }
    round_trip_after(&shell, setup, "many_processes");
}

#[test]
fn a_huge_mapping_is_granted_only_where_the_host_always_overcommits() {
    const SETTING: &str = "/proc/sys/vm/overcommit_memory";
    let (program, shell) = (guest("hosts/overcommit.c"), ["unshare", "--mount", "sh"]);
    for (mode, answer) in [("0", "refused\n"), ("1", "granted\n")] {
        // The setting is the whole machine's, so only what Hindsight reads of it is changed.
        let home = scratch();
        let [file, path] =
            ["mode", "recording"].map(|it| home.path().join(it).display().to_string());
        let setup =
            format!("! grep 2 {SETTING} && echo {mode} >{file} && mount --bind {file} {SETTING}");
        if !after(&shell, &setup, &["true"]).status.success() {
            return skip("imitating an overcommit mode needs root, and a host that is not strict");
        }
        let record = [HINDSIGHT, "record", "-o", &path, "--", program.path().to_str().unwrap()];
        assert_eq!(after(&shell, &setup, &record).expect_code(0).stdout, answer);
    }
}

/// Records a case of a guest in `home`, on a host whose files settle at once.
fn record_with_settled_files(name: &str, case: &str, home: &Path) -> Option<Outcome> {
    let (shell, directory) = (["unshare", "--mount", "sh"], home.display());
    let setup = format!(
        "cd {directory} && echo 1 >one && \
         for it in expire writeback; do mount --bind one /proc/sys/vm/dirty_${{it}}_centisecs; done"
    );
    if !after(&shell, &setup, &["sleep", "0.05"]).status.success() {
        skip("imitating a short write-back period needs root");
        return None;
    }
    let program = guest(name);
    let record = [HINDSIGHT, "record", "-o", "r", "--", program.path().to_str().unwrap(), case];
    Some(after(&shell, &setup, &record))
}

/// Records a case of `stored.c`, whose file is stored in the background.
fn record_with_large_file(case: &str, home: &Path) -> Option<Outcome> {
    std::fs::write(home.join("large"), vec![1; 48 << 20]).unwrap();
    let outcome = record_with_settled_files("hosts/stored.c", case, home);
    std::fs::remove_file(home.join("large")).unwrap();
    outcome
}

fn replay_in(home: &Path) -> Outcome {
    run(crate::harness::hindsight().arg("replay").arg(home.join("r")))
}

#[test]
fn a_guest_can_change_a_file_that_is_still_being_stored() {
    for case in ["written", "stored_to", "private_stores"] {
        let home = scratch();
        let Some(outcome) = record_with_large_file(case, home.path()) else { return };
        assert_eq!(outcome.expect_code(0).stderr, "");
        replay_in(home.path()).expect_code(0);
    }
}

#[test]
fn a_file_that_is_mapped_often_behaves_as_natively() {
    const NAME: &str = "hosts/remapped.c";
    for case in ["past_the_end", "written", "renamed", "all_closed", "shared_table"] {
        let (native, home) = (scratch(), scratch());
        run(Command::new(guest(NAME).path()).arg(case).current_dir(native.path())).expect_code(0);
        let Some(outcome) = record_with_settled_files(NAME, case, home.path()) else { return };
        outcome.expect_code(0);
        replay_in(home.path()).expect_code(0);
    }
}

#[test]
fn an_outsiders_change_is_never_stored_as_the_original() {
    let home = scratch();
    let [large, requests, answers] =
        ["large", "requests", "answers"].map(|it| home.path().join(it));
    run(Command::new("mkfifo").args([&requests, &answers])).expect_code(0);
    std::thread::spawn(move || {
        let open = |path| File::options().write(true).open(path).unwrap();
        let (mut answers, mut requests) = (open(answers), File::open(requests).unwrap());
        requests.read_exact(&mut [0]).unwrap();
        open(large).write_all_at(&[2], (48 << 20) - 1).unwrap();
        answers.write_all(&[0]).unwrap();
    });
    let Some(outcome) = record_with_large_file("written_outside", home.path()) else { return };
    outcome.expect_code(0);
    // The copy may have won the race.
    if outcome.stderr.is_empty() {
        assert_eq!(outcome.stdout, "1 then 1\n");
        assert_eq!(replay_in(home.path()).expect_code(0).stdout, outcome.stdout);
    } else {
        assert!(outcome.stderr.contains("large was changed while a guest mapped it"), "{outcome}");
        assert_eq!(replay_in(home.path()).stdout, "");
        let stored = std::fs::read_dir(home.path().join("r/files")).unwrap();
        assert!(stored.map(|it| it.unwrap().metadata().unwrap().len()).all(|len| len != 48 << 20));
    }
}

/// Each limit refuses another task: a thread of ours, a helper, or the thread that KVM has for a VM.
#[test]
fn a_limit_on_tasks_is_an_error_or_a_failed_fork() {
    let home = scratch();
    let binary = home.path().join("hindsight");
    std::fs::copy(HINDSIGHT, &binary).unwrap();
    std::fs::set_permissions(home.path(), PermissionsExt::from_mode(0o777)).unwrap();
    let user = (3_000_000 + std::process::id()).to_string();
    // The capability is for /dev/kvm.
    let mut shell = vec!["setpriv", "--reuid", &user, "--regid", &user, "--clear-groups"];
    shell.extend(["--inh-caps=+dac_override", "--ambient-caps=+dac_override", "bash"]);
    if !after(&shell, "true", &["true"]).status.success() {
        return skip("a user with no other tasks needs root");
    }
    for platform in platforms() {
        let has_room = (1..20).any(|limit| {
            let path = home.path().join(format!("{platform}-{limit}"));
            let (binary, path) = (binary.to_str().unwrap(), path.to_str().unwrap());
            let record = [binary, "record", "--platform", platform, "-o", path];
            let words = [&record[..], &["sh", "-c", "(echo child); echo parent"]].concat();
            let outcome = after(&shell, &format!("ulimit -u {limit}"), &words);
            match outcome.status.code() {
                Some(0) => assert_eq!(outcome.stdout, "child\nparent\n"),
                Some(OWN_FAILURE) => assert!(outcome.stderr.contains("os error 11"), "{outcome}"),
                _ => assert!(outcome.stderr.contains("fork"), "{outcome}"),
            }
            outcome.status.success()
        });
        assert!(has_room);
    }
}

/// The pages of the sample where the access does not fault.
fn reached(outcome: &Outcome) -> Vec<u64> {
    let lines = outcome.expect_code(0).stdout.lines();
    lines.map(|line| u64::from_str_radix(line, 16).unwrap()).collect()
}

/// What translated code and the runtime write: the replies, the control page and the lookup table.
const WRITABLE: std::ops::Range<u64> = 0x7e80_f027_b000..0x7e80_f038_0000;
const CONTROL_PAGE: u64 = 0x7e80_f027_f000;

fn wild(how: &str, address: u64, words: u64) -> Program {
    guest("hosts/reserved.c").args([how, &format!("{address:x}"), &words.to_string()])
}

const RUNTIME: std::ops::Range<u64> = 0x7e80_f000_0000..0x7e80_f002_0000;
/// What only a real process has: the board with the host's vDSO, and the ring with the tasks.
const REAL_ONLY: [std::ops::Range<u64>; 2] =
    [0x7e80_f010_0000..0x7e80_f020_0000, 0x7e80_f060_0000..0x7e80_f080_1000];

fn is_real_only(page: &u64) -> bool {
    REAL_ONLY.iter().any(|range| range.contains(page))
}

#[test]
fn a_wild_store_faults_wherever_translated_code_does_not_write() {
    let (program, writable) = (guest("hosts/reserved.c").arg("stores"), WRITABLE.step_by(4096));
    for platform in platforms() {
        let home = scratch();
        let hindsight = |verb| {
            let mut command = Command::new(HINDSIGHT);
            command.current_dir(home.path()).args([verb, "--platform", platform]);
            command
        };
        let simulated = run(hindsight("run").args(["-o", "r"]).arg(program.path()).arg("stores"));
        assert_eq!(reached(&simulated), Vec::from_iter(writable.clone()));
        run(hindsight("replay").args(["--no-asserts", "r"])).expect_code(0);

        let recording = program.record(platform);
        let mut pages = reached(&recording.outcome);
        pages.retain(|page| !is_real_only(page));
        assert_eq!(pages, Vec::from_iter(writable.clone()));
        // There the others fault.
        run(recording.command("replay").args(["--platform", platform])).expect_code(3);
    }
}

#[test]
fn a_wild_load_faults_wherever_nothing_is_in_use() {
    let program = guest("hosts/reserved.c").arg("loads");
    for platform in platforms() {
        let pages = reached(&program.record(platform).outcome);
        // The 13 pages that it only reads, and the first pages of the cache's areas.
        let is_known =
            |page| RUNTIME.contains(page) || WRITABLE.contains(page) || is_real_only(page);
        assert!(pages.iter().filter(|page| !is_known(page)).count() <= 13 + 4, "{pages:x?}");
    }
}

#[track_caller]
fn expect_wild_store(outcome: &Outcome) {
    assert!(outcome.expect_code(OWN_FAILURE).stderr.contains("wild pointer"), "{outcome}");
}

#[test]
fn a_wild_store_that_cannot_fault_ends_the_recording() {
    let places = [WRITABLE.start + 0x2100, CONTROL_PAGE + 0xb80, CONTROL_PAGE + 0x9000];
    for address in places.into_iter().chain([WRITABLE.end - 8]) {
        let program = wild("smash", address, 1);
        assert_eq!(program.native().status.signal(), Some(SIGSEGV));
        for platform in platforms() {
            expect_wild_store(&program.record(platform).outcome);
        }
    }
}

#[test]
fn wild_stores_over_the_counters_cannot_keep_a_run_from_ending() {
    let program = wild("spin", CONTROL_PAGE, 512);
    for platform in platforms() {
        expect_wild_store(&program.record(platform).outcome);
    }
}

#[test]
fn a_wild_store_in_an_assertion_does_not_pass() {
    for platform in platforms() {
        let replay = |words| {
            let recording = wild("assert", CONTROL_PAGE + 0x9000, words).record(platform);
            run(recording.command("replay").args(["--platform", platform]))
        };
        let single = replay(1);
        assert!(single.expect_code(2).stderr.contains("wild pointer"), "{single}");
        let repeated = replay(2);
        assert!(repeated.expect_code(1).stderr.contains("SIGSEGV writing"), "{repeated}");
    }
}
