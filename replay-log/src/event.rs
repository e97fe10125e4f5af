//! The schema of the log.
//!
//! Postcard cannot skip fields, so a released type never changes and variants are only appended.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::facts::Fact;
use crate::numbers::{
    AddrRange, Digest, FileHash, Moment, ObjectId, Pid, SpaceId, ThreadId, TickCount, UserAddr,
};

/// What is known before the first event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Header {
    /// The release that made the recording.
    pub release: String,
    pub command: Vec<ByteBuf>,
    pub directory: ByteBuf,
    /// `kvm` or `process`. Replay may use either.
    pub platform: String,
    pub cpu: CpuDescription,
    /// The addresses that the translator kept for itself.
    pub reserved: AddrRange,
}

/// The virtual CPU, and the real one under it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CpuDescription {
    /// The real CPU's vendor, as `cpuid` spells it.
    pub vendor: String,
    /// The real CPU's brand string.
    pub brand: String,
    /// The features that the guest could use, named as in `/proc/cpuinfo`.
    pub features: Vec<String>,
}

/// One stop of one thread, and what was then done to the machine.
///
/// Only `thread` runs between the previous event and this one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Event {
    pub thread: ThreadId,
    /// Ticks since the previous event.
    pub ticks: TickCount,
    pub rip: UserAddr,
    pub cause: Cause,
    /// A hash of the thread's registers before the effects.
    pub check: u32,
    pub effects: Vec<Effect>,
}

impl Event {
    /// Where its thread stopped, if this is event `number`. The first event has no moment.
    pub fn moment(&self, number: u64) -> Option<Moment> {
        let ticks = self.ticks.exact().unwrap_or(Moment::AT_STOP);
        Some(Moment { event: number.checked_sub(1)?, ticks, rip: self.rip })
    }

    /// What places it, if neither its ticks nor its cause do.
    pub fn anchor(&self) -> Option<&Anchor> {
        let mut effects =
            self.effects.iter().take(if self.ticks.exact().is_none() { 2 } else { 0 });
        effects.find_map(|effect| if let Effect::Anchor(it) = effect { Some(&**it) } else { None })
    }

    /// What it leaves in one of its thread's registers, if it sets that.
    pub fn new_value(&self, wanted: Register) -> Option<u64> {
        self.effects.iter().rev().find_map(|effect| match effect {
            Effect::Registers { thread, values } if *thread == self.thread => {
                values.iter().rfind(|(register, _)| *register == wanted).map(|&(_, value)| value)
            }
            _ => None,
        })
    }

    /// The first string that its call has read, such as a path.
    pub fn text(&self) -> Option<&[u8]> {
        self.effects.iter().find_map(|effect| match effect {
            Effect::Text { bytes, .. } if !bytes.is_empty() => Some(&bytes[..]),
            _ => None,
        })
    }

    /// The ranges in which it maps files privately and as executable.
    pub fn private_code(&self) -> impl Iterator<Item = AddrRange> {
        self.effects.iter().filter_map(|effect| match *effect {
            Effect::Map { range, protection, backing: Backing::Private { .. }, .. } => {
                protection.execute.then_some(range)
            }
            _ => None,
        })
    }

    /// Gives what only an earlier format holds the form that it has today.
    pub(crate) fn upgraded(mut self) -> Self {
        for effect in &mut self.effects {
            if let Effect::UncheckedOutput { stream, space, range } = *effect {
                *effect = Effect::Output { stream, space, range, checksum: None };
            }
        }
        self
    }
}

/// Why a thread stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Cause {
    /// The first event. No thread exists yet, so its thread, moment and check are zero.
    Start,
    /// The thread is at a `syscall` instruction.
    Syscall { number: u64, args: [u64; 6] },
    /// The thread is at an instruction whose result comes from outside the machine.
    Instruction(Instruction),
    /// The instruction at `rip` raised an exception.
    Fault(Exception),
    /// The thread's blocked system call ends.
    SyscallEnd,
    /// The thread takes this Linux signal.
    Signal(u8),
    /// The thread is stopped at an arbitrary instruction for any other reason.
    Preempt,
    /// The instruction at `rip` is about to use memory that an outsider has changed. The check counts `rcx`,
    /// `rsi` and `rdi` as zero, as a repeated instruction may have been under way when that was found.
    Outside,
}

