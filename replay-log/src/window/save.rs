//! Copying what a recorder has so far into a recording of its own.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use crate::chunk::{ChunkWriter, Kind, LogFile, seal};
use crate::directory::{Directory, FILES, LOG};
use crate::error::LogError;
use crate::writer::encode;
use crate::{Ending, Recording, Trailer, sharing, store};

const BLOCK_BYTES: u64 = 1 << 20;

impl Recording {
    /// Makes a complete recording of the events that it had when it was opened. After an error nothing is left.
    pub fn save_as(&self, target: &Path) -> Result<(), LogError> {
        let root = Directory::create(target)?;
        self.save_into(&root).inspect_err(|_| drop(std::fs::remove_dir_all(root.path())))
    }

    fn save_into(&self, root: &Directory) -> Result<(), LogError> {
        let (index, log) = self.indexer()?.read_to_end()?;
        if index.events() == 0 {
            return Err(LogError::Empty { path: self.path().into() });
        }
        let (own, files) = (self.root.open_child(FILES)?, root.create_child(FILES)?);
        for file in index.files() {
            let stored = store::open(&own, file.hash)?;
            if !sharing::share(&stored.file, &files, &file.hash.to_string()) {
                // The copy is named by what it has.
                if store::put(&files, &stored.file, &Default::default(), |_, _| ())?.hash
                    != file.hash
                {
                    return Err(own.damaged(&file.hash.to_string(), crate::FileDamage::Hash));
                }
            }
        }
        let (mut file, path) = (root.create_file(LOG)?, root.path_of(LOG));
        let len = if index.trailer().is_some() { log.file.len() } else { log.end().len };
        copy(&log.file, len, &mut file)
            .map_err(|cause| LogError::io("write", path.clone(), cause))?;
        seal(&file, len);
        let mut copy = ChunkWriter::at(log.end(), file, path, Default::default())?;
        if index.trailer().is_none() {
            let trailer = Trailer { ending: Ending::Saved, digest: index.digest() };
            copy.write(
                Kind::Trailer,
                index.events().wrapping_add(log.shift.events),
                &encode(&trailer),
            )?;
        }
        copy.check()
    }
}

fn copy(log: &LogFile, len: u64, target: &mut File) -> io::Result<()> {
    let (mut done, mut block) = (0, Vec::new());
    while done < len {
        block.resize(BLOCK_BYTES.min(len - done).try_into().expect("a block is small"), 0);
        log.read_exact_at(&mut block, done)?;
        target.write_all(&block)?;
        done += BLOCK_BYTES;
    }
    Ok(())
}
