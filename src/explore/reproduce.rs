//! The command that makes a failing run again, and the inputs that are kept for it.

use std::ffi::{OsStr, OsString};
use std::fs::{DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use clap::ValueEnum;
use hindsight_kernel::{Ending, FaultsFrom, Plan, Scenario, signal_name};
use hindsight_replay_log::{SOURCES, Writer};
use hindsight_search::{Failure, Trial};

use crate::arguments::{Cpu, ExploreArguments, describe_aims};
use crate::text::shell_word;

/// The varied file and the standard input lie among a recording's sources, so that they go where it goes.
const INPUT: &str = "input";
const STDIN: &str = "stdin";

pub fn keep_inputs(scenario: &Scenario, trial: &Trial, recording: &Path) -> io::Result<()> {
    let input = trial.plan.input.as_deref().filter(|_| scenario.varied_file.is_some());
    let stdin = Some(&trial.stdin[..]).filter(|it| !it.is_empty());
    for (name, bytes) in
        [(INPUT, input), (STDIN, stdin)].into_iter().filter_map(|it| Some((it.0, it.1?)))
    {
        DirBuilder::new().mode(0o700).recursive(true).create(recording.join(SOURCES))?;
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(recording.join(SOURCES).join(name))?;
        file.write_all(bytes).and_then(|()| Writer::close_file(file))?;
    }
    Ok(())
}

/// Where the input that the search has varied is kept.
pub fn varied_input(scenario: &Scenario, trial: &Trial, recording: &Path) -> Option<PathBuf> {
    let name = if scenario.varied_file.is_some() { INPUT } else { STDIN };
    Some(recording.join(SOURCES).join(name))
        .filter(|path| trial.plan.input.is_some() && path.exists())
}

pub fn own_name() -> OsString {
    std::env::args_os().next().unwrap_or_else(|| "hindsight".into())
}

fn list(items: impl Iterator<Item = String>) -> Option<String> {
    Some(items.collect::<Vec<_>>().join(",")).filter(|list| !list.is_empty())
}

fn time(time: Duration) -> String {
    humantime::format_duration(time).to_string().replace(' ', "")
}

fn aims(plan: &Plan) -> Option<String> {
    let all = Vec::from_iter(plan.aims.iter().copied());
    list(all.chunk_by(|a, b| (a.site, a.passes + 1) == (b.site, b.passes)).map(describe_aims))
}

fn options_of(plan: &Plan) -> impl Iterator<Item = (&'static str, String)> {
    let or_none = |list: Option<String>| list.unwrap_or("none".into());
    let start = |from| if let FaultsFrom::Time(from) = from { time(from) } else { "setup".into() };
    let all = [
        ("--seed", Some(plan.seed.to_string())),
        ("--faults", list(plan.faults.iter().map(|fault| fault.name().into()))),
        ("--faults-from", plan.limits.from.map(start)),
        ("--faults-until", plan.limits.until.map(time)),
        ("--max-faults", plan.limits.most.map(|it| it.to_string())),
        (
            "--only",
            plan.only.as_ref().map(|only| or_none(list(only.iter().map(ToString::to_string)))),
        ),
        (
            "--schedule",
            plan.script
                .as_ref()
                .map(|it| or_none(list(it.iter().map(|(fork, way)| format!("{fork}:{way}"))))),
        ),
        ("--preempt-at", aims(plan)),
        (
            "--choose",
            list(
                plan.choices
                    .iter()
                    .map(|((thread, call), value)| format!("{thread}:{call}:{value}")),
            ),
        ),
        ("--branch", list(plan.branches.iter().map(|(calls, seed)| format!("{calls}:{seed}")))),
    ];
    all.into_iter().filter_map(|(name, value)| Some((name, value?)))
}

/// The trial's `recording` has that `digest`.
pub fn command(
    arguments: &ExploreArguments,
    scenario: &Scenario,
    trial: &Trial,
    (recording, digest): (&Path, &str),
) -> String {
    let (options, sources) = (&arguments.model, recording.join(SOURCES));
    let mut words = vec![own_name(), "run".into()];
    let mut option =
        |name: &str, value: &[&OsStr]| words.extend([name.into(), value.join(OsStr::new("="))]);
    options_of(&trial.plan).for_each(|(name, value)| option(name, &[value.as_ref()]));
    options
        .allow_signal
        .iter()
        .for_each(|&it| option("--allow-signal", &[signal_name(it).as_ref()]));
    options.nodes.iter().for_each(|node| option("--node", &[node.name.as_ref(), &node.command]));
    options.environment.iter().for_each(|(name, value)| option("--env", &[name, value]));
    if let Some(kernel) = &scenario.kernel {
        option("--kernel", &[&kernel.file]);
        kernel.arguments.iter().for_each(|it| option("--kernel-arg", &[it]));
    }
    if let Some(cpu) = options.cpu.to_possible_value().filter(|_| !matches!(options.cpu, Cpu::V3)) {
        option("--cpu", &[cpu.get_name().as_ref()]);
    }
    if let Some(limit) = scenario.hang_after.filter(|_| trial.outcome.ending == Ending::Hang) {
        option("--hang-after", &[time(limit).as_ref()]);
    }
    for file in [&arguments.report, &arguments.html].into_iter().flatten() {
        option("--hide", &[file.as_ref()]);
    }
    option("--expect-digest", &[digest.as_ref()]);
    option("--compare", &[recording.as_ref()]);
    if let Some(path) = &scenario.varied_file {
        words.extend(["--input".into(), path.into(), sources.join(INPUT).into()]);
    }
    let line = |words: Vec<OsString>| {
        Vec::from_iter(words.iter().map(|word| shell_word(word.as_bytes()))).join(" ")
    };
    let mut command = line([words, vec!["--".into()], options.command.clone()].concat());
    if !trial.stdin.is_empty() {
        command += &format!(" < {}", line(vec![sources.join(STDIN).into()]));
    }
    // Only a replay evaluates assertions and runs detectors.
    if matches!(trial.failure, Some(Failure::Assertion(_) | Failure::Finding(_))) {
        command += &format!(
            "; {}",
            line([vec![own_name(), "replay".into()], arguments.detectors.words()].concat())
        );
    }
    command
}
