//! The map of the reserved range, in order of address.
//!
//! What translated code uses lies at the top of the range, so that images loaded just above it are
//! within reach of a 32-bit displacement from the code cache.

use core::ops::Range;

use crate::anchor::{Misses, Sought};
use crate::batch::Batch;
use crate::board::{Bell, Board, MOST_SHAPES};
use crate::call::Shape;
use crate::control::Control;
use crate::direct::ShortStints;
use crate::fast_path::{Actions, Begun, FileClass};
use crate::kvm::KvmRun;
use crate::settings::Settings;
use crate::tally::{self, TallyEntry};
use crate::tracee::Tracee;
use crate::undo::UndoEntry;
use crate::{Mode, Place, Word, Word32};

const KIB: u64 = 1 << 10;
const MIB: u64 = 1 << 20;
const PAGE: u64 = 4 * KIB;

const fn span(start: u64, len: u64) -> Range<u64> {
    start..start + len
}

/// Where the addresses that Linux gives a process end.
pub const USER_END: u64 = 0x7fff_ffff_f000;

/// The addresses that no guest mapping may use.
pub const RESERVED: Range<u64> = 0x7e80_0000_0000..0x7e81_0000_0000;
/// Guest addresses that all of the code cache reaches relative to `rip`.
pub const NEAR: Range<u64> = span(RESERVED.end, 1536 * MIB);

// ---- The private memory of a real process's tasks.

/// Each task's stacks, by its [`crate::task::TaskSlot`].
pub const TASK_AREAS: Range<u64> = span(RESERVED.start + 16 * MIB, 768 * MIB);
pub const TASK_AREA_LEN: u64 = 24 * KIB;
/// Where the host writes for a call, in place of guest memory. Each task has a part, with a hole after it.
pub const SCRATCH_AREAS: Range<u64> = span(RESERVED.start + 1056 * MIB, 992 * MIB);

// ---- Checks.

/// Guest code and data that only assertions see. Stores to it are not rewound.
pub const CHECKS: Range<u64> = span(RESERVED.start + 2048 * MIB, 1024 * MIB);
/// While recording there are no checks. Real threads then have robust lists of ours there.
pub const ROBUST_LISTS: Range<u64> = CHECKS;
pub const MOST_CHECKS: usize = 1024;
pub const CHECK_SPACING: u64 = 32;
/// For a check, [`crate::Slots::site`] also has one more than the check's number, from this bit on.
pub const CHECK_SHIFT: u32 = 48;

/// The gate's code, the bodies of the checks, and then the [`INITIALIZERS`]. The VMM makes it again
/// whenever the space has loaded more code.
pub const GATE: Range<u64> = span(CHECKS.start, MIB);

/// Where the body of a check starts.
pub const fn check_body(number: u16) -> u64 {
    GATE.start + PAGE + CHECK_SPACING * number as u64
}

/// A list of [`crate::gate::Initializer`]s.
pub const INITIALIZERS: Range<u64> = GATE.start + 128 * KIB..GATE.end;
/// A page that starts with a [`crate::gate::State`].
pub const GATE_STATE: Range<u64> = span(GATE.end, PAGE);
/// The part of that page that is private to the gate's allocator.
pub const ALLOCATOR_STATE: Range<u64> = GATE_STATE.start + 64..GATE_STATE.end;
/// Never mapped. Each address stands for a symbol that the space lacks.
pub const MISSING_SYMBOLS: Range<u64> = span(CHECKS.start + 2 * MIB, 2 * MIB);
/// Where the libraries of checks may be placed.
pub const CHECK_LIBRARIES: Range<u64> = MISSING_SYMBOLS.end..CHECKS.start + 256 * MIB;
pub const CHECK_HEAP: Range<u64> = CHECK_LIBRARIES.end..CHECKS.end;

// ---- The runtime.

/// The runtime's code, which starts with a jump for each [`crate::Routine`].
pub const RUNTIME: Range<u64> = span(RESERVED.end - 256 * MIB, 128 * KIB);

/// The code of a [`Conditions`], which is mapped from [`CONDITIONS_SOURCE`] once a space has any.
pub const CONDITIONS: Range<u64> = span(RUNTIME.start + 512 * KIB, 64 * KIB);
/// Whether the thread, with its [`REGISTERS`] saved, may pass the breakpoint at an address. It keeps the guest's vector state,
/// and loads only the bytes that `may_load` allows.
pub type Conditions =
    extern "C" fn(address: u64, may_load: extern "C" fn(start: u64, len: u64) -> bool) -> bool;

// ---- What all real processes share.

/// The file that holds the board, the shapes, the bell and the stints. Offset 0 is its start.
pub const BOARD_FILE: Range<u64> = BOARD.address()..SHORT_STINTS.range().end;
pub const BOARD: Place<Board> = Place::at(RUNTIME.start + MIB);
/// An array of [`Shape`]s.
pub const SHAPES: u64 = BOARD.range().end;
/// It and what follows are all that helpers can write.
pub const BELL: Place<Bell> = Place::at(BOARD.address() + 96 * KIB);
pub const SHORT_STINTS: Place<ShortStints> = Place::at(BELL.address() + 3 * PAGE);
/// The host's vDSO, with its data.
pub const HOST_VDSO: Range<u64> = span(RUNTIME.start + 1536 * KIB, 512 * KIB);