/// The instructions that are events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Instruction {
    Cpuid,
    Rdtsc,
    Rdtscp,
    Rdrand,
    Rdseed,
    Rdpid,
    /// `iret` or a far `jmp`, `call` or `ret`.
    FarTransfer,
}

/// A processor exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exception {
    Divide,
    /// `int1`, or the trap flag after one instruction.
    Debug,
    /// `int3` or `int n`, with its vector.
    Interrupt(u8),
    InvalidOpcode,
    StackSegment,
    GeneralProtection,
    Page,
    X87,
    Simd,
}

/// One change to the machine, or one fact about it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Effect {
    Registers {
        thread: ThreadId,
        values: Vec<(Register, u64)>,
    },
    /// Loads the x87, SSE, AVX and AVX-512 registers from an image in the standard XSAVE layout.
    /// An empty image means their initial values.
    VectorState {
        thread: ThreadId,
        image: ByteBuf,
    },
    /// Writes memory that the guest could write itself.
    Write {
        space: SpaceId,
        addr: UserAddr,
        bytes: ByteBuf,
    },
    /// Maps `range`, replacing whatever was there.
    Map {
        space: SpaceId,
        range: AddrRange,
        protection: Protection,
        backing: Backing,
    },
    Unmap {
        space: SpaceId,
        range: AddrRange,
    },
    Protect {
        space: SpaceId,
        range: AddrRange,
        protection: Protection,
    },
    /// Moves mappings and their content, replacing whatever was at the destination.
    Move {
        space: SpaceId,
        range: AddrRange,
        to: UserAddr,
    },
    /// Drops private pages, so that they read as zeros or as their object again.
    Discard {
        space: SpaceId,
        range: AddrRange,
    },
    /// `name` is the path by which the guest knew the object.
    CreateObject {
        object: ObjectId,
        name: ByteBuf,
        len: u64,
        content: Content,
    },
    WriteObject {
        object: ObjectId,
        offset: u64,
        bytes: ByteBuf,
    },
    ResizeObject {
        object: ObjectId,
        len: u64,
    },
    /// No later effect names the object. It lives on while it is mapped.
    ReleaseObject {
        object: ObjectId,
    },
    CreateSpace {
        space: SpaceId,
    },
    /// Makes a space with the mappings of `parent`: a copy of its private pages, and the same objects.
    /// A region that fork wipes or omits is then discarded or unmapped by an effect of its own.
    ForkSpace {
        space: SpaceId,
        parent: SpaceId,
    },
    /// Ends a space that has no threads left. `digest` is that of its last content.
    EndSpace {
        space: SpaceId,
        digest: Digest,
    },
    /// The thread starts with a copy of all the registers of `parent`, or with their initial values.
    CreateThread {
        thread: ThreadId,
        space: SpaceId,
        pid: Pid,
        tid: Pid,
        parent: Option<ThreadId>,
    },
    EndThread {
        thread: ThreadId,
    },
    NameThread {
        thread: ThreadId,
        name: ByteBuf,
    },
    /// The space now holds the program in `object`, started with this auxiliary vector.
    Program {
        space: SpaceId,
        object: ObjectId,
        auxv: Vec<(u64, u64)>,
    },
    EndProcess {
        pid: Pid,
        status: ExitStatus,
    },
    /// Format 1's [`Effect::Output`]. The reader turns it into that, so nothing else meets it.
    UncheckedOutput {
        stream: Stream,
        space: SpaceId,
        range: AddrRange,
    },
    /// Output that guest memory does not hold.
    OutputBytes {
        stream: Stream,
        bytes: ByteBuf,
    },
    /// The digest that the space has now.
    Digest {
        space: SpaceId,
        digest: Digest,
    },
    /// The wall clock, in nanoseconds since 1970.
    Clock {
        unix_nanos: u64,
    },
    /// A string that a system call read, kept so that the log can be printed without a replay.
    Text {
        addr: UserAddr,
        bytes: ByteBuf,
    },
    /// A new process, before its first thread. The parent of the first process is no guest.
    StartProcess {
        pid: Pid,
        parent: Pid,
    },
    /// The process runs a new program. Each argument ends with a NUL.
    Exec {
        pid: Pid,
        path: ByteBuf,
        arguments: ByteBuf,
    },
    /// The 128 bytes of `siginfo_t` for the signal that the event's thread takes.
    SignalInfo {
        bytes: ByteBuf,
    },
    /// The page that holds `offset` shows `bytes` from there, and then zeros. This is how bytes past
    /// the object's end change, so it never lengthens the object.
    WriteTail {
        object: ObjectId,
        offset: u64,
        bytes: ByteBuf,
    },
    /// These bytes of guest memory went to the recorder's own output.
    Output {
        stream: Stream,
        space: SpaceId,
        range: AddrRange,
        /// Only output from format 1 has none.
        checksum: Option<u64>,
    },
    /// Writes a stored file into the object, in runs that each have an offset and a length.
    FillObject {
        object: ObjectId,
        hash: FileHash,
        runs: Vec<(u64, u64)>,
    },
    /// The digest that these pages of the object have now.
    ObjectDigest {
        object: ObjectId,
        offset: u64,
        len: u64,
        digest: Digest,
    },
    /// Whether the host should back the range with huge pages. No content changes.
    HugePages {
        space: SpaceId,
        range: AddrRange,
        wanted: bool,
    },
    /// Ends a space that has no threads left, and whose content was lost when its process was killed
    /// from outside. It has no digest.
    LoseSpace {
        space: SpaceId,
    },
    /// Bytes that someone outside the recording has written, at some time before a guest came to read them.
    /// They may lie in the rest of the object's last page, and never lengthen it.
    OutsideWrite {
        object: ObjectId,
        offset: u64,
        bytes: ByteBuf,
    },
    /// Until the object's next such effect, no space but `to` uses it. With none, all that map it may.
    Lend {
        object: ObjectId,
        to: Option<SpaceId>,
    },
    /// The event's next digest of the space leaves out these pages. They are as it has got them by its fork, or
    /// another space shows them too.
    Omitted {
        space: SpaceId,
        ranges: Vec<AddrRange>,
    },
    /// It changes nothing. Only a [`Self::Clock`] comes before it.
    Anchor(Box<Anchor>),
    /// The first event is a snapshot of a run that was under way. The recording's digest starts from this one.
    Resume {
        digest: Digest,
    },
    /// Copies pages of a stored file into spaces and objects.
    Pages {
        hash: FileHash,
        len: u64,
        /// Each has a list of [`PageRun`]s.
        parts: Vec<(PageOwner, ByteBuf)>,
    },
    /// The space now has the digest that the next [`Self::LateDigest`] gives, unless another of these comes first.
    DeferredDigest {
        space: SpaceId,
    },
    LateDigest {
        digest: Digest,
    },
    /// It changes nothing.
    Simulated(Box<Fact>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PageOwner {
    Space(SpaceId),
    Object(ObjectId),
}

/// Pages that follow each other both in a stored file and in their owner.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct PageRun {
    /// An address in a space, or an offset in an object.
    pub start: U64,
    /// The number of its first page in the file.
    pub first: U32,
    pub count: U32,
}

