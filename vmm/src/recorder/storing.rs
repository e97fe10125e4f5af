//! Storing a large file in the background.
//!
//! Meanwhile its read-only mappings show the original. A writable one shows the copy, whose part for it is made first. Once
//! the copy is whole it takes the original's place, and only then is the original known not to have changed under the
//! guests. The event that names the file waits for that, and for its hash, on its way to the log.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, channel};
use std::time::{Duration, Instant};

use hindsight_replay_log::{Backing, Content, Effect, Event, FileHash, Incoming, ObjectId};

use super::Recorder;
use super::changes::Numbered;
use crate::error::VmmError;
use crate::fingerprint::{PageHash, batch_hashes};
use crate::objects::{Object, ObjectFile};

/// A shorter file is stored in about the time that it takes to map it twice.
const SHORTEST: u64 = 4 << 20;
/// A crash loses the events that wait, so after this long the guests wait too.
const LONGEST_AHEAD: Duration = Duration::from_millis(500);
const MOST_AT_ONCE: usize = 8;

#[derive(Default)]
pub(super) struct Storing(BTreeMap<ObjectId, Pending>);

struct Pending {
    incoming: Incoming,
    /// What digests will need of the file.
    hashes: Receiver<(u64, Vec<PageHash>)>,
    start: Instant,
}

impl Storing {
    pub fn is_idle(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the event names a file that is not yet stored.
    pub fn holds_up(&self, event: &Event) -> bool {
        let is_pending = |effect: &Effect| matches!(effect, Effect::CreateObject { object, .. } if self.0.contains_key(object));
        !self.is_idle() && event.effects.iter().any(is_pending)
    }
}

/// Stands for the hash until that is known.
fn placeholder(number: u32) -> FileHash {
    let mut bytes = [0; 32];
    bytes[..4].copy_from_slice(&number.to_le_bytes());
    FileHash(bytes)
}

impl Recorder {
    /// As [`Self::store_file`], for a file whose times will show any change. It may not be done until
    /// [`Self::await_copy`], which must come before a guest changes the file.
    pub fn store_settled_file(
        &mut self,
        name: &[u8],
        file: &ObjectFile,
        is_program: bool,
    ) -> Result<ObjectId, VmmError> {
        // Translations on disk are found by the hash, and save more than this would.
        let needs_hash = is_program && self.saved_code.as_ref().is_some_and(|it| it.has_loaded());
        let may_wait =
            self.board().is_some() && file.is_own() && self.storing.0.len() < MOST_AT_ONCE;
        let (original, (sender, hashes)) = (file.get()?, channel());
        let visit = move |offset, block: &[u8]| {
            batch_hashes(offset, block).into_iter().for_each(|batch| _ = sender.send(batch));
        };
        let is_wanted = may_wait && !needs_hash && file.size()? >= SHORTEST;
        let Some(incoming) = is_wanted.then(|| self.log.begin_storing(&original, visit)).flatten()
        else {
            return self.store_file(name, &original);
        };
        let copy = ObjectFile::own(incoming.copy().try_clone().map_err(VmmError::Refused)?);
        let hash = placeholder(self.numbers[Numbered::Object as usize]);
        let made = Object::incoming(name, (hash, incoming.file_len()), file.clone(), copy);
        let object = self.add_object(made, Content::Fixed(hash))?;
        self.storing.0.insert(object, Pending { incoming, hashes, start: Instant::now() });
        Ok(object)
    }

    /// Sees to it that no page of an original becomes writable.
    pub(super) fn prepare_copies_for(&mut self, effect: &Effect) -> Result<(), VmmError> {
        match *effect {
            _ if self.storing.is_idle() => Ok(()),
            Effect::Map {
                range, protection, backing: Backing::Private { object, offset }, ..
            } if protection.write => {
                let is_ready =
                    self.storing.0.get(&object).is_some_and(|Pending { incoming, .. }| {
                        range.len() <= incoming.file_len() / 2
                            && incoming.hasten(offset..offset.saturating_add(range.len())).is_ok()
                    });
                if is_ready { Ok(()) } else { self.await_copy(object) }
            }
            Effect::Protect { space, range, protection } if protection.write => {
                let shown = self.regions(space)?.within(range).filter_map(|it| it.object());
                Vec::from_iter(shown)
                    .into_iter()
                    .try_for_each(|(object, _)| self.await_copy(object))
            }
            _ => Ok(()),
        }
    }

    /// Takes in the copies that are whole, and waits for those that hold up too much.
    pub(super) fn take_in_copies(&mut self) -> Result<(), VmmError> {
        let is_late =
            |it: &Pending| it.start.elapsed() > LONGEST_AHEAD || self.order.is_congested();
        // To halt a direct thread costs an anchor, and most soon stop by themselves.
        let is_ready =
            |object, it: &Pending| it.incoming.is_over() && !self.has_direct_user(object);
        let due = self.storing.0.iter().filter(|&(&id, it)| is_ready(id, it) || is_late(it));
        Vec::from_iter(due.map(|(&object, _)| object))
            .into_iter()
            .try_for_each(|it| self.await_copy(it))
    }

    pub(super) fn await_all_copies(&mut self) -> Result<(), VmmError> {
        Vec::from_iter(self.storing.0.keys().copied())
            .into_iter()
            .try_for_each(|it| self.await_copy(it))
    }

    /// Returns once the object no longer depends on the file that it is a copy of.
    pub fn await_copy(&mut self, object: ObjectId) -> Result<(), VmmError> {
        match self.storing.0.get(&object) {
            None => return Ok(()),
            Some(pending) if pending.start.elapsed() > LONGEST_AHEAD => self.halt_all(),
            Some(_) => self.halt_users(object),
        }
        let Pending { incoming, hashes, .. } =
            self.storing.0.remove(&object).expect("it was there");
        let arrived = incoming.wait();
        let is_usable = arrived.is_usable();
        let old = self.machine.objects.settle(object, is_usable.then_some(hashes))?;
        if is_usable {
            for space in BTreeSet::from_iter(self.machine.views(object).map(|(space, _)| space)) {
                let (memory, objects) = self.machine.memory_and_objects(space)?;
                let shown = memory.show_copy(objects, object);
                self.unless_lost(shown)?;
            }
        }
        let Some(stored) = self.log.finish_storing(arrived)? else {
            // Its translations have no true name.
            self.saved_code = None;
            return Ok(());
        };
        let hash = stored.hash;
        self.machine.objects.name_content(object, stored)?;
        self.machine.rename_code(old, hash);
        for effect in self.order.events_mut().chain(&mut self.open).flat_map(|it| &mut it.effects) {
            if let Effect::CreateObject { content, .. } = effect
                && *content == Content::Fixed(old)
            {
                *content = Content::Fixed(hash);
            }
        }
        Ok(())
    }
}
