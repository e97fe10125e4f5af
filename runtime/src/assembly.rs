//! Joins `entry.s` to the ABI and to the Rust code.

use core::arch::global_asm;
use core::mem::offset_of;

use hindsight_abi::control::{self, Control, SavedRegisters};
use hindsight_abi::layout::{
    CONTROL, DATA, GUEST_STACK, HOST_STACK, REWIND_STACK, RUNTIME, SETTINGS, SHARED,
};
use hindsight_abi::layout::{UNDO_LOG, WRITABLE};
use hindsight_abi::settings::Settings;
use hindsight_abi::{EntryPoint, Routine, TwoWayReturn, call, kvm};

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
        EntryPoint::Shortcut => ".Lshortcut",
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
    shortcut = sym calls::shortcut,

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
