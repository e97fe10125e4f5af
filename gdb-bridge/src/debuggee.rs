//! What the bridge reads of a replay, in the forms that it needs.

use std::path::PathBuf;

use hindsight_timeline::ReplaySession;
use hindsight_vmm::{Backing, ObjectId, Region, SpaceId, UserAddr};

/// A memory object, such as a mapped file.
#[derive(Clone, Debug)]
pub(crate) struct Object {
    pub id: ObjectId,
    pub name: Vec<u8>,
    /// The recording's copy.
    pub stored: Option<PathBuf>,
}

#[derive(Clone, Debug)]
pub(crate) struct Mapped {
    pub region: Region,
    /// What the region shows, and from which offset.
    pub source: Option<(Object, u64)>,
}

#[derive(Clone, Debug)]
pub(crate) struct Executable {
    pub object: Object,
    pub auxv: Vec<(u64, u64)>,
}

pub(crate) trait Debuggee {
    /// Fills all of `buf`, or returns false.
    fn read_all(&mut self, space: SpaceId, addr: u64, buf: &mut [u8]) -> bool;
    fn mappings(&self, space: SpaceId) -> Vec<Mapped>;
    fn executable(&self, space: SpaceId) -> Option<Executable>;
}

impl Debuggee for ReplaySession {
    fn read_all(&mut self, space: SpaceId, addr: u64, buf: &mut [u8]) -> bool {
        self.read(space, UserAddr(addr), buf).is_ok_and(|len| len == buf.len())
    }

    fn mappings(&self, space: SpaceId) -> Vec<Mapped> {
        let source = |backing| match backing {
            Backing::Anonymous => None,
            Backing::Private { object, offset } | Backing::Shared { object, offset } => {
                Some((describe(self, object)?, offset))
            }
        };
        let Ok(regions) = self.regions(space) else { return Vec::new() };
        regions.iter().map(|region| Mapped { region, source: source(region.backing) }).collect()
    }

    fn executable(&self, space: SpaceId) -> Option<Executable> {
        let program = self.program(space)?;
        Some(Executable { object: describe(self, program.object)?, auxv: program.auxv.clone() })
    }
}

fn describe(replay: &ReplaySession, id: ObjectId) -> Option<Object> {
    let info = replay.object(id).ok()?;
    Some(Object { id, name: info.name.to_vec(), stored: info.stored.map(PathBuf::from) })
}
