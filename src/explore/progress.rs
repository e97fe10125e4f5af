//! How far a search has come, said now and then.

use std::io::{IsTerminal, Write, stderr};
use std::time::{Duration, Instant};

use hindsight_analysis::report::Report;
use hindsight_search::Trial;

use crate::terminal::{self, Unbuffered};

pub struct Progress {
    /// What its lines start with.
    title: &'static str,
    pub runs: u64,
    /// Has the assertions' counts over all runs.
    pub sums: Report,
    started: Instant,
    last_shown: Instant,
    /// On a terminal one line is rewritten. A log gets a new one, less often.
    is_on_terminal: bool,
}

impl Progress {
    pub fn start(title: &'static str) -> Self {
        let (started, is_on_terminal) = (Instant::now(), stderr().is_terminal());
        Self {
            title,
            runs: 0,
            sums: Report::default(),
            started,
            last_shown: started,
            is_on_terminal,
        }
    }

    pub fn note(&mut self, trial: &Trial) {
        self.runs += 1;
        self.sums.add_sites(trial.sites.iter().cloned());
        let interval = Duration::from_millis(if self.is_on_terminal { 200 } else { 10_000 });
        if self.last_shown.elapsed() >= interval {
            self.last_shown = Instant::now();
            match self.is_on_terminal {
                true => self.rewrite(&format!("hindsight: {}{}", self.title, self.summary())),
                false => terminal::say(format_args!("{}{}", self.title, self.summary())),
            }
        }
    }

    fn rewrite(&self, line: &str) {
        let _ = Unbuffered(stderr()).write_all(format!("\x1b[K{line}\r").as_bytes());
    }

    pub fn clear(&self) {
        if self.is_on_terminal {
            self.rewrite("");
        }
    }

    pub fn summary(&self) -> String {
        let seconds = self.started.elapsed().as_secs_f64();
        let (runs, rate) = (self.runs, self.runs as f64 / seconds);
        format!(
            "{runs} run{} in {seconds:.1} s ({rate:.1} a second)",
            if runs == 1 { "" } else { "s" }
        )
    }
}
