//! The little of Linux's interface on x86-64 that the runtime uses.

use core::arch::asm;

pub const SYS_MMAP: u64 = 9;
pub const SYS_MUNMAP: u64 = 11;
pub const SYS_RT_SIGRETURN: u64 = 15;
pub const SYS_IOCTL: u64 = 16;
pub const SYS_DUP2: u64 = 33;
pub const SYS_CLONE: u64 = 56;
pub const SYS_GETPPID: u64 = 110;
pub const SYS_PRCTL: u64 = 157;
pub const SYS_FUTEX: u64 = 202;
pub const SYS_EXIT_GROUP: u64 = 231;
pub const SYS_CLOSE_RANGE: u64 = 436;

pub const EINTR: u64 = 4;
pub const EFAULT: u64 = 14;
pub const FUTEX_WAIT: u64 = 0;
pub const FUTEX_WAKE: u64 = 1;
pub const KVM_RUN: u64 = 0xae80;
pub const MAP_SHARED: u64 = 0x01;
pub const MAP_FIXED: u64 = 0x10;
pub const PROT_READ: u64 = 1;
pub const PROT_WRITE: u64 = 2;
pub const PR_SET_PDEATHSIG: u64 = 1;
pub const SIGKILL: u64 = 9;

/// The start of a `siginfo_t`.
#[repr(C)]
pub struct SignalInfo {
    _number_and_errno: [i32; 2],
    pub code: i32,
}

/// The start of a `ucontext_t`.
#[repr(C)]
pub struct SignalContext {
    _flags_link_and_stack: [u64; 5],
    _general_registers: [u64; 16],
    pub rip: u64,
    _flags_segments_and_error: [u64; 3],
    pub vector: u64,
    _old_mask: u64,
    pub cr2: u64,
}

/// Gives the result, or a negated error number.
///
/// # Safety
///
/// The call must leave the runtime's code and stack as they are, and return in one process only.
pub unsafe fn syscall<const N: usize>(number: u64, arguments: [u64; N]) -> u64 {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result;
    // SAFETY: the caller vouches for the call, and these are all the registers that it changes.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}
