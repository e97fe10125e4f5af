//! Hands a failing run over: its recording, its report, and the command that makes it again.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use hindsight_kernel::Plan;
use hindsight_vmm::ExitStatus;
use serde_json::{Value, json};

use super::pool::Pool;
use super::trial::{Failure, Trial};
use crate::arguments::{Cpu, ModelOptions};
use crate::run::Faults;
use crate::text::{self, shell_word};
use crate::{data_directory, terminal};

/// Makes the run again to keep it, tells the user about it, and gives its report.
pub fn hand_over(pool: &Pool, found: &Trial, output: Option<&Path>) -> Result<Value> {
    let (laboratory, options) = (&pool.laboratory, pool.laboratory.options);
    let next = || data_directory::next_recording(&options.command[0]);
    let path = output.map_or_else(next, |path| Ok(path.to_owned()))?;
    let trial = laboratory.keep(found.plan.clone(), &path)?;
    let Some(failure) = trial.failure.filter(|_| trial.failure == found.failure) else {
        let _ = std::fs::remove_dir_all(&path);
        ensure!(
            found.failure != Some(Failure::Hang),
            "a run took too long, but then ended in time: raise --timeout"
        );
        anyhow::bail!(
            "the run did not fail in the same way again: have the files that it reads changed?"
        );
    };

    // This shows the program's output, and all that is known about a failed assertion.
    let mut report = replay(pool, &path, failure)?;
    let faults = Faults::locate(&trial.outcome.faults, &path)?;
    let reproduce = reproduce(options, &trial.plan, failure, laboratory.time_limit);
    let (mut entry, summary) = describe(failure, &trial);
    terminal::say(format_args!("seed {} fails: {summary}", trial.plan.seed));
    terminal::say_lines(trial.stacks.iter().cloned().chain(faults.lines()));
    let (preemptions, kept) =
        (trial.outcome.preemptions.iter(), shell_word(path.as_os_str().as_bytes()));
    let preemptions = Vec::from_iter(preemptions.map(ToString::to_string));
    terminal::say_lines([format!("  kept       {kept}"), format!("  reproduce  {reproduce}")]);

    if !matches!(failure, Failure::Assertion(_)) {
        (entry["count"], entry["message"]) = (1.into(), summary.into());
        // A failure has the same fields whatever its kind.
        let fields = entry.as_object_mut().expect("it has a kind");
        for name in ["file", "line", "expression", "moment", "time", "pid", "tid"] {
            fields.entry(name).or_insert(Value::Null);
        }
        fields.extend(["backtrace", "blame"].map(|name| (name.into(), json!([]))));
        report["failures"] = json!([entry]);
    }
    report["result"] = "failed".into();
    report["seed"] = trial.plan.seed.into();
    report["faults"] = faults.json();
    report["preemptions"] = preemptions.into();
    report["recording"] = path.to_string_lossy().into();
    report["reproduce"] = reproduce.into();
    Ok(report)
}

fn describe(failure: Failure, trial: &Trial) -> (Value, String) {
    match failure {
        Failure::Assertion(_) => (Value::Null, "an assertion does not hold".into()),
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

fn replay(pool: &Pool, recording: &Path, failure: Failure) -> Result<Value> {
    let report = pool.scratch.join("report.json");
    // This is the running program even if its file has been replaced during a long search.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(own_name());
    command.args([
        "replay",
        "--on-failure",
        "report",
        "--platform",
        pool.laboratory.platform.name(),
    ]);
    command.arg("--report").arg(&report).arg("--").arg(recording).stdin(Stdio::null());
    let stderr = command.stdout(Stdio::inherit()).output().context("cannot replay the run")?.stderr;
    // "Passed" would be about the assertions alone.
    let is_wanted = |line: &&[u8]| {
        matches!(failure, Failure::Assertion(_)) || !line.starts_with(b"hindsight: replay passed")
    };
    let lines: Vec<_> = stderr.split_inclusive(|&byte| byte == b'\n').filter(is_wanted).collect();
    let _ =
        std::io::Write::write_all(&mut terminal::Unbuffered(std::io::stderr()), &lines.concat());
    let report: Value =
        serde_json::from_slice(&std::fs::read(report).context("the replay gave no report")?)?;
    ensure!(report["error"].is_null(), "the failing run does not replay: {}", report["error"]);
    Ok(report)
}

fn own_name() -> OsString {
    std::env::args_os().next().unwrap_or_else(|| "hindsight".into())
}

fn list(items: impl Iterator<Item = String>) -> String {
    Some(items.collect::<Vec<_>>().join(","))
        .filter(|list| !list.is_empty())
        .unwrap_or("none".into())
}

fn reproduce(
    options: &ModelOptions,
    plan: &Plan,
    failure: Failure,
    limit: std::time::Duration,
) -> String {
    let mut words = vec![own_name(), "run".into()];
    let mut option =
        |name: &str, value: &[&OsStr]| words.extend([name.into(), value.join(OsStr::new("="))]);
    option("--seed", &[plan.seed.to_string().as_ref()]);
    if !plan.faults.is_empty() {
        option("--faults", &[list(plan.faults.iter().map(|fault| fault.name().into())).as_ref()]);
    }
    if let Some(only) = &plan.only {
        option("--only", &[list(only.iter().map(ToString::to_string)).as_ref()]);
    }
    if let Some(script) = &plan.script {
        option(
            "--schedule",
            &[list(script.iter().map(|(fork, way)| format!("{fork}:{way}"))).as_ref()],
        );
    }
    options.nodes.iter().for_each(|node| option("--node", &[node.name.as_ref(), &node.command]));
    options.environment.iter().for_each(|(name, value)| option("--env", &[name, value]));
    if let Some(cpu) = options.cpu.to_possible_value().filter(|_| !matches!(options.cpu, Cpu::V3)) {
        option("--cpu", &[cpu.get_name().as_ref()]);
    }
    if failure == Failure::Hang {
        option("--timeout", &[format!("{}ms", limit.as_millis().max(1)).as_ref()]);
    }
    let words = words.iter().map(OsString::as_os_str).chain(["--".as_ref()]);
    let words = words.chain(options.command.iter().map(OsString::as_os_str));
    let command = words.map(|word| shell_word(word.as_bytes())).collect::<Vec<_>>().join(" ");
    match failure {
        // Only a replay evaluates assertions.
        Failure::Assertion(_) => format!("{command}; {} replay", shell_word(own_name().as_bytes())),
        _ => command,
    }
}
