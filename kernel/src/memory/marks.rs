//! Changing mappings, with their [`Marks`] kept in step.

use super::Marks;
use hindsight_vmm::{AddrRange, Backing, Protection, Recorder, SpaceId, UserAddr, VmmError};

use crate::task::Task;

impl Task<'_> {
    /// The marked parts of the range.
    pub fn marks(&self, range: AddrRange) -> Vec<(AddrRange, Marks)> {
        let (start, end) = (range.start.0, range.end.0);
        let all = self.kernel.spaces.get(self.space).map(|space| &space.marks);
        let parts = all.into_iter().flat_map(|all| all.overlapping(start..end));
        parts
            .map(|(it, &marks)| (AddrRange::new(it.start.max(start), it.end.min(end)), marks))
            .collect()
    }

    pub fn marks_at(&self, addr: UserAddr) -> Marks {
        let space = self.kernel.spaces.get(self.space);
        space.and_then(|space| space.marks.get(&addr.0)).copied().unwrap_or_default()
    }

    /// Where the first locked page of the range is.
    pub fn first_locked(&self, range: AddrRange) -> Option<UserAddr> {
        let mut marked = self.marks(range).into_iter();
        marked.find(|(part, marks)| marks.locked && !part.is_empty()).map(|(part, _)| part.start)
    }

    /// Changes the marks of what is mapped in the range.
    pub fn mark(&mut self, range: AddrRange, change: impl Fn(&mut Marks)) {
        let regions = self.regions().into_iter().flat_map(|regions| regions.within(range));
        let mapped = regions.map(|region| (region.range, Marks::default()));
        for (part, mut marks) in mapped.chain(self.marks(range)).collect::<Vec<_>>() {
            change(&mut marks);
            self.set_marks(part, marks);
        }
    }

    pub fn set_marks(&mut self, range: AddrRange, marks: Marks) {
        let all = &mut self.address_space().marks;
        match range.start.0..range.end.0 {
            range if range.is_empty() => {}
            range if marks == Marks::default() => all.remove(range),
            range => all.insert(range, marks),
        }
    }

    /// Replaces what was there, and its marks.
    pub fn map(
        &mut self,
        range: AddrRange,
        protection: Protection,
        backing: Backing,
    ) -> Result<(), VmmError> {
        self.replace(range, |machine, space| machine.map(space, range, protection, backing))?;
        if self.process().attributes.no_huge_pages && backing == Backing::Anonymous {
            self.kernel.machine.advise_huge_pages(self.space, range, false)?;
        }
        let locked = self.address_space().locks_new_mappings;
        self.set_marks(range, Marks { locked, ..Marks::default() });
        Ok(())
    }

    pub fn unmap(&mut self, range: AddrRange) -> Result<(), VmmError> {
        self.replace(range, |machine, space| machine.unmap(space, range))
    }

    /// Both ranges are left without marks.
    pub fn move_mapping(&mut self, from: AddrRange, to: AddrRange) -> Result<(), VmmError> {
        self.replace(to, |machine, space| machine.move_mapping(space, from, to.start))?;
        self.set_marks(from, Marks::default());
        Ok(())
    }

    fn replace(
        &mut self,
        range: AddrRange,
        change: impl FnOnce(&mut Recorder, SpaceId) -> Result<(), VmmError>,
    ) -> Result<(), VmmError> {
        change(&mut self.kernel.machine, self.space)?;
        self.set_marks(range, Marks::default());
        self.kernel.mapped_files().release_unmapped_files()
    }

    /// Passes `MADV_HUGEPAGE` or `MADV_NOHUGEPAGE` on to the host, which does the paging.
    pub fn advise_huge_pages(&mut self, range: AddrRange, wanted: bool) -> Result<(), VmmError> {
        let wanted = wanted && !self.process().attributes.no_huge_pages;
        self.mark(range, |marks| marks.huge_pages = Some(wanted));
        self.kernel.machine.advise_huge_pages(self.space, range, wanted)
    }
}
