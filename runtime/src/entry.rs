//! The ways from the Rust code into `entry.s`.

use core::arch::asm;
use core::ops::Range;

use hindsight_abi::task::Task;
use hindsight_abi::{Mode, Word32};

use crate::{host_side, linux};

/// Declares functions that jump to a label of `entry.s`.
macro_rules! ways_out {
    ($($(#[$doc:meta])* $name:ident => $label:literal,)*) => {$(
        $(#[$doc])*
        pub fn $name() -> ! {
            // SAFETY: the code there takes no argument, and abandons the stack.
            unsafe { asm!(concat!("jmp ", $label), options(noreturn)) }
        }
    )*};
}

ways_out! {
    /// Loads `Control::registers`.
    resume => "hindsight_resume",
    /// Loads `Control::registers`, and makes the processor see code that another core has written.
    resume_serializing => "hindsight_resume_serializing",
    /// Loads `Control::site_registers`.
    resume_at_site => "hindsight_resume_at_site",
    /// Is `Routine::Exit`.
    leave_cache => "hindsight_exit",
    /// Goes to the host side. When that next runs the vCPU, it is at `guest_side::serve_in_vm`.
    leave_vm => "hindsight_leave_vm",
    /// Goes to [`host_side::execute`].
    execute => "hindsight_execute",
    /// Ends the helper.
    die => "hindsight_die",
}

macro_rules! address_of {
    ($label:literal) => {{
        let address;
        // SAFETY: it only computes an address.
        unsafe { asm!(concat!("lea {}, [rip + ", $label, "]"), out(reg) address, options(pure, nomem, nostack)) };
        address
    }};
}

/// The code that leaves the cache after a fault, once the faulting `rip` is saved.
pub fn fault_exit() -> u64 {
    address_of!("hindsight_fault")
}

/// The code that ends direct execution, once the guest's `rip` is saved.
pub fn trap_exit() -> u64 {
    address_of!("hindsight_trap")
}

/// The code that a lookup table leads to for an address that has no translation.
pub fn miss_exit(mode: Mode) -> u64 {
    match mode {
        Mode::Normal => address_of!("hindsight_sought_missed"),
        Mode::Body => address_of!("hindsight_sought_missed_in_body"),
    }
}

/// Makes a system call unless `is_interrupted` is set, and so that the handler of signals can cut it short.
#[inline(always)]
pub fn interruptible_syscall(args: &[u64; 6], number: u64, is_interrupted: &Word32) -> u64 {
    let result;
    // SAFETY: the call's shape says what it writes, and all of that is scratch memory.
    unsafe {
        asm!(
            "call hindsight_interruptible",
            inlateout("rax") number => result,
            in("rdi") args[0], in("rsi") args[1], in("rdx") args[2],
            in("r10") args[3], in("r8") args[4], in("r9") args[5],
            inout("rcx") 0_u64 => _, inout("r11") is_interrupted => _,
        );
    }
    result
}

/// The instructions of that which come before the call's end.
pub fn interruptible_window() -> Range<u64> {
    address_of!("hindsight_interruptible")..address_of!("hindsight_interruptible_end")
}

/// Calls `clone`, and returns only in the parent. A child that is given no stack has memory of its own,
/// and must get shared memory of its own too before it runs any compiled code.
pub fn clone(arguments: [u64; 6]) -> u64 {
    let result;
    // SAFETY: to the parent it is a system call that changes no memory.
    unsafe {
        asm!(
            "syscall",
            "test rax, rax",
            "jz hindsight_cloned",
            inlateout("rax") linux::SYS_CLONE => result,
            in("rdi") arguments[0], in("rsi") arguments[1], in("rdx") arguments[2],
            in("r10") arguments[3], in("r8") arguments[4], in("r9") arguments[5],
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

/// Calls `KVM_RUN`, and then [`host_side::vcpu_stopped`] on the empty `stack`.
pub fn run_vcpu(descriptor: u64, stack: u64, task: &Task) -> ! {
    // SAFETY: nothing that was on the stack is used again.
    unsafe {
        asm!(
            "syscall",
            "mov rdi, rax",
            "mov rsi, r9",
            "mov rsp, r8",
            "call {stopped}",
            stopped = sym host_side::vcpu_stopped,
            in("rax") linux::SYS_IOCTL, in("rdi") descriptor, in("rsi") linux::KVM_RUN, in("rdx") 0,
            in("r8") stack, in("r9") task,
            options(noreturn),
        )
    }
}
