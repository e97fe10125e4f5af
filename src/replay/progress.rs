//! How far a replay has got: a bar on a terminal, and otherwise a line now and then.

use std::io::{IsTerminal, stderr};
use std::ops::Range;
use std::time::{Duration, Instant};

use hindsight_analysis::report::Counts;

use crate::console::StandardStreams;
use crate::terminal;

const FIRST_BAR: Duration = Duration::from_secs(1);
const BETWEEN_BARS: Duration = Duration::from_millis(200);
/// Each line comes as long after the last as that came after the start, within these limits.
const BETWEEN_LINES: Range<Duration> = Duration::from_secs(10)..Duration::from_secs(600);
const BAR_WIDTH: u128 = 20;

pub struct Progress {
    streams: StandardStreams,
    is_bar: bool,
    /// The time and the work at which the speed began to be measured.
    start: Option<(Instant, u64)>,
    due: Instant,
    /// What a pass after that of the assertions is for.
    purpose: Option<String>,
}

impl Progress {
    pub fn new(streams: StandardStreams) -> Self {
        let is_bar = stderr().is_terminal() && std::env::var_os("TERM") != Some("dumb".into());
        let due = Instant::now() + if is_bar { FIRST_BAR } else { BETWEEN_LINES.start };
        Self { streams, is_bar, start: None, due, purpose: None }
    }

    pub fn begin_pass(&mut self, purpose: &str) {
        (self.start, self.purpose) = (None, Some(purpose.to_owned()));
    }

    /// The replay is at `work` in `span`.
    pub fn update(&mut self, work: u64, span: Range<u64>, counts: impl FnOnce() -> Counts) {
        let (now, work) = (Instant::now(), work.min(span.end).max(span.start));
        let (began, first) = *self.start.get_or_insert((now, work));
        if now < self.due || !self.streams.is_between_lines() {
            return;
        }
        let share = |scale: u128| {
            scale * u128::from(work - span.start) / u128::from(span.end - span.start).max(1)
        };
        let mut line = format!("{}%", share(100));
        if let Some(left) = time_left(now - began, work.saturating_sub(first), span.end - work) {
            line += &format!(", about {} left", humantime::format_duration(left));
        }
        let Counts { evaluated, failed, .. } = counts();
        line += &match &self.purpose {
            Some(purpose) => format!("; replaying for the {purpose}"),
            None => format!("; {evaluated} evaluated, {failed} failed"),
        };
        if self.is_bar {
            let bar = (0..BAR_WIDTH).map(|cell| if cell < share(BAR_WIDTH) { '=' } else { ' ' });
            let mut line = format!("[{}] {line}", bar.collect::<String>());
            // A line that wraps cannot be erased.
            let columns = rustix::termios::tcgetwinsize(stderr()).map_or(0, |size| size.ws_col);
            line.truncate(columns.checked_sub(1).unwrap_or(79).into());
            self.streams.show_status_line(&line);
            self.due = now + BETWEEN_BARS;
        } else {
            terminal::say(format_args!("progress: {line}"));
            self.due = now + (now - began).clamp(BETWEEN_LINES.start, BETWEEN_LINES.end);
        }
    }
}

/// To the second, or to the minute if it is long.
fn time_left(elapsed: Duration, done: u64, left: u64) -> Option<Duration> {
    let seconds = (elapsed.as_millis() * u128::from(left)).checked_div(u128::from(done) * 1000)?;
    let seconds = u64::try_from(seconds + 1).ok()?;
    Some(Duration::from_secs(if seconds > 600 { seconds - seconds % 60 } else { seconds }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_speed_so_far() {
        let left =
            |done, left| time_left(Duration::from_secs(10), done, left).map(|it| it.as_secs());
        assert_eq!([left(0, 5), left(100, 300), left(1, 1000)], [None, Some(31), Some(9960)]);
    }
}
