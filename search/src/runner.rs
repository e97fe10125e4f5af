//! Makes one run of a search, and judges it.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hindsight_analysis::{Catalog, ToolRun};
use hindsight_detectors::{Interests, Observation, Observer, Tracer};
use hindsight_kernel::{Ending, LiveThread, Plan, Scenario, Supervisor};
use hindsight_replay_log::{Crash, FileHash, Moment, Recording, Stock};
use hindsight_vmm::{DEFAULT_ASSERTION_LIMIT, ExitStatus, MachinePool, Outcome, Recorder, Replay};
use hindsight_vmm::{ReplayOptions, Silence, StartUp, VirtualCpu, may_hold_site};

use crate::error::{Result, SearchError};
use crate::input::{Input, InputReader};
use crate::pool::Task;
use crate::trial::hash_of;
use crate::{Failure, Frontend, Properties, Settings, Trial};

/// What all the runs of a search share.
pub struct Runner {
    pub settings: Settings,
    pub frontend: Arc<dyn Frontend>,
    input: Input,
    /// Whether each file that has been mapped may hold an assertion.
    files: Mutex<BTreeMap<FileHash, bool>>,
    notices: Mutex<Vec<String>>,
}

/// What the runs of one job share.
pub struct JobContext {
    /// Where each recording lies while it is looked at.
    pub path: PathBuf,
    pub start_up: StartUp,
    pub stock: Arc<Stock>,
    pub machines: MachinePool,
    pub observers: RefCell<BTreeMap<Interests, MachinePool>>,
}

/// The real time at which a run is given up, if there is one.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn has_passed(self) -> bool {
        self.0.is_some_and(|deadline| Instant::now() >= deadline)
    }
}

struct Unattended<'a> {
    runner: &'a Runner,
    deadline: Deadline,
    is_unwanted: &'a dyn Fn() -> bool,
    /// Whether the run is to be kept. A hang is taken to be, as it is slow to make again.
    is_kept: bool,
    stacks: Vec<String>,
}

impl Supervisor for Unattended<'_> {
    fn notice(&mut self, text: &str) {
        let mut notices = self.runner.notices.lock().expect("no run panics");
        if !notices.iter().any(|given| given == text) {
            notices.push(text.to_owned());
            self.runner.frontend.warn(text);
        }
    }

    fn wants_to_stop(&mut self) -> bool {
        self.runner.frontend.is_interrupted() || self.deadline.has_passed() || (self.is_unwanted)()
    }

    fn inspect(&mut self, ending: Ending, machine: &mut Recorder, threads: &[LiveThread]) {
        if ending == Ending::Hang || ending == Ending::Deadlock && self.is_kept {
            self.stacks = self.runner.frontend.describe_threads(machine, threads);
        }
    }

    fn wants_details(&self, ending: Ending) -> bool {
        self.is_kept || ending == Ending::Hang
    }
}

/// Real time is never a verdict. It only ends a search whose run waits for input, or spends its time
/// in what has no ticks, such as filling memory.
fn real_time_limit(hang_after: Duration) -> Duration {
    hang_after.saturating_mul(30).saturating_add(Duration::from_secs(60))
}

impl Runner {
    pub fn new(settings: Settings, frontend: Arc<dyn Frontend>) -> Self {
        let (input, files, notices) = Default::default();
        Self { settings, frontend, input, files, notices }
    }

    /// Makes a run whose recording is to be kept, from nothing. It is recorded at `path` meanwhile.
    pub fn run_afresh(&self, plan: Plan, path: &Path) -> Result<Trial> {
        self.run(plan, path, None, &|| false)?.0.holding(path)
    }

