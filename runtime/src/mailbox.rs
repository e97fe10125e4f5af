//! The helper's end of the mailbox.

use core::arch::asm;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use hindsight_abi::call::{int, is_error};
use hindsight_abi::control::Command;
use hindsight_abi::layout::{BATCH, DOORS};
use hindsight_abi::task::{AT_DOOR, AT_TURN, AWAKE, HELPERS_TURN, Task, VMMS_TURN, door};

use crate::bell;
use crate::cpu::timestamp;
use crate::host_side::arguments;
use crate::linux::{FUTEX_WAIT, FUTEX_WAKE, futex};
use crate::shared::{control, settings, view};
use crate::waiting::call_pinned;

/// The store is also the fence between giving up the turn and looking for a sleeper.
pub fn give_turn(task: &Task) {
    task.turn.store(VMMS_TURN, SeqCst);
}

pub fn is_vmm_asleep() -> bool {
    match settings().has_board.is_set() {
        true => bell::is_vmm_asleep(),
        false => control().mailbox.vmm_asleep.load(SeqCst) != 0,
    }
}

/// Only the host side can.
pub fn wake_vmm(task: &Task) {
    match is_vmm_asleep() {
        true if settings().has_board.is_set() => bell::ring(),
        true => futex(&task.turn, FUTEX_WAKE, 1),
        false => {}
    }
}

fn has_turn(task: &Task) -> bool {
    task.turn.load(SeqCst) == HELPERS_TURN
}

/// Says whether the turn came back within the spinning time, which the VMM may cut short meanwhile.
pub fn spin_for_turn(task: &Task) -> bool {
    let start = timestamp();
    while !has_turn(task) {
        core::hint::spin_loop();
        if timestamp().wrapping_sub(start) >= task.spin.get().into()
            || task.errand.load(Relaxed) != 0
        {
            return false;
        }
    }
    true
}

/// Only the host side can.
pub fn wait_for_turn(task: &Task) {
    let core = crate::cpu::core();
    task.core.set(core);
    if task.vmms_core.get() == core && !has_turn(task) || !spin_for_turn(task) {
        sleep(task);
    }
}

fn sleep(task: &Task) {
    let place = if task.has_door.get() == 0 { AT_TURN } else { AT_DOOR | task.door.get() };
    task.is_asleep.store(place, SeqCst);
    if let Some(other) = door(task.errand.swap(0, SeqCst)) {
        futex(&view(DOORS)[other], FUTEX_WAKE, i32::MAX.cast_unsigned());
    }
    let word = door(place).map_or(&task.turn, |it| &view(DOORS)[it]);
    loop {
        let value = word.load(SeqCst);
        if has_turn(task) {
            break;
        }
        futex(word, FUTEX_WAIT, value);
    }
    task.is_asleep.store(AWAKE, Relaxed);
}

pub fn command() -> Command {
    Command::from_number(control().mailbox.command.get())
}

/// Takes up the command, by making the calls and the copies that wait.
pub fn begin_command(task: &Task) -> Command {
    task.has_begun.set(1);
    let mailbox = &control().mailbox;
    if mailbox.queued.get() != 0 {
        for call in view(BATCH).queue.iter().take(mailbox.queued.get() as usize) {
            let result = call_pinned(call.number.get().into(), &arguments(call));
            if is_error(result) {
                mailbox.queue_error.set(int(result).unsigned_abs());
                return Command::Copy;
            }
        }
        mailbox.queued.set(0);
    }
    let count = &mailbox.copies;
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
