//! `hindsight explore`: tries runs until one fails.

mod exhaustive;
mod finding;
mod input;
mod pool;
mod progress;
mod shrink;
mod trial;

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hindsight_kernel::Plan;
use hindsight_replay_log::Stock;
use serde_json::{Value, json};

use self::pool::Pool;
use self::progress::Progress;
use self::trial::{Laboratory, Trial};
use crate::arguments::ExploreArguments;
use crate::interrupt;
use crate::report::{Output, Report};
use crate::run::scenario;
use crate::status::Status;
use crate::{json, signal_exit, terminal};

const SEEDS: u64 = 1000;
const SCHEDULES: u64 = 1_000_000;
/// A run that takes longer is a hang.
const TIME_LIMIT: Duration = Duration::from_secs(60);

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
    let laboratory = Laboratory::new(model, scenario, model.timeout.unwrap_or(TIME_LIMIT))?;
    let jobs = arguments.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let report_file = report.as_deref().map(Output::afresh).transpose()?;
    let stock = Arc::new(Stock::create(&scratch.path().join("files"))?);

    interrupt::catch_signals();
    let explored = explore(arguments, &Pool { laboratory, jobs, scratch: scratch.path(), stock });
    drop(scratch);
    if let (Err(_), Some(path)) = (&explored, report.as_ref().filter(|path| path.is_file())) {
        let _ = std::fs::remove_file(path);
    }
    if let Some(signal) = interrupt::signal() {
        signal_exit::die_of(signal);
    }
    let report = explored?;
    if let Some(file) = &report_file {
        file.write(&json::text(report.clone()), true)?;
    }
    Ok(if report["result"] == "passed" { Status::Passed } else { Status::Failed })
}

/// Gives the report.
fn explore(arguments: &ExploreArguments, pool: &Pool) -> Result<Value> {
    let (mut progress, runs) = (Progress::start(), arguments.runs.map(NonZero::get));
    let found = match arguments.exhaustive {
        Some(most) => exhaustive::search(pool, most, runs.unwrap_or(SCHEDULES), &mut progress),
        None => try_seeds(arguments, pool, &mut progress).map(|found| found.ok_or(false)),
    };
    progress.clear();
    let (found, summary) = (found?, progress.summary());
    let is_whole = matches!(found, Err(true));
    let mut report = match found {
        Ok(trial) => {
            let before = trial.decisions().len();
            terminal::say(format_args!("found a failure after {summary}"));
            let trial = shrink::shrink(pool, trial)?;
            if let after = trial.decisions().len()
                && after < before
            {
                terminal::say(format_args!(
                    "shrank its faults and preemptions from {before} to {after}"
                ));
            }
            finding::hand_over(pool, &trial, arguments.output.as_deref())?
        }
        Err(_) => {
            let coverage = arguments.exhaustive.map(|most| match is_whole {
                true => format!(
                    "; the search finished: that is every schedule with up to {most} preemptions"
                ),
                false => "; the search did not finish: raise --runs to try the rest".into(),
            });
            terminal::say(format_args!("no failure in {summary}{}", coverage.unwrap_or_default()));
            let Report { assertions, sometimes, sites, .. } = &progress.sums;
            for never in sometimes.iter().filter(|it| it.held == 0) {
                terminal::say(format_args!("never held: {}", never.name));
            }
            json!({
                "result": "passed",
                "platform": pool.laboratory.platform.name(),
                "digest": null,
                "complete": true,
                "assertions": assertions,
                "sometimes": sometimes,
                "failures": [],
                "sites": sites,
            })
        }
    };
    report["runs"] = progress.runs.into();
    if arguments.exhaustive.is_some() {
        report["finished"] = is_whole.into();
    }
    Ok(report)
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
