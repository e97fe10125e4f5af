//! Taking a real thread past an instruction that uses memory which outsiders can write.
//!
//! Most instructions are [relayed](hindsight_abi::relay), at first one step at a time and then in their blocks. Any
//! other is [stepped on the shadow](super::shadow_step).

use hindsight_replay_log::{PAGE_SIZE, SpaceId, ThreadId};
use hindsight_translator::{Access, Decoded, Relay, RelayKind};
use zerocopy::IntoBytes;

use super::{Recorder, Stop};
use crate::error::VmmError;
use crate::space::{RelayStop, RunExit, RunMode, Shadowed};

/// Relaying in blocks makes the cache start anew, which a program that makes so few accesses is spared.
const MOST_STEPPED: u64 = 64;
/// How often an access is tried while an outsider keeps changing the file's length.
const MOST_TRIES: usize = 16;

/// The instruction that a thread stands at.
pub(super) struct Pending {
    pub thread: ThreadId,
    pub space: SpaceId,
    pub decoded: Decoded,
    /// What it may use of shadows.
    pub parts: Vec<(Shadowed, Access)>,
}

impl Recorder {
    /// Ends the thread's slice after the instruction, or at its fault.
    pub(super) fn relay(&mut self, thread: ThreadId, stop: RelayStop) -> Result<Stop, VmmError> {
        self.is_relaying = true;
        let stop = match stop {
            RelayStop::Code(range) => self.follow_code(thread, range),
            _ => self.pending(thread).and_then(|pending| self.pass(&pending, stop)),
        };
        self.is_relaying = false;
        Ok(self.unless_lost(stop)?.unwrap_or(Stop::SliceSpent))
    }

    pub(super) fn pending(&mut self, thread: ThreadId) -> Result<Pending, VmmError> {
        let id = self.machine.thread(thread)?.info.space;
        let (space, objects, &mut registers) = self.machine.ready(thread)?;
        let decoded =
            space.decode(objects, registers.rip)?.or(Err(VmmError::Corrupted(registers.rip)))?;
        let extents = decoded.extents(&registers, &space.vectors_for(&decoded)?).into_iter();
        let parts = extents.flat_map(|(range, access)| {
            space.memory.shadowed(range).into_iter().map(move |it| (it, access))
        });
        let parts = Vec::from_iter(parts);
        parts.iter().try_for_each(|(part, _)| self.borrow(id, part.object))?;
        Ok(Pending { thread, space: id, decoded, parts })
    }

    fn pass(&mut self, pending: &Pending, mut stop: RelayStop) -> Result<Stop, VmmError> {
        let Pending { thread, space, decoded, parts } = pending;
        let is_whole = |&(_, len): &(RelayKind, usize)| {
            parts.iter().all(|(it, _)| it.region.range.len() == len as u64)
        };
        let (Some((kind, len)), Some((part, access))) =
            (decoded.relayable().filter(is_whole), parts.last())
        else {
            return self.run_on_shadow(pending);
        };
        let (address, mut is_routed) = (part.region.range.start, false);
        for _ in 0..MOST_TRIES {
            let relay = match stop {
                RelayStop::Unrouted if is_routed || !part.region.allows(*access) => break,
                RelayStop::Unrouted => {
                    self.machine.memory_mut(*space)?.route(address.0)?;
                    is_routed = true;
                    let is_robust = (kind, len) == (RelayKind::Update, 4)
                        && self.list_if_robust(*thread, part)?;
                    self.stepped_relays += 1;
                    let rip = self.registers(*thread)?.rip;
                    let is_new = !self.machine.memory(*space)?.relays(rip);
                    if self.stepped_relays > MOST_STEPPED && is_new && !is_robust {
                        self.halt_all();
                        self.machine.memory(*space)?.relay(rip);
                    }
                    Relay::Through
                }
                RelayStop::Changed => {
                    let memory = self.machine.memory_mut(*space)?;
                    let seen = memory.shared().slots().relay_seen.each_ref().map(|it| it.get());
                    let distance = memory.route(address.0)?.shadow;
                    // The rest of the page has probably changed too, and is probably needed next.
                    let Shadowed { object, offsets, .. } = part;
                    self.log_outside_writes(
                        *object,
                        offsets.start - offsets.start % PAGE_SIZE..offsets.start,
                    )?;
                    self.log_outside_write(*object, offsets.start, &seen.as_bytes()[..len])?;
                    self.log_outside_writes(
                        *object,
                        offsets.end..offsets.end.next_multiple_of(PAGE_SIZE),
                    )?;
                    Relay::Shadow(distance)
                }
                RelayStop::Failed if self.follow_length(part.object)? => Relay::Through,
                RelayStop::Failed => break,
                RelayStop::Code(range) => return self.follow_code(*thread, range),
            };
            match self.step_with(*thread, relay)? {
                RunExit::Relay(next) => stop = next,
                exit => return self.finish_step(exit),
            }
        }
        self.run_on_shadow(pending)
    }

    pub(super) fn step_with(
        &mut self,
        thread: ThreadId,
        relay: Relay,
    ) -> Result<RunExit, VmmError> {
        self.close()?;
        let mut unlogged = self.unlogged.take();
        let ran = self.step_real(thread, RunMode::Relayed(relay), &mut unlogged);
        self.unlogged = unlogged;
        Ok(ran?.ok_or(VmmError::HelperDied)?.1)
    }

    pub(super) fn finish_step(&mut self, exit: RunExit) -> Result<Stop, VmmError> {
        match exit {
            RunExit::Stepped { .. } | RunExit::TicksSpent => Ok(Stop::SliceSpent),
            exit => Ok(self.stopped(exit)?.unwrap_or(Stop::SliceSpent)),
        }
    }
}
