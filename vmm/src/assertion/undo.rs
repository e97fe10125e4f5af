//! The old bytes that the VMM holds for one evaluation.
//!
//! It keeps each touched page as it was at the site, so that however many stores a body makes, the
//! cost is bounded by the memory that it touches.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use hindsight_abi::Slot;
use hindsight_abi::layout::UNDO_LOG;
use hindsight_abi::undo::{LOAD_MARK, UndoEntry};
use hindsight_replay_log::{AddrRange, Backing, ObjectId, PAGE_SIZE, UserAddr};

use super::reads::{Access, Reads};
use crate::checks::ZONE;
use crate::error::VmmError;
use crate::helper::wild::is_exposed;
use crate::index;
use crate::objects::Objects;
use crate::regions::Region;
use crate::space::Memory;

/// What a page is, which for shared memory is not where it is: it may be mapped twice.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Identity {
    Private(u64),
    Shared(ObjectId, u64),
}

struct Page {
    address: UserAddr,
    bytes: Vec<u8>,
}

#[derive(Default)]
pub struct Undo {
    pages: BTreeMap<Identity, Page>,
    /// Where the log's loads go, if it has any.
    pub reads: Option<Reads>,
}

/// The page that holds `address`, if the guest may write it.
fn identify(memory: &Memory, address: u64) -> Option<Identity> {
    let region =
        memory.regions().find(UserAddr(address)).filter(|region| region.protection.write)?;
    let page = address - address % PAGE_SIZE;
    Some(match region.backing {
        Backing::Shared { object, offset } => {
            Identity::Shared(object, offset + (page - region.range.start.0))
        }
        _ => Identity::Private(page),
    })
}

/// The copy in `pages`, made now if there is none. There is none past the end of a file.
fn copy_of<'a>(
    pages: &'a mut BTreeMap<Identity, Page>,
    memory: &Memory,
    identity: Identity,
    address: u64,
) -> Result<Option<&'a mut Page>, VmmError> {
    Ok(match pages.entry(identity) {
        Entry::Occupied(entry) => Some(entry.into_mut()),
        Entry::Vacant(entry) => {
            let mut page = Page {
                address: UserAddr(address - address % PAGE_SIZE),
                bytes: vec![0; index(PAGE_SIZE)],
            };
            (memory.read(page.address, &mut page.bytes)? == page.bytes.len())
                .then(|| entry.insert(page))
        }
    })
}

impl Undo {
    /// Saves the writable pages that a store to the `len` bytes at `address` may reach.
    pub fn save(&mut self, memory: &Memory, address: u64, len: u64) -> Result<(), VmmError> {
        self.drain_log(memory)?;
        let range = AddrRange::new(address - address % PAGE_SIZE, address.saturating_add(len));
        for region in memory.regions().within(range).filter(|region| region.protection.write) {
            for page in (region.range.start.0..region.range.end.0).step_by(index(PAGE_SIZE)) {
                if let Some(identity) = identify(memory, page) {
                    copy_of(&mut self.pages, memory, identity, page)?;
                }
            }
        }
        Ok(())
    }

    /// Moves the entries of the runtime's log here, and says how many there were.
    pub fn drain_log(&mut self, memory: &Memory) -> Result<u64, VmmError> {
        let cursor = &memory.shared().slots().undo_cursor;
        let count = cursor.get().wrapping_sub(UNDO_LOG.address()) / size_of::<UndoEntry>() as u64;
        let log = memory.shared().view(UNDO_LOG).get(..index(count));
        let log = log.ok_or(VmmError::Corrupted(Slot::UndoCursor.address()))?;
        cursor.set(UNDO_LOG.address());
        let entries = log.iter().map(|entry| {
            let tag = entry.tag();
            (entry.address(), u64::from(tag & 0xf).min(8), tag, entry.old.get().to_le_bytes())
        });
        // The entry of a store that faulted is for memory that it could not change.
        if let Some((address, size, ..)) = entries.clone().find(|&(address, size, tag, _)| {
            tag & LOAD_MARK == 0 && is_exposed(address) && is_exposed(address + size.max(1) - 1)
        }) {
            return Err(VmmError::WildStore(address..address + size));
        }
        if let Some(reads) = &mut self.reads {
            for (address, size, tag, old) in entries.clone() {
                reads.add(Access { address, len: index(size), marks: tag, bytes: old });
            }
        }

        // Pages not saved before are taken as they are now, and the log is played back onto them.
        let (mut fresh, mut saved) = (BTreeMap::new(), [u64::MAX; 64]);
        for (address, size, _, old) in entries.rev().filter(|entry| entry.2 & LOAD_MARK == 0) {
            let in_first_page = size.min(PAGE_SIZE - address % PAGE_SIZE);
            let (first, second) = old[..index(size)].split_at(index(in_first_page));
            for (at, part) in [(address, first), (address + in_first_page, second)] {
                // Most stores go to a few pages, which need no looking up once they are saved.
                let known = &mut saved[index(at / PAGE_SIZE % 64)];
                if part.is_empty() || *known == at / PAGE_SIZE {
                    continue;
                }
                let Some(identity) =
                    identify(memory, at).filter(|page| !self.pages.contains_key(page))
                else {
                    *known = at / PAGE_SIZE;
                    continue;
                };
                if let Some(page) = copy_of(&mut fresh, memory, identity, at)? {
                    page.bytes[index(at % PAGE_SIZE)..][..part.len()].copy_from_slice(part);
                }
            }
        }
        self.pages.extend(fresh);
        Ok(count)
    }

    /// Forgets pages that the body mapped and is about to unmap.
    pub fn forget(&mut self, range: AddrRange) {
        let pages = Identity::Private(range.start.0)..Identity::Private(range.end.0);
        self.pages.extract_if(pages, |_, _| true).for_each(drop);
    }

    /// What checks keep for themselves is restored only `with_model`.
    pub fn restore(
        &mut self,
        memory: &mut Memory,
        objects: &Objects,
        with_model: bool,
    ) -> Result<(), VmmError> {
        self.drain_log(memory)?;
        for page in self.pages.values().filter(|page| with_model || !ZONE.contains(page.address)) {
            match page.follows_object(memory, objects)? {
                true => {
                    memory.discard(AddrRange::new(page.address.0, page.address.0 + PAGE_SIZE))?
                }
                false => memory.write_all(page.address, &page.bytes)?,
            }
        }
        Ok(())
    }
}

impl Page {
    /// Whether it lies in a private mapping of an object that can change, and showed what that holds.
    /// The body's store has made a copy of it, which would miss the object's later changes.
    fn follows_object(&self, memory: &Memory, objects: &Objects) -> Result<bool, VmmError> {
        let Some(Region { range, backing: Backing::Private { object, offset }, .. }) =
            memory.regions().find(self.address)
        else {
            return Ok(false);
        };
        let object = objects.get(object)?;
        if object.is_fixed() {
            return Ok(false);
        }
        let mut shown = vec![0; self.bytes.len()];
        object.read(offset + (self.address.0 - range.start.0), &mut shown)?;
        Ok(shown == self.bytes)
    }
}
