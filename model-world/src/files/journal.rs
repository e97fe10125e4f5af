//! What has not been synced, and what a loss of power makes of it.
//!
//! Bytes reach the disk in any order, a sector at a time. Changes to directories are whole and reach
//! it in order, as on a journalling file system: syncing a directory commits its changes and all
//! earlier ones, and syncing a file does so for its creation. A removal commits at once.

use std::borrow::Cow;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;

use hindsight_kernel::world::{ErrnoResult, FileId, Node};

use super::data::Data;
use super::inode::Inode;
use super::{DISK, Tree};
use crate::convert::index;

const SECTOR: u64 = 512;
/// A file is written back once this much is kept about it, and so are older changes to directories.
const MOST_KEPT_BYTES: u64 = 64 << 20;
const MOST_KEPT_RELINKS: usize = 1 << 14;

#[derive(Default)]
pub struct Journal {
    is_kept: bool,
    files: BTreeMap<FileId, DirtyFile>,
    /// Each happens whole or not at all.
    relinks: VecDeque<(Node, Vec<Relink>)>,
}

/// A change to one directory entry.
pub struct Relink {
    pub parent: Rc<Inode>,
    pub name: Vec<u8>,
    pub old: Option<Rc<Inode>>,
    pub new: Option<Rc<Inode>>,
}

pub enum Edit<'a> {
    Write(u64, Cow<'a, [u8]>),
    Resize(u64),
}

struct DirtyFile {
    inode: Rc<Inode>,
    edits: Vec<Unsynced>,
    kept_bytes: u64,
}

struct Unsynced {
    node: Node,
    edit: Edit<'static>,
    old_len: u64,
    /// What the edit replaced, from its start on.
    old_bytes: Vec<u8>,
}

/// What a loss of power did.
#[derive(Default)]
pub struct Loss {
    pub dropped: usize,
    pub torn: usize,
    pub undone_entries: usize,
    /// The files whose bytes may have changed.
    pub files: Vec<Rc<Inode>>,
}

impl Edit<'_> {
    /// The start and the length of what it replaces in a file of `len` bytes.
    fn extent(&self, len: u64) -> (u64, u64) {
        match self {
            Self::Write(offset, bytes) => (*offset, bytes.len() as u64),
            Self::Resize(new) => (*new, len.saturating_sub(*new)),
        }
    }

    fn apply(&self, data: &mut Data) -> ErrnoResult<()> {
        match self {
            Self::Write(offset, bytes) => data.write(*offset, bytes),
            Self::Resize(len) => data.resize(*len),
        }
    }

    fn into_owned(self) -> Edit<'static> {
        match self {
            Self::Write(offset, bytes) => Edit::Write(offset, bytes.into_owned().into()),
            Self::Resize(len) => Edit::Resize(len),
        }
    }
}

/// Makes `name` stand for `new`, and keeps link counts and places true.
fn set_entry(parent: &Rc<Inode>, name: &[u8], new: Option<&Rc<Inode>>) {
    let Ok(directory) = parent.directory() else { return };
    let mut directory = directory.borrow_mut();
    let old = match new {
        None if directory.host.is_none() => directory.entries.remove(name),
        _ => directory.entries.insert(name.to_vec(), new.cloned()),
    };
    if let Some(old) = old.flatten() {
        old.status.borrow_mut().links -= 1;
    }
    if let Some(new) = new {
        new.status.borrow_mut().links += 1;
        new.place.replace((Rc::downgrade(parent), name.to_vec()));
    }
}

/// The entries that the machine makes and removes by itself, which no loss of power undoes.
impl Inode {
    pub fn plant(self: &Rc<Self>, name: &[u8], entry: &Rc<Self>) {
        set_entry(self, name, Some(entry));
    }

    pub fn vanish(&self) {
        if let Some(parent) = self.parent().filter(|_| !self.is_unlinked()) {
            set_entry(&parent, &self.place.borrow().1, None);
        }
    }
}

impl Tree {
    /// From now on, the changes of all nodes but the checker can be lost.
    pub fn keep_journal(&self) {
        self.journal.borrow_mut().is_kept = true;
    }

    pub(super) fn change_entries(&self, relinks: Vec<Relink>) {
        for Relink { parent, name, new, .. } in &relinks {
            set_entry(parent, name, new.as_ref());
            self.touch(parent);
            new.iter().for_each(|new| new.status.borrow_mut().changed = self.clock.file_time());
        }
        let (mut journal, node) = (self.journal.borrow_mut(), self.clock.node.get());
        match &relinks[..] {
            [first, ..] if !journal.is_kept || first.parent.id().device != DISK => {}
            [Relink { new: None, old: Some(removed), .. }] => {
                journal.relinks.retain(|(other, _)| *other != node);
                if removed.is_unlinked() {
                    journal.files.remove(&removed.id());
                }
            }
            _ if node == Node::CHECKER => {}
            _ => {
                journal.relinks.push_back((node, relinks));
                if journal.relinks.len() > MOST_KEPT_RELINKS {
                    journal.relinks.pop_front();
                }
            }
        }
    }