    /// Makes a run of the search. It is cut short, with an error, once it `is_unwanted`. One that has ended is judged whole.
    pub fn try_task(
        &self,
        Task { plan, is_observed }: &Task,
        context: &JobContext,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<Trial> {
        loop {
            let trial = self.run(plan.clone(), &context.path, Some(context), is_unwanted);
            let trial = trial.and_then(|(mut trial, recording)| {
                if *is_observed && trial.failure.is_none() {
                    trial.observation = self.observe(&trial, &recording, context, is_unwanted)?;
                }
                trial.holding(&context.path)
            });
            let _ = std::fs::remove_dir_all(&context.path);
            if !context.start_up.take_strayed() {
                return trial;
            }
        }
    }

    fn run(
        &self,
        plan: Plan,
        path: &Path,
        context: Option<&JobContext>,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<(Trial, Recording)> {
        let Settings { ref scenario, platform, cpu, .. } = self.settings;
        let patience = scenario.hang_after.map(real_time_limit);
        let deadline = Deadline(patience.and_then(|limit| Instant::now().checked_add(limit)));
        let own_input = plan
            .input
            .as_ref()
            .filter(|_| self.settings.varies_stdin)
            .map(|it| Arc::new(Mutex::new((it.to_vec(), true))));
        let input = Rc::new(InputReader::new(
            own_input.as_ref().unwrap_or(&self.input),
            self.frontend.clone(),
            deadline,
        ));
        let varied = Scenario { plan: plan.clone(), ..scenario.clone() };
        let simulation = hindsight_model_world::prepare(varied, input.clone())?;
        let (command, cpu) = (&scenario.command, VirtualCpu::new(cpu));
        let recorder = match context {
            Some(JobContext { machines, start_up, stock, .. }) => {
                let mut recorder = Recorder::create_in(machines, path, command, platform, cpu)?;
                recorder.share(start_up);
                recorder.log_mut().use_stock(stock.clone());
                recorder
            }
            None => Recorder::create(path, command, platform, cpu)?,
        };
        let (is_kept, stacks) = (context.is_none(), Vec::new());
        let mut supervisor = Unattended { runner: self, deadline, is_unwanted, is_kept, stacks };
        let outcome = simulation.run(recorder, &mut supervisor)?;
        let failure = match outcome.ending {
            Ending::Finished(ExitStatus::Exited(0)) => None,
            Ending::Finished(ExitStatus::Exited(code)) => Some(Failure::Exit(code)),
            Ending::Finished(ExitStatus::Killed(signal))
                if outcome.expendable.may_die(None, signal) =>
            {
                None
            }
            Ending::Finished(ExitStatus::Killed(signal)) => Some(Failure::Signal(signal)),
            Ending::Deadlock => Some(Failure::Deadlock),
            Ending::Hang => Some(Failure::Hang),
            Ending::Stopped if self.frontend.is_interrupted() => {
                return Err(SearchError::Interrupted);
            }
            Ending::Stopped => {
                return Err(SearchError::Undecided {
                    seed: plan.seed,
                    waited: patience.unwrap_or_default(),
                });
            }
        };
        // A node that is gone is the likelier cause of whatever became of the program.
        let failure = outcome.node_exit.as_ref().map(|it| Failure::NodeExit(it.status)).or(failure);
        let mut trial = Trial::new(plan, outcome, failure, supervisor.stacks);
        let (own, recording) = (MachinePool::default(), Recording::open(path)?);
        self.examine(&recording, &mut trial, context.map_or(&own, |it| &it.machines))?;
        if trial.failure.is_some() {
            trial.stdin = input.read_so_far();
        }
        tracing::debug!(seed = trial.plan.seed, failure = ?trial.failure, "judged a run");
        Ok((trial, recording))
    }

    fn replay_options(&self) -> ReplayOptions {
        let (platform, assertion_limit) = (self.settings.platform, DEFAULT_ASSERTION_LIMIT);
        ReplayOptions { platform, assertions: true, assertion_limit, checks: None }
    }

    /// `None` if no other run could be made from it.
    fn observe(
        &self,
        Trial { plan, outcome, .. }: &Trial,
        recording: &Recording,
        context: &JobContext,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<Option<Observation>> {
        let comparisons = plan.input.is_some() || !outcome.choices.is_empty();
        // A guest kernel has one processor, so what its threads of the host's share says nothing of the threads inside.
        let conflicts = outcome.had_rivals && self.settings.scenario.kernel.is_none();
        let interests = Interests { conflicts, comparisons };
        if !interests.conflicts && !comparisons && plan.faults.is_empty() || is_unwanted() {
            return Ok(None);
        }
        let mut pools = context.observers.borrow_mut();
        let pool = pools.entry(interests).or_default();
        let mut tracer =
            Tracer::open_in(pool, recording, self.replay_options(), Rc::new(interests))?;
        tracer.skip_to(Moment::after(outcome.boot_events), &mut |_| is_unwanted())?;
        let mut observer = Observer::default();
        tracer.show(&mut observer, Moment::END, &mut |it, _| it.has_enough() || is_unwanted())?;
        Ok(Some(observer.finish()))
    }

    fn detect(&self, recording: &Recording, trial: &mut Trial) -> Result<()> {
        let Some(detection) = &self.settings.detection else { return Ok(()) };
        let (options, search) = (self.replay_options(), &hindsight_symbols::Search::default());
        let (span, is_interrupted) =
            (Moment::after(0)..Moment::END, &mut |_| self.frontend.is_interrupted());
        let found = detection
            .run(&mut ToolRun { recording, options, search, span, is_interrupted }, false)?;
        trial.finding = found.ok_or(SearchError::Interrupted)?.0.into_iter().next();
        trial.failure =
            trial.finding.as_ref().map(|it| Failure::Finding(hash_of(&it.site))).or(trial.failure);
        Ok(())
    }

    /// A failed assertion counts before a finding, that before a crash, and that before the run's end, as likelier causes.
    fn examine(
        &self,
        recording: &Recording,
        trial: &mut Trial,
        machines: &MachinePool,
    ) -> Result<()> {
        let (index, mut asserting) = (recording.indexer()?.read_all()?, BTreeSet::new());
        for file in index.files().iter().filter(|file| file.first_name.is_some()) {
            asserting.extend(self.may_assert(recording, file.hash)?.then_some(file.hash));
        }
        let is_forbidden = |it: &&Crash| !trial.outcome.expendable.may_die(Some(it.pid), it.signal);
        if let Some(Crash { pid, signal }) = index.crashes().iter().find(is_forbidden).copied() {
            (trial.failure, trial.victim) = (Some(Failure::Signal(signal)), Some(pid));
        }
        self.detect(recording, trial)?;
        let Properties { sites, failure } = Properties::of(&trial.outcome)?;
        trial.failure =
            failure.as_ref().map(|it| Failure::Property(hash_of(&it.0.id))).or(trial.failure);
        (trial.sites, trial.property) = (sites, failure);
        if !asserting.is_empty() || index.runs_changeable_file() && trial.outcome.has_met_sites {
            let (mut replay, _) =
                Replay::open(machines, recording, self.replay_options(), Box::new(Silence))?;
            let catalog = Catalog::new(recording, None);
            let stop = &mut || self.frontend.is_interrupted();
            if let Outcome::Failure(failure) = replay.resume(stop)? {
                trial.failure = Some(Failure::Assertion(failure.site));
                trial.assertion = replay.site(&failure).map(|site| (failure, catalog.site(site)));
            }
            let counted =
                replay.tallies().into_iter().map(|(at, it)| catalog.site(at).with_tally(it));
            trial.sites.extend(catalog.all(&asserting).into_iter().chain(counted));
        }
        Ok(())
    }

    fn may_assert(&self, recording: &Recording, hash: FileHash) -> Result<bool> {
        let mut files = self.files.lock().expect("no run panics");
        if let Some(&known) = files.get(&hash) {
            return Ok(known);
        }
        let bytes = std::fs::read(recording.open_file(hash)?.path)?;
        Ok(*files.entry(hash).or_insert(may_hold_site(&bytes)))
    }
}
