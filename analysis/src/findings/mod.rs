//! Running the detectors and coverage over a recording, and making failures of what they find.

mod describe;
mod suppressions;

use std::ops::Range;
use std::rc::Rc;

use hindsight_detectors::{
    Coverage, CoveragePlan, Detector, Finding, Plan, Problem, ShapeOf, Tracer, Unchecked, Wanted,
    shares_memory,
};
use hindsight_replay_log::{Effect, Recording};
use hindsight_symbols::Search;
use hindsight_vmm::{BOOT_NAME, Moment, Replay, ReplayOptions};

pub use self::suppressions::{SuppressionError, Suppressions};
use crate::error::{AnalysisError, Result};
use crate::report::{Detected, Failure};

/// How many callers tell two findings apart before their stacks are known. A suppression may name 24.
const DEPTH: usize = 5;
const DEPTH_WITH_SUPPRESSIONS: usize = 24;

/// What the user has asked the detectors for.
pub struct Detection {
    pub wanted: Wanted,
    pub suppressions: Suppressions,
    pub shape_of: ShapeOf,
}

/// A replay for a tool.
pub struct ToolRun<'a> {
    pub recording: &'a Recording,
    pub options: ReplayOptions,
    pub search: &'a Search,
    pub span: Range<Moment>,
    /// Is asked often, and told how much [work](Replay::work) is done.
    pub is_interrupted: &'a mut dyn FnMut(u64) -> bool,
}

/// Follows the detectors' replay of a whole recording.
pub trait Onlooker {
    fn begin(&mut self, _replay: &mut Replay) {}

    /// Is called between two runs.
    fn look(&mut self, _replay: &Replay, _has_findings: bool) {}

    /// The replay has passed the last event, or has stopped at a finding.
    fn end(&mut self, _replay: &mut Replay, _has_findings: bool) {}
}

impl Onlooker for () {}

impl Detection {
    /// As `--detect` has them.
    pub fn names(&self) -> Vec<String> {
        let Wanted { heap, leaks, races, .. } = self.wanted;
        let all = [(heap, "heap"), (leaks, "leaks"), (races, "races")];
        all.into_iter().filter(|it| it.0).map(|it| it.1.to_owned()).collect()
    }

    /// Tells it from any that could find something else.
    pub fn identity(&self) -> String {
        let allocators = self.wanted.allocators.iter().map(|it| format!(" {it}"));
        format!(
            "{}{} {:x}",
            self.names().join(","),
            allocators.collect::<String>(),
            self.suppressions.identity()
        )
    }

    /// The failures in the span, in the order of [`Failure::order`]. Unless `finds_all` is set, it may stop once it knows
    /// the first. `None` if it is interrupted.
    pub fn run(
        &self,
        run: &mut ToolRun<'_>,
        finds_all: bool,
    ) -> Result<Option<(Vec<Failure>, Detected)>> {
        self.run_before(&mut (), run, finds_all)
    }

