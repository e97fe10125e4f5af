//! The only code that a helper has of its own, and the ELF image that carries it.

#![allow(unsafe_code)] // `global_asm!`, and reading its bytes. They never run in this process.

use std::mem::offset_of;

use hindsight_abi::layout::{self, CACHE, DATA, RUNTIME, UNDO_LOG};
use hindsight_abi::undo::UndoEntry;
use hindsight_abi::{Routine, Slot};
use hindsight_replay_log::PAGE_SIZE;
use hindsight_translator::Mode;
use kvm_bindings::{KVM_EXIT_INTERNAL_ERROR, KVM_EXIT_IO, KVM_INTERNAL_ERROR_EMULATION};
use kvm_bindings::{KVM_SYNC_X86_REGS, kvm_regs, kvm_run};

use super::control::{self as c, Command};

/// Entry points after the translator's [`Routine`]s, in the order of the table in `runtime.s`.
#[derive(Clone, Copy, Debug)]
pub enum Entry {
    Start = Routine::RewindHappened as isize + 1,
    /// Where the vCPU starts.
    Dispatch,
    SignalHandler,
}

impl Entry {
    pub const fn address(self) -> u64 {
        RUNTIME.start + Routine::SPACING * self as u64
    }
}

/// The ring 0 handler of an exception.
pub const fn exception_handler(vector: u64) -> u64 {
    RUNTIME.start + EXCEPTIONS_OFFSET + 16 * vector
}

const EXCEPTIONS_OFFSET: u64 = 192;
const CODE_LEN: usize = 8192;
const KVM_RUN_IOCTL: u32 = 0xae80;

/// An address as the assembler needs it.
const fn at(address: u64) -> u64 {
    address - RUNTIME.start
}

const fn in_kvm_run(offset: usize) -> u64 {
    at(c::KVM_RUN) + offset as u64
}

