//! What is kept beside translated code, to tell the guest's state when the code exits or faults.

use serde::{Deserialize, Serialize};

use crate::exit::{self, Exit, Point, Recovery};
use crate::output::Output;

/// The exits and the recovery points of one area of the cache.
#[derive(Serialize, Deserialize)]
pub struct SideTable {
    first_exit: u32,
    exits: Vec<Exit>,
    points: Vec<Point>,
}

impl SideTable {
    /// Its exits are numbered from `first_exit`.
    pub fn new(first_exit: u32) -> Self {
        Self { first_exit, exits: Vec::new(), points: Vec::new() }
    }

    pub fn clear(&mut self) {
        self.exits.clear();
        self.points.clear();
    }

    /// The number that the next exit will have.
    pub fn next_exit(&self) -> u32 {
        self.first_exit + u32::try_from(self.exits.len()).expect("the cache bounds its exits")
    }

    pub fn point_count(&self) -> usize {
        self.points.len()
    }

    /// Takes the exits and points of code that lies after all that it knows.
    pub fn append(&mut self, out: &mut Output) {
        self.exits.append(&mut out.exits);
        self.points.append(&mut out.points);
    }

    pub fn exit(&self, number: u32) -> Option<Exit> {
        self.exits.get(number.checked_sub(self.first_exit)? as usize).copied()
    }

    pub fn recover(&self, host: u64) -> Option<Recovery> {
        exit::recover(&self.points, host)
    }
}
