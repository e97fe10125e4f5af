//! Making the machine again from a checkpoint on disk, with effects that are checked as a log's are.

use std::io;

use hindsight_replay_log::{Effect, PAGE_SIZE, UserAddr};

use super::folder::{Folder, Frame};
use super::{Entry, Heartbeat, Manifest, Source, Target, invalid};
use crate::PAGE;
use crate::replay::{Place, Replay};

pub fn load(
    folder: &Folder,
    entry: &Entry,
    replay: &mut Replay,
    heartbeat: Heartbeat<'_>,
) -> io::Result<()> {
    let manifest: Manifest = folder.open(&entry.name)?.value(entry.head.manifest)?;
    replay.machine.clear();
    apply(replay, &manifest.before)?;
    for in_frame in manifest.pages.chunk_by(|(a, _), (b, _)| (a.file, a.frame) == (b.file, b.frame))
    {
        let Source { file, frame, .. } = in_frame[0].0;
        let name = manifest.files.get(file).ok_or_else(|| invalid("a file is not listed"))?;
        let bytes = folder.open(name)?.bytes(Frame(frame))?;
        for run in in_frame.chunk_by(is_continued) {
            let (source, target) = run[0];
            let pages = bytes
                .get(source.page.saturating_mul(PAGE)..)
                .and_then(|it| it.get(..run.len() * PAGE));
            write(replay, target, pages.ok_or_else(|| invalid("a page is missing"))?)?;
        }
        heartbeat();
    }
    apply(replay, &manifest.after)?;
    // It may have been saved by a replay with other checks.
    replay.adopt(Place { checks: Default::default(), ..entry.head.place.clone() }).map_err(invalid)
}

fn is_continued(&(source, target): &(Source, Target), next: &(Source, Target)) -> bool {
    let Target::Space(space, address) = target else { return false };
    let following = Source { page: source.page.wrapping_add(1), ..source };
    *next == (following, Target::Space(space, address.wrapping_add(PAGE_SIZE)))
}

fn write(replay: &mut Replay, target: Target, bytes: &[u8]) -> io::Result<()> {
    match target {
        Target::Space(space, address) => replay
            .machine
            .memory_mut(space)
            .and_then(|memory| memory.write_all(UserAddr(address), bytes)),
        Target::Object(object, offset) => replay.machine.objects.put_page(object, offset, bytes),
    }
    .map_err(invalid)
}

fn apply(replay: &mut Replay, effects: &[Effect]) -> io::Result<()> {
    effects.iter().try_for_each(|effect| replay.change(effect)).map_err(invalid)
}
