//! Seeks, steps back, watches and blame, driven through the timeline itself.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use crate::harness::{Build, Recording, platforms};
use hindsight_replay_log::Recording as Log;
use hindsight_timeline::{
    Observer, Purpose, ReplaySession, Resume, Reverse, StopReason, Timeline, Watch, WatchKind,
    Writer,
};
use hindsight_vmm::{AddrRange, DEFAULT_ASSERTION_LIMIT, Moment, PlatformKind};
use hindsight_vmm::{ReplayOptions, Silence, Ticks, UserAddr};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

fn options(platform: &str) -> ReplayOptions {
    let platform = if platform == "kvm" { PlatformKind::Kvm } else { PlatformKind::Process };
    ReplayOptions {
        platform,
        assertions: true,
        assertion_limit: DEFAULT_ASSERTION_LIMIT,
        checks: None,
    }
}

fn open(recording: &Recording, platform: &str) -> Timeline {
    let log = Log::open(recording.path()).unwrap();
    Timeline::open(&log, options(platform), Box::new(Silence), Purpose::Debugging).unwrap()
}

fn busy(length: &str) -> Recording {
    let program = Build::new("timeline/busy.c").flags(["-O1", "-no-pie"]).finish().arg(length);
    let recording = program.record(platforms().pop().unwrap());
    recording.outcome.expect_code(0);
    recording
}

/// A hash of every register of every thread, and of all the memory that may have changed.
fn state(replay: &mut ReplaySession) -> u64 {
    let mut hasher = DefaultHasher::new();
    for thread in replay.threads() {
        replay.registers(thread.id).unwrap().to_array().hash(&mut hasher);
        replay.vector_state(thread.id).unwrap().hash(&mut hasher);
    }
    replay.state_digests().unwrap().into_iter().for_each(|digest| digest.0.hash(&mut hasher));
    hasher.finish()
}

fn step(timeline: &mut Timeline) -> StopReason {
    let thread = timeline.current_thread().unwrap().id;
    timeline.resume(Resume::Step(thread), &mut || false).unwrap()
}

/// Goes through `seen` with a replay that never goes back, and so restores nothing.
fn compare_with_straight_replay(recording: &Recording, seen: &BTreeMap<Moment, u64>) {
    let log = Log::open(recording.path()).unwrap();
    let mut replay =
        ReplaySession::open(&log, options(platforms().pop().unwrap()), Box::new(Silence)).unwrap();
    for (&moment, &expected) in seen {
        while replay.resume_until(moment, &mut || false).unwrap() != StopReason::Arrived {}
        assert_eq!((replay.moment(), state(&mut replay)), (moment, expected));
    }
}

#[test]
fn any_sequence_of_seeks_and_steps_gives_the_state_of_a_straight_replay() {
    let recording = busy("1000000");
    let events = Log::open(recording.path()).unwrap().events().unwrap();
    let ticks: Vec<u64> = events.skip(1).map(|event| event.unwrap().ticks.estimate().0).collect();
    let seeds = std::env::var("HINDSIGHT_TEST_SEEDS").map_or(1, |count| count.parse().unwrap());
    let mut seen = BTreeMap::new();
    for (platform, seed) in platforms().into_iter().cycle().zip(0..seeds * platforms().len() as u64)
    {
        let (mut timeline, mut random) =
            (open(&recording, platform), ChaCha8Rng::seed_from_u64(seed));
        for _ in 0..if platform == "kvm" { 40 } else { 150 } {
            let (from, thread) = (timeline.moment(), timeline.current_thread().unwrap().id);
            match random.random_range(0..10) {
                0..3 => {
                    let event = random.random_range(0..ticks.len() - 5);
                    let ticks = Ticks(random.random_range(0..=ticks[event]));
                    let target = Moment { ticks, ..Moment::after(event as u64) };
                    assert_eq!(timeline.seek(target, &mut || false).unwrap(), StopReason::Arrived);
                    assert!(timeline.moment() >= target);
                }
                3..6 => {
                    let pause = timeline.reverse(Reverse::Step(thread), &mut || false).unwrap();
                    assert!(
                        timeline.moment() < from || pause == StopReason::FirstMoment,
                        "seed {seed}"
                    );
                }
                6 => timeline.checkpoint().unwrap(),
                _ if from.event + 9 < ticks.len() as u64
                    && step(&mut timeline) == StopReason::LastMoment =>
                {
                    timeline.seek(from, &mut || false).map(drop).unwrap()
                }
                _ => {}
            }
            let (moment, now) = (timeline.moment(), state(&mut timeline));
            assert_eq!(*seen.entry(moment).or_insert(now), now, "seed {seed} at {moment}");
        }
    }
    compare_with_straight_replay(&recording, &seen);
}

