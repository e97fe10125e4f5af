//! The fast path: system calls that never leave the helper.
//!
//! Whatever is out of the ordinary leaves the cache as if there were no fast path, and before the call
//! has had any effect. If that shows only afterwards, the call is detached, and the kernel finishes it.

mod breakpoint;
mod clock;
mod files;
mod host;
mod instructions;
mod local;
mod memory;
mod open;
mod ptrace;
mod record;
mod replay;
mod vector;

use core::mem::offset_of;

use hindsight_abi::control::TRAPPED;
use hindsight_abi::direct::SHORTCUT;
use hindsight_abi::fast_path::{CallMode, CallSettings, Calls};
use hindsight_abi::layout::{CACHE, COUNTERS, REGISTERS, TICK_COUNTERS};
use hindsight_abi::ring::{SYSCALL_LEN, is_lost_by_trap};
use hindsight_abi::{Answered, SyscallSite, Word};

pub use self::clock::note_entry;
use crate::shared::{control, pointer, settings, view};
use crate::{cpu, direct, entry, guest_side, linux};

/// The call needs the slow path.
pub struct Slow;

/// Where a thread goes once its call has been answered.
#[derive(PartialEq, Eq)]
pub enum Next {
    Cache,
    Vmm,
}

const SYSCALL: u8 = Answered::Syscall as u8;
const RAX: usize = 0;
const RCX: usize = 1;
const RSP: usize = 4;
const R11: usize = 11;
const RFLAGS: usize = 17;
/// The registers of a call's arguments.
const ARGUMENTS: [usize; 6] = [7, 6, 2, 10, 8, 9];
/// The arithmetic flags and the direction flag.
const REAL_FLAGS: u64 = 0xcd5;

fn given() -> &'static CallSettings {
    &settings().calls
}

fn calls() -> &'static Calls {
    &control().calls
}

fn site() -> u64 {
    CACHE.start + u64::from(control().slots.syscall_site.get())
}

#[inline(always)]
fn site_code() -> &'static SyscallSite {
    // SAFETY: translated code has just stored this offset of its own, and no guest code has run since.
    unsafe { &*pointer(site()) }
}

#[inline(always)]
fn site_rip() -> u64 {
    u64::from_le_bytes(site_code().rip)
}

#[inline(always)]
fn after_site() -> u64 {
    site_rip().wrapping_add(Answered::len_of(site_code().instruction.into()))
}

fn number() -> u64 {
    control().registers.general[RAX].get()
}

#[inline(always)]
fn arguments() -> [u64; 6] {
    ARGUMENTS.map(|index| control().registers.general[index].get())
}

/// One of the guest's twenty registers.
#[inline(always)]
fn register(index: usize) -> u64 {
    let value = view(REGISTERS).get(index).map_or(0, Word::get);
    if index == RFLAGS { value & REAL_FLAGS | given().virtual_flags.get() } else { value }
}

/// The check of a system call that was not counted.
#[inline(never)]
fn uncounted_check() -> u32 {
    hindsight_abi::ring::register_check(|index| match is_lost_by_trap(index) {
        true => 0,
        false => register(index),
    })
}

#[inline(always)]
fn ticks_left() -> u64 {
    let held = view(TICK_COUNTERS).iter().fold(0, |sum: u64, it| sum + u64::from(it.get()));
    control().slots.ticks.get().wrapping_add(held).wrapping_sub(COUNTERS.into())
}

/// Gives the thread the registers that follow the call, and a `rip` in the cache.
#[inline(always)]
fn answer(result: u64, r11: u64) {
    let registers = &control().registers;
    registers.general[RAX].set(result);
    registers.general[RCX].set(registers.rip.get() + SYSCALL_LEN);
    registers.general[R11].set(r11);
    pass_instruction();
}

#[inline(always)]
fn pass_instruction() {
    control().registers.rip.set(site() + offset_of!(SyscallSite, resume) as u64);
    calls().count.add(1);
}

/// [`hindsight_abi::Routine::Syscall`], once the general registers and the flags are saved.
pub extern "C" fn syscall() -> ! {
    let mode = given().mode.get();
    if site_code().instruction >= Answered::Xsave as u8 {
        let is_done = match site_code().instruction == Answered::Breakpoint as u8 {
            true => breakpoint::is_passed(),
            false => vector::transfer(site_code()).is_ok(),
        };
        if is_done {
            control().registers.rip.set(site() + offset_of!(SyscallSite, resume) as u64);
            entry::resume();
        }
    } else if mode != CallMode::Exit as u32 {
        let registers = &control().registers;
        cpu::save_segment_bases(registers);
        registers.rip.set(site_rip());
        let next = match site_code().instruction {
            SYSCALL if mode == CallMode::Replay as u32 => replay::call(),
            SYSCALL => record(),
            other if mode == CallMode::Record as u32 => instructions::answer(other),
            _ => Err(Slow),
        };
        if let Ok(Next::Cache) = next {
            direct::try_at(after_site());
            entry::resume();
        }
    }
    guest_side::left_cache()
}

/// [`hindsight_abi::EntryPoint::Shortcut`], once the general registers and the flags are saved. It reads the clock
/// for a thread that runs directly, and is otherwise a trap.
pub extern "C" fn shortcut() -> ! {
    let registers = &control().registers;
    let jump = registers.general[RCX].get();
    let is_fast = given().mode.get() == CallMode::Record as u32 && is_unwatched();
    if is_fast && clock::is_read_by(number()) && direct::may_read_counter() {
        let call = jump.wrapping_add(SHORTCUT.len() as u64);
        cpu::save_segment_bases(registers);
        registers.rip.set(call);
        match clock::call(clock::ask_host) {
            Ok(Next::Cache) => direct::go_on_at(call.wrapping_add(SYSCALL_LEN)),
            Ok(Next::Vmm) => {
                direct::end();
                guest_side::left_cache()
            }
            Err(Slow) => {}
        }
    }
    registers.rip.set(jump);
    control().slots.exit.set(TRAPPED);
    direct::trapped()
}

#[inline(always)]
fn is_unwatched() -> bool {
    let word = given().unwatched.get((number() / 64) as usize);
    word.is_some_and(|it| it.get() >> (number() % 64) & 1 != 0)
}

fn record() -> Result<Next, Slow> {
    if !is_unwatched() {
        return Err(Slow);
    }
    match local::call() {
        Some(next) => next,
        None if settings().vcpu.is_set() => {
            if clock::is_read_by(number()) || host::shape(number(), &arguments()).is_some() {
                calls().awaits_host.set(1);
                crate::guest_side::leave_vm();
            }
            Err(Slow)
        }
        None if number() == linux::SYS_MMAP => {
            files::describe_mapped(arguments());
            Err(Slow)
        }
        None => call_host(),
    }
}

fn call_host() -> Result<Next, Slow> {
    if clock::is_read_by(number()) { clock::call(clock::ask_host) } else { host::call() }
}

/// Makes the call for which the thread has left its VM, if it has left for one.
pub fn serve_vm() -> Option<Next> {
    let awaits_host = &calls().awaits_host;
    (awaits_host.get() != 0).then(|| {
        awaits_host.set(0);
        if !clock::is_read_by(number()) {
            clock::forget_readings();
        }
        call_host().unwrap_or(Next::Vmm)
    })
}
