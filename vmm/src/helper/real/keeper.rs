//! A process that keeps the memory of one that is about to end or execute, and nothing else of it.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use hindsight_abi::batch::MOST_CALLS;
use hindsight_replay_log::Pid;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Signal, pidfd_send_signal};

use crate::error::VmmError;
use crate::helper::remote::read_process;
use crate::helper::{Call, Helper, arg};

/// Any thread can use it. Dropping it ends the process and waits for that, but does not reap it.
pub struct Keeper {
    pub pid: Pid,
    pidfd: OwnedFd,
    /// The space's `/proc/PID/mem`, if Linux refuses the quicker way to its memory.
    file: Option<File>,
}

impl Keeper {
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        match &self.file {
            Some(file) => file.read_exact_at(bytes, address),
            None if read_process(self.pid, address, bytes)? == bytes.len() => Ok(()),
            None => Err(io::ErrorKind::UnexpectedEof.into()),
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let _ = pidfd_send_signal(&self.pidfd, Signal::KILL);
        let _ = rustix::io::retry_on_intr(|| {
            poll(&mut [PollFd::new(&self.pidfd, PollFlags::IN)], None)
        });
    }
}

impl Helper {
    /// The keeper first makes `calls`. There is none if the host has no room for it.
    pub fn keep_memory(&self, calls: &[Call]) -> Result<Option<Keeper>, VmmError> {
        let before = self.free_task()?;
        self.check_alive()?;
        let file = self.tasks().memory_file.borrow().as_ref().map(File::try_clone).transpose();
        let Ok(file) = file else { return Ok(None) };
        let task = match self.clone_task(0) {
            Err(VmmError::Refused(_) | VmmError::Host { .. }) => return Ok(None),
            task => task?,
        };
        self.select(&task)?;
        let name = self.scratch(0, b"hindsight-guest\0");
        let root = self.scratch(16, b"/\0");
        let first = [
            self.mask(true),
            Call::new(libc::SYS_close_range, &[0, u32::MAX.into()]),
            Call::new(libc::SYS_chdir, &[root]),
            Call::new(libc::SYS_prctl, &[arg(libc::PR_SET_NAME), name]),
        ];
        let mut is_ready = true;
        for batch in [&first, calls].concat().chunks(MOST_CALLS) {
            is_ready &= self.batch(batch)?.is_ok();
        }
        self.select(&before)?;
        let pidfd = task.process.pidfd.try_clone().ok().filter(|_| is_ready && !task.is_gone());
        if pidfd.is_none() {
            self.tasks().board.end_process(task.pid());
        }
        Ok(pidfd.map(|pidfd| Keeper { pid: task.pid(), pidfd, file }))
    }
}
