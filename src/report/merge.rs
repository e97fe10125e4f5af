//! `hindsight merge`: the report that one replay of the whole would have made.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::{DebugCommand, Outputs, Report, ShardNote};
use crate::arguments::{MergeArguments, Shard};
use crate::status::Status;
use crate::terminal;

const MOST_NAMED: usize = 20;

pub fn run(arguments: &MergeArguments) -> Result<Status> {
    let paths = [arguments.report.as_deref(), arguments.junit.as_deref()];
    for path in paths.into_iter().flatten() {
        let is_shard = path.is_file() && Report::read(path).is_ok_and(|it| it.shard.is_some());
        ensure!(!is_shard, "that would overwrite {}, a shard's report", path.display());
    }
    let outputs = Outputs::create(paths, &arguments.shards, false)?;
    // A shard that could not open its recording has nothing to say but that.
    for path in arguments.shards.iter().filter(|path| path.is_file()) {
        if let Ok(report @ Report { shard: None, error: Some(_), .. }) = Report::read(path) {
            terminal::say(format_args!(
                "{}: {}",
                path.display(),
                report.error.as_deref().unwrap_or_default()
            ));
            return publish(&report, &outputs, arguments);
        }
    }
    let (note, shards) = read(&arguments.shards).inspect_err(|_| outputs.remove_if_empty())?;
    let report = join(shards, note.task.keep_going, arguments.strict);

    report.failures.iter().for_each(|failure| terminal::say_lines(failure.lines()));
    let mut command = DebugCommand::new(Path::new(&note.path), &note.task, note.debug_options);
    // To number the failures, a debugger would evaluate every assertion again.
    command.is_numbered = false;
    report.summarise(&note.task, &command);
    publish(&report, &outputs, arguments)
}

fn publish(report: &Report, outputs: &Outputs, arguments: &MergeArguments) -> Result<Status> {
    outputs.write(report, true)?;
    if arguments.report.is_none() {
        terminal::answer(report.json()?)?;
    }
    Ok(report.status())
}

/// Gives them in order, if they are all the shards of one task.
fn read(paths: &[PathBuf]) -> Result<(ShardNote, Vec<Report>)> {
    let mut first = None;
    let mut shards = BTreeMap::new();
    for path in paths {
        let (report, name) = (Report::read(path)?, path.display());
        let note = report.shard.clone();
        let note = note.with_context(|| format!("{name} was not made with --shard"))?;
        let shard = Shard::new(note.shard.index, note.shard.count).context(name.to_string())?;
        let (model, first) = &*first.get_or_insert((path.display(), note.clone()));
        if let Some(how) = note.task.difference(&first.task) {
            bail!("{name} cannot be merged with {model}: it was made {how}");
        }
        ensure!(
            shard.count == first.shard.count,
            "{name} is shard {shard}, but {model} is shard {}",
            first.shard
        );
        ensure!(
            report.unfinished.is_none(),
            "shard {shard} in {name} is unfinished; replay it again with --resume"
        );
        if let Some((other, _)) = shards.insert(shard.index, (path.display(), report)) {
            bail!("shard {shard} is repeated: it is in {other} and in {name}");
        }
    }
    let (_, first) = first.context("there is no report to merge")?;
    let count = first.shard.count;
    let missing = (1..=count).filter(|index| !shards.contains_key(index)).take(MOST_NAMED);
    let missing: Vec<_> = missing.map(|index| format!("{index}/{count}")).collect();
    ensure!(
        missing.is_empty(),
        "{} of {count} shards missing: {}",
        count - shards.len() as u64,
        missing.join(", ")
    );
    Ok((first, shards.into_values().map(|(_, report)| report).collect()))
}

fn join(shards: Vec<Report>, keeps_going: bool, mut is_strict: bool) -> Report {
    let (mut whole, mut is_cut_short, mut left_out) = (Report::default(), false, 0);
    // A shard may have run while the recording was still being made.
    let is_complete = shards.iter().all(|shard| shard.complete);
    for mut shard in shards {
        is_strict |= shard.shard.take().is_some_and(|note| note.strict);
        if is_cut_short {
            left_out += shard.failures.len();
            // A divergence is worse news than any failure.
            if whole.error.is_none() {
                (whole.result, whole.error) = (shard.result, shard.error);
                whole.divergence = shard.divergence;
            }
            continue;
        }
        let Report { mut failures, sites, .. } = std::mem::replace(&mut whole, shard);
        for failure in std::mem::take(&mut whole.failures) {
            if failures.iter().all(|known| known.site != failure.site) {
                failures.push(failure);
            }
        }
        whole.failures = failures;
        whole.add_sites(sites);
        is_cut_short = whole.error.is_some() || !keeps_going && !whole.failures.is_empty();
    }
    if left_out > 0 {
        terminal::warn(format_args!(
            "the report ends where one replay would have stopped, and leaves out the failures of \
             later shards ({left_out}); see their own reports"
        ));
    }
    whole.complete = is_complete;
    whole.judge(is_strict, is_cut_short);
    whole
}
