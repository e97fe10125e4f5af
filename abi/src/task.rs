//! A task: one host thread of a helper, and its handshake with the VMM.
//!
//! A helper that replays or simulates has one. Under `record` each guest thread has its own, which runs
//! the thread's code and makes its calls. One task of a space has the turn at a time, and the others are
//! parked or wait in a call.

use core::sync::atomic::AtomicU32;

use crate::layout::{CONTROL, TASK_AREA_LEN, TASK_AREAS, TASKS};
use crate::{Place, Word, Word32};

#[repr(C, align(64))]
pub struct Task {
    /// [`HELPERS_TURN`] or [`VMMS_TURN`]. The side whose turn it is may use all shared memory, unless the
    /// task is [`DETACHED`].
    pub turn: AtomicU32,
    /// [`AWAKE`], or else where the task may be asleep: [`AT_TURN`], or at a [`door`].
    pub is_asleep: AtomicU32,
    /// How long the task spins before it sleeps, in timestamp counts.
    pub spin: Word32,
    /// The cores on which the task and the VMM were when they last passed the turn. Neither spins for the other on one core.
    pub core: Word32,
    pub vmms_core: Word32,
    /// Set once the task has begun on its command.
    pub has_begun: Word32,
    /// [`IN_CALL`] and the bits after it.
    pub state: AtomicU32,
    /// Set by the handler of signals. A call that would wait then does not begin.
    pub is_interrupted: Word32,
    /// That of [`crate::control::Command::Call`], or of a call that was [`DETACHED`].
    pub result: Word,
    /// Its bit in [`crate::board::Bell::news`].
    pub number: Word32,
    /// That of the system call, while it is [`IN_CALL`].
    pub call: Word32,
    /// Set once it has made the call of [`crate::direct::DISPATCH`].
    pub traps_calls: Word32,
    /// Set while [`TaskSlot::saved_vectors`] has the state with which its last run ended.
    pub has_saved_vectors: Word32,
    /// Linux clears it when the task has ended.
    pub is_alive: Word32,
    /// Not zero while `signal` is in use. The handler waits on it as a futex.
    pub has_signal: AtomicU32,
    /// Chooses its [`door`].
    pub door: Word32,
    /// Set once it has run from the cache, and so has the doors mapped.
    pub has_door: Word32,
    /// Where another task is asleep that this one is to wake, or zero. Whoever clears it must see to that.
    pub errand: AtomicU32,
    /// As much of a `siginfo_t` as Linux fills.
    pub signal: [Word; 6],
}

// Values of the turn, which a wild store is unlikely to have.
pub const HELPERS_TURN: u32 = 0x5c3e_91a7;
pub const VMMS_TURN: u32 = 0x36d1_4b8d;

pub const AWAKE: u32 = 0;
/// It waits on its turn, as a futex.
pub const AT_TURN: u32 = 1;
/// With the number of a door, it waits on that.
pub const AT_DOOR: u32 = 1 << 31;
pub const DOOR_COUNT: usize = 1 << 14;

/// Which of [`crate::layout::DOORS`] a value of [`Task::is_asleep`] names. Tasks may have one in common.
#[inline(always)]
pub const fn door(place: u32) -> Option<usize> {
    if place & AT_DOOR == 0 { None } else { Some(place as usize % DOOR_COUNT) }
}

/// The task is in a call that touches no guest memory but to read it, so others may run meanwhile.
pub const IN_CALL: u32 = 1;
/// The VMM has gone on without the call. Either side sets it, and only while the task is [`IN_CALL`] or
/// has the turn. The task then touches nothing of its space's until its next command.
pub const DETACHED: u32 = 2;
/// Another thread could run, so a call that is going to wait is detached before it begins.
pub const CONTESTED: u32 = 4;
/// The run is to end soon.
pub const STOP: u32 = 8;
/// The cache is to be left soon, even by a thread that has run directly since its last event.
pub const LEAVE: u32 = 16;

pub const MOST_TASKS: u64 = (TASKS.end - TASKS.start) / size_of::<Task>() as u64;
/// Of a task's area. The rest is its stack.
pub const SIGNAL_STACK_LEN: u64 = 16 << 10;

const _: () = assert!(MOST_TASKS * TASK_AREA_LEN <= TASK_AREAS.end - TASK_AREAS.start);

/// A task's place among those of its space.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskSlot(pub u64);

impl TaskSlot {
    pub const FIRST: Self = Self(0);

    /// That of the task whose area holds `address`.
    pub const fn around(address: u64) -> Self {
        Self(address.wrapping_sub(TASK_AREAS.start) / TASK_AREA_LEN % MOST_TASKS)
    }

    pub const fn task(self) -> Place<Task> {
        Place::at(match self.0 % MOST_TASKS {
            0 => CONTROL.address() + core::mem::offset_of!(crate::control::Control, first) as u64,
            slot => TASKS.start + slot * size_of::<Task>() as u64,
        })
    }

    /// The start of its private memory, which begins with its stack for signals.
    pub const fn area(self) -> u64 {
        TASK_AREAS.start + self.0 * TASK_AREA_LEN
    }

    /// Where it [saves the vector state](crate::board::Board::saves_vectors). No frame of a signal gets that far.
    pub const fn saved_vectors(self) -> u64 {
        self.area()
    }

    pub const fn stack_top(self) -> u64 {
        self.area() + TASK_AREA_LEN
    }
}
