//! Filling a space's lookup table from the directory, without leaving the cache.

use hindsight_abi::directory::{Record, head_address};
use hindsight_abi::layout::{CACHE, MEMBERS, TABLE_LEN, table};
use hindsight_abi::{Mode, Word};

use crate::entry;
use crate::routines::way_back;
use crate::shared::{control, pointer, settings};

/// [`hindsight_abi::Routine::Unlisted`].
pub extern "C" fn unlisted(caller: u64) -> u64 {
    way_back(caller, list_sought(Mode::Normal))
}

/// [`hindsight_abi::Routine::BodyUnlisted`].
pub extern "C" fn body_unlisted(caller: u64) -> u64 {
    way_back(caller, list_sought(Mode::Body))
}

/// Gives the sought address its slot in the table, and says whether it is canonical.
#[inline(always)]
fn list_sought(mode: Mode) -> bool {
    let rip = control().slots.sought.get();
    if !matches!(rip.cast_signed() >> 47, 0 | -1) {
        return false;
    }
    // A miss gets a tag that no address in its slot has, so the directory is asked again next time.
    let (code, tagged) = match find(mode, rip) {
        Some(code) => (code, rip),
        None => (entry::miss_exit(mode), rip.wrapping_add(1)),
    };
    let slot = table(mode) + size_of::<Word>() as u64 * (rip & 0xffff);
    for (address, value) in [(slot, code), (slot + TABLE_LEN, tagged.wrapping_neg())] {
        // SAFETY: it is a word of the table that translated code has just read.
        let word: &Word = unsafe { &*pointer(address) };
        if mode == Mode::Normal {
            control().table_sum.add(value.wrapping_sub(word.get()));
        }
        word.set(value);
    }
    true
}

/// The translation of `rip` in a unit that this space may run.
#[inline(always)]
pub fn find(mode: Mode, rip: u64) -> Option<u64> {
    let mut offset: u32 = read(head_address(rip));
    let last = settings().directory_end.get().saturating_sub(size_of::<Record>() as u64);
    while offset != 0 && CACHE.start + u64::from(offset) <= last {
        let record: Record = read(CACHE.start + u64::from(offset));
        if record.rip == rip
            && record.mode == mode as u8
            && read::<u8>(MEMBERS.start + u64::from(record.unit)) != 0
        {
            return Some(CACHE.start + u64::from(record.entry));
        }
        offset = record.next;
    }
    None
}

fn read<T: Copy>(address: u64) -> T {
    // SAFETY: only the VMM writes the directory and the members, and a record is whole before a head leads to it.
    unsafe { pointer::<T>(address).read_volatile() }
}
