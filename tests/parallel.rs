//! The groups of a process tree run at the same time, when recorded and when replayed.

use crate::harness::{
    Program, Recording, guest, platform, platforms, rewrite, run, scratch, variants,
};
use hindsight_replay_log::{self as log, AddrRange, Cause, Effect, Event, Register, UserAddr};
use rustix::thread::sched_getaffinity;

round_trips! { "real/parallel.c":
    processes_map_one_file_late => "late_file",
    processes_map_one_memfd_late => "late_memfd",
    a_memfd_is_passed_to_processes_that_run => "passed_memfd",
    shared_memory_is_made_writable_late => "made_writable",
    memory_is_lent_and_shared_by_turns => "contended",
    a_file_is_written_while_others_map_it => "written_while_mapped",
    a_file_is_cut_short_while_others_that_map_it_run => "cut_while_mapped",
    processes_share_the_translations_of_a_page_until_it_changes => "shared_code",
    several_processes_vfork => "vforks",
    signals_heed_the_masks_and_actions_of_running_processes => "signalled",
    a_signal_reaches_a_process_that_is_about_to_wait => "signalled_while_waiting",
    running_processes_are_stopped_and_killed => "stopped_and_killed",
    a_running_process_is_written_to => "poked",
    output_keeps_the_order_that_pipes_give_it => "ordered_output",
    a_lock_ends_with_a_process_whose_memory_is_still_being_hashed => "big_heap",
}

fn case(name: &str) -> Program {
    guest("real/parallel.c").arg(name)
}

fn events(recording: &Recording) -> Vec<Event> {
    log::Recording::open(recording.path()).unwrap().events().unwrap().map(Result::unwrap).collect()
}

fn effects(recording: &Recording) -> impl Iterator<Item = Effect> {
    events(recording).into_iter().flat_map(|event| event.effects)
}

#[test]
fn a_thread_that_keeps_busy_soon_gives_way_to_the_one_that_it_holds_up() {
    for (name, most_rounds) in [("spin", 8_000), ("lock", 1_000)] {
        let recording = guest("real/turns.c").arg(name).record(platform());
        let rounds: u32 = recording.outcome.expect_code(0).stdout.trim().parse().unwrap();
        assert!(rounds < most_rounds, "{name}: {rounds}");
        recording.replay(platform(), &[]).outcome.expect_code(0);
    }
}

#[test]
fn two_processes_run_at_once_unless_cores_says_otherwise() {
    let seen = |program: Program| {
        let recording = program.record("process");
        recording.check_replays();
        recording.outcome.expect_code(0).stdout.clone()
    };
    assert_eq!(seen(case("at_once").env("ROUNDS", "20").record_option("--cores=1")), "in turns\n");
    if sched_getaffinity(None).unwrap().count() < 2 {
        return eprintln!("skipping: this needs two cores");
    }
    assert_eq!(seen(case("at_once").env("ROUNDS", "1000000")), "together\n");
}

