//! Windows: the guest memory that the runtime's fast path may touch.
//!
//! The runtime cannot take a fault, and knows nothing of the regions. So it asks for a range, and gets as
//! much around that as is equally safe, until something there changes.

use std::ops::Range;

use hindsight_abi::fast_path::{MOST_WINDOWS, Use};
use hindsight_replay_log::{AddrRange, PAGE_SIZE, UserAddr};

use super::Memory;
use crate::error::VmmError;
use crate::objects::Objects;
use crate::regions::Region;

/// Code in a window cannot be masked, so there one reaches only this far.
const REACH_IN_CODE: u64 = 64 << 10;

#[derive(Default)]
pub struct Windows {
    /// The oldest first.
    open: Vec<(Range<u64>, Use)>,
    /// What [`Objects::cuts`] was before they were opened.
    cuts: u64,
}

fn intersection(first: Range<u64>, second: Range<u64>) -> Range<u64> {
    first.start.max(second.start)..first.end.min(second.end)
}

fn holds(outer: &Range<u64>, inner: &Range<u64>) -> bool {
    outer.start <= inner.start && inner.end <= outer.end
}

/// A part of the region around `address`, and what is safe there.
fn safe_part(objects: &Objects, region: Region, address: u64) -> Option<(Range<u64>, Use)> {
    let range = region.range.start.0..region.range.end.0;
    let most = if region.protection.write { Use::Store } else { Use::Load };
    let part = match region.object() {
        None => (range, most),
        Some((object, offset)) => {
            let backed = objects.get(object).ok()?.backed_around(offset + (address - range.start));
            let [start, end] = [backed.start, backed.end]
                .map(|it| range.start + it.saturating_sub(offset).min(region.range.len()));
            if (start..end).contains(&address) { (start..end, most) } else { (range, Use::Input) }
        }
    };
    region.protection.allows_loads().then_some(part)
}

impl Memory {
    /// Opens a window on `wanted`, and says whether that allows more there than before.
    pub(super) fn open_window(
        &mut self,
        objects: &Objects,
        wanted: Range<u64>,
    ) -> Result<bool, VmmError> {
        if self.platform.admit(&self.helper, &self.regions, wanted.start)? {
            self.close_windows(AddrRange::new(0, u64::MAX));
        }
        self.helper.grow_stack(wanted.clone())?;
        let Some((range, allowed)) = self.window_on(objects, &wanted) else { return Ok(false) };
        if self.windows.open.iter().any(|(old, most)| holds(old, &wanted) && *most >= allowed) {
            return Ok(false);
        }
        self.expose_code(AddrRange::new(range.start, range.end))?;
        let windows = &mut self.windows.open;
        windows.retain(|(old, most)| !holds(&range, old) || *most > allowed);
        windows.drain(..usize::from(windows.len() == MOST_WINDOWS));
        windows.push((range, allowed));
        self.publish_windows();
        Ok(true)
    }

    fn window_on(&self, objects: &Objects, wanted: &Range<u64>) -> Option<(Range<u64>, Use)> {
        let part_at = |address| {
            let region = self.regions.find(UserAddr(address));
            safe_part(objects, region.filter(|it| self.shadow_of(it).is_none())?, address)
        };
        let (mut range, mut allowed) = part_at(wanted.start)?;
        while range.end < wanted.end {
            let (next, most) = part_at(range.end)?;
            (range.end, allowed) = (next.end, allowed.min(most));
        }
        // Many a library has its constants in one mapping with its code.
        if self.regions.find(UserAddr(wanted.start)).is_some_and(|it| it.protection.execute) {
            let near = wanted.start.saturating_sub(REACH_IN_CODE)
                ..wanted.end.saturating_add(REACH_IN_CODE);
            range = intersection(range, near);
        }
        range = intersection(range, self.platform.admitted_around(wanted.start)?);
        range = self.helper.above_unmapped_stack(range);
        for page in self.guards.protected(range.start..range.end.max(range.start)) {
            match () {
                () if page + PAGE_SIZE <= wanted.start => {
                    range.start = range.start.max(page + PAGE_SIZE)
                }
                () if page >= wanted.end => range.end = range.end.min(page),
                () => allowed = allowed.min(Use::Load),
            }
        }
        holds(&range, wanted).then_some((range, allowed))
    }

    /// Call before each run. A space that could use an object is never running while that is made shorter.
    pub(super) fn close_windows_if_cut(&mut self, objects: &Objects) {
        if std::mem::replace(&mut self.windows.cuts, objects.cuts) != objects.cuts {
            self.close_windows(AddrRange::new(0, u64::MAX));
        }
    }

    /// Closes those that show some of `range`.
    pub(super) fn close_windows(&mut self, range: AddrRange) {
        self.windows.open.retain(|(open, _)| !range.overlaps(AddrRange::new(open.start, open.end)));
        if self.windows.open.len() != self.shared().settings().calls.window_count.get() as usize {
            self.publish_windows();
        }
    }

    fn publish_windows(&self) {
        let (settings, mut count) = (&self.shared().settings().calls, 0);
        for ((range, allowed), window) in self.windows.open.iter().zip(&settings.windows) {
            window.start.set(range.start);
            window.end.set(range.end);
            window.allowed.set(*allowed as u64);
            count += 1;
        }
        settings.window_count.set(count);
    }
}