    /// The same, with an onlooker.
    pub(crate) fn run_before(
        &self,
        onlooker: &mut dyn Onlooker,
        run: &mut ToolRun<'_>,
        finds_all: bool,
    ) -> Result<Option<(Vec<Failure>, Detected)>> {
        if has_guest_kernel(run.recording)? {
            return Err(AnalysisError::GuestKernel);
        }
        let races =
            self.wanted.races && shares_memory(run.recording, &mut || (run.is_interrupted)(0));
        if !(races || self.wanted.heap || self.wanted.leaks) {
            let (detectors, unchecked) = (self.names(), Vec::new());
            return Ok(Some((Vec::new(), Detected { detectors, suppressed: Some(0), unchecked })));
        }
        let plan = Rc::new(Plan::new(Wanted { races, ..self.wanted.clone() }, run.search.clone())?);
        let mut tracer = Tracer::open(run.recording, run.options, plan.clone())?;
        onlooker.begin(tracer.replay_mut());
        let depth = if self.suppressions.is_empty() { DEPTH } else { DEPTH_WITH_SUPPRESSIONS };
        let mut detector = Detector::new(plan.clone(), tracer.replay(), self.shape_of, depth)?;
        if !tracer.show(&mut detector, run.span.start, &mut |_, replay| {
            (run.is_interrupted)(replay.work())
        })? {
            return Ok(None);
        }
        detector.forget_findings();
        let is_leak = |finding: &Finding| matches!(finding.problem, Problem::Leak { .. });
        let mut stops_early = !finds_all;
        loop {
            let mut is_interrupted = false;
            let is_over = tracer.show(
                &mut detector,
                run.span.end,
                &mut |detector: &Detector, replay: &Replay| {
                    onlooker.look(replay, !detector.findings().is_empty());
                    is_interrupted = (run.is_interrupted)(replay.work());
                    is_interrupted || stops_early && !detector.findings().iter().all(is_leak)
                },
            )?;
            if is_interrupted {
                return Ok(None);
            }
            onlooker.end(tracer.replay_mut(), !detector.findings().is_empty());
            let Some((mut failures, suppressed)) =
                describe::failures(&tracer, &plan, detector.findings(), &self.suppressions, run)?
            else {
                return Ok(None);
            };
            // The first may have been suppressed.
            stops_early = false;
            if !is_over && failures.first().is_none_or(|first| first.order().0) {
                continue;
            }
            if !finds_all {
                // How much else is known depends on where runs have ended.
                failures.truncate(1);
                failures.iter_mut().filter(|it| !it.order().0).for_each(|first| first.count = 1);
            }
            let is_whole = finds_all || failures.is_empty();
            if failures.is_empty() && run.span.end == Moment::END {
                self.check_effect(&plan, &detector)?;
            }
            let unchecked = detector.unchecked().iter().filter(|_| is_whole).map(explain).collect();
            let detected = Detected {
                detectors: self.names(),
                suppressed: is_whole.then_some(suppressed),
                unchecked,
            };
            return Ok(Some((failures, detected)));
        }
    }

    /// To find nothing is no pass if there was no way to find anything.
    fn check_effect(&self, plan: &Plan, detector: &Detector) -> Result<()> {
        if let Some(name) = plan.missing_allocators().first() {
            return Err(AnalysisError::NoSuchAllocator((*name).to_owned()));
        }
        match detector
            .unchecked()
            .iter()
            .find(|it| !matches!(it, Unchecked::NoLines(_) | Unchecked::OldBlocks))
        {
            Some(unchecked) if detector.blocks() == 0 => {
                Err(AnalysisError::NoHeap(explain(unchecked)))
            }
            _ => Ok(()),
        }
    }
}

/// If so, the detectors refuse it.
pub fn has_guest_kernel(recording: &Recording) -> Result<bool> {
    let first = recording.events_from(0)?.next().transpose()?;
    let is_launcher =
        |it: &Effect| matches!(it, Effect::CreateObject { name, .. } if **name == *BOOT_NAME);
    Ok(first.is_some_and(|event| event.effects.iter().any(is_launcher)))
}

fn explain(unchecked: &Unchecked) -> String {
    match unchecked {
        Unchecked::NoAllocator(name) => {
            format!(
                "{name} is static and has no symbol for malloc; if it is stripped, name its debug file's directory with --debug-dir"
            )
        }
        Unchecked::ForeignAllocator(name) => {
            format!("{name} has a malloc of its own; name its functions with --allocator")
        }
        Unchecked::OldBlocks => {
            "the recording starts from a snapshot, so blocks that were allocated earlier are not checked".to_owned()
        }
        Unchecked::NoLines(name) => {
            format!(
                "{name} has no debug information, so the only races found in it are lost updates; build it with -g"
            )
        }
    }
}

/// What has run in the span, in lcov's format. `None` if it is interrupted.
pub fn coverage(run: &mut ToolRun<'_>) -> Result<Option<String>> {
    let plan = Rc::new(CoveragePlan::new(run.search.clone()));
    let (mut tracer, mut coverage) =
        (Tracer::open(run.recording, run.options, plan.clone())?, Coverage::new(plan));
    let is_over = tracer.skip_to(run.span.start, run.is_interrupted)?
        && tracer.show(&mut coverage, run.span.end, &mut |_, replay| {
            (run.is_interrupted)(replay.work())
        })?;
    Ok(is_over.then(|| coverage.finish(tracer.replay())))
}
