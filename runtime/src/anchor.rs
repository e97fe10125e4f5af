//! Turning down visits to the address of an [anchor](hindsight_abi::anchor), without leaving the cache.

use core::ops::Range;

use hindsight_abi::anchor::{VECTOR_LOW, WORDS};
use hindsight_abi::layout::{ANCHOR, ANCHOR_MISSES, SITE_VECTOR};

use crate::routines::way_back;
use crate::shared::{control, pointer, view};
use crate::{cpu, entry};

/// [`hindsight_abi::Routine::Anchor`], once the registers are saved as those of a site.
pub extern "C" fn visit() -> ! {
    let control = control();
    let goes_on = control.slots.site.get() != view(ANCHOR).rip.get() || is_turned_down();
    let rip = &control.site_registers.rip;
    rip.set(way_back(rip.get(), goes_on));
    entry::resume_at_site()
}

fn is_turned_down() -> bool {
    if are_equal(0..VECTOR_LOW.start) {
        cpu::save_legacy_vector(SITE_VECTOR);
        if are_equal(VECTOR_LOW.start..WORDS) {
            return false;
        }
    }
    let patience = &view(ANCHOR_MISSES).patience;
    patience.set(patience.get().saturating_sub(1));
    patience.is_set()
}

/// Counts each word that is not.
fn are_equal(indexes: Range<usize>) -> bool {
    let words = view(ANCHOR).words.iter().zip(&view(ANCHOR_MISSES).counts);
    words.take(indexes.end).skip(indexes.start).fold(true, |are_equal, (word, misses)| {
        let address = ANCHOR.address().wrapping_add(word.distance.get());
        // SAFETY: the VMM has found the word readable. A fault that it can mend is resumed, as in a rewind.
        let value = unsafe { pointer::<u64>(address).read_volatile() };
        let differs = value.wrapping_add(word.negated.get()) != 0;
        misses.add(differs.into());
        are_equal && !differs
    })
}
