//! Makes one run of a search, and judges it.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hindsight_analysis::Catalog;
use hindsight_kernel::{Ending, LiveThread, Plan, Scenario, Supervisor};
use hindsight_replay_log::{Crash, FileHash, Recording, Stock};
use hindsight_vmm::{DEFAULT_ASSERTION_LIMIT, ExitStatus, MachinePool, Outcome, Recorder, Replay};
use hindsight_vmm::{ReplayOptions, Silence, StartUp, VirtualCpu, may_hold_site};

use crate::error::{Result, SearchError};
use crate::input::{Input, InputReader};
use crate::{Failure, Frontend, Settings, Trial};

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
    /// Whether to describe the threads of a deadlock. Those of a hang always are, as it is slow
    /// to make again.
    wants_stacks: bool,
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
        if ending == Ending::Hang || ending == Ending::Deadlock && self.wants_stacks {
            self.stacks = self.runner.frontend.describe_threads(machine, threads);
        }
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
        self.run(plan, path, None, &|| false)?.holding(path)
    }

    /// Makes a run of the search. It is cut short, with an error, once it `is_unwanted`.
    pub fn try_plan(
        &self,
        plan: &Plan,
        context: &JobContext,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<Trial> {
        loop {
            let trial = self.run(plan.clone(), &context.path, Some(context), is_unwanted);
            let trial = trial.and_then(|trial| trial.holding(&context.path));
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
    ) -> Result<Trial> {
        let Settings { ref scenario, platform, cpu, .. } = self.settings;
        let patience = scenario.hang_after.map(real_time_limit);
        let deadline = Deadline(patience.and_then(|limit| Instant::now().checked_add(limit)));
        let input = InputReader::new(&self.input, self.frontend.clone(), deadline);
        let varied = Scenario { plan: plan.clone(), ..scenario.clone() };
        let simulation = hindsight_model_world::prepare(varied, Rc::new(input))?;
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
        let (wants_stacks, stacks) = (context.is_none(), Vec::new());
        let mut supervisor =
            Unattended { runner: self, deadline, is_unwanted, wants_stacks, stacks };
        let outcome = simulation.run(recorder, &mut supervisor)?;
        let failure = match outcome.ending {
            Ending::Finished(ExitStatus::Exited(0)) => None,
            Ending::Finished(ExitStatus::Exited(code)) => Some(Failure::Exit(code)),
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
        if !is_unwanted() {
            let own = MachinePool::default();
            self.examine(
                &Recording::open(path)?,
                &mut trial,
                context.map_or(&own, |it| &it.machines),
            )?;
        }
        tracing::debug!(seed = trial.plan.seed, failure = ?trial.failure, "judged a run");
        Ok(trial)
    }

    /// A failed assertion counts before a crash, and that before the run's end, as likelier causes.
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
        if let Some(Crash { pid, signal }) = index.first_crash() {
            (trial.failure, trial.victim) = (Some(Failure::Signal(signal)), Some(pid));
        }
        if !asserting.is_empty() || index.runs_changeable_file() {
            let (platform, assertion_limit) = (self.settings.platform, DEFAULT_ASSERTION_LIMIT);
            let options =
                ReplayOptions { platform, assertions: true, assertion_limit, checks: None };
            let (mut replay, _) = Replay::open(machines, recording, options, Box::new(Silence))?;
            let catalog = Catalog::new(recording, None);
            let stop = &mut || self.frontend.is_interrupted();
            if let Outcome::Failure(failure) = replay.resume(stop)? {
                trial.failure = Some(Failure::Assertion(failure.site));
                trial.assertion = replay.site(&failure).map(|site| (failure, catalog.site(site)));
            }
            let counted =
                replay.tallies().into_iter().map(|(at, it)| catalog.site(at).with_tally(it));
            trial.sites = catalog.all(&asserting).into_iter().chain(counted).collect();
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