/// The whole state of a thread that was stopped when its ticks were not known. The event's moment is the first
/// at which the thread has this state, as equal states have equal futures.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Anchor {
    /// In the order of [`Register`].
    pub registers: [u64; 20],
    /// The arithmetic flags that count.
    pub flags: u64,
    /// As in [`Effect::VectorState`].
    pub vector: ByteBuf,
    /// The address and the value of a few words of memory that often change, which rule most moments out.
    pub witnesses: Vec<(UserAddr, u64)>,
    /// The entries of a memory digest, for the pages that the thread can write. A **partial** anchor has none, and so may
    /// be found too soon. It only marks progress: nothing changes what its thread can see before that one's next event.
    pub pages: Option<ByteBuf>,
    /// The memory that outsiders can write, which `pages` leaves out: the thread has not used it since its last event.
    /// With [`Cause::Outside`] it is about to, so that place needs no `pages`, and a `vector` only if that holds a mask.
    pub shadows: Vec<AddrRange>,
}

/// What an effect concerns. Effects that have none of it in common can be applied in either order.
impl Effect {
    /// The existing thread whose registers it reads or changes.
    pub fn thread(&self) -> Option<ThreadId> {
        match *self {
            Self::Registers { thread, .. }
            | Self::VectorState { thread, .. }
            | Self::EndThread { thread }
            | Self::NameThread { thread, .. } => Some(thread),
            Self::CreateThread { parent, .. } => parent,
            _ => None,
        }
    }

