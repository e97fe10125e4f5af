//! The file behind a memory object.

#![allow(unsafe_code)] // two calls that have no safe wrapper

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::rc::Rc;

use hindsight_replay_log::PAGE_SIZE;
use rustix::fs::{SeekFrom, seek};

use super::parking::Parkable;
use super::segment::Segment;
use crate::error::{Doing, VmmError};
use crate::{PAGE, index};

/// How much is read at a time.
const BATCH: u64 = 64 * PAGE_SIZE;

/// Clones have the same open file description.
#[derive(Clone)]
pub struct ObjectFile {
    descriptor: Rc<Parkable>,
    /// If not, its position is never moved, even for a moment, as someone's write may depend on it.
    is_own: bool,
    /// If it has one, it has no descriptor.
    pub(super) segment: Option<Rc<Segment>>,
}

/// Whether the description holds a lease that any open of the file would break.
fn has_lease(file: &File) -> bool {
    // SAFETY: the command takes no argument.
    unsafe { libc::fcntl(file.as_raw_fd(), libc::F_GETLEASE) == libc::F_WRLCK }
}

/// Whether the file is known to have no dirty page. Linux tells its owner that from 6.5 on.
pub fn is_clean(file: &File) -> bool {
    const SYS_CACHESTAT: i64 = 451;
    let (whole, mut counts) = ([0u64; 2], [0u64; 5]);
    // SAFETY: the arrays are as long as `struct cachestat_range` and `struct cachestat`.
    let result = unsafe {
        libc::syscall(SYS_CACHESTAT, file.as_raw_fd(), &raw const whole, &raw mut counts, 0)
    };
    // An overlay has no pages of its own, and knows nothing of those below it.
    result == 0 && matches!(counts, [cached, 0, 0, ..] if cached != 0)
}

impl ObjectFile {
    /// Nobody else depends on the position of `file`.
    pub fn own(file: File) -> Self {
        Self { descriptor: Parkable::new(file), is_own: true, segment: None }
    }

    /// Another description of the file, which holds none of the locks that `file` may. If the host
    /// refuses one, it is the same description. `file` must be writable if this is to be.
    pub fn reopen(file: &File, writable: bool) -> Result<Self, VmmError> {
        let mut options = File::options();
        // Someone else's lease would block.
        options.read(true).write(writable).custom_flags(libc::O_NONBLOCK);
        let open = || options.open(format!("/proc/self/fd/{}", file.as_raw_fd())).ok();
        Ok(match (!has_lease(file)).then(open).flatten() {
            Some(own) => Self::own(own),
            None => Self::borrow(file.try_clone().map_err(VmmError::Refused)?),
        })
    }

    /// A guest has the same description.
    pub fn borrow(file: File) -> Self {
        Self { is_own: false, ..Self::own(file) }
    }

    pub fn is_own(&self) -> bool {
        self.is_own
    }

    /// One that holds no descriptor, and fails if it is used.
    pub(crate) fn closed() -> Self {
        Self { descriptor: Rc::default(), is_own: true, segment: None }
    }

    /// A System V segment, which the calling thread must have the right to read.
    pub fn segment(id: i32) -> Result<Self, VmmError> {
        let segment = Segment::attach(id).map_err(VmmError::Refused)?;
        Ok(Self { segment: Some(segment.into()), ..Self::closed() })
    }

    pub fn get(&self) -> Result<Rc<File>, VmmError> {
        self.descriptor.get().doing("fetch the descriptor of a mapped file")
    }

    /// Whether it is a memfd that only the mappings which exist can change.
    pub fn is_write_sealed(&self) -> bool {
        use rustix::fs::{SealFlags, fcntl_get_seals};
        let seals = self.get().ok().and_then(|file| fcntl_get_seals(&*file).ok());
        seals.is_some_and(|it| it.intersects(SealFlags::WRITE | SealFlags::FUTURE_WRITE))
    }

    /// Its length now.
    pub fn size(&self) -> Result<u64, VmmError> {
        if let Some(segment) = &self.segment {
            return Ok(segment.len);
        }
        Ok(self.get()?.metadata().doing("find the length of a mapped file")?.len())
    }

