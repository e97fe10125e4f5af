//! The addresses at which blocks look for an [anchor](hindsight_abi::anchor), in every space.

use std::collections::BTreeMap;

use super::CodeCache;
use super::memory::CacheMemory;
use crate::block::AnchorTest;

#[derive(Default)]
pub(super) struct Anchors {
    /// Each with the number of spaces that look there.
    wanted: BTreeMap<u64, (AnchorTest, usize)>,
    /// What the blocks do. They may go on looking where nobody wants them to.
    translated: BTreeMap<u64, AnchorTest>,
}

impl Anchors {
    pub fn test_at(&self, rip: u64) -> Option<AnchorTest> {
        self.translated.get(&rip).copied()
    }

    /// Whether some blocks must be dropped before the next entry.
    pub fn are_stale(&self) -> bool {
        self.wanted.iter().any(|(&rip, &(test, _))| self.test_at(rip) != Some(test))
    }
}

impl<M: CacheMemory> CodeCache<M> {
    /// One more space looks for an anchor at `rip`.
    pub fn add_anchor(&mut self, rip: u64) {
        let test = self.anchors.test_at(rip).unwrap_or_default();
        self.anchors.wanted.entry(rip).or_insert((test, 0)).1 += 1;
    }

    pub fn remove_anchor(&mut self, rip: u64) {
        self.anchors.wanted.entry(rip).and_modify(|(_, users)| *users -= 1);
        self.anchors.wanted.retain(|_, (_, users)| *users != 0);
    }

    /// Any test is right for every space, so this changes only their speed.
    pub fn set_anchor_test(&mut self, rip: u64, test: AnchorTest) {
        self.anchors.wanted.entry(rip).and_modify(|wanted| wanted.0 = test);
    }

    /// Call while no other space runs.
    pub(super) fn update_anchors(&mut self) {
        if self.anchors.wanted.is_empty() && self.anchors.translated.is_empty() {
            return;
        }
        let wanted = self.anchors.wanted.iter().map(|(&rip, &(test, _))| (rip, test)).collect();
        let old = std::mem::replace(&mut self.anchors.translated, wanted);
        let new = &self.anchors.translated;
        let all = old.keys().chain(new.keys().filter(|rip| !old.contains_key(rip)));
        let changed = Vec::from_iter(all.filter(|rip| old.get(rip) != new.get(rip)).copied());
        changed.into_iter().for_each(|rip| self.retranslate(rip));
    }
}
