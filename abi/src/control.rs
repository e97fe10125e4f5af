//! What the runtime writes, and the protocol by which the VMM commands it.
//!
//! A wild pointer of the guest's reaches whatever the runtime can write. So nothing that is read from
//! [`Control`] is trusted, and what only the VMM writes is in [`crate::settings`].

use core::sync::atomic::AtomicU32;

use crate::direct::Direct;
use crate::fast_path::Calls;
use crate::task::Task;
use crate::{Slots, Word, Word32};

/// Fields that are used together share a cache line, as each line costs a transfer between cores.
#[repr(C)]
pub struct Control {
    pub slots: Slots,
    /// The helper's first task, and outside `record` its only one.
    pub first: Task,
    pub mailbox: Mailbox,
    /// On entry `rip` is an address in the cache. On exit it is the guest address that an indirect
    /// branch missed, or the address in the cache that faulted.
    pub registers: SavedRegisters,
    /// For [`FAULTED`]: the exception's vector, or [`REFUSED_ACCESS`].
    pub fault_vector: Word,
    /// For a [`PAGE_FAULT`]: the address that the processor names.
    pub fault_address: Word,
    /// For [`FAULTED`]: what [`crate::Slot::Exit`] held, which code that is resumed may still need.
    pub exit_before_fault: Word32,
    /// If not zero, where in [`crate::layout::REPLY`] the frame of a signal starts.
    pub signal_frame: Word,
    /// The registers at the site of the assertion that is being evaluated. `rip` is the address of the
    /// site's [`crate::TwoWayReturn`], and the segment bases are valid only once the body has used them.
    pub site_registers: SavedRegisters,
    /// The ticks that assertions may still take before the run ends, so that it can be interrupted.
    pub allowance: Word,
    /// The timestamp at which the run's time limit is up, or zero before the first refill.
    pub deadline: Word,
    /// Set if the cache was left because the deadline had passed.
    pub is_late: Word,
    /// The wrapping sum of the words of [`crate::layout::NORMAL_TABLE`], which all who write there
    /// keep up to date.
    pub table_sum: Word,
    /// The guest's stack pointer, while a routine runs that returns to translated code.
    pub caller_rsp: Word,
    /// Where that routine returns to.
    pub return_address: Word,
    /// For [`KVM_FAILED`]: the result of `KVM_RUN`.
    pub kvm_result: Word,
    /// For [`KVM_FAILED`]: the exit reason.
    pub kvm_exit_reason: Word,
    /// Set once the runtime has executed `xsavec`.
    pub has_compacted: Word,
    /// Where Linux has put the vDSO of a new helper.
    pub host_vdso: Word,
    pub direct: Direct,
    pub calls: Calls,
}

/// What goes with the turn of a [`Task`].
#[repr(C)]
pub struct Mailbox {
    /// Not zero while the VMM may be asleep on the task's turn, so that the helper has to wake it.
    pub vmm_asleep: AtomicU32,
    /// A [`Command`].
    pub command: Word32,
    /// How many of [`crate::settings::Settings::copies`] to make before the command.
    pub copies: Word32,
    /// How many of [`crate::batch::Batch::queue`] to make before those.
    pub queued: Word32,
    /// The error of one that has failed. No command is carried out then.
    pub queue_error: Word32,
    /// If set, [`Command::Run`] starts with a [`Command::LoadVector`].
    pub load_vector: Word,
    /// If set, the runtime must leave the rewinding of assertions to the VMM.
    pub vmm_rewinds: Word,
    /// Set if code has been written since the last [`Command::Run`].
    pub serialize: Word,
}

/// The helper goes by the timestamp counter, whose rate is near enough to this everywhere.
pub const COUNTS_PER_NANOSECOND: u32 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// Makes the host system calls in [`crate::layout::BATCH`].
    Batch,
    /// Makes the first of them for the guest. It may be detached.
    Call,
    /// Ends the task.
    Exit,
    /// Enters the cache with [`Control::registers`].
    Run,
    /// Saves the vector state in [`crate::layout::REPLY`].
    SaveVector,
    /// Loads the vector state from [`crate::layout::VECTOR`].
    LoadVector,
    /// Does nothing but the copies that come before every command.
    Copy,
}

impl Command {
    /// A number that is no command's stands for the one that does nothing.
    #[inline]
    pub fn from_number(number: u32) -> Self {
        let all =
            [Self::Run, Self::Batch, Self::Call, Self::Exit, Self::SaveVector, Self::LoadVector];
        all.into_iter().find(|&command| command as u32 == number).unwrap_or(Self::Copy)
    }
}

#[repr(C)]
pub struct SavedRegisters {
    /// In the order of their encoding.
    pub general: [Word; 16],
    pub rip: Word,
    pub rflags: Word,
    pub fs_base: Word,
    pub gs_base: Word,
}

impl SavedRegisters {
    /// All fields, in their order.
    #[inline]
    pub fn get(&self) -> [u64; 20] {
        let mut values = [0; 20];
        let [general @ .., rip, rflags, fs_base, gs_base] = &mut values;
        general.iter_mut().zip(&self.general).for_each(|(value, word)| *value = word.get());
        (*rip, *rflags) = (self.rip.get(), self.rflags.get());
        (*fs_base, *gs_base) = (self.fs_base.get(), self.gs_base.get());
        values
    }

    #[inline]
    pub fn set(&self, [general @ .., rip, rflags, fs_base, gs_base]: [u64; 20]) {
        self.general.iter().zip(general).for_each(|(word, value)| word.set(value));
        self.rip.set(rip);
        self.rflags.set(rflags);
        self.fs_base.set(fs_base);
        self.gs_base.set(gs_base);
    }
}

// A real process has only the second of these two, and at a number of the VMM's choosing.

/// The helper's descriptor for the memory that it shares with the VMM.
pub const SHARED_FD: u64 = 0;
/// The helper's end of the socket that carries descriptors.
pub const SOCKET_FD: u64 = 1;

// Values of `Slots::exit` that are not the numbers of the cache's exits.
/// An indirect branch found no translation.
pub const MISSED: u32 = u32::MAX;
/// An indirect branch in the body of an assertion found no translation.
pub const MISSED_IN_BODY: u32 = u32::MAX - 1;
pub const FAULTED: u32 = u32::MAX - 2;
pub const KVM_FAILED: u32 = u32::MAX - 3;
/// An instruction has trapped in direct execution, and has no translation.
pub const TRAPPED: u32 = u32::MAX - 4;
/// Direct execution has come to [`Control::fault_address`], which the helper cannot execute.
pub const NOT_EXECUTABLE: u32 = u32::MAX - 5;

// Values of `Control::fault_vector`.
pub const GENERAL_PROTECTION: u64 = 13;
pub const PAGE_FAULT: u64 = 14;
/// The host refused an access, and KVM does not say which.
pub const REFUSED_ACCESS: u64 = 256;
