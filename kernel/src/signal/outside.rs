//! The guests as one job of the user's shell: who gets the recorder's signals, and when it stops.
//!
//! A signal for the recorder is for the first process, and once that is gone for the processes that
//! have no guest as their parent. One for the recorder's whole group is for the guests in that group,
//! and one from its terminal for the guests' foreground group.
//!
//! Stopping the recorder halts every guest, so it happens only where the shell is waiting to see
//! the job stop, and no guest is likely to continue it.

use std::time::Duration;

use hindsight_vmm::Pid;

use super::job::{Job, JobStop};
use super::{SigInfo, SigSet, Signal, Target};
use crate::error::RunError;
use crate::kernel::Kernel;
use crate::terminal::TerminalId;

/// How long busy guests get to put their terminal in order before the recorder stops.
const GRACE: Duration = Duration::from_millis(100);

/// What a terminal sends to its foreground group.
const FOR_FOREGROUND: SigSet = SigSet::of(&[
    Signal::SIGHUP,
    Signal::SIGINT,
    Signal::SIGQUIT,
    Signal::SIGTSTP,
    Signal::SIGWINCH,
]);

impl Kernel {
    /// Passes on the signals that the recorder has been sent.
    pub fn take_outside_signals(&mut self) {
        while let Some(raw) = self.world.take_signal() {
            let info: SigInfo = zerocopy::transmute!(raw);
            let Ok(signal) = info.signal() else { continue };
            if info.code == libc::SI_TIMER {
                self.time_out();
                continue;
            }
            self.pass_on(signal, info.for_signal(signal));
        }
    }

    fn pass_on(&mut self, signal: Signal, info: SigInfo) {
        let (first, inherited) = (self.first_pid(), self.world.inherited());
        let (from_linux, stops) = (info.code == libc::SI_KERNEL, SigSet::STOPPING.contains(signal));
        // Asked about every signal, so that the answer is never about an earlier one.
        let for_group = self.world.was_sent_to_group(signal.number())
            || from_linux && (stops || FOR_FOREGROUND.contains(signal));
        let foreground = self.terminals.guest_foreground(TerminalId::Recorders);
        let foreground = foreground.filter(|_| from_linux && FOR_FOREGROUND.contains(signal));
        if signal == Signal::SIGHUP && foreground.is_some() && inherited.session == first {
            return self.hang_up(TerminalId::Recorders);
        }

        let for_job = foreground.is_none_or(|group| [inherited.group, first].contains(&group));
        self.job.note_signal(signal, stops && for_job);
        if stops && for_job && self.processes.first_status().is_some() {
            self.first_process_stopped(signal, None);
        }
        let members = match foreground {
            Some(group) => Some(self.processes.group_members(group)),
            None => (for_group || signal == Signal::SIGCONT).then(|| self.job_members()),
        };
        // Whoever ends the job can end a recording of which only daemons are left.
        let ends = matches!(signal, Signal::SIGINT | Signal::SIGQUIT | Signal::SIGTERM);
        let members = members.filter(|members| !members.is_empty() || !ends);
        for pid in members.unwrap_or_else(|| self.roots()) {
            self.send_signal(Target::Process(pid), info);
        }
    }

    /// The guests that stand for the recorder's process group.
    fn job_members(&self) -> Vec<Pid> {
        let (first, group) = (self.first_pid(), self.world.inherited().group);
        let members = self.processes.iter().filter(|(_, it)| [group, first].contains(&it.group));
        members.map(|(pid, _)| pid).collect()
    }

    /// The guests that stand for the recorder itself.
    fn roots(&self) -> Vec<Pid> {
        if self.processes.first_status().is_none() {
            return vec![self.first_pid()];
        }
        let roots = self.processes.iter().filter(|(_, it)| !self.processes.contains(it.parent));
        roots.map(|(pid, _)| pid).collect()
    }

    pub fn first_process_stopped(&mut self, signal: Signal, sender: Option<Pid>) {
        if !std::mem::take(&mut self.host.is_first_halted) {
            self.job.set_pending_stop(Some(JobStop { signal, sender, since: self.now() }));
        }
    }

    /// Stops the recorder if that is due, and says whether it did. `idle` means that no thread can run.
    pub fn follow_job(&mut self, idle: bool) -> Result<bool, RunError> {
        let Some(JobStop { signal, sender, since }) = self.job.pending_stop() else {
            return Ok(false);
        };
        let runs = |pid: &Pid| self.processes.get(*pid).is_some_and(|it| it.stopped.is_none());
        if runs(&self.first_pid())
            || self.processes.first_status().is_some() && !self.job.is_stop_asked()
        {
            self.job.set_pending_stop(None);
            return Ok(false);
        }
        let members = self.job_members();
        let may_be_continued = members.iter().chain(&sender).any(runs);
        if may_be_continued && !self.job.is_stop_asked() || !idle && self.now() < since + GRACE {
            return Ok(false);
        }
        self.job = Job::default();
        self.machine.halt_all();
        self.machine.flush()?;
        self.world.suspend(signal.number());
        // It may have been the time limit that woke the recorder.
        self.take_outside_signals();
        self.terminals.return_terminal_to_job();
        members.into_iter().for_each(|pid| self.continue_process(pid));
        Ok(true)
    }

    /// Kills every process with `SIGKILL`, so that the recording ends as any other does.
    fn time_out(&mut self) {
        if self.processes.is_empty() {
            return;
        }
        let Some(on_timeout) = self.on_timeout.take() else { return };
        self.machine.halt_all();
        let threads = self.live_threads();
        on_timeout(&mut self.machine, &threads);
        for pid in self.processes.pids().collect::<Vec<_>>() {
            self.send_signal(Target::Process(pid), SigInfo::from_kernel(Signal::SIGKILL));
        }
    }
}
