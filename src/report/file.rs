//! The files of `--report`, `--junit`, `--html` and `--coverage`.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use hindsight_analysis::report::Report;
use hindsight_replay_log::{FILES, LOG, Writer};

use super::junit::to_junit;

/// How a pack and a log begin.
const MAGIC: &[u8; 9] = b"HINDSIGHT";

/// Made before the replay, so that neither a bad path nor an old report is found after it.
pub struct Outputs {
    json: Option<Output>,
    junit: Option<Output>,
    pub coverage: Option<Output>,
    pub html: Option<Output>,
}

impl Outputs {
    /// Refuses to overwrite any of `inputs`, which are recordings or reports. `is_resumed` leaves an
    /// unfinished JSON report as it is.
    pub fn create(
        [json, junit, coverage, html]: [Option<&Path>; 4],
        inputs: &[PathBuf],
        is_resumed: bool,
    ) -> Result<Self> {
        let is_finished = |path: &Path| {
            path.is_file() && read_report(path).is_ok_and(|it| it.unfinished.is_none())
        };
        let json = json
            .map(|path| Output::create(path, inputs, !is_resumed || is_finished(path)))
            .transpose()?;
        let mut taken = inputs.to_vec();
        let mut after = |earlier: &Option<Output>, path: Option<&Path>| {
            taken.extend(earlier.iter().filter(|it| it.stream.is_none()).map(|it| it.path.clone()));
            path.map(|path| Output::create(path, &taken, true)).transpose()
        };
        let junit = after(&json, junit)?;
        let coverage = after(&junit, coverage)?;
        Ok(Self { html: after(&coverage, html)?, json, junit, coverage })
    }

    fn all(&self) -> impl Iterator<Item = &Output> {
        [&self.json, &self.junit, &self.coverage, &self.html].into_iter().flatten()
    }

    /// Whether the JSON can be read back.
    pub fn keeps_json(&self) -> bool {
        self.json.as_ref().is_some_and(|json| json.stream.is_none())
    }

    /// Where new versions of the files are made.
    pub fn directories(&self) -> impl Iterator<Item = PathBuf> {
        let files = self.all().filter(|output| output.stream.is_none());
        files.filter_map(|output| Some(output.path.canonicalize().ok()?.parent()?.into()))
    }

    /// A pipe or a device gets only the last version.
    pub fn write(&self, report: &Report, is_last: bool) -> Result<()> {
        let write = |output: &Option<Output>, text: fn(&Report) -> Result<String>| match output {
            Some(output) => output.write(&text(report)?, is_last),
            None => Ok(()),
        };
        write(&self.json, to_json).and(write(&self.junit, to_junit))
    }

    /// A replay that could not be done has no result, and leaves no report.
    pub fn remove_if_empty(&self) {
        self.all().for_each(Output::remove_if_empty);
    }
}

pub fn to_json(report: &Report) -> Result<String> {
    Ok(hindsight_analysis::json::text(serde_json::to_value(report)?))
}

pub fn read_report(path: &Path) -> Result<Report> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_reader(std::io::BufReader::new(file))
        .with_context(|| format!("{} is not a report of `hindsight replay`", path.display()))
}

/// One report's file.
pub struct Output {
    path: PathBuf,
    /// Unless it is a regular file.
    stream: Option<File>,
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write the report to {}", path.display())
}

/// Our own descriptor for the file, so that the report follows what else is written there.
fn standard_stream(path: &Path) -> Option<File> {
    let identity = |it: fs::Metadata| (it.dev(), it.ino());
    let wanted = path.metadata().map(identity).ok()?;
    let streams = [
        std::io::stdout().as_fd().try_clone_to_owned(),
        std::io::stderr().as_fd().try_clone_to_owned(),
    ];
    streams
        .into_iter()
        .flatten()
        .map(File::from)
        .find(|it| it.metadata().map(identity).ok() == Some(wanted))
}

impl Output {
    /// Empties the file, unless it holds a recording.
    pub fn afresh(path: &Path) -> Result<Self> {
        Self::create(path, &[], true)
    }

    fn create(path: &Path, inputs: &[PathBuf], truncate: bool) -> Result<Self> {
        for input in inputs {
            if let (Ok(existing), Ok(input)) = (path.canonicalize(), input.canonicalize()) {
                let is_part = existing == input
                    || existing == input.join(LOG)
                    || existing.starts_with(input.join(FILES));
                ensure!(
                    !is_part,
                    "{}: that would overwrite {}",
                    cannot_write(path),
                    input.display()
                );
            }
        }
        // /dev/stdout may lead to a regular file, which others hold open.
        let is_alias = path.is_symlink() && (path.starts_with("/dev") || path.starts_with("/proc"));
        let (mut options, mut magic) = (File::options(), [0; MAGIC.len()]);
        if is_alias {
            if let Some(stream) = standard_stream(path) {
                return Ok(Self { path: path.into(), stream: Some(stream) });
            }
            options.append(true);
        } else {
            let is_read = path.is_file()
                && File::open(path).and_then(|mut it| it.read_exact(&mut magic)).is_ok();
            ensure!(!is_read || magic != *MAGIC, "{}: it holds a recording", cannot_write(path));
            options.write(true).create(true).truncate(truncate);
        }
        let file = options.open(path).with_context(|| cannot_write(path))?;
        let is_regular = !is_alias && file.metadata()?.is_file();
        Ok(Self { path: path.into(), stream: (!is_regular).then_some(file) })
    }

    /// A pipe or a device gets only the last version.
    pub fn write(&self, text: &str, is_last: bool) -> Result<()> {
        let written = match &self.stream {
            Some(_) if !is_last => Ok(()),
            Some(stream) => stream.try_clone().and_then(|stream| write_and_close(stream, text)),
            None => replace(&self.path, text),
        };
        written.with_context(|| cannot_write(&self.path))
    }

    pub fn remove_if_empty(&self) {
        if self.path.symlink_metadata().is_ok_and(|it| it.is_file() && it.len() == 0) {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Whoever reads the file, even after a crash, finds one whole version. That takes a directory in
/// which files can be made.
pub fn replace(path: &Path, text: &str) -> std::io::Result<()> {
    let stage = || {
        let path = path.canonicalize()?;
        let file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
        file.as_file().set_permissions(path.metadata()?.permissions())?;
        Ok::<_, std::io::Error>((file, path))
    };
    if let Ok((file, path)) = stage() {
        write_and_close(file.as_file().try_clone()?, text)?;
        file.as_file().sync_data()?;
        if file.persist(path).is_ok() {
            return Ok(());
        }
    }
    write_and_close(File::create(path)?, text)
}

fn write_and_close(mut file: File, text: &str) -> std::io::Result<()> {
    file.write_all(text.as_bytes())?;
    Writer::close_file(file)
}
