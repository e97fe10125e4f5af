//! A machine as effects and pages, which is how checkpoints and snapshots hold one.

use hindsight_replay_log::{AddrRange, Backing, ByteBuf, Effect, Protection, Recipe, SpaceId};

use super::{Program, Thread, ThreadInfo, set_all_registers};
use crate::objects::Objects;
use crate::regions::Region;
use crate::space::{Memory, Runs};
use crate::{PAGE, index};

/// How much guest memory is read at a time.
const BATCH: u64 = 1 << 20;

pub type WrittenRuns = Vec<(Region, Runs)>;

/// The pages of those that can change are the caller's to add.
pub fn add_objects(recipe: &mut Recipe, objects: &Objects) {
    for (object, it, is_released) in objects.iter() {
        recipe.before.extend(it.creation(object));
        recipe.after.extend(is_released.then_some(Effect::ReleaseObject { object }));
    }
}

/// `written` has all its regions. The caller must add their pages, as [`each_written_page`] shows them.
pub fn add_space(
    recipe: &mut Recipe,
    space: SpaceId,
    memory: &Memory,
    program: Option<&Program>,
    written: &WrittenRuns,
) {
    recipe.before.push(Effect::CreateSpace { space });
    for &(Region { range, protection, backing }, ref runs) in written {
        recipe.before.push(Effect::Map { space, range, protection, backing });
        let small = memory.small_pages_in(range).into_iter();
        recipe.before.extend(small.map(|range| Effect::HugePages { space, range, wanted: false }));
        for range in
            runs.iter().filter(|_| !protection.write).map(|run| AddrRange::new(run.start, run.end))
        {
            recipe.before.push(Effect::Protect {
                space,
                range,
                protection: Protection::READ_WRITE,
            });
            recipe.after.push(Effect::Protect { space, range, protection });
        }
    }
    recipe.after.extend(program.cloned().map(|Program { object, auxv }| Effect::Program {
        space,
        object,
        auxv,
    }));
}

/// `image` is that of its vector state, unless that is the initial one.
pub fn add_thread(recipe: &mut Recipe, it: &Thread, image: Option<Vec<u8>>) {
    let ThreadInfo { id: thread, space, pid, tid, ref name } = it.info;
    recipe.after.extend([
        Effect::CreateThread { thread, space, pid, tid, parent: None },
        Effect::NameThread { thread, name: ByteBuf::from(name.clone()) },
        set_all_registers(thread, &it.registers),
    ]);
    recipe.after.extend(image.map(|image| Effect::VectorState { thread, image: image.into() }));
}

/// Shows those that a new mapping would not have anyway.
pub fn each_written_page<E>(
    written: &[(Region, Runs)],
    mut read: impl FnMut(u64, &mut [u8]) -> Result<(), E>,
    mut show: impl FnMut(u64, &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    let mut buffer = Vec::new();
    for (region, run) in
        written.iter().flat_map(|(region, runs)| runs.iter().map(move |run| (region, run)))
    {
        for start in run.clone().step_by(index(BATCH)) {
            buffer.resize(index(BATCH.min(run.end - start)), 0);
            read(start, &mut buffer)?;
            let pages = (start..).step_by(PAGE).zip(buffer.chunks(PAGE));
            let mut needed = pages
                .filter(|(_, page)| region.backing != Backing::Anonymous || *page != [0; PAGE]);
            needed.try_for_each(|(address, page)| show(address, page))?;
        }
    }
    Ok(())
}
