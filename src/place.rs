//! WHERE: the ways to name a place in a recording.

use std::fmt;
use std::str::FromStr;
use std::time::UNIX_EPOCH;

use anyhow::{Context, Result, anyhow, bail, ensure};
use hindsight_analysis::Regex;
use hindsight_replay_log::{ClockSpan, Recording};
use hindsight_vmm::{Moment, UserAddr};

use crate::text;

const FORMS: &str = "start, end, failure[:N], blame[:N], crash[:N], output:REGEX, time:HH:MM:SS or a moment such as 91:94:0x40115a";
const SECOND: u64 = 1_000_000_000;
const DAY: u64 = 24 * 60 * 60 * SECOND;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Start,
    End,
    /// Counted from 1, as the report lists them.
    Failure(usize),
    /// The likeliest cause of that failure.
    Blame(usize),
    /// The original fault of that crash, counted from 1 as the report lists them.
    Crash(usize),
    /// Where the first line that matches this regular expression was written.
    Output(String),
    Time(Time),
    /// One without a `rip` stands for the first moment with that event and those ticks.
    Moment(Moment),
}

/// In UTC, as Hindsight prints times.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Time {
    /// Nanoseconds since midnight, on the first day that the recording has them.
    OfDay(u64),
    UnixNanos(u64),
}

impl FromStr for Place {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |digits: Option<&str>| match digits.map_or(Ok(1), str::parse) {
            Ok(0) | Err(_) => bail!("failures and crashes are numbered from 1"),
            Ok(number) => Ok(number),
        };
        let (word, rest) =
            text.split_once(':').map_or((text, None), |(word, rest)| (word, Some(rest)));
        Ok(match (word, rest) {
            ("start", None) => Self::Start,
            ("end", None) => Self::End,
            ("failure", _) => Self::Failure(number(rest)?),
            ("blame", _) => Self::Blame(number(rest)?),
            ("crash", _) => Self::Crash(number(rest)?),
            ("output", None | Some("")) => bail!("output: needs a regular expression after it"),
            ("output", Some(pattern)) => {
                regex(pattern).map(|_| Self::Output(pattern.to_owned()))?
            }
            ("time", _) => Self::Time(rest.and_then(parse_time).context(
                "a time is HH:MM:SS, HH:MM:SS.FRACTION or YYYY-MM-DDTHH:MM:SSZ, in UTC",
            )?),
            _ => Self::Moment(Moment::parse(text).with_context(|| format!("a place is {FORMS}"))?),
        })
    }
}

impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::OfDay(nanos) => f.write_str(&text::time(nanos)["1970-01-01T".len()..]),
            Self::UnixNanos(nanos) => f.write_str(&text::time(nanos)),
        }
    }
}

pub fn regex(pattern: &str) -> Result<Regex> {
    Regex::new(pattern).map_err(|error| anyhow!("{pattern} is not a regular expression: {error}"))
}

fn parse_time(text: &str) -> Option<Time> {
    let nanos = |stamp: &str| {
        let time = humantime::parse_rfc3339_weak(stamp).ok()?;
        u64::try_from(time.duration_since(UNIX_EPOCH).ok()?.as_nanos()).ok()
    };
    // The parser would take an offset from UTC for the end of a fraction.
    if text.contains('+') {
        return None;
    }
    let of_day = || nanos(&format!("1970-01-01T{text}")).map(Time::OfDay);
    nanos(text).map(Time::UnixNanos).or_else(of_day)
}

impl Time {
    /// The second in which a recording starts is part of it.
    fn unix_nanos(self, start: u64) -> u64 {
        match self {
            Self::UnixNanos(nanos) => nanos,
            Self::OfDay(nanos) => {
                let today = (start - start % DAY).saturating_add(nanos);
                today.saturating_add(if today < start - start % SECOND { DAY } else { 0 })
            }
        }
    }
}

/// The first event at which the recorded clock has reached `time`. It reads only the log.
pub fn moment_at(recording: &Recording, time: Time) -> Result<Moment> {
    let mut indexer = recording.indexer()?;
    while indexer.next().transpose()?.is_some() {
        if let Some(ClockSpan { first, latest }) = indexer.index().clock()
            && (first - first % SECOND..=latest).contains(&time.unix_nanos(first))
        {
            return Ok(Moment::after(indexer.index().events() - 1));
        }
    }
    let clock = indexer.index().clock().context("this recording has no clock")?;
    let (start, end) = (text::time(clock.first), text::time(clock.latest));
    bail!("{time} is not in this recording, which runs from {start} to {end} (UTC)")
}

/// Fails unless a seek to `wanted` found that moment.
pub fn check_moment(wanted: Moment, found: Moment) -> Result<()> {
    let ticks = if wanted.ticks == Moment::AT_STOP { wanted.ticks } else { found.ticks };
    let matches =
        [found.rip, UserAddr(0)].iter().any(|&rip| wanted == Moment { ticks, rip, ..found });
    ensure!(matches, "this recording has no moment {wanted}; the nearest is {found}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use hindsight_vmm::Ticks;

    use super::*;

    #[test]
    fn every_form_is_read() {
        let moment = |event, ticks, rip| {
            Place::Moment(Moment { event, ticks: Ticks(ticks), rip: UserAddr(rip) })
        };
        let cases = [
            ("start", Place::Start),
            ("end", Place::End),
            ("failure", Place::Failure(1)),
            ("blame:12", Place::Blame(12)),
            ("crash:2", Place::Crash(2)),
            ("output:a: b+", Place::Output("a: b+".to_owned())),
            ("time:00:01:02", Place::Time(Time::OfDay(62 * SECOND))),
            ("time:00:00:01.5", Place::Time(Time::OfDay(SECOND * 3 / 2))),
            ("time:1970-01-02T00:00:00.000Z", Place::Time(Time::UnixNanos(DAY))),
            ("91:94:0x40115a", moment(91, 94, 0x40115a)),
            ("91:-:0x40115a", moment(91, Moment::AT_STOP.0, 0x40115a)),
            ("91:94", moment(91, 94, 0)),
            ("91", moment(91, 0, 0)),
        ];
        for (text, place) in cases {
            assert_eq!(text.parse::<Place>().unwrap(), place);
        }
        let times = ["time", "time:25:00:00", "time:1:2", "time:01:00:00.5+02:00", "time:é"];
        for text in
            ["", "end:1", "failure:0", "blame:", "output:", "output:(", "1:2:3", "1:2:0x3:4"]
                .iter()
                .chain(&times)
        {
            assert!(text.parse::<Place>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_time_of_day_before_the_start_is_on_the_next_day() {
        let start = 5 * DAY + 100 * SECOND + 7;
        assert_eq!(Time::OfDay(100 * SECOND).unix_nanos(start), start - 7);
        assert_eq!(Time::OfDay(99 * SECOND).unix_nanos(start), 6 * DAY + 99 * SECOND);
    }
}
