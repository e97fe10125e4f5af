//! File transfer to the debugger: read-only, and only of published files and the memory map.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::os::unix::fs::{FileExt, MetadataExt};

use gdbstub::target::ext::host_io::{
    FsKind, HostIo, HostIoClose, HostIoCloseOps, HostIoErrno, HostIoError, HostIoFstat,
    HostIoFstatOps, HostIoOpen, HostIoOpenFlags, HostIoOpenMode, HostIoOpenOps, HostIoPread,
    HostIoPreadOps, HostIoResult, HostIoSetfs, HostIoSetfsOps, HostIoStat,
};
use rustix::fs::{MemfdFlags, memfd_create};

use crate::documents;
use crate::target::Target;

/// The files that the debugger has open, by descriptor.
pub(crate) type OpenFiles = BTreeMap<u32, File>;

impl Target<'_> {
    fn is_memory_map(&self, name: &[u8]) -> bool {
        let pid = self.inferior.shown_pid;
        let names = [format!("/proc/{pid}/maps"), format!("/proc/{pid}/task/{pid}/maps")];
        names.iter().any(|each| each.as_bytes() == name)
    }

    fn open_file(&self, fd: u32) -> HostIoResult<&File, Self> {
        self.open_files.get(&fd).ok_or(HostIoError::Errno(HostIoErrno::EBADF))
    }
}

impl HostIo for Target<'_> {
    fn support_open(&mut self) -> Option<HostIoOpenOps<'_, Self>> {
        Some(self)
    }

    fn support_close(&mut self) -> Option<HostIoCloseOps<'_, Self>> {
        Some(self)
    }

    fn support_pread(&mut self) -> Option<HostIoPreadOps<'_, Self>> {
        Some(self)
    }

    fn support_fstat(&mut self) -> Option<HostIoFstatOps<'_, Self>> {
        Some(self)
    }

    fn support_setfs(&mut self) -> Option<HostIoSetfsOps<'_, Self>> {
        Some(self)
    }
}

impl HostIoOpen for Target<'_> {
    fn open(
        &mut self,
        name: &[u8],
        flags: HostIoOpenFlags,
        _mode: HostIoOpenMode,
    ) -> HostIoResult<u32, Self> {
        if flags.intersects(HostIoOpenFlags::O_WRONLY | HostIoOpenFlags::O_RDWR) {
            return Err(HostIoError::Errno(HostIoErrno::EROFS));
        }
        let file = if self.is_memory_map(name) {
            let fd = memfd_create("maps", MemfdFlags::CLOEXEC).map_err(std::io::Error::from)?;
            let mut file = File::from(fd);
            file.write_all(documents::maps(&self.inferior).as_bytes())?;
            file
        } else {
            let stored = self.inferior.files.find(name);
            File::open(stored.ok_or(HostIoError::Errno(HostIoErrno::ENOENT))?)?
        };
        let free = (1..u32::MAX).find(|fd| !self.open_files.contains_key(fd));
        let fd = free.ok_or(HostIoError::Errno(HostIoErrno::EMFILE))?;
        self.open_files.insert(fd, file);
        Ok(fd)
    }
}

impl HostIoClose for Target<'_> {
    fn close(&mut self, fd: u32) -> HostIoResult<(), Self> {
        self.open_files.remove(&fd).map(drop).ok_or(HostIoError::Errno(HostIoErrno::EBADF))
    }
}

impl HostIoPread for Target<'_> {
    fn pread(
        &mut self,
        fd: u32,
        count: usize,
        offset: u64,
        buf: &mut [u8],
    ) -> HostIoResult<usize, Self> {
        let len = count.min(buf.len());
        Ok(self.open_file(fd)?.read_at(&mut buf[..len], offset)?)
    }
}

impl HostIoFstat for Target<'_> {
    fn fstat(&mut self, fd: u32) -> HostIoResult<HostIoStat, Self> {
        let metadata = self.open_file(fd)?.metadata()?;
        Ok(HostIoStat {
            st_dev: 0,
            // gdb takes two files with the same path, size and inode for one.
            st_ino: u32::try_from(metadata.ino() & u64::from(u32::MAX)).unwrap_or_default(),
            st_mode: HostIoOpenMode::S_IFREG | HostIoOpenMode::S_IRUSR,
            st_nlink: 1,
            st_uid: 0,
            st_gid: 0,
            st_rdev: 0,
            st_size: metadata.len(),
            st_blksize: metadata.blksize(),
            st_blocks: metadata.blocks(),
            st_atime: 0,
            st_mtime: 0,
            st_ctime: 0,
        })
    }
}

impl HostIoSetfs for Target<'_> {
    fn setfs(&mut self, _fs: FsKind) -> HostIoResult<(), Self> {
        Ok(())
    }
}
