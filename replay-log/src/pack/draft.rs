//! A file that gets its name only when it is whole.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::NamedTempFile;

use crate::Writer;

pub enum Draft {
    /// Leaves nothing behind, however the process ends.
    Nameless(File),
    /// For a file system that has no `O_TMPFILE`, such as NFS.
    Hidden(NamedTempFile),
}

fn link_to(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

impl Draft {
    /// Private to the user.
    pub fn beside(path: &Path) -> io::Result<Self> {
        let home = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        match rustix::fs::open(home, flags, Mode::RUSR | Mode::WUSR).map(File::from) {
            Ok(file) if Path::new(&link_to(&file)).exists() => Ok(Self::Nameless(file)),
            _ => tempfile::Builder::new().prefix(".hindsight-").tempfile_in(home).map(Self::Hidden),
        }
    }

    pub fn file(&self) -> &File {
        match self {
            Self::Nameless(file) => file,
            Self::Hidden(file) => file.as_file(),
        }
    }

    /// Never overwrites.
    pub fn publish(self, path: &Path) -> io::Result<File> {
        Writer::close_file(self.file().try_clone()?)?;
        match self {
            Self::Nameless(file) => {
                rustix::fs::linkat(CWD, link_to(&file), CWD, path, AtFlags::SYMLINK_FOLLOW)?;
                Ok(file)
            }
            Self::Hidden(file) => file.persist_noclobber(path).map_err(|error| error.error),
        }
    }
}
