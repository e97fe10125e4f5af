//! Counting the ticks that the log has only estimated, where an estimate would share the work out badly.

use std::collections::BTreeMap;

use hindsight_replay_log::{Recording, TickCount};
use hindsight_timeline::{Purpose, StopReason, Timeline};
use hindsight_vmm::{Moment, ReplayError, ReplayOptions, Silence, WORK_PER_EVENT};

use super::Settings;
use crate::error::Result;

/// A span with less work than this is soon replayed, so all of it is counted.
const SHORT: u64 = 1 << 28;
/// Of a longer one, only a stretch that is more than one part in so many is.
const PARTS: u64 = 64;

/// The ticks of some stretches, by the event before each. They depend on nothing but the log and the span.
pub type Counted = BTreeMap<u64, TickCount>;

/// It replays with no assertions, and only if there are jobs or shards.
pub fn count(settings: Settings<'_>) -> Result<Counted> {
    let Settings { recording, options, task, shard, jobs, is_interrupted, .. } = settings;
    let is_shared_out = shard.is_some() || jobs > 1;
    let events =
        is_shared_out.then(|| worth_counting(recording, task.from, task.to, is_interrupted));
    let (Some(events), mut counted) = (events.filter(|it| !it.is_empty()), Counted::new()) else {
        return Ok(Counted::new());
    };
    let options = ReplayOptions { assertions: false, checks: None, ..options };
    let mut timeline = Timeline::open(recording, options, Box::new(Silence), Purpose::Replaying)?;
    timeline.stop_saving();
    for event in events {
        let stop = Moment { ticks: Moment::AT_STOP, ..Moment::after(event) };
        match timeline.seek(stop, &mut || is_interrupted()) {
            Ok(StopReason::Arrived) if timeline.moment().event == event => {
                counted.insert(event, TickCount::new(timeline.moment().ticks, true));
            }
            Err(error @ ReplayError::Machine(_)) => return Err(error.into()),
            // The evaluation finds for itself what is wrong.
            _ => break,
        }
    }
    Ok(counted)
}

fn worth_counting(
    recording: &Recording,
    from: Moment,
    to: Moment,
    stop: &dyn Fn() -> bool,
) -> Vec<u64> {
    let Ok(mut indexer) = recording.indexer() else { return Vec::new() };
    let counts = std::iter::from_fn(|| indexer.next_ticks()?.ok().filter(|_| !stop())).skip(1);
    let span = (0..=to.event).zip(counts).filter(|&(event, _)| event >= from.event);
    let (mut work, mut found) = (0u64, Vec::new());
    let is_worth = |ticks: u64, work: u64| work < SHORT || ticks > work / PARTS;
    for (event, count) in span {
        let ticks = count.estimate().0;
        work = work.saturating_add(ticks).saturating_add(WORK_PER_EVENT);
        found.extend((count.exact().is_none() && is_worth(ticks, work)).then_some((event, ticks)));
    }
    found.into_iter().filter(|&(_, ticks)| is_worth(ticks, work)).map(|(event, _)| event).collect()
}
