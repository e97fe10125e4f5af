//! The output of a replayed program and of its assertions.

use hindsight_replay_log::{Moment, Pid, Stream};

/// Where a replay's text goes.
pub trait Console {
    /// The recorded time of the text that follows.
    fn clock(&mut self, _unix_nanos: u64) {}
    /// The process that has written the output that follows, and the moment of its call.
    fn origin(&mut self, _pid: Pid, _moment: Moment) {}
    /// The recorded program's output.
    fn output(&mut self, stream: Stream, bytes: &[u8]);
    /// What an assertion wrote to descriptor 1 or 2.
    fn assertion_output(&mut self, bytes: &[u8]);
    /// One `VASSERT_LOG`.
    fn assertion_log(&mut self, moment: Moment, tid: Pid, text: &[u8]);
}

/// A console that drops everything.
pub struct Silence;

impl Console for Silence {
    fn output(&mut self, _: Stream, _: &[u8]) {}
    fn assertion_output(&mut self, _: &[u8]) {}
    fn assertion_log(&mut self, _: Moment, _: Pid, _: &[u8]) {}
}
