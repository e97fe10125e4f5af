//! Signals that are sent to a real process. The kernel decides what they do to the guest.

use core::sync::atomic::Ordering::SeqCst;

use hindsight_abi::call::{NOT_BEGUN, RESTARTABLE};
use hindsight_abi::task::{SIGNAL_STACK_LEN, TaskSlot};

use crate::linux::{self, SignalContext, SignalInfo, futex, syscall};
use crate::shared::{settings, view};
use crate::{bell, direct, entry};

/// A bit for each of `SIGILL`, `SIGTRAP`, `SIGBUS`, `SIGFPE`, `SIGSEGV` and `SIGSYS`.
const TRAPS: u128 = 1 << 4 | 1 << 5 | 1 << 7 | 1 << 8 | 1 << 11 | 1 << 31;

/// Runs on the task's stack for signals, with all of them blocked.
pub extern "C" fn forward(signal: i32, info: &SignalInfo, context: &mut SignalContext) {
    if !settings().is_real.is_set() {
        return;
    }
    let slot = TaskSlot::around((&raw const *info).addr() as u64);
    let (task, is_trap) = (view(slot.task()), info.code > 0 && TRAPS >> signal & 1 != 0);
    let is_kick =
        u64::from(info.sender()) == settings().parent.get() && info.code == linux::SI_TKILL;
    let has_turn = slot.0 == settings().task.get();
    if has_turn && (is_trap || is_kick) && direct::intercept(signal, info, context) {
        return;
    }
    task.is_interrupted.set(1);
    cut_call_short(context);
    if is_kick {
        return;
    }
    // Linux keeps later signals pending meanwhile.
    while task.has_signal.load(SeqCst) != 0 {
        futex(&task.has_signal, linux::FUTEX_WAIT, 1);
    }
    task.signal.iter().zip(info.words()).for_each(|(word, value)| word.set(value));
    task.has_signal.store(1, SeqCst);
    bell::post_news(task);
}

/// The handler has `SA_RESTART`, so a call that Linux would restart stands at its instruction again, with
/// the `rcx` that the instruction has left.
fn cut_call_short(context: &mut SignalContext) {
    let window = entry::interruptible_window();
    if window.contains(&context.rip) {
        context.rax = if context.rcx == window.end { RESTARTABLE } else { NOT_BEGUN };
        context.rip = window.end;
    }
}

/// Lets the calling task, which is new and blocks all signals, take them.
pub fn accept(slot: TaskSlot) {
    let (stack, none) = ([slot.area(), 0, SIGNAL_STACK_LEN], 0_u64);
    let address = |pointer: *const u64| pointer.expose_provenance() as u64;
    // SAFETY: both calls only read.
    unsafe {
        syscall(linux::SYS_SIGALTSTACK, [address(stack.as_ptr())]);
        let how = linux::SIG_SETMASK.cast_unsigned().into();
        syscall(linux::SYS_RT_SIGPROCMASK, [how, address(&raw const none), 0, 8]);
    }
}