std::arch::global_asm!(
    include_str!("runtime.s"),
    code_len = const CODE_LEN,
    spacing = const Routine::SPACING,
    exceptions = const EXCEPTIONS_OFFSET,
    data = const at(DATA.start),
    data_len = const DATA.end - DATA.start,
    read_only_len = const c::READ_ONLY.end - c::READ_ONLY.start,
    writable = const at(c::WRITABLE.start),
    writable_len = const c::WRITABLE.end - c::WRITABLE.start,
    reply = const at(c::REPLY.start),
    signal_frame = const at(c::SIGNAL_FRAME),
    table_sum = const at(c::TABLE_SUM),
    budget = const at(c::BUDGET),
    cache = const at(CACHE.start),
    directory_heads = const layout::DIRECTORY_HEADS.start - CACHE.start,
    directory_multiplier = const 0x61c8_8647,
    members = const at(layout::MEMBERS.start).cast_signed() - at(CACHE.start).cast_signed(),
    normal = const Mode::Normal as u8,
    body = const Mode::Body as u8,
    normal_table = const at(layout::table(Mode::Normal)),
    body_table = const at(layout::table(Mode::Body)),
    saved = const at(c::SAVED),
    watched = const at(c::WATCHED),
    watched_len = const at(Slot::WatchedLen.address()),
    evaluates = const at(c::EVALUATES),
    undo_log = const at(UNDO_LOG.address()),
    undo_entry_len = const size_of::<UndoEntry>(),
    spilled_rax = const at(Slot::SpilledRax.address()),
    spilled_rcx = const at(Slot::SpilledRcx.address()),
    fuel = const at(Slot::Fuel.address()),
    undo_cursor = const at(Slot::UndoCursor.address()),
    negated_site_rsp = const at(Slot::NegatedSiteRsp.address()),
    exit = const at(Slot::Exit.address()),
    turn = const at(c::TURN),
    vmm_asleep = const at(c::VMM_ASLEEP),
    helper_asleep = const at(c::HELPER_ASLEEP),
    command = const at(c::COMMAND),
    spin = const at(c::SPIN),
    load_vector = const at(c::LOAD_VECTOR),
    vmm_rewinds = const at(c::VMM_REWINDS),
    site = const at(Slot::Site.address()),
    allowance = const at(c::ALLOWANCE),
    checks = const at(c::CHECKS),
    check_zone = const layout::CHECKS.start >> 30,
    own_zone = const DATA.start >> 30,
    parent = const at(c::PARENT),
    sys_getppid = const libc::SYS_getppid,
    ticks = const at(Slot::Ticks.address()),
    most_share = const at(c::MOST_SHARE),
    time_limit = const at(c::TIME_LIMIT),
    deadline = const at(c::DEADLINE),
    is_late = const at(c::IS_LATE),
    counters = const at(layout::counter(0)),
    counter_count = const layout::COUNTERS,
    runtime = const RUNTIME.start,
    table_len = const layout::TABLE_LEN,
    sought = const at(Slot::Sought.address()),
    unsaved = const at(Slot::Unsaved.address()),
    tallies = const at(c::TALLIES.start),
    tallies_len = const c::TALLIES.end - c::TALLIES.start,
    tally_len = const c::TALLY_LEN,
    registers = const at(c::REGISTERS),
    fault_vector = const at(c::FAULT_VECTOR),
    fault_address = const at(c::FAULT_ADDRESS),
    syscall = const at(c::SYSCALL),
    vcpu = const at(c::VCPU),
    xcr0 = const at(c::XCR0),
    full_fuel = const at(c::FULL_FUEL),
    serialize = const at(c::SERIALIZE),
    site_link = const at(c::SITE_LINK),
    site_registers = const at(c::SITE_REGISTERS),
    stack_top = const at(c::STACK_TOP),
    vector = const at(c::VECTOR),
    site_vector = const at(c::SITE_VECTOR),
    helpers_turn = const c::HELPERS_TURN,
    vmms_turn = const c::VMMS_TURN,
    do_syscall = const Command::Syscall as u32,
    begun = const at(c::BEGUN),
    copies = const at(c::COPIES),
    copy_list = const at(c::COPY_LIST.start),
    copy_len = const c::COPY_LEN,
    do_copy = const Command::Copy as u32,
    do_load_vector = const Command::LoadVector as u32,
    do_run = const Command::Run as u32,
    missed = const c::MISSED,
    missed_in_body = const c::MISSED_IN_BODY,
    faulted = const c::FAULTED,
    kvm_failed = const c::KVM_FAILED,
    refused_access = const c::REFUSED_ACCESS,
    doorbell = const c::DOORBELL,
    kvm_run_ioctl = const KVM_RUN_IOCTL,
    kvm_exit_io = const KVM_EXIT_IO,
    kvm_exit_internal_error = const KVM_EXIT_INTERNAL_ERROR,
    kvm_suberror = const in_kvm_run(offset_of!(kvm_run, __bindgen_anon_1.internal.suberror)),
    kvm_emulation_failed = const KVM_INTERNAL_ERROR_EMULATION,
    general_protection = const c::GENERAL_PROTECTION,
    kvm_sync_regs = const KVM_SYNC_X86_REGS,
    kvm_exit_reason = const in_kvm_run(offset_of!(kvm_run, exit_reason)),
    kvm_valid_regs = const in_kvm_run(offset_of!(kvm_run, kvm_valid_regs)),
    kvm_dirty_regs = const in_kvm_run(offset_of!(kvm_run, kvm_dirty_regs)),
    kvm_rip = const in_kvm_run(offset_of!(kvm_run, s) + offset_of!(kvm_regs, rip)),
    sys_mmap = const libc::SYS_mmap,
    sys_munmap = const libc::SYS_munmap,
    sys_ioctl = const libc::SYS_ioctl,
    sys_futex = const libc::SYS_futex,
    sys_clone = const libc::SYS_clone,
    sys_dup2 = const libc::SYS_dup2,
    sys_close_range = const libc::SYS_close_range,
    sys_prctl = const libc::SYS_prctl,
    set_death_signal = const libc::PR_SET_PDEATHSIG,
    sigkill = const libc::SIGKILL,
    sys_rt_sigreturn = const libc::SYS_rt_sigreturn,
    sys_exit_group = const libc::SYS_exit_group,
    shared_fixed = const libc::MAP_SHARED | libc::MAP_FIXED,
    read_only = const libc::PROT_READ,
    read_write = const libc::PROT_READ | libc::PROT_WRITE,
    futex_wait = const libc::FUTEX_WAIT,
    futex_wake = const libc::FUTEX_WAKE,
    efault = const libc::EFAULT,
    eintr = const libc::EINTR,
    si_code = const offset_of!(libc::siginfo_t, si_code),
    uc_rip = const in_context(libc::REG_RIP),
    uc_trapno = const in_context(libc::REG_TRAPNO),
    uc_cr2 = const in_context(libc::REG_CR2),
);

const fn in_context(register: i32) -> usize {
    offset_of!(libc::ucontext_t, uc_mcontext) + 8 * register.unsigned_abs() as usize
}

// SAFETY: `runtime.s` defines the symbol as that many bytes of read-only data.
unsafe extern "C" {
    safe static hindsight_runtime: [u8; CODE_LEN];
}

/// A static executable whose one segment is the runtime.
pub fn executable() -> Vec<u8> {
    let mut image = b"\x7fELF\x02\x01\x01\0\0\0\0\0\0\0\0\0".to_vec();
    let mut put = |fields: &[(u64, usize)]| {
        fields
            .iter()
            .for_each(|&(value, len)| image.extend_from_slice(&value.to_le_bytes()[..len]));
    };
    put(&[
        (libc::ET_EXEC.into(), 2),
        (libc::EM_X86_64.into(), 2),
        (1, 4),
        (Entry::Start.address(), 8),
    ]);
    put(&[(64, 8), (0, 8), (0, 4), (64, 2), (56, 2), (2, 2), (0, 6)]); // two program headers, next
    put(&[(libc::PT_LOAD.into(), 4), ((libc::PF_R | libc::PF_X).into(), 4), (PAGE_SIZE, 8)]);
    put(&[(RUNTIME.start, 8), (0, 8), (CODE_LEN as u64, 8), (CODE_LEN as u64, 8), (PAGE_SIZE, 8)]);
    put(&[(libc::PT_GNU_STACK.into(), 4), ((libc::PF_R | libc::PF_W).into(), 4)]);
    image.resize(crate::PAGE, 0);
    image.extend_from_slice(&hindsight_runtime);
    image
}
