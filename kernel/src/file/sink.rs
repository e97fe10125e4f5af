//! What a write owes to the rest of the machine: the log of output, shared mappings, the limit on
//! file sizes and `SIGPIPE`.

use std::ops::Range;

use super::OpenFile;
use super::buffers::{Buffers, CHUNK};
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::signal::Signal;
use crate::task::Task;
use crate::world::{Kind, Location, Stat};

/// One write that is about to be made, and what must be told of it afterwards.
pub struct PendingWrite<'a> {
    file: &'a OpenFile,
    /// Where the bytes will land, if that matters.
    position: Option<u64>,
    is_mapped: bool,
}

impl<'a> PendingWrite<'a> {
    pub fn new(
        task: &Task,
        file: &'a OpenFile,
        offset: Option<i64>,
        flags: u32,
    ) -> SysResult<Self> {
        let is_mapped = is_mapped(task, file);
        let is_limited = file.kind() == Kind::Regular && size_limit(task) != u64::MAX;
        let position = if !is_mapped && !is_limited {
            None
        } else if appends(task, file, flags)? {
            Some(stat(task, file)?.len)
        } else if let Some(offset) = offset {
            Some(offset.cast_unsigned())
        } else {
            task.world().seek(file.handle(), 0, libc::SEEK_CUR).ok()
        };
        Ok(Self { file, position, is_mapped })
    }

    /// Whether [`Self::wrote`] needs to see the bytes.
    pub fn is_observed(&self) -> bool {
        self.is_mapped || self.file.stream().is_some()
    }

    /// How many of `len` bytes the limit on file sizes allows.
    pub fn allowed(&self, task: &mut Task, len: usize) -> SysResult<usize> {
        let Some(position) = self.position.filter(|_| len != 0) else { return Ok(len) };
        check_size(task, position.saturating_add(1))?;
        Ok(len.min(usize::try_from(size_limit(task) - position).unwrap_or(usize::MAX)))
    }

    /// Call just before up to `len` bytes are written.
    pub fn will_write(&self, task: &mut Task, len: usize) -> SysResult<()> {
        let Some(start) = self.position.filter(|_| self.is_mapped) else { return Ok(()) };
        Ok(task
            .kernel
            .mapped_files()
            .file_will_change(self.file.id(), start..start.saturating_add(len as u64))?)
    }

    /// Reports `bytes` as written. They are the next ones of `source`, if there is one, which moves
    /// past them.
    pub fn wrote(
        mut self,
        task: &mut Task,
        bytes: &[u8],
        mut source: Option<&mut Buffers>,
    ) -> SysResult<()> {
        for chunk in bytes.chunks(CHUNK) {
            self.report(task, chunk, source.as_deref())?;
            self.position = self.position.map(|it| it.saturating_add(chunk.len() as u64));
            source.iter_mut().for_each(|source| source.advance(chunk.len()));
        }
        Ok(())
    }

    fn report(&self, task: &mut Task, bytes: &[u8], source: Option<&Buffers>) -> SysResult<()> {
        if let Some(stream) = self.file.stream() {
            let machine = &mut task.kernel.machine;
            match source {
                Some(source) => source.pieces(bytes.len()).try_for_each(|(addr, range)| {
                    machine.output(stream, Some((task.space, addr)), &bytes[range])
                })?,
                None => machine.output(stream, None, bytes)?,
            }
        }
        match self.position {
            Some(position) if self.is_mapped => {
                Ok(task.kernel.mapped_files().file_written(self.file.id(), position, bytes)?)
            }
            _ => Ok(()),
        }
    }
}

/// Whether a write with these flags of `pwritev2` goes to the file's end.
pub fn appends(task: &Task, file: &OpenFile, flags: u32) -> Result<bool, Errno> {
    let has = |flag: i32| flags & flag.cast_unsigned() != 0;
    Ok(has(libc::RWF_APPEND)
        || !has(libc::RWF_NOAPPEND)
            && task.world().status_flags(file.handle())? & libc::O_APPEND != 0)
}

/// Raises the signal that goes with a failed write.
pub fn signal_failure(task: &mut Task, file: &OpenFile, errno: Errno) -> SysError {
    if errno == Errno::EPIPE && (file.kind() == Kind::Pipe || file.is_stream_socket()) {
        task.raise(Signal::SIGPIPE);
    }
    errno.into()
}

pub fn is_mapped(task: &Task, file: &OpenFile) -> bool {
    file.kind() == Kind::Regular && task.kernel.objects.is_shared(file.id())
}

pub fn stat(task: &Task, file: &OpenFile) -> Result<Stat, Errno> {
    task.world().stat(task.caller(), Location::of(file.handle()))
}

fn size_limit(task: &Task) -> u64 {
    task.process().limit(libc::RLIMIT_FSIZE)
}

/// Refuses to let a file grow to `len` bytes if that is past `RLIMIT_FSIZE`.
pub fn check_size(task: &mut Task, len: u64) -> SysResult<()> {
    if len > size_limit(task) {
        task.raise(Signal::SIGXFSZ);
        return Err(Errno::EFBIG.into());
    }
    Ok(())
}

/// Tells shared mappings of the file that its length may have changed, and that `zeroed` is zeros.
pub fn reshaped(task: &mut Task, file: &OpenFile, zeroed: Range<u64>) -> SysResult<()> {
    if !is_mapped(task, file) {
        return Ok(());
    }
    let len = stat(task, file)?.len;
    task.kernel.mapped_files().file_resized(file.id(), len)?;
    let end = zeroed.end.min(len);
    for start in (zeroed.start..end).step_by(CHUNK) {
        let zeros = vec![0; usize::try_from(end - start).unwrap_or(CHUNK).min(CHUNK)];
        task.kernel.mapped_files().file_written(file.id(), start, &zeros)?;
    }
    Ok(())
}

/// As [`check_size`], but a file that is already past the limit may stay so.
pub fn check_growth(task: &mut Task, file: &OpenFile, len: u64) -> SysResult<()> {
    let may_grow = file.kind() == Kind::Regular && file.writable();
    if may_grow && len > size_limit(task) && len > stat(task, file)?.len {
        check_size(task, len)?;
    }
    Ok(())
}