#[test]
fn a_bound_on_cores_must_be_positive() {
    let directory = scratch();
    let mut command = crate::harness::hindsight();
    let outcome = run(command
        .args(["record", "--cores=0", "-o"])
        .arg(directory.path().join("r"))
        .arg("true"));
    assert!(
        outcome.stderr.contains("--cores") && !directory.path().join("r").exists(),
        "{outcome}"
    );
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn more_groups_than_cores_take_turns() {
    for name in ["late_file", "signalled", "ordered_output"] {
        let program = case(name).record_option("--cores=2");
        let recording = program.record(platform());
        recording.outcome.expect_code(0);
        recording.check_replays();
    }
}

#[test]
fn output_that_races_replays_in_its_order() {
    case("racing_output").round_trip_varying();
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn the_cache_fills_while_others_run() {
    let recording = case("fills_the_cache").record(platform());
    recording.outcome.expect_code(0);
    recording.replay(platform(), &[]).outcome.expect_code(0);
}

#[test]
fn no_byte_is_read_before_its_write_has_begun() {
    const READ: u64 = 0;
    const WRITE: u64 = 1;
    for variant in variants() {
        let recording = case("piped").record_as(variant);
        let (mut unread, mut reader, mut total) = (0, None, 0);
        for (number, event) in events(&recording).into_iter().enumerate() {
            match event.cause {
                Cause::Syscall { number: WRITE, args: [21, _, len, ..] } => unread += len,
                Cause::Syscall { number: READ, args: [20, ..] } => reader = Some(event.thread),
                // A read that has given 0 after a wait has changed no register.
                Cause::Syscall { .. } => drop(reader.take_if(|it| *it == event.thread)),
                _ => {}
            }
            for effect in event.effects {
                if let Effect::Registers { thread, values } = effect
                    && let Some(&(_, len)) = values.iter().find(|it| it.0 == Register::Rax)
                    && reader.take_if(|it| *it == thread).is_some()
                {
                    assert!(len <= unread, "event {number} reads {len} of {unread} bytes");
                    (unread, total) = (unread - len, total + len);
                }
            }
        }
        assert_eq!((unread, total), (0, 30 * 200_000 + 2970 * 10));
        recording.check_replays();
    }
}

#[test]
fn shared_memory_is_hashed_when_the_last_of_its_sharers_ends() {
    let recording = case("big_shared").record("process");
    let ends = effects(&recording).filter_map(|effect| match effect {
        Effect::Omitted { ranges, .. } => Some(ranges),
        Effect::EndSpace { .. } => Some(Vec::new()),
        _ => None,
    });
    let lower_half = AddrRange::new(0x3000_0000_0000, 0x3000_0040_0000);
    assert_eq!(Vec::from_iter(ends), [vec![lower_half], vec![], vec![]]);
    recording.check_replays();
}

#[test]
fn a_childs_digest_leaves_out_only_what_it_has_not_written() {
    const HEAP: u64 = 0x3000_0000_0000;
    let at = |mib: u64| UserAddr(HEAP + (mib << 20));
    let recording = case("big_heap").record("process");
    let omitted = effects(&recording).filter_map(|effect| match effect {
        Effect::Omitted { ranges, .. } => {
            Some([1, 6, 8, 15].map(|mib| ranges.iter().any(|it| it.contains(at(mib)))))
        }
        Effect::LoseSpace { .. } => panic!("a space has no digest"),
        _ => None,
    });
    let half = [true, false, false, true];
    assert_eq!(Vec::from_iter(omitted), [[true, true, false, true], half, half]);

    rewrite(&recording, |events| {
        let last = events
            .iter_mut()
            .flat_map(|it| &mut it.effects)
            .rfind(|it| matches!(it, Effect::Omitted { .. }));
        let Some(Effect::Omitted { ranges, .. }) = last else { unreachable!() };
        ranges.push(AddrRange { start: at(5), end: at(6) });
    });
    let replayed = recording.replay(platform(), &[]);
    assert!(replayed.outcome.stderr.contains("the memory digest"), "{}", replayed.outcome);
}

#[test]
fn a_divergence_among_groups_is_found_where_it_is() {
    let recording = case("ordered_output").record(platform());
    let number = rewrite(&recording, |events| {
        let is_line = |it: &Effect| matches!(it, Effect::Output { .. });
        let prints = events.iter_mut().enumerate().filter(|(_, it)| it.effects.iter().any(is_line));
        let (number, event) = prints.into_iter().nth(50).unwrap();
        event.check ^= 1;
        number
    });
    let printed = String::from_iter(recording.outcome.stdout.split_inclusive('\n').take(50));
    for platform in platforms() {
        let outcome = recording.replay(platform, &[]).outcome;
        assert!(outcome.stderr.contains(&format!("diverged at {}:", number - 1)), "{outcome}");
        assert_eq!(outcome.stdout, printed);
    }
}

#[test]
fn an_assertion_that_is_first_met_late_is_evaluated_and_nothing_is_printed_twice() {
    let recording = case("late_assertion").record(platform());
    // Without the translations that the recording has left, the site is met only on the way.
    let cache = scratch();
    let mut command = recording.command("replay");
    let report = cache.path().join("report.json");
    let outcome = run(command
        .args(["--keep-going", "--report"])
        .arg(&report)
        .env("XDG_CACHE_HOME", cache.path()));
    assert_eq!(outcome.expect_code(1).stdout, recording.outcome.stdout);
    let report: serde_json::Value =
        serde_json::from_slice(&std::fs::read(report).unwrap()).unwrap();
    assert_eq!([&report["assertions"]["evaluated"], &report["assertions"]["failed"]], [5, 1]);
}

#[test]
fn a_slow_stretch_of_a_tree_is_replayed_only_once() {
    let recording = case("slow").record_option("--counted").record(platform());
    let outcome = run(recording.command("replay").env("HINDSIGHT_LOG", "hindsight_vmm=debug"));
    let log = &outcome.expect_code(0).stderr;
    assert!(log.contains("DEBUG") && !log.contains("a window is torn"), "{log}");
}

#[test]
fn jobs_replay_a_tree_alike() {
    let recording = case("late_file").record(platform());
    let replayed = recording.replay(platform(), &["--jobs", "2"]);
    replayed.outcome.expect_code(0);
    assert_eq!(replayed.report["digest"], recording.info()["digest"]);
}

#[test]
fn the_runtime_saves_vector_state_as_the_emulation_does() {
    for cpu in ["x86-64-v3", "host"] {
        for platform in platforms() {
            let recording =
                guest("real/lazy_binding.c").record_option(format!("--cpu={cpu}")).record(platform);
            recording.outcome.expect_code(0);
            recording.check_replays();
        }
    }
}
