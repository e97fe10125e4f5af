//! `hindsight explore`: tries runs until one fails.

mod finding;
mod keeping;
mod progress;
mod replay;
mod reproduce;

use std::io::Read;
use std::num::NonZero;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use hindsight_analysis::Shard;
use hindsight_analysis::json;
use hindsight_analysis::report::Counts;
use hindsight_kernel::{LiveThread, Scenario};
use hindsight_search::{Explored, Frontend, Search, SearchError, Settings, Trial};
use hindsight_vmm::Recorder;
use serde_json::Value;

use self::finding::{Finding, blank_report};
use self::progress::Progress;
use crate::arguments::ExploreArguments;
use crate::interrupt;
use crate::report::{Output, page};
use crate::run::{scenario, streams, varied_file};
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
    let ExploreArguments { output, report, html, model, .. } = arguments;
    if let Some(output) = output {
        // The search may take hours, and its result must not be lost then.
        ensure!(output.symlink_metadata().is_err(), "{} already exists", output.display());
        let tried = std::fs::create_dir(output).and_then(|()| std::fs::remove_dir(output));
        tried.with_context(|| format!("cannot create {}", output.display()))?;
    }
    let scratch = tempfile::Builder::new().prefix("hindsight-explore-").tempdir();
    let scratch = scratch.context("cannot make a temporary directory")?;
    let own_files = [output.as_deref(), report.as_deref(), html.as_deref(), Some(scratch.path())];
    let mut scenario = scenario(model, arguments.seed, &own_files)?;
    let varied = arguments.vary_input.as_deref().map(|path| vary(&mut scenario, path));
    let (varies_stdin, detection) =
        (varied.transpose()?.unwrap_or(false), arguments.detectors.detection()?);
    let hang_after = Some(model.timeout.unwrap_or(HANG_AFTER));
    let (scenario, platform) = (Scenario { hang_after, ..scenario }, model.platform.resolve()?);
    let jobs = arguments.jobs.or(std::thread::available_parallelism().ok()).map_or(1, NonZero::get);
    let report_file = report.as_deref().map(Output::afresh).transpose()?;
    let page = html.as_deref().map(Output::afresh).transpose()?;
    let settings = Settings {
        scenario,
        platform,
        cpu: model.cpu.into(),
        jobs,
        scratch: scratch.path().into(),
        varies_stdin,
        detection,
        deadline: arguments.time_limit.and_then(|limit| Instant::now().checked_add(limit)),
    };
    let search = Search::new(settings, Arc::new(Terminal))?;

    let leftovers = scratch.path().to_owned();
    watchdog::before_giving_up(move || drop(std::fs::remove_dir_all(leftovers)));
    watchdog::start(None);
    interrupt::catch_signals();
    let status = explore(arguments, &search, report_file.as_ref(), page.as_ref());
    drop(scratch);
    report_file.iter().chain(&page).for_each(Output::remove_if_empty);
    interrupt::signal().map(signal_exit::die_of);
    status
}

/// Has the search start from the input's present bytes. Says whether it is the standard input.
fn vary(scenario: &mut Scenario, path: &Path) -> Result<bool> {
    let mut bytes = Vec::new();
    let is_named = ["-", "/dev/stdin"].iter().any(|it| path == Path::new(it));
    if !is_named {
        let file = scenario.varied_file.insert(varied_file(path)?);
        bytes = std::fs::read(file).with_context(|| format!("cannot read {}", path.display()))?;
    } else if !std::io::IsTerminal::is_terminal(&std::io::stdin()) {
        std::io::stdin().read_to_end(&mut bytes).context("cannot read the standard input")?;
    }
    scenario.plan.input = Some(bytes.into());
    let stdin = rustix::fs::fstat(std::io::stdin()).map(|it| (it.st_dev, it.st_ino));
    Ok(is_named || path.metadata().is_ok_and(|it| stdin == Ok((it.dev(), it.ino()))))
}

