//! One run of a search, and whether it failed.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use hindsight_kernel::{Ending, LiveThread, Outcome, Plan, Scenario, Simulation, Supervisor};
use hindsight_replay_log::{Content, Effect, FileHash, Recording, Stock};
use hindsight_vmm::{
    DEFAULT_ASSERTION_LIMIT, ExitStatus, Pause, Pid, PlatformKind, Recorder, Replay, ReplayOptions,
    Resume, Silence, StartUp, UserAddr, may_hold_site,
};

use super::input::{Input, SharedInput};
use crate::arguments::ModelOptions;
use crate::catalog::Catalog;
use crate::crash::Crash;
use crate::interrupt::Deadline;
use crate::report::Site;
use crate::run::create_recording;
use crate::{terminal, timeout};

/// Two runs that fail alike have equal ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Assertion(UserAddr),
    Exit(u8),
    Signal(u8),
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
}

/// What all the runs of a search share.
pub struct Laboratory<'a> {
    pub options: &'a ModelOptions,
    pub scenario: Scenario,
    pub platform: PlatformKind,
    pub time_limit: Duration,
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
    stacks: Option<Vec<String>>,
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

    fn inspect(&mut self, _ending: Ending, machine: &mut Recorder, threads: &[LiveThread]) {
        self.stacks.iter_mut().for_each(|stacks| *stacks = timeout::stacks(machine, threads));
    }
}

impl<'a> Laboratory<'a> {
    pub fn new(
        options: &'a ModelOptions,
        scenario: Scenario,
        time_limit: Duration,
    ) -> Result<Self> {
        let (platform, (input, files, notices)) = (options.platform.resolve()?, Default::default());
        Ok(Self { options, scenario, platform, time_limit, input, files, notices })
    }

    /// Makes a run whose recording is to be kept, from nothing.
    pub fn keep(&self, plan: Plan, path: &Path) -> Result<Trial> {
        self.run(plan, path, None, &|| false)
    }

    /// Makes a run of the search. It is cut short, as a hang, once it `is_unwanted`.
    pub fn try_plan(
        &self,
        plan: &Plan,
        bench: &Bench,
        is_unwanted: &dyn Fn() -> bool,
    ) -> Result<Trial> {
        loop {
            let trial = self.run(plan.clone(), &bench.path, Some(bench), is_unwanted);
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
        let deadline = Deadline::after(Some(self.time_limit));
        let input = SharedInput::new(&self.input, deadline);
        let scenario = Scenario { plan: plan.clone(), ..self.scenario.clone() };
        let simulation = Simulation::prepare(scenario, Rc::new(input))?;
        let (_, mut recorder) = create_recording(self.options, self.platform, Some(path))?;
        if let Some(Bench { start_up, stock, .. }) = bench {
            recorder.share(start_up);
            recorder.log_mut().use_stock(stock.clone());
        }
        let stacks = bench.is_none().then(Vec::new);
        let mut supervisor = Unattended { notices: &self.notices, deadline, is_unwanted, stacks };
        let outcome = simulation.run(recorder, &mut supervisor)?;
        let failure = match outcome.ending {
            Ending::Finished(ExitStatus::Exited(0)) => None,
            Ending::Finished(ExitStatus::Exited(code)) => Some(Failure::Exit(code)),
            Ending::Finished(ExitStatus::Killed(signal)) => Some(Failure::Signal(signal)),
            Ending::Deadlock => Some(Failure::Deadlock),
            Ending::Stopped => Some(Failure::Hang),
        };
        let stacks = supervisor.stacks.unwrap_or_default();
        let mut trial = Trial { plan, outcome, failure, victim: None, sites: Vec::new(), stacks };
        if !is_unwanted() {
            self.examine(&Recording::open(path)?, &mut trial)?;
        }
        Ok(trial)
    }

    /// A failed assertion counts before a crash, and that before the run's end, as likelier causes.
    fn examine(&self, recording: &Recording, trial: &mut Trial) -> Result<()> {
        let mut asserting = BTreeSet::new();
        for event in recording.events()? {
            for effect in event?.effects {
                if let Effect::CreateObject { content: Content::Fixed(hash), .. } = effect {
                    asserting.extend(self.may_assert(recording, hash)?.then_some(hash));
                } else if let (Some(Crash { pid, signal }), None) =
                    (Crash::of(&effect), trial.victim)
                {
                    (trial.failure, trial.victim) = (Some(Failure::Signal(signal)), Some(pid));
                }
            }
        }
        if !asserting.is_empty() {
            let (platform, assertion_limit) = (self.platform, DEFAULT_ASSERTION_LIMIT);
            let options =
                ReplayOptions { platform, assertions: true, assertion_limit, checks: None };
            let mut replay = Replay::open(recording, options, Box::new(Silence))?;
            loop {
                match replay.resume(Resume::Continue, &mut || Deadline::after(None).says_stop())? {
                    Pause::Failure(failure) => {
                        trial.failure = Some(Failure::Assertion(failure.site))
                    }
                    Pause::End | Pause::Interrupted => {}
                    _ => continue,
                }
                break;
            }
            let catalog = Catalog::new(recording, None);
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
