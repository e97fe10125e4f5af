//! A mapping that is in the table, and not yet in the helper.
//!
//! A web server maps a file, passes it to `writev` and unmaps it, and never touches it itself. So the
//! latest small, read-only view of a shared file is made only if the guest faults, or anything else
//! needs the helper's mappings to be whole. Until then the VMM reads the file.

use std::cell::RefCell;
use std::os::fd::AsFd;

use hindsight_replay_log::{AddrRange, Backing, Protection};

use super::Memory;
use super::memory::FEW_REGIONS;
use crate::error::{Doing, VmmError};
use crate::helper::arg;
use crate::objects::Object;
use crate::regions::Region;

const LONGEST: u64 = 1 << 20;

/// The addresses, the object, and the offset in that.
#[derive(Default)]
pub struct Deferred(RefCell<Option<(AddrRange, Object, u64)>>);

impl Memory {
    /// Says whether it has put off the mapping. The host has allowed one like it, so it will not refuse.
    pub(super) fn defer(&mut self, region: &Region, object: &Object) -> Result<bool, VmmError> {
        let Region { range, protection, backing: Backing::Shared { offset, .. } } = *region else {
            return Ok(false);
        };
        let is_small_view = protection == Protection::READ && range.len() <= LONGEST;
        let is_safe = object.was_mapped.get() && self.regions.count() < FEW_REGIONS;
        // The host must find a real process's other mappings when it makes a call.
        let is_needed = self.helper.is_real() && !object.is_shadow();
        if !is_small_view || !is_safe || !self.regions.is_free(range) || is_needed {
            return Ok(false);
        }
        self.make_deferred()?;
        self.make_way(range)?;
        self.deferred.0.replace(Some((range, object.clone(), offset)));
        Ok(true)
    }

    /// Says whether there was one.
    pub(super) fn make_deferred(&self) -> Result<bool, VmmError> {
        let Some((range, object, offset)) = self.deferred.0.take() else { return Ok(false) };
        let flags = libc::MAP_SHARED | libc::MAP_FIXED;
        let protection = if object.is_shadow() { libc::PROT_NONE } else { libc::PROT_READ };
        let arguments = [range.start.0, range.len(), arg(protection), arg(flags), 0, offset];
        let mapped = self.helper.map_file(object.file()?.as_fd(), &[arguments])?;
        mapped.map(|_| true).doing("map a shared file")
    }

    /// Says whether `range` was exactly the deferred mapping, which is then never made.
    pub(super) fn cancel_deferred(&mut self, range: AddrRange) -> bool {
        self.deferred.0.get_mut().take_if(|(deferred, ..)| *deferred == range).is_some()
    }

    /// Says whether it has read it all from the file. If not, the helper has what lies there.
    pub(super) fn read_deferred(&self, address: u64, bytes: &mut [u8]) -> Result<bool, VmmError> {
        let wanted = AddrRange::new(address, address + bytes.len() as u64);
        match &*self.deferred.0.borrow() {
            Some((range, object, offset)) if range.overlaps(wanted) => {
                let start = offset.wrapping_add(address.wrapping_sub(range.start.0));
                if range.intersection(wanted) == wanted && object.read(start, bytes)? == bytes.len()
                {
                    return Ok(true);
                }
            }
            _ => return Ok(false),
        }
        self.make_deferred().map(|_| false)
    }
}
