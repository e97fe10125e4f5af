//! What the detectors have traced in each file.

mod allocator_code;
mod atomics;
mod file;

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use hindsight_abi::trace::Atomicity;
use hindsight_symbols::Search;
use hindsight_vmm::{Accesses, ObjectInfo, Replay, SpaceId, TracePlan, Tracing, UserAddr};
use rustc_hash::FxHashMap;

pub use self::file::FilePlan;
use crate::hooks::{Function, Hooks, Owner};
use crate::{Signature, ToolError};

/// The detectors to run.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Wanted {
    pub heap: bool,
    pub leaks: bool,
    pub races: bool,
    pub allocators: Vec<Signature>,
}

/// What is worked out once for each stored file.
pub(crate) struct PerFile<T>(RefCell<FxHashMap<PathBuf, Option<Rc<T>>>>);

impl<T> Default for PerFile<T> {
    fn default() -> Self {
        Self(RefCell::default())
    }
}

impl<T> PerFile<T> {
    pub fn get(
        &self,
        object: &ObjectInfo<'_>,
        make: impl FnOnce(&Path) -> Option<T>,
    ) -> Option<Rc<T>> {
        let (path, mut known) = (object.stored?, self.0.borrow_mut());
        match known.get(path) {
            Some(found) => found.clone(),
            None => known.entry(path.to_owned()).or_insert(make(path).map(Rc::new)).clone(),
        }
    }

    /// In no order.
    pub fn all(&self) -> Vec<Rc<T>> {
        self.0.borrow().values().flatten().cloned().collect()
    }
}

/// The object that a space has at `address`, and the offset there.
pub(crate) fn place_of(
    replay: &Replay,
    space: SpaceId,
    address: u64,
) -> Option<(ObjectInfo<'_>, u64)> {
    let region = replay.regions(space).ok()?.find(UserAddr(address))?;
    let (object, offset) = region.object()?;
    Some((replay.object(object).ok()?, offset + (address - region.range.start.0)))
}

pub struct Plan {
    pub(crate) wanted: Wanted,
    pub(crate) hooks: Hooks,
    pub(crate) files: PerFile<FilePlan>,
    search: Search,
}

/// Whose code an instruction is.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Zone {
    pub is_libc: bool,
    pub is_allocator: bool,
    pub is_loader: bool,
    /// It lies in a shared library that has a function which the user has named.
    pub is_custom_library: bool,
}

impl Plan {
    pub fn new(wanted: Wanted, search: Search) -> Result<Self, ToolError> {
        let hooks = Hooks::new(&wanted.allocators, wanted.races)?;
        Ok(Self { wanted, hooks, files: PerFile::default(), search })
    }

    pub(crate) fn file(&self, object: &ObjectInfo<'_>) -> Option<Rc<FilePlan>> {
        self.files.get(object, |path| {
            FilePlan::read(path, object.name, &self.hooks, &self.search, self.wanted.races)
        })
    }

    fn code_at(&self, place: Option<(ObjectInfo<'_>, u64)>) -> Option<(Rc<FilePlan>, u64)> {
        let (object, offset) = place?;
        let file = self.file(&object)?;
        file.layout.code_address(offset).map(|address| (file, address))
    }

    pub(crate) fn zone(&self, replay: &Replay, space: SpaceId, rip: u64) -> Zone {
        let code = self.code_at(place_of(replay, space, rip));
        code.map(|(file, address)| file.zone(address)).unwrap_or_default()
    }

    /// The name of the C library's or the allocator's function that starts at `rip`. Its symbol may be missing, or be that
    /// of a version for one processor.
    pub fn function_at(&self, replay: &Replay, space: SpaceId, rip: u64) -> Option<&str> {
        let (file, address) = self.code_at(place_of(replay, space, rip))?;
        let Function { name, owner, .. } = &self.hooks.0[usize::from(*file.hooks.get(&address)?)];
        (*owner != Owner::Custom && !name.starts_with("_Z")).then_some(name)
    }

    /// The functions that the user has named, and that no code which has run defines.
    pub fn missing_allocators(&self) -> Vec<&str> {
        let files = self.files.all();
        let is_found =
            |number| files.iter().any(|it| it.hooks.values().any(|&n| usize::from(n) == number));
        let custom = self.hooks.0.iter().enumerate().filter(|(_, it)| it.owner == Owner::Custom);
        custom.filter(|&(number, _)| !is_found(number)).map(|(_, it)| it.name.as_str()).collect()
    }
}

impl TracePlan for Plan {
    fn at(&self, place: Option<(ObjectInfo<'_>, u64)>) -> Tracing {
        let mut tracing = Tracing { calls: true, ..Tracing::default() };
        let mut zone = Zone::default();
        if let Some((file, address)) = self.code_at(place) {
            zone = file.zone(address);
            tracing.hook = file.hooks.get(&address).map(|&number| self.hooks.hook(number));
            tracing.stored_values = file.stores_results.iter().any(|it| it.contains(&address));
            tracing.atomicity = file.atomicity(address);
        }
        let is_trusted = zone.is_libc || zone.is_allocator || zone.is_loader;
        if is_trusted {
            tracing.atomicity = Atomicity::Library;
        }
        tracing.accesses = match self.wanted {
            // The loader's functions of strings have no symbols.
            _ if zone.is_allocator || zone.is_loader => Accesses::None,
            Wanted { races: true, .. } if !is_trusted => Accesses::All,
            Wanted { heap: true, .. } => Accesses::ThroughPointers,
            _ => Accesses::None,
        };
        tracing
    }
}
