//! A snapshot as effects and pages, for keeping outside this process.
//!
//! The effects are checked on the way back in as a log's are, so an export is trusted no more.

use std::io;

use hindsight_replay_log::{Effect, ObjectId, Recipe, SpaceId, UserAddr};
use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::{Position, Replay, ReplaySnapshot};
use crate::machine::recipe;

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum PageAddress {
    Space(SpaceId, u64),
    Object(ObjectId, u64),
}

/// Takes one page or, within a space, several that follow each other.
type PageSink<'a> = &'a mut dyn FnMut(PageAddress, &[u8]) -> io::Result<()>;

impl ReplaySnapshot {
    /// Gives `sink` each page that the recipe does not account for, and calls `heartbeat` every few
    /// milliseconds.
    pub fn export(&self, sink: PageSink<'_>, heartbeat: &mut dyn FnMut()) -> io::Result<Recipe> {
        let mut recipe = Recipe::default();
        recipe::add_objects(&mut recipe, &self.machine.objects.table);
        for (&object, pages) in self.machine.objects.contents.iter() {
            pages
                .iter()
                .try_for_each(|(&offset, page)| sink(PageAddress::Object(object, offset), page))?;
        }
        for (&space, (memory, program)) in &self.machine.spaces {
            let written = memory.written_runs().map_err(invalid)?;
            recipe::add_space(&mut recipe, space, memory, program.as_ref(), &written);
            let read = |start, bytes: &mut [u8]| {
                heartbeat();
                memory.read_protected(start, bytes).map_err(invalid)
            };
            recipe::each_written_page(&written, read, |address, page| {
                sink(PageAddress::Space(space, address), page)
            })?;
        }
        for thread in self.machine.threads.values() {
            recipe::add_thread(
                &mut recipe,
                thread,
                thread.vector.as_ref().map(|state| state.image()),
            );
        }
        Ok(recipe)
    }
}

impl Replay {
    /// Becomes the snapshot that was exported, whose pages `fill` supplies. After an error it must be
    /// restored from another.
    pub fn import(
        &mut self,
        recipe: &Recipe,
        mut position: Position,
        fill: impl FnOnce(PageSink<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        self.machine.clear();
        self.change_all(&recipe.before)?;
        fill(&mut |address, bytes| {
            match address {
                PageAddress::Space(space, address) => self
                    .machine
                    .memory_mut(space)
                    .and_then(|it| it.write_all(UserAddr(address), bytes)),
                PageAddress::Object(object, offset) => {
                    self.machine.objects.put_page(object, offset, bytes)
                }
            }
            .map_err(invalid)
        })?;
        self.change_all(&recipe.after)?;
        self.cursor =
            Cursor::at(&self.recording, position.event.saturating_add(1)).map_err(invalid)?;
        // It may have been exported by a replay with other checks.
        position.checks = Default::default();
        self.set_position(position);
        Ok(())
    }

    fn change_all(&mut self, effects: &[Effect]) -> io::Result<()> {
        effects.iter().try_for_each(|effect| self.change(effect)).map_err(invalid)
    }
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}