    /// The spaces that it makes, reads or changes.
    pub fn spaces(&self) -> impl Iterator<Item = SpaceId> + use<> {
        let spaces = match *self {
            Self::ForkSpace { space, parent } => [Some(space), Some(parent)],
            Self::Lend { to, .. } => [to, None],
            Self::Write { space, .. }
            | Self::Map { space, .. }
            | Self::Unmap { space, .. }
            | Self::Protect { space, .. }
            | Self::Move { space, .. }
            | Self::Discard { space, .. }
            | Self::CreateSpace { space }
            | Self::EndSpace { space, .. }
            | Self::CreateThread { space, .. }
            | Self::Program { space, .. }
            | Self::UncheckedOutput { space, .. }
            | Self::Digest { space, .. }
            | Self::DeferredDigest { space }
            | Self::Output { space, .. }
            | Self::HugePages { space, .. }
            | Self::Omitted { space, .. }
            | Self::LoseSpace { space } => [Some(space), None],
            _ => [None; 2],
        };
        spaces.into_iter().flatten()
    }

    /// The object whose content it changes or checks, or that it lends.
    pub fn changed_object(&self) -> Option<ObjectId> {
        match *self {
            Self::WriteObject { object, .. }
            | Self::ResizeObject { object, .. }
            | Self::WriteTail { object, .. }
            | Self::FillObject { object, .. }
            | Self::ObjectDigest { object, .. }
            | Self::OutsideWrite { object, .. }
            | Self::Lend { object, .. } => Some(object),
            _ => None,
        }
    }
}

/// The registers that effects set. The first sixteen are in the order of their x86 encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Register {
    Rax,
    Rcx,
    Rdx,
    Rbx,
    Rsp,
    Rbp,
    Rsi,
    Rdi,
    R8,
    R9,
    R10,
    R11,
    R12,
    R13,
    R14,
    R15,
    Rip,
    Rflags,
    FsBase,
    GsBase,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    pub read: bool,
    pub write: bool,
    pub execute: bool,
}

impl Protection {
    pub const NONE: Self = Self { read: false, write: false, execute: false };
    pub const READ: Self = Self { read: true, write: false, execute: false };
    pub const READ_WRITE: Self = Self { read: true, write: true, execute: false };
    pub const READ_EXECUTE: Self = Self { read: true, write: false, execute: true };

    /// Whether loads succeed. On x86 any access implies reading.
    pub fn allows_loads(self) -> bool {
        self != Self::NONE
    }
}

/// What a mapping shows. An access past the last page of an object is a bus error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Backing {
    /// Private zeros.
    Anonymous,
    /// The object, copied on write.
    Private { object: ObjectId, offset: u64 },
    /// The object itself.
    Shared { object: ObjectId, offset: u64 },
}

/// How an object starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Content {
    /// Zeros, which may change.
    Zeros,
    /// A stored file, which never changes.
    Fixed(FileHash),
    /// A copy of a stored file, which may change.
    Copy(FileHash),
    /// Zeros that stand for a file. Later effects bring the parts that are mapped.
    Blank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExitStatus {
    Exited(u8),
    /// Killed by this Linux signal.
    Killed(u8),
}

/// Why a complete recording ends where it does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Ending {
    /// The program has ended, and its first process like this.
    Exited(u8),
    Killed(u8),
    /// The recorder has ended it, as its time was up.
    TimedOut(ExitStatus),
    /// It is a copy of what a recorder had while the program ran on.
    Saved,
}

impl Ending {
    /// That of the first process.
    pub fn status(self) -> Option<ExitStatus> {
        match self {
            Self::Exited(code) => Some(ExitStatus::Exited(code)),
            Self::Killed(signal) => Some(ExitStatus::Killed(signal)),
            Self::TimedOut(status) => Some(status),
            Self::Saved => None,
        }
    }
}

impl From<ExitStatus> for Ending {
    fn from(status: ExitStatus) -> Self {
        match status {
            ExitStatus::Exited(code) => Self::Exited(code),
            ExitStatus::Killed(signal) => Self::Killed(signal),
        }
    }
}

/// What follows the last event of a complete recording.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trailer {
    pub ending: Ending,
    /// All memory digests, combined by [`crate::DigestChain`].
    pub digest: Digest,
}
