//! What the runtime needs in order to answer a system call by itself, and what it then tells the VMM.

use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::call::Output;
use crate::{Word, Word32};

/// What becomes of a system call in translated code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallMode {
    /// It leaves the cache.
    Exit,
    /// If it can be, it is made and added to the ring.
    Record,
    /// If it is the ring's next, it gets that one's results.
    Replay,
}

/// The VMM sets these before a run.
#[repr(C, align(64))]
pub struct CallSettings {
    /// A [`CallMode`].
    pub mode: Word32,
    /// The run ends after so many calls.
    pub most_calls: Word32,
    /// The guest's flags that are not in the processor.
    pub virtual_flags: Word,
    /// At replay: the position at which the ring's calls end.
    pub ring_end: Word,
    /// The thread's scratch memory.
    pub scratch: Word,
    pub scratch_len: Word,
    /// A [`FileClass`] counts only if it has this value.
    pub epoch: Word,
    pub pid: Word32,
    pub tid: Word32,
    pub parent: Word32,
    /// The id of the thread in [`crate::layout::TRACEE`], or zero.
    pub tracee: Word32,
    /// The thread's `stack_t`, as `sigaltstack` gives it while that stack is not in use.
    pub signal_stack: [Word; 3],
    /// No signal is pending, so the thread may change its mask.
    pub may_mask: Word32,
    /// It may also change [`crate::layout::ACTIONS`], which are its process's.
    pub may_act: Word32,
    /// The files that the kernel makes up are as ready as they should be.
    pub may_poll: Word32,
    /// The kernel must see each poll that is going to wait.
    pub is_in_herd: Word32,
    /// The kernel must see every call that names or makes a descriptor from this one on.
    pub descriptor_limit: Word32,
    /// No descriptor of the guest's is as high as this.
    pub descriptor_end: Word32,
    /// A bit for each descriptor that the kernel models. The last stands for all higher ones too.
    pub modelled: [Word; MODELLED_WORDS],
    /// The calls that no filter or tracer must see.
    pub unwatched: CallSet<Word>,
    /// The kernel models the working directory.
    pub is_cwd_modelled: Word32,
    /// How many of `futexes` are in use. It is more than there are if that list is not complete.
    pub futex_count: Word32,
    pub futexes: [Futex; MOST_FUTEXES],
    pub window_count: Word32,
    pub windows: [Window; MOST_WINDOWS],
}

/// A bit for each system call.
pub type CallSet<T> = [T; 8];

pub const ANY_FILE: u32 = u32::MAX;
pub const MODELLED_WORDS: usize = 16;
pub const MOST_FUTEXES: usize = 16;
pub const MOST_WINDOWS: usize = 32;
pub const MOST_OUTPUTS: usize = 24;

/// A private futex word that has waiters.
#[repr(C)]
pub struct Futex {
    pub address: Word,
    /// Zero if the kernel must see them being woken.
    pub waiters: Word32,
}

/// Guest memory that is mapped in the helper, and in which no access of some kind can fault.
#[repr(C)]
pub struct Window {
    pub start: Word,
    pub end: Word,
    /// The most that is safe, as a [`Use`].
    pub allowed: Word,
}

/// Each allows those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Use {
    /// The host reads it for a call, and gives an error where it cannot.
    Input,
    Load,
    Store,
}

/// What the runtime keeps during a run.
#[repr(C, align(64))]
pub struct Calls {
    /// The position after the last whole call in the ring.
    pub head: AtomicU64,
    /// How many calls the run has answered.
    pub count: Word,
    /// While a call that sends is not yet in the ring: at most its [`crate::board::Bell::sequence`]. Otherwise zero.
    pub sending: AtomicU64,
    /// While a call may change a file: [`ANY_FILE`], or one more than the [`crate::board::file_hash`]. Otherwise zero.
    /// It is set before the call looks at [`crate::board::Board::mapped`].
    pub changing: AtomicU32,
    /// At replay: the run's ticks that were left at the last event.
    pub ticks_left: Word,
    /// The timestamp counts that the run has spent in calls that can wait.
    pub waited: Word,
    /// The signals that the thread blocks.
    pub mask: Word,
    /// Those whose actions it has changed.
    pub changed_actions: Word,
    /// A call has left the cache only for lack of a [`Window`] on this range, or of this much scratch memory.
    pub wanted_start: Word,
    pub wanted_len: Word,
    pub wanted_scratch: Word,
    /// How many waiters the run has woken, for each of [`CallSettings::futexes`].
    pub woken: [Word32; MOST_FUTEXES],
    /// The result of the slice's first call that reads or accepts, or [`crate::call::NOT_BEGUN`].
    pub first_input: Word,
    /// The slice has added a descriptor to an epoll with `EPOLLEXCLUSIVE`.
    pub has_used_exclusive: Word32,
    /// The [`description`] of the descriptor of which the slice has stopped to make a private mapping, if that is readable and
    /// has no write lease. Otherwise zero.
    pub described: Word,
    /// While recording: the position up to which the VMM has read the ring.
    pub tail: AtomicU64,
    /// Set while a call in a VM waits for the host side.
    pub awaits_host: Word32,
    /// The last answers from the host's first two clocks, for a thread in a VM to count on from.
    pub clocks: [ClockReading; 2],
    pub stamped: StampedReading,
}

