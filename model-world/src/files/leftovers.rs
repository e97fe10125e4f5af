//! The files that guests have written, as a run leaves them.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use hindsight_kernel::world::ErrnoResult;
use hindsight_vmm::LeftFile;
use rustix::fs::{MemfdFlags, memfd_create};

use super::{Body, DISK_PAGES, Inode, Tree};

/// A sparse file can be far longer than the disk. The shortest are kept, up to this in all.
const MOST_BYTES: u64 = DISK_PAGES << 12;
const MOST_FILES: usize = 1 << 19;
const MOST_PATH_BYTES: usize = 1 << 12;
const BLOCK: u64 = 1 << 16;

impl Tree {
    /// With their lengths and paths. Those that were last changed at `planted` are the model's own.
    fn written_files(&self, planted: [i64; 2]) -> Vec<(u64, Vec<u8>, Rc<Inode>)> {
        let (mut found, mut left) = (Vec::new(), vec![(Vec::new(), Rc::clone(&self.root))]);
        while let Some((path, inode)) = left.pop() {
            match &inode.body {
                Body::Directory(directory) if path.len() < MOST_PATH_BYTES => {
                    left.extend(directory.borrow().entries.iter().filter_map(|(name, entry)| {
                        Some(([&path[..], b"/", name].concat(), entry.clone()?))
                    }));
                }
                Body::Regular(data)
                    if !data.borrow().is_hosts(&path) && inode.stat().changed != planted =>
                {
                    found.push((inode.stat().len, path, Rc::clone(&inode)));
                }
                _ => {}
            }
        }
        found
    }

    /// One file that holds them all, and where each lies in it.
    pub fn leftovers(&self, planted: [i64; 2]) -> ErrnoResult<(File, Vec<LeftFile>)> {
        let mut written = self.written_files(planted);
        written.sort_by(|a, b| (a.0, &a.1).cmp(&(b.0, &b.1)));
        let all = File::from(memfd_create("hindsight-leftovers", MemfdFlags::CLOEXEC)?);
        let (mut files, mut end) = (Vec::new(), 0);
        for (len, path, inode) in written.into_iter().take(MOST_FILES) {
            // The host may have taken away the file under it.
            let is_kept = end + len <= MOST_BYTES && copy(&inode, &all, end).is_ok();
            files.push(LeftFile { path: path.into(), len, offset: is_kept.then_some(end) });
            end += if is_kept { len } else { 0 };
            all.set_len(end)?;
        }
        files.sort_by(|a, b| a.path.cmp(&b.path));
        Ok((all, files))
    }
}

/// Holes stay holes.
fn copy(inode: &Inode, target: &File, start: u64) -> ErrnoResult<()> {
    let (data, mut offset) = (inode.data()?.borrow(), 0);
    while let Some(filled) = data.next_filled(offset).filter(|&it| it < data.len()) {
        target.write_all_at(&data.copy(filled, BLOCK)?, start + filled)?;
        offset = filled + BLOCK;
        hindsight_kernel::Heartbeat::beat();
    }
    Ok(())
}
