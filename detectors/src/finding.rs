//! What a detector has found. Instructions go by the numbers of their records.

use rustc_hash::FxHashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Problem {
    HeapOverflow,
    UseAfterFree,
    InvalidFree,
    /// The bytes in the lost blocks, and in those that only they point to.
    Leak {
        bytes: u64,
        indirect: u64,
    },
    DataRace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Allocated,
    Freed,
    OtherAccess,
}

/// What has touched the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accessor {
    /// With an access of this many bytes.
    Instruction(u64),
    Function,
    Syscall,
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub problem: Problem,
    /// The bad access or free, or for a leak the first allocation.
    pub record: u64,
    pub accessor: Accessor,
    pub message: String,
    pub related: Vec<(Role, u64)>,
    /// How often it has happened, or how many blocks are lost.
    pub count: u64,
}

/// The first finding for each stack, in the order in which they were made.
#[derive(Default)]
pub struct Findings {
    pub list: Vec<Finding>,
    by_key: FxHashMap<(Source, u64), usize>,
}

/// Two detectors may object to one instruction.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Heap,
    Leaks,
    Races,
}

impl Findings {
    /// `stack` is a hash. The finding is worked out only if it is the first.
    pub fn add(
        &mut self,
        source: Source,
        stack: u64,
        first: impl FnOnce() -> Finding,
    ) -> &mut Finding {
        let index = *self.by_key.entry((source, stack)).or_insert_with(|| {
            self.list.push(Finding { count: 0, ..first() });
            self.list.len() - 1
        });
        self.list[index].count += 1;
        &mut self.list[index]
    }
}

/// The count with its noun.
pub fn bytes(count: u64) -> String {
    format!("{count} byte{}", if count == 1 { "" } else { "s" })
}

/// An access, as the detectors are told of it.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub address: u64,
    pub len: u64,
    pub is_write: bool,
    pub record: u64,
    /// The function or the system call that makes it, unless it is one instruction's.
    pub by: Option<(Accessor, &'a str)>,
}

impl Access<'_> {
    pub fn accessor(&self) -> Accessor {
        self.by.map_or(Accessor::Instruction(self.len), |(accessor, _)| accessor)
    }

    pub fn text(&self) -> String {
        let (kind, by) = (
            if self.is_write { "write" } else { "read" },
            self.by.map(|(_, name)| format!(" by {name}")),
        );
        format!("{kind} of {} at {:#x}{}", bytes(self.len), self.address, by.unwrap_or_default())
    }
}
