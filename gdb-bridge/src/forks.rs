//! Forks, by which gdb comes to look at another process.
//!
//! gdb hears of a fork, and then detaches from the process that it does not follow. It has no other
//! way to change its process, so a jump to any other is told as a fork too. Between such a jump and
//! gdb's choice, and for good if it stays with the parent, it knows the process under the old id.

use hindsight_vmm::{Pid, ThreadInfo};

use crate::inferior::Inferior;
use crate::text::process_id;

pub(crate) const FEATURES: &str = ";fork-events+";

#[derive(Default)]
pub(crate) struct Forks {
    /// Whether the debugger can be told of forks.
    pub are_heard: bool,
    /// The child that it has been told of, until it chooses.
    pub child: Option<ThreadInfo>,
    /// It has selected a process that is not the inferior.
    pub is_looking_away: bool,
}

impl Forks {
    /// The field of a stop reply that tells of this child.
    pub fn announce(&mut self, child: Option<ThreadInfo>) -> String {
        self.child = child;
        let field = |it: &ThreadInfo| format!("fork:p{:x}.{:x};", it.pid.0, it.tid.0);
        self.child.as_ref().map(field).unwrap_or_default()
    }
}

/// Call at each resume. Gives a line for the user if gdb has kept both processes, which a replay cannot show.
pub(crate) fn check_choice(inferior: &mut Inferior) -> Option<String> {
    let child = inferior.forks.child.take()?.pid;
    inferior.forks.are_heard = false;
    inferior.timeline.catch_forks(false);
    Some(format!(
        "detach-on-fork is off, but one process is shown at a time; \
         do not use the inferior of process {child}; no more forks are reported"
    ))
}

/// Sees every packet, and gives the reply to one that is about the process that gdb leaves.
pub(crate) fn answer(packet: &[u8], inferior: &mut Inferior) -> Option<Vec<u8>> {
    let text = str::from_utf8(packet).ok()?;
    if text.starts_with("qSupported") || inferior.is_lldb && inferior.forks.are_heard {
        let is_offered = text.contains("fork-events+") && text.contains("multiprocess+");
        inferior.forks.are_heard = is_offered && !inferior.is_lldb;
        inferior.timeline.catch_forks(inferior.forks.are_heard);
    } else if let Some(thread) = text.strip_prefix("Hg") {
        let pid = process_id(thread);
        inferior.forks.is_looking_away = pid.is_some_and(|pid| pid != inferior.shown_pid);
    } else if text.starts_with(['z', 'Z']) && inferior.forks.is_looking_away {
        // gdb takes the parent's breakpoints out of the child, which never had them.
        return Some(b"OK".into());
    } else if let Some(digits) = text.strip_prefix("D;").or_else(|| text.strip_prefix("vKill;")) {
        let (left, child) = (i32::from_str_radix(digits, 16).ok()?, inferior.forks.child.take()?);
        if Pid(left) != child.pid {
            if child.pid == inferior.pid {
                inferior.rename_vdso();
            }
            inferior.enter(&child);
            (inferior.shown_pid, inferior.stand_in) = (child.pid, None);
            inferior.forks.is_looking_away = false;
        }
        return Some(b"OK".into());
    }
    None
}
