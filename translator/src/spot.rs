//! Addresses in the code cache, as the tables about it store them.

use std::num::NonZero;

use hindsight_abi::layout::CACHE;
use serde::{Deserialize, Serialize};

/// An address of code in [`CACHE`], in half the room.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Spot(NonZero<u32>);

impl Spot {
    pub fn at(address: u64) -> Self {
        let offset = u32::try_from(address - CACHE.start).ok().and_then(NonZero::new);
        Self(offset.expect("the cache is small, and starts with no code"))
    }

    pub fn address(self) -> u64 {
        CACHE.start + u64::from(self.0.get())
    }
}