fn explore(
    arguments: &ExploreArguments,
    search: &Search,
    file: Option<&Output>,
    page: Option<&Output>,
) -> Result<Status> {
    let (mut progress, runs) = (Progress::start(""), arguments.runs.map(NonZero::get));
    let runs = runs.or(arguments.time_limit.map(|_| u64::MAX / 2));
    let shard = arguments.shard.map_or(Ok(Shard::WHOLE), |choice| choice.resolve())?;
    let mut seeds = search.seeds(runs.unwrap_or(SEEDS), shard, !arguments.unguided);
    let (mut known, mut reports) = (Vec::new(), Vec::new());
    loop {
        let on_trial = &mut |trial: &Trial| progress.note(trial);
        let explored = match arguments.exhaustive {
            Some(most) => search.try_schedules(most, runs.unwrap_or(SCHEDULES), on_trial),
            None => seeds.next_failure(&known, on_trial),
        };
        progress.clear();
        let Explored { runs, failing, is_exhausted } = match explored {
            Err(SearchError::OutOfTime) if progress.runs != 0 => {
                Explored { runs: progress.runs, failing: None, is_exhausted: false }
            }
            explored => explored?,
        };
        progress.runs = runs;
        let write = |reports: &[Value], is_last| {
            let mut report =
                reports.first().cloned().unwrap_or_else(|| blank_report(search, &progress.sums));
            if reports.len() > 1 {
                report["failures"] = reports.iter().map(|it| it["failures"][0].clone()).collect();
            }
            report["runs"] = runs.into();
            if arguments.exhaustive.is_some() {
                report["finished"] = is_exhausted.into();
            }
            file.map_or(Ok(()), |file| file.write(&json::text(report), is_last))
        };
        let Some(trial) = failing else {
            let lines = conclusion(arguments, &progress, reports.len(), is_exhausted);
            lines.iter().for_each(terminal::say);
            if let Some(page) = page.filter(|_| reports.is_empty()) {
                page.write(
                    &page::of_a_search(&arguments.model.command, &progress.sums, &lines),
                    true,
                )?;
            }
            return write(&reports, true)
                .map(|()| if reports.is_empty() { Status::Passed } else { Status::Failed });
        };
        // Shrinking can take longer than the search did, and may never be allowed to finish.
        terminal::say(format_args!(
            "found a failure after {}: seed {}",
            progress.summary(),
            trial.plan.seed
        ));
        known.extend(trial.failure);
        let mut finding = Finding::secure(
            search,
            arguments,
            trial,
            arguments.output.as_deref().filter(|_| reports.is_empty()),
        )?;
        // Trouble with the file is told at the end, if it lasts.
        let _ = write(&[&reports[..], &[finding.report()]].concat(), false);
        match finding.refine(arguments.html.as_deref().filter(|_| reports.is_empty())) {
            Ok(()) => {}
            Err(_) if interrupt::signal().is_some() => {
                terminal::say("interrupted while shrinking it")
            }
            Err(error) => terminal::say_error(&error),
        }
        finding.tell();
        reports.push(finding.report());
        let is_last = !arguments.keep_going || interrupt::signal().is_some();
        write(&reports, is_last).unwrap_or_else(|error| terminal::say_error(&error));
        if is_last {
            return Ok(Status::Failed);
        }
    }
}

fn conclusion(
    arguments: &ExploreArguments,
    progress: &Progress,
    failures: usize,
    is_exhausted: bool,
) -> Vec<String> {
    let coverage = arguments.exhaustive.map(|most| match is_exhausted {
        true => {
            format!("; the search finished: that is every schedule with up to {most} preemptions")
        }
        false => "; the search did not finish: raise --runs to try the rest".into(),
    });
    let found = match failures {
        0 => "no failure".into(),
        1 => "1 way of failing".into(),
        count => format!("{count} ways of failing"),
    };
    let never = progress.sums.sometimes.iter().filter(|it| it.held == 0);
    let first = format!("{found} in {}{}", progress.summary(), coverage.unwrap_or_default());
    let Counts { evaluated, skipped, .. } = progress.sums.assertions;
    let skips = (skipped > 0).then(|| format!("skipped {skipped} of {evaluated} assertions"));
    [first]
        .into_iter()
        .chain(skips)
        .chain(never.map(|it| format!("never held: {}", it.name)))
        .collect()
}
