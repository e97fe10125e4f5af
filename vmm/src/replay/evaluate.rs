//! What a replay lends to the code that runs in its sandbox, and what it learns from it.

use hindsight_replay_log::{ThreadId, Ticks};
use hindsight_translator::Probe;

use super::position::Stage;
use super::ring::CallSpan;
use super::{Replay, ReplayError};
use crate::assertion::{AssertionCounts, Assertions, CheckProgress, Progress, Reads};
use crate::console::Silence;
use crate::error::VmmError;
use crate::machine::Machine;
use crate::space::{RunMode, Tallies, Tally};

/// Tracing uses up a body's fuel faster.
const TRACING_SLACK: u64 = 64;

impl Replay {
    /// For each site, the evaluations so far. One that is made again after a seek counts again.
    pub fn tallies(&self) -> Tallies {
        self.machine.tallies()
    }

    pub fn counts(&self) -> AssertionCounts {
        let mut sum = Tally::default();
        self.tallies().values().for_each(|&tally| sum += tally);
        AssertionCounts { evaluated: sum.evaluated, failed: sum.failed, skipped: sum.skipped }
    }

    pub(super) fn with_context<T>(
        &mut self,
        thread: ThreadId,
        prints: bool,
        calls: Option<&CallSpan>,
        run: impl FnOnce(&mut Machine, &mut Assertions<'_>) -> Result<T, VmmError>,
    ) -> Result<T, VmmError> {
        let (start, info) = (self.progress(), &self.machine.thread(thread)?.info);
        let progress = &|passed: &_, ticks| match calls {
            Some(calls) => calls.progress(passed, ticks),
            None => Ok(Progress { ticks: start.ticks.saturating_add(ticks), ..start }),
        };
        let mut context = Assertions {
            console: if prints { &mut *self.console } else { &mut Silence },
            reads: None,
            counts: true,
            checks: self.position.checks,
            limit: self.options.assertion_limit,
            progress,
            pid: info.pid,
            tid: info.tid,
        };
        run(&mut self.machine, &mut context)
    }

    /// How many of the checks before the current instruction have been evaluated.
    pub fn checks_passed(&self) -> u16 {
        self.position.checks.next
    }

    /// Evaluates an assertion at which the current thread stands, to learn what it reads: the check
    /// that follows the first `checks_passed`, or else the site. The replay must then be restored.
    pub fn trace_assertion(&mut self, checks_passed: u16) -> Result<Reads, ReplayError> {
        let limit = Ticks(self.options.assertion_limit.0.saturating_mul(TRACING_SLACK));
        self.evaluate_again(checks_passed, Probe::BodyLoads, limit)
            .map_err(|error| self.failed(error))
    }

    /// Evaluates that assertion within `limit`, with memory as it is now. The replay must then be restored.
    pub fn retry_assertion(
        &mut self,
        checks_passed: u16,
        limit: Ticks,
        traces: bool,
    ) -> Result<Reads, VmmError> {
        let mut reads = self.evaluate_again(
            checks_passed,
            if traces { Probe::BodyLoads } else { Probe::None },
            limit,
        )?;
        reads.close();
        Ok(reads)
    }

    fn evaluate_again(&mut self, next: u16, probe: Probe, limit: Ticks) -> Result<Reads, VmmError> {
        let thread = self.position.current;
        self.machine.ready(thread)?.0.memory.watch(probe, &[]);
        (self.position.stage, self.position.at_tick) = (Stage::Running, false);
        self.with_context(thread, false, None, |machine, context| {
            context.checks = CheckProgress { next, is_reported: false };
            (context.reads, context.limit) = (Some(Reads::default()), limit);
            let mode = RunMode::Step { instructions: 1, before: None, may_tick: true };
            machine.run(thread, mode, Some(context))?;
            Ok(context.reads.take().unwrap_or_default())
        })
    }
}
