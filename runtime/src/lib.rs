//! The runtime: the only code that a helper process has of its own.
//!
//! Its **host side** runs as an ordinary process, and makes system calls for the VMM. Its **guest
//! side** runs where translated code does: in ring 3 of the VM on the kvm platform, and in the host
//! side's thread on the process platform. `entry.s` has every way in and out.
//!
//! Three rules hold for all code here:
//!
//! - It touches no vector register, so the guest's stay live from one command to the next. The build
//!   script tells the compiler so, and fails if the result has one.
//! - It has no statics that change, and small stacks. State is in shared memory.
//! - The guest can write those stacks. So the task that runs guest code has no live frame: control passes
//!   by functions that do not return, and every way in starts on an empty stack.

#![no_std]
#![no_main]
#![allow(unsafe_code)] // assembly, system calls, and memory at fixed addresses

mod anchor;
mod assembly;
mod bell;
mod calls;
mod cpu;
mod direct;
mod entry;
mod guest_side;
mod host_side;
mod linux;
mod lookup;
mod mailbox;
mod rewind;
mod routines;
mod shared;
mod signals;
mod waiting;

/// The VMM reports the fault as translated code that stopped unexpectedly.
#[cfg(panic = "abort")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // SAFETY: it only raises an exception.
    unsafe { core::arch::asm!("ud2", options(noreturn)) }
}
