//! A snapshot as effects and pages, for keeping outside this process.
//!
//! The effects are checked on the way back in as a log's are, so an export is trusted no more.

use std::io;

use hindsight_replay_log::{AddrRange, Backing, ByteBuf, Effect, ObjectId};
use hindsight_replay_log::{Protection, SpaceId, UserAddr};
use serde::{Deserialize, Serialize};

use super::cursor::Cursor;
use super::{Position, Replay, ReplaySnapshot};
use crate::machine::{Snapshot, ThreadInfo, set_all_registers};
use crate::regions::Region;
use crate::space::Memory;
use crate::{PAGE, index};

/// How much guest memory is read between two heartbeats.
const BATCH: u64 = 1 << 20;

/// How to make a machine again: the effects of `before`, then its pages, then those of `after`.
#[derive(Default, Serialize, Deserialize)]
pub struct Recipe {
    before: Vec<Effect>,
    after: Vec<Effect>,
}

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
        recipe.add_objects(&self.machine, sink)?;
        for (&space, (memory, program)) in &self.machine.spaces {
            recipe.add_space(space, memory, sink, heartbeat)?;
            let program = program.clone().map(|it| Effect::Program {
                space,
                object: it.object,
                auxv: it.auxv,
            });
            recipe.after.extend(program);
        }
        recipe.add_threads(&self.machine);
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

impl Recipe {
    fn add_objects(&mut self, machine: &Snapshot, sink: PageSink<'_>) -> io::Result<()> {
        for (object, it, is_released) in machine.objects.table.iter() {
            self.before.extend(it.creation(object));
            self.after.extend(is_released.then_some(Effect::ReleaseObject { object }));
            for (&offset, page) in machine.objects.contents.get(&object).into_iter().flatten() {
                sink(PageAddress::Object(object, offset), page)?;
            }
        }
        Ok(())
    }

    fn add_space(
        &mut self,
        space: SpaceId,
        memory: &Memory,
        sink: PageSink<'_>,
        heartbeat: &mut dyn FnMut(),
    ) -> io::Result<()> {
        self.before.push(Effect::CreateSpace { space });
        let mut buffer = vec![0; index(BATCH)];
        for (Region { range, protection, backing }, runs) in
            memory.written_runs().map_err(invalid)?
        {
            self.before.push(Effect::Map { space, range, protection, backing });
            let small = memory.small_pages_in(range).into_iter();
            self.before.extend(small.map(|range| Effect::HugePages {
                space,
                range,
                wanted: false,
            }));
            for run in runs {
                if !protection.write {
                    let range = AddrRange::new(run.start, run.end);
                    self.before.push(Effect::Protect {
                        space,
                        range,
                        protection: Protection::READ_WRITE,
                    });
                    self.after.push(Effect::Protect { space, range, protection });
                }
                for start in run.clone().step_by(buffer.len()) {
                    let bytes = &mut buffer[..index(BATCH.min(run.end - start))];
                    memory.read_protected(start, bytes).map_err(invalid)?;
                    for (address, page) in (start..).step_by(PAGE).zip(bytes.chunks(PAGE)) {
                        if backing != Backing::Anonymous || page != [0; PAGE] {
                            sink(PageAddress::Space(space, address), page)?;
                        }
                    }
                    heartbeat();
                }
            }
        }
        Ok(())
    }

    fn add_threads(&mut self, machine: &Snapshot) {
        for it in machine.threads.values() {
            let ThreadInfo { id: thread, space, pid, tid, ref name } = it.info;
            self.after.extend([
                Effect::CreateThread { thread, space, pid, tid, parent: None },
                Effect::NameThread { thread, name: ByteBuf::from(name.clone()) },
                set_all_registers(thread, &it.registers),
            ]);
            let image = it.vector.as_ref().map(|state| ByteBuf::from(state.image()));
            self.after.extend(image.map(|image| Effect::VectorState { thread, image }));
        }
    }
}

fn invalid(error: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, error.to_string())
}
