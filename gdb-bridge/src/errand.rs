//! The commands that Hindsight adds to the debugger, as `monitor` brings them.
//!
//! gdb cannot interrupt a `monitor` command, and assumes that the program stays where it is. So a
//! command that moves the replay is only noted, as an errand, and the next `continue` runs it.

use hindsight_timeline::Timeline;
use hindsight_vmm::{Failure, Pid, ReplayError};

use crate::execution::Execution;
use crate::inferior::Inferior;
use crate::stop::{Reason, Request, Stop};

/// Whoever knows the commands, and the words for what a replay finds. Its text must be fit for a terminal.
pub trait Guide {
    /// The failure at which the replay has just paused.
    fn describe(&mut self, timeline: &mut Timeline, failure: &Failure) -> String;

    /// The output of a command, or `None` if it is an errand.
    fn answer(&mut self, timeline: &mut Timeline, command: &str) -> Option<String>;

    /// Runs an errand, and gives its output. It ends at a moment when the process exists.
    fn run(
        &mut self,
        timeline: &mut Timeline,
        command: &str,
        pid: Pid,
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Result<String, ReplayError>;
}

impl Execution<'_> {
    /// If gdb has news to take in before it can show the new place, the real stop is held.
    pub fn run_errand(
        &mut self,
        inferior: &mut Inferior,
        (command, request): (&str, &Request),
        interrupted: &mut dyn FnMut() -> bool,
    ) -> Stop {
        let libraries = inferior.library_places();
        match self.guide.run(inferior.timeline, command, inferior.pid, interrupted) {
            Ok(output) => self.messages.push(output),
            Err(error) => self.break_down(error),
        }
        self.held = None;
        let Some(thread) = inferior.leading_thread() else { return inferior.stop(Reason::Gone) };
        let is_audible = |&tid: &Pid| request.locked && inferior.thread(tid).is_some();
        let tid = request.named.iter().copied().find(is_audible).unwrap_or(thread.tid);
        let stop = Stop { tid, reason: Reason::Announced };
        let reason = if thread.space != inferior.space {
            inferior.load_program(thread.space);
            Reason::Exec
        } else if libraries != inferior.library_places() {
            Reason::Libraries
        } else {
            return stop;
        };
        if inferior.is_lldb {
            return if reason == Reason::Exec { Stop { tid, reason } } else { stop };
        }
        inferior.show_nowhere(tid);
        self.held = Some((stop, request.backward));
        Stop { tid, reason }
    }
}
