//! Recording in CI and debugging elsewhere: `record`'s options, packs, and looking after recordings.

mod folders;
mod incomplete;
mod last;
mod output;
mod packs;
mod recipes;
mod record;
mod secrets;
mod stored;
mod stuck;
mod survival;
mod writes;

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::harness::{HINDSIGHT, Outcome, TempDir, run, scratch};
use serde_json::Value;

/// A user's home, in which commands run.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(scratch())
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// Any program, with `hindsight` in its `PATH` and no trace of the runner of these tests.
    fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        let inherited = std::env::var_os("PATH").unwrap_or_default();
        let own = Path::new(HINDSIGHT).parent().unwrap().to_owned();
        let path = std::env::join_paths([own].into_iter().chain(std::env::split_paths(&inherited)));
        command.current_dir(self.path("")).env("PATH", path.unwrap());
        command.env("XDG_DATA_HOME", self.path("data")).env("XDG_CACHE_HOME", self.path("cache"));
        command.env("HINDSIGHT_PLATFORM", crate::harness::platforms().pop().unwrap());
        let prefixes = ["NEXTEST", "HINDSIGHT_LABEL", "DEBUGINFOD"];
        for (name, _) in std::env::vars_os() {
            if prefixes.iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command
    }

    /// Runs a line of shell.
    #[track_caller]
    fn sh(&self, line: &str) -> Outcome {
        run(self.command("sh").args(["-c", line]))
    }

    /// The same, for one that must succeed.
    #[track_caller]
    fn ok(&self, line: &str) -> Outcome {
        self.sh(line).expect_code(0).clone()
    }

    /// Compiles a guest to a file of its name, less the `.c`.
    #[track_caller]
    fn build(&self, source: &str) {
        let program = crate::harness::guest(source);
        fs::copy(program.path(), self.path(program.path().file_name().unwrap())).unwrap();
    }

    /// A home for [`Self::over_quota`], if that is possible here.
    fn with_fuse() -> Option<Self> {
        let home = Self::new();
        home.build("ci/quota_fs.c");
        home.ok("mkdir nfs");
        let is_possible = home.over_quota("true").status.success();
        if !is_possible {
            let _ = writeln!(std::io::stderr(), "skipping a remote file system: cannot mount FUSE");
        }
        is_possible.then_some(home)
    }

    /// Runs a line of shell while the directory `nfs` is served by `ci/quota_fs.c`.
    #[track_caller]
    fn over_quota(&self, line: &str) -> Outcome {
        let words = ["--map-root-user", "--mount", "./quota_fs", "nfs", "sh", "-c", line];
        run(self.command("unshare").args(words).env("LC_ALL", "C"))
    }

    /// One field of each recording that `hindsight ls` shows in a directory.
    #[track_caller]
    fn listed(&self, directory: &str, field: &str) -> Value {
        let listing = self.ok(&format!("hindsight ls --json {directory}")).json();
        listing.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
    }
}

#[track_caller]
fn expect_words(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "no {word:?} in:\n{text}");
    }
}
