//! Having Linux release a real thread's robust locks in shadowed memory, if the thread is killed.
//!
//! Linux cannot follow the guest's own list there. So it is given one of ours, with the last few locks that the thread
//! has set out to take or release. It changes only those of which the thread is the owner.
//!
//! A list is a page for its head, and then two for each lock: one for the link, and the lock's own.

use std::collections::BTreeMap;

use hindsight_abi::layout::ROBUST_LISTS;
use hindsight_replay_log::{ObjectId, PAGE_SIZE, SpaceId, ThreadId, UserAddr};
use zerocopy::IntoBytes;

use super::Recorder;
use crate::error::{Doing, VmmError};
use crate::helper::{Call, Helper, arg};
use crate::space::Shadowed;

const MOST_LOCKS: usize = 16;
const LIST_LEN: u64 = (1 + 2 * MOST_LOCKS as u64) * PAGE_SIZE;
const HEAD_LEN: u64 = 24;
const ACTION: &str = "tell the host of a robust lock";

#[derive(Default)]
pub(super) struct RobustLists {
    /// The guests' own.
    heads: BTreeMap<ThreadId, UserAddr>,
    ours: BTreeMap<ThreadId, List>,
}

struct List {
    space: SpaceId,
    start: u64,
    /// The latest last.
    locks: Vec<Lock>,
}

#[derive(Clone, Copy)]
struct Lock {
    object: ObjectId,
    offset: u64,
    /// That of its link.
    page: u64,
}

fn blank(start: u64, len: u64) -> [Call; 2] {
    let flags = arg(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
    let access = arg(libc::PROT_READ | libc::PROT_WRITE);
    [
        Call::new(libc::SYS_mmap, &[start, len, access, flags, u64::MAX, 0]),
        keep_from_children(start, len),
    ]
}

fn keep_from_children(start: u64, len: u64) -> Call {
    Call::new(libc::SYS_madvise, &[start, len, arg(libc::MADV_DONTFORK)])
}

impl List {
    /// A link lies a page below its lock, so its last bytes may be the first of the lock's page. Such a lock is left out.
    fn link(&self, helper: &Helper) -> Result<(), VmmError> {
        let mut next = self.start;
        for lock in self.locks.iter().filter(|it| it.offset % PAGE_SIZE <= PAGE_SIZE - 8) {
            let link = lock.page + lock.offset % PAGE_SIZE;
            helper.write(link, next.as_bytes())?;
            next = link;
        }
        helper.write(self.start, [next, PAGE_SIZE, 0].as_bytes()).map(drop)
    }
}

impl Recorder {
    /// The guest has this list. Says whether the host is to be told, which it is unless it has one of ours.
    pub fn note_robust_list(&mut self, thread: ThreadId, head: UserAddr) -> bool {
        self.robust_lists.heads.insert(thread, head);
        !self.has_listed_locks(thread)
    }

    pub fn has_listed_locks(&self, thread: ThreadId) -> bool {
        self.robust_lists.ours.contains_key(&thread)
    }

    /// The thread is about to update a word. Says whether it has named that as a robust lock.
    pub(super) fn list_if_robust(
        &mut self,
        thread: ThreadId,
        word: &Shadowed,
    ) -> Result<bool, VmmError> {
        let (space, address) = (self.machine.thread(thread)?.info.space, word.region.range.start.0);
        let (mut head, Some(&at)) = ([0u64; 3], self.robust_lists.heads.get(&thread)) else {
            return Ok(false);
        };
        let memory = self.machine.memory_mut(space)?;
        memory.read(at, head.as_mut_bytes())?;
        let [_, offset, pending] = head;
        if pending == 0 || (pending & !1).wrapping_add(offset) != address {
            return Ok(false);
        }
        let (real, helper) = (address.wrapping_add(memory.route(address)?.real), memory.helper());
        let lists = &mut self.robust_lists.ours;
        if !lists.contains_key(&thread) {
            let mut starts =
                (ROBUST_LISTS.start..ROBUST_LISTS.end - LIST_LEN).step_by(crate::index(LIST_LEN));
            let taken: std::collections::BTreeSet<u64> =
                lists.values().filter(|it| it.space == space).map(|it| it.start).collect();
            let Some(start) = starts.find(|start| !taken.contains(start)) else { return Ok(true) };
            let [map, keep] = blank(start, LIST_LEN);
            helper
                .batch(&[map, keep, Call::new(libc::SYS_set_robust_list, &[start, HEAD_LEN])])?
                .doing(ACTION)?;
            lists.insert(thread, List { space, start, locks: Vec::new() });
        }
        let Some(list) = lists.get_mut(&thread) else { return Ok(true) };
        let (object, offset) = (word.object, word.offsets.start);
        if let Some(index) =
            list.locks.iter().position(|it| (it.object, it.offset) == (object, offset))
        {
            list.locks[index..].rotate_left(1);
            return Ok(true);
        }
        let mut pages = (list.start + PAGE_SIZE..list.start + LIST_LEN).step_by(2 * crate::PAGE);
        let free = pages.find(|&page| list.locks.iter().all(|it| it.page != page));
        let page = free.unwrap_or_else(|| list.locks.remove(0).page);
        list.link(helper)?;
        // With no old length, it maps the same page once more.
        let copy = [
            real - real % PAGE_SIZE,
            0,
            PAGE_SIZE,
            arg(libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED),
            page + PAGE_SIZE,
        ];
        helper
            .batch(&[
                Call::new(libc::SYS_mremap, &copy),
                keep_from_children(page + PAGE_SIZE, PAGE_SIZE),
            ])?
            .doing(ACTION)?;
        list.locks.push(Lock { object, offset, page });
        list.link(helper).map(|()| true)
    }

    /// Takes the locks in objects that the space no longer maps off its threads' lists.
    pub(super) fn unlist_unmapped(&mut self, space: SpaceId) -> Result<(), VmmError> {
        for list in self.robust_lists.ours.values_mut().filter(|it| it.space == space) {
            let memory = self.machine.memory(space)?;
            let is_gone = |it: &mut Lock| memory.regions().of(it.object).next().is_none();
            let gone = Vec::from_iter(list.locks.extract_if(.., is_gone));
            let mut unlisted = gone.iter().map(|lock| {
                list.link(memory.helper())?;
                memory.helper().batch(&blank(lock.page + PAGE_SIZE, PAGE_SIZE))?.doing(ACTION)
            });
            match unlisted.find_map(Result::err) {
                None | Some(VmmError::HelperDied) => {}
                Some(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// The thread is about to end, and the kernel has released its locks.
    pub(super) fn drop_robust_list(&mut self, thread: ThreadId) -> Result<(), VmmError> {
        self.robust_lists.heads.remove(&thread);
        let Some(List { space, start, .. }) = self.robust_lists.ours.remove(&thread) else {
            return Ok(());
        };
        let unmapped = self.machine.memory(space)?.helper().require(
            ACTION,
            libc::SYS_munmap,
            &[start, LIST_LEN],
        );
        self.unless_lost(unmapped).map(drop)
    }
}
