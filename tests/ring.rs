//! Replaying system calls from the helper's ring, which must change nothing but the speed.

use std::cell::RefCell;
use std::process::Command;
use std::rc::Rc;

use crate::harness::{Build, Program, Recording, platform, platforms, rewrite, run};
use hindsight_replay_log::{Cause, Effect, Event, Recording as Log, Register, SpaceId};
use hindsight_timeline::{Purpose, Resume, Reverse, StopReason, Timeline};
use hindsight_vmm::{Console, DEFAULT_ASSERTION_LIMIT, MachinePool, Moment, Pid, PlatformKind};
use hindsight_vmm::{Replay, ReplayError, ReplayOptions, RunLimit, Silence, Stepping, Stream};
use hindsight_vmm::{Ticks, UserAddr, Watched};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const GETPPID: u64 = libc::SYS_getppid.cast_unsigned();

fn program() -> Program {
    Build::new("timeline/calls.c").flags(["-no-pie"]).finish()
}

fn record(program: &Program) -> Recording {
    let recording = program.record(platform());
    recording.outcome.expect_code(0);
    recording
}

fn events(recording: &Recording) -> Vec<Event> {
    Log::open(recording.path()).unwrap().events().unwrap().map(Result::unwrap).collect()
}

/// The number of the event that ends this round.
fn end_of_round(events: &[Event], round: u64) -> usize {
    let is_it = |event: &Event| matches!(event.cause, Cause::Syscall { number: GETPPID, args } if args[0] == round);
    events.iter().position(is_it).unwrap()
}

fn options(platform: &str) -> ReplayOptions {
    let platform = if platform == "kvm" { PlatformKind::Kvm } else { PlatformKind::Process };
    let assertion_limit = DEFAULT_ASSERTION_LIMIT;
    ReplayOptions { platform, assertions: true, assertion_limit, checks: None }
}

/// All that a replay has shown, in order.
#[derive(Clone, Default)]
struct Transcript {
    lines: Rc<RefCell<Vec<String>>>,
    clock: u64,
}

impl Transcript {
    fn add(&self, line: String) {
        self.lines.borrow_mut().push(line);
    }
}

impl Console for Transcript {
    fn clock(&mut self, unix_nanos: u64) {
        self.clock = unix_nanos;
    }

    fn output(&mut self, _: Stream, bytes: &[u8]) {
        self.add(format!("output at {}: {}", self.clock, bytes.escape_ascii()));
    }

    fn assertion_output(&mut self, bytes: &[u8]) {
        self.output(Stream::Stderr, bytes);
    }

    fn assertion_log(&mut self, moment: Moment, _: Pid, text: &[u8]) {
        self.add(format!("log at {moment}, {}: {}", self.clock, text.escape_ascii()));
    }
}

struct Driver {
    replay: Replay,
    transcript: Transcript,
    passes_calls: bool,
    calls_passed: u64,
}

impl Driver {
    fn open(recording: &Recording, platform: &str, passes_calls: bool) -> Self {
        let (log, transcript) = (Log::open(recording.path()).unwrap(), Transcript::default());
        let console = Box::new(transcript.clone());
        let opened = Replay::open(&MachinePool::default(), &log, options(platform), console);
        Self { replay: opened.unwrap().0, transcript, passes_calls, calls_passed: 0 }
    }

    /// Goes on until it has reached either limit, and notes the state there and at each failure.
    fn advance(&mut self, until: Moment, work: u64) -> Result<(), ReplayError> {
        let (stepping, passes_calls) = (Stepping::AsNeeded, self.passes_calls);
        let limit = RunLimit { until, work, stepping, evaluates: true, prints: true, passes_calls };
        while let Some(turn) = self.replay.next_turn()?.filter(|turn| turn.moment < until) {
            if self.replay.check_arrival(&turn)? {
                self.replay.apply_next(true)?;
            } else if self.replay.work() >= work && !self.replay.is_at_failure() {
                break;
            } else {
                let result = self.replay.run(&turn, &limit, &Watched::default());
                // A run that diverges may have passed calls too.
                let passed = self.replay.moment().event - turn.moment.event;
                self.calls_passed += passed;
                let result = result?;
                assert_eq!(result.calls.count, passed);
                if let Some(failure) = result.failure {
                    self.note(&format!("failure in {}", failure.message.escape_ascii()));
                }
            }
        }
        self.note("stop");
        Ok(())
    }

