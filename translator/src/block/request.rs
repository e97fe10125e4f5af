//! What to translate, and with which instrumentation.

use iced_x86::{Code, Instruction};
use serde::{Deserialize, Serialize};

use crate::cpu::VirtualCpu;
use crate::exit::Mode;
use crate::relay::Relay;
use crate::tracing::Tracing;

/// The memory accesses that translated code reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Probe {
    #[default]
    None,
    /// The guest's stores to watched memory.
    Stores,
    /// The guest's loads and stores of watched memory.
    Accesses,
    /// Every load of an assertion's body. It goes to the undo log, with
    /// [`hindsight_abi::undo::LOAD_MARK`].
    BodyLoads,
    /// Most of the guest's stores. They go to the undo log, and the cache is left once that is full.
    Trace,
    /// What [`crate::GuestCode::tracing`] says, which goes to the [trace](hindsight_abi::trace).
    Tool,
}

/// The word of an [anchor](hindsight_abi::anchor) that is compared in line, if any is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AnchorTest(pub Option<u8>);

impl Probe {
    /// What is left of it in one mode: watchpoints do not apply to the bodies of assertions.
    pub(crate) fn in_mode(self, mode: Mode) -> Self {
        match (mode, self) {
            (Mode::Normal, Self::Stores | Self::Accesses | Self::Trace | Self::Tool)
            | (Mode::Body, Self::BodyLoads) => self,
            _ => Self::None,
        }
    }
}

pub struct Request<'a> {
    pub mode: Mode,
    pub rip: u64,
    /// The guest's code, from `rip` on.
    pub bytes: &'a [u8],
    /// The bytes may change without notice, so the translation must validate them as it runs.
    pub volatile: bool,
    /// A volatile block counts its runs, and takes [`crate::ExitKind::Hot`] after many.
    pub counts_runs: bool,
    pub cpu: &'a VirtualCpu,
    /// Whether the sites of assertions enter their bodies. If not, they are NOPs.
    pub assertions: bool,
    /// The block ends before any instruction but its first for whose address this holds.
    pub stops_at: &'a dyn Fn(u64) -> bool,
    /// The numbers of the checks to evaluate before the first instruction.
    pub checks: &'a [u16],
    /// An anchor is looked for before those.
    pub anchor: Option<AnchorTest>,
    pub most_instructions: usize,
    /// The block is a step: it runs once, to its end or its first branch, and then leaves the cache.
    pub is_step: bool,
    /// Stores save their old bytes in the undo log.
    pub logs_stores: bool,
    pub probe: Probe,
    /// For [`Probe::Tool`].
    pub tracing: &'a dyn Fn(u64) -> Tracing,
    /// It is about the first instruction.
    pub relay: Relay,
    /// The block's undo entries get [`hindsight_abi::undo::LIBRARY_MARK`].
    pub is_library: bool,
}

impl<'a> Request<'a> {
    /// The guest's bytes from `start` to `end`, which lie in the block.
    pub fn source(&self, start: u64, end: u64) -> &'a [u8] {
        let offset = |at: u64| usize::try_from(at - self.rip).expect("it is in the block");
        &self.bytes[offset(start)..offset(end)]
    }

    pub fn bytes_of(&self, instruction: &Instruction) -> &'a [u8] {
        self.source(instruction.ip(), instruction.next_ip())
    }

    /// Whether it is a `pause` that can take [`crate::ExitKind::Spinning`]. Such a one starts a block.
    pub fn counts_pause(&self, instruction: &Instruction) -> bool {
        instruction.code() == Code::Pause
            && (self.mode, self.probe, self.is_step) == (Mode::Normal, Probe::None, false)
    }

    /// Whether checks are evaluated before the instruction at `rip`.
    pub fn has_checks_at(&self, rip: u64) -> bool {
        !self.checks.is_empty() && rip == self.rip
    }
}
