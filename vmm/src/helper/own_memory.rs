//! What a helper maps in the reserved range: only what is in use, with no more access than it needs.
//!
//! So a wild access of the guest's faults nearly everywhere in the range, and little counts against
//! a limit on the address space.

use std::cell::Cell;
use std::io;
use std::ops::Range;

use hindsight_abi::control::SHARED_FD;
use hindsight_abi::layout::{
    BODY_DATA, CACHE, CACHE_AREAS, CONDITIONS, CONDITIONS_SOURCE, RESERVED, RING, SHARED,
    WATCH_DATA,
};
use rustix::process::{Resource, getrlimit};

use super::{Helper, arg};
use crate::error::{Doing, VmmError};

const ACTION: &str = "map the code cache and its data";
const SHARED_FIXED: u64 = (libc::MAP_SHARED | libc::MAP_FIXED) as u64;
/// The areas of the cache are mapped in multiples of this.
const CACHE_STEP: u64 = 256 << 10;
/// Under a limit on the address space, this much is held back from the guest, with no access. It
/// is given up as our own mappings need it, so a guest that has taken all it can get still runs.
const SPARE: Range<u64> = RESERVED.start + (1 << 30)..RESERVED.start + (1 << 30) + (16 << 20);

/// What a fork inherits.
#[derive(Clone, Copy, Default)]
pub struct Inherited {
    /// How much of each of the [`CACHE_AREAS`] is mapped.
    cache_lens: [u64; 3],
    cache_protection: i32,
    spare_len: u64,
}

#[derive(Default)]
pub struct OwnMemory {
    inherited: Cell<Inherited>,
    has_body_data: Cell<bool>,
    has_watch_data: Cell<bool>,
    has_ring: Cell<bool>,
    has_conditions: Cell<bool>,
}

impl OwnMemory {
    pub fn fork(&self) -> Self {
        Self { inherited: self.inherited.clone(), ..Self::default() }
    }

    fn update(&self, change: impl FnOnce(&mut Inherited)) {
        let mut inherited = self.inherited.get();
        change(&mut inherited);
        self.inherited.set(inherited);
    }
}

impl Helper {
    /// The guest's own soft limit on its address space is its kernel's to enforce.
    pub(super) fn prepare_for_limit(&self) -> Result<(), VmmError> {
        let limit = getrlimit(Resource::As);
        if limit.current != limit.maximum {
            let new = [limit.maximum.unwrap_or(u64::MAX); 2].map(u64::to_le_bytes);
            let new = self.scratch(0, new.as_flattened());
            self.require(ACTION, libc::SYS_setrlimit, &[libc::RLIMIT_AS.into(), new])?;
        }
        if limit.maximum.is_some() {
            let flags = arg(libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED);
            let len = SPARE.end - SPARE.start;
            self.require(ACTION, libc::SYS_mmap, &[SPARE.start, len, 0, flags, u64::MAX, 0])?;
            self.own.update(|own| own.spare_len = len);
        }
        Ok(())
    }

    /// Maps the start of each area of the cache. A forked helper has them already.
    pub fn map_cache(&self, protection: i32) -> Result<(), VmmError> {
        let areas = CACHE_AREAS.map(|start| {
            [start, CACHE_STEP, arg(protection), SHARED_FIXED, 0, start - CACHE.start]
        });
        self.map_file(self.pool.cache.file(), &areas)?.doing(ACTION)?;
        self.own.update(|own| {
            (own.cache_lens, own.cache_protection) = ([CACHE_STEP; 3], protection);
        });
        Ok(())
    }

