//! Reading ahead in the trace, so that the cache misses of a large heap's tables overlap.

use hindsight_abi::trace::{Kind, Record};

use crate::heap::Heap;
use crate::hooks::Meaning;
use crate::index;
use crate::plan::Plan;

/// What so many records need is still in the first cache and its TLB when their turn comes.
const PART: usize = 512;

/// The records in short parts, each of whole groups.
pub fn parts(mut records: &[[u64; 2]]) -> impl Iterator<Item = &[[u64; 2]]> {
    std::iter::from_fn(move || {
        let rest = records.iter().skip(PART).take_while(|&&it| Record(it).continues()).count();
        let part = records.split_off(..records.len().min(PART + rest))?;
        Some(part).filter(|part| !part.is_empty())
    })
}

/// Looks at the blocks that these records give back to an allocator.
pub fn warm(heap: &Heap, plan: &Plan, records: &[[u64; 2]]) {
    let entries = (0..).zip(records).filter(|(_, it)| Record(**it).kind() == Kind::Enter);
    let freed = entries.filter_map(|(at, &entry): (usize, _)| {
        match &plan.hooks.0.get(index(Record(entry).detail()))?.meaning {
            Meaning::Allocator(signature, _) => records.get(at + 1 + signature.block?),
            _ => None,
        }
    });
    // With no branch that is hard to predict between them, many are under way at once.
    let starts: Vec<u64> = freed.map(|&it| Record(it).value()).collect();
    starts.into_iter().for_each(|start| heap.warm(start));
}
