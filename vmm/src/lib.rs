//! The machine that guests run on: address spaces and threads, on either platform.
//!
//! It has two faces. A [`Recorder`] runs threads for a kernel, and applies and logs what the kernel
//! does to them. A [`Replay`] runs the same threads and applies the logged effects, with no kernel.
//! Both change the machine through the same function, so they cannot drift apart.

mod affinity;
mod allocator;
mod assertion;
mod cache_file;
mod checks;
mod console;
mod error;
mod event;
mod fingerprint;
mod helper;
mod id_map;
mod machine;
mod objects;
mod platform;
mod recorder;
mod regions;
mod replay;
mod space;

pub use affinity::pin_to_core;
pub use assertion::{AssertionCounts, Called, DEFAULT_ASSERTION_LIMIT, Failure, FailureKind};
pub use assertion::{Calls, Reads};
pub use checks::ZONE as CHECK_ZONE;
pub use checks::{CHECK_LIBRARIES, Check, Checks, Definition, MOST_CHECK_SYMBOLS, MOST_CHECKS};
pub use checks::{Relocation, Segment, Symbol, builtin};
pub use console::{Console, Silence};
pub use error::VmmError;
pub use event::WORK_PER_EVENT;
pub use helper::real::{Board, CallEnd, Notice, ShapeRow, wake_recorder};
pub use helper::{Usage, helper_file};
pub use hindsight_replay_log::{
    AddrRange, Backing, Digest, Exception, ExitStatus, Fact, InjectedFault, LeftFile, Message,
    Moment, ObjectId, PAGE_SIZE, Pid, Protection, Recipe, SpaceId, Stream, ThreadId, Ticks,
    UserAddr,
};
pub use hindsight_translator::{
    Access, CpuLevel, LONGEST_INSTRUCTION, Registers, VirtualCpu, flags, loops_to_start,
    may_hold_site,
};
pub use hindsight_translator::{
    Accesses, Hook, Scan, Tracing, Until, addresses_taken, thunk_target,
};
pub use hindsight_translator::{Decoded, Flow, Storage, condition};
pub use id_map::IdMap;
pub use machine::{MachinePool, Program, ThreadInfo};
pub use objects::{FileStatus, ObjectFile, ObjectInfo, has_section, is_clean, is_in_memory};
pub use platform::{PlatformKind, Probe};
pub use recorder::{
    Aim, AimSite, BegunCall, Departure, FastPath, HostThread, LentTracee, Pace, Ran, SignalChanges,
    TraceeChanges,
};
pub use recorder::{Follow, Occasion, Query, RawSyscall, Recorder, Slice, StartUp, Stop};
pub use regions::{NEAR_CODE, RESERVED, Region, RegionMap, USER_RANGE};
pub use replay::{Conditions, Divergence, Replay, ReplayError, ReplayOptions};
pub use replay::{
    Mark, MemoryAccess, Outcome, Position, RunLimit, RunResult, Stepping, Turn, Watched,
};
pub use replay::{PageAddress, Passed, PassedCalls, ReplaySnapshot, Written, descriptor_written};
pub use space::{Fault, PageFaultKind, Site, Tallies, Tally, TracePlan};

/// The executable that `runtime/boot` compiles to.
pub const BOOT_PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/boot"));
/// The name of its object. While there is one, guests may be the processes of a kernel that is a guest itself.
pub const BOOT_NAME: &[u8] = b"/hindsight-boot";

/// [`PAGE_SIZE`] as an index.
const PAGE: usize = 4096;

/// A length or offset as an index. Hindsight builds only for 64-bit hosts.
fn index(value: u64) -> usize {
    usize::try_from(value).expect("usize has 64 bits")
}
