//! Finding an [anchor](hindsight_abi::anchor) at replay.

use std::mem::offset_of;
use std::rc::Rc;

use hindsight_abi::anchor::{GENERAL, VECTOR_LOW, VECTOR_REST, WITNESSES, WORDS};
use hindsight_abi::control::{Control, SavedRegisters};
use hindsight_abi::layout::{ANCHOR, ANCHOR_MISSES, CONTROL, SITE_VECTOR};
use hindsight_replay_log::{AddrRange, Anchor, Cause, Event, UserAddr};
use hindsight_translator::{Access, AnchorTest, Registers, flags};
use zerocopy::FromBytes;

use super::{Host, Memory, Space};
use crate::error::VmmError;
use crate::fingerprint::{page_hash, writable_entries};
use crate::objects::Objects;

/// How many visits the runtime turns down before the first word is chosen for the test in line.
const FIRST_PATIENCE: u64 = 64;
const MOST_PATIENCE: u64 = 1 << 22;

// Offsets in an XSAVE area.
const X87_REGISTERS: usize = 32;
const XMM_REGISTERS: usize = 160;

/// A space's search for the anchor of its next event.
pub struct Search {
    host: Rc<Host>,
    event: Rc<Event>,
    patience: u64,
    /// The pages that differed when all were last compared, and have not been found equal since. Each has the hash
    /// that it should.
    differing: Vec<(u64, Option<u64>)>,
}

impl Drop for Search {
    fn drop(&mut self) {
        self.host.cache.borrow_mut().remove_anchor(self.event.rip.0);
    }
}

/// Whether a free run may stop for the anchor at once. The runtime compares no other registers than these.
pub fn is_near(anchor: &Anchor, registers: &Registers) -> bool {
    registers.rip == Registers::from_array(anchor.registers).rip
        && registers.to_array()[GENERAL] == anchor.registers[GENERAL]
}

fn has_registers_of(anchor: &Anchor, registers: &Registers) -> bool {
    let counted = |it: &Registers| Registers {
        rflags: it.rflags & (anchor.flags | !flags::ARITHMETIC),
        ..*it
    };
    counted(registers) == counted(&Registers::from_array(anchor.registers))
}

impl Memory {
    /// Call before each run at replay. A free one then ends wherever the anchor of `event` may be, if that has one.
    pub fn look_for(
        &mut self,
        objects: &Objects,
        event: Option<&Rc<Event>>,
    ) -> Result<(), VmmError> {
        let sought = event.and_then(|event| Some((event, event.anchor()?)));
        match (&self.search, sought) {
            (None, None) => {}
            (Some(search), Some((event, _))) if Rc::ptr_eq(&search.event, event) => self.adapt(),
            (_, None) => self.end_search(),
            (_, Some((event, anchor))) => {
                self.helper.map_body_data()?;
                self.publish(objects, event.rip.0, anchor)?;
                self.host.cache.borrow_mut().add_anchor(event.rip.0);
                let (host, event, differing) = (self.host.clone(), event.clone(), Vec::new());
                self.search = Some(Search { host, event, patience: FIRST_PATIENCE, differing });
                self.restart_misses(FIRST_PATIENCE);
            }
        }
        Ok(())
    }

    pub(super) fn end_search(&mut self) {
        if self.search.take().is_some() {
            self.shared().write(ANCHOR.address(), &[0; size_of::<hindsight_abi::anchor::Sought>()]);
        }
    }

    fn publish(&self, objects: &Objects, rip: u64, anchor: &Anchor) -> Result<(), VmmError> {
        let mut words = [(ANCHOR.address(), 0); WORDS];
        let saved = offset_of!(Control, site_registers) + offset_of!(SavedRegisters, general);
        for index in GENERAL {
            words[index] =
                (CONTROL.address() + (saved + 8 * index) as u64, anchor.registers[index]);
        }
        for (word, &(UserAddr(address), value)) in
            words[WITNESSES].iter_mut().zip(&anchor.witnesses)
        {
            if self.reach(objects, address, 8, Access::Write) == 8 {
                self.helper.grow_stack(address..address + 8)?;
                *word = (address, value);
            }
        }
        let halves = [0, 8].into_iter().flat_map(|half| (0..16).map(move |it| 16 * it + half));
        let offsets = halves.map(|it| XMM_REGISTERS + it).chain((X87_REGISTERS..).step_by(16));
        for (word, offset) in words[VECTOR_LOW.start..VECTOR_REST.end].iter_mut().zip(offsets) {
            let value = anchor.vector.get(offset..offset + 8).and_then(|it| it.try_into().ok());
            // An image has zeros for an x87 register that is empty, whatever the processor has.
            let value =
                value.map(u64::from_le_bytes).filter(|&it| it != 0 || offset >= XMM_REGISTERS);
            *word = value.map_or(*word, |value| (SITE_VECTOR + offset as u64, value));
        }
        let sought = self.shared().view(ANCHOR);
        sought.rip.set(rip);
        for (word, (address, value)) in sought.words.iter().zip(words) {
            word.distance.set(address.wrapping_sub(ANCHOR.address()));
            word.negated.set(value.wrapping_neg());
        }
        Ok(())
    }

