//! The standard streams, as a simulation gets them.

use std::cell::Cell;
use std::io::{self, IsTerminal, Write};

use hindsight_model_world::Streams;
use hindsight_vmm::Stream;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::interrupt::{self, Deadline};
use crate::terminal::Impatient;
use crate::watchdog;

/// How often a wait for input looks at the deadline.
const PATIENCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };

/// The guests are never told that their output could not be written.
pub struct RealStreams {
    deadline: Deadline,
    pub stdout_error: Cell<Option<io::Error>>,
}

impl RealStreams {
    pub fn new(deadline: Deadline) -> Self {
        Self { deadline, stdout_error: Cell::new(None) }
    }
}

/// Fills `buf` unless the input ends first. What is typed could not be had again, so a terminal
/// counts as empty.
pub fn read_input(buf: &mut [u8], gives_up: &dyn Fn() -> bool) -> usize {
    let (stdin, mut len) = (io::stdin(), 0);
    while len < buf.len() && !stdin.is_terminal() && !gives_up() {
        if poll(&mut [PollFd::new(&stdin, PollFlags::IN)], Some(&PATIENCE)).is_ok_and(|it| it != 0)
        {
            match rustix::io::read(&stdin, &mut buf[len..]) {
                Ok(more @ 1..) => len += more,
                Err(Errno::AGAIN | Errno::INTR) => {}
                _ => break,
            }
        }
    }
    len
}

impl Streams for RealStreams {
    fn read(&self, buf: &mut [u8]) -> usize {
        read_input(buf, &|| self.deadline.says_stop())
    }

    fn write(&self, stream: Stream, bytes: &[u8]) {
        let written = match stream {
            Stream::Stdout => Impatient(io::stdout()).write_all(bytes),
            Stream::Stderr => Impatient(io::stderr()).write_all(bytes),
        };
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                interrupt::note_broken_pipe()
            }
            // The run is about to be stopped, and its recording has the output.
            Err(error) if error.kind() == io::ErrorKind::TimedOut && watchdog::is_end_due() => {}
            Err(error) if stream == Stream::Stdout => self.stdout_error.set(Some(error)),
            _ => {}
        }
    }
}