// ---- Each space's own data.

/// All that is in this section.
pub const DATA: Range<u64> = MEMBERS.start..TASKS.end;
/// The file that the VMM shares with one helper alone. Offset 0 is its start.
pub const SHARED: Range<u64> = DATA.start..PLATFORM.end;

/// The part that every helper maps for reading only.
pub const READ_ONLY: Range<u64> = MEMBERS.start..COPIED.end + 2 * PAGE;
/// A byte for each unit of the cache, which is not zero if the space may run the unit.
pub const MEMBERS: Range<u64> = span(RUNTIME.start + 2 * MIB, 8 * KIB);
pub const SETTINGS: Place<Settings> = Place::at(MEMBERS.end);
/// The XSAVE area from which the vector state is loaded.
pub const VECTOR: u64 = SETTINGS.address() + PAGE;
pub const ANCHOR: Place<Sought> = Place::at(VECTOR + PAGE);
/// For the structures that system calls read.
pub const SCRATCH: Range<u64> = span(ANCHOR.address() + PAGE, PAGE);
/// Bytes on their way to guest memory.
pub const COPIED: Range<u64> = span(SCRATCH.end, 4 * PAGE);
pub const BATCH: Place<Batch> = Place::at(COPIED.end);

/// What the VMM writes for [`CONDITIONS`]. A VM can run no code here.
pub const CONDITIONS_SOURCE: Range<u64> =
    span(MEMBERS.start + 128 * KIB, CONDITIONS.end - CONDITIONS.start);

/// The two maps of watched memory, which only code with a probe reads.
pub const WATCH_DATA: Range<u64> = WATCH_MAP..WIDE_WATCH_MAP + 68 * KIB;
/// A byte for each value of an address's low 16 bits, and eight that wrap around. It is not zero if
/// such an address is watched.
pub const WATCH_MAP: u64 = MEMBERS.start + 192 * KIB;
/// Like [`WATCH_MAP`], but not zero if one of the [`WIDEST_ACCESS`] bytes from there is watched.
pub const WIDE_WATCH_MAP: u64 = MEMBERS.start + 320 * KIB;
/// The widest access that is logged or watched in line.
pub const WIDEST_ACCESS: usize = 64;

/// The part that every helper maps for writing, and that a wild pointer of the guest's can reach.
pub const WRITABLE: Range<u64> = REPLY.start..NORMAL_TABLE.end;
/// From its start, what a command gives back. From its end, the stack for signals.
pub const REPLY: Range<u64> = span(CONTROL_PAGE.start - 4 * PAGE, 4 * PAGE);
/// The page of [`CONTROL`], the runtime's stacks and the tick counters.
pub const CONTROL_PAGE: Range<u64> = span(table(Mode::Normal) - PAGE, PAGE);
pub const CONTROL: Place<Control> = Place::at(CONTROL_PAGE.start);
/// [`Control::registers`], by their numbers.
pub const REGISTERS: Place<[Word; 20]> =
    Place::at(CONTROL.address() + core::mem::offset_of!(Control, registers) as u64);
/// The stack of the runtime's guest side.
pub const GUEST_STACK: Range<u64> = span(CONTROL_PAGE.end - 1024, 1024);
/// The stack of its host side. A vCPU can be interrupted anywhere, so the two cannot share one.
pub const HOST_STACK: Range<u64> = span(TICK_COUNTERS.address() - 512, 512);
/// The stack for playing the undo log back. That can fault and be resumed, and the fault's way out
/// starts afresh on [`GUEST_STACK`].
pub const REWIND_STACK: Range<u64> = span(GUEST_STACK.start - 640, 384);
pub const COUNTERS: u8 = 16;
/// Each holds one more than its share of the ticks that may still retire.
pub const TICK_COUNTERS: Place<[Word32; COUNTERS as usize]> =
    Place::at(CONTROL_PAGE.start + PAGE / 2);

/// The address of one of the [`TICK_COUNTERS`].
pub const fn counter(number: u8) -> u64 {
    TICK_COUNTERS.address() + size_of::<Word32>() as u64 * number as u64
}

/// The parts of the control page that stay zeros, unless a store goes astray or a stack overflows.
pub const UNUSED: [Range<u64>; 3] = [
    CONTROL.range().end..HOST_STACK.start,
    TICK_COUNTERS.range().end..REWIND_STACK.start,
    REWIND_STACK.end..GUEST_STACK.start,
];

pub const TABLE_LEN: u64 = 512 * KIB;

/// The table through which indirect branches jump, with `rcx` spilled. Its index is the low 16 bits of
/// a guest address. [`TABLE_LEN`] further on are the tags: each slot's guest address, negated.
pub const fn table(mode: Mode) -> u64 {
    MEMBERS.start + (1 + 2 * mode as u64) * TABLE_LEN
}

