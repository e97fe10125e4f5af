//! Whether the recorder owes the user's shell a stop.

use std::time::Duration;

use hindsight_vmm::Pid;

use super::Signal;

#[derive(Default)]
pub struct Job {
    /// A stop signal has come from outside, and no `SIGCONT` since.
    is_stop_asked: bool,
    stop: Option<JobStop>,
}

/// A stop of the first process that the shell has not seen.
#[derive(Clone, Copy)]
pub struct JobStop {
    pub signal: Signal,
    pub sender: Option<Pid>,
    pub since: Duration,
}

impl Job {
    /// Notes a signal from outside, and whether it asks the whole job to stop.
    pub fn note_signal(&mut self, signal: Signal, stops_job: bool) {
        self.is_stop_asked = stops_job || self.is_stop_asked && signal != Signal::SIGCONT;
    }

    pub fn is_stop_asked(&self) -> bool {
        self.is_stop_asked
    }

    pub fn pending_stop(&self) -> Option<JobStop> {
        self.stop
    }

    pub fn set_pending_stop(&mut self, stop: Option<JobStop>) {
        self.stop = stop;
    }
}
