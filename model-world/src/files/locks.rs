//! A file's whole-file locks and record locks. An owner is the number of an open file description.

use std::ops::Range;

use hindsight_kernel::Errno;
use hindsight_kernel::world::ErrnoResult;

#[derive(Default)]
pub struct Locks {
    whole: Vec<Held>,
    records: Vec<Held>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Held {
    owner: u64,
    /// An end of `u64::MAX` is the end of the file, however long that gets.
    pub range: Range<u64>,
    pub is_exclusive: bool,
}

fn find_conflict<'a>(locks: &'a [Held], wanted: &Held) -> Option<&'a Held> {
    locks.iter().find(|held| {
        held.owner != wanted.owner
            && (held.is_exclusive || wanted.is_exclusive)
            && held.range.start < wanted.range.end
            && wanted.range.start < held.range.end
    })
}

impl Locks {
    /// `None` unlocks. As on Linux, the old lock is lost even if the new one is refused.
    pub fn set_whole(&mut self, owner: u64, exclusive: Option<bool>) -> ErrnoResult<()> {
        self.whole.retain(|held| held.owner != owner);
        let Some(is_exclusive) = exclusive else { return Ok(()) };
        let wanted = Held { owner, range: 0..u64::MAX, is_exclusive };
        if find_conflict(&self.whole, &wanted).is_some() {
            return Err(Errno::EAGAIN);
        }
        self.whole.push(wanted);
        Ok(())
    }

    pub fn conflict(&self, owner: u64, range: Range<u64>, is_exclusive: bool) -> Option<&Held> {
        find_conflict(&self.records, &Held { owner, range, is_exclusive })
    }

    /// `None` unlocks.
    pub fn set_record(
        &mut self,
        owner: u64,
        mut range: Range<u64>,
        exclusive: Option<bool>,
    ) -> ErrnoResult<()> {
        if exclusive.is_some_and(|it| self.conflict(owner, range.clone(), it).is_some()) {
            return Err(Errno::EAGAIN);
        }
        let cut = range.clone();
        for held in std::mem::take(&mut self.records) {
            let Range { start, end } = held.range;
            if held.owner != owner || end < cut.start || cut.end < start {
                self.records.push(held);
            } else if Some(held.is_exclusive) == exclusive {
                range = range.start.min(start)..range.end.max(end);
            } else {
                let parts =
                    [start..cut.start, cut.end..end].into_iter().filter(|it| !it.is_empty());
                self.records.extend(parts.map(|range| Held { range, ..held }));
            }
        }
        self.records.extend(exclusive.map(|is_exclusive| Held { owner, range, is_exclusive }));
        Ok(())
    }

    pub fn release(&mut self, owner: u64) {
        self.whole.retain(|held| held.owner != owner);
        self.records.retain(|held| held.owner != owner);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn record_locks_split_and_merge() {
        let mut locks = Locks::default();
        let seen =
            |locks: &Locks, at: u64| Some(locks.conflict(2, at..at + 1, true)?.range.clone());
        locks.set_record(1, 0..10, Some(true)).unwrap();
        locks.set_record(1, 4..6, None).unwrap();
        assert_eq!([3, 4, 6].map(|at| seen(&locks, at)), [Some(0..4), None, Some(6..10)]);
        assert_eq!(locks.set_record(2, 5..7, Some(false)), Err(Errno::EAGAIN));
        locks.set_record(1, 4..6, Some(true)).unwrap();
        assert_eq!(seen(&locks, 0), Some(0..10));
        locks.release(1);
        assert_eq!(seen(&locks, 0), None);
    }
}
