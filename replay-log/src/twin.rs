//! A second copy of a file that is being stored, which a thread of its own writes from the same blocks.

use std::fs::File;
use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;

use crate::{spawn_with_signals_blocked, store};

const MOST_QUEUED_BLOCKS: usize = 16;

pub(crate) struct Twin {
    blocks: SyncSender<(u64, Vec<u8>)>,
    /// It gives the number of bytes.
    thread: JoinHandle<io::Result<u64>>,
}

impl Twin {
    pub fn begin(target: &File) -> io::Result<Self> {
        let target = target.try_clone()?;
        let (blocks, queue) = sync_channel::<(u64, Vec<u8>)>(MOST_QUEUED_BLOCKS);
        let work = move || {
            let write = |(offset, block): (u64, Vec<u8>)| {
                store::write_block(&target, offset, &block).map(|()| block.len() as u64)
            };
            queue.into_iter().map(write).sum()
        };
        Ok(Self { blocks, thread: spawn_with_signals_blocked("hindsight-twin", work)? })
    }

    pub fn add(&self, offset: u64, block: &[u8]) {
        // If the thread has failed, `finish` says so.
        let _ = self.blocks.send((offset, block.to_vec()));
    }

    /// Gives the number of bytes that it has.
    pub fn finish(self) -> io::Result<u64> {
        drop(self.blocks);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}
