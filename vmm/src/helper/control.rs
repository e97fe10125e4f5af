//! The words and areas that the VMM shares with the runtime, by their address in the helper.
//!
//! The guest can reach them with a wild pointer, so nothing read from them is trusted.

use std::ops::Range;

use hindsight_translator::layout::{self, DATA, Slot};

/// What the VMM shares with one helper alone, but for the code cache. Parts of it are mapped there.
pub const SHARED: Range<u64> = layout::RUNTIME.start..layout::RESERVED.end;
/// For the platform's own use.
pub const PLATFORM: Range<u64> = layout::CACHE.end..layout::RESERVED.end - (2 << 20);
/// Where the helper maps KVM's `kvm_run`.
pub const KVM_RUN: u64 = PLATFORM.end;

const fn word(number: u64) -> u64 {
    DATA.start + Slot::LEN + 8 * number
}

// One cache line for the handshake. The first four have 32 bits.
pub const TURN: u64 = word(0);
/// The entries of [`COPY_LIST`] to carry out before the command.
pub const COPIES: u64 = word(0) + 4;
pub const VMM_ASLEEP: u64 = word(1);
pub const HELPER_ASLEEP: u64 = word(2);
pub const COMMAND: u64 = word(3);
/// How long the helper spins before it sleeps, in timestamp counts.
pub const SPIN: u64 = word(4);
/// Non-zero: load [`VECTOR`] before the next [`Command::Run`].
pub const LOAD_VECTOR: u64 = word(5);
/// Non-zero: the runtime must not rewind this assertion itself.
pub const VMM_REWINDS: u64 = word(6);
/// Non-zero: code has been written since the last [`Command::Run`].
pub const SERIALIZE: u64 = word(7);

/// In the order of `Registers::to_array`. On entry `rip` is an address in the cache; on exit it is the
/// address that an indirect branch missed, or the one in the cache that faulted.
pub const REGISTERS: u64 = word(8);
pub const FAULT_VECTOR: u64 = word(28);
pub const FAULT_ADDRESS: u64 = word(29);
/// Non-zero once the helper has begun on the command.
pub const BEGUN: u64 = word(30);
/// A system call's number, then its six arguments. The result replaces the number.
pub const SYSCALL: u64 = word(32);
/// The vCPU's descriptor, or zero on the process platform.
pub const VCPU: u64 = word(40);
/// The components that `xsave` moves.
pub const XCR0: u64 = word(41);
/// The fuel that each assertion starts with.
pub const FULL_FUEL: u64 = word(42);
/// The link from the site to the body of the assertion being evaluated.
pub const SITE_LINK: u64 = word(43);
/// The ticks that assertions may still take before the run ends, so that it can be interrupted.
pub const ALLOWANCE: u64 = word(44);
/// Zero: sites do not enter their bodies.
pub const EVALUATES: u64 = word(45);
/// The same for checks.
pub const CHECKS: u64 = word(46);
/// The VMM's process id.
pub const PARENT: u64 = word(47);
/// The registers at the site.
pub const SITE_REGISTERS: u64 = word(48);
/// Where the routines that return to translated code keep five words.
pub const SAVED: u64 = word(68);
/// The most ticks that a counter gets at a time, less one.
pub const MOST_SHARE: u64 = word(73);
/// If not zero, the timestamp counts for which the run may go on after its first refill.
pub const TIME_LIMIT: u64 = word(74);
/// The timestamp at which that is up, or zero before the first refill.
pub const DEADLINE: u64 = word(75);
/// Non-zero: the cache was left because it is up.
pub const IS_LATE: u64 = word(76);
/// The start and end of ranges that hold all the watched memory, then two zeros.
pub const WATCHED: u64 = word(80);
pub const MOST_WATCHED: usize = 32;
pub const STACK_TOP: u64 = DATA.start + 0x1000;

pub const VECTOR: u64 = DATA.start + 0x1000;
pub const SITE_VECTOR: u64 = DATA.start + 0x2000;
/// For the structures that system calls point to.
pub const SCRATCH: Range<u64> = DATA.start + 0x3000..DATA.start + 0x1_0000;
pub const SIGNAL_STACK: Range<u64> = SCRATCH.end..DATA.start + 0x2_0000;
/// An entry has a destination, a source and a length.
pub const COPY_LIST: Range<u64> = DATA.start + 0x2_8000..DATA.start + 0x2_8180;
pub const COPY_LEN: u64 = 24;
pub const COPIED: Range<u64> = COPY_LIST.end..DATA.start + 0x2_c000;

/// A hash table with linear probing. An entry has a site's address or zero, its evaluations, those of
/// them that happened, and their ticks.
pub const TALLIES: Range<u64> = DATA.start + 0x7_0000..DATA.start + 0x8_0000;
pub const TALLY_LEN: u64 = 32;

/// The helper goes by the timestamp counter, whose rate is near enough to this everywhere.
pub const COUNTS_PER_NANOSECOND: u32 = 3;

pub const HELPERS_TURN: u32 = 0;
pub const VMMS_TURN: u32 = 1;

#[derive(Clone, Copy, Debug)]
pub enum Command {
    /// Makes a host system call in the helper.
    Syscall,
    /// Enters the cache with [`REGISTERS`].
    Run,
    /// Saves the vector state in [`VECTOR`].
    SaveVector,
    /// Nothing but the [`COPIES`].
    Copy,
}

// Values of `Slot::Exit` that are not the cache's.
pub const MISSED: u32 = u32::MAX;
pub const MISSED_IN_BODY: u32 = u32::MAX - 1;
pub const FAULTED: u32 = u32::MAX - 2;
/// `KVM_RUN` failed. Its result is in [`FAULT_ADDRESS`] and its exit reason in [`FAULT_VECTOR`].
pub const KVM_FAILED: u32 = u32::MAX - 3;

pub const GENERAL_PROTECTION: u64 = 13;
pub const PAGE_FAULT: u64 = 14;
/// In [`FAULT_VECTOR`]: the host refused an access, and KVM does not say which.
pub const REFUSED_ACCESS: u64 = 256;
/// The port by which the runtime leaves the VM.
pub const DOORBELL: u8 = 0xf4;
