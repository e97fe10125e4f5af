//! `hindsight verify`: every checksum and hash, with no replay.

use std::collections::BTreeMap;

use anyhow::Result;
use hindsight_replay_log::{Index, LOG, Recording};
use hindsight_vmm::ReplayError;

use crate::arguments::RecordingChoice;
use crate::status::Status;
use crate::terminal;
use crate::text::printable;

pub fn run(choice: &RecordingChoice) -> Result<Status> {
    let path = choice.resolve()?;
    let index = match check(&Recording::open(&path)?) {
        Ok(index) => index,
        Err(status) => return Ok(status),
    };
    if index.trailer().is_none() {
        terminal::warn_incomplete();
    }
    let (events, files) = (index.events(), index.files().len());
    let path = printable(path.as_os_str().as_encoded_bytes());
    terminal::answer(format!("{path} is intact: {events} events, {files} stored files\n"))?;
    Ok(Status::Passed)
}

/// Checks the whole log. After an error, the index covers what came before it.
pub fn read_log(recording: &Recording) -> (Index, Result<()>) {
    let (index, read) =
        recording.indexer().map_or_else(|error| (Index::default(), Err(error)), |it| it.finish());
    if index.trailer().is_some_and(|trailer| trailer.digest != index.digest()) {
        let log = recording.path().join(LOG);
        let reason = format!("the digest that ends {} is not that of its events", log.display());
        let error = ReplayError::Invalid { event: index.events(), reason };
        return (index, Err(error.into()));
    }
    (index, read.map_err(Into::into))
}

/// Reports every problem, and not only the first.
pub fn check(recording: &Recording) -> Result<Index, Status> {
    let (index, read) = read_log(recording);
    let intact = format!("the log is intact for its first {} events", index.events());
    let mut problems = Vec::from_iter(read.err().map(|error| (error, Some(intact))));
    problems.extend(recording.attachments().err().map(|error| (error.into(), None)));
    match recording.stored_files() {
        Err(error) => problems.push((error.into(), None)),
        Ok(present) => {
            let mut names: BTreeMap<_, _> = present.into_iter().map(|hash| (hash, None)).collect();
            names.extend(index.files().iter().map(|file| (file.hash, file.names.first())));
            for (hash, name) in names {
                let name = name.map(|name| format!("it is the copy of {}", printable(name)));
                problems.extend(recording.open_file(hash).err().map(|it| (it.into(), name)));
            }
        }
    }
    for (error, note) in &problems {
        terminal::say_error(error);
        terminal::say_lines(note.iter().map(|note| format!("  {note}")));
    }
    let worst = problems.iter().map(|(error, _)| Status::of(error)).max_by_key(|&it| it as u8);
    worst.map_or(Ok(index), Err)
}
