//! Turns a pack back into a directory.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::UNIX_EPOCH;

use super::entries::{Entry, Name, PackReader};
use crate::Writer;
use crate::directory::{Directory, FILES};
use crate::error::{Damage, LogError};
use crate::limits::MOST_ENTRIES;

/// Makes the directory `target`, private to the user, and gives the hash of the pack's bytes.
///
/// If the pack is damaged, what came before the damage stays. After another failure nothing does.
pub fn unpack(pack: &Path, target: &Path) -> Result<[u8; 32], LogError> {
    let reader = PackReader::open(pack)?;
    let root = Directory::create(target)?;
    let mut unpacker = Unpacker { reader, root: root.path(), directories: 0, log_len: None };
    let unpacked = root.create_child(FILES).and_then(|_| unpacker.run());
    if unpacked.as_ref().is_err_and(|error| !error.is_damage() || unpacker.log_len.is_none()) {
        let _ = fs::remove_dir_all(root.path());
    }
    unpacked.map(|()| unpacker.reader.blocks.hash().into())
}

struct Unpacker<'a> {
    reader: PackReader,
    root: &'a Path,
    directories: usize,
    /// `None` until some of the log has been written.
    log_len: Option<u64>,
}

impl Unpacker<'_> {
    fn run(&mut self) -> Result<(), LogError> {
        while let Some(Entry { name, .. }) = self.reader.next_entry()? {
            let place = name.place();
            let path = self.root.join(&place);
            match name {
                Name::Directory(_) => self.make_directories(&place)?,
                Name::Log => self.write(&path, true)?,
                Name::Stored(_) | Name::Attachment(_) => {
                    self.make_directories(place.parent().unwrap_or(&place))?;
                    self.write(&path, false).inspect_err(|_| drop(fs::remove_file(&path)))?;
                }
            }
        }
        self.log_len.map(drop).ok_or_else(|| self.reader.blocks.damaged(Damage::NoHeader))
    }

    fn make_directories(&mut self, place: &Path) -> Result<(), LogError> {
        let mut path = self.root.to_owned();
        for part in place {
            path.push(part);
            if !path.is_dir() {
                self.directories += 1;
                if self.directories > MOST_ENTRIES {
                    return Err(self.reader.blocks.damaged(Damage::TooMany));
                }
                DirBuilder::new().mode(0o700).create(&path).map_err(|it| self.failed(&path, it))?;
            }
        }
        Ok(())
    }

    /// Leaves holes for blocks of zeros.
    fn write(&mut self, path: &Path, is_log: bool) -> Result<(), LogError> {
        let start = self.log_len.filter(|_| is_log);
        let opened = File::options().write(true).create_new(start.is_none()).mode(0o600).open(path);
        let (file, mut len) = (opened.map_err(|it| self.failed(path, it))?, start.unwrap_or(0));
        while let Some(content) = self.reader.next_content()? {
            let end = len + content.len() as u64;
            let is_hole = content.iter().all(|&byte| byte == 0);
            let written =
                if is_hole { file.set_len(end) } else { file.write_all_at(&content, len) };
            written.map_err(|cause| self.failed(path, cause))?;
            len = end;
            if is_log {
                self.log_len = Some(len);
            }
        }
        if path.starts_with(self.root.join(crate::directory::SOURCES)) {
            // gdb warns of a source file that is newer than its program.
            let _ = file.set_modified(UNIX_EPOCH);
        }
        Writer::close_file(file).map_err(|cause| self.failed(path, cause))
    }

    fn failed(&self, path: &Path, cause: io::Error) -> LogError {
        match cause.kind() {
            ErrorKind::AlreadyExists => self.reader.blocks.damaged(Damage::Name),
            _ => LogError::io("write", path.into(), cause),
        }
    }
}
