//! All the units of the cache, by number and by image.

use std::ops::{Index, IndexMut};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::unit::{Unit, UnitId};
use crate::block::Probe;
use crate::guest::Image;

/// A number is used again only after [`Self::clear`].
#[derive(Default, Serialize, Deserialize)]
pub struct Units {
    units: Vec<Unit>,
    by_image: FxHashMap<(Image, Probe), UnitId>,
}

impl Units {
    pub fn iter(&self) -> impl Iterator<Item = &Unit> {
        self.units.iter()
    }

    pub fn contains(&self, id: UnitId) -> bool {
        usize::from(id.0) < self.units.len()
    }

    pub fn is_empty(&self) -> bool {
        self.units.is_empty()
    }

    /// Whether it lacks room for an image's unit and a private one, which one entry may both need.
    pub fn is_full(&self) -> bool {
        self.units.len() + 2 > UnitId::COUNT
    }

    pub fn clear(&mut self) {
        self.units.clear();
        self.by_image.clear();
    }

    /// Finds or adds the unit of an image.
    pub fn for_image(&mut self, image: Image, probe: Probe) -> UnitId {
        let range = image.range.clone();
        let add = || add(&mut self.units, Unit::new(Some(range), probe));
        *self.by_image.entry((image, probe)).or_insert_with(add)
    }

    pub fn rename_content(&mut self, old: [u8; 32], content: [u8; 32]) {
        let found = Vec::from_iter(self.by_image.extract_if(|(image, _), _| image.content == old));
        for ((image, probe), id) in found {
            self.by_image.entry((Image { content, ..image }, probe)).or_insert(id);
        }
    }

    pub fn add_private(&mut self, probe: Probe) -> UnitId {
        add(&mut self.units, Unit::new(None, probe))
    }

    /// Has [`Self::for_image`] start anew with each image whose unit `is_unfit`.
    pub fn forget_images(&mut self, is_unfit: impl Fn(&Unit) -> bool) {
        self.by_image.retain(|_, id| !is_unfit(&self.units[usize::from(id.0)]));
    }
}

impl Index<UnitId> for Units {
    type Output = Unit;

    fn index(&self, id: UnitId) -> &Unit {
        &self.units[usize::from(id.0)]
    }
}

impl IndexMut<UnitId> for Units {
    fn index_mut(&mut self, id: UnitId) -> &mut Unit {
        &mut self.units[usize::from(id.0)]
    }
}

fn add(units: &mut Vec<Unit>, unit: Unit) -> UnitId {
    units.push(unit);
    UnitId(u16::try_from(units.len() - 1).expect("a full cache is flushed first"))
}
