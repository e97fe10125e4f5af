//! Moving the replay as gdb asks, and deciding what to tell gdb when it pauses.
//!
//! Threads always run as they were recorded. When gdb resumes one thread alone, as it does to get
//! past a breakpoint, it aborts on hearing from any other. Such a pause is held, and is reported
//! when gdb next lets that thread run. If the step ends the thread, the thread is shown once more.

use hindsight_timeline::{Hit, Observer, ReplaySession, Resume, Reverse, StopReason};
use hindsight_vmm::{ReplayError, ThreadId, UserAddr};

use crate::Guide;
use crate::errand::News;
use crate::inferior::Inferior;
use crate::stop::{Reason, Request, Stop};
use crate::text::printable;
use crate::traps::Traps;

const SYSCALL_BYTES: u64 = 2;

pub(crate) struct Execution<'a> {
    pub guide: &'a mut dyn Guide,
    /// A stop that gdb is yet to hear of, and whether the replay was going backward.
    pub held: Option<(Stop, bool)>,
    /// What gdb must hear of an errand before that.
    pub news: Option<News>,
    /// Lines for the user, to be sent before the stop.
    pub messages: Vec<String>,
    /// The first divergence or damage that the replay met.
    pub error: Option<ReplayError>,
}

/// Passes over the pauses that are no business of gdb's.
struct Sieve<'a> {
    traps: &'a Traps,
    stepped: Option<ThreadId>,
    backward: bool,
    interrupted: &'a mut dyn FnMut() -> bool,
}

impl Observer for Sieve<'_> {
    fn interrupted(&mut self) -> bool {
        (self.interrupted)()
    }

    fn wants(&mut self, replay: &mut ReplaySession, reason: &StopReason) -> bool {
        let Some(thread) = replay.current_thread() else { return false };
        match reason {
            // gdb steps around a handler by running to a breakpoint, which works only forward.
            StopReason::Signal(_) if self.stepped == Some(thread.id) => !self.backward,
            _ => self.traps.wants(replay, thread.space, thread.id, reason),
        }
    }
}

impl<'a> Execution<'a> {
    pub fn new(guide: &'a mut dyn Guide) -> Self {
        Self { guide, held: None, news: None, messages: Vec::new(), error: None }
    }

