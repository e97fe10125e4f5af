//! Running an instruction that cannot be relayed on the shadow itself.
//!
//! What it may load is brought up to date first, and what it has stored is passed on to the real memory after.

use std::collections::BTreeMap;

use hindsight_replay_log::{
    AddrRange, ObjectId, PAGE_SIZE, Protection, SpaceId, ThreadId, UserAddr,
};
use hindsight_translator::{Access, Registers, Relay, flags};
use rangemap::RangeSet;

use super::relay::Pending;
use super::{Recorder, Stop};
use crate::error::VmmError;
use crate::index;
use crate::space::{Fault, PageFaultKind, RunExit, Shadowed};

const BATCH: u64 = 1 << 20;
/// How often a store is tried while an outsider keeps cutting its page off and bringing it back.
const MOST_TRIES: usize = 1024;
/// How many elements a search looks at first.
const SHORTEST_SEARCH: u64 = 256;

/// The bytes that are up to date. Replay gets them all before the instruction, so none may change twice.
type Followed = BTreeMap<ObjectId, RangeSet<u64>>;

/// A page that the host will not let the guest store to, and what its protection was.
type Refused = Option<(AddrRange, Protection)>;

impl Recorder {
    pub(super) fn run_on_shadow(&mut self, pending: &Pending) -> Result<Stop, VmmError> {
        let (exit, refused) = match pending.decoded.repeats_while() {
            Some(is_equal) => (self.search(pending.thread, is_equal)?, None),
            None => self.step_on_shadow(pending, &mut Followed::new())?,
        };
        let stop = self.finish_step(exit)?;
        let Some((page, protection)) = refused else { return Ok(stop) };
        self.protect(pending.space, page, protection)?;
        Ok(match stop {
            Stop::Fault(Fault::Page { addr, access, .. }) if page.contains(addr) => {
                Stop::Fault(Fault::Page { addr, access, kind: PageFaultKind::PastEnd })
            }
            stop => stop,
        })
    }

    /// A search may have no limit and yet end at once, so it runs in parts that grow.
    fn search(&mut self, thread: ThreadId, is_equal: bool) -> Result<RunExit, VmmError> {
        let (mut most, mut followed) = (SHORTEST_SEARCH, Followed::new());
        loop {
            let registers = &mut self.machine.thread_mut(thread)?.registers;
            let (rip, rest) = (registers.rip, registers.rcx.saturating_sub(most));
            registers.rcx -= rest;
            let stepped =
                self.pending(thread).and_then(|it| self.step_on_shadow(&it, &mut followed));
            let registers = &mut self.machine.thread_mut(thread)?.registers;
            let goes_on = rest != 0
                && registers.rip != rip
                && (registers.rflags & flags::ZERO != 0) == is_equal;
            registers.rcx += rest;
            let (exit, _) = stepped?;
            if !goes_on {
                return Ok(exit);
            }
            (registers.rip, most) = (rip, most.saturating_mul(2));
        }
    }

    fn step_on_shadow(
        &mut self,
        pending: &Pending,
        followed: &mut Followed,
    ) -> Result<(RunExit, Refused), VmmError> {
        let &Pending { thread, space, ref parts, .. } = pending;
        let mut refused = None;
        for (part, access) in parts {
            if !followed.contains_key(&part.object) {
                self.follow_length(part.object)?;
            }
            let known = followed.entry(part.object).or_default();
            if *access == Access::Read {
                for gap in known.gaps(&part.offsets) {
                    self.log_outside_writes(part.object, gap)?;
                }
                known.insert(part.offsets.clone());
                continue;
            }
            let ((memory, objects), range) =
                (self.machine.memory_and_objects(space)?, part.region.range);
            let len = memory.reach(objects, range.start.0, range.len(), Access::Write);
            if refused.is_none() && len != 0 {
                let page =
                    memory.refuses_stores(AddrRange::new(range.start.0, range.start.0 + len))?;
                refused = page
                    .map(|page| (AddrRange::new(page, page + PAGE_SIZE), part.region.protection));
            }
        }
        // Replay must fault where the host would.
        refused.map_or(Ok(()), |(page, _)| self.protect(space, page, Protection::NONE))?;
        let (before, memory) = (self.registers(thread)?, self.machine.memory(space)?);
        let ranges =
            parts.iter().map(|(part, _)| part.region.range.start.0..part.region.range.end.0);
        let exit = self.step_opened(
            thread,
            &Vec::from_iter(ranges.flat_map(|range| memory.shadowed(range))),
        )?;
        for store in self.stores_made(pending, &before)? {
            for part in self.machine.memory(space)?.shadowed(store.start.0..store.end.0) {
                self.pass_on(space, &part)?;
            }
        }
        Ok((exit, refused))
    }

