//! A recording made by a test, and its replays.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use super::{Outcome, TempDir, Variant, hindsight, platforms, run, scratch};

/// Deleted when dropped.
pub struct Recording {
    /// How `hindsight record` ended.
    pub outcome: Outcome,
    path: PathBuf,
    home: TempDir,
    variant: Option<Variant>,
}

/// How `hindsight replay` ended, and its `--report`.
pub struct Replayed {
    pub outcome: Outcome,
    pub report: Value,
}

impl Recording {
    /// `path` lies in `home`.
    pub fn new(home: TempDir, path: PathBuf, outcome: Outcome) -> Self {
        Self { outcome, path, home, variant: None }
    }

    /// Says how it was recorded, and so where [`Self::check_replays`] replays it.
    pub fn made_as(mut self, variant: Variant) -> Self {
        self.variant = Some(variant);
        self
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `hindsight VERB REC`, ready for more arguments.
    pub fn command(&self, verb: &str) -> Command {
        let mut command = hindsight();
        command.arg(verb).arg(&self.path).current_dir(self.home.path());
        command
    }

    /// `hindsight info --json`.
    #[track_caller]
    pub fn info(&self) -> Value {
        run(self.command("info").arg("--json")).expect_code(0).json()
    }

    /// Replays it, whatever the result.
    #[track_caller]
    pub fn replay(&self, platform: &str, options: &[&str]) -> Replayed {
        let directory = scratch();
        let report = directory.path().join("report.json");
        let mut command = self.command("replay");
        let outcome =
            run(command.args(["--platform", platform, "--report"]).arg(&report).args(options));
        let report = std::fs::read(report).ok().and_then(|text| serde_json::from_slice(&text).ok());
        let Some(report) = report else { panic!("no report from {outcome}") };
        Replayed { outcome, report }
    }

    /// Checks that it is complete, and that it replays to status 0 with the recorded standard
    /// output and digest: on its variant's platform for replays if it has one, or else on each.
    #[track_caller]
    pub fn check_replays(&self) -> Vec<Replayed> {
        let (info, recorded) = (self.info(), &self.outcome);
        assert_eq!(info["complete"], true, "{recorded}");
        let names = self.variant.map_or_else(platforms, |variant| vec![variant.replay_platform]);
        let replays: Vec<_> = names.into_iter().map(|name| self.replay(name, &[])).collect();
        for Replayed { outcome, report } in &replays {
            outcome.expect_code(0);
            assert!(
                outcome.stdout_bytes == recorded.stdout_bytes,
                "the replay printed something else\n{recorded}\n{outcome}"
            );
            assert_eq!(report["digest"], info["digest"], "{outcome}");
        }
        replays
    }
}
