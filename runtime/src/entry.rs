//! Joins `entry.s` to the ABI and to the Rust code, and gives that its ways out.

use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::ops::Range;

use hindsight_abi::control::{self, Control, SavedRegisters};
use hindsight_abi::layout::{
    CONTROL, DATA, GUEST_STACK, HOST_STACK, REWIND_STACK, RUNTIME, SETTINGS, SHARED,
};
use hindsight_abi::layout::{UNDO_LOG, WRITABLE};
use hindsight_abi::settings::Settings;
use hindsight_abi::task::Task;
use hindsight_abi::{EntryPoint, Mode, Routine, TwoWayReturn, Word32, call, kvm};

use crate::linux::{self, SignalContext, SignalInfo};
use crate::{anchor, calls, direct, guest_side, host_side, lookup, rewind, routines, signals};

/// The assembly reaches an address by its distance from the runtime's start.
const fn at(address: u64) -> u64 {
    address - RUNTIME.start
}

macro_rules! control {
    ($($field:tt)*) => { at(CONTROL.address()) + offset_of!(Control, $($field)*) as u64 };
}

macro_rules! setting {
    ($($field:tt)*) => { at(SETTINGS.address()) + offset_of!(Settings, $($field)*) as u64 };
}

/// Assembles the table of jumps at the runtime's start, and then `entry.s`.
macro_rules! assemble {
    (entry_points { $($entry:path => $label:literal,)* } $($operands:tt)*) => {
        global_asm!(
            ".pushsection .text.entry_points, \"ax\"",
            ".Lbase:",
            $(concat!(".org {}, 0xcc; jmp ", $label),)*
            include_str!("entry.s"),
            ".popsection",
            $(const at($entry.address()),)*
            $($operands)*
        );
    };
}

assemble! {
    entry_points {
        Routine::Exit => "hindsight_exit",
        Routine::Miss => ".Lmiss",
        Routine::BodyMiss => ".Lbody_miss",
        Routine::Unlisted => ".Lunlisted",
        Routine::BodyUnlisted => ".Lbody_unlisted",
        Routine::Refill => ".Lrefill",
        Routine::Syscall => ".Lsyscall",
        Routine::SaveVector => ".Lsave_vector",
        Routine::Watch => ".Lwatch",
        Routine::BeginAssertion => ".Lbegin_assertion",
        Routine::BeginCheck => ".Lbegin_check",
        Routine::Anchor => ".Lanchor",
        Routine::Rewind => ".Lrewind",
        Routine::RewindHappened => ".Lrewind_happened",
        EntryPoint::Vcpu => ".Lserve_in_vm",
        EntryPoint::SignalHandler => ".Lsignal",
        EntryPoint::SignalForwarder => ".Lforward_signal",
    }

    attach = sym host_side::attach,
    begin_task = sym host_side::begin_task,
    execute = sym host_side::execute,
    forward = sym signals::forward,
    syscall = sym calls::syscall,
    left_cache = sym guest_side::left_cache,
    serve_in_vm = sym guest_side::serve_in_vm,
    unlisted = sym lookup::unlisted,
    body_unlisted = sym lookup::body_unlisted,
    refill = sym routines::refill,
    save_site_vector = sym routines::save_site_vector,
    watch = sym routines::watch,
    rewind = sym rewind::rewind,
    anchor = sym anchor::visit,
    trapped = sym direct::trapped,

    registers = const control!(registers),
    site_registers = const control!(site_registers),
    saved_rip = const offset_of!(SavedRegisters, rip),
    saved_rflags = const offset_of!(SavedRegisters, rflags),
    exit = const control!(slots.exit),
    spilled_rax = const control!(slots.spilled_rax),
    spilled_rcx = const control!(slots.spilled_rcx),
    sought = const control!(slots.sought),
    fuel = const control!(slots.fuel),
    undo_cursor = const control!(slots.undo_cursor),
    negated_site_rsp = const control!(slots.negated_site_rsp),
    unsaved = const control!(slots.unsaved),
    fault_vector = const control!(fault_vector),
    fault_address = const control!(fault_address),
    signal_frame = const control!(signal_frame),
    direct_since = const control!(direct.since),
    caller_rsp = const control!(caller_rsp),
    return_address = const control!(return_address),
    evaluates_sites = const setting!(run.evaluates_sites),
    evaluates_checks = const setting!(run.evaluates_checks),
    own_stack = const setting!(host_stack),
    exit_stack = const setting!(exit_stack),
    full_fuel = const setting!(run.full_fuel),
    unusual = const offset_of!(TwoWayReturn, unusual),
    missed = const control::MISSED,
    missed_in_body = const control::MISSED_IN_BODY,
    exit_before_fault = const at(CONTROL.address() + offset_of!(control::Control, exit_before_fault) as u64),
    faulted = const control::FAULTED,

    guest_stack = const at(GUEST_STACK.end),
    rewind_stack = const at(REWIND_STACK.end),
    host_stack = const at(HOST_STACK.end),
    undo_log = const at(UNDO_LOG.address()),
    data = const at(DATA.start),
    data_len = const DATA.end - DATA.start,
    writable = const at(WRITABLE.start),
    writable_len = const WRITABLE.end - WRITABLE.start,
    writable_offset = const WRITABLE.start - SHARED.start,
    not_begun = const call::NOT_BEGUN.cast_signed(),

    exceptions = const kvm::EXCEPTIONS,
    first_handler = const at(kvm::exception_handler(0)),
    handler_spacing = const kvm::EXCEPTION_SPACING,
    doorbell = const kvm::DOORBELL,

    sys_mmap = const linux::SYS_MMAP,
    sys_munmap = const linux::SYS_MUNMAP,
    sys_rt_sigreturn = const linux::SYS_RT_SIGRETURN,
    sys_exit_group = const linux::SYS_EXIT_GROUP,
    read_write = const linux::PROT_READ | linux::PROT_WRITE,
    shared_fixed = const linux::MAP_SHARED | linux::MAP_FIXED,
    signal_code = const offset_of!(SignalInfo, code),
    context_rip = const offset_of!(SignalContext, rip),
    context_vector = const offset_of!(SignalContext, vector),
    context_cr2 = const offset_of!(SignalContext, cr2),
}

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
    /// Loads [`Control::registers`].
    resume => "hindsight_resume",
    /// Loads [`Control::registers`], and makes the processor see code that another core has written.
    resume_serializing => "hindsight_resume_serializing",
    /// Loads [`Control::site_registers`].
    resume_at_site => "hindsight_resume_at_site",
    /// Is [`Routine::Exit`].
    leave_cache => "hindsight_exit",
    /// Goes to the host side. When that next runs the vCPU, it is at [`guest_side::serve_in_vm`].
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
