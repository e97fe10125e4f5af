//! Crashes by a signal: of a process that it has killed, or that has ended in its handler.

use std::collections::BTreeMap;
use std::ops::Range;

use hindsight_replay_log::{Cause, Crash as Fatal, Effect, Event, Recording, Register};
use hindsight_symbols::SIGNAL_FRAME;
use hindsight_vmm::{Moment, Pid, Storage, ThreadId, UserAddr, descriptor_written};

use super::Examiner;
use crate::error::{AnalysisError, Result};
use crate::origin::{origin, suspects};
use crate::report::{Crash, CrashKind, MOST_CRASHES, MOST_ORIGINS};

/// A handler that leaves by `siglongjmp` is never seen to return.
const MOST_NESTED: usize = 16;
/// `abort` follows its message within so many of its thread's events, and that may be in as many pieces.
const MOST_BEFORE_ABORT: u64 = 12;

#[derive(Clone)]
struct Taken {
    signal: u8,
    /// That of the fault, or else of the signal.
    event: u64,
    is_fault: bool,
    rip: UserAddr,
    /// What the processor has named.
    address: Option<u64>,
    /// The events just before in which the thread wrote to its standard error.
    complaints: Vec<u64>,
}

#[derive(Default)]
struct Thread {
    pid: Pid,
    /// The signals whose handlers may not have returned.
    taken: Vec<Taken>,
    /// The event and the address of a fault whose signal is yet to come.
    fault: Option<(u64, UserAddr)>,
    /// A fault whose handler has just returned to its instruction. Rust's does that to die of it.
    retried: Option<Taken>,
    complaints: Vec<u64>,
    since_complaint: u64,
}

/// The end of a process, one of whose threads may have been in a crash.
pub struct Death {
    event: u64,
    thread: ThreadId,
    taken: Vec<Taken>,
    /// The last of those has killed it.
    is_killed: bool,
}

/// Those in the span, as far as the log can be read.
pub fn deaths(recording: &Recording, span: Range<Moment>, stop: &dyn Fn() -> bool) -> Vec<Death> {
    let (mut threads, mut deaths) = (BTreeMap::<ThreadId, Thread>::new(), Vec::new());
    for (number, event) in (0..).zip(recording.events().into_iter().flatten().map_while(Result::ok))
    {
        let moment = event.moment(number).unwrap_or(Moment::after(0));
        if moment >= span.end || deaths.len() >= 10 * MOST_CRASHES || stop() {
            break;
        }
        threads.get_mut(&event.thread).into_iter().for_each(|thread| thread.pass(number, &event));
        for effect in event.effects.iter().filter(|_| moment >= span.start) {
            let Effect::EndProcess { pid, status } = *effect else { continue };
            let own = threads.iter().filter(|(_, it)| it.pid == pid);
            let is_killed =
                matches!(event.cause, Cause::Signal(_)) && Fatal::new(pid, status).is_some();
            let mut crashing = own.filter(|(_, it)| {
                it.taken
                    .iter()
                    .any(|taken| taken.is_fault || is_killed && Fatal::is_signal(taken.signal))
            });
            let found = crashing.clone().find(|(id, _)| **id == event.thread).or(crashing.next());
            deaths.extend(found.map(|(&thread, it)| Death {
                event: number,
                thread,
                taken: it.taken.clone(),
                is_killed: is_killed && thread == event.thread,
            }));
        }
        for effect in &event.effects {
            match *effect {
                Effect::CreateThread { thread, pid, .. } => {
                    drop(threads.insert(thread, Thread { pid, ..Thread::default() }))
                }
                Effect::EndThread { thread } => drop(threads.remove(&thread)),
                _ => {}
            }
        }
    }
    deaths
}

