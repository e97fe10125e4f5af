//! What the runtime knows of the VM that it runs in.

use crate::layout::RUNTIME;
use crate::{Word, Word32};

/// The port by which the runtime leaves the VM.
pub const DOORBELL: u8 = 0xf4;

pub const EXCEPTIONS: u16 = 32;
pub const EXCEPTION_SPACING: u64 = 16;

/// The ring 0 handler of an exception.
pub const fn exception_handler(vector: u64) -> u64 {
    RUNTIME.start + 192 + EXCEPTION_SPACING * vector
}

/// The start of Linux's `struct kvm_run`. The VMM compares it with kvm-bindings when it is compiled.
#[repr(C)]
pub struct KvmRun {
    _requests: Word,
    pub exit_reason: Word32,
    _state: [Word32; 5],
    /// For [`EXIT_INTERNAL_ERROR`].
    pub suberror: Word32,
    _exit_details: [Word32; 63],
    pub valid_regs: Word,
    pub dirty_regs: Word,
    _general_registers: [Word; 16],
    pub rip: Word,
}

pub const EXIT_IO: u32 = 2;
pub const EXIT_INTERNAL_ERROR: u32 = 17;
pub const INTERNAL_ERROR_EMULATION: u32 = 1;
pub const SYNC_X86_REGS: u64 = 1;
