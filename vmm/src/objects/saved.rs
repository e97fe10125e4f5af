//! The content of the objects that can change, as a snapshot holds it.
//!
//! Frozen helpers map the very files that live ones do, so a restore writes the old content back.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::rc::{Rc, Weak};

use hindsight_replay_log::{ObjectId, PAGE_SIZE};

use super::{Kind, Object, Objects, tail};
use crate::error::{Doing, VmmError};

const WRITE: &str = "write to shared memory";
const ZEROS: [u8; 4096] = [0; 4096];

/// The pages that are not all zeros, by offset.
pub type Pages = BTreeMap<u64, Rc<[u8]>>;
pub type Contents = BTreeMap<ObjectId, Pages>;

pub struct SavedObjects {
    pub table: Objects,
    pub contents: Rc<Contents>,
    /// For each object with a private mapping, how often it had shrunk.
    shrinks: BTreeMap<ObjectId, u64>,
}

impl SavedObjects {
    /// When a file shrinks, Linux drops the private copies of its lost pages in every process, the
    /// frozen ones included.
    pub fn is_intact(&self) -> bool {
        self.shrinks.iter().all(|(id, &count)| self.table.all[id].shrinks.get() == count)
    }

    /// The bytes held, with shared pages divided among their sharers.
    pub fn footprint(&self) -> u64 {
        let pages = self.contents.values().flat_map(Pages::values);
        pages.map(|page| PAGE_SIZE / Rc::strong_count(page) as u64).sum()
    }

    /// The bytes that no other snapshot has.
    pub fn exclusive_bytes(&self) -> u64 {
        let pages = self.contents.values().flat_map(Pages::values);
        pages.filter(|page| Rc::strong_count(page) == 1).count() as u64 * PAGE_SIZE
    }
}

impl Objects {
    /// `private` names the objects that have private mappings.
    pub fn save(
        &mut self,
        private: impl Iterator<Item = ObjectId>,
    ) -> Result<SavedObjects, VmmError> {
        let (last, mut contents) = (self.last_saved.upgrade().unwrap_or_default(), Contents::new());
        for (&id, object) in self.all.iter().filter(|(_, object)| object.kind == Kind::Memory) {
            contents.insert(id, object.save_pages(last.get(&id))?);
        }
        let shrinks = private
            .filter(|id| contents.contains_key(id))
            .map(|id| (id, self.all[&id].shrinks.get()))
            .collect();
        let contents = Rc::new(contents);
        self.last_saved = Rc::downgrade(&contents);
        Ok(SavedObjects {
            table: Self { last_saved: Weak::new(), ..self.clone() },
            contents,
            shrinks,
        })
    }

    /// Writes one page, of which the part past the object's end shows only in mappings.
    pub fn put_page(&mut self, id: ObjectId, offset: u64, page: &[u8]) -> Result<(), VmmError> {
        self.changeable(id)?.put_page(offset, page)
    }

    pub fn restore(&mut self, saved: &SavedObjects) -> Result<(), VmmError> {
        *self = Self { last_saved: Rc::downgrade(&saved.contents), ..saved.table.clone() };
        saved.contents.iter().try_for_each(|(id, pages)| self.all[id].put_back(pages))
    }
}

impl Object {
    /// It shares those that are the same in `last`.
    pub fn save_pages(&self, last: Option<&Pages>) -> Result<Pages, VmmError> {
        let mut pages = Pages::new();
        self.each_whole_page(|offset, page| {
            let same = last.and_then(|old| old.get(&offset)).filter(|old| ***old == *page);
            pages.insert(offset, same.cloned().unwrap_or_else(|| page.into()));
            Ok(())
        })?;
        Ok(pages)
    }

    /// Shows each page that is not all zeros, with what has been stored past the end.
    pub fn each_whole_page(
        &self,
        mut show: impl FnMut(u64, &[u8]) -> Result<(), VmmError>,
    ) -> Result<(), VmmError> {
        let last = self.len - self.len % PAGE_SIZE;
        self.each_page(0..last, &mut show)?;
        if last == self.len {
            return Ok(());
        }
        let page = tail::read(&*self.file()?, last).doing("read shared memory")?;
        if page == ZEROS { Ok(()) } else { show(last, &page) }
    }

    pub(super) fn put_page(&self, offset: u64, page: &[u8]) -> Result<(), VmmError> {
        match self.len.saturating_sub(offset) {
            0 => Ok(()),
            1..PAGE_SIZE => tail::write(&*self.file()?, offset, page).doing(WRITE),
            _ => self.file()?.write_all_at(page, offset).doing(WRITE),
        }
    }

    pub fn put_back(&self, pages: &Pages) -> Result<(), VmmError> {
        self.set_file_len(self.len)?;
        let write = |offset: u64, page: &[u8]| self.put_page(offset, page);
        let mut right = BTreeSet::new();
        self.each_whole_page(|offset, page| {
            match pages.get(&offset) {
                Some(saved) if **saved == *page => drop(right.insert(offset)),
                Some(_) => {}
                None => write(offset, &ZEROS)?,
            }
            Ok(())
        })?;
        let mut wrong = pages.iter().filter(|(offset, _)| !right.contains(*offset));
        wrong.try_for_each(|(&offset, page)| write(offset, page))
    }
}
