//! What kills the guests when the recorder ends, however it does.
//!
//! A signal for a parent's death would not do: it is about the parent, and `setuid` clears it. But when one
//! end of a pipe is closed, Linux signals the owner of the other. So the recorder holds a pipe for each process
//! group of the guests, with both ends set to give that group `SIGKILL`.

#![allow(unsafe_code)] // fcntl commands that have no safe wrapper

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use hindsight_replay_log::Pid;
use rustix::pipe::{PipeFlags, pipe_with};

const F_SETSIG: i32 = 10;

/// Dropping it kills the group too.
pub struct Lifeline {
    _ends: [OwnedFd; 2],
}

impl Lifeline {
    /// The group need not exist yet, if the process that will lead it does.
    pub fn new(group: Pid) -> io::Result<Self> {
        let ends: [OwnedFd; 2] = pipe_with(PipeFlags::CLOEXEC)?.into();
        let settings =
            [(libc::F_SETOWN, -group.0), (F_SETSIG, libc::SIGKILL), (libc::F_SETFL, libc::O_ASYNC)];
        for (end, (command, value)) in ends.iter().flat_map(|end| settings.map(|it| (end, it))) {
            // SAFETY: these commands take an integer.
            if unsafe { libc::fcntl(end.as_raw_fd(), command, value) } == -1 {
                return Err(io::Error::last_os_error());
            }
        }
        Ok(Self { _ends: ends })
    }
}
