//! Runs children so that none can hang the suite, outlive its test or signal the test runner.

use std::fmt;
use std::fs::{self, File};
use std::io::{Seek, Write};
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group, setsid};

use super::{TempDir, scratch};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Long enough for an emulated CPU on a loaded machine, and longer for a search of many runs.
static DEADLINE: LazyLock<Duration> = LazyLock::new(|| {
    let runs = std::env::var("HINDSIGHT_TEST_RUNS").map_or(0, |runs| runs.parse().unwrap());
    Duration::from_secs(300 + runs)
});

/// Runs a command to its end, with no input, and captures its output.
#[track_caller]
pub fn run(command: &mut Command) -> Outcome {
    Child::start(command, b"").wait()
}

/// A running command. Dropping it kills its process group.
pub struct Child {
    process: std::process::Child,
    description: String,
    output: TempDir,
    started: Instant,
}

impl Child {
    /// Standard input is a file that holds `input`, and output is captured in files.
    #[track_caller]
    pub fn start(command: &mut Command, input: &[u8]) -> Self {
        let output = scratch();
        let mut stdin = tempfile::tempfile().expect("a file for the input");
        stdin.write_all(input).and_then(|()| stdin.rewind()).expect("room for the input");
        let capture = |name| File::create(output.path().join(name)).expect("a file for the output");
        command.stdin(stdin).stdout(capture("stdout")).stderr(capture("stderr"));
        Self::spawn(command, output)
    }

    /// Keeps the standard streams that the command was given, and captures nothing.
    #[track_caller]
    pub fn start_uncaptured(command: &mut Command) -> Self {
        Self::spawn(command, scratch())
    }

    #[track_caller]
    #[allow(unsafe_code)]
    fn spawn(command: &mut Command, output: TempDir) -> Self {
        // SAFETY: the closure makes only async-signal-safe system calls. The first fails only where the
        // command has been started before and so already has this closure.
        unsafe {
            command.pre_exec(|| {
                let _ = setsid();
                // A shell has a job in the background ignore these, and all that it starts.
                libc::signal(libc::SIGINT, libc::SIG_DFL);
                libc::signal(libc::SIGQUIT, libc::SIG_DFL);
                Ok(())
            })
        };
        let description = format!("{command:?}");
        let process =
            command.spawn().unwrap_or_else(|error| panic!("cannot start {description}: {error}"));
        Self { process, description, output, started: Instant::now() }
    }

    pub fn id(&self) -> u32 {
        self.process.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).expect("the child exists");
    }

    /// What it has printed so far.
    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&self.captured("stdout")).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.captured("stderr")).into_owned()
    }

    /// Polls until `ready` holds. Fails if the child ends first.
    #[track_caller]
    pub fn wait_until(&mut self, mut ready: impl FnMut(&Self) -> bool) {
        loop {
            let status = self.status();
            if ready(self) {
                return;
            }
            if let Some(status) = status {
                panic!("ended too early: {}", self.outcome(status));
            }
            self.pause();
        }
    }

    /// Polls until `ready` holds, whether or not the child has ended.
    #[track_caller]
    pub fn wait_for(&mut self, mut ready: impl FnMut(&mut Self) -> bool) {
        while !ready(self) {
            self.pause();
        }
    }

    #[track_caller]
    pub fn wait(mut self) -> Outcome {
        loop {
            if let Some(status) = self.status() {
                return self.outcome(status);
            }
            self.pause();
        }
    }

    /// `None` while it runs.
    pub fn status(&mut self) -> Option<ExitStatus> {
        self.process.try_wait().expect("the child is ours")
    }

    #[track_caller]
    fn pause(&mut self) {
        if self.started.elapsed() > *DEADLINE {
            let status = self.kill();
            panic!("still running after {:?}: {}", *DEADLINE, self.outcome(status));
        }
        std::thread::sleep(POLL_INTERVAL);
    }

    fn kill(&mut self) -> ExitStatus {
        // Once the child is reaped, its id may be a stranger's.
        if self.status().is_none() {
            let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        }
        self.process.wait().expect("the child is ours")
    }

    fn captured(&self, name: &str) -> Vec<u8> {
        fs::read(self.output.path().join(name)).unwrap_or_default()
    }

    fn outcome(&self, status: ExitStatus) -> Outcome {
        Outcome {
            command: self.description.clone(),
            status,
            stdout: self.stdout(),
            stdout_bytes: self.captured("stdout"),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        self.kill();
    }
}

/// How a command ended. Its `Display` is meant for the message of a failed assertion.
#[derive(Clone, Debug)]
pub struct Outcome {
    command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stdout_bytes: Vec<u8>,
    pub stderr: String,
}

impl Outcome {
    #[track_caller]
    pub fn expect_code(&self, code: i32) -> &Self {
        assert!(self.status.code() == Some(code), "expected status {code} from {self}");
        self
    }

    /// Standard output, parsed.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error} in {self}"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}\n{}", self.command, self.status)?;
        for (name, text) in [("stdout", &self.stdout), ("stderr", &self.stderr)] {
            let tail = text.floor_char_boundary(text.len().saturating_sub(4000));
            write!(f, "\n--- {name}\n{}", &text[tail..])?;
        }
        Ok(())
    }
}
