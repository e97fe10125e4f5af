//! Which endings of a process are crashes.

use hindsight_replay_log::Effect;
use hindsight_vmm::{ExitStatus, Pid};

/// Other signals are how programs stop their children.
const SIGNALS: [i32; 7] = {
    use libc::*;
    [SIGILL, SIGTRAP, SIGABRT, SIGBUS, SIGFPE, SIGSEGV, SIGSYS]
};

#[derive(Clone, Copy)]
pub struct Crash {
    pub pid: Pid,
    pub signal: u8,
}

impl Crash {
    pub fn of(effect: &Effect) -> Option<Self> {
        match *effect {
            Effect::EndProcess { pid, status: ExitStatus::Killed(signal) } => {
                SIGNALS.contains(&signal.into()).then_some(Self { pid, signal })
            }
            _ => None,
        }
    }
}