    fn note(&self, what: &str) {
        let replay = &self.replay;
        let registers = replay.current_thread().map(|it| replay.registers(it.id).unwrap());
        let state = (registers, replay.state_digests().unwrap(), replay.counts());
        self.transcript.add(format!("{what}: {:?} {} {state:?}", replay.mark(), replay.clock()));
    }

    fn finish(&mut self) -> Result<(), ReplayError> {
        self.advance(Moment::END, u64::MAX)?;
        self.replay.finish()
    }
}

/// Checks that `drive` sees the same with and without the ring. Gives that, and the calls passed.
#[track_caller]
fn compare(
    recording: &Recording,
    platform: &str,
    drive: impl Fn(&mut Driver) -> Result<(), ReplayError>,
) -> (Vec<String>, u64) {
    let [(without, none), (with, passed)] = [false, true].map(|passes_calls| {
        let mut driver = Driver::open(recording, platform, passes_calls);
        let end = drive(&mut driver).map_or_else(|error| error.to_string(), |()| "done".to_owned());
        driver.transcript.add(end);
        (driver.transcript.lines.take(), driver.calls_passed)
    });
    with.iter().zip(&without).for_each(|(with, without)| assert_eq!(with, without, "{platform}"));
    assert_eq!((with.len(), none), (without.len(), 0));
    (with, passed)
}

#[test]
fn failures_logs_and_digests_are_the_same_and_most_calls_are_passed() {
    let recording = record(&program());
    let count = events(&recording).len() as u64;
    for platform in platforms() {
        let (lines, passed) = compare(&recording, platform, Driver::finish);
        let starting = |word| lines.iter().filter(|line| line.starts_with(word)).count();
        assert_eq!((starting("failure"), starting("log"), starting("done")), (13, 19, 1));
        assert!(passed > count / 2, "{passed} of {count}");
    }
}

#[test]
fn runs_end_at_the_same_moments_and_work_and_snapshots_restore_them() {
    let recording = record(&program());
    let drive = |driver: &mut Driver| {
        let mut random = ChaCha8Rng::seed_from_u64(0);
        for round in 0..100 {
            let snapshot = (round % 20 == 10).then(|| driver.replay.snapshot()).transpose()?;
            let event = driver.replay.moment().event + random.random_range(1..150);
            let ticks = Ticks(random.random_range(0..3));
            driver.advance(Moment { ticks, ..Moment::after(event) }, u64::MAX)?;
            driver.advance(Moment::END, driver.replay.work() + random.random_range(1..150_000))?;
            snapshot.iter().try_for_each(|snapshot| driver.replay.restore(snapshot))?;
        }
        driver.finish()
    };
    for platform in platforms() {
        let (lines, passed) = compare(&recording, platform, drive);
        assert!(lines.last().unwrap() == "done" && passed > 10_000, "{passed}: {:?}", lines.last());
    }
}

fn write_in(event: &mut Event) -> (&mut SpaceId, &mut UserAddr, &mut [u8]) {
    let write = event.effects.iter_mut().find_map(|effect| match effect {
        Effect::Write { space, addr, bytes } => Some((space, addr, &mut bytes[..])),
        _ => None,
    });
    write.unwrap()
}

