//! One run of a search, and whether it failed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Result, bail};
use hindsight_kernel::{Ending, LiveThread, Outcome, Plan, Scenario, Supervisor};
use hindsight_replay_log::{Crash, FileHash, Recording, Stock};
use hindsight_vmm::{
    DEFAULT_ASSERTION_LIMIT, ExitStatus, Outcome as ReplayOutcome, Pid, PlatformKind, Recorder,
    Replay, ReplayOptions, Silence, StartUp, UserAddr, may_hold_site,
};
use tempfile::TempDir;

use super::input::{Input, SharedInput};
use crate::arguments::ModelOptions;
use crate::catalog::Catalog;
use crate::interrupt::{self, Deadline};
use crate::report::Site;
use crate::run::create_recording;
use crate::{terminal, timeout};

/// Two runs that fail alike have equal ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Assertion(UserAddr),
    Exit(u8),
    Signal(u8),
    NodeExit(ExitStatus),
    Deadlock,
    Hang,
}

pub struct Trial {
    pub plan: Plan,
    pub outcome: Outcome,
    pub failure: Option<Failure>,
    /// The process that a signal killed.
    pub victim: Option<Pid>,
    /// The assertions in its programs, with their counts.
    pub sites: Vec<Site>,
    /// Where the threads stood, if they were asked for and the run did not end by itself.
    pub stacks: Vec<String>,
    /// The assertion that failed, if one did.
    pub assertion: Option<(hindsight_vmm::Failure, Site)>,
    /// Holds the recording of a run that failed.
    home: Option<TempDir>,
}

impl Trial {
    /// Where a run that failed has its recording, until that is moved or the trial is dropped.
    pub fn recording(&self) -> Option<PathBuf> {
        self.home.as_ref().map(|home| home.path().join("recording"))
    }

    /// Takes the recording over, if the run failed.
    fn holding(mut self, recording: &Path) -> Result<Self> {
        if let Some(folder) = recording.parent().filter(|_| self.failure.is_some()) {
            self.home = Some(tempfile::tempdir_in(folder)?);
            self.recording().map(|place| std::fs::rename(recording, place)).transpose()?;
        }
        Ok(self)
    }
}

/// What all the runs of a search share.
pub struct Laboratory<'a> {
    pub options: &'a ModelOptions,
    pub scenario: Scenario,
    pub platform: PlatformKind,
    input: Input,
    /// Whether each file that has been mapped may hold an assertion.
    files: Mutex<BTreeMap<FileHash, bool>>,
    notices: Mutex<Vec<String>>,
}

/// What the runs of one job share.
pub struct Bench {
    /// Where each recording lies while it is looked at.
    pub path: PathBuf,
    pub start_up: StartUp,
    pub stock: Arc<Stock>,
}

struct Unattended<'a> {
    notices: &'a Mutex<Vec<String>>,
    deadline: Deadline,
    is_unwanted: &'a dyn Fn() -> bool,
    /// Those of a hang are always taken, since it is slow to make again.
    wants_stacks: bool,
    stacks: Vec<String>,
}

impl Supervisor for Unattended<'_> {
    fn notice(&mut self, text: &str) {
        let mut notices = self.notices.lock().expect("no run panics");
        if !notices.iter().any(|given| given == text) {
            notices.push(text.to_owned());
            terminal::warn(text);
        }
    }

    fn wants_to_stop(&mut self) -> bool {
        self.deadline.says_stop() || (self.is_unwanted)()
    }

    fn inspect(&mut self, ending: Ending, machine: &mut Recorder, threads: &[LiveThread]) {
        if ending == Ending::Hang || ending == Ending::Deadlock && self.wants_stacks {
            self.stacks = timeout::stacks(machine, threads);
        }
    }
}

/// Real time is never a verdict. It only ends a search whose run waits for input, or spends its time
/// in what has no ticks, such as filling memory.
fn real_time_limit(hang_after: Duration) -> Duration {
    hang_after.saturating_mul(30).saturating_add(Duration::from_secs(60))
}

impl<'a> Laboratory<'a> {
    pub fn new(options: &'a ModelOptions, scenario: Scenario) -> Result<Self> {
        let (platform, (input, files, notices)) = (options.platform.resolve()?, Default::default());
        Ok(Self { options, scenario, platform, input, files, notices })
    }

