//! What is done to an open regular file or directory, which has a position.

use std::ops::Range;

use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, RangeLock, directory_record};

use super::ModelWorld;
use super::description::Description;
use super::files::{Inode, LONGEST_FILE};
use crate::convert::index;

impl Description {
    fn start(&self, offset: Option<i64>) -> ErrnoResult<u64> {
        offset.map_or(Ok(self.position.get()), u64::try_from).or(Err(Errno::EINVAL))
    }

    pub fn peek_file(&self, offset: Option<i64>, buf: &mut [u8]) -> ErrnoResult<usize> {
        self.inode.data()?.borrow().read(self.start(offset)?, buf)
    }

    pub fn read_file(&self, offset: Option<i64>, buf: &mut [u8]) -> ErrnoResult<usize> {
        let len = self.peek_file(offset, buf)?;
        if offset.is_none() {
            self.position.update(|position| position + len as u64);
        }
        if len != 0 {
            self.inode.notify(libc::IN_ACCESS);
        }
        Ok(len)
    }

    /// What `whence` stands for, plus `offset`.
    fn locate(&self, offset: i64, whence: i32) -> ErrnoResult<u64> {
        let base = match whence {
            libc::SEEK_SET => 0,
            libc::SEEK_CUR => self.position.get(),
            libc::SEEK_END => self.inode.stat().len,
            _ => return Err(Errno::EINVAL),
        };
        let sum = base.cast_signed().checked_add(offset).ok_or(Errno::EOVERFLOW)?;
        u64::try_from(sum).or(Err(Errno::EINVAL))
    }

    pub fn seek(&self, offset: i64, whence: i32) -> ErrnoResult<u64> {
        let len = self.inode.stat().len;
        self.position.set(match (whence, u64::try_from(offset)) {
            // A file has no holes to show.
            (libc::SEEK_DATA, Ok(offset)) if offset < len => offset,
            (libc::SEEK_HOLE, Ok(offset)) if offset < len => len,
            (libc::SEEK_DATA | libc::SEEK_HOLE, _) => return Err(Errno::ENXIO),
            _ => self.locate(offset, whence).or(Err(Errno::EINVAL))?,
        });
        Ok(self.position.get())
    }

    /// The bytes that a lock is about, and whether it is exclusive unless it unlocks.
    pub fn decode_lock(&self, lock: RangeLock) -> ErrnoResult<(Range<u64>, Option<bool>)> {
        let start = self.locate(lock.start, lock.whence.into())?;
        let other = start.cast_signed().checked_add(lock.len).ok_or(Errno::EOVERFLOW)?;
        let other = u64::try_from(other).or(Err(Errno::EINVAL))?;
        let end = if lock.len == 0 { u64::MAX } else { start.max(other) };
        let exclusive = match lock.kind {
            _ if lock.pid != 0 => return Err(Errno::EINVAL),
            RangeLock::READ => Some(false),
            RangeLock::WRITE => Some(true),
            RangeLock::UNLOCK => None,
            _ => return Err(Errno::EINVAL),
        };
        Ok((start.min(other)..end, exclusive))
    }

    pub fn test_lock(&self, mut lock: RangeLock) -> ErrnoResult<RangeLock> {
        let (range, exclusive) = self.decode_lock(lock)?;
        let locks = self.inode.locks.borrow();
        let Some(held) = locks.conflict(self.number, range, exclusive.ok_or(Errno::EINVAL)?) else {
            lock.kind = RangeLock::UNLOCK;
            return Ok(lock);
        };
        let Range { start, end } = held.range;
        lock.kind = if held.is_exclusive { RangeLock::WRITE } else { RangeLock::READ };
        (lock.whence, lock.start, lock.pid) = (0, start.cast_signed(), -1);
        lock.len = if end == u64::MAX { 0 } else { (end - start).cast_signed() };
        Ok(lock)
    }
}

fn record_of(next: u64, name: &[u8], inode: &Inode) -> Vec<u8> {
    let stat = inode.stat();
    directory_record(stat.inode, next, (stat.mode >> 12).to_le_bytes()[0], name)
}

