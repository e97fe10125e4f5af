//! Reading a checkpoint back, from its own file and from those that hold its older pages.

use std::io;

use hindsight_cache::Folder;
use hindsight_replay_log::PAGE_SIZE;
use hindsight_vmm::PageAddress;

use super::{Entry, Heartbeat, Manifest, PAGE, Source, invalid};
use crate::ReplaySession;

pub fn load(
    folder: &Folder,
    Entry { name, head, .. }: &Entry,
    session: &mut ReplaySession,
    heartbeat: Heartbeat<'_>,
) -> io::Result<()> {
    let Manifest { recipe, files, pages } = folder.open(name)?.value(head.manifest)?;
    session.replay_mut().import(&recipe, head.position.clone(), |write| {
        let mut bytes = Vec::new();
        for in_frame in pages.chunk_by(|(a, _), (b, _)| (a.file, a.frame) == (b.file, b.frame)) {
            let Source { file, frame, .. } = in_frame[0].0;
            let name = files.get(file).ok_or_else(|| invalid("a file is not listed"))?;
            folder.open(name)?.read(frame, &mut bytes)?;
            for run in in_frame.chunk_by(is_continued) {
                let (source, address) = run[0];
                let pages = bytes
                    .get(source.page.saturating_mul(PAGE)..)
                    .and_then(|it| it.get(..run.len() * PAGE));
                write(address, pages.ok_or_else(|| invalid("a page is missing"))?)?;
            }
            heartbeat();
        }
        Ok(())
    })?;
    session.set_history(head.history.clone());
    Ok(())
}

/// Whether `next` follows the first page both in its frame and in its address space.
fn is_continued(&(source, page): &(Source, PageAddress), next: &(Source, PageAddress)) -> bool {
    let PageAddress::Space(space, address) = page else { return false };
    let following = Source { page: source.page.wrapping_add(1), ..source };
    *next == (following, PageAddress::Space(space, address.wrapping_add(PAGE_SIZE)))
}
