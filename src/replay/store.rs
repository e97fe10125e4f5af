//! Where an unfinished report waits for `--resume`: in `--report`'s file, or else in the user's cache.

use std::fs::{self, DirBuilder};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use hindsight_analysis::Shard;
use hindsight_analysis::report::{Report, Task};
use xxhash_rust::xxh3::xxh3_64;

use crate::report::{Outputs, read_report, to_json};

pub struct Store<'a> {
    outputs: &'a Outputs,
    path: Option<PathBuf>,
    is_cache: bool,
}

impl<'a> Store<'a> {
    pub fn new(
        outputs: &'a Outputs,
        report: Option<&Path>,
        task: &Task,
        shard: Option<Shard>,
    ) -> Self {
        let report = report.filter(|_| outputs.keeps_json());
        let path = report.map(Path::to_owned).or_else(|| {
            let key = xxh3_64(&serde_json::to_vec(&(task, shard)).ok()?);
            Some(hindsight_cache::user_cache()?.join(format!("unfinished/{key:016x}.json")))
        });
        Self { outputs, path, is_cache: report.is_none() }
    }

    /// What an interrupted replay of the same task left, if there was one.
    pub fn load(&self, task: &Task, shard: Option<Shard>) -> Result<Option<Report>> {
        let path = self.path.as_ref().filter(|path| path.metadata().is_ok_and(|it| it.len() > 0));
        let Some(path) = path else { return Ok(None) };
        let report = read_report(path)?;
        let Some(unfinished) = &report.unfinished else {
            // A finished one may be of anything, and must not pass for this replay's.
            fs::write(path, "")?;
            return Ok(None);
        };
        let problem = format!("cannot resume from {}: it was made", path.display());
        if let Some(how) = unfinished.task.difference(task) {
            bail!("{problem} {how}");
        }
        let is_same = report.shard.as_ref().map(|note| note.shard) == shard;
        ensure!(is_same, "{problem} with a different --shard");
        Ok(Some(report))
    }

    /// Whether the user named the file.
    pub fn is_asked_for(&self) -> bool {
        !self.is_cache
    }

    pub fn save(&self, report: &Report, is_last: bool) -> Result<()> {
        // Nobody asked for the copy in the cache, so it is done without if need be.
        if let (Some(path), true) = (&self.path, self.is_cache) {
            if report.unfinished.is_none() {
                let _ = fs::remove_file(path);
            } else if let Some(folder) = path.parent() {
                let _ = DirBuilder::new().recursive(true).mode(0o700).create(folder);
                let _ = crate::report::replace(path, &to_json(report)?);
            }
        }
        self.outputs.write(report, is_last)
    }
}