    /// Makes a run whose recording is to be kept, from nothing. It is recorded at `path` meanwhile.
    pub fn keep(&self, plan: Plan, path: &Path) -> Result<Trial> {
        self.run(plan, path, None, &|| false)?.holding(path)
    }

    /// Makes a run of the search. It is cut short, with an error, once it `is_unwanted`.
    pub fn try_plan(
        &self,
        plan: &Plan,
        bench: &Bench,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<Trial> {
        loop {
            let trial = self.run(plan.clone(), &bench.path, Some(bench), is_unwanted);
            let trial = trial.and_then(|trial| trial.holding(&bench.path));
            let _ = std::fs::remove_dir_all(&bench.path);
            if !bench.start_up.take_strayed() {
                return trial;
            }
        }
    }

    fn run(
        &self,
        plan: Plan,
        path: &Path,
        bench: Option<&Bench>,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<Trial> {
        let patience = self.scenario.hang_after.map(real_time_limit);
        let deadline = Deadline::after(patience);
        let input = SharedInput::new(&self.input, deadline);
        let scenario = Scenario { plan: plan.clone(), ..self.scenario.clone() };
        let simulation = hindsight_model_world::prepare(scenario, Rc::new(input))?;
        let (_, mut recorder) = create_recording(self.options, self.platform, Some(path))?;
        if let Some(Bench { start_up, stock, .. }) = bench {
            recorder.share(start_up);
            recorder.log_mut().use_stock(stock.clone());
        }
        let (notices, wants_stacks, stacks) = (&self.notices, bench.is_none(), Vec::new());
        let mut supervisor = Unattended { notices, deadline, is_unwanted, wants_stacks, stacks };
        let outcome = simulation.run(recorder, &mut supervisor)?;
        let failure = match outcome.ending {
            Ending::Finished(ExitStatus::Exited(0)) => None,
            Ending::Finished(ExitStatus::Exited(code)) => Some(Failure::Exit(code)),
            Ending::Finished(ExitStatus::Killed(signal)) => Some(Failure::Signal(signal)),
            Ending::Deadlock => Some(Failure::Deadlock),
            Ending::Hang => Some(Failure::Hang),
            Ending::Stopped if interrupt::signal().is_some() => bail!("the search was interrupted"),
            Ending::Stopped => bail!(
                "cannot judge seed {}: after {} of real time it has neither ended nor used up \
                 --timeout; is it waiting for standard input?",
                plan.seed,
                humantime::format_duration(patience.unwrap_or_default())
            ),
        };
        // A node that is gone is the likelier cause of whatever became of the program.
        let failure = outcome.node_exit.as_ref().map(|it| Failure::NodeExit(it.status)).or(failure);
        let (stacks, (victim, sites, assertion, home)) = (supervisor.stacks, Default::default());
        let mut trial = Trial { plan, outcome, failure, victim, sites, stacks, assertion, home };
        if !is_unwanted() {
            self.examine(&Recording::open(path)?, &mut trial)?;
        }
        Ok(trial)
    }

    /// A failed assertion counts before a crash, and that before the run's end, as likelier causes.
    fn examine(&self, recording: &Recording, trial: &mut Trial) -> Result<()> {
        let (index, mut asserting) = (recording.index()?, BTreeSet::new());
        for file in index.files().iter().filter(|file| file.first_name.is_some()) {
            asserting.extend(self.may_assert(recording, file.hash)?.then_some(file.hash));
        }
        if let Some(Crash { pid, signal }) = index.first_crash() {
            (trial.failure, trial.victim) = (Some(Failure::Signal(signal)), Some(pid));
        }
        if !asserting.is_empty() || index.runs_changeable_file() {
            let (platform, assertion_limit) = (self.platform, DEFAULT_ASSERTION_LIMIT);
            let options =
                ReplayOptions { platform, assertions: true, assertion_limit, checks: None };
            let mut replay = Replay::open(recording, options, Box::new(Silence))?;
            let catalog = Catalog::new(recording, None);
            let stop = &mut || Deadline::after(None).says_stop();
            if let ReplayOutcome::Failure(failure) = replay.resume(stop)? {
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
