//! Shows a failing run, by having another process replay it.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hindsight_search::Search;
use serde_json::Value;

use super::reproduce::own_name;
use crate::arguments::ExploreArguments;
use crate::interrupt;
use crate::text::printable;

/// Gives the replay's report. `verdict` says how the run has failed, unless a replay finds that itself.
pub fn show(
    search: &Search,
    arguments: &ExploreArguments,
    recording: &Path,
    verdict: Option<&str>,
    page: Option<&Path>,
) -> Result<Value> {
    let report = search.settings().scratch.join("report.json");
    // This is the running program even if its file has been replaced during a long search.
    let mut command = Command::new("/proc/self/exe");
    command.arg0(own_name()).args(["replay", "--on-failure=report", "--nodes", "--no-progress"]);
    command.args(["--platform", search.settings().platform.name()]);
    command.args(arguments.detectors.words());
    command.args(verdict.map(|it| format!("--verdict={}", printable(it))));
    command.args(
        page.map(std::path::absolute).transpose()?.iter().flat_map(|it| ["--html".as_ref(), &**it]),
    );
    command.arg("--report").arg(&report).arg("--").arg(recording).stdin(Stdio::null());
    await_unless_interrupted(command.spawn().context("cannot replay the run")?)?;
    let report: Value =
        serde_json::from_slice(&std::fs::read(report).context("the replay gave no report")?)?;
    ensure!(report["error"].is_null(), "the failing run does not replay: {}", report["error"]);
    Ok(report)
}

fn await_unless_interrupted(mut child: Child) -> Result<()> {
    while child.try_wait()?.is_none() {
        if interrupt::signal().is_some() {
            child.kill()?;
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    ensure!(interrupt::signal().is_none(), "the search was interrupted");
    Ok(())
}