    pub(super) fn journalled(&self, inode: &Rc<Inode>, edit: Edit) -> ErrnoResult<()> {
        let (mut journal, node) = (self.journal.borrow_mut(), self.clock.node.get());
        let (mut data, id) = (inode.data()?.borrow_mut(), inode.id());
        let (start, len) = edit.extent(data.len());
        let kept = journal.files.get(&id).map(|file| file.kept_bytes);
        let kept_bytes = kept.unwrap_or(0).saturating_add(len).saturating_add(SECTOR);
        let can_be_lost = journal.is_kept && node != Node::CHECKER && id.device == DISK;
        if (can_be_lost || kept.is_some()) && kept_bytes <= MOST_KEPT_BYTES {
            let (old_len, old_bytes) = (data.len(), data.copy(start, len)?);
            edit.apply(&mut data)?;
            let clean = || DirtyFile { inode: Rc::clone(inode), edits: Vec::new(), kept_bytes };
            let file = journal.files.entry(id).or_insert_with(clean);
            file.kept_bytes = kept_bytes;
            file.edits.push(Unsynced { node, edit: edit.into_owned(), old_len, old_bytes });
        } else {
            edit.apply(&mut data)?;
            journal.files.remove(&id);
        }
        self.touch(inode);
        inode.notify(libc::IN_MODIFY);
        Ok(())
    }

    pub fn sync(&self, inode: &Rc<Inode>) {
        let mut journal = self.journal.borrow_mut();
        journal.files.remove(&inode.id());
        let is_it = |other: &Rc<Inode>| Rc::ptr_eq(other, inode);
        let last = journal.relinks.iter().rposition(|(_, relinks)| {
            let made_it = matches!(&relinks[..], [Relink { new: Some(new), .. }] if is_it(new));
            made_it || relinks.iter().any(|relink| is_it(&relink.parent))
        });
        journal.relinks.drain(..last.map_or(0, |last| last + 1));
    }

    pub fn sync_all(&self) {
        let mut journal = self.journal.borrow_mut();
        journal.files.clear();
        journal.relinks.clear();
    }

    /// Undoes some of what `node` has not synced. What is left is on the disk.
    pub fn lose_power(&self, node: Node, random: &mut fastrand::Rng) -> ErrnoResult<Loss> {
        let (mut journal, mut loss) = (self.journal.borrow_mut(), Loss::default());
        let by_node =
            |_: &FileId, file: &mut DirtyFile| file.edits.iter().any(|it| it.node == node);
        for (_, file) in journal.files.extract_if(.., by_node) {
            file.lose_edits(node, random, &mut loss)?;
            self.touch(&file.inode);
            loss.files.push(file.inode);
        }
        let (own, others): (VecDeque<_>, _) =
            journal.relinks.drain(..).partition(|it| it.0 == node);
        journal.relinks = others;
        let surviving = match random.u8(..3) {
            0 => 0,
            1 => own.len(),
            _ => random.usize(..=own.len()),
        };
        for (_, relinks) in own.iter().skip(surviving).rev() {
            if relinks.iter().all(|relink| self.can_undo(relink)) {
                relinks
                    .iter()
                    .rev()
                    .for_each(|it| set_entry(&it.parent, &it.name, it.old.as_ref()));
                loss.undone_entries += 1;
            }
        }
        Ok(loss)
    }

    /// Another node may have changed the entry since, or have moved its directory.
    fn can_undo(&self, Relink { parent, name, old, new }: &Relink) -> bool {
        let now = self.entry(parent, name).ok().flatten();
        let is_old = |inode| old.as_ref().is_some_and(|old| Rc::ptr_eq(old, &inode));
        now.as_ref().map(Rc::as_ptr) == new.as_ref().map(Rc::as_ptr)
            && !parent.lineage().any(is_old)
    }
}

impl DirtyFile {
    fn lose_edits(
        &self,
        node: Node,
        random: &mut fastrand::Rng,
        loss: &mut Loss,
    ) -> ErrnoResult<()> {
        let data = &mut *self.inode.data()?.borrow_mut();
        for Unsynced { edit, old_len, old_bytes, .. } in self.edits.iter().rev() {
            data.resize(*old_len)?;
            data.write(edit.extent(*old_len).0, old_bytes)?;
        }
        // All are lost; or those from some point on; or any of them.
        let (whole, scattered) = match random.u8(..3) {
            0 => (None, false),
            1 => (Some(random.usize(..=self.edits.len())), false),
            _ => (None, true),
        };
        for (number, Unsynced { node: writer, edit, .. }) in self.edits.iter().enumerate() {
            let is_at_risk = scattered || whole == Some(number);
            match (edit, if is_at_risk { random.u8(..3) } else { 0 }) {
                _ if *writer != node || Some(number) < whole => edit.apply(data)?,
                (_, 0) => loss.dropped += 1,
                (Edit::Write(offset, bytes), 1) => {
                    tear(data, *offset, bytes, random)?;
                    loss.torn += 1;
                }
                _ => edit.apply(data)?,
            }
        }
        Ok(())
    }
}

/// Writes some of the sectors. The new length may reach the disk without the last of them.
fn tear(data: &mut Data, offset: u64, bytes: &[u8], random: &mut fastrand::Rng) -> ErrnoResult<()> {
    let end = offset + bytes.len() as u64;
    for sector in offset / SECTOR..end.div_ceil(SECTOR) {
        let (from, to) = (offset.max(sector * SECTOR), end.min((sector + 1) * SECTOR));
        if random.bool() {
            data.write(from, &bytes[index(from - offset)..index(to - offset)])?;
        }
    }
    if end > data.len() && random.bool() { data.resize(end) } else { Ok(()) }
}
