//! The part of some work that one of several machines does.

use std::fmt;

use serde::{Deserialize, Serialize};

/// One of `count` parts, numbered from 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shard {
    #[serde(deserialize_with = "crate::json::integers")]
    pub index: u64,
    #[serde(deserialize_with = "crate::json::integers")]
    pub count: u64,
}

#[derive(Debug, thiserror::Error)]
#[error("there is no shard {0}: I is from 1 to N")]
pub struct NoSuchShard(Shard);

impl Shard {
    pub const WHOLE: Self = Self { index: 1, count: 1 };

    pub fn new(index: u64, count: u64) -> Result<Self, NoSuchShard> {
        let shard = Self { index, count };
        if (1..=count).contains(&index) { Ok(shard) } else { Err(NoSuchShard(shard)) }
    }
}

impl fmt::Display for Shard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}
