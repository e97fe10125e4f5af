//! Reading and writing a space's memory from the VMM, each time by the quickest way that is safe.

use std::cell::Cell;

use hindsight_replay_log::{AddrRange, Backing, PAGE_SIZE, UserAddr};
use hindsight_translator::Access;

use super::Memory;
use crate::error::{Invalid, VmmError};
use crate::helper::arg;
use crate::index;
use crate::objects::{Object, Objects};

/// A few pages of private file mappings that have been read, and so do not lie past the file's end.
#[derive(Default)]
pub struct ReadPages([Cell<u64>; 8]);

impl ReadPages {
    fn slot(&self, page: u64) -> &Cell<u64> {
        &self.0[index(page / PAGE_SIZE) % self.0.len()]
    }
}

impl Memory {
    /// Reads up to the first byte that the guest could not read.
    pub fn read(&self, addr: UserAddr, bytes: &mut [u8]) -> Result<usize, VmmError> {
        let len = index(self.regions.accessible(addr, bytes.len() as u64, Access::Read));
        let (bytes, offset) = (&mut bytes[..len], index(addr.0 % PAGE_SIZE));
        if !self.shadowed(addr.0..addr.0 + len as u64).is_empty() {
            return self.read_with_shadows(addr, bytes);
        }
        let page = addr.0 - addr.0 % PAGE_SIZE;
        if let Some(code) = self.code_pages.get(&page).and_then(|it| it.get(offset..offset + len)) {
            bytes.copy_from_slice(code);
            return Ok(len);
        }
        let backing = self.reachable_backing(addr, len);
        let is_in_file = matches!(backing, Some(Backing::Private { .. })) && !self.files_may_shrink;
        let was_read = self.read_pages.slot(page).get() == page && offset + len <= crate::PAGE;
        let cannot_fault = backing == Some(Backing::Anonymous) || is_in_file && was_read;
        if self.read_deferred(addr.0, bytes)?
            || cannot_fault && self.helper.read_quickly(addr.0, bytes)?
        {
            return Ok(len);
        }
        let done = self.helper.read(addr.0, bytes)?;
        if is_in_file && done > 0 {
            self.read_pages.slot(page).set(page);
        }
        Ok(done)
    }

    /// Writes up to the first byte that the guest could not write.
    pub fn write(&mut self, addr: UserAddr, bytes: &[u8]) -> Result<usize, VmmError> {
        let len = index(self.regions.accessible(addr, bytes.len() as u64, Access::Write));
        if !self.shadowed(addr.0..addr.0 + len as u64).is_empty() {
            return self.write_with_shadows(addr, &bytes[..len]);
        }
        self.unguard(AddrRange::new(addr.0, addr.0 + len as u64))?;
        let cannot_fault = self.reachable_backing(addr, len) == Some(Backing::Anonymous);
        if cannot_fault && self.helper.write_soon(addr.0, &bytes[..len]) {
            return Ok(len);
        }
        self.helper.write(addr.0, &bytes[..len])
    }

    /// The same, but quicker for a program's own data.
    pub fn write_with(
        &mut self,
        objects: &Objects,
        addr: UserAddr,
        bytes: &[u8],
    ) -> Result<usize, VmmError> {
        let range = AddrRange::new(addr.0, addr.0.saturating_add(bytes.len() as u64));
        let is_stored = |object| objects.get(object).is_ok_and(Object::is_fixed);
        let backing = self.reachable_backing(addr, bytes.len());
        match matches!(backing, Some(Backing::Private { object, .. }) if is_stored(object))
            && self.reach(objects, addr.0, range.len(), Access::Write) == range.len()
            && !self.unguard(range)?
            && self.helper.write_soon(addr.0, bytes)
        {
            true => Ok(bytes.len()),
            false => self.write(addr, bytes),
        }
    }

    /// As [`Self::write`], for `bytes` that the helper has at `source`, and keeps there until its next command.
    pub fn write_from(
        &mut self,
        addr: UserAddr,
        source: u64,
        bytes: &[u8],
    ) -> Result<usize, VmmError> {
        let range = AddrRange::new(addr.0, addr.0.saturating_add(bytes.len() as u64));
        let is_plain = self.regions.accessible(addr, range.len(), Access::Write) == range.len()
            && self.reachable_backing(addr, bytes.len()) == Some(Backing::Anonymous);
        // The next command may be taken up in a VM, which does not have the source.
        match is_plain
            && !self.helper.has_vm()
            && !self.unguard(range)?
            && self.helper.copy_soon(addr.0, source, bytes.len())
        {
            true => Ok(bytes.len()),
            false => self.write(addr, bytes),
        }
    }

    /// Lets the host reach all of `range` that the guest can, for a call that it is about to make.
    pub fn expose(&mut self, range: AddrRange, access: Access) -> Result<(), VmmError> {
        if access == Access::Write {
            self.unguard(range)?;
        }
        self.expose_code(range)?;
        self.helper.grow_stack(range.start.0..range.end.0).map(drop)
    }

    /// That of the one region that holds the bytes, if the platform lets the runtime reach them.
    fn reachable_backing(&self, addr: UserAddr, len: usize) -> Option<Backing> {
        let last = addr.0.checked_add((len as u64).checked_sub(1)?)?;
        let region = self.regions.find(addr).filter(|region| last < region.range.end.0)?;
        let is_admitted = self.platform.has_admitted(addr.0) && self.platform.has_admitted(last);
        is_admitted.then_some(region.backing)
    }

    pub fn read_exact(&self, addr: UserAddr, bytes: &mut [u8]) -> Result<(), VmmError> {
        whole(addr, self.read(addr, bytes)?, bytes.len())
    }

    pub fn write_all(&mut self, addr: UserAddr, bytes: &[u8]) -> Result<(), VmmError> {
        whole(addr, self.write(addr, bytes)?, bytes.len())
    }

    /// Reads whole pages of one region, even if the guest may not.
    pub fn read_protected(&self, start: u64, bytes: &mut [u8]) -> Result<(), VmmError> {
        let (hidden, len) =
            (self.regions.accessible(UserAddr(start), 1, Access::Read) == 0, bytes.len() as u64);
        let protect = |protection: i32| match hidden {
            true => self.helper.require(
                "read protected memory",
                libc::SYS_mprotect,
                &[start, len, arg(protection)],
            ),
            false => Ok(0),
        };
        protect(libc::PROT_READ)?;
        let done = self.helper.read(start, bytes)?;
        protect(libc::PROT_NONE)?;
        whole(UserAddr(start), done, bytes.len())
    }

    /// How many of the `len` bytes from `address` the guest can access without a fault.
    pub fn reach(&self, objects: &Objects, address: u64, len: u64, access: Access) -> u64 {
        let allowed = self.regions.accessible(UserAddr(address), len, access);
        let past_end =
            self.regions.within(AddrRange::new(address, address + allowed)).find_map(|region| {
                let (object, offset) = region.object()?;
                let left = objects.get(object).ok()?.end().saturating_sub(offset);
                (left < region.range.len()).then(|| region.range.start.0 + left)
            });
        past_end.map_or(allowed, |end| end - address)
    }
}

pub fn whole(addr: UserAddr, done: usize, len: usize) -> Result<(), VmmError> {
    if done == len {
        Ok(())
    } else {
        Err(Invalid::Inaccessible(UserAddr(addr.0 + done as u64)).into())
    }
}
