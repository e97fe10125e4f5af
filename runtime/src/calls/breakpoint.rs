//! Passing a breakpoint whose condition is false.

use hindsight_abi::fast_path::Use;
use hindsight_abi::layout::{CONDITIONS, Conditions};

use super::memory::require;
use super::site_rip;
use crate::shared::{pointer, settings};

pub fn is_passed() -> bool {
    // SAFETY: it is called only if the VMM has written such a function there, which the guest cannot change.
    let conditions: Conditions = unsafe { core::mem::transmute(pointer::<u8>(CONDITIONS.start)) };
    settings().run.has_conditions.is_set() && conditions(site_rip(), may_load)
}

extern "C" fn may_load(start: u64, len: u64) -> bool {
    require(start, len, Use::Load).is_ok()
}
