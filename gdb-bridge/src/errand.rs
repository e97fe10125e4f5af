//! The commands that Hindsight adds to the debugger, as `monitor` brings them.
//!
//! gdb cannot interrupt a `monitor` command, and assumes that the program stays where it is. So a
//! command that moves the replay is only noted, as an errand, and the next `continue` runs it.

use hindsight_timeline::Timeline;
use hindsight_vmm::{Failure, Pid, ReplayError, ThreadInfo};

use crate::execution::Execution;
use crate::inferior::Inferior;
use crate::stop::{Reason, Request, Stop};

/// Whoever knows the commands, and the words for what a replay finds. Its text must be fit for a terminal.
pub trait Guide {
    /// The failure at which the replay has just paused.
    fn describe(&mut self, timeline: &mut Timeline, failure: &Failure) -> String;

    /// The output of a command, or `None` if it is an errand.
    fn answer(&mut self, timeline: &mut Timeline, command: &str) -> Option<String>;

    /// Runs an errand, and gives its output. It ends at a moment when the process that the timeline then
    /// follows exists, which need not be `pid`.
    fn run(
        &mut self,
        timeline: &mut Timeline,
        command: &str,
        pid: Pid,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<String, ReplayError>;
}

/// The events by which gdb learns of the program and the process at the end of an errand.
pub(crate) struct News {
    /// The last is told first.
    reasons: Vec<Reason>,
    /// The thread that seems to have them. gdb knows it, though it may be of the process that was left.
    messenger: ThreadInfo,
}

impl Execution<'_> {
    /// If gdb has news to take in before it can show the new place, the real stop is held.
    pub fn run_errand(
        &mut self,
        inferior: &mut Inferior,
        (command, asker, request): (&str, Pid, &Request),
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Stop {
        let (libraries, old_pid) = (inferior.library_places(), inferior.pid);
        let resumed = request.named.iter().find_map(|&tid| inferior.thread(tid));
        let old_thread = resumed.or_else(|| inferior.leading_thread());
        // If gdb stood at a fork, it has just gone to the child, as it does for every errand.
        inferior.timeline.follow(asker);
        match self.guide.run(inferior.timeline, command, asker, interrupted) {
            Ok(output) => self.messages.push(output),
            Err(error) => self.break_down(error),
        }
        self.held = None;
        let pid = inferior.timeline.followed().unwrap_or(old_pid);
        let Some(thread) = inferior.leading_thread_of(pid) else {
            return inferior.stop(Reason::Gone);
        };
        let is_copy =
            pid != old_pid && !inferior.is_lldb && inferior.has_same_program(thread.space);
        let is_exec = thread.space != inferior.space && !is_copy;
        if is_exec {
            inferior.load_program(thread.space);
        }
        inferior.enter(&thread);

        let is_audible = |&tid: &Pid| request.locked && inferior.thread(tid).is_some();
        let tid = request.named.iter().copied().find(is_audible).unwrap_or(thread.tid);
        let stop = Stop { tid, reason: Reason::Announced };
        if inferior.is_lldb {
            return if is_exec { Stop { tid, reason: Reason::Exec } } else { stop };
        }
        let mut reasons = Vec::new();
        if pid != old_pid && pid != inferior.shown_pid && inferior.forks.are_heard {
            reasons.push(Reason::Fork(pid));
        }
        if is_exec {
            reasons.push(Reason::Exec);
        } else if libraries != inferior.library_places() {
            reasons.push(Reason::Libraries);
        }
        if reasons.is_empty() {
            return stop;
        }
        let messenger = old_thread.filter(|_| pid != old_pid).or_else(|| inferior.thread(tid));
        let messenger = ThreadInfo { pid, ..messenger.unwrap_or(thread) };
        (self.held, self.news) =
            (Some((stop, request.backward)), Some(News { reasons, messenger }));
        self.next_news(inferior).unwrap_or(stop)
    }

    /// The next event that gdb has not heard of an errand.
    pub fn next_news(&mut self, inferior: &mut Inferior) -> Option<Stop> {
        let News { reasons, messenger } = self.news.as_mut()?;
        let reason = reasons.pop()?;
        inferior.show_under_way(messenger.clone());
        Some(Stop { tid: messenger.tid, reason })
    }
}
