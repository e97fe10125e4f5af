//! Taking a timeline to a process, for `debug --pid` and for gdb's `process`.

use anyhow::{Result, ensure};
use hindsight_replay_log::{Effect, Recording};
use hindsight_timeline::Timeline;
use hindsight_vmm::{Moment, Pid};

use crate::place::Place;
use crate::travel::{self, Traveller};

impl Traveller<'_> {
    /// Lets it go anywhere. The process is then the one that runs there.
    pub fn leave_process(&mut self) -> &mut Self {
        self.pid = None;
        self.timeline.unfollow();
        self
    }

    pub fn choose_process(&mut self, pid: Pid) {
        self.pid = Some(pid);
        self.timeline.follow(pid);
    }

    /// Only the start and the end are those of the present process.
    pub fn aim_at(&mut self, place: &Place) -> &mut Self {
        if matches!(place, Place::Start | Place::End) { self } else { self.leave_process() }
    }

    /// Stays at this moment if the process exists. Otherwise it goes on to its program, or back to its end.
    pub fn go_to_process(&mut self, pid: Pid) -> Result<()> {
        self.choose_process(pid);
        if exists(self.timeline, pid) {
            Ok(())
        } else if self.timeline.moment() < travel::birth(self.timeline.recording(), pid)? {
            self.go_to_program(pid)
        } else {
            self.seek(birth_or_exec(self.timeline.recording(), pid)?)?;
            self.seek(Moment::END)
        }
    }

    /// The first instruction of the program that `hindsight ps` shows for the process.
    pub fn go_to_program(&mut self, pid: Pid) -> Result<()> {
        self.go_to_first_instruction(pid, birth_or_exec(self.timeline.recording(), pid)?)
    }

    /// Follows the process that runs here, unless one is chosen.
    pub fn settle_process(&mut self) -> Result<()> {
        let running = self.timeline.current_thread().map(|thread| thread.pid);
        let pid = self.pid.or(running).filter(|&pid| exists(self.timeline, pid));
        ensure!(pid.is_some(), "the process does not exist at that moment");
        pid.into_iter().for_each(|pid| self.choose_process(pid));
        Ok(())
    }
}

fn exists(timeline: &Timeline, pid: Pid) -> bool {
    timeline.threads().iter().any(|thread| thread.pid == pid)
}

/// Just after the process's last exec, or after the event that makes it if it has none.
fn birth_or_exec(recording: &Recording, wanted: Pid) -> Result<Moment> {
    let mut start = travel::birth(recording, wanted)?;
    // A damaged log is the replay's to report, when it gets there.
    for (number, event) in (start.event..).zip(recording.events_from(start.event)?) {
        let Ok(event) = event else { break };
        for effect in &event.effects {
            match *effect {
                Effect::Exec { pid, .. } if pid == wanted => start = Moment::after(number),
                Effect::EndProcess { pid, .. } if pid == wanted => return Ok(start),
                _ => {}
            }
        }
    }
    Ok(start)
}
