//! Whether a recording has anything that could race, which its log alone shows.

use hindsight_replay_log::{Effect, Recording};
use hindsight_vmm::Backing;
use rangemap::RangeSet;

/// Whether any process has two threads, or can store to shared memory. A log that is damaged may.
pub fn shares_memory(recording: &Recording, stop: &mut dyn FnMut() -> bool) -> bool {
    let Ok(mut events) = recording.events_from(0) else { return true };
    // Those of all spaces as one.
    let mut read_only = RangeSet::new();
    let mut shares = |effect: &Effect| match *effect {
        Effect::CreateThread { pid, tid, .. } => pid != tid,
        Effect::Map { range, protection, backing: Backing::Shared { .. }, .. }
            if !range.is_empty() =>
        {
            read_only.insert(range.start.0..range.end.0);
            protection.write
        }
        Effect::Protect { range, protection, .. } => {
            protection.write && read_only.overlaps(&(range.start.0..range.end.0))
        }
        Effect::Move { range, .. } => read_only.overlaps(&(range.start.0..range.end.0)),
        _ => false,
    };
    events.any(|event| stop() || event.map_or(true, |event| event.effects.iter().any(&mut shares)))
}
