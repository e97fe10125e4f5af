//! The aliases of a real process's shadows, and the routes to them: see [`hindsight_abi::relay`].
//!
//! Aliases lie among the guest's own addresses, far from where the kernel puts anything, and give way if the
//! guest maps something there.

use std::ops::Range;
use std::os::fd::AsFd;

use hindsight_abi::relay::MOST_ROUTES;
use hindsight_replay_log::{AddrRange, ObjectId, PAGE_SIZE, UserAddr};

use super::Memory;
use crate::error::{Invalid, VmmError};
use crate::helper::{Call, arg};
use crate::objects::Object;
use crate::regions::Region;

const ARENA: Range<u64> = 0x6800_0000_0000..0x7000_0000_0000;
/// How much one alias covers: the first if the host has the addresses, and else the second.
const SPANS: [u64; 2] = [64 << 30, 2 << 20];
const MOST_ALIASES: usize = 4096;

#[derive(Default)]
pub struct Aliases {
    /// The oldest first.
    all: Vec<Alias>,
    /// The latest first.
    routes: Vec<Route>,
}

/// Some of an object: the real memory, and right after that the shadow.
#[derive(Clone)]
struct Alias {
    object: ObjectId,
    offsets: Range<u64>,
    start: u64,
    is_writable: bool,
}

impl Alias {
    fn len(&self) -> u64 {
        self.offsets.end - self.offsets.start
    }

    fn range(&self) -> AddrRange {
        AddrRange::new(self.start, self.start + 2 * self.len())
    }
}

#[derive(Clone, Copy)]
pub struct Route {
    pub range: AddrRange,
    is_writable: bool,
    /// What must be added to an address to reach each alias.
    pub real: u64,
    pub shadow: u64,
}

impl Aliases {
    pub fn is_empty(&self) -> bool {
        self.all.is_empty()
    }

    pub fn ranges(&self) -> impl Iterator<Item = AddrRange> {
        self.all.iter().map(Alias::range)
    }

    /// Those of a child, which must ask for its own routes.
    pub fn fork(&self) -> Self {
        Self { all: self.all.clone(), routes: Vec::new() }
    }
}

impl Memory {
    pub fn alias_count(&self, object: ObjectId) -> usize {
        self.aliases.all.iter().filter(|it| it.object == object).count()
    }

    /// Lets relays reach the shadowed memory at `address`.
    pub fn route(&mut self, address: u64) -> Result<Route, VmmError> {
        if let Some(&route) =
            self.aliases.routes.iter().find(|it| it.range.contains(UserAddr(address)))
        {
            return Ok(route);
        }
        let unshadowed = || Invalid::Inaccessible(UserAddr(address));
        let region = self.regions.find(UserAddr(address)).ok_or_else(unshadowed)?;
        let (id, object, first) = self.shadow_of(&region).ok_or_else(unshadowed)?;
        let alias = self.alias(
            &region,
            (id, &object.clone()),
            first + (address - region.range.start.0),
            None,
        )?;
        let origin = region.range.start.0.wrapping_sub(first);
        let shown =
            alias.offsets.start.max(first)..alias.offsets.end.min(first + region.range.len());
        let real = alias.start.wrapping_sub(origin.wrapping_add(alias.offsets.start));
        let route = Route {
            range: AddrRange::new(origin.wrapping_add(shown.start), origin.wrapping_add(shown.end)),
            is_writable: region.protection.write,
            real,
            shadow: real.wrapping_add(alias.len()),
        };
        self.aliases.routes.truncate(MOST_ROUTES - 1);
        self.aliases.routes.insert(0, route);
        self.publish_routes();
        Ok(route)
    }

    /// A region is about to show a shadow. The host must get to refuse a writable mapping of the real memory now,
    /// and to count the attachment of a segment. `source` is a descriptor that the guest has of it.
    pub(super) fn prepare_alias(
        &mut self,
        region: &Region,
        object: &Object,
        source: Option<u64>,
    ) -> Result<(), VmmError> {
        let is_segment = object.real().is_some_and(|real| real.segment_id().is_some());
        match region.object().filter(|_| region.protection.write || is_segment) {
            Some((id, offset)) => self.alias(region, (id, object), offset, source).map(drop),
            None => Ok(()),
        }
    }

    /// One that holds `offset`, and suits the region.
    fn alias(
        &mut self,
        region: &Region,
        (id, object): (ObjectId, &Object),
        offset: u64,
        source: Option<u64>,
    ) -> Result<Alias, VmmError> {
        let is_writable = region.protection.write;
        let suits = |it: &&Alias| {
            it.object == id && it.offsets.contains(&offset) && it.is_writable >= is_writable
        };
        if let Some(alias) = self.aliases.all.iter().rfind(suits) {
            return Ok(alias.clone());
        }
        self.platform.admit_all(&self.helper)?;
        if self.aliases.all.len() >= MOST_ALIASES {
            let oldest = self.aliases.all[0].start;
            self.drop_aliases(|_, alias| alias.start == oldest)?;
        }
        let (real, (_, shown)) =
            object.real().zip(region.offsets()).ok_or(Invalid::NoObject(id))?;
        let segment = real.segment_id().map(|_| real.size()).transpose()?;
        let make = |span: u64| {
            let floor = offset - offset % span;
            let offsets =
                segment.map_or(shown.start.max(floor)..shown.end.min(floor + span), |len| 0..len);
            let start = self.free_addresses(2 * (offsets.end - offsets.start))?;
            let alias = Alias { object: id, offsets, start, is_writable };
            self.map_alias(&alias, object, source).map(|()| alias)
        };
        let alias = make(SPANS[0]).or_else(|_| make(SPANS[1]))?;
        self.aliases.all.push(alias.clone());
        Ok(alias)
    }

