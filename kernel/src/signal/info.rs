//! `siginfo_t`.

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{SigSet, Signal};
use crate::errno::Errno;
use crate::seccomp::CallData;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SigInfo {
    number: i32,
    errno: i32,
    pub code: i32,
    padding: i32,
    /// A union, of which Linux keeps only this much.
    fields: [u64; 4],
    unused: [u64; 10],
}

fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

impl SigInfo {
    fn new(signal: Signal, code: i32, [first, second]: [u64; 2]) -> Self {
        let (number, fields) = (signal.number().into(), [first, second, 0, 0]);
        Self { number, errno: 0, code, padding: 0, fields, unused: [0; 10] }
    }

    pub fn from_kernel(signal: Signal) -> Self {
        Self::new(signal, libc::SI_KERNEL, [0, 0])
    }

    pub fn from_process(signal: Signal, code: i32, pid: Pid, uid: u32) -> Self {
        Self::new(signal, code, [pair(pid.0.cast_unsigned(), uid), 0])
    }

    /// `time` is the child's CPU time in clock ticks.
    pub fn from_child(
        signal: Signal,
        code: i32,
        pid: Pid,
        uid: u32,
        status: i32,
        time: u64,
    ) -> Self {
        let mut info = Self::from_process(signal, code, pid, uid);
        (info.fields[1], info.fields[2]) = (status.cast_unsigned().into(), time);
        info
    }

    /// The process that sent it with a call of the `kill` family, or with a message.
    pub fn sender(&self) -> Option<Pid> {
        let [pid, _uid]: [i32; 2] = zerocopy::transmute!(self.fields[0]);
        matches!(self.code, libc::SI_USER | libc::SI_QUEUE | libc::SI_TKILL | libc::SI_MESGQ)
            .then_some(Pid(pid))
    }

    pub fn from_fault(signal: Signal, code: i32, address: u64) -> Self {
        Self::new(signal, code, [address, 0])
    }

    /// `SIGSYS`.
    pub fn from_call(code: i32, errno: i32, data: &CallData) -> Self {
        Self {
            errno,
            ..Self::new(
                Signal::SIGSYS,
                code,
                [data.rip, pair(data.number.cast_unsigned(), data.architecture)],
            )
        }
    }

    /// With the id of its sender or child as the receiver knows that. One that a guest has filled in stays.
    pub fn named_by(self, local: impl Fn(Pid) -> Pid) -> Self {
        let [pid, _uid]: [i32; 2] = zerocopy::transmute!(self.fields[0]);
        let is_childs = self.number == libc::SIGCHLD
            && (libc::CLD_EXITED..=libc::CLD_CONTINUED).contains(&self.code);
        let has_id = is_childs || matches!(self.code, libc::SI_USER | libc::SI_TKILL);
        if has_id { self.with_sender(local(Pid(pid))) } else { self }
    }

    pub fn from_timer(signal: Signal, timer: i32, overrun: i32, value: u64) -> Self {
        let ids = pair(timer.cast_unsigned(), overrun.cast_unsigned());
        Self::new(signal, libc::SI_TIMER, [ids, value])
    }

    /// What a guest or the world filled in, made to describe `signal`.
    pub fn for_signal(self, signal: Signal) -> Self {
        Self { number: signal.number().into(), unused: [0; 10], ..self }
    }

    pub fn signal(&self) -> Result<Signal, Errno> {
        Signal::new(self.number)
    }

    /// The POSIX timer that sent it, and its overrun.
    pub fn timer(&self) -> Option<(i32, i32)> {
        let [timer, overrun]: [i32; 2] = zerocopy::transmute!(self.fields[0]);
        (self.code == libc::SI_TIMER).then_some((timer, overrun))
    }

    pub fn with_sender(mut self, pid: Pid) -> Self {
        self.fields[0] = self.fields[0] >> 32 << 32 | u64::from(pid.0.cast_unsigned());
        self
    }

    /// Adds the `sigval` that goes with the signal.
    pub fn with_value(mut self, value: u64) -> Self {
        self.fields[1] = value;
        self
    }

    pub fn is_from_timer(&self) -> bool {
        self.code == libc::SI_TIMER
            || self.code == libc::SI_KERNEL
                && self.signal().is_ok_and(|signal| SigSet::TIMERS.contains(signal))
    }
}
