//! Taking a real thread past an instruction that uses memory which outsiders can write.
//!
//! Most instructions are [relayed](hindsight_abi::relay), at first one step at a time and then in their blocks. Any
//! other runs on the shadow: what it may load is brought up to date first, and what it has stored is passed on after.

use hindsight_replay_log::{AddrRange, PAGE_SIZE, Protection, SpaceId, ThreadId, UserAddr};
use hindsight_translator::{Access, Decoded, Relay, RelayKind};
use zerocopy::IntoBytes;

use super::outside::differences;
use super::{Recorder, Stop};
use crate::error::VmmError;
use crate::index;
use crate::space::{Fault, PageFaultKind, RelayStop, RunExit, RunMode, Shadowed};

/// Relaying in blocks makes the cache start anew, which a program that makes so few accesses is spared.
const MOST_STEPPED: u64 = 64;
/// How often an access is tried while an outsider keeps changing the file's length.
const MOST_TRIES: usize = 16;
const BATCH: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Relays {
    stepped: u64,
    /// One is under way, so an event is about the thread's next instruction.
    pub is_active: bool,
}

/// The instruction that a thread stands at.
struct Pending {
    thread: ThreadId,
    space: SpaceId,
    decoded: Decoded,
    /// What it may use of shadows.
    parts: Vec<(Shadowed, Access)>,
}

impl Recorder {
    /// Ends the thread's slice after the instruction, or at its fault.
    pub(super) fn relay(&mut self, thread: ThreadId, stop: RelayStop) -> Result<Stop, VmmError> {
        self.relays.is_active = true;
        let stop = self.pending(thread).and_then(|pending| self.pass(&pending, stop));
        self.relays.is_active = false;
        Ok(self.unless_lost(stop)?.unwrap_or(Stop::SliceSpent))
    }

