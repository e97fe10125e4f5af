//! The helper's end of the mailbox.

use core::arch::asm;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use hindsight_abi::control::{Command, HELPERS_TURN, VMMS_TURN};

use crate::cpu::timestamp;
use crate::linux::{FUTEX_WAIT, FUTEX_WAKE, SYS_FUTEX, syscall};
use crate::shared::{control, settings};

/// The store is also the fence between giving up the turn and looking for a sleeper.
pub fn give_turn() {
    control().mailbox.turn.store(VMMS_TURN, SeqCst);
}

pub fn is_vmm_asleep() -> bool {
    control().mailbox.vmm_asleep.load(SeqCst) != 0
}

fn has_turn() -> bool {
    control().mailbox.turn.load(SeqCst) == HELPERS_TURN
}

/// Says whether the turn came back within the spinning time, which the VMM may cut short meanwhile.
pub fn spin_for_turn() -> bool {
    let start = timestamp();
    while !has_turn() {
        core::hint::spin_loop();
        if timestamp().wrapping_sub(start) >= control().mailbox.spin.get().into() {
            return false;
        }
    }
    true
}

fn futex(operation: u64, value: u32) {
    let turn = control().mailbox.turn.as_ptr().addr() as u64;
    // SAFETY: waiting and waking change no memory.
    unsafe { syscall(SYS_FUTEX, [turn, operation, value.into()]) };
}

/// Wakes the VMM if need be, and waits for the turn. Only the host side can.
pub fn wait_for_turn() {
    if is_vmm_asleep() {
        futex(FUTEX_WAKE, 1);
    }
    if !spin_for_turn() {
        let asleep = &control().mailbox.helper_asleep;
        asleep.store(1, SeqCst);
        while !has_turn() {
            futex(FUTEX_WAIT, VMMS_TURN);
        }
        asleep.store(0, Relaxed);
    }
}

pub fn command() -> Command {
    Command::from_number(control().mailbox.command.get())
}

/// Takes up the command, by making the copies that wait.
pub fn begin_command() -> Command {
    control().has_begun.set(1);
    let count = &control().mailbox.copies;
    if count.get() != 0 {
        for copy in settings().copies.iter().take(count.get() as usize) {
            // SAFETY: the VMM vouches for both ranges. One is guest memory and the other a buffer.
            unsafe {
                asm!(
                    "rep movsb",
                    inout("rdi") copy.destination.get() => _,
                    inout("rsi") copy.source.get() => _,
                    inout("rcx") copy.len.get() => _,
                    options(nostack),
                );
            }
        }
        count.set(0);
    }
    command()
}
