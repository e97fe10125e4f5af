//! Taking a timeline to what a user has seen: a crash, or a line of output.

use std::cell::RefCell;

use anyhow::{Context, Result, ensure};
use hindsight_analysis::report::Crash;
use hindsight_analysis::{CrashSearch, find_line};
use hindsight_vmm::Pid;

use crate::place;
use crate::text::VOCABULARY;
use crate::travel::Traveller;

impl Traveller<'_> {
    /// If a process is settled, only its crashes count.
    pub fn go_to_crash(&mut self, number: usize) -> Result<Crash> {
        let (recording, options) = (self.timeline.recording(), self.timeline.options());
        let interrupted = RefCell::new(&mut *self.interrupted);
        let is_interrupted = &|| interrupted.borrow_mut()();
        let (mut crashes, error) = CrashSearch {
            recording,
            options,
            search: self.search,
            vocabulary: VOCABULARY,
            is_interrupted,
        }
        .all()?;
        crashes.retain(|crash| self.pid.is_none_or(|pid| pid.0 == crash.scene.pid));
        if let Some(error) = error.filter(|_| number > crashes.len()) {
            return Err(error.into());
        }
        let scope = self.pid.map_or("this recording".to_owned(), |pid| format!("process {pid}"));
        ensure!(!crashes.is_empty(), "nothing crashes in {scope}");
        ensure!(
            number <= crashes.len(),
            "there is no crash {number} in {scope}: the last is {}",
            crashes.len()
        );
        let crash = crashes.swap_remove(number - 1);
        self.leave_process().seek(crash.moment().context("the crash has no moment")?)?;
        self.choose_process(Pid(crash.scene.pid));
        Ok(crash)
    }

    /// If a process is settled, only its lines count.
    pub fn go_to_output(&mut self, pattern: &str) -> Result<()> {
        let (recording, options) = (self.timeline.recording(), self.timeline.options());
        let found =
            find_line(recording, options, (&place::regex(pattern)?, self.pid), self.interrupted)?;
        let found = found.with_context(|| match self.pid {
            Some(pid) => format!("process {pid} writes no line that matches {pattern}"),
            None => format!("no process writes a line that matches {pattern}"),
        })?;
        let moment = found.moment(self.timeline, self.search, &mut self.interrupted)?;
        self.seek(moment)
    }
}
