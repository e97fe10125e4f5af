//! The gate: guest code that only checks run. It is translated like any other code in a space.
//!
//! It enters a check, calls the initializers of the checks' libraries first if that is due, and gives
//! those libraries an allocator whose blocks outlast a rewind.

#![no_std]
#![no_main]
#![allow(unsafe_code)] // assembly, and memory at fixed addresses

mod heap;

use core::arch::global_asm;
use core::mem::offset_of;
use core::ptr;

use hindsight_abi::Slot;
use hindsight_abi::gate::{Entry, Initializer, State};
use hindsight_abi::layout::{GATE, GATE_STATE, INITIALIZERS};

/// The assembly reaches an address by its distance from the gate's start.
const fn at(address: u64) -> u64 {
    address - GATE.start
}

global_asm!(
    include_str!("entry.s"),
    enter_at = const at(Entry::Enter.address()),
    after_int_at = const at(Entry::AfterInt.address()),
    after_byte_at = const at(Entry::AfterByte.address()),
    malloc_at = const at(Entry::Malloc.address()),
    calloc_at = const at(Entry::Calloc.address()),
    realloc_at = const at(Entry::Realloc.address()),
    free_at = const at(Entry::Free.address()),
    strdup_at = const at(Entry::Strdup.address()),
    malloc = sym heap::malloc,
    calloc = sym heap::calloc,
    realloc = sym heap::realloc,
    free = sym heap::free,
    strdup = sym heap::strdup,
    initialize = sym initialize,
    is_pending = const at(GATE_STATE.start) + offset_of!(State, is_pending) as u64,
    fuel = const at(Slot::Fuel.address()),
    negated_site_rsp = const at(Slot::NegatedSiteRsp.address()),
);

/// A pointer to the guest's memory at `address`.
const fn pointer<T>(address: u64) -> *mut T {
    #[allow(clippy::cast_possible_truncation)] // pointers have 64 bits
    ptr::with_exposed_provenance_mut(address as usize)
}

extern "C" fn initialize() {
    /// A constructor takes `argc`, `argv` and `envp`, and gets zeros.
    type Function = extern "C" fn(u64, u64, u64) -> u64;
    let mut next = pointer::<Initializer>(INITIALIZERS.start);
    // SAFETY: the VMM has mapped the state, and a list of functions and of places in their libraries.
    unsafe {
        while let Initializer { function: function @ 1.., result } = next.read() {
            let value = core::mem::transmute::<*mut (), Function>(pointer(function))(0, 0, 0);
            if result != 0 {
                pointer::<u64>(result).write_unaligned(value);
            }
            next = next.add(1);
        }
        pointer::<State>(GATE_STATE.start).write(State { is_pending: 0, is_constructed: 1 });
    }
}

/// The check is reported as having crashed.
#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: it only raises an exception.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