    pub fn run(
        &mut self,
        inferior: &mut Inferior,
        request: &Request,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Stop {
        if let Some((stop, backward)) = self.held.take()
            && backward == request.backward
            && request.allows(stop.tid)
            && (stop.reason != Reason::Stepped || request.steps(stop.tid))
        {
            return stop;
        }
        let alone = request.lone_step();
        let mut before =
            alone.and_then(|tid| Some((inferior.thread(tid)?, inferior.registers(tid)?)));
        let held = |stop| (stop, request.backward);
        loop {
            let stop = self.advance(inferior, request, interrupted);
            if !matches!(stop, Some(Stop { reason: Reason::Exec | Reason::Gone, .. }))
                && let Some((thread, mut registers)) =
                    before.take_if(|(thread, _)| inferior.thread(thread.tid).is_none())
            {
                let tid = thread.tid;
                registers.general.rip = registers.general.rip.wrapping_add(SYSCALL_BYTES);
                (self.held, inferior.stand_in) = (stop.map(held), Some((thread, registers)));
                return Stop { tid, reason: Reason::Stepped };
            }
            let Some(mut stop) = stop else { continue };
            let is_end = matches!(stop.reason, Reason::EndOfHistory { .. });
            if is_end && request.locked {
                // gdb never resumes again if history ends while it is getting past a breakpoint.
                stop.reason = Reason::Announced;
            }
            let mut named = request.named.iter().copied();
            let audible = named.find(|&tid| inferior.thread(tid).is_some());
            let Some(tid) = audible.filter(|_| !request.allows(stop.tid)) else { return stop };
            match stop.reason {
                Reason::Exec | Reason::Gone => return stop,
                _ if is_end || stop.reason == Reason::Interrupted => return Stop { tid, ..stop },
                _ if request.step.is_some() => {
                    self.held = Some(held(stop));
                    return Stop { tid, reason: Reason::Stepped };
                }
                Reason::Announced | Reason::Watch(..) => return Stop { tid, ..stop },
                // The user has locked the scheduler, so as to hear of one thread only.
                _ => {}
            }
        }
    }

    /// Tells the user, and keeps the error for the exit status.
    pub fn break_down(&mut self, error: ReplayError) {
        self.messages.push(printable(error.to_string().as_bytes()));
        self.error.get_or_insert(error);
    }

    /// Runs to the replay's next stop. None if that is no business of gdb's.
    fn advance(
        &mut self,
        inferior: &mut Inferior,
        request: &Request,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Option<Stop> {
        let backward = request.backward;
        let end = Reason::EndOfHistory { backward };
        if interrupted() {
            return Some(inferior.stop(Reason::Interrupted));
        }
        let stepping =
            request.step.as_ref().and_then(|(tid, range)| Some((inferior.thread(*tid)?, range)));
        let stepped = stepping.as_ref().map(|(thread, _)| thread.id);
        let Inferior { timeline, traps, .. } = inferior;
        let sieve = &mut Sieve { traps, stepped, backward, interrupted };
        let reason = if backward {
            timeline.reverse(stepped.map_or(Reverse::Continue, Reverse::Step), sieve)
        } else if timeline.is_at_last_moment() {
            Ok(StopReason::LastMoment)
        } else {
            timeline.resume(stepped.map_or(Resume::Continue, Resume::Step), sieve)
        };
        let reason = match reason {
            Ok(reason) => reason,
            Err(error) => {
                self.break_down(error);
                return Some(inferior.stop(end));
            }
        };

        let current = timeline.current_thread().filter(|each| each.pid == inferior.pid);
        let reason = match reason {
            StopReason::Stepped => {
                let (thread, range) = stepping?;
                let rip = timeline.registers(thread.id).ok()?.rip;
                let goes_on =
                    range.contains(&rip) && !traps.is_hit(timeline, thread.space, thread.id);
                return (!goes_on).then_some(Stop { tid: thread.tid, reason: Reason::Stepped });
            }
            StopReason::Breakpoint => {
                let rip = timeline.registers(current?.id).ok()?.rip;
                traps.note_hit(UserAddr(rip));
                Reason::Breakpoint(traps.kind_at(UserAddr(rip))?)
            }
            StopReason::Watch(hit) => return Some(self.watched(inferior, &hit)),
            StopReason::SyscallEntry(number) => Reason::SyscallEntry(number),
            StopReason::SyscallReturn(number) => Reason::SyscallReturn(number),
            StopReason::Signal(signal) => Reason::Signal(signal),
            StopReason::Exec => {
                // gdb knows the program if it came to the process just here.
                let space = current.filter(|it| it.space != inferior.space)?.space;
                inferior.load_program(space);
                Reason::Exec
            }
            // gdb may know the parent under that id.
            StopReason::Fork(child) if child == inferior.shown_pid => return None,
            StopReason::Fork(child) => {
                // gdb steps again after a fork, though the step is done.
                let tid = current.as_ref().filter(|it| Some(it.id) == stepped).map(|it| it.tid);
                self.held = tid.map(|tid| (Stop { tid, reason: Reason::Stepped }, false));
                Reason::Fork(child)
            }
            StopReason::FirstMoment => match timeline.cross_exec(stepped, sieve) {
                Ok(true) => {
                    inferior.load_program(inferior.leading_thread()?.space);
                    // gdb forgets a step at an exec, and would run on.
                    self.held = stepped.map(|_| (inferior.stop(Reason::Announced), true));
                    Reason::Exec
                }
                Ok(false) => {
                    self.messages.push(edge(inferior, request));
                    end
                }
                Err(error) => {
                    self.break_down(error);
                    end
                }
            },
            StopReason::Failure(failure) => {
                self.messages.push(self.guide.describe(timeline, &failure));
                Reason::Announced
            }
            StopReason::Interrupted => Reason::Interrupted,
            StopReason::Arrived => return None,
            StopReason::LastMoment | StopReason::End => {
                self.messages.push(edge(inferior, request));
                end
            }
        };
        Some(inferior.stop(reason))
    }

    /// gdb knows one process, so another's access is shown in one of its threads.
    fn watched(&mut self, inferior: &Inferior, hit: &Hit) -> Stop {
        let reason = Reason::Watch(hit.watch.kind, hit.address);
        match inferior.timeline.threads().into_iter().find(|thread| thread.id == hit.thread) {
            Some(thread) if thread.pid == inferior.pid => return Stop { tid: thread.tid, reason },
            Some(thread) => self.messages.push(format!(
                "process {} touches {} at moment {}",
                thread.pid, hit.address, hit.moment
            )),
            None => {}
        }
        inferior.stop(reason)
    }
}

/// Why the replay can go no further.
fn edge(inferior: &Inferior, request: &Request) -> String {
    let Inferior { timeline, pid, .. } = inferior;
    match (request.backward, &request.step) {
        (true, Some((tid, _))) if tid != pid => format!("thread {tid} starts here"),
        (true, _) if timeline.moment().event == 0 => "the recording starts here".to_owned(),
        (true, _)
            if timeline.recording().events_dropped().is_some()
                && timeline.origin(inferior.space).is_some_and(|it| it.event == 0) =>
        {
            format!("the recording of process {pid} starts here")
        }
        (true, _) => format!("process {pid} starts here"),
        _ if timeline.threads().iter().any(|thread| thread.pid != *pid) => {
            format!("the recording of process {pid} ends here")
        }
        _ => "the recording ends here".to_owned(),
    }
}
