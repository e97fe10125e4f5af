//! `hindsight extract`: a file as a simulated run left it.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hindsight_replay_log::{LeftFile, Writer};

use crate::arguments::ExtractArguments;
use crate::status::Status;
use crate::terminal::{self, Unbuffered};
use crate::text::printable;

fn path_of(bytes: &[u8]) -> &Path {
    OsStr::from_bytes(bytes).as_ref()
}

pub fn run(arguments: &ExtractArguments) -> Result<Status> {
    let recording = arguments.recording.open()?;
    let index = recording.indexer()?.read_all()?;
    let story = index
        .story()
        .context("only a recording of `run` or `explore` keeps the files that were written")?;
    let (hash, files) = story
        .files
        .as_ref()
        .context("the recording keeps no files, as its run or its search was cut short")?;
    let Some(name) = &arguments.file else {
        let lines = files.iter().map(|it| format!("{:>12}  {}\n", it.len, printable(&it.path)));
        return terminal::answer(lines.collect::<String>()).map(|()| Status::Passed);
    };
    let file = find(files, &path_of(&recording.header().directory).join(name))?;
    let offset =
        file.offset.with_context(|| format!("{} was too large to keep", name.display()))?;
    let mut stored = recording.open_file(*hash)?;
    ensure!(
        offset.checked_add(file.len).is_some_and(|end| end <= stored.len),
        "the recording's list of files is damaged"
    );
    stored.file.seek(SeekFrom::Start(offset))?;
    let mut bytes = stored.file.take(file.len);
    match &arguments.output {
        Some(output) => save(&mut bytes, output)
            .with_context(|| format!("cannot create {}", output.display()))?,
        None => {
            terminal::check_output(io::copy(&mut bytes, &mut Unbuffered(io::stdout())).map(drop))?
        }
    }
    Ok(Status::Passed)
}

/// The run has followed the host's links too, as long as it has not changed them.
fn find<'a>(files: &'a [LeftFile], wanted: &Path) -> Result<&'a LeftFile> {
    let mut plain = PathBuf::new();
    for part in wanted.components() {
        if part == Component::ParentDir { _ = plain.pop() } else { plain.push(part) }
    }
    let mut above = wanted
        .ancestors()
        .filter_map(|it| Some(it.canonicalize().ok()?.join(wanted.strip_prefix(it).ok()?)));
    let named = |path: &Path| files.iter().find(|it| path_of(&it.path) == path);
    match named(&plain).or_else(|| named(&above.next()?)) {
        Some(file) => Ok(file),
        None if files.iter().any(|it| path_of(&it.path).starts_with(&plain)) => {
            bail!("{} is a directory; without PATH, extract lists the files", plain.display())
        }
        None => bail!(
            "the run has not left {} among the files that it wrote; without PATH, extract lists them",
            plain.display()
        ),
    }
}

/// It appears whole, and only its owner can read it, like the recording.
fn save(bytes: &mut impl Read, path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let mut draft = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    io::copy(bytes, &mut draft)?;
    File::try_clone(draft.as_file()).and_then(Writer::close_file)?;
    draft.persist_noclobber(path).map(drop).map_err(|it| it.error)
}
