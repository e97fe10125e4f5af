//! x86-64 bytes in, instrumented x86-64 bytes out.
//!
//! Translation is invisible: at every instruction boundary the guest's registers, flags and memory
//! are what the processor would have made of the original code. Translated code keeps guest
//! registers in the real ones, never touches the guest's stack for itself, and reaches its own data
//! in [`hindsight_abi::layout`] relative to `rip`.
//!
//! `block` translates one block in three passes, with the instructions of `assembler` and the calling
//! conventions of `linkage`. `cache` decides what to translate, places it, and links it. `emulate` has
//! the instructions that never reach the processor, and `survey` finds the pages that need no translation.
//! `condition` compiles the conditions of breakpoints.
//!
//! This crate runs nothing and owns no mapping. Its user supplies guest code and cache memory
//! through traits, and the few routines that [`hindsight_abi::Routine`] names.

mod assembler;
mod block;
mod cache;
mod classify;
pub mod condition;
mod cpu;
mod dataflow;
mod emulate;
mod exit;
mod features;
mod guest;
mod hazard;
mod link;
mod linkage;
#[cfg(test)]
mod listing;
mod operands;
mod output;
mod protection;
mod registers;
mod relay;
mod spot;
mod stores;
mod survey;
mod tracing;
mod vector;

pub use block::{AnchorTest, BlockExtent, Probe};
pub use cache::LONGEST_BLOCK;
pub use cache::{CacheMemory, CacheUsage, CodeCache, EntryRequest, Step, View};
pub use classify::{LONGEST_INSTRUCTION, SITE_LEN, is_canonical, loops_to_start, may_hold_site};
pub use cpu::{CpuLevel, VirtualCpu};
pub use dataflow::{Flow, Storage};
pub use emulate::{External, GuestState, Outcome, Raise, emulate};
pub use exit::{Exit, ExitKind, Hypercall, Mode, Phase, Recovery};
pub use guest::{Fetched, GuestCode, Image, Unfetchable};
pub use hazard::Hazard;
pub use operands::{Access, Decoded, MemoryUse, Repeat};
pub use registers::{Registers, flags};
pub use relay::{Relay, RelayKind};
pub use survey::{Outline, Survey};
pub use tracing::{Accesses, Hook, Scan, Tracing, Until, addresses_taken, thunk_target};
pub use vector::VectorState;