/// The lookup table of code outside assertions, with its tags.
pub const NORMAL_TABLE: Range<u64> = span(table(Mode::Normal), 2 * TABLE_LEN);

/// What is used only for the bodies of assertions, and for anchors.
pub const BODY_DATA: Range<u64> = table(Mode::Body)..UNDO_LOG.range().end;
pub const TALLIES: Place<[TallyEntry; tally::ENTRIES]> =
    Place::at(table(Mode::Body) + 2 * TABLE_LEN);
/// The XSAVE area for the vector state at the site of an assertion.
pub const SITE_VECTOR: u64 = TALLIES.range().end;
pub const ANCHOR_MISSES: Place<Misses> = Place::at(SITE_VECTOR + 3 * KIB);
/// A hole follows the undo log, because a store past its end must fault.
pub const UNDO_LOG: Place<[UndoEntry; 1 << 16]> = Place::at(SITE_VECTOR + PAGE);

/// What the fast path writes while it records. At replay a helper maps only the ring, to read it.
pub const CALL_DATA: Range<u64> = BEGUN.address()..RING.end;
pub const BEGUN: Place<Begun> = Place::at(MEMBERS.start + 4 * MIB);
pub const ACTIONS: Place<Actions<Word>> = Place::at(BEGUN.address() + PAGE / 2);
pub const FILE_CLASSES: Place<[FileClass; 1024]> = Place::at(BEGUN.address() + PAGE);
/// The XSAVE area for the vector state with which the VM was last left, [if that is saved](Board::saves_vectors).
pub const VM_VECTOR: u64 = FILE_CLASSES.range().end;
/// The `struct statx` of [`crate::fast_path::Calls::described`].
pub const MAPPED_STATUS: Place<[Word; 32]> = Place::at(VM_VECTOR + 3 * KIB);
pub const TRACEE: Place<Tracee> = Place::at(VM_VECTOR + PAGE);
/// See [`crate::ring`].
pub const RING: Range<u64> = span(TRACEE.address() + PAGE, MIB);
/// The [`crate::task::Task`]s of a real process, but for the first.
pub const TASKS: Range<u64> = span(MEMBERS.start + 6 * MIB, 4 * MIB);

// ---- The code cache.

/// Shared by all spaces, executable and not writable. It holds all that is in this section.
pub const CACHE: Range<u64> = span(RUNTIME.start + 12 * MIB, 194 * MIB);
/// For each value of [`crate::hash_address`], the 32-bit offset in [`CACHE`] of the first record in
/// that chain of the directory, or zero.
pub const DIRECTORY_HEADS: Range<u64> = span(CACHE.start, 4 << 16);
/// Futexes for tasks to sleep on. All helpers have these, so a task of one can wake a task of another.
/// They lie below [`DIRECTORY`], and so are mapped before a helper's first run.
pub const DOORS: Place<[core::sync::atomic::AtomicU32; crate::task::DOOR_COUNT]> =
    Place::at(DIRECTORY_HEADS.end);
pub const STEP_LEN: u64 = 128 * KIB;

/// The place for code that is run once: a block, then its stubs.
pub const fn step_area(mode: Mode) -> u64 {
    CACHE.start + 512 * KIB + mode as u64 * STEP_LEN
}

/// The [`crate::directory::Record`]s.
pub const DIRECTORY: Range<u64> = span(CACHE.start + MIB, 25 * MIB);
/// Blocks.
pub const HOT: Range<u64> = span(DIRECTORY.end, 128 * MIB);
/// The stubs by which blocks leave the cache.
pub const COLD: Range<u64> = HOT.end..CACHE.end;
/// The cache is filled from each of these addresses up.
pub const CACHE_AREAS: [u64; 3] = [CACHE.start, HOT.start, COLD.start];

// ---- The platform.

/// Shared with the VMM, for the platform's own use.
pub const PLATFORM: Range<u64> = span(CACHE.end, 8 * MIB);
/// Where the helper maps its vCPU.
pub const KVM_RUN: Place<KvmRun> = Place::at(PLATFORM.end);

const _: () = assert!(
    check_body(0) + CHECK_SPACING * MOST_CHECKS as u64 <= INITIALIZERS.start
        && SETTINGS.range().end <= VECTOR
        && ANCHOR.range().end <= SCRATCH.start
        && ANCHOR_MISSES.range().end <= UNDO_LOG.address()
        && READ_ONLY.end <= CONDITIONS_SOURCE.start
        && CONDITIONS_SOURCE.end <= WATCH_DATA.start
        && WATCH_DATA.end <= WRITABLE.start
        && CONTROL.range().end < HOST_STACK.start
        && BATCH.range().end <= READ_ONLY.end
        && SHAPES + (MOST_SHAPES * size_of::<Shape>()) as u64 <= BELL.address()
        && BELL.range().end <= SHORT_STINTS.address()
        && BOARD_FILE.end.is_multiple_of(PAGE)
        && BODY_DATA.end < CALL_DATA.start
        && BEGUN.range().end <= ACTIONS.address()
        && TRACEE.range().end <= RING.start
        && DATA.end <= CACHE.start
        && DOORS.range().end <= step_area(Mode::Normal)
);
