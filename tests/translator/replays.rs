//! Checks that drive a replay from inside the test: evaluating assertions, and stepping.

use std::cell::RefCell;
use std::rc::Rc;

use hindsight_replay_log::Recording as Log;
use hindsight_timeline::{ReplaySession, Resume, StopReason};
use hindsight_vmm::{Console, DEFAULT_ASSERTION_LIMIT, Failure, Moment, Pid, PlatformKind};
use hindsight_vmm::{ReplayOptions, Stream, UserAddr};
use iced_x86::{Decoder, FlowControl, Instruction};

use super::program::Batch;
use super::state::CODE_LEN;
use crate::harness::Recording;

#[derive(Clone, Default)]
struct Output(Rc<RefCell<Vec<u8>>>);

impl Console for Output {
    fn output(&mut self, _: Stream, bytes: &[u8]) {
        self.0.borrow_mut().extend(bytes);
    }

    fn assertion_output(&mut self, _: &[u8]) {}

    fn assertion_log(&mut self, _: Moment, _: Pid, _: &[u8]) {}
}

pub struct Session<'a> {
    recording: &'a Recording,
    replay: ReplaySession,
    output: Output,
    /// The ticks up to each event.
    ticks_at_event: Vec<u64>,
}

impl<'a> Session<'a> {
    pub fn open(recording: &'a Recording, platform: &str) -> Self {
        let log = Log::open(recording.path()).unwrap();
        let platform = if platform == "kvm" { PlatformKind::Kvm } else { PlatformKind::Process };
        let options = ReplayOptions {
            platform,
            assertions: true,
            assertion_limit: DEFAULT_ASSERTION_LIMIT,
            checks: None,
        };
        let output = Output::default();
        let replay = ReplaySession::open(&log, options, Box::new(output.clone())).unwrap();
        let mut total = 0;
        let totals = log.events().unwrap().map(|event| {
            total += event.unwrap().ticks.0;
            total
        });
        Self { recording, replay, output, ticks_at_event: totals.collect() }
    }

    /// Runs to the end, which must be the recorded one. Gives the count of assertions, and those
    /// that failed.
    pub fn finish(mut self, batch: &Batch) -> (u64, Vec<Failure>) {
        let mut failures = Vec::new();
        loop {
            match self.resume(batch, Resume::Continue) {
                StopReason::End => break,
                StopReason::Failure(failure) => failures.push(failure),
                _ => {}
            }
        }
        let mut replayed = self.recording.outcome.clone();
        replayed.stdout_bytes = self.output.0.take();
        batch.compare(("recorded", &self.recording.outcome), ("replayed", &replayed));
        assert!(replayed.stdout_bytes == self.recording.outcome.stdout_bytes);
        assert_eq!(self.recording.info()["digest"], self.replay.digest().to_string());
        (self.replay.counts().evaluated, failures)
    }

    /// Steps through a case, checking each moment against the definition of a tick. Gives the
    /// ticks that it counted.
    pub fn step_through(&mut self, batch: &Batch, case: usize) -> u64 {
        let thread = self.replay.current_thread().unwrap();
        let start = UserAddr(batch.cases[case].code.start);
        self.replay.set_breakpoint(thread.space, start, true).unwrap();
        loop {
            match self.resume(batch, Resume::Continue) {
                StopReason::Breakpoint => break,
                pause => assert!(matches!(pause, StopReason::Signal(_)), "{pause:?}"),
            }
        }
        self.replay.set_breakpoint(thread.space, start, false).unwrap();

        let (code, first) = (batch.options.place.code(), self.ticks());
        loop {
            let (before, ticks) = (self.replay.moment(), self.ticks());
            let mut bytes = [0; 15];
            let len = self.replay.read(thread.space, before.rip, &mut bytes).unwrap();
            let instruction = Decoder::with_ip(64, &bytes[..len], before.rip.0, 0).decode();
            let pause = self.resume(batch, Resume::Step(thread.id));
            let after = self.replay.moment();
            let context =
                || format!("{pause:?} from {before} to {after} in {}", batch.describe(case));
            let retired = pause == StopReason::Stepped;
            let expected = u64::from(retired && could_move_backward(&instruction));
            assert_eq!(self.ticks() - ticks, expected, "{}", context());
            assert!(after > before, "{}", context());
            if !retired || !(code..code + CODE_LEN).contains(&after.rip.0) {
                return self.ticks() - first;
            }
            if instruction.flow_control() == FlowControl::Next {
                assert_eq!(after.rip.0, instruction.next_ip(), "{}", context());
            }
        }
    }

    fn ticks(&self) -> u64 {
        let moment = self.replay.moment();
        self.ticks_at_event[usize::try_from(moment.event).unwrap()] + moment.ticks.0
    }

    fn resume(&mut self, batch: &Batch, how: Resume) -> StopReason {
        self.replay.resume(how, &mut || false).unwrap_or_else(|error| {
            let rip = self.replay.moment().rip.0;
            let case = batch
                .cases
                .iter()
                .position(|case| (case.code.start..=case.code.end).contains(&rip));
            panic!(
                "{error}\n{}",
                case.map_or(format!("{:?}", batch.options), |c| batch.describe(c))
            )
        })
    }
}

/// Far transfers are events, not ticks.
fn could_move_backward(instruction: &Instruction) -> bool {
    let is_near_return = instruction.mnemonic() == iced_x86::Mnemonic::Ret;
    let is_direct = instruction.op0_kind() == iced_x86::OpKind::NearBranch64;
    is_near_return
        || instruction.is_jmp_near_indirect()
        || instruction.is_call_near_indirect()
        || is_direct && instruction.near_branch_target() <= instruction.ip()
}