    fn restart_misses(&self, patience: u64) {
        let misses = self.shared().view(ANCHOR_MISSES);
        misses.patience.set(patience);
        misses.counts.iter().for_each(|count| count.set(0));
    }

    /// If the runtime has run out of patience, tests in line the word that has differed most often.
    fn adapt(&mut self) {
        let misses = self.helper.shared().view(ANCHOR_MISSES);
        let Some(search) = self.search.as_mut().filter(|_| !misses.patience.is_set()) else {
            return;
        };
        // Of equals the first is taken, as registers are the cheapest.
        let counts = (0u8..).zip(&misses.counts[..VECTOR_LOW.end]).map(|(at, it)| (at, it.get()));
        let best = counts.filter(|it| it.1 != 0).min_by_key(|it| u64::MAX - it.1);
        if let Some((word, _)) = best {
            self.host
                .cache
                .borrow_mut()
                .set_anchor_test(search.event.rip.0, AnchorTest(Some(word)));
        }
        search.patience = MOST_PATIENCE.min(16 * search.patience);
        let patience = search.patience;
        self.restart_misses(patience);
    }

    fn has_witnesses_of(&self, anchor: &Anchor) -> Result<bool, VmmError> {
        for &(address, value) in anchor.witnesses.iter().take(WITNESSES.len()) {
            let mut bytes = [0; 8];
            if self.read(address, &mut bytes)? != 8 || u64::from_le_bytes(bytes) != value {
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn has_pages_of(&mut self, objects: &Objects, anchor: &Anchor) -> Result<bool, VmmError> {
        let Some(pages) = &anchor.pages else { return Ok(true) };
        let known = self.search.as_mut().map(|it| std::mem::take(&mut it.differing));
        let mut differing = known.unwrap_or_default();
        while let Some(&(address, hash)) = differing.last() {
            let mut page = [0; crate::PAGE];
            self.read(UserAddr(address), &mut page)?;
            if page_hash(&page) != hash {
                break;
            }
            differing.pop();
        }
        if differing.is_empty() {
            let recorded = pages.chunks_exact(16).flat_map(<[u64; 2]>::read_from_bytes);
            differing = differences(recorded, writable_entries(self, objects, &anchor.shadows)?);
        }
        let is_same = differing.is_empty();
        self.search.iter_mut().for_each(|search| search.differing = std::mem::take(&mut differing));
        Ok(is_same)
    }
}

/// The pages at which two sorted lists of entries differ, each with its hash in the first.
fn differences(
    wanted: impl Iterator<Item = [u64; 2]>,
    actual: Vec<[u64; 2]>,
) -> Vec<(u64, Option<u64>)> {
    let (mut actual, mut found) = (actual.into_iter().peekable(), Vec::new());
    for [address, hash] in wanted {
        while let Some([other, _]) = actual.next_if(|it| it[0] < address) {
            found.push((other, None));
        }
        if actual.next_if(|it| it[0] == address) != Some([address, hash]) {
            found.push((address, Some(hash)));
        }
    }
    found.extend(actual.map(|[other, _]| (other, None)));
    found
}

impl Space {
    /// Whether the thread that has `registers`, and is on the processor, has the whole state of the event's anchor.
    pub fn is_at(
        &mut self,
        objects: &Objects,
        registers: &Registers,
        event: &Event,
    ) -> Result<bool, VmmError> {
        let Some(anchor) = event.anchor() else { return Ok(false) };
        let is_use = event.cause == Cause::Outside;
        Ok(has_registers_of(anchor, registers)
            && self.memory.has_witnesses_of(anchor)?
            && (is_use && anchor.vector.is_empty()
                || self.vector_state()?.image() == *anchor.vector)
            && (!is_use || self.is_about_to_use(objects, registers, &anchor.shadows)?)
            && self.memory.has_pages_of(objects, anchor)?)
    }

    fn is_about_to_use(
        &mut self,
        objects: &Objects,
        registers: &Registers,
        ranges: &[AddrRange],
    ) -> Result<bool, VmmError> {
        let Ok(next) = self.decode(objects, registers.rip)? else { return Ok(false) };
        let extents = next.next_extents(registers, &self.vectors_for(&next)?).into_iter();
        let mut extents = extents.map(|(it, _)| AddrRange::new(it.start, it.end));
        Ok(extents.any(|extent| ranges.iter().any(|it| it.overlaps(extent))))
    }
}