    /// The bytes that are not in holes.
    pub(crate) fn allocated(&self) -> u64 {
        self.get().ok().and_then(|file| file.metadata().ok()).map_or(0, |it| it.blocks() * 512)
    }

    /// Fills `bytes`, with zeros past the end, and says how many were the file's.
    pub(crate) fn read(&self, offset: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        if let Some(segment) = &self.segment {
            let len = segment.read(offset, bytes).doing("read a shared memory segment")?;
            bytes[len..].fill(0);
            return Ok(len);
        }
        let (file, mut done) = (self.get()?, 0);
        while done < bytes.len() {
            let read = file.read_at(&mut bytes[done..], offset + done as u64);
            // The guest may have set `O_DIRECT`, which refuses a buffer that is not aligned.
            if !self.is_own
                && read.as_ref().is_err_and(|it| it.raw_os_error() == Some(libc::EINVAL))
                && let own @ Self { is_own: true, .. } = Self::reopen(&file, false)?
            {
                return own.read(offset, bytes);
            }
            match read.doing("read a mapped file")? {
                0 => break,
                len => done += len,
            }
        }
        bytes[done..].fill(0);
        Ok(done)
    }

    /// Reads what a mapping would show, which is up to the end of the last page.
    pub(crate) fn read_mapped(&self, offset: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        let len = self.read(offset, bytes)?;
        let (end, rest) = (offset + len as u64, &mut bytes[len..]);
        if rest.is_empty() || end.is_multiple_of(PAGE_SIZE) || self.segment.is_some() {
            return Ok(len);
        }
        let tail = super::tail::read(&*self.get()?, end).unwrap_or_default();
        let more = tail.len().min(rest.len());
        rest[..more].copy_from_slice(&tail[..more]);
        Ok(len + more)
    }

    /// The id of the System V segment that it is.
    pub(crate) fn segment_id(&self) -> Option<i32> {
        self.segment.as_ref().map(|it| it.id)
    }

    /// The first page from `offset` on that may not be a hole.
    pub(crate) fn next_data(&self, offset: u64) -> Result<Option<u64>, VmmError> {
        if let Some(segment) = &self.segment {
            return Ok(segment.next_data(offset));
        }
        if !self.is_own {
            return Ok(Some(offset));
        }
        Ok(match seek(&*self.get()?, SeekFrom::Data(offset)) {
            Ok(found) => Some((found - found % PAGE_SIZE).max(offset)),
            Err(rustix::io::Errno::NXIO) => None,
            Err(_) => Some(offset),
        })
    }

    /// The first hole from `offset` on, if it is a file in memory.
    pub(crate) fn end_of_resident(&self, offset: u64) -> Option<u64> {
        let file = self.get().ok().filter(|file| self.is_own && super::is_in_memory(file))?;
        seek(&*file, SeekFrom::Hole(offset)).ok()
    }

    /// Shows each page of `range` that is not all zeros. The range starts at a page, and the bytes
    /// past its end count as zeros.
    pub(crate) fn each_page(
        &self,
        range: Range<u64>,
        mut show: impl FnMut(u64, &[u8]) -> Result<(), VmmError>,
    ) -> Result<(), VmmError> {
        let most = range.end.saturating_sub(range.start).min(BATCH);
        let mut buffer = vec![0; index(most.next_multiple_of(PAGE_SIZE))];
        let mut next = range.start;
        while next < range.end {
            let start = if range.end - next > BATCH { self.next_data(next)? } else { Some(next) };
            let Some(start) = start.filter(|&start| start < range.end) else { break };
            let wanted = index(most.min(range.end - start));
            let len = self.read(start, &mut buffer[..wanted])?;
            buffer[wanted..].fill(0);
            let pages = buffer[..len.next_multiple_of(PAGE)].chunks(PAGE);
            for (offset, page) in (start..).step_by(PAGE).zip(pages) {
                if page != [0; PAGE] {
                    show(offset, page)?;
                }
            }
            next = if len < wanted { range.end } else { start + most };
        }
        Ok(())
    }
}