    fn free_addresses(&self, len: u64) -> Result<u64, VmmError> {
        let mut end = ARENA.end;
        loop {
            let found = self.regions.highest_free(AddrRange::new(ARENA.start, end), len, PAGE_SIZE);
            let start = found.ok_or_else(|| VmmError::Refused(rustix::io::Errno::NOMEM.into()))?.0;
            let others = self
                .aliases
                .all
                .iter()
                .filter(|it| it.range().overlaps(AddrRange::new(start, start + len)));
            match others.map(|it| it.start).min() {
                Some(lowest) => end = lowest,
                None => return Ok(start),
            }
        }
    }

    fn map_alias(
        &self,
        alias: &Alias,
        object: &Object,
        source: Option<u64>,
    ) -> Result<(), VmmError> {
        let (helper, real) = (&self.helper, object.real().ok_or(Invalid::NoObject(alias.object))?);
        let protection = libc::PROT_READ | if alias.is_writable { libc::PROT_WRITE } else { 0 };
        let flags = arg(libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_NORESERVE);
        let at = |start| {
            [start, alias.len(), arg(protection), flags, source.unwrap_or(0), alias.offsets.start]
        };
        let mapped = match (real.segment_id(), source) {
            (Some(id), _) => {
                let access = if alias.is_writable { 0 } else { libc::SHM_RDONLY };
                helper.batch(&[Call::new(
                    libc::SYS_shmat,
                    &[arg(id), alias.start, arg(access | libc::SHM_REMAP)],
                )])
            }
            (None, Some(_)) => helper.batch(&[Call::new(libc::SYS_mmap, &at(alias.start))]),
            (None, None) => {
                helper.apart(|| helper.map_file(real.get()?.as_fd(), &[at(alias.start)]))
            }
        };
        mapped?.map_err(VmmError::Refused)?;
        let shadow = helper.map_file(object.file()?.as_fd(), &[at(alias.start + alias.len())])?;
        if shadow.is_err() {
            self.unmap_alias(alias)?;
        }
        shadow.map(drop).map_err(VmmError::Refused)
    }

    fn unmap_alias(&self, alias: &Alias) -> Result<(), VmmError> {
        self.helper
            .require("unmap shared memory", libc::SYS_munmap, &[alias.start, 2 * alias.len()])
            .map(drop)
    }

    fn drop_aliases(
        &mut self,
        is_unwanted: impl Fn(&Self, &Alias) -> bool,
    ) -> Result<(), VmmError> {
        let (gone, kept): (Vec<_>, _) =
            std::mem::take(&mut self.aliases.all).into_iter().partition(|it| is_unwanted(self, it));
        self.aliases.all = kept;
        if !gone.is_empty() {
            self.withhold_all();
        }
        gone.iter().try_for_each(|alias| self.unmap_alias(alias))
    }

    /// Whether a relay would miss some of the shadowed memory in `range`.
    pub(super) fn is_withheld(&self, range: Range<u64>) -> bool {
        let is_routed = |part: AddrRange| {
            self.aliases.routes.iter().any(|route| route.range.intersection(part) == part)
        };
        !self.shadowed(range).iter().all(|part| is_routed(part.region.range))
    }

    pub fn has_routes(&self) -> bool {
        !self.aliases.routes.is_empty()
    }

    /// Makes the next access to the object leave the cache.
    pub fn withhold(&mut self, object: ObjectId) {
        Vec::from_iter(self.regions.of(object))
            .into_iter()
            .for_each(|it| self.drop_routes(it.range));
    }

    /// The same for every shadow.
    pub fn withhold_all(&mut self) {
        if self.has_routes() {
            self.drop_routes(crate::USER_RANGE);
        }
    }

    fn drop_routes(&mut self, range: AddrRange) {
        self.aliases.routes.retain(|route| !route.range.overlaps(range));
        self.publish_routes();
    }

    /// What is mapped in `range` is about to change.
    pub(super) fn make_way(&mut self, range: AddrRange) -> Result<(), VmmError> {
        if self.aliases.is_empty() {
            return Ok(());
        }
        self.drop_routes(range);
        self.drop_aliases(|_, alias| alias.range().overlaps(range))
    }

    /// Lets go of the real memory that no region shows any more.
    pub(super) fn drop_unused_aliases(&mut self) -> Result<(), VmmError> {
        self.drop_aliases(|memory, Alias { object, offsets, .. }| {
            let mut shown = memory.regions.of(*object).filter_map(|region| region.offsets());
            !shown.any(|(_, it)| it.start < offsets.end && offsets.start < it.end)
        })
    }

    pub(super) fn publish_routes(&self) {
        let mut routes = Vec::from_iter(&self.aliases.routes);
        routes.sort_by_key(|it| std::cmp::Reverse(it.range.len()));
        let routes = routes.into_iter().map(Some).chain(std::iter::repeat(None));
        for (words, route) in self.shared().settings().routes.iter().zip(routes) {
            let len = route.map_or(0, |it| it.range.len());
            words.len.set(len);
            words.word_offsets.set(len.saturating_sub(7));
            words.writable_len.set(if route.is_some_and(|it| it.is_writable) { len } else { 0 });
            if let Some(route) = route {
                words.start.set(route.range.start.0);
                words.real.set(route.real);
                words.shadow.set(route.shadow);
            }
        }
    }
}
