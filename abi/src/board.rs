//! The memory that all helpers of a recording share with the VMM.

use core::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use crate::{Word, Word32};

/// What the kernel tells the fast path. Helpers can only read it.
#[repr(C)]
pub struct Board {
    /// The device of `/proc`.
    pub proc_device: Word,
    /// The device and the inode of each file that the kernel must see being opened, or zeros.
    pub followed: [[Word; 2]; 3],
    /// The host's `clock_gettime`, as an offset in [`crate::layout::HOST_VDSO`], or zero.
    pub clock_offset: Word,
    /// At most the nanoseconds in 2³² timestamp counts, or zero while that is unknown.
    pub timestamp_period: Word,
    /// Set if a task is to save the guest's vector state before a call that may wait.
    pub saves_vectors: Word32,
    /// How many of `leaves` are filled.
    pub leaf_count: AtomicU32,
    /// What guests have asked `cpuid` so far: each leaf, its subleaf or zero, and then `eax`, `ebx`, `ecx` and `edx`.
    pub leaves: [[Word32; 6]; 64],
    /// By the number of the system call.
    pub rows: [Row; MOST_CALLS],
    /// For each of [`crate::layout::SHAPES`], the value that selects it.
    pub selectors: [Word32; MOST_SHAPES],
    /// Not zero at the [`file_hash`] of every file that a guest has mapped.
    pub mapped: [AtomicU8; 1 << 16],
}

pub const MOST_CALLS: usize = 512;
pub const MOST_SHAPES: usize = 256;

/// The shapes with which the fast path may make one system call.
#[repr(C)]
pub struct Row {
    pub first: AtomicU8,
    pub count: AtomicU8,
    /// One more than the argument that selects among them, or zero.
    pub selector: AtomicU8,
}

/// Whether the virtual CPU's answer depends on `ecx`.
pub const fn has_subleaves(leaf: u32) -> bool {
    matches!(leaf, 4 | 7 | 0xd)
}

pub const fn file_hash(device: u64, inode: u64) -> u16 {
    ((inode ^ device.rotate_left(32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 48) as u16
}

/// How tasks get the attention of the VMM, which sleeps on one futex for them all.
#[repr(C)]
pub struct Bell {
    /// Whoever wakes the VMM changes it first.
    pub rung: AtomicU32,
    /// Not zero while the VMM may be asleep.
    pub is_vmm_asleep: AtomicU32,
    /// A bit for each word of `summary`, which has one for each word of `news`.
    pub has_news: AtomicU64,
    pub summary: [AtomicU64; NEWS_WORDS / 64],
    /// A bit for each task whose detached call has ended, or that has a signal.
    pub news: [AtomicU64; NEWS_WORDS],
    /// Orders the calls of all processes, and is even. A call that sends adds two before it begins, and has the number
    /// in between. Any other has the number that it finds once it is over.
    pub sequence: AtomicU64,
}

pub const NEWS_WORDS: usize = 1024;
