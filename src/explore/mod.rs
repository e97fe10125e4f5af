//! `hindsight explore`: tries runs until one fails.

mod exhaustive;
mod finding;
mod input;
mod keeping;
mod pool;
mod progress;
mod shrink;
mod trial;

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hindsight_kernel::{Plan, Scenario};
use hindsight_replay_log::Stock;
use serde_json::Value;

use self::finding::{Finding, blank_report};
use self::pool::Pool;
use self::progress::Progress;
use self::trial::{Laboratory, Trial};
use crate::arguments::ExploreArguments;
use crate::interrupt;
use crate::report::Output;
use crate::run::scenario;
use crate::status::Status;
use crate::{json, signal_exit, terminal, watchdog};

const SEEDS: u64 = 1000;
const SCHEDULES: u64 = 1_000_000;
/// A run that takes more virtual running time is a hang.
const HANG_AFTER: Duration = Duration::from_secs(60);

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
    let laboratory = Laboratory::new(model, Scenario { hang_after, ..scenario })?;
    let jobs = arguments.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let report_file = report.as_deref().map(Output::afresh).transpose()?;
    let stock = Arc::new(Stock::create(&scratch.path().join("files"))?);

    let leftovers = scratch.path().to_owned();
    watchdog::before_giving_up(move || drop(std::fs::remove_dir_all(leftovers)));
    watchdog::start(None);
    interrupt::catch_signals();
    let pool = Pool { laboratory, jobs, scratch: scratch.path(), stock };
    let status = explore(arguments, &pool, report_file.as_ref());
    drop(scratch);
    report_file.iter().for_each(Output::remove_if_empty);
    interrupt::signal().map(signal_exit::die_of);
    status
}

fn explore(arguments: &ExploreArguments, pool: &Pool, file: Option<&Output>) -> Result<Status> {
    let (mut progress, runs) = (Progress::start(), arguments.runs.map(NonZero::get));
    let found = match arguments.exhaustive {
        Some(most) => exhaustive::search(pool, most, runs.unwrap_or(SCHEDULES), &mut progress),
        None => try_seeds(arguments, pool, &mut progress).map(|found| found.ok_or(false)),
    };
    progress.clear();
    let (found, summary) = (found?, progress.summary());
    let is_whole = matches!(found, Err(true));
    let write = |mut report: Value, is_last| {
        report["runs"] = progress.runs.into();
        if arguments.exhaustive.is_some() {
            report["finished"] = is_whole.into();
        }
        file.map_or(Ok(()), |file| file.write(&json::text(report), is_last))
    };
    let Ok(trial) = found else {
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
        return write(blank_report(pool, &progress.sums), true).map(|()| Status::Passed);
    };
    // Shrinking can take longer than the search did, and may never be allowed to finish.
    terminal::say(format_args!("found a failure after {summary}: seed {}", trial.plan.seed));
    let mut finding = Finding::secure(pool, trial, arguments.output.as_deref())?;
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

fn try_seeds(
    arguments: &ExploreArguments,
    pool: &Pool,
    progress: &mut Progress,
) -> Result<Option<Trial>> {
    let shard = arguments.shard.map(|choice| choice.resolve()).transpose()?;
    let (shard, shards) = shard.map_or((1, 1), |shard| (shard.index, shard.count));
    let count =
        arguments.runs.map_or(SEEDS, NonZero::get).saturating_sub(shard - 1).div_ceil(shards);
    let plan = |number: u64| {
        let seed = arguments.seed.wrapping_add(shard - 1 + number * shards);
        Plan { seed, ..pool.laboratory.scenario.plan.clone() }
    };
    let found = pool.find(count, plan, |_, trial| progress.note(trial))?;
    progress.runs = found.as_ref().map_or(count, |(number, _)| number + 1);
    Ok(found.map(|(_, trial)| trial))
}