impl ModelWorld {
    pub(super) fn write_file(
        &self,
        file: &Description,
        offset: Option<i64>,
        bytes: &[u8],
        flags: u32,
    ) -> ErrnoResult<usize> {
        let has = |flag: i32| flags & flag.cast_unsigned() != 0;
        let appends =
            file.has_flag(libc::O_APPEND) && !has(libc::RWF_NOAPPEND) || has(libc::RWF_APPEND);
        let start = if appends { file.inode.stat().len } else { file.start(offset)? };
        if bytes.is_empty() {
            return Ok(0);
        }
        self.tree.write(&file.inode, start, bytes)?;
        self.tap.see(file, bytes, |path| {
            self.find_absolute(path.as_os_str().as_encoded_bytes())
                .is_ok_and(|it| it.id() == file.inode.id())
        });
        if offset.is_none() {
            file.position.set(start + bytes.len() as u64);
        }
        if file.has_flag(libc::O_DSYNC) || has(libc::RWF_DSYNC | libc::RWF_SYNC) {
            self.tree.sync(&file.inode);
        }
        Ok(bytes.len())
    }

    pub(super) fn allocate_in(
        &self,
        file: &Description,
        mode: i32,
        range: Range<u64>,
    ) -> ErrnoResult<()> {
        use libc::{FALLOC_FL_KEEP_SIZE, FALLOC_FL_PUNCH_HOLE, FALLOC_FL_ZERO_RANGE};
        const CHUNK: u64 = 1 << 20;
        let len = file.inode.data().or(Err(Errno::ENODEV))?.borrow().len();
        let keeps_size = mode & FALLOC_FL_KEEP_SIZE != 0;
        let zeroed = match mode & !FALLOC_FL_KEEP_SIZE {
            _ if range.end > LONGEST_FILE => return Err(Errno::EFBIG),
            0 => 0..0,
            FALLOC_FL_PUNCH_HOLE if keeps_size => range.start..range.end.min(len),
            FALLOC_FL_ZERO_RANGE => range.start..range.end.min(len),
            _ => return Err(Errno::EOPNOTSUPP),
        };
        let (data, mut from) = (file.inode.data()?, zeroed.start);
        let next_filled = |from| data.borrow().next_filled(from).filter(|&it| it < zeroed.end);
        while let Some(start) = next_filled(from) {
            from = zeroed.end.min(start + CHUNK);
            self.tree.write(&file.inode, start, &vec![0; index(from - start)])?;
        }
        // Where the host has holes must not decide whether the file's time changes.
        if !zeroed.is_empty() {
            self.tree.resize(&file.inode, len)?;
        }
        if range.end > len && !keeps_size {
            self.tree.resize(&file.inode, range.end)
        } else {
            Ok(())
        }
    }

    pub(super) fn list(&self, file: &Description, buf: &mut [u8]) -> ErrnoResult<usize> {
        let (inode, mut listing) = (&file.inode, file.listing.borrow_mut());
        if inode.is_directory() && inode.is_unlinked() {
            return Err(Errno::ENOENT);
        }
        if file.position.get() == 0 || listing.is_none() {
            let dots = [(".", inode.clone()), ("..", inode.parent().unwrap_or(inode.clone()))];
            let entries = dots
                .map(|(name, it)| (name.into(), it))
                .into_iter()
                .chain(self.tree.entries(inode)?);
            let records = (1..).zip(entries).map(|(next, (name, it))| record_of(next, &name, &it));
            *listing = Some(records.collect());
        }
        let mut len = 0;
        for record in listing.iter().flatten().skip(index(file.position.get())) {
            match buf.get_mut(len..len + record.len()) {
                Some(room) => room.copy_from_slice(record),
                None if len == 0 => return Err(Errno::EINVAL),
                None => break,
            }
            len += record.len();
            file.position.update(|position| position + 1);
        }
        Ok(len)
    }
}
