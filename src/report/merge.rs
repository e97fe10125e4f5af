//! `hindsight merge`: the report that one replay of the whole would have made.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hindsight_analysis::Shard;
use hindsight_analysis::report::{Merged, Report, ShardNote, merge};

use super::{DebugCommand, Outputs, crash, diagnostic, read_report, summarise, to_json};
use crate::arguments::MergeArguments;
use crate::status::Status;
use crate::terminal;

const MOST_NAMED: usize = 20;

pub fn run(arguments: &MergeArguments) -> Result<Status> {
    let paths = [arguments.report.as_deref(), arguments.junit.as_deref(), None, None];
    for path in paths.into_iter().flatten() {
        let is_shard = path.is_file() && read_report(path).is_ok_and(|it| it.shard.is_some());
        ensure!(!is_shard, "that would overwrite {}, a shard's report", path.display());
    }
    let outputs = Outputs::create(paths, &arguments.shards, false)?;
    // A shard that could not open its recording has nothing to say but that.
    for path in arguments.shards.iter().filter(|path| path.is_file()) {
        if let Ok(report @ Report { shard: None, error: Some(_), .. }) = read_report(path) {
            terminal::say(format_args!(
                "{}: {}",
                path.display(),
                report.error.as_deref().unwrap_or_default()
            ));
            return publish(&report, &outputs, arguments);
        }
    }
    let (note, shards) = read(&arguments.shards).inspect_err(|_| outputs.remove_if_empty())?;
    let Merged { report, left_out } = merge(shards, note.task.keep_going, arguments.strict);
    if left_out > 0 {
        terminal::warn(format_args!(
            "the report ends where one replay would have stopped, and leaves out the failures of \
             later shards ({left_out}); see their own reports"
        ));
    }

    report.failures.iter().for_each(|failure| terminal::say_lines(diagnostic::lines(failure)));
    report.crashes.iter().for_each(|it| terminal::say_lines(crash::lines(it)));
    let mut command = DebugCommand::new(Path::new(&note.path), &note.task, note.debug_options);
    // To number the failures, a debugger would evaluate every assertion again.
    command.is_numbered = false;
    summarise(&report, &note.task, &command, &|| true);
    publish(&report, &outputs, arguments)
}

fn publish(report: &Report, outputs: &Outputs, arguments: &MergeArguments) -> Result<Status> {
    outputs.write(report, true)?;
    if arguments.report.is_none() {
        terminal::answer(to_json(report)?)?;
    }
    Ok(report.result.into())
}

/// Gives them in order, if they are all the shards of one task.
fn read(paths: &[PathBuf]) -> Result<(ShardNote, Vec<Report>)> {
    let mut first = None;
    let mut shards = BTreeMap::new();
    for path in paths {
        let (report, name) = (read_report(path)?, path.display());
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