#[test]
fn a_forged_call_gives_the_same_error() {
    type Forge = fn(&mut Event);
    let forgeries: [(&str, Forge); 11] = [
        ("other values", |event| event.check ^= 1),
        ("met system call", |event| event.ticks.0 += 1),
        ("met system call", |event| event.ticks.0 = u64::MAX >> 1),
        ("did not get there", |event| event.ticks.0 = 0),
        ("met system call", |event| event.rip.0 += 2),
        ("met system call", |event| event.cause = Cause::Syscall { number: 0, args: [0; 6] }),
        ("diverged", |event| write_in(event).2[0] ^= 31),
        ("is invalid", |event| *write_in(event).0 = SpaceId(77)),
        ("is invalid", |event| *write_in(event).1 = UserAddr(u64::MAX - 2)),
        ("is invalid", |event| *write_in(event).1 = event.rip),
        ("diverged", |event| {
            let (thread, values) = (event.thread, vec![(Register::Rax, u64::MAX - 4)]);
            *event.effects.last_mut().unwrap() = Effect::Registers { thread, values };
        }),
    ];
    let recording = record(&program().record_option("--counted"));
    let genuine = events(&recording);
    let is_read = |event: &Event| matches!(event.cause, Cause::Syscall { number: 0, .. });
    let start = end_of_round(&genuine, 200);
    // No signal comes before it, so it lies within a batch.
    let follows_call =
        |at: usize| matches!(genuine[at - 1].cause, Cause::Syscall { number: GETPPID, .. });
    let read = (start..).find(|&at| is_read(&genuine[at]) && follows_call(at)).unwrap();
    for (words, forge) in forgeries {
        rewrite(&recording, |events| {
            events[read].clone_from(&genuine[read]);
            forge(&mut events[read]);
        });
        for platform in platforms() {
            let (lines, passed) = compare(&recording, platform, Driver::finish);
            let error = lines.last().unwrap();
            assert!(error.contains(words) && passed > 200, "{words}, {passed}: {error}");
        }
    }
}

#[test]
fn a_failed_check_has_the_event_of_the_last_call() {
    let recording = record(&program());
    let library = Build::new("timeline/calls_check.c").flags(["-shared", "-fPIC"]).finish();
    let options =
        ["--check-lib", library.path().to_str().unwrap(), "--check-at", "end_round=is_early"];
    let expected = end_of_round(&events(&recording), 400) - 1;
    for platform in platforms() {
        let replayed = recording.replay(platform, &options);
        let moment = replayed.report["failures"][0]["moment"].as_str().unwrap();
        assert!(moment.starts_with(&format!("{expected}:")), "{expected}: {}", replayed.outcome);
        assert_eq!(replayed.report["assertions"]["evaluated"], 2 * 401 + 2 + 401);
    }
}

#[test]
fn a_breakpoint_just_after_a_call_stops_each_time_and_knows_of_the_return() {
    let program = program();
    let symbols = run(Command::new("nm").arg(program.path())).stdout_bytes;
    let symbols = String::from_utf8(symbols).unwrap();
    let line = symbols.lines().find(|line| line.ends_with(" returned")).unwrap();
    let returned = UserAddr(u64::from_str_radix(&line[..16], 16).unwrap());
    let recording = record(&program);
    let (log, events) = (Log::open(recording.path()).unwrap(), events(&recording));
    let after =
        |round| Moment { rip: returned, ..Moment::after(end_of_round(&events, round) as u64) };
    let resume = |timeline: &mut Timeline| loop {
        match timeline.resume(Resume::Continue, &mut || false).unwrap() {
            StopReason::Signal(_) => {}
            stop => break stop,
        }
    };
    // A signal's handler may run between a call and the breakpoint.
    let is_plain = |round: &u64| {
        matches!(events[end_of_round(&events, *round) + 1].cause, Cause::Syscall { number: 0, .. })
    };
    let last = (100..).find(|round| is_plain(round) && is_plain(&(round - 1))).unwrap();
    for platform in platforms() {
        let mut timeline =
            Timeline::open(&log, options(platform), Box::new(Silence), Purpose::Debugging).unwrap();
        let space = timeline.current_thread().unwrap().space;
        timeline.set_breakpoint(space, returned, true).unwrap();
        for _ in 0..=last {
            assert_eq!(resume(&mut timeline), StopReason::Breakpoint);
        }
        assert_eq!(timeline.moment(), after(last));
        timeline.catch_syscalls(true);
        assert_eq!(resume(&mut timeline), StopReason::SyscallReturn(GETPPID));
        assert_eq!(resume(&mut timeline), StopReason::SyscallEntry(0));
        timeline.catch_syscalls(false);
        for round in [last, last - 1] {
            let stop = timeline.reverse(Reverse::Continue, &mut || false).unwrap();
            assert_eq!((stop, timeline.moment()), (StopReason::Breakpoint, after(round)));
        }
    }
}
