//! Hands a failing run over: its recording, its report, and the command that makes it again.

use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hindsight_analysis::report::{FailureKind, Report};
use hindsight_kernel::{Ending, Plan};
use hindsight_replay_log::Story;
use hindsight_search::{Failure, Search, Trial};
use hindsight_vmm::ExitStatus;
use serde_json::{Value, json};

use super::keeping;
use super::progress::Progress;
use super::{replay, reproduce};
use crate::arguments::ExploreArguments;
use crate::run::{self, describe_node_exit};
use crate::text::{self, shell_word};
use crate::{data_directory, interrupt, story, terminal};

/// A failing run whose recording has been kept.
pub struct Finding<'a> {
    search: &'a Search,
    arguments: &'a ExploreArguments,
    trial: Trial,
    failure: Failure,
    path: PathBuf,
    story: Story,
    digest: String,
    /// The report of its replay, once it has had one.
    replayed: Option<Value>,
}

impl<'a> Finding<'a> {
    /// Keeps the run as it is. This runs no guest, so a signal does not stop it.
    pub fn secure(
        search: &'a Search,
        arguments: &'a ExploreArguments,
        trial: Trial,
        output: Option<&Path>,
    ) -> Result<Self> {
        let (failure, recording) =
            trial.failure.zip(trial.recording()).context("the run did not fail")?;
        let story = story::read(&recording)?;
        let digest = prepare(search, &trial, &recording)?;
        let path = loop {
            let next = || data_directory::next_recording(&arguments.model.command[0]);
            let path = output.map_or_else(next, |path| Ok(path.to_owned()))?;
            match keeping::keep(&recording, &path) {
                // Another recorder took the name.
                Err(error) if error.kind() == ErrorKind::AlreadyExists && output.is_none() => {}
                kept => break kept.with_context(|| cannot_keep(&path)).map(|()| path)?,
            }
        };
        terminal::say(format_args!("its recording is {}", path.display()));
        Ok(Self { search, arguments, trial, failure, path, story, digest, replayed: None })
    }

    /// Shrinks the run and replays it. After an error it is still a finding, shrunk or not.
    pub fn refine(&mut self, page: Option<&Path>) -> Result<()> {
        let mut progress = Progress::start("shrinking: ");
        let smaller = self.search.shrink(&self.trial, &mut |trial| progress.note(trial));
        progress.clear();
        let smaller = smaller?;
        ensure!(interrupt::signal().is_none(), "the search was interrupted");
        if self.trial.outcome.ending != Ending::Hang {
            self.make_again(smaller.as_ref().unwrap_or(&self.trial).plan.clone())?;
        }
        let verdict =
            (!is_found_by_replay(self.failure)).then(|| describe(self.failure, &self.trial).1);
        // This shows the program's output, and all that is known about a failed assertion.
        self.replayed =
            Some(replay::show(self.search, self.arguments, &self.path, verdict.as_deref(), page)?);
        Ok(())
    }

    /// The run that is kept in the end is made as `reproduce` makes it, from nothing.
    fn make_again(&mut self, plan: Plan) -> Result<()> {
        let trial = self.search.run_afresh(plan)?;
        let recording = trial.recording().filter(|_| trial.failure == Some(self.failure)).context(
            "the run did not fail in the same way again: have the files that it reads changed?",
        )?;
        let story = story::read(&recording)?;
        let digest = prepare(self.search, &trial, &recording)?;
        keeping::replace(&recording, &self.path).with_context(|| cannot_keep(&self.path))?;
        let [before, after] =
            [&self.trial, &trial].map(|it| it.decisions().len() + it.outcome.aims.len());
        if after < before {
            terminal::say(format_args!(
                "shrank its faults and preemptions from {before} to {after}"
            ));
        }
        (self.trial, self.story, self.digest) = (trial, story, digest);
        Ok(())
    }

    pub fn tell(&self) {
        let Self { trial, path, story, .. } = self;
        let (_, summary) = describe(self.failure, trial);
        terminal::say(format_args!("seed {} fails: {summary}", trial.plan.seed));
        terminal::say_lines(trial.stacks.iter().cloned().chain(story::fault_lines(story)));
        let (kept, reproduce) = (shell_word(path.as_os_str().as_bytes()), self.reproduce());
        let input = self
            .input()
            .map(|it| format!("  input      {}", shell_word(it.as_os_str().as_bytes())));
        terminal::say_lines(
            [format!("  kept       {kept}")]
                .into_iter()
                .chain(input)
                .chain([format!("  reproduce  {reproduce}")]),
        );
    }

