//! Tools that watch a replay: the detectors of heap errors, leaks and data races, coverage, and the observer that guides a search.
//!
//! A [`Tracer`] replays a recording with the translation that a [`TracePlan`](hindsight_vmm::TracePlan) asks for, and
//! gives the records and the events to a [`Tool`]. Records are numbered, and a tool names an instruction only by that
//! number. A second, cheaper pass [finds](Tracer::locate) its moment and its stack.
//!
//! The guest can write the trace, so no record may cause a panic.

mod calls;
mod coverage;
mod detector;
mod error;
mod finding;
mod heap;
mod hooks;
mod observer;
mod plan;
mod races;
mod signature;
mod syscalls;
mod tlb;
mod tracer;

pub use coverage::{Coverage, CoveragePlan};
pub use detector::{Detector, Unchecked};
pub use error::ToolError;
pub use finding::{Accessor, Finding, Problem, Role, bytes};
pub use observer::{Comparison, Conflict, Interests, Observation, Observer};
pub use plan::{Plan, Wanted};
pub use races::shares_memory;
pub use signature::Signature;
pub use syscalls::ShapeOf;
pub use tracer::{Tool, Tracer};

/// A length or offset as an index. Hindsight builds only for 64-bit hosts.
#[inline]
fn index(value: u64) -> usize {
    usize::try_from(value).expect("usize has 64 bits")
}

/// The `len` bytes from `start`, as far as addresses go.
#[inline]
fn span(start: u64, len: u64) -> std::ops::Range<u64> {
    const END: u64 = 1 << 47;
    start.min(END)..start.saturating_add(len).min(END)
}
