//! A job's output, kept until the jobs before it have had theirs shown.

use hindsight_vmm::{Console, Moment, Pid, Stream};

/// One call of a [`Console`], and the recorded time at which it was made.
pub struct Output {
    source: Source,
    bytes: Vec<u8>,
    unix_nanos: u64,
}

enum Source {
    Program(Stream, (Pid, Moment)),
    Assertion,
    Log(Moment, Pid),
}

impl Output {
    pub fn size(&self) -> usize {
        self.bytes.len()
    }

    pub fn write_to(&self, console: &mut dyn Console) {
        console.clock(self.unix_nanos);
        match self.source {
            Source::Program(stream, (pid, moment)) => {
                console.origin(pid, moment);
                console.output(stream, &self.bytes);
            }
            Source::Assertion => console.assertion_output(&self.bytes),
            Source::Log(moment, tid) => console.assertion_log(moment, tid, &self.bytes),
        }
    }
}

/// A console that hands each call to a function.
pub struct Relay<F> {
    send: F,
    origin: (Pid, Moment),
    unix_nanos: u64,
}

impl<F: Fn(Output)> Relay<F> {
    pub fn new(send: F) -> Self {
        Self { send, origin: (Pid::default(), Moment::after(0)), unix_nanos: 0 }
    }

    fn relay(&self, source: Source, bytes: &[u8]) {
        (self.send)(Output { source, bytes: bytes.to_vec(), unix_nanos: self.unix_nanos });
    }
}

impl<F: Fn(Output)> Console for Relay<F> {
    fn clock(&mut self, unix_nanos: u64) {
        self.unix_nanos = unix_nanos;
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.relay(Source::Program(stream, self.origin), bytes);
    }

    fn origin(&mut self, pid: Pid, moment: Moment) {
        self.origin = (pid, moment);
    }

    fn assertion_output(&mut self, bytes: &[u8]) {
        self.relay(Source::Assertion, bytes);
    }

    fn assertion_log(&mut self, moment: Moment, tid: Pid, text: &[u8]) {
        self.relay(Source::Log(moment, tid), text);
    }
}
