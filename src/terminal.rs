//! The standard streams. Unlike `println!`, nothing here panics when the reader has gone.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use anyhow::{Context, Result};
use hindsight_replay_log::Writer;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::FileType;
use rustix::io::Errno;

use crate::text::printable;
use crate::watchdog;

/// A stream with no buffer. It waits even if another process has made the file non-blocking.
pub struct Unbuffered<F>(pub F);

impl<F: AsFd> Write for Unbuffered<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        loop {
            match rustix::io::write(&self.0, bytes) {
                Err(Errno::AGAIN) => poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], None)?,
                result => return Ok(result?),
            };
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A stream that stops waiting for its reader, with `TimedOut`, once Hindsight is due to end.
pub struct Impatient<F>(pub F);

impl<F: AsFd> Write for Impatient<F> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        const ROUND: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };
        const MOST_ROUNDS: u32 = 10;
        /// The rounds of waiting since the end fell due.
        static ROUNDS: AtomicU32 = AtomicU32::new(0);

        if rustix::fs::fstat(&self.0).is_ok_and(|it| FileType::from_raw_mode(it.st_mode).is_file())
        {
            return Unbuffered(&self.0).write(bytes);
        }
        loop {
            let has_waited = watchdog::is_end_due() && ROUNDS.load(Relaxed) >= MOST_ROUNDS;
            let patience = if has_waited { Timespec::default() } else { ROUND };
            if poll(&mut [PollFd::new(&self.0, PollFlags::OUT)], Some(&patience))? != 0 {
                // A pipe that polls as writable has room for this much.
                return Unbuffered(&self.0).write(&bytes[..bytes.len().min(libc::PIPE_BUF)]);
            }
            if has_waited {
                return Err(io::ErrorKind::TimedOut.into());
            }
            ROUNDS.fetch_add(watchdog::is_end_due().into(), Relaxed);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One line of Hindsight's own on standard error.
pub fn say(message: impl Display) {
    say_lines([format!("hindsight: {message}")]);
}

pub fn warn(message: impl Display) {
    say(format_args!("warning: {message}"));
}

pub fn warn_incomplete() {
    warn("the recording is incomplete: it stops before the program's end");
}

/// An error and its causes on one line, leaving out a cause that is already quoted.
pub fn say_error(error: &anyhow::Error) {
    let mut line = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    say(line);
}

/// Lines on standard error. They may quote the guest, so each is escaped.
pub fn say_lines(lines: impl IntoIterator<Item = String>) {
    let text: String = lines.into_iter().map(|line| printable(line) + "\n").collect();
    let _ = Impatient(io::stderr()).write_all(text.as_bytes());
}

/// A verb's answer, on standard output.
pub fn answer(text: impl AsRef<[u8]>) -> Result<()> {
    check_output(Unbuffered(io::stdout()).write_all(text.as_ref()))
}

/// Call after the last write. A reader that has seen enough, such as `head`, is no error.
pub fn check_output(written: io::Result<()>) -> Result<()> {
    let flush = |()| Writer::close_file(io::stdout().as_fd().try_clone_to_owned()?.into());
    match written.and_then(flush) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

/// Rows of a label and a value, with the values in a column.
pub fn table(rows: &[(&str, String)]) -> String {
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    rows.iter().map(|(label, value)| format!("{label:width$}  {}\n", printable(value))).collect()
}
