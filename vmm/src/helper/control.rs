//! The words and areas that the VMM shares with the runtime, by their address in the helper.
//!
//! A wild pointer of the guest's reaches whatever the runtime can. So what only the VMM writes is in
//! [`READ_ONLY`], and nothing that is read from [`WRITABLE`] is trusted.

use std::ops::Range;

use hindsight_abi::layout::{self, DATA, TABLE_LEN, table};
use hindsight_replay_log::PAGE_SIZE;
use hindsight_translator::{Mode, VectorState};

/// The file that the VMM shares with one helper alone. Offset 0 is its start.
pub const SHARED: Range<u64> = DATA.start..PLATFORM.end;
/// For the platform's own use.
pub const PLATFORM: Range<u64> = layout::CACHE.end..layout::CACHE.end + (8 << 20);
/// Where the helper maps KVM's `kvm_run`.
pub const KVM_RUN: u64 = PLATFORM.end;

/// Every helper maps these two parts of [`DATA`].
pub const READ_ONLY: Range<u64> = DATA.start..COPIED.end;
pub const WRITABLE: Range<u64> = REPLY.start..NORMAL_TABLE.end;

// ---- What the helper only reads.

const SETTINGS: u64 = layout::MEMBERS.end;

const fn setting(number: u64) -> u64 {
    SETTINGS + 8 * number
}

// One cache line that is set once.
/// The vCPU's descriptor, or zero where code runs in the helper itself.
pub const VCPU: u64 = setting(0);
/// The components that `xsave` moves.
pub const XCR0: u64 = setting(1);
/// The VMM's process id.
pub const PARENT: u64 = setting(2);

// One that is set for each run.
/// The most ticks that a counter gets at a time, less one.
pub const MOST_SHARE: u64 = setting(8);
/// If not zero, the timestamp counts for which the run may go on after its first refill.
pub const TIME_LIMIT: u64 = setting(9);
/// The ticks that the run was granted.
pub const BUDGET: u64 = setting(10);
/// Zero: sites do not enter their bodies.
pub const EVALUATES: u64 = setting(11);
/// The same for checks.
pub const CHECKS: u64 = setting(12);
/// The fuel that each assertion starts with.
pub const FULL_FUEL: u64 = setting(13);

/// The start and end of ranges that hold all the watched memory, then two zeros.
pub const WATCHED: u64 = setting(16);
pub const MOST_WATCHED: usize = 32;
/// An entry has a destination, a source and a length.
pub const COPY_LIST: Range<u64> = setting(128)..setting(176);
pub const COPY_LEN: u64 = 24;
/// All of the above.
pub const SETTINGS_PAGE: Range<u64> = SETTINGS..SETTINGS + PAGE_SIZE;

/// The vector state to load.
pub const VECTOR: u64 = SETTINGS_PAGE.end;
/// For the structures that system calls read.
pub const SCRATCH: Range<u64> = VECTOR + PAGE_SIZE..VECTOR + 2 * PAGE_SIZE;
/// Bytes on their way to guest memory.
pub const COPIED: Range<u64> = SCRATCH.end..SCRATCH.end + 4 * PAGE_SIZE;

// ---- What it writes.

/// From its start, what a command gives back. From its end, the stack for signals.
pub const REPLY: Range<u64> = CONTROL_PAGE.start - 4 * PAGE_SIZE..CONTROL_PAGE.start;

const fn word(number: u64) -> u64 {
    CONTROL_PAGE.start + 128 + 8 * number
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
/// If not zero, where in [`REPLY`] the frame of a signal starts.
pub const SIGNAL_FRAME: u64 = word(31);
/// A system call's number, then its six arguments. The result replaces the number.
pub const SYSCALL: u64 = word(32);
/// The link from the site to the body of the assertion being evaluated.
pub const SITE_LINK: u64 = word(39);
/// The registers at the site.
pub const SITE_REGISTERS: u64 = word(40);
/// The ticks that assertions may still take before the run ends, so that it can be interrupted.
pub const ALLOWANCE: u64 = word(60);
/// The timestamp at which [`TIME_LIMIT`] is up, or zero before the first refill.
pub const DEADLINE: u64 = word(61);
/// Non-zero: the cache was left because it is up.
pub const IS_LATE: u64 = word(62);
/// Where the routines that return to translated code keep five words.
pub const SAVED: u64 = word(64);
/// The sum of the words of [`NORMAL_TABLE`], which all who write there keep up to date.
pub const TABLE_SUM: u64 = word(69);
/// The runtime pushes five words at most.
pub const STACK_TOP: u64 = word(75);
/// The page of the slots, these words and the counters.
pub const CONTROL_PAGE: Range<u64> = layout::CONTROL_PAGE;
/// The parts of it that nothing uses.
pub const UNUSED: [Range<u64>; 2] =
    [STACK_TOP..layout::counter(0), layout::counter(layout::COUNTERS)..CONTROL_PAGE.end];

/// The lookup table of code outside assertions, with its tags.
pub const NORMAL_TABLE: Range<u64> = table(Mode::Normal)..table(Mode::Normal) + 2 * TABLE_LEN;

// ---- What it writes for assertions, after their lookup table.

/// A hash table with linear probing. An entry has a site's address or zero, its evaluations, those of
/// them that happened, and their ticks.
pub const TALLIES: Range<u64> = table(Mode::Body) + 2 * TABLE_LEN..SITE_VECTOR;
pub const TALLY_LEN: u64 = 32;
pub const SITE_VECTOR: u64 = layout::UNDO_LOG.address() - PAGE_SIZE;

const _: () = assert!(
    READ_ONLY.end <= layout::WATCH_DATA.start
        && layout::WATCH_DATA.end <= WRITABLE.start
        && CONTROL_PAGE.end == NORMAL_TABLE.start
        && (TALLIES.end - TALLIES.start).is_power_of_two()
        && VectorState::HARDWARE_LEN as u64 <= PAGE_SIZE
);

/// The helper goes by the timestamp counter, whose rate is near enough to this everywhere.
pub const COUNTS_PER_NANOSECOND: u32 = 3;

// Values of `TURN`, which a wild store is unlikely to have.
pub const HELPERS_TURN: u32 = 0x5c3e_91a7;
pub const VMMS_TURN: u32 = 0x36d1_4b8d;

#[derive(Clone, Copy, Debug)]
pub enum Command {
    /// Makes a host system call in the helper.
    Syscall,
    /// Enters the cache with [`REGISTERS`].
    Run,
    /// Saves the vector state in [`REPLY`].
    SaveVector,
    /// Loads it from [`VECTOR`].
    LoadVector,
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
