//! Records, replays and debugs a small program with this very executable, as a user would.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use hindsight_vmm::PlatformKind;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

/// How long a step may take before it counts as stuck.
const PATIENCE: Duration = Duration::from_secs(60);
const MOST_COMPLAINTS: usize = 3;
const CHECK_PERIOD: Duration = Duration::from_millis(5);

const SHELL: &str = "/bin/sh";
/// It forks, executes, waits, and talks through a pipe.
const SCRIPT: &str = r#"echo "$(/bin/sh -c 'echo hindsight')""#;
/// What the program's output starts with.
const GREETING: &str = "hindsight";

/// A step and a step back. Only a gdb that has read our description of the registers knows `fs_base`.
const GDB_SCRIPT: [&str; 5] = [
    "set $first = $pc",
    "stepi",
    "set $second = $pc",
    "reverse-stepi",
    r#"printf "returned %d\n", $pc == $first && $pc != $second && $fs_base == 0"#,
];
const GDB_ANSWER: &str = "returned 1";

/// A directory for the recordings and their caches, so that nothing is left behind.
pub struct Trial(TempDir);

impl Trial {
    pub fn new() -> Result<Self> {
        let made = tempfile::Builder::new().prefix("hindsight-doctor-").tempdir();
        Ok(Self(made.context("cannot make a temporary directory; see TMPDIR")?))
    }

    pub fn record_and_replay(&self, platform: PlatformKind) -> Result<()> {
        let mut record = self.command("record", platform)?;
        record.arg("-o").arg(self.recording(platform)).arg("--");
        match Path::new(SHELL).exists() {
            true => record.args([SHELL, "-c", SCRIPT]),
            false => record.arg(std::env::current_exe()?).arg("--version"),
        };
        let recorded = run(&mut record).context("`record` fails")?;
        ensure!(recorded.starts_with(GREETING), "the recorded program printed {recorded:?}");

        let mut replay = self.command("replay", platform)?;
        replay.args(["--on-failure", "report"]).arg(self.recording(platform));
        let replayed = run(&mut replay).context("`replay` fails")?;
        ensure!(replayed == recorded, "`replay` printed {replayed:?}, not {recorded:?}");
        Ok(())
    }

    /// Follows a [`Self::record_and_replay`] that succeeded.
    pub fn debug(&self, platform: PlatformKind) -> Result<()> {
        let mut debug = self.command("debug", platform)?;
        debug.arg(self.recording(platform)).args(["--", "-nx", "-batch"]);
        let said = run(debug.args(GDB_SCRIPT.iter().flat_map(|command| ["-ex", command])))?;
        ensure!(said.contains(GDB_ANSWER), "gdb cannot step forward and back");
        Ok(())
    }

    fn recording(&self, platform: PlatformKind) -> PathBuf {
        self.0.path().join(platform.name())
    }

    fn command(&self, verb: &str, platform: PlatformKind) -> Result<Command> {
        let mut command = Command::new(std::env::current_exe()?);
        command.args([verb, "--platform", platform.name()]).env_remove("DEBUGINFOD_URLS");
        command.env("XDG_CACHE_HOME", self.0.path()).env("XDG_DATA_HOME", self.0.path());
        Ok(command)
    }
}

/// Gives the command's output. If it fails, the error is what it complained of first.
pub fn run(command: &mut Command) -> Result<String> {
    let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
    command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
    let (mut child, start) = (command.process_group(0).spawn()?, Instant::now());
    let status = loop {
        if let Some(status) = child.try_wait()? {
            break status;
        }
        if start.elapsed() > PATIENCE {
            kill_process_group(Pid::from_child(&child), Signal::KILL)?;
            child.wait()?;
            bail!("it was still running after {} seconds", PATIENCE.as_secs());
        }
        std::thread::sleep(CHECK_PERIOD);
    };
    if !status.success() {
        let errors = content(errors)?;
        let complaints = errors.lines().map(|line| line.trim_start_matches("hindsight: "));
        let complaints = complaints.filter(|line| !line.starts_with("warning: "));
        let complaints: Vec<_> = complaints.take(MOST_COMPLAINTS).collect();
        ensure!(!complaints.is_empty(), "it ended with {status}");
        bail!("{}", complaints.join("; "));
    }
    content(output)
}

fn content(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.rewind().and_then(|()| file.read_to_end(&mut bytes))?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

/// Tries to write in the directory, or in its nearest ancestor if it is yet to be made.
pub fn write_in(directory: &Path) -> Result<()> {
    let existing = directory.ancestors().find(|path| path.exists()).unwrap_or(directory);
    let write = || fs::write(tempfile::NamedTempFile::new_in(existing)?.path(), GREETING);
    write().map_err(|error| std::io::Error::from(error.kind()).into())
}
