//! Makes a pack.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::blocks::{BlockWriter, Kind};
use super::draft::Draft;
use super::encryption::{Recipient, encrypt};
use super::entries::{Entry, Name, Tally};
use crate::directory::LOG;
use crate::error::LogError;
use crate::writer::encode;
use crate::{FileHash, Outline, Recording};

const BLOCK_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub enum Attachment {
    /// The content of this file.
    File(PathBuf),
    Directory,
}

/// Packs the log as it was when the recording was opened, the `stored` files that it names, and
/// attachments under [attachable](super::is_attachable) names. Gives the pack's size.
///
/// It is encrypted if there are recipients. It is private to the user, appears only when it is whole, and never overwrites.
pub fn write_pack(
    recording: &Recording,
    stored: &[FileHash],
    attachments: &BTreeMap<String, Attachment>,
    recipients: &[Recipient],
    output: &Path,
) -> Result<u64, LogError> {
    let failed = |cause: io::Error| match cause.kind() {
        io::ErrorKind::AlreadyExists => LogError::Exists { path: output.into() },
        _ => LogError::io("write", output.into(), cause),
    };
    if output.symlink_metadata().is_ok() {
        return Err(LogError::Exists { path: output.into() });
    }
    let draft = Draft::beside(output).map_err(failed)?;
    match recipients.split_first() {
        None => write_blocks(recording, stored, attachments, &mut draft.file(), output)?,
        Some((first, others)) => {
            let mut out = encrypt(draft.file(), first, others).map_err(failed)?;
            write_blocks(recording, stored, attachments, &mut out, output)?;
            out.finish().map_err(failed)?;
        }
    }
    let file = draft.publish(output).map_err(failed)?;
    Ok(file.metadata().map_err(failed)?.len())
}

fn write_blocks(
    recording: &Recording,
    stored: &[FileHash],
    attachments: &BTreeMap<String, Attachment>,
    out: &mut dyn Write,
    output: &Path,
) -> Result<(), LogError> {
    let failed = |cause| LogError::io("write", output.into(), cause);
    let mut blocks = BlockWriter::new(out).map_err(failed)?;
    blocks.write(Kind::Outline, &encode(&Outline::of(recording)?)).map_err(failed)?;
    let mut packer = Packer { blocks, tally: Tally::default(), output };

    // In the order of need, so that the start of a pack is enough for the start of the replay.
    let log = |bytes: &mut [u8], offset| recording.log.file.read_exact_at(bytes, offset);
    let (log_path, start) =
        (recording.path().join(LOG), recording.log_bytes().min(BLOCK_BYTES as u64));
    packer.add(Name::Log, log, &log_path, 0..start)?;
    for &hash in stored {
        let stored = recording.open_file(hash)?;
        packer.add(
            Name::Stored(hash),
            |bytes, offset| stored.file.read_exact_at(bytes, offset),
            &stored.path,
            0..stored.len,
        )?;
    }
    packer.add(Name::Log, log, &log_path, start..recording.log_bytes())?;
    for (name, attachment) in attachments {
        match attachment {
            Attachment::File(path) => {
                let opened = File::open(path).and_then(|file| Ok((file.metadata()?.len(), file)));
                let (len, file) = opened.map_err(|it| LogError::io("read", path.clone(), it))?;
                packer.add(
                    Name::Attachment(name.clone()),
                    |bytes, offset| file.read_exact_at(bytes, offset),
                    path,
                    0..len,
                )?;
            }
            Attachment::Directory => packer.begin(Name::Directory(name.clone()), 0)?,
        }
    }
    packer.finish().map_err(failed)
}

struct Packer<'a, W: Write> {
    blocks: BlockWriter<W>,
    tally: Tally,
    output: &'a Path,
}

impl<W: Write> Packer<'_, W> {
    fn finish(self) -> io::Result<()> {
        self.blocks.finish()
    }

    fn begin(&mut self, name: Name, len: u64) -> Result<(), LogError> {
        let entry = Entry { name, len };
        let refused = |damage| LogError::Unpackable { name: entry.name.place(), damage };
        self.tally.add(&entry).map_err(refused)?;
        self.write(Kind::Entry, &encode(&entry))
    }

    fn add(
        &mut self,
        name: Name,
        read: impl Fn(&mut [u8], u64) -> io::Result<()>,
        path: &Path,
        part: Range<u64>,
    ) -> Result<(), LogError> {
        self.begin(name, part.end - part.start)?;
        for offset in part.clone().step_by(BLOCK_BYTES) {
            let left = usize::try_from(part.end - offset).unwrap_or(usize::MAX);
            let mut content = vec![0; left.min(BLOCK_BYTES)];
            read(&mut content, offset).map_err(|cause| LogError::io("read", path.into(), cause))?;
            self.write(Kind::Data, &content)?;
        }
        Ok(())
    }

    fn write(&mut self, kind: Kind, content: &[u8]) -> Result<(), LogError> {
        let written = self.blocks.write(kind, content);
        written.map_err(|cause| LogError::io("write", self.output.into(), cause))
    }
}
