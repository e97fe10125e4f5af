//! `hindsight run`.

mod comparison;
mod scenario;
pub mod streams;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hindsight_analysis::json;
use hindsight_analysis::report::Site;
use hindsight_kernel::{Ending, Heartbeat, LiveThread, NodeExit, Outcome, Supervisor};
use hindsight_replay_log::{LogError, Recording, Story};
use hindsight_search::Properties;
use hindsight_vmm::{ExitStatus, PlatformKind, Recorder, VirtualCpu, VmmError};
use serde_json::{Value, json};

pub use self::scenario::{scenario, varied_file};
use self::streams::RealStreams;
use crate::arguments::{Decisions, ModelOptions, RunArguments, describe_aims};
use crate::interrupt::{self, Deadline};
use crate::report::Output;
use crate::{data_directory, record, story, terminal, text, timeout, watchdog};

pub fn run(arguments: &RunArguments) -> ExitCode {
    record::exit_code(simulate(arguments))
}

fn simulate(arguments: &RunArguments) -> Result<ExitStatus> {
    let RunArguments { seed, output, only, schedule, hang_after, report, model, compare, .. } =
        arguments;
    let own_files = [output, report, compare].map(Option::as_deref).into_iter();
    let own_files = own_files.chain(arguments.hide.iter().map(|it| Some(it.as_path())));
    let mut scenario = scenario(model, *seed, &Vec::from_iter(own_files))?;
    scenario.plan.aims.extend(arguments.preempt_at.iter().flat_map(|it| &it.0));
    scenario.plan.choices.extend(arguments.choose.iter().copied());
    scenario.plan.branches.extend(arguments.branch.iter().copied());
    if let [path, file] = &arguments.input[..] {
        let bytes = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
        (scenario.varied_file, scenario.plan.input) =
            (Some(varied_file(path)?), Some(bytes.into()));
    }
    if let Some(Decisions(only)) = only {
        let faults = only.iter().filter_map(|decision| decision.fault);
        if let Some(fault) = faults.into_iter().find(|fault| !model.faults.contains(fault)) {
            bail!("--only names the fault {}, which is not among --faults", fault.name());
        }
        scenario.plan.only = Some(only.iter().copied().collect());
    }
    scenario.plan.script.clone_from(schedule);
    scenario.hang_after = *hang_after;
    let deadline = Deadline::after(model.timeout);
    watchdog::start(model.timeout);
    let streams = Rc::new(RealStreams::new(deadline));
    let simulation = hindsight_model_world::prepare(scenario, streams.clone())?;
    let (path, recorder) = create_recording(model, model.platform.resolve()?, output.as_deref())?;
    let report = report.as_deref().map(Output::afresh).transpose();
    let report = report.inspect_err(|_| drop(fs::remove_dir_all(&path)))?;
    if output.is_none() {
        terminal::say(format_args!("recording to {}", path.display()));
    }

    watchdog::look_after(path.clone());
    interrupt::catch_signals();
    let outcome = simulation.run(recorder, &mut Attended { deadline, limit: model.timeout })?;
    let story = story::read(&path)?;
    if !outcome.faults.is_empty() {
        terminal::say(format_args!("the faults of seed {seed}:"));
        terminal::say_lines(story::fault_lines(&story));
    }
    outcome.node_exit.iter().for_each(|exit| terminal::warn(describe_node_exit(exit)));
    let property = Properties::of(&outcome)?.failure;
    property.iter().for_each(|it| terminal::say(describe_property(it)));
    data_directory::share_files(&path);
    let is_asked_for = report.is_some() || arguments.expect_digest.is_some();
    let digest = is_asked_for.then(|| digest_of(&path)).transpose()?.flatten();
    if let Some(file) = report {
        file.write(&json::text(describe(*seed, &outcome, &story, digest.as_deref(), &path)), true)?;
    }
    terminal::check_output(streams.stdout_error.take().map_or(Ok(()), Err))?;
    if let Some(expected) =
        arguments.expect_digest.as_ref().filter(|_| outcome.ending != Ending::Stopped)
    {
        comparison::check(&path, &digest.unwrap_or_default(), expected, compare.as_deref())?;
    }
    Ok(match (outcome.ending, interrupt::signal()) {
        (Ending::Finished(ExitStatus::Exited(0)), _) if property.is_some() => ExitStatus::Exited(1),
        (Ending::Finished(status), _) => status,
        (Ending::Stopped, Some(signal)) => ExitStatus::Killed(signal),
        (Ending::Stopped | Ending::Deadlock | Ending::Hang, _) => {
            ExitStatus::Exited(record::TIMED_OUT)
        }
    })
}