impl Thread {
    fn pass(&mut self, number: u64, event: &Event) {
        self.since_complaint += u64::from(event.cause != Cause::Preempt);
        if self.since_complaint > MOST_BEFORE_ABORT
            || self.complaints.len() as u64 > MOST_BEFORE_ABORT
        {
            self.complaints.drain(
                ..if self.since_complaint > MOST_BEFORE_ABORT { self.complaints.len() } else { 1 },
            );
        }
        let retried =
            self.retried.take_if(|_| !matches!(event.cause, Cause::Fault(_) | Cause::Preempt));
        match event.cause {
            Cause::Fault(_) => self.fault = event.moment(number).map(|it| (number, it.rip)),
            Cause::Signal(signal) => {
                let fault = self.fault.take().filter(|_| Fatal::is_signal(signal));
                self.taken.drain(..usize::from(self.taken.len() == MOST_NESTED));
                let (address, complaints) =
                    (fault.and_then(|_| fault_address(event)), self.complaints.clone());
                let (event, rip) = fault.unwrap_or((number, UserAddr(0)));
                let first =
                    retried.filter(|it| (it.signal, it.rip, it.address) == (signal, rip, address));
                self.taken.push(first.unwrap_or(Taken {
                    signal,
                    event,
                    is_fault: fault.is_some(),
                    rip,
                    address,
                    complaints,
                }));
            }
            Cause::Syscall { number: call, .. } if call.cast_signed() == libc::SYS_rt_sigreturn => {
                // One that a signal has come before restores nothing.
                let is_made =
                    event.effects.iter().any(|it| matches!(it, Effect::VectorState { .. }));
                let goes_to = |rip: UserAddr| {
                    event.effects.iter().any(|it| matches!(it, Effect::Registers { values, .. } if values.contains(&(Register::Rip, rip.0))))
                };
                self.retried =
                    self.taken.pop_if(|_| is_made).filter(|it| it.is_fault && goes_to(it.rip));
            }
            _ if descriptor_written(event) == Some(libc::STDERR_FILENO) => {
                self.complaints.push(number);
                self.since_complaint = 0;
            }
            _ => {}
        }
    }
}

/// `si_addr`, unless the code is `SI_KERNEL`.
fn fault_address(event: &Event) -> Option<u64> {
    let info = event
        .effects
        .iter()
        .find_map(|it| if let Effect::SignalInfo { bytes } = it { Some(bytes) } else { None })?;
    let code = i32::from_le_bytes(*info.get(8..)?.first_chunk()?);
    Some(u64::from_le_bytes(*info.get(16..)?.first_chunk()?)).filter(|_| code != libc::SI_KERNEL)
}

impl Examiner<'_> {
    /// `earlier` is the number of such crashes so far.
    pub(super) fn signalled(&mut self, death: &Death, earlier: usize) -> Result<Option<Crash>> {
        // The stack tells which handlers are still running.
        let mut running = usize::from(death.is_killed);
        if death.taken.len() > running {
            self.go_to_event(death.event)?;
            let Some(thread) = self.timeline.thread(death.thread).cloned() else { return Ok(None) };
            let frames = self.scene(&thread)?.backtrace;
            running += frames
                .iter()
                .filter(|frame| frame.function.as_deref() == Some(SIGNAL_FRAME))
                .count();
        }
        let outstanding = &death.taken[death.taken.len().saturating_sub(running)..];
        let Some(taken) = outstanding.iter().find(|it| Fatal::is_signal(it.signal)) else {
            return Ok(None);
        };

        let mut complaint = String::new();
        for &event in taken.complaints.iter().filter(|_| !taken.is_fault) {
            complaint += &self.text_of(event)?;
        }
        let Some((_, thread)) = self.go_to_event(taken.event)? else { return Ok(None) };
        let (scene, name) = (self.scene(&thread)?, (self.request.vocabulary.signal)(taken.signal));
        let is_access = [libc::SIGSEGV, libc::SIGBUS].contains(&taken.signal.into());
        let lines: Vec<&str> = complaint.lines().filter(|line| !line.trim().is_empty()).collect();
        let thrown = lines.iter().rposition(|line| {
            line.contains("terminate called") || line.contains("terminating due to uncaught")
        });
        let message = match (taken.address.filter(|_| is_access), lines.last()) {
            (Some(address), _) => format!("{name} at the address {address:#x}"),
            (None, Some(last)) => format!(
                "{name}: {}",
                thrown.map_or((*last).to_owned(), |start| lines[start..].join("\n"))
            ),
            (None, None) => name,
        };

        let (timeline, request) = (&mut self.timeline, self.request);
        let observer = &mut || (request.is_interrupted)();
        let storages = match earlier < MOST_ORIGINS {
            true if is_access && taken.is_fault => {
                suspects(timeline, &thread, taken.address, observer)?
            }
            true if i32::from(taken.signal) == libc::SIGFPE && taken.is_fault => {
                suspects(timeline, &thread, None, observer)?
            }
            true if message.contains("stack smashing") => Some(vec![Storage::Canary]),
            _ => Some(Vec::new()),
        };
        let origin = match storages.ok_or(AnalysisError::Interrupted)?.as_slice() {
            [] => Vec::new(),
            storages => origin(
                timeline,
                (&thread, storages),
                (request.search, request.vocabulary.writer),
                observer,
            )?
            .ok_or(AnalysisError::Interrupted)?,
        };
        let kind = if thrown.is_some() { CrashKind::Exception } else { CrashKind::Signal };
        Ok(Some(Crash { kind, signal: Some(taken.signal), message, scene, origin }))
    }
}
