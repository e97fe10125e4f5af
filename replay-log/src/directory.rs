//! A directory of a recording, reached through a descriptor.
//!
//! The recorder's working directory and umask may be the guest's, so nothing here depends on them.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, Mode, OFlags};
use rustix::io::Errno;

use crate::error::{FileDamage, LogError};
use crate::{FileHash, pack};

/// The name of the log in a recording.
pub const LOG: &str = "log";
/// The name of the directory of stored files in a recording.
pub const FILES: &str = "files";
/// A cache that replays keep there, which is no part of the recording.
pub const CHECKPOINTS: &str = "checkpoints";
/// The name of the directory of separate debug files that a pack may bring.
pub const DEBUG: &str = "debug";
/// The same for source files.
pub const SOURCES: &str = "sources";

/// The next [`LOG`] of a window, until it is whole.
pub(crate) const NEXT_LOG: &str = "log.next";

/// That of a further file of the log.
pub(crate) fn segment_name(number: u64) -> String {
    format!("{LOG}.{number}")
}

/// Whether an entry of a recording holds some of its log.
pub fn is_log_part(name: &std::ffi::OsStr) -> bool {
    let number = name.to_str().and_then(|name| name.rsplit_once('.')?.1.parse().ok());
    name == LOG || name == NEXT_LOG || number.is_some_and(|it| *name == *segment_name(it))
}

const DIRECTORY: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

#[derive(Debug)]
pub(crate) struct Directory {
    fd: OwnedFd,
    /// Absolute. For messages, and for other programs that need a stored file.
    path: PathBuf,
    /// The pack that it is a copy of, and what keeps the copy from being removed.
    pack: Option<(PathBuf, File)>,
}

impl Directory {
    /// A pack is opened as its unpacked copy.
    pub fn open(path: &Path) -> Result<Self, LogError> {
        let failed = |cause: io::Error| LogError::io("open", path.into(), cause);
        match fs::open(path, DIRECTORY, Mode::empty()) {
            Ok(fd) => Ok(Self { fd, path: path.canonicalize().map_err(failed)?, pack: None }),
            Err(Errno::NOTDIR) => {
                let (copy, lease) = pack::unpacked(path)?;
                let origin = path.canonicalize().map_err(failed)?;
                Ok(Self { pack: Some((origin, lease)), ..Self::open(&copy)? })
            }
            Err(cause) => Err(failed(cause.into())),
        }
    }

    pub fn create(path: &Path) -> Result<Self, LogError> {
        match make_private(CWD, path) {
            Ok(()) => Self::open(path).inspect_err(|_| drop(std::fs::remove_dir(path))),
            Err(Errno::EXIST) => Err(LogError::Exists { path: path.into() }),
            Err(cause) => Err(LogError::io("create", path.into(), cause)),
        }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn origin(&self) -> &Path {
        self.pack.as_ref().map_or(&self.path, |(pack, _)| pack)
    }

    pub fn path_of(&self, name: &str) -> PathBuf {
        self.path.join(name)
    }

    pub fn has(&self, name: &str) -> bool {
        !matches!(fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW), Err(Errno::NOENT))
    }

    pub fn create_child(&self, name: &str) -> Result<Self, LogError> {
        make_private(&self.fd, Path::new(name))
            .map_err(|cause| LogError::io("create", self.path_of(name), cause))?;
        self.open_child(name)
    }

    pub fn open_child(&self, name: &str) -> Result<Self, LogError> {
        Ok(Self { fd: self.open_entry(name, DIRECTORY)?, path: self.path_of(name), pack: None })
    }

