//! Going between the cache and [direct execution](hindsight_abi::direct).
//!
//! Whatever traps has had no effect, and runs again from the cache. So nothing else knows of these traps.

use core::sync::atomic::Ordering::{Relaxed, SeqCst};

use hindsight_abi::Mode;
use hindsight_abi::control::{MISSED, NOT_EXECUTABLE, TRAPPED};
use hindsight_abi::direct::{COUNTS_PER_TICK, HIDING_COST, MOST_BALANCE, SAMPLED_FAULTS};
use hindsight_abi::direct::{Direct, DirectSettings, TRAP_COST, refused_entry};
use hindsight_abi::layout::{RESERVED, SHORT_STINTS};
use hindsight_abi::ring::SYSCALL_LEN;
use hindsight_abi::task::{LEAVE, STOP};

use crate::linux::{self, SignalContext, SignalInfo, syscall};
use crate::shared::{control, settings, task, view};
use crate::{cpu, entry, guest_side, lookup};

const RCX: usize = 1;
/// It stands for the time of a stretch in which the counter seems to have gone back, as it may between cores.
const UNKNOWN_TIME: u64 = 1 << 32;

fn state() -> &'static Direct {
    &control().direct
}

fn given() -> &'static DirectSettings {
    &settings().direct
}

pub fn is_uncounted() -> bool {
    state().is_uncounted.get() != 0
}

/// Whether the run must end where it is. One that has lost count goes on to its next event, unless the VMM insists.
pub fn must_stop() -> bool {
    task().state.load(Relaxed) & if is_uncounted() { LEAVE } else { LEAVE | STOP } != 0
}

#[inline(always)]
pub fn is_worthwhile() -> bool {
    given().is_allowed.get() != 0 && state().balance.get().cast_signed() > 0 && !must_stop()
}

fn is_refused(address: u64) -> bool {
    let (index, tag) = refused_entry(address);
    given().refused[index].get() == tag
}

/// Goes on directly at the guest's `rip`, with the other saved registers, or else returns.
#[inline(always)]
pub fn try_at(rip: u64) {
    let is_promising = || !is_refused(rip) && !view(SHORT_STINTS).are_usual_at(rip);
    if is_worthwhile() && is_promising() && !RESERVED.contains(&rip) && rip >> 47 == 0 {
        control().registers.rip.set(rip);
        enter();
    }
}

/// The saved `rip` is the guest's.
pub fn enter() -> ! {
    if task().traps_calls.get() == 0 {
        require_prctl(hindsight_abi::direct::DISPATCH);
        task().traps_calls.set(1);
    }
    state().is_uncounted.set(1);
    state().since.set(cpu::timestamp() | 1);
    state().started.set(state().since.get());
    state().start.set(control().registers.rip.get());
    set_counter(linux::PR_TSC_SIGSEGV);
    entry::resume()
}

/// Whether the runtime can, in the midst of direct execution.
#[inline(always)]
pub fn may_read_counter() -> bool {
    given().hides_counter.get() == 0
}

/// A call is entering the ring, with the thread's ticks so far.
#[inline(always)]
pub fn note_event(now: u64) {
    state().is_uncounted.set(0);
    // A shared timestamp may be from before the thread went direct.
    if state().since.is_set() && now.wrapping_sub(state().since.get()) < 1 << 63 {
        charge(now, 0);
        state().since.set(now | 1);
    }
}

/// Goes on after such a call, for which direct execution has not ended.
#[inline(always)]
pub fn go_on_at(rip: u64) -> ! {
    state().is_uncounted.set(1);
    control().registers.rip.set(rip);
    entry::resume()
}

pub fn end() {
    state().since.set(0);
}

fn set_counter(mode: u64) {
    if given().hides_counter.get() != 0 {
        require_prctl([linux::PR_SET_TSC, mode]);
    }
}

/// The VMM has found that the host allows it. If it failed even so, the guest would go on unrecorded.
#[inline(always)]
fn require_prctl<const N: usize>(arguments: [u64; N]) {
    // SAFETY: neither of the two changes memory.
    if unsafe { syscall(linux::SYS_PRCTL, arguments) } != 0 {
        entry::die();
    }
}

/// The task that has the turn has a signal, from its own instruction or from the VMM. Ends its direct execution
/// if that is due, and says whether it has.
pub fn intercept(signal: i32, info: &SignalInfo, context: &mut SignalContext) -> bool {
    let is_trap = info.code > 0;
    let is_due =
        is_trap || task().state.load(SeqCst) & LEAVE != 0 && !RESERVED.contains(&context.rip);
    if !state().since.is_set() || !is_due {
        return false;
    }
    let (control, is_fetch) = (control(), signal == linux::SIGSEGV && context.is_fetch());
    control.registers.rip.set(match signal {
        // It is a vsyscall, from which Linux has returned.
        linux::SIGSYS if info.code == linux::SYS_SECCOMP => {
            context.rsp = context.rsp.wrapping_sub(8);
            info.call_address()
        }
        // These two come after their instructions.
        linux::SIGSYS => context.rip.wrapping_sub(SYSCALL_LEN),
        linux::SIGTRAP => context.rip.wrapping_sub(1),
        _ => context.rip,
    });
    control.fault_address.set(context.cr2);
    control.slots.exit.set(match (is_trap, is_fetch) {
        (false, _) => MISSED,
        (true, false) => TRAPPED,
        (true, true) => NOT_EXECUTABLE,
    });
    context.rip = entry::trap_exit();
    true
}

/// Goes on once the general registers and the flags are saved.
pub extern "C" fn trapped() -> ! {
    set_counter(linux::PR_TSC_ENABLE);
    // The time includes most of the trap.
    let (now, cost) = (cpu::timestamp(), TRAP_COST + i64::from(!may_read_counter()) * HIDING_COST);
    charge(now, 3 * cost / 2);
    end();
    let control = control();
    let (rip, faults) = (control.registers.rip.get(), &state().faults);
    let is_routine = match control.slots.exit.get() {
        NOT_EXECUTABLE if is_refused(control.fault_address.get()) => {
            faults.set(faults.get().wrapping_add(1));
            !faults.get().is_multiple_of(SAMPLED_FAULTS)
        }
        exit => exit == TRAPPED,
    };
    if is_routine {
        // As in the balance, direct time saves half of itself.
        let time = now.wrapping_sub(state().started.get());
        view(SHORT_STINTS).note(state().start.get(), time < 3 * cost.unsigned_abs());
        if let Some(code) = lookup::find(Mode::Normal, rip) {
            control.slots.spilled_rcx.set(control.registers.general[RCX].get());
            control.registers.rip.set(code);
            entry::resume();
        }
        control.slots.exit.set(TRAPPED);
    }
    guest_side::left_cache()
}

/// Accounts for the direct time up to `now`.
#[inline(always)]
fn charge(now: u64, cost: i64) {
    let (state, ticks) = (state(), &control().slots.ticks);
    let time = now.checked_sub(state.since.get().wrapping_sub(1)).unwrap_or(UNKNOWN_TIME);
    ticks.set(ticks.get().saturating_sub(time / COUNTS_PER_TICK));
    let balance = state.balance.get().cast_signed().saturating_add((time / 2).cast_signed() - cost);
    state.balance.set(balance.min(MOST_BALANCE).cast_unsigned());
}
