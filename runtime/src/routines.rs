//! Routines that return to translated code. Each gives the address to return to.

use core::mem::offset_of;

use hindsight_abi::layout::{CACHE, SITE_VECTOR, TICK_COUNTERS};
use hindsight_abi::{RefillCall, TwoWayReturn};

use crate::shared::{control, pointer, settings, view};
use crate::{cpu, direct};

/// The way back through the [`TwoWayReturn`] at `caller`.
pub fn way_back(caller: u64, is_usual: bool) -> u64 {
    let offset = match is_usual {
        true => offset_of!(TwoWayReturn, usual),
        false => offset_of!(TwoWayReturn, unusual),
    };
    caller + offset as u64
}

/// [`hindsight_abi::Routine::Watch`].
pub extern "C" fn watch(caller: u64, address: u64) -> u64 {
    let (settings, end) = (settings(), address.wrapping_add(control().slots.watched_len.get()));
    let mut ranges = settings.watched.iter().take(settings.watched_count.get() as usize);
    way_back(caller, !ranges.any(|range| address < range.end.get() && range.start.get() < end))
}

/// [`hindsight_abi::Routine::SaveVector`].
pub extern "C" fn save_site_vector(caller: u64) -> u64 {
    cpu::save_segment_bases(&control().site_registers);
    cpu::save_vector(SITE_VECTOR);
    control().slots.unsaved.set(0);
    caller
}

/// [`hindsight_abi::Routine::Refill`]. A run whose time is up leaves the cache as if no tick were left, and so
/// does one that would be better off direct.
pub extern "C" fn refill() -> u64 {
    let (slots, counters) = (&control().slots, view(TICK_COUNTERS));
    let caller = CACHE.start + u64::from(slots.exit.get());
    // SAFETY: translated code has just stored this offset of its own, and no guest code has run since.
    let call: &RefillCall = unsafe { &*pointer(caller) };
    let counter = &counters[usize::from(call.counter) % counters.len()];
    counter.set(1);

    let ticks = if is_late() { 0 } else { spare_ticks() };
    if ticks == 0 {
        return caller + offset_of!(RefillCall, ticks_spent) as u64;
    }
    let share = (ticks / 4).min(settings().run.most_share.get()) + 1;
    counter.set(u32::try_from(1 + share).unwrap_or(u32::MAX));
    slots.ticks.set(ticks - share);
    match direct::is_worthwhile() {
        true => caller + offset_of!(RefillCall, ticks_spent) as u64,
        false => caller + offset_of!(RefillCall, retry) as u64,
    }
}

/// The ticks that no counter holds. If there are none, all counters give theirs up first.
fn spare_ticks() -> u64 {
    match control().slots.ticks.get() {
        0 => view(TICK_COUNTERS).iter().fold(0, |sum: u64, counter| {
            let held = u64::from(counter.get()).wrapping_sub(1);
            counter.set(1);
            sum.wrapping_add(held)
        }),
        // Only a wild store can have made it more than the budget.
        ticks if ticks > settings().run.budget.get() => 0,
        ticks => ticks,
    }
}

/// The run's time counts from its first refill.
fn is_late() -> bool {
    let (control, limit) = (control(), settings().run.time_limit.get());
    if limit == 0 {
        return false;
    }
    let now = cpu::timestamp();
    if !control.deadline.is_set() {
        control.deadline.set(now.wrapping_add(limit));
    }
    let is_late = now > control.deadline.get() || direct::must_stop();
    control.is_late.set(is_late.into());
    is_late
}