    pub fn report(&self) -> Value {
        let Self { trial, path, story, .. } = self;
        let mut sums = Report::default();
        sums.add_sites(trial.sites.iter().cloned());
        let mut report = self.replayed.clone().unwrap_or_else(|| blank_report(self.search, &sums));
        if report["failures"] == json!([]) || !is_found_by_replay(self.failure) {
            let (mut entry, summary) = describe(self.failure, trial);
            // A failure has the same fields whatever its kind.
            let fields = entry.as_object_mut().expect("it has a kind");
            fields.insert("count".into(), 1.into());
            fields.entry("message").or_insert(summary.into());
            for name in ["file", "line", "expression", "moment", "time", "pid", "tid"] {
                fields.entry(name).or_insert(Value::Null);
            }
            for name in ["backtrace", "blame"] {
                fields.entry(name).or_insert(json!([]));
            }
            report["failures"] = json!([entry]);
        }
        report["result"] = "failed".into();
        report["seed"] = trial.plan.seed.into();
        report["faults"] = story::faults_json(story);
        report["preemptions"] = run::preemptions(&trial.outcome);
        report["input"] = self.input().map(|it| it.to_string_lossy().into_owned()).into();
        report["recording"] = path.to_string_lossy().into();
        report["reproduce"] = self.reproduce().into();
        for name in ["seed", "recording", "reproduce"] {
            report["failures"][0][name] = report[name].clone();
        }
        report
    }

    fn input(&self) -> Option<PathBuf> {
        reproduce::varied_input(&self.search.settings().scenario, &self.trial, &self.path)
    }

    fn reproduce(&self) -> String {
        reproduce::command(
            self.arguments,
            &self.search.settings().scenario,
            &self.trial,
            (&self.path, &self.digest),
        )
    }
}

/// Adds the inputs to a recording that is about to be kept, and gives its digest.
fn prepare(search: &Search, trial: &Trial, recording: &Path) -> Result<String> {
    reproduce::keep_inputs(&search.settings().scenario, trial, recording)
        .context("cannot keep the run's input")?;
    run::digest_of(recording)?.context("the run's recording is incomplete")
}

fn is_found_by_replay(failure: Failure) -> bool {
    matches!(failure, Failure::Assertion(_) | Failure::Finding(_))
}

fn cannot_keep(path: &Path) -> String {
    format!("cannot keep the run as {}", path.display())
}

/// A report with no failure, and with the assertions' counts from `sums`.
pub fn blank_report(search: &Search, sums: &Report) -> Value {
    json!({
        "result": "passed",
        "platform": search.settings().platform.name(),
        "digest": null,
        "complete": true,
        "assertions": sums.assertions,
        "sometimes": sums.sometimes,
        "failures": [],
        "sites": sums.sites,
    })
}

fn describe(failure: Failure, trial: &Trial) -> (Value, String) {
    match failure {
        Failure::Assertion(_) => {
            let entry = trial.assertion.as_ref().map_or(json!({}), |(failure, site)| {
                json!({
                    "kind": FailureKind::from(failure.kind),
                    "site": site.id,
                    "file": site.file,
                    "line": site.line,
                    "expression": site.expression,
                    "message": String::from_utf8_lossy(&failure.message),
                })
            });
            (entry, "an assertion does not hold".into())
        }
        Failure::Property(_) => {
            let property @ (site, message) =
                trial.property.as_ref().expect("the failure was made from it");
            let entry = json!({
                "kind": FailureKind::False,
                "site": site.id,
                "file": site.file,
                "line": site.line,
                "expression": site.expression,
                "message": message,
            });
            (entry, run::describe_property(property))
        }
        Failure::Finding(_) => {
            let finding = trial.finding.as_ref().expect("the failure was made from it");
            (json!(finding), finding.message.clone())
        }
        Failure::NodeExit(status) => {
            let exit = trial.outcome.node_exit.as_ref().expect("the failure was made from it");
            let (exit_status, signal) = text::code_and_signal(Some(status));
            let entry = json!({
                "kind": "node-exit",
                "node": exit.node,
                "exit_status": exit_status,
                "signal": signal,
                "pid": exit.pid.map(|pid| pid.0),
            });
            (entry, describe_node_exit(exit))
        }
        Failure::Exit(code) => (
            json!({ "kind": "exit", "exit_status": code }),
            format!("the program {}", text::ending(ExitStatus::Exited(code))),
        ),
        Failure::Signal(signal) => {
            let who = trial.victim.map_or("the program".into(), |pid| format!("process {pid}"));
            let entry =
                json!({ "kind": "signal", "signal": signal, "pid": trial.victim.map(|pid| pid.0) });
            (entry, format!("{who} {}", text::ending(ExitStatus::Killed(signal))))
        }
        Failure::Deadlock => (
            json!({ "kind": "deadlock", "threads": trial.stacks }),
            "deadlock: every thread waits, and nothing can wake one".into(),
        ),
        Failure::Hang => {
            (json!({ "kind": "hang", "threads": trial.stacks }), "it did not end in time".into())
        }
    }
}