/// The last reading of a clock for which the timestamp counter was read too.
#[repr(C)]
pub struct StampedReading {
    /// In nanoseconds, mixed with the clock's id.
    pub time: Word,
    pub timestamp: Word,
}

#[repr(C)]
pub struct ClockReading {
    /// Zero if there is no answer.
    pub nanos: Word,
    /// In the VM, soon after the answer. It is zero until the VM has been entered again.
    pub timestamp: Word,
}

/// The call that the fast path has begun, for the kernel to finish if it is detached.
#[repr(C)]
pub struct Begun {
    /// When it began, if it is one that may wait.
    pub timestamp: Word,
    pub args: [Word; 6],
    pub whole_len: Word,
    pub output_count: Word,
    pub outputs: [[Word; Output::WORDS]; MOST_OUTPUTS],
    /// The registers at the run's last two calls, by the parity of their counts. If the process is killed, those
    /// of the ring's last call are whole.
    pub answered: [[Word; 20]; 2],
}

/// Names a descriptor of the task in this slot, and is never zero.
#[inline]
pub const fn description(slot: u64, descriptor: u32) -> u64 {
    slot.wrapping_add(1) << 32 | descriptor as u64
}

/// What `statx` is asked for: the basic fields, and the mount's id.
pub const STATUS_MASK: u32 = 0x17ff;

/// Linux's `struct sigaction` for each signal: the handler, the flags, the restorer and the mask.
pub type Actions<T> = [[T; 4]; 64];
/// The flags that Linux keeps: programs probe for others by reading them back.
pub const ACTION_FLAGS: u64 = 0xdc00_0807;

/// What the runtime has found out about the file of a descriptor.
#[repr(C)]
pub struct FileClass {
    pub epoch: Word,
    pub descriptor: Word32,
    /// Its [`FileKind`], and in the high half its [`crate::board::file_hash`].
    pub kind_and_hash: Word32,
}

impl FileClass {
    /// The entry in which the descriptor's class is kept.
    #[inline]
    pub fn entry<const N: usize>(classes: &[Self; N], descriptor: u32) -> &Self {
        &classes[descriptor as usize % N]
    }

    /// Its `kind_and_hash`, if it is about this descriptor in this epoch.
    #[inline]
    pub fn get(&self, epoch: u64, descriptor: u32) -> Option<u32> {
        let is_valid = self.epoch.get() == epoch && self.descriptor.get() == descriptor;
        is_valid.then(|| self.kind_and_hash.get())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileKind {
    /// A regular file or a block device. It never waits, and it may be mapped.
    Stored,
    /// A directory, or a device such as `/dev/null`. It never waits.
    Ready,
    Socket,
    /// A pipe, or anything else that may wait.
    Other,
}

impl FileKind {
    /// From `st_mode` and `st_rdev`.
    #[inline]
    pub fn of(mode: u32, device: u64) -> Self {
        const MEMORY_MAJOR: u64 = 1;
        match mode >> 12 & 15 {
            8 | 6 => Self::Stored,
            4 | 10 => Self::Ready,
            2 if device >> 8 == MEMORY_MAJOR && matches!(device & 0xff, 3 | 5 | 7..=9) => {
                Self::Ready
            }
            12 => Self::Socket,
            _ => Self::Other,
        }
    }

    /// From [`FileClass::kind_and_hash`].
    #[inline]
    pub fn from_class(class: u32) -> Self {
        let kinds = [Self::Stored, Self::Ready, Self::Socket];
        kinds.into_iter().find(|&it| it as u32 == class & 0xffff).unwrap_or(Self::Other)
    }

    #[inline]
    pub fn never_waits(self) -> bool {
        matches!(self, Self::Stored | Self::Ready)
    }
}
