//! Making a guest's call that may wait, without holding up the other threads.
//!
//! The task just makes it. If the VMM wants the turn meanwhile, it marks the task as detached and goes
//! on, and the result reaches it as news. If another thread is ready and the call is going to wait, the
//! task detaches itself first.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use hindsight_abi::call::{Blocking, int};
use hindsight_abi::layout::BOARD;
use hindsight_abi::task::{CONTESTED, DETACHED, IN_CALL, Task, TaskSlot};

use crate::linux::{self, syscall};
use crate::shared::{settings, view};
use crate::{bell, cpu, entry, host_side, mailbox};

/// Signals for the guest wait until it is over.
#[inline(always)]
pub fn call_pinned(number: u64, args: &[u64; 6]) -> u64 {
    loop {
        // SAFETY: its shape says what it writes, and all of that is the guest's or scratch memory.
        let result = unsafe { syscall(number, *args) };
        // The descriptor is closed even so.
        if result != linux::EINTR.wrapping_neg() || number == linux::SYS_CLOSE {
            return result;
        }
    }
}

#[inline(always)]
pub fn are_vectors_wanted() -> bool {
    settings().saves_vectors.is_set()
        || settings().has_board.is_set() && view(BOARD).saves_vectors.get() != 0
}

/// Puts the vector state where the VMM finds it without waking the task, if that is wanted. Says whether it has.
#[inline(always)]
pub fn save_vectors() -> bool {
    let is_wanted = are_vectors_wanted() && !settings().vcpu.is_set();
    if is_wanted {
        cpu::save_vector(TaskSlot(settings().task.get()).saved_vectors());
    }
    is_wanted
}

/// Returns only if the task still has the turn.
#[inline(always)]
pub fn call(task: &'static Task, number: u64, args: &[u64; 6], blocking: Blocking) -> u64 {
    let is_contested = task.state.load(Relaxed) & CONTESTED != 0;
    let mut will_wait = false;
    if is_contested {
        match predict(number, args, blocking) {
            Ok(result) => return result,
            Err(prediction) => will_wait = prediction,
        }
    }
    task.call.set(int(number).cast_unsigned());
    let has_saved = save_vectors();
    let before = task.state.fetch_or(if will_wait { IN_CALL | DETACHED } else { IN_CALL }, SeqCst);
    // If it has only just become contested, the VMM may have found the task not yet in its call.
    if will_wait || !is_contested && before & CONTESTED != 0 {
        bell::ring();
    }
    let result = entry::interruptible_syscall(args, number, &task.is_interrupted);
    if task.state.fetch_and(!IN_CALL, SeqCst) & DETACHED != 0 {
        task.has_saved_vectors.set(has_saved.into());
        report(task, result);
    }
    result
}

/// Gives the result of a poll, if it can tell that this needs no waiting.
pub fn poll_at_once(number: u64, args: &[u64; 6], blocking: Blocking) -> Option<u64> {
    match blocking {
        Blocking::Unlikely => Some(call_pinned(number, args)),
        _ => predict(number, args, blocking).ok(),
    }
}

/// Leaves the rest of a call that is over to the kernel.
pub fn hand_over(task: &'static Task, result: u64) -> ! {
    task.result.set(result);
    task.state.fetch_or(DETACHED, SeqCst);
    mailbox::give_turn(task);
    host_side::serve(task)
}

fn report(task: &'static Task, result: u64) -> ! {
    task.result.set(result);
    mailbox::give_turn(task);
    bell::post_news(task);
    host_side::serve_quietly(task)
}

/// Says whether the call will wait, unless finding out has given its result.
#[inline(never)]
fn predict(number: u64, args: &[u64; 6], blocking: Blocking) -> Result<u64, bool> {
    match blocking {
        Blocking::Pinned | Blocking::Unlikely => Err(false),
        Blocking::Likely => Err(true),
        Blocking::Unless(events) => {
            let mut entry = u64::from(int(args[0]).cast_unsigned()) | u64::from(events) << 32;
            let at = (&raw mut entry).expose_provenance() as u64;
            // SAFETY: the first call changes one `struct pollfd`, and the second no memory.
            Err(unsafe {
                (events == 0 || syscall(linux::SYS_POLL, [at, 1, 0]) == 0)
                    && syscall(linux::SYS_FCNTL, [args[0], linux::F_GETFL]) & linux::O_NONBLOCK == 0
            })
        }
        Blocking::UnlessReady(timeout) => {
            let mut args = *args;
            args[usize::from(timeout) % args.len()] = 0;
            Some(call_pinned(number, &args)).filter(|&result| result != 0).ok_or(true)
        }
    }
}
