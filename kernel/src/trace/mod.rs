//! `ptrace` among guests. The host knows nothing of it, and replay sees only what a tracer has changed.
//!
//! A tracee that **stops** gets no turn until its tracer resumes it. What it was doing then goes on, in a continuation.
//! As on Linux, any signal interrupts its system call, whose result is a code for restarting until it next runs.

mod calls;
mod debug_registers;
mod life;
mod step;
mod stop;

use std::collections::BTreeSet;
use std::time::Duration;

use hindsight_vmm::{ExitStatus, Pid, RawSyscall};

pub use self::debug_registers::DebugRegisters;
pub use self::stop::Readiness;
use crate::entry::Gate;
use crate::error::RunError;
use crate::signal::SigInfo;
use crate::task::Task;

/// What a thread does once it has been resumed. It is given the signal that the tracer has passed on.
type AfterStop = Box<dyn FnOnce(&mut Task, Option<SigInfo>) -> Result<(), RunError>>;

/// One thread's part. Some of it outlasts the tracer's detaching.
#[derive(Default)]
pub struct ThreadTrace {
    pub tracee: Option<Tracee>,
    pub stop: Option<TraceStop>,
    then: Option<AfterStop>,
    injected: Option<SigInfo>,
    /// `orig_rax`: the system call that it is in or has just left.
    pub call: Option<u64>,
    pub gate: Gate,
    /// When that call began.
    began: Duration,
    restart: Option<Restart>,
    /// The trap flag is set, and not by the guest.
    is_armed: bool,
    held: Option<step::HeldRounds>,
    pub habits: TracerHabits,
}

/// What a tracer is likely to ask for next.
#[derive(Default)]
pub struct TracerHabits {
    /// The stopped tracee that it has heard of or named since its last slice began.
    pub latest: Option<Pid>,
    /// The codes of the stops at which it has read a vector state.
    pub vector_stops: BTreeSet<i32>,
}

#[derive(Clone)]
pub struct Tracee {
    pub tracer: Tracer,
    pub is_seized: bool,
    /// `PTRACE_O_*`.
    pub options: i32,
    pub calls: CallTracing,
    pub steps: bool,
    /// For `PTRACE_GETEVENTMSG`.
    pub message: u64,
    /// It is to stop with `PTRACE_EVENT_STOP`, or to join its process's stop.
    pub owes_trap: bool,
    /// It is to stop with this event and message before its system call returns.
    event: Option<(i32, u64)>,
    pub debug: DebugRegisters,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Tracer {
    pub pid: Pid,
    pub tid: Pid,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CallTracing {
    Off,
    /// `PTRACE_SYSCALL`.
    Stop,
    /// `PTRACE_SYSEMU`.
    Emulate,
}

#[derive(Clone, Copy)]
pub struct TraceStop {
    /// The signal, and above it the event.
    pub code: i32,
    /// A group stop has none, unless the tracee was seized.
    pub info: Option<SigInfo>,
    pub kind: StopKind,
    pub is_reported: bool,
    /// No other stop of any thread has it.
    pub number: u64,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StopKind {
    CallEntry,
    CallExit,
    Seccomp,
    /// After `PTRACE_LISTEN`. The tracer can only interrupt it.
    Listening,
    Other,
}

/// What `restart_syscall` goes on with.
#[derive(Clone, Copy)]
struct Restart {
    call: RawSyscall,
    began: Duration,
}

/// A tracee that has ended, and that its tracer has yet to wait for.
#[derive(Clone, Copy)]
pub struct TraceeExit {
    pub tracer: Tracer,
    pub tid: Pid,
    pub group: Pid,
    pub uid: u32,
    pub status: ExitStatus,
}

#[derive(Default)]
pub struct Tracing {
    /// Until a guest has been traced, nobody needs to look for tracees.
    is_used: bool,
    exits: Vec<TraceeExit>,
    stops: u64,
}

impl Tracee {
    pub fn new(tracer: Tracer, is_seized: bool, options: i32) -> Self {
        let (calls, debug) = (CallTracing::Off, DebugRegisters::default());
        Self {
            tracer,
            is_seized,
            options,
            calls,
            steps: false,
            message: 0,
            owes_trap: false,
            event: None,
            debug,
        }
    }

    /// `event` is a `PTRACE_EVENT_*`.
    pub fn wants(&self, event: i32) -> bool {
        self.options >> event & 1 != 0
    }

    /// Whether the kernel must see each of its system calls and instructions.
    pub fn is_watched(&self) -> bool {
        self.calls != CallTracing::Off || self.steps || self.debug.is_enabled()
    }
}

impl ThreadTrace {
    /// Whether it has a tracer, or something left to do from one.
    pub fn is_active(&self) -> bool {
        self.tracee.is_some() || self.then.is_some() || self.call.is_some() || self.is_armed
    }
}

impl Task<'_> {
    pub fn tracee(&self) -> Option<&Tracee> {
        self.thread().trace.tracee.as_ref()
    }

    pub fn tracee_mut(&mut self) -> Option<&mut Tracee> {
        self.thread_mut().trace.tracee.as_mut()
    }
}
