//! Finding a recording's crashes, each at its original fault.
//!
//! The log shows signals. Panics, exceptions and sanitizers' reports show only in what is written, so a replay notes the
//! events whose text [raises an alarm](raises_alarm), and each is then looked into.

mod announced;
mod signals;

use std::collections::BTreeSet;
use std::ops::Range;

use hindsight_replay_log::{Event, Recording};
use hindsight_symbols::{Search, Symbols};
use hindsight_timeline::{Purpose, StopReason, Timeline};
use hindsight_vmm::{Moment, ReplayError, ReplayOptions, Silence, ThreadInfo};

pub use self::announced::raises_alarm;
use crate::DescribeWriter;
use crate::error::{AnalysisError, Result};
use crate::failure::scene;
use crate::report::{Crash, MOST_CRASHES, Report, Scene};

/// No more are looked into.
pub const MOST_ALARMS: usize = 1000;

/// The kernel's words, which a replay does not have.
#[derive(Clone, Copy)]
pub struct Vocabulary {
    pub writer: DescribeWriter,
    pub signal: fn(u8) -> String,
}

pub struct CrashSearch<'a> {
    pub recording: &'a Recording,
    pub options: ReplayOptions,
    pub search: &'a Search,
    pub vocabulary: Vocabulary,
    pub is_interrupted: &'a dyn Fn() -> bool,
}

/// An interruption is [`AnalysisError::Interrupted`].
struct Examiner<'a> {
    request: &'a CrashSearch<'a>,
    timeline: Timeline,
    symbols: Symbols,
}

impl CrashSearch<'_> {
    /// Those that come to light in the span, given the events there that have raised alarms.
    pub fn among(&self, span: Range<Moment>, alarms: &BTreeSet<u64>) -> Result<Vec<Crash>> {
        self.examine(None, span, alarms)
    }

    fn examine(
        &self,
        timeline: Option<Timeline>,
        span: Range<Moment>,
        alarms: &BTreeSet<u64>,
    ) -> Result<Vec<Crash>> {
        let deaths = signals::deaths(self.recording, span, self.is_interrupted);
        if deaths.is_empty() && alarms.is_empty() {
            return Ok(Vec::new());
        }
        let (timeline, symbols) =
            (timeline.map_or_else(|| self.open(), Ok)?, Symbols::new(self.search.clone()));
        let (mut examiner, mut crashes) =
            (Examiner { request: self, timeline, symbols }, Vec::new());
        for &event in alarms {
            if crashes.len() < MOST_CRASHES {
                crashes.extend(examiner.announced(event, crashes.len())?);
            }
        }
        let mut by_signal = Vec::new();
        for death in &deaths {
            if by_signal.len() < MOST_CRASHES {
                by_signal.extend(examiner.signalled(death, by_signal.len())?);
            }
        }
        Ok([crashes, by_signal].concat())
    }

    /// All of them, as a report lists them, and the damage or divergence that has cut the search short. It replays the
    /// whole recording.
    pub fn all(&self) -> Result<(Vec<Crash>, Option<ReplayError>)> {
        let mut timeline = self.open()?;
        timeline.watch_text(raises_alarm);
        let (end, error) = loop {
            match timeline.evaluate_until(Moment::END, None, &mut || (self.is_interrupted)()) {
                Ok(StopReason::End) => break (Moment::END, None),
                Ok(StopReason::Interrupted) => return Err(AnalysisError::Interrupted),
                Ok(_) => {}
                Err(error) => break (timeline.moment(), Some(error)),
            }
        };
        let mut alarms = timeline.take_noted_events();
        alarms = alarms.into_iter().filter(|&it| it <= end.event).take(MOST_ALARMS).collect();
        let (mut report, timeline) = (Report::default(), error.is_none().then_some(timeline));
        report.add_crashes(self.examine(timeline, Moment::after(0)..end, &alarms)?);
        Ok((report.crashes, error))
    }

    fn open(&self) -> Result<Timeline> {
        let options = ReplayOptions { assertions: false, checks: None, ..self.options };
        let mut timeline =
            Timeline::open(self.recording, options, Box::new(Silence), Purpose::Debugging)?;
        timeline.stop_saving();
        Ok(timeline)
    }
}

impl Examiner<'_> {
    fn seek(&mut self, moment: Moment) -> Result<()> {
        match self.timeline.seek(moment, &mut || (self.request.is_interrupted)())? {
            StopReason::Interrupted => Err(AnalysisError::Interrupted),
            _ => Ok(()),
        }
    }

    /// Goes to where the thread of this event has stopped for it.
    fn go_to_event(&mut self, number: u64) -> Result<Option<(Event, ThreadInfo)>> {
        let Some(event) = self.request.recording.events_from(number)?.next().transpose()? else {
            return Ok(None);
        };
        event.moment(number).map_or(Ok(()), |moment| self.seek(moment))?;
        Ok(self.timeline.thread(event.thread).cloned().map(|thread| (event, thread)))
    }

    fn scene(&mut self, thread: &ThreadInfo) -> Result<Scene> {
        scene(&self.timeline, &mut self.symbols, thread)
    }

    /// What the event writes, as text.
    fn text_of(&mut self, number: u64) -> Result<String> {
        let written =
            self.go_to_event(number)?.and_then(|(event, _)| self.timeline.written(&event, 1 << 20));
        Ok(written.map(|it| String::from_utf8_lossy(&it.bytes).into_owned()).unwrap_or_default())
    }
}
