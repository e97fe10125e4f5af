//! Finds commands, and times them from start to end.

use std::env;
use std::ffi::OsString;
use std::fmt;
use std::fs::File;
use std::io::{Read, Seek};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, PidfdFlags, Signal, kill_process, pidfd_open};

/// For a run that has no native time to go by.
pub const LONGEST_RUN: Duration = Duration::from_secs(600);
const GRACE: Duration = Duration::from_secs(5);

pub struct Finished {
    /// Its first thread's part of the processor time that it and its descendants have had.
    pub first_threads_share: Option<f64>,
    pub seconds: f64,
    pub stdout: Vec<u8>,
}

/// The error of a command that was stopped at its deadline.
#[derive(Debug)]
pub struct Overdue(Duration);

impl fmt::Display for Overdue {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "took more than {:.0?}", self.0)
    }
}

impl std::error::Error for Overdue {}

/// The distribution's programs come first: a version manager's shim would be timed too.
pub fn search_path() -> OsString {
    let mut path = OsString::from("/usr/bin:/bin:/usr/sbin:");
    path.push(env::var_os("PATH").unwrap_or_default());
    path
}

pub fn find(program: impl AsRef<Path>) -> Option<PathBuf> {
    env::split_paths(&search_path()).map(|folder| folder.join(&program)).find(|path| path.is_file())
}

/// If a program is missing, says that what needs it is skipped.
pub fn is_installed(needed_by: &str, programs: &[&str]) -> bool {
    let missing = programs.iter().find(|program| find(program).is_none());
    missing.inspect(|name| println!("{needed_by}: skipped: {name} is not installed")).is_none()
}

/// Runs a command that must succeed.
pub fn run(command: &mut Command) -> Result<Finished> {
    run_within(command, LONGEST_RUN)
}

pub fn run_within(command: &mut Command, deadline: Duration) -> Result<Finished> {
    Running::start(command)?.finish(deadline)
}

/// Like [`run`], calling `look` at every `interval` while the command runs.
pub fn watch(
    command: &mut Command,
    interval: Duration,
    mut look: impl FnMut(),
) -> Result<Finished> {
    let running = Running::start(command)?;
    while running.elapsed() < LONGEST_RUN && !running.ends_within(interval)? {
        look();
    }
    running.finish(LONGEST_RUN)
}

/// A command that has been started. Dropping it stops it.
pub struct Running {
    name: String,
    child: Child,
    started: Instant,
    stdout: File,
    stderr: File,
}

impl Running {
    pub fn start(command: &mut Command) -> Result<Self> {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        let name = format!("{:?} {:?}", command.get_program(), Vec::from_iter(command.get_args()));
        let started = Instant::now();
        let child = command.spawn().with_context(|| format!("cannot start {name}"))?;
        Ok(Self { name, child, started, stdout, stderr })
    }

    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    pub fn ends_within(&self, time: Duration) -> Result<bool> {
        let pidfd = pidfd_open(Pid::from_child(&self.child), PidfdFlags::empty())?;
        let time = Timespec::try_from(time)?;
        Ok(retry_on_intr(|| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], Some(&time)))? > 0)
    }

    pub fn terminate(&self) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), Signal::TERM)?)
    }

    /// Waits for the command, which must succeed. The deadline counts from its start.
    pub fn finish(mut self, deadline: Duration) -> Result<Finished> {
        if !self.ends_within(deadline.saturating_sub(self.elapsed()))? {
            return Err(Overdue(deadline)).context(self.name.clone());
        }
        let (seconds, pid) = (self.elapsed().as_secs_f64(), self.child.id());
        let own = clock_ticks(&format!("/proc/{pid}/task/{pid}/stat"), 2)?;
        let first_threads_share = Some(own / clock_ticks(&format!("/proc/{pid}/stat"), 4)?);
        let status = self.child.wait()?;
        let stderr = contents(&self.stderr)?;
        ensure!(status.success(), "{}: {status}: {}", self.name, String::from_utf8_lossy(&stderr));
        Ok(Finished { seconds, first_threads_share, stdout: contents(&self.stdout)? })
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Ok(None) = self.child.try_wait() {
            if !self.terminate().and_then(|()| self.ends_within(GRACE)).unwrap_or(false) {
                self.child.kill().ok();
            }
            self.child.wait().ok();
        }
    }
}

/// The sum of so many fields of a `stat` file, from `utime` on: `proc_pid_stat(5)`.
fn clock_ticks(path: &str, count: usize) -> Result<f64> {
    let text = std::fs::read_to_string(path)?;
    let (_, fields) = text.rsplit_once(") ").context("no name in a stat file")?;
    fields.split(' ').skip(11).take(count).map(|field| Ok(field.parse::<f64>()?)).sum()
}

fn contents(mut file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.rewind()?;
    file.read_to_end(&mut bytes)?;
    Ok(bytes)
}
