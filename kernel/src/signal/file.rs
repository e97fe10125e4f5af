//! `signalfd(2)`: descriptors from which a thread reads its own pending signals.

use std::ops::ControlFlow;
use std::rc::Rc;

use super::pipe::SignalPipe;
use super::{SigInfo, SigSet};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::buffers::Buffers;
use crate::file::{FileOps, OpenFile};
use crate::task::Task;
use crate::world::ErrnoResult;

/// The size of `struct signalfd_siginfo`.
const RECORD_LEN: usize = 128;

pub struct SignalFd(Rc<SignalPipe>);

impl SignalFd {
    pub fn set_mask(&self, mask: SigSet) {
        self.0.set_mask(mask);
    }
}

impl FileOps for SignalFd {
    fn path(&self, _: &OpenFile) -> ErrnoResult<Vec<u8>> {
        Ok(b"anon_inode:[signalfd]".to_vec())
    }

    fn read_records(
        &self,
        task: &mut Task,
        file: &Rc<OpenFile>,
        buffers: Buffers,
    ) -> ControlFlow<SysResult, Buffers> {
        ControlFlow::Break(task.read_signals(Rc::clone(file), Rc::clone(&self.0), buffers))
    }
}

impl Task<'_> {
    /// Of `flags` only `O_NONBLOCK` matters.
    pub fn new_signal_file(&mut self, mask: SigSet, flags: i32) -> ErrnoResult<Rc<OpenFile>> {
        let ends = self.world().create_pipe(self.caller(), flags & libc::O_NONBLOCK)?;
        let [reader, writer] = ends.map(|end| self.world_file(end));
        let pipe = SignalPipe::new(mask, writer);
        let file = OpenFile::new(reader, SignalFd(Rc::clone(&pipe)));
        self.kernel.signal_pipes.add(file.downgrade(), &pipe);
        Ok(file)
    }

    /// Makes each signalfd that the thread holds poll as it should for this thread.
    pub fn refresh_signal_files(&self) {
        let pending = || self.thread().signals.pending.set() | self.process().signals.pending.set();
        self.kernel
            .signal_pipes
            .refresh(self.world(), pending, |file| self.files().table.holds(file));
    }

    /// Whether [`Self::refresh_signal_files`] would change nothing.
    pub fn are_signal_files_fresh(&self) -> bool {
        let pending = self.thread().signals.pending.set() | self.process().signals.pending.set();
        self.kernel.signal_pipes.are_fresh(pending, |file| self.files().table.holds(file))
    }

    fn read_signals(
        &mut self,
        file: Rc<OpenFile>,
        pipe: Rc<SignalPipe>,
        mut buffers: Buffers,
    ) -> SysResult {
        if buffers.remaining() < RECORD_LEN {
            return Err(Errno::EINVAL.into());
        }
        retry_blocking(self, Blocking::AsFile, move |task| {
            let mask = pipe.mask();
            while buffers.remaining() >= RECORD_LEN
                && let Some(info) = task.dequeue_any_signal(mask)
            {
                let done = buffers.done();
                if let Err(error) = buffers.scatter(task, &record(info)) {
                    return Attempt::failed(error, done);
                }
            }
            task.refresh_signal_files();
            Ok(match buffers.done() {
                0 => Attempt::unready(&file, libc::POLLIN, 0),
                done => Attempt::Done(done as u64),
            })
        })
    }
}

/// Rearranges a `siginfo_t`, whose code and number say which member of its union counts.
fn record(info: SigInfo) -> [u8; RECORD_LEN] {
    // Each is a field's offset in the first structure, its offset in the second, and its length.
    type Fields = &'static [(usize, usize, usize)];
    const SENT: Fields = &[(16, 12, 8)];
    const QUEUED: Fields = &[(16, 12, 8), (24, 44, 4), (24, 48, 8)];
    const TIMER: Fields = &[(16, 24, 4), (20, 32, 4), (24, 44, 4), (24, 48, 8)];
    const CHILD: Fields = &[(16, 12, 8), (24, 40, 4), (32, 56, 16)];
    const FAULT: Fields = &[(16, 72, 8)];
    const POLL: Fields = &[(16, 28, 4), (24, 20, 4)];
    let number = info.signal().map_or(0, |signal| i32::from(signal.number()));
    let fields = match (info.code, number) {
        (libc::SI_TIMER, _) => TIMER,
        (libc::SI_SIGIO, _) => POLL,
        (..0, _) => QUEUED,
        (libc::SI_USER | libc::SI_KERNEL.., _) => SENT,
        (_, libc::SIGCHLD) => CHILD,
        (_, libc::SIGILL | libc::SIGFPE | libc::SIGSEGV | libc::SIGBUS | libc::SIGTRAP) => FAULT,
        _ => POLL,
    };
    let (from, mut to): ([u8; 128], _) = (zerocopy::transmute!(info), [0; RECORD_LEN]);
    for &(source, target, len) in [(0, 0, 12)].iter().chain(fields) {
        to[target..][..len].copy_from_slice(&from[source..][..len]);
    }
    to
}
