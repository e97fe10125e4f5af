//! The bytes of a log, which may lie in several files, as they were when those were opened.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::LogError;

#[derive(Clone, Debug, Default)]
pub(crate) struct LogFile {
    parts: Vec<Part>,
}

#[derive(Clone, Debug)]
struct Part {
    file: Arc<File>,
    path: PathBuf,
    start: u64,
    end: u64,
}

impl LogFile {
    pub fn push(&mut self, file: File, path: PathBuf) -> Result<(), LogError> {
        let len = file.metadata().map_err(|cause| LogError::io("read", path.clone(), cause))?.len();
        let start = self.len();
        self.parts.push(Part { file: file.into(), path, start, end: start.saturating_add(len) });
        Ok(())
    }

    pub fn part_count(&self) -> u64 {
        self.parts.len() as u64
    }

    /// Takes in what has been appended to its last file.
    pub fn catch_up(&mut self) -> Result<(), LogError> {
        let Some(last) = self.parts.last_mut() else { return Ok(()) };
        let status =
            last.file.metadata().map_err(|cause| LogError::io("read", last.path.clone(), cause))?;
        last.end = last.start.saturating_add(status.len());
        Ok(())
    }

    pub fn len(&self) -> u64 {
        self.parts.last().map_or(0, |part| part.end)
    }

    /// The file that has the byte at `offset`, or else the last, and the offset there.
    pub fn locate(&self, offset: u64) -> (&Path, u64) {
        let part = self.part_at(offset).or(self.parts.last());
        part.map_or((Path::new(""), offset), |part| (&part.path, offset - part.start))
    }

    fn part_at(&self, offset: u64) -> Option<&Part> {
        self.parts.get(self.parts.partition_point(|part| part.end <= offset))
    }

    pub fn read_exact_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        while !buffer.is_empty() {
            let part = self.part_at(offset).ok_or(ErrorKind::UnexpectedEof)?;
            let len = buffer.len().min(usize::try_from(part.end - offset).unwrap_or(usize::MAX));
            let (now, rest) = buffer.split_at_mut(len);
            part.file.read_exact_at(now, offset - part.start)?;
            (buffer, offset) = (rest, offset + len as u64);
        }
        Ok(())
    }
}
