//! Ends this process by the signal that killed the guest, so that its parent sees the same.

#![allow(unsafe_code)]

use std::process::ExitCode;
use std::ptr::null_mut;

use libc::c_long;
use rustix::process::{DumpableBehavior, set_dumpable_behavior};

/// Returns the shell's status for the signal if the process survives, as a namespace's init does.
pub fn die_of(signal: u8) -> ExitCode {
    // A core would be the recorder's, not the guest's. Unlike `RLIMIT_CORE`, this also stops one
    // that `core_pattern` sends to a program.
    let _ = set_dumpable_behavior(DumpableBehavior::NotDumpable);
    let number = c_long::from(signal);
    // The kernel's `struct sigaction` for `SIG_DFL`, and its signal set.
    let default_action = [0u64; 4];
    let set = 1u64.unbounded_shl(u32::from(signal).wrapping_sub(1));
    let (unused, set_bytes) = (null_mut::<u64>(), size_of_val(&set));
    // SAFETY: the pointers are to live values of the sizes that the kernel reads, and no handler is
    // installed. The calls are raw because libc refuses the two signals that it keeps for itself.
    unsafe {
        libc::syscall(libc::SYS_rt_sigaction, number, &default_action, unused, set_bytes);
        let unblock = c_long::from(libc::SIG_UNBLOCK);
        libc::syscall(libc::SYS_rt_sigprocmask, unblock, &set, unused, set_bytes);
        libc::syscall(libc::SYS_tkill, c_long::from(libc::gettid()), number);
    }
    ExitCode::from(signal.saturating_add(128))
}

/// Ends every thread with no exit handler, any of which could wait for a thread that is stuck.
pub fn at_once(status: u8) -> ! {
    // SAFETY: `_exit` takes no pointers.
    unsafe { libc::_exit(status.into()) }
}
