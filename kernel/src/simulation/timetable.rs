//! Faults that come at chosen times, from one to a few dozen, anywhere in a run.
//!
//! Other seeds take their chances at a falling rate, which suits a short program but is a storm at the start of a long one.

use std::time::Duration;

use super::plan::{Fault, Plan, Purpose, log_uniform};
use crate::world::Node;

/// Times are in parts of the span in which faults may come.
const PARTS: u32 = 1 << 20;
/// Where that has no end, it is this long times a power of two.
const SHORTEST_SPAN: Duration = Duration::from_millis(250);
const SPAN_BITS: u32 = 9;

struct Entry {
    part: u32,
    fault: Fault,
    node: Node,
    /// How many chances it lets go by once it is due, so that it does not always strike the first call after a wait.
    skips: u64,
}

pub struct Timetable {
    entries: Vec<Entry>,
    open_span: Duration,
}

impl Timetable {
    /// That of the plan's seed, if it has one. `nodes` does not count the checker.
    pub fn draw(plan: &Plan, nodes: usize) -> Option<Self> {
        let mut random = plan.random(Purpose::Timetable, &[]);
        let quarters = if nodes != 0 { 3 } else { 1 + u8::from(plan.limits.until.is_some()) };
        if random.u8(..4) >= quarters {
            return None;
        }
        let possible = Vec::from_iter(plan.faults.iter().filter(|it| it.needed_nodes() <= nodes));
        let last_node = u8::try_from(nodes).ok()?;
        let count = 1 + log_uniform(&mut random, 5);
        let count = plan.limits.most.map_or(count, |most| count.min(most));
        let entries = (0..count).map(|_| {
            Some(Entry {
                part: random.u32(..PARTS),
                fault: **random.choice(&possible)?,
                node: Node(random.u8(last_node.min(1)..=last_node)),
                skips: log_uniform(&mut random, 3),
            })
        });
        let entries = entries.collect::<Option<_>>()?;
        let bits = random.u32(..=SPAN_BITS).max(random.u32(..=SPAN_BITS));
        Some(Self { entries, open_span: SHORTEST_SPAN * (1 << bits) })
    }

    /// How far the run has come, given the time since faults began and the span that is set for them.
    fn part(&self, (since, span): (Duration, Option<Duration>)) -> u128 {
        since.as_nanos() * u128::from(PARTS) / span.unwrap_or(self.open_span).as_nanos().max(1)
    }

    pub fn drop_past(&mut self, time: (Duration, Option<Duration>)) {
        let now = self.part(time);
        self.entries.retain(|it| u128::from(it.part) >= now);
    }

    /// Whether this chance is to be taken.
    pub fn takes(&mut self, fault: Fault, node: Node, time: (Duration, Option<Duration>)) -> bool {
        let now = self.part(time);
        let is_due =
            |it: &Entry| (it.fault, it.node) == (fault, node) && u128::from(it.part) <= now;
        let Some(index) = self.entries.iter().position(is_due) else { return false };
        let left = self.entries[index].skips.checked_sub(1);
        match left {
            Some(left) => self.entries[index].skips = left,
            None => drop(self.entries.remove(index)),
        }
        left.is_none()
    }
}
