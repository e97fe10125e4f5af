//! The helper's view of the memory that it shares with the VMM.

use core::ptr;

use hindsight_abi::Place;
use hindsight_abi::control::Control;
use hindsight_abi::layout::{CONTROL, SETTINGS};
use hindsight_abi::settings::Settings;
use hindsight_abi::task::{Task, TaskSlot};

/// A pointer to the helper's memory at `address`.
pub fn pointer<T>(address: u64) -> *mut T {
    #[allow(clippy::cast_possible_truncation)] // pointers have 64 bits
    ptr::with_exposed_provenance_mut(address as usize)
}

pub fn view<T>(place: Place<T>) -> &'static T {
    // SAFETY: a place is aligned and holds atomics. The VMM maps it before it runs code that leads here.
    unsafe { &*pointer(place.address()) }
}

pub fn control() -> &'static Control {
    view(CONTROL)
}

pub fn settings() -> &'static Settings {
    view(SETTINGS)
}

/// The task that has the turn.
#[inline(always)]
pub fn task() -> &'static Task {
    view(TaskSlot(settings().task.get()).task())
}
