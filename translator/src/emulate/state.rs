//! Saving and restoring the vector state, always in its canonical form.

use super::{Abort, Emulation, Flow, GuestState, Raise};
use crate::operands::Access;
use crate::vector::{COMPACTED, LEGACY_AND_HEADER_LEN, LEGACY_LEN, VectorState, placed, word};

impl<G: GuestState> Emulation<'_, G> {
    pub(super) fn xgetbv(&mut self) -> Flow<(), G> {
        // Register 1 would show the in-use bits, and the virtual CPU does not offer it.
        if self.registers.rcx & 0xffff_ffff != 0 {
            return Err(Raise::GeneralProtection.into());
        }
        (self.registers.rax, self.registers.rdx) = (self.cpu.xcr0(), 0);
        Ok(())
    }

    pub(super) fn fxsave(&mut self) -> Flow<(), G> {
        let address = self.aligned(16)?;
        let mut area = self.read(address, LEGACY_LEN, Access::Write)?;
        self.vector_state()?.save_legacy(&mut area);
        self.write(address, &area)
    }

    pub(super) fn fxrstor(&mut self) -> Flow<(), G> {
        let area = self.read(self.aligned(16)?, LEGACY_LEN, Access::Read)?;
        self.restore(|state| state.restore_legacy(&area))
    }

    pub(super) fn xsave(&mut self, compacted: bool) -> Flow<(), G> {
        let (address, requested) = (self.aligned(64)?, self.requested());
        let mut area =
            self.read(address, extent(requested, requested, compacted), Access::Write)?;
        self.vector_state()?.save(&mut area, requested, compacted);
        self.write(address, &area)
    }

    pub(super) fn xrstor(&mut self) -> Flow<(), G> {
        let (address, requested) = (self.aligned(64)?, self.requested());
        let head = self.read(address, LEGACY_AND_HEADER_LEN, Access::Read)?;
        let (in_use, format) = (word(&head, LEGACY_LEN), word(&head, LEGACY_LEN + 8));
        let compacted = format & COMPACTED != 0;
        let present = if compacted { format } else { self.cpu.xcr0() };
        let area =
            self.read(address, extent(present, requested & in_use, compacted), Access::Read)?;
        self.restore(|state| state.restore(&area, requested))
    }

    fn requested(&self) -> u64 {
        self.registers.rax & self.cpu.xcr0()
    }

    fn aligned(&self, alignment: u64) -> Flow<u64, G> {
        let address = self.address(0);
        if address.is_multiple_of(alignment) {
            Ok(address)
        } else {
            Err(Raise::GeneralProtection.into())
        }
    }

    fn vector_state(&mut self) -> Flow<VectorState, G> {
        self.guest.vector_state().map_err(Abort::Machine)
    }

    fn restore(&mut self, load: impl FnOnce(&mut VectorState) -> bool) -> Flow<(), G> {
        let mut state = self.vector_state()?;
        if !load(&mut state) {
            return Err(Raise::GeneralProtection.into());
        }
        self.guest.set_vector_state(state);
        Ok(())
    }
}

/// Where the last of the `wanted` components ends, in an area that has room for those `present`.
fn extent(present: u64, wanted: u64, compacted: bool) -> usize {
    placed(present, compacted)
        .filter(|(component, _)| wanted >> component.number & 1 == 1)
        .last()
        .map_or(LEGACY_AND_HEADER_LEN, |(component, at)| at + component.len)
}
