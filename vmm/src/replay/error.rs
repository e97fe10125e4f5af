//! The ways in which a replay cannot go on.

use hindsight_replay_log::{Backing, Cause, LogError, Moment};
use hindsight_translator::VirtualCpu;

use super::Replay;
use crate::error::{VmmError, is_shortage};

/// The most files that one message names.
const MOST_SUSPECTS: usize = 16;

#[derive(Clone, Debug, thiserror::Error)]
#[error(
    "replay diverged at {at}: the recording has {expected}, but {actual}. Last good checks: \
     {last_good}. Likely causes: {}",
    likely_causes.join("; or ")
)]
pub struct Divergence {
    pub at: Moment,
    pub expected: String,
    pub actual: String,
    pub last_good: String,
    /// The likeliest first.
    pub likely_causes: Vec<String>,
}

impl Divergence {
    pub(super) fn suspect_first(&mut self, cause: String) {
        self.likely_causes.retain(|other| *other != cause);
        self.likely_causes.insert(0, cause);
    }
}

pub(super) fn quoted(name: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(name))
}

pub(super) fn outside_write(files: &str) -> String {
    format!("a write to {files} by a process outside the recording")
}

#[derive(Debug, thiserror::Error)]
pub enum ReplayError {
    #[error(transparent)]
    Diverged(Box<Divergence>),
    #[error(transparent)]
    Log(#[from] LogError),
    /// The log is intact, but what it says makes no sense.
    #[error("event {event} is invalid: {reason}")]
    Invalid { event: u64, reason: String },
    /// Nothing is wrong with the recording, but this host cannot replay it.
    #[error(transparent)]
    Machine(VmmError),
}

impl ReplayError {
    pub(super) fn at(event: u64, error: impl Into<VmmError>) -> Self {
        match error.into() {
            VmmError::Invalid(reason) => Self::Invalid { event, reason: reason.to_string() },
            // Only a shortage can refuse a change that the recording host made.
            VmmError::Refused(error) if !is_shortage(&error) => {
                Self::Invalid { event, reason: error.to_string() }
            }
            VmmError::Log(error) => Self::Log(error),
            error => Self::Machine(error),
        }
    }
}

/// A cause as a noun phrase.
pub(super) fn describe(cause: Cause) -> String {
    match cause {
        Cause::Start => "the start".to_owned(),
        Cause::Syscall { number, args } => format!("system call {number} with arguments {args:x?}"),
        Cause::Instruction(instruction) => format!("the instruction {instruction:?}"),
        Cause::Fault(exception) => format!("the exception {exception:?}"),
        Cause::SyscallEnd => "the end of a system call".to_owned(),
        Cause::Signal(number) => format!("signal {number}"),
        Cause::Preempt => "a preemption".to_owned(),
        Cause::Outside => "a change to memory from outside".to_owned(),
    }
}

impl Replay {
    pub(super) fn divergence(&self, expected: String, actual: String) -> ReplayError {
        let (at, last_good, likely_causes) = (self.moment(), self.last_good(), self.suspects());
        ReplayError::Diverged(Box::new(Divergence {
            at,
            expected,
            actual,
            last_good,
            likely_causes,
        }))
    }

    fn last_good(&self) -> String {
        let registers = self.position.event + u64::from(self.has_arrived());
        let when = |event| match event {
            0 => "at the start".to_owned(),
            event => format!("at event {event}"),
        };
        format!("registers {}, memory {}", when(registers), when(self.position.memory_checked))
    }

    /// The known limits that could explain a divergence, and what a report of it needs.
    fn suspects(&self) -> Vec<String> {
        let (header, mut causes) = (self.recording.header(), Vec::new());
        if header.cpu.vendor != VirtualCpu::vendor() {
            causes.push(
                "the CPUs' vendors, which differ in undefined flags, approximate reciprocals and \
                 x87 transcendentals"
                    .to_owned(),
            );
        }
        let is_shared = |object| {
            self.machine.views(object).any(|(_, it)| matches!(it.backing, Backing::Shared { .. }))
        };
        let shared =
            self.machine.objects.changeable_files().filter(|&(object, _)| is_shared(object));
        let names = Vec::from_iter(shared.map(|(_, name)| quoted(name)).take(MOST_SUSPECTS));
        if !names.is_empty() {
            causes.push(outside_write(&names.join(" or ")));
        }
        causes.push(format!(
            "a fault in Hindsight, so please report it: release {} recorded on {} with {:?}, and \
             release {} replayed on {} with {:?}",
            header.release.escape_debug(),
            header.platform.escape_debug(),
            header.cpu.brand,
            env!("CARGO_PKG_VERSION"),
            self.options.platform.name(),
            VirtualCpu::brand(),
        ));
        if self.has_met_uncounted {
            causes.push(
                "an indirect jump into the middle of an instruction while the program ran \
                 directly, which `record --counted` rules out"
                    .to_owned(),
            );
        }
        causes
    }
}
