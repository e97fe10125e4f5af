//! `hindsight explore`: tries runs until one fails.

mod finding;
mod keeping;
mod progress;

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hindsight_analysis::Shard;
use hindsight_analysis::json;
use hindsight_kernel::{LiveThread, Scenario};
use hindsight_search::{Explored, Frontend, Search, Settings, Trial};
use hindsight_vmm::Recorder;
use serde_json::Value;

use self::finding::{Finding, blank_report};
use self::progress::Progress;
use crate::arguments::ExploreArguments;
use crate::interrupt;
use crate::report::Output;
use crate::run::{scenario, streams};
use crate::status::Status;
use crate::{signal_exit, terminal, timeout, watchdog};

const SEEDS: u64 = 1000;
const SCHEDULES: u64 = 1_000_000;
/// A run that takes more virtual running time is a hang.
const HANG_AFTER: Duration = Duration::from_secs(60);

/// Gives a search this process's signals and standard streams.
struct Terminal;

impl Frontend for Terminal {
    fn is_interrupted(&self) -> bool {
        interrupt::signal().is_some()
    }

    fn read_input(&self, buf: &mut [u8], gives_up: &dyn Fn() -> bool) -> usize {
        streams::read_input(buf, gives_up)
    }

    fn warn(&self, text: &str) {
        terminal::warn(text);
    }

    fn describe_threads(&self, machine: &mut Recorder, threads: &[LiveThread]) -> Vec<String> {
        timeout::stacks(machine, threads)
    }
}

pub fn run(arguments: &ExploreArguments) -> Result<Status> {
    let ExploreArguments { output, report, model, .. } = arguments;
    if let Some(output) = output {
        // The search may take hours, and its result must not be lost then.
        ensure!(output.symlink_metadata().is_err(), "{} already exists", output.display());
        let tried = std::fs::create_dir(output).and_then(|()| std::fs::remove_dir(output));
        tried.with_context(|| format!("cannot create {}", output.display()))?;
    }
    let scratch = tempfile::Builder::new().prefix("hindsight-explore-").tempdir();
    let scratch = scratch.context("cannot make a temporary directory")?;
    let own_files = [output.as_deref(), report.as_deref(), Some(scratch.path())];
    let scenario = scenario(model, arguments.seed, &own_files)?;
    let hang_after = Some(model.timeout.unwrap_or(HANG_AFTER));
    let (scenario, platform) = (Scenario { hang_after, ..scenario }, model.platform.resolve()?);
    let jobs = arguments.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let report_file = report.as_deref().map(Output::afresh).transpose()?;
    let settings = Settings {
        scenario,
        platform,
        cpu: model.cpu.into(),
        jobs,
        scratch: scratch.path().into(),
    };
    let search = Search::new(settings, Arc::new(Terminal))?;

    let leftovers = scratch.path().to_owned();
    watchdog::before_giving_up(move || drop(std::fs::remove_dir_all(leftovers)));
    watchdog::start(None);
    interrupt::catch_signals();
    let status = explore(arguments, &search, report_file.as_ref());
    drop(scratch);
    report_file.iter().for_each(Output::remove_if_empty);
    interrupt::signal().map(signal_exit::die_of);
    status
}

fn explore(arguments: &ExploreArguments, search: &Search, file: Option<&Output>) -> Result<Status> {
    let (mut progress, runs) = (Progress::start(), arguments.runs.map(NonZero::get));
    let on_trial = &mut |trial: &Trial| progress.note(trial);
    let explored = match arguments.exhaustive {
        Some(most) => search.try_schedules(most, runs.unwrap_or(SCHEDULES), on_trial),
        None => {
            let shard = arguments.shard.map_or(Ok(Shard::WHOLE), |choice| choice.resolve())?;
            search.try_seeds(runs.unwrap_or(SEEDS), shard, on_trial)
        }
    };
    progress.clear();
    let Explored { runs, failing, is_exhausted: is_whole } = explored?;
    progress.runs = runs;
    let summary = progress.summary();
    let write = |mut report: Value, is_last| {
        report["runs"] = progress.runs.into();
        if arguments.exhaustive.is_some() {
            report["finished"] = is_whole.into();
        }
        file.map_or(Ok(()), |file| file.write(&json::text(report), is_last))
    };
    let Some(trial) = failing else {
        let coverage = arguments.exhaustive.map(|most| match is_whole {
            true => format!(
                "; the search finished: that is every schedule with up to {most} preemptions"
            ),
            false => "; the search did not finish: raise --runs to try the rest".into(),
        });
        terminal::say(format_args!("no failure in {summary}{}", coverage.unwrap_or_default()));
        for never in progress.sums.sometimes.iter().filter(|it| it.held == 0) {
            terminal::say(format_args!("never held: {}", never.name));
        }
        return write(blank_report(search, &progress.sums), true).map(|()| Status::Passed);
    };
    // Shrinking can take longer than the search did, and may never be allowed to finish.
    terminal::say(format_args!("found a failure after {summary}: seed {}", trial.plan.seed));
    let mut finding =
        Finding::secure(search, &arguments.model, trial, arguments.output.as_deref())?;
    // Trouble with the file is told at the end, if it lasts.
    let _ = write(finding.report(), false);
    match finding.refine() {
        Ok(()) => {}
        Err(_) if interrupt::signal().is_some() => terminal::say("interrupted while shrinking it"),
        Err(error) => terminal::say_error(&error),
    }
    finding.tell();
    write(finding.report(), true).unwrap_or_else(|error| terminal::say_error(&error));
    Ok(Status::Failed)
}