    /// Makes a file that only its owner can read, and opens it for writing.
    pub fn create_file(&self, name: &str) -> Result<File, LogError> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mode = Mode::RUSR | Mode::WUSR;
        let fd = fs::openat(&self.fd, name, flags, mode)
            .map_err(|cause| LogError::io("create", self.path_of(name), cause))?;
        // Undoes the umask. A file system with no modes refuses, and has nothing to undo.
        let _ = fs::fchmod(&fd, mode);
        Ok(fd.into())
    }

    /// A file with no name, if the file system can make one.
    pub fn create_unnamed(&self) -> Option<File> {
        let flags = OFlags::RDWR | OFlags::TMPFILE | OFlags::CLOEXEC;
        fs::openat(&self.fd, ".", flags, Mode::RUSR | Mode::WUSR).ok().map(File::from)
    }

    /// Gives such a file a name, and says whether that was free.
    pub fn name_file(&self, file: &File, name: &str) -> Result<bool, LogError> {
        let _ = fs::fchmod(file, Mode::RUSR | Mode::WUSR);
        self.link_file(file, name)
    }

    /// The same for any file, whose mode stays.
    pub fn link_file(&self, file: &File, name: &str) -> Result<bool, LogError> {
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        match fs::linkat(CWD, path, &self.fd, name, AtFlags::SYMLINK_FOLLOW) {
            Ok(()) => Ok(true),
            Err(Errno::EXIST) => Ok(false),
            Err(cause) => Err(LogError::io("create", self.path_of(name), cause)),
        }
    }

    /// Opens a regular file and gives its length. Follows no link, and does not wait on a FIFO.
    pub fn open_file(&self, name: &str) -> Result<(File, u64), LogError> {
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = File::from(self.open_entry(name, flags)?);
        match file.metadata() {
            Ok(metadata) if metadata.is_file() => Ok((file, metadata.len())),
            Ok(_) => Err(self.damaged(name, FileDamage::WrongType)),
            Err(cause) => Err(LogError::io("read", self.path_of(name), cause)),
        }
    }

    /// A description of the directory itself, which can be locked.
    pub fn to_file(&self) -> io::Result<File> {
        Ok(fs::openat(&self.fd, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?.into())
    }

    pub fn status_of(&self, name: &str) -> Option<fs::Stat> {
        fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW).ok()
    }

    /// The stored files in it. They are found through the descriptor, so it may have been moved.
    pub fn hashes(&self) -> Result<Vec<FileHash>, LogError> {
        let list = || {
            let entries = fs::Dir::new(self.to_file()?)?.collect::<Result<Vec<_>, _>>()?;
            Ok(entries.iter().filter_map(|it| FileHash::named(it.file_name().to_bytes())).collect())
        };
        list().map_err(|cause: io::Error| LogError::io("read", self.path.clone(), cause))
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<(), LogError> {
        fs::renameat(&self.fd, from, &self.fd, to)
            .map_err(|cause| LogError::io("create", self.path_of(to), cause))
    }

    /// Gives a file the same name in `other`, and says whether that has it now.
    pub fn link(&self, name: &str, other: &Self) -> bool {
        let linked = fs::linkat(&self.fd, name, &other.fd, name, AtFlags::empty());
        matches!(linked, Ok(()) | Err(Errno::EXIST))
    }

    pub fn remove_file(&self, name: &str) -> Result<(), LogError> {
        fs::unlinkat(&self.fd, name, AtFlags::empty())
            .map_err(|cause| LogError::io("remove", self.path_of(name), cause))
    }

    pub fn damaged(&self, name: &str, damage: FileDamage) -> LogError {
        LogError::DamagedFile { path: self.path_of(name), damage }
    }

    fn open_entry(&self, name: &str, flags: OFlags) -> Result<OwnedFd, LogError> {
        fs::openat(&self.fd, name, flags | OFlags::NOFOLLOW, Mode::empty()).map_err(|cause| {
            match cause {
                Errno::NOENT => self.damaged(name, FileDamage::Missing),
                Errno::LOOP | Errno::NOTDIR | Errno::NXIO => {
                    self.damaged(name, FileDamage::WrongType)
                }
                _ => LogError::io("open", self.path_of(name), cause),
            }
        })
    }
}

fn make_private(parent: impl std::os::fd::AsFd, path: &Path) -> Result<(), Errno> {
    fs::mkdirat(&parent, path, Mode::RWXU)?;
    // As in `create_file`.
    let _ = fs::chmodat(&parent, path, Mode::RWXU, AtFlags::empty());
    Ok(())
}