/// Another thread's signal would end a step early, and the next step would pass where this one led.
struct Deaf;

impl Observer for Deaf {
    fn interrupted(&mut self) -> bool {
        false
    }

    fn wants(&mut self, _: &mut ReplaySession, _: &StopReason) -> bool {
        false
    }
}

#[test]
fn steps_back_retrace_the_steps_forward() {
    let recording = busy("800");
    let mut timeline = open(&recording, platforms().pop().unwrap());
    while !matches!(
        timeline.resume(Resume::Continue, &mut || false).unwrap(),
        StopReason::Signal(_)
    ) {}
    let thread = timeline.current_thread().unwrap().id;
    let mut path = Vec::new();
    while path.len() < 300 {
        assert_eq!(timeline.resume(Resume::Step(thread), &mut Deaf).unwrap(), StopReason::Stepped);
        path.push(timeline.moment());
    }
    for &expected in path.iter().rev().skip(1) {
        while timeline.reverse(Reverse::Step(thread), &mut || false).unwrap() != StopReason::Stepped
        {
        }
        assert_eq!(timeline.moment(), expected);
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn going_back_meets_the_pauses_of_going_forward() {
    let recording = busy("3000");
    for platform in crate::harness::sample(platforms()) {
        let mut timeline = open(&recording, platform);
        let first = timeline.current_thread().unwrap();
        timeline.follow(first.pid);
        while !matches!(
            timeline.resume(Resume::Continue, &mut || false).unwrap(),
            StopReason::Signal(_)
        ) {}
        let regions = timeline.regions(first.space).unwrap().clone();
        let name = |object| {
            timeline.object(object).unwrap().name.windows(10).any(|it| it == b"memfd:busy")
        };
        let shared = regions
            .iter()
            .filter(|it| it.object().is_some_and(|it| name(it.0)))
            .max_by_key(|it| it.range.len());
        let range = AddrRange::at(UserAddr(shared.unwrap().range.start.0 + 43), 2).unwrap();
        timeline.set_watch(Watch { space: first.space, range, kind: WatchKind::Write }, true);

        timeline.seek(Moment::after(0), &mut || false).unwrap();
        let mut forward = Vec::new();
        loop {
            match timeline.resume(Resume::Continue, &mut || false).unwrap() {
                StopReason::LastMoment => break,
                StopReason::Watch(hit) => forward.push((hit.moment, StopReason::Watch(hit))),
                pause => forward.push((timeline.moment(), pause)),
            }
        }
        // Five churns of five rounds each, in two processes.
        let stores = |(_, it): &&(_, StopReason)| matches!(it, StopReason::Watch(hit) if hit.by == Writer::Instruction && hit.moment > forward.iter().find(|it| matches!(it.1, StopReason::Signal(_))).unwrap().0);
        assert!((20..=25).contains(&forward.iter().filter(stores).count()), "{forward:?}");
        for expected in forward.into_iter().rev() {
            let pause = timeline.reverse(Reverse::Continue, &mut || false).unwrap();
            assert_eq!((timeline.moment(), pause), expected);
        }
        assert_eq!(
            timeline.reverse(Reverse::Continue, &mut || false).unwrap(),
            StopReason::FirstMoment
        );
        assert_eq!((timeline.moment().event, timeline.moment().ticks), (0, Ticks(0)));
    }
}

#[test]
#[cfg_attr(not(feature = "slow-tests"), ignore = "slow: make test-all")]
fn checkpoints_on_disk_give_the_same_state_and_damaged_ones_are_passed_over() {
    let (recording, platform) = (busy("30000000"), platforms().pop().unwrap());
    let (mut timeline, mut seen) = (open(&recording, platform), BTreeMap::new());
    for work in [40_000_000, 80_000_000, 130_000_000] {
        while timeline.work() < work {
            let next = Moment::after(timeline.moment().event + 1);
            assert_eq!(timeline.seek(next, &mut || false).unwrap(), StopReason::Arrived);
        }
        timeline.save_approach(&mut || false);
        seen.insert(timeline.moment(), state(&mut timeline));
    }
    let files = || {
        std::fs::read_dir(recording.path().join("checkpoints"))
            .unwrap()
            .map(|it| it.unwrap().path())
    };
    // A slow machine saves more.
    assert!(files().count() >= 3);

    let visit = |platform| {
        let (mut timeline, mut turns) = (open(&recording, platform), 0);
        for (&moment, &expected) in seen.iter().rev() {
            timeline
                .seek(moment, &mut || {
                    turns += 1;
                    false
                })
                .unwrap();
            assert_eq!(state(&mut timeline), expected);
        }
        while timeline.resume(Resume::Continue, &mut || false).unwrap() != StopReason::End {}
        turns
    };
    let with = platforms().into_iter().map(visit).max().unwrap();
    for path in files().filter(|path| path.extension().is_some()) {
        let mut bytes = std::fs::read(&path).unwrap();
        bytes[40] ^= 1;
        std::fs::write(path, bytes).unwrap();
    }
    assert!(visit(platform) > 3 * with, "the checkpoints were not used");
}

fn first_writer(case: &str, level: &str, platform: &str) -> (Writer, bool) {
    let program = Build::new("timeline/blame.c").flags([level, "-no-pie"]).finish().arg(case);
    let symbols =
        crate::harness::run(std::process::Command::new("nm").arg(program.path())).stdout_bytes;
    let symbols = String::from_utf8(symbols).unwrap();
    let scribble = symbols.lines().find(|line| line.contains(" scribble")).unwrap();
    let scribble = u64::from_str_radix(&scribble[..16], 16).unwrap();

    let recording = program.record(platform);
    let mut timeline = open(&recording, platform);
    assert!(
        matches!(timeline.go_to_failure(1, &mut || false).unwrap(), StopReason::Failure(_)),
        "{case}"
    );
    let (moment, before, counts) = (timeline.moment(), state(&mut timeline), timeline.counts());
    let blame = hindsight_analysis::blame(&mut timeline, &mut || false).unwrap().unwrap();
    assert_eq!(
        (timeline.moment(), state(&mut timeline), timeline.counts()),
        (moment, before, counts)
    );
    assert!(!blame.is_empty(), "{case} {level}");
    (blame[0].write.by, (scribble..scribble + 24).contains(&blame[0].write.moment.rip.0))
}

#[test]
fn blame_puts_the_culprit_first() {
    for (level, platform) in ["-O2", "-O0"].into_iter().zip(platforms().into_iter().cycle()) {
        for case in ["changed", "stale", "thread", "parent", "shared", "named"] {
            assert_eq!(
                first_writer(case, level, platform),
                (Writer::Instruction, true),
                "{case} {level}"
            );
        }
        assert_eq!(first_writer("read", level, platform).0, Writer::Syscall(0), "{level}");
    }
}

/// The anonymous memory of this thread's helpers, in MiB.
fn memory_of_helpers() -> u64 {
    let read = |path: &str| std::fs::read_to_string(path).unwrap_or_default();
    let kibibytes = |pid| -> Option<u64> {
        let text = read(&format!("/proc/{pid}/smaps_rollup"));
        text.split("Pss_Anon:").nth(1)?.split_whitespace().next()?.parse().ok()
    };
    read("/proc/thread-self/children").split_whitespace().filter_map(kibibytes).sum::<u64>() >> 10
}

#[test]
fn checkpoints_and_bookmarks_stay_within_their_cap_as_the_heap_is_rewritten() {
    const HEAP: u64 = 32;
    const CAP: u64 = 80;
    let recording = crate::harness::guest("timeline/heap.c").record("process");
    let (mut timeline, mut most) = (open(&recording, "process"), 0);
    timeline.cap_checkpoints(CAP << 20);
    timeline.seek(Moment::END, &mut || false).unwrap();
    let (end, bookmark) = (state(&mut timeline), timeline.bookmark().unwrap());
    timeline.catch_syscalls(true);
    for _ in 0..12 {
        timeline.reverse(Reverse::Continue, &mut || false).unwrap();
        most = most.max(memory_of_helpers());
    }
    assert!((2 * HEAP..=HEAP + CAP).contains(&most), "{most} MiB");
    timeline.return_to(&bookmark).unwrap();
    assert_eq!(state(&mut timeline), end);
}
