//! Which block a bad address has to do with. It is asked once for each stack, so it may look at every block.

use super::{Block, Heap, Known, MOST_BATCHES};
use crate::finding::{Access, Accessor, Finding, Problem, Role, bytes};
use crate::hooks::Family;

/// An address this near a live block is taken to have come from it, even if a freed one was there before.
const NEAR: u64 = 32;

impl Known {
    fn distance(&self, address: u64) -> u64 {
        self.start.saturating_sub(address).max(address.saturating_sub(self.range().end))
    }

    fn place_of(&self, address: u64) -> String {
        let block = format!(
            "a {}block of {}",
            if self.freed == 0 { "" } else { "freed " },
            bytes(self.len)
        );
        match address.checked_sub(self.start) {
            None => format!("{} before {block}", bytes(self.start - address)),
            Some(offset) if offset >= self.len => {
                format!("{} after {block}", bytes(offset - self.len))
            }
            Some(offset) => format!("{} into {block}", bytes(offset)),
        }
    }

    fn related(&self) -> Vec<(Role, u64)> {
        let all = [(Role::Freed, self.freed), (Role::Allocated, self.allocated)];
        all.into_iter().filter(|&(_, record)| record != 0).collect()
    }
}

fn finding(
    problem: Problem,
    record: u64,
    accessor: Accessor,
    message: String,
    block: Option<Known>,
) -> Finding {
    let related = block.map(|block| block.related()).unwrap_or_default();
    Finding { problem, record, accessor, message, related, count: 1 }
}

impl Heap {
    /// `bad` is the first byte of the access that it should not have touched.
    pub fn explain_access(&self, access: &Access<'_>, bad: u64) -> Finding {
        let block = self.culprit(access.address, bad);
        let is_forgotten = block.is_none() && self.freed.len() == MOST_BATCHES;
        let is_freed = block.is_some_and(|it| it.freed != 0 && it.range().contains(&bad));
        let place = match block {
            Some(block) if block.range().contains(&access.address) && !is_freed => {
                let excess = access.address.saturating_add(access.len) - block.range().end;
                format!("which ends {} after a block of {}", bytes(excess), bytes(block.len))
            }
            Some(block) => block.place_of(bad),
            None if is_forgotten => "in memory that was freed over a million blocks ago".to_owned(),
            None => "in the heap, but near no block".to_owned(),
        };
        let problem =
            if is_freed || is_forgotten { Problem::UseAfterFree } else { Problem::HeapOverflow };
        finding(
            problem,
            access.record,
            access.accessor(),
            format!("{}, {place}", access.text()),
            block,
        )
    }

    fn culprit(&self, start: u64, bad: u64) -> Option<Known> {
        if let Some(piece) = self.pools.known_around(start).or(self.pools.known_around(bad)) {
            return Some(piece);
        }
        // Of two that are as near, it is likelier to have run off the end of the first.
        let nearest = self.live_blocks().min_by_key(|it| (it.distance(start), it.start));
        if nearest.is_some_and(|it| it.range().contains(&start)) {
            return nearest;
        }
        let near = nearest.filter(|it| it.distance(bad) <= NEAR);
        match self.freed_blocks().find(|it| it.range().contains(&bad)) {
            // It has shrunk in place.
            Some(freed)
                if let Some(same) = self
                    .live_blocks()
                    .find(|it| it.allocated == freed.freed && it.start == freed.start) =>
            {
                Some(same)
            }
            Some(freed)
                if near.is_some_and(|it| {
                    it.allocated > freed.freed && it.distance(freed.start) <= freed.len
                }) =>
            {
                near
            }
            Some(freed) => Some(freed),
            None => near
                .or_else(|| self.freed_blocks().find(|it| it.distance(bad) <= NEAR))
                .or(nearest.filter(|it| it.distance(bad) <= 4096)),
        }
    }

    /// No live block starts at `address`.
    pub fn explain_free(&self, address: u64, record: u64) -> Finding {
        let block = (self.pools.known_around(address))
            .or_else(|| self.live_blocks().find(|it| it.range().contains(&address)))
            .or_else(|| self.freed_blocks().find(|it| it.start == address))
            .or_else(|| self.freed_blocks().find(|it| it.range().contains(&address)));
        let message = match block {
            Some(block) if block.start == address => {
                format!("double free of a block of {} at {address:#x}", bytes(block.len))
            }
            Some(block) => format!("free of {address:#x}, which is {}", block.place_of(address)),
            None => format!("free of {address:#x}, which is no block"),
        };
        finding(Problem::InvalidFree, record, Accessor::Function, message, block)
    }

    pub fn explain_mismatch(start: u64, block: Block, family: Family, record: u64) -> Finding {
        let names = |family| match family {
            Family::Malloc => ("malloc", "free"),
            Family::New => ("new", "delete"),
            Family::NewArray => ("new[]", "delete[]"),
        };
        let ((made_by, _), (_, freed_by)) = (names(block.family), names(family));
        let message = format!(
            "mismatched {freed_by} of a block of {} at {start:#x}, which came from {made_by}",
            bytes(block.len)
        );
        let known = Known { start, len: block.len, allocated: block.allocated, freed: 0 };
        finding(Problem::InvalidFree, record, Accessor::Function, message, Some(known))
    }
}