    fn step_opened(&mut self, thread: ThreadId, parts: &[Shadowed]) -> Result<RunExit, VmmError> {
        let space = self.machine.thread(thread)?.info.space;
        self.machine.memory_mut(space)?.set_open(parts, true)?;
        let exit = self.step_with(thread, Relay::Off);
        self.machine.memory_mut(space)?.set_open(parts, false).and(exit)
    }

    fn stores_made(
        &mut self,
        pending: &Pending,
        before: &Registers,
    ) -> Result<Vec<AddrRange>, VmmError> {
        let (space, _, &mut after) = self.machine.ready(pending.thread)?;
        if after == *before {
            return Ok(Vec::new());
        }
        let vector = space.vectors_for(&pending.decoded)?;
        let made = pending.decoded.accesses_made((before, &after), &vector, 0).into_iter();
        let stores = made.filter(|it| it.access == Access::Write);
        let parts = stores.flat_map(|it| pending.decoded.selected_parts(it, &vector));
        let parts = RangeSet::from_iter(
            parts.filter(|it| it.len != 0).map(|it| it.address..it.address.saturating_add(it.len)),
        );
        Ok(parts.into_iter().map(|it| AddrRange::new(it.start, it.end)).collect())
    }

    /// Has the helper make in the real memory the stores that the shadow has got.
    fn pass_on(&mut self, space: SpaceId, part: &Shadowed) -> Result<(), VmmError> {
        let (range, mut done, mut tries) = (part.region.range, 0, 0);
        while done < range.len() {
            let (at, memory) = (UserAddr(range.start.0 + done), self.machine.memory_mut(space)?);
            let mut bytes = vec![0; index(BATCH.min(range.len() - done))];
            memory.read_exact(at, &mut bytes)?;
            let len = memory.write(at, &bytes)?;
            (done, tries) = (done + len as u64, if len == 0 { tries + 1 } else { 0 });
            // If an outsider has just cut the page off, the store came first.
            if len < bytes.len()
                && self.followed_file(part.object)?.size()? <= part.offsets.start + done
            {
                break;
            }
            if tries == MOST_TRIES {
                let source = rustix::io::Errno::FAULT.into();
                return Err(VmmError::Host {
                    action: "store to a file that the program has mapped",
                    source,
                });
            }
        }
        Ok(())
    }

    /// The thread is about to run code in `range`, which lies in one region.
    pub(super) fn follow_code(
        &mut self,
        thread: ThreadId,
        range: AddrRange,
    ) -> Result<Stop, VmmError> {
        let space = self.machine.thread(thread)?.info.space;
        let pages =
            range.start.0 - range.start.0 % PAGE_SIZE..range.end.0.next_multiple_of(PAGE_SIZE);
        for part in self.machine.memory(space)?.shadowed(pages) {
            self.share_for_good(part.object)?;
            self.follow_length(part.object)?;
            self.follow_bytes(&part)?;
            self.machine.memory_mut(space)?.open_code(part.region.range)?;
        }
        let (memory, objects) = self.machine.memory_and_objects(space)?;
        if memory.reach(objects, range.start.0, 1, Access::Execute) == 1 {
            return Ok(Stop::SliceSpent);
        }
        let fault = self.step_opened(thread, &[])?;
        self.finish_step(fault)
    }
}