pub fn describe_property((site, message): &(Site, String)) -> String {
    let place = site.file.as_ref().zip(site.line).map(|(file, line)| format!(" at {file}:{line}"));
    format!("an SDK's assertion is false{}: {message}", place.unwrap_or_default())
}

/// As a report lists them.
pub fn preemptions(outcome: &Outcome) -> Value {
    let aims = outcome.aims.iter().map(|&it| format!("at:{}", describe_aims(&[it])));
    outcome.preemptions.iter().map(ToString::to_string).chain(aims).collect()
}

/// That of a complete recording.
pub fn digest_of(path: &Path) -> Result<Option<String>> {
    let mut events = Recording::open(path)?.events()?;
    events.by_ref().try_for_each(|event| event.map(|_| Heartbeat::beat()))?;
    Ok(events.trailer().map(|trailer| trailer.digest.to_string()))
}

pub fn describe_node_exit(exit: &NodeExit) -> String {
    format!("node {} {}", exit.node, text::ending(exit.status))
}

/// Without a path, it is made in the data directory.
fn create_recording(
    options: &ModelOptions,
    platform: PlatformKind,
    path: Option<&Path>,
) -> Result<(PathBuf, Recorder)> {
    loop {
        let next = || data_directory::next_recording(&options.command[0]);
        let chosen = path.map_or_else(next, |path| Ok(path.to_owned()))?;
        match Recorder::create(
            &chosen,
            &options.command,
            platform,
            VirtualCpu::new(options.cpu.into()),
        ) {
            // Another recorder took the name.
            Err(VmmError::Log(LogError::Exists { .. })) if path.is_none() => {}
            created => return Ok((chosen, created?)),
        }
    }
}

/// Tells the user what happens.
struct Attended {
    deadline: Deadline,
    limit: Option<Duration>,
}

impl Supervisor for Attended {
    fn notice(&mut self, text: &str) {
        terminal::warn(text);
    }

    fn wants_to_stop(&mut self) -> bool {
        self.deadline.says_stop()
    }

    fn inspect(&mut self, ending: Ending, machine: &mut Recorder, threads: &[LiveThread]) {
        if ending == Ending::Deadlock {
            terminal::say("deadlock: every thread waits, and nothing can wake one");
            terminal::say_lines(timeout::stacks(machine, threads));
        } else if ending == Ending::Hang {
            terminal::say("hang: the run has not ended within --hang-after");
            terminal::say_lines(timeout::stacks(machine, threads));
        } else if let (Some(limit), None) = (self.limit, interrupt::signal()) {
            timeout::report(limit, machine, threads);
        }
    }

    fn wants_details(&self, _: Ending) -> bool {
        true
    }
}

fn describe(
    seed: u64,
    outcome: &Outcome,
    story: &Story,
    digest: Option<&str>,
    path: &Path,
) -> Value {
    let (result, exit_status, signal) = match outcome.ending {
        Ending::Finished(ExitStatus::Exited(code)) => ("exit", Some(code), None),
        Ending::Finished(ExitStatus::Killed(signal)) => ("signal", None, Some(signal)),
        Ending::Deadlock => ("deadlock", None, None),
        Ending::Stopped if interrupt::signal().is_some() => ("interrupted", None, None),
        Ending::Stopped | Ending::Hang => ("hang", None, None),
    };
    json!({
        "result": result,
        "exit_status": exit_status,
        "signal": signal,
        "seed": seed,
        "digest": digest,
        "seconds": outcome.elapsed.as_secs_f64(),
        "faults": story::faults_json(story),
        "preemptions": preemptions(outcome),
        "recording": path.to_string_lossy(),
    })
}
