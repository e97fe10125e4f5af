//! Undoing the body of an assertion that has held, without leaving the cache.
//!
//! Whenever something is out of the ordinary, the runtime leaves the cache instead, and the VMM
//! rewinds. The body is over, so its registers no longer matter.

use hindsight_abi::Slot;
use hindsight_abi::layout::{CHECKS, DATA, SITE_VECTOR, TALLIES, UNDO_LOG};
use hindsight_abi::tally::{self, TallyEntry};
use hindsight_abi::undo::UndoEntry;

use crate::routines::way_back;
use crate::shared::{control, pointer, settings, view};
use crate::{cpu, entry};

/// [`hindsight_abi::Routine::Rewind`] and [`hindsight_abi::Routine::RewindHappened`].
pub extern "C" fn rewind(has_happened: bool) -> ! {
    let control = control();
    if control.mailbox.vmm_rewinds.is_set() || !count(has_happened) || !play_back_log() {
        entry::leave_cache();
    }
    let site = &control.site_registers;
    if !control.slots.unsaved.is_set() {
        cpu::load_vector(SITE_VECTOR);
        cpu::load_segment_bases(site);
    }
    site.rip.set(way_back(site.rip.get(), false));
    entry::resume_at_site()
}

/// Fails if assertions have had their allowance for this run, or if the VMM has not seen the site yet.
fn count(has_happened: bool) -> bool {
    let (control, run) = (control(), &settings().run);
    let ticks = run.full_fuel.get().wrapping_sub(control.slots.fuel.get());
    let (allowance, is_spent) = control.allowance.get().overflowing_sub(ticks);
    control.allowance.set(allowance);
    if is_spent {
        return false;
    }
    // While sites are off, a check runs only to keep its model, and is not counted.
    if !run.evaluates_sites.is_set() {
        return true;
    }
    let Some(tally) = find_tally(control.slots.site.get()) else { return false };
    tally.evaluated.add(1);
    tally.happened.add(has_happened.into());
    tally.ticks.add(ticks);
    true
}

fn find_tally(site: u64) -> Option<&'static TallyEntry> {
    let entries = tally::probes(site).map(|index| &view(TALLIES)[index]);
    entries.take_while(|entry| entry.site.is_set()).find(|entry| entry.site.get() == site)
}

/// Restores the old bytes, latest first. Fails at a wild store to our own memory.
fn play_back_log() -> bool {
    const fn gibibyte(address: u64) -> u64 {
        address >> 30
    }
    const { assert!(gibibyte(CHECKS.start) == gibibyte(CHECKS.end - 1)) };

    let mut cursor = control().slots.undo_cursor.get();
    while cursor > UNDO_LOG.address() {
        cursor -= size_of::<UndoEntry>() as u64;
        // SAFETY: translated code has written the log up to its cursor.
        let entry: &UndoEntry = unsafe { &*pointer(cursor) };
        let address = entry.address();
        if gibibyte(address) == gibibyte(CHECKS.start) {
            continue;
        }
        if gibibyte(address) == gibibyte(DATA.start) && !Slot::is_written_by_gate(address) {
            return false;
        }
        restore(address, entry.tag(), entry.old.get());
    }
    true
}

#[allow(clippy::cast_possible_truncation)] // to the size of the store
fn restore(address: u64, size: u8, old: u64) {
    // SAFETY: the body has just stored that many bytes there, and they are the guest's.
    unsafe {
        match size {
            5.. => pointer::<u64>(address).write_unaligned(old),
            4 => pointer::<u32>(address).write_unaligned(old as u32),
            2 => pointer::<u16>(address).write_unaligned(old as u16),
            _ => pointer::<u8>(address).write(old as u8),
        }
    }
}