    fn pending(&mut self, thread: ThreadId) -> Result<Pending, VmmError> {
        let id = self.machine.thread(thread)?.info.space;
        let (space, objects, &mut registers) = self.machine.ready(thread)?;
        let decoded =
            space.decode(objects, registers.rip)?.or(Err(VmmError::Corrupted(registers.rip)))?;
        let extents = decoded.extents(&registers, &space.vector_state()?).into_iter();
        let parts = extents.flat_map(|(range, access)| {
            space.memory.shadowed(range).into_iter().map(move |it| (it, access))
        });
        Ok(Pending { thread, space: id, decoded, parts: parts.collect() })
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
                    self.relays.stepped += 1;
                    if self.relays.stepped > MOST_STEPPED && !is_robust {
                        self.machine.memory(*space)?.relay(self.registers(*thread)?.rip);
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
            };
            match self.step_with(*thread, relay)? {
                RunExit::Relay(next) => stop = next,
                exit => return self.finish_step(exit),
            }
        }
        self.run_on_shadow(pending)
    }

    fn step_with(&mut self, thread: ThreadId, relay: Relay) -> Result<RunExit, VmmError> {
        self.close()?;
        let (retired, exit) =
            self.run_real(thread, RunMode::Relayed(relay))?.ok_or(VmmError::HelperDied)?;
        self.total_ticks += retired;
        Ok(exit)
    }

    fn finish_step(&mut self, exit: RunExit) -> Result<Stop, VmmError> {
        match exit {
            RunExit::Stepped { .. } | RunExit::TicksSpent => Ok(Stop::SliceSpent),
            exit => Ok(self.stopped(exit)?.unwrap_or(Stop::SliceSpent)),
        }
    }

    fn run_on_shadow(&mut self, pending: &Pending) -> Result<Stop, VmmError> {
        let Pending { thread, space, decoded, parts } = pending;
        let mut refused = None;
        for (part, access) in parts {
            self.follow_length(part.object)?;
            let (memory, objects) = self.machine.memory_and_objects(*space)?;
            let AddrRange { start, end } = part.region.range;
            let len = memory.reach(objects, start.0, end.0 - start.0, *access);
            if *access == Access::Read {
                self.follow_bytes(part)?;
            } else if refused.is_none() && len != 0 {
                let page = memory.refuses_stores(AddrRange::new(start.0, start.0 + len))?;
                refused = page
                    .map(|page| (AddrRange::new(page, page + PAGE_SIZE), part.region.protection));
            }
        }
        let before = self.registers(*thread)?;
        let selected = parts.iter().filter(|_| decoded.stores_selectively());
        let old = selected
            .map(|(part, _)| self.shadow_bytes(*space, part.region.range))
            .collect::<Result<Vec<_>, _>>()?;

        // Replay must fault where the host would.
        refused.map_or(Ok(()), |(page, _)| self.protect(*space, page, Protection::NONE))?;
        let memory = self.machine.memory_mut(*space)?;
        let ranges =
            parts.iter().map(|(part, _)| part.region.range.start.0..part.region.range.end.0);
        let open = Vec::from_iter(ranges.flat_map(|range| memory.shadowed(range)));
        memory.set_open(&open, true)?;
        let exit = self.step_with(*thread, Relay::Off);
        self.machine.memory_mut(*space)?.set_open(&open, false)?;
        let exit = exit?;

        if decoded.stores_selectively() {
            for ((part, _), old) in parts.iter().zip(old) {
                let (start, new) =
                    (part.region.range.start.0, self.shadow_bytes(*space, part.region.range)?);
                for run in differences(&old, &new, 0) {
                    self.pass_on(
                        *space,
                        AddrRange::new(start + run.start as u64, start + run.end as u64),
                    )?;
                }
            }
        } else {
            let (machine, objects, &mut after) = self.machine.ready(*thread)?;
            let made = if after == before {
                Vec::new()
            } else {
                machine.accesses_made(objects, &before, &after)?
            };
            for store in made.into_iter().filter(|it| it.access == Access::Write) {
                for part in self
                    .machine
                    .memory(*space)?
                    .shadowed(store.address..store.address.saturating_add(store.len))
                {
                    self.pass_on(*space, part.region.range)?;
                }
            }
        }
        let stop = self.finish_step(exit)?;
        let Some((page, protection)) = refused else { return Ok(stop) };
        self.protect(*space, page, protection)?;
        Ok(match stop {
            Stop::Fault(Fault::Page { addr, access, .. }) if page.contains(addr) => {
                Stop::Fault(Fault::Page { addr, access, kind: PageFaultKind::PastEnd })
            }
            stop => stop,
        })
    }

    fn shadow_bytes(&self, space: SpaceId, range: AddrRange) -> Result<Vec<u8>, VmmError> {
        let mut bytes = vec![0; index(range.len())];
        self.machine.memory(space)?.read(range.start, &mut bytes).map(|_| bytes)
    }

    /// Has the helper make in the real memory the stores that the shadow has got.
    fn pass_on(&mut self, space: SpaceId, range: AddrRange) -> Result<(), VmmError> {
        for start in (range.start.0..range.end.0).step_by(BATCH) {
            let bytes = self.shadow_bytes(
                space,
                AddrRange::new(start, range.end.0.min(start + BATCH as u64)),
            )?;
            let done = self.machine.memory_mut(space)?.write(UserAddr(start), &bytes)?;
            if done < bytes.len() {
                return self.require_cut_off(space, start + done as u64);
            }
        }
        Ok(())
    }

    /// A store has not reached the real memory. That is right only if an outsider has just cut the page off.
    fn require_cut_off(&self, space: SpaceId, address: u64) -> Result<(), VmmError> {
        for Shadowed { object, offsets, .. } in
            self.machine.memory(space)?.shadowed(address..address + 1)
        {
            if self.followed_file(object)?.size()? > offsets.start {
                let source = rustix::io::Errno::FAULT.into();
                return Err(VmmError::Host {
                    action: "store to a file that the program has mapped",
                    source,
                });
            }
        }
        Ok(())
    }
}