    /// Extends the mapping of each area of the cache to its end in `ends`. Says whether any has grown.
    pub fn extend_cache(&self, ends: [u64; 3]) -> Result<bool, VmmError> {
        let lens = self.own.inherited.get().cache_lens;
        for (area, (start, len)) in CACHE_AREAS.into_iter().zip(lens).enumerate() {
            if ends[area] > start + len {
                let wanted = (ends[area] - start).next_multiple_of(CACHE_STEP);
                let arguments = [start, len, wanted, 0];
                match self.pool.is_memory_unlimited {
                    true => {
                        self.change_soon(libc::SYS_mremap, &arguments)?.map(drop).doing(ACTION)?
                    }
                    false => self.take_room(ACTION, wanted - len, || {
                        self.plain_syscall(libc::SYS_mremap, &arguments)
                    })?,
                }
                self.own.update(|own| own.cache_lens[area] = wanted);
            }
        }
        let now = self.own.inherited.get().cache_lens;
        self.shared().settings().directory_end.update(CACHE_AREAS[0] + now[0]);
        Ok(now != lens)
    }

    pub fn protect_cache(&self, protection: i32) -> Result<(), VmmError> {
        let Inherited { cache_lens, cache_protection, .. } = self.own.inherited.get();
        if protection != cache_protection {
            for (start, len) in CACHE_AREAS.into_iter().zip(cache_lens) {
                self.require(ACTION, libc::SYS_mprotect, &[start, len, arg(protection)])?;
            }
            self.own.update(|own| own.cache_protection = protection);
        }
        Ok(())
    }

    /// The body of an assertion may be about to run.
    pub fn map_body_data(&self) -> Result<(), VmmError> {
        self.map_once(&self.own.has_body_data, BODY_DATA, libc::PROT_READ | libc::PROT_WRITE)
    }

    /// Code that tests its accesses may be about to run.
    pub fn map_watch_data(&self) -> Result<(), VmmError> {
        self.map_once(&self.own.has_watch_data, WATCH_DATA, libc::PROT_READ)
    }

    /// Calls may be about to be replayed from the ring.
    pub fn map_ring(&self) -> Result<(), VmmError> {
        self.map_once(&self.own.has_ring, RING, libc::PROT_READ)
    }

    /// The condition of a breakpoint may be about to be evaluated.
    pub fn map_conditions(&self) -> Result<(), VmmError> {
        if !self.own.has_conditions.get() {
            let protection = libc::PROT_READ | libc::PROT_EXEC;
            self.map_shared_at(CONDITIONS.start, CONDITIONS_SOURCE, protection)?;
            self.own.has_conditions.set(true);
        }
        Ok(())
    }

    fn map_once(
        &self,
        is_mapped: &Cell<bool>,
        range: Range<u64>,
        protection: i32,
    ) -> Result<(), VmmError> {
        if !is_mapped.get() {
            self.map_shared(range, protection)?;
            is_mapped.set(true);
        }
        Ok(())
    }

    /// Maps more of its own shared memory.
    pub fn map_shared(&self, range: Range<u64>, protection: i32) -> Result<(), VmmError> {
        self.map_shared_at(range.start, range, protection)
    }

    fn map_shared_at(
        &self,
        address: u64,
        range: Range<u64>,
        protection: i32,
    ) -> Result<(), VmmError> {
        let (len, offset) = (range.end - range.start, range.start - SHARED.start);
        let arguments = [address, len, arg(protection), SHARED_FIXED, SHARED_FD, offset];
        self.take_room(ACTION, len, || match self.is_real() {
            true => self.map_file(self.shared().file(), &[arguments]),
            false => self.plain_syscall(libc::SYS_mmap, &arguments),
        })
    }

    /// Makes a call that maps `len` more bytes, and that cannot be refused to the guest.
    pub(super) fn take_room(
        &self,
        action: &'static str,
        len: u64,
        map: impl Fn() -> Result<io::Result<u64>, VmmError>,
    ) -> Result<(), VmmError> {
        let spare_len = self.own.inherited.get().spare_len;
        let mut result = map()?;
        if result.is_err() && len <= spare_len {
            let given_up = [SPARE.start + spare_len - len, len];
            self.require(action, libc::SYS_munmap, &given_up)?;
            self.own.update(|own| own.spare_len -= len);
            result = map()?;
        }
        result.map(drop).doing(action)
    }
}
