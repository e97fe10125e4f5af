//! The digest with which a space ends.
//!
//! It leaves out large shared mappings that another space has too, as that one's digests cover them. That of a real process
//! also leaves out what it has only inherited. If much is left, a thread of its own hashes that while
//! the guests go on, and the space's last event waits for it on its way to the log.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};
use std::thread::JoinHandle;

use hindsight_replay_log::{
    AddrRange, Backing, Digest, Effect, Event, ObjectId, Pid, SpaceId, spawn_with_signals_blocked,
};

use super::Recorder;
use crate::error::VmmError;
use crate::fingerprint::Pages;
use crate::helper::real::Keeper;
use crate::regions::Region;

/// Fewer bytes than this are hashed in about the time that it takes to have them kept.
const FEWEST_KEPT: u64 = 1 << 20;
const SHORTEST_OMITTED: u64 = 1 << 20;
/// Each such digest holds on to memory that the guest has given up.
const MOST_PENDING: usize = 8;

pub(super) struct LastDigest {
    omitted: Vec<AddrRange>,
    /// There is none if the memory has been lost, or is still being hashed.
    digest: Option<Digest>,
}

#[derive(Default)]
pub(super) struct Hashers {
    pending: BTreeMap<SpaceId, Receiver<Option<Digest>>>,
    /// Each ends once its keeper has.
    threads: Vec<(Pid, JoinHandle<()>)>,
}

impl Hashers {
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }

    /// Says whether the host has had room for a thread and a keeper.
    fn start(
        &mut self,
        space: SpaceId,
        pages: &Arc<Pages>,
        keep: impl FnOnce() -> Result<Option<Keeper>, VmmError>,
    ) -> Result<bool, VmmError> {
        let ((give, given), (sender, receiver), pages) =
            (channel::<Keeper>(), channel(), pages.clone());
        let hash = move || {
            for keeper in given {
                let digest = pages.digest(|address, bytes| keeper.read(address, bytes));
                let _ = sender.send(digest.ok().map(|(digest, _)| digest));
            }
        };
        let Ok(thread) = spawn_with_signals_blocked("hindsight-hash", hash) else {
            return Ok(false);
        };
        let Some(keeper) = keep()? else { return Ok(false) };
        self.threads.push((keeper.pid, thread));
        self.pending.insert(space, receiver);
        Ok(give.send(keeper).is_ok())
    }

    /// Gives the event the digests that it lacks, and says whether it has them all. It may have to wait for them.
    pub fn complete(&mut self, event: &mut Event, may_wait: bool) -> bool {
        for effect in &mut event.effects {
            let Effect::LoseSpace { space } = *effect else { continue };
            let Some(receiver) = self.pending.get(&space) else { continue };
            let digest = match receiver.try_recv() {
                Err(TryRecvError::Empty) if may_wait => receiver.recv().ok(),
                Err(TryRecvError::Empty) => return false,
                received => received.ok(),
            };
            self.pending.remove(&space);
            digest.flatten().inspect(|&digest| *effect = Effect::EndSpace { space, digest });
        }
        true
    }
}

impl Recorder {
    /// No thread of the space runs again.
    pub(super) fn take_last_digest(&mut self, space: SpaceId) -> Result<LastDigest, VmmError> {
        if self.board().is_none() {
            let omitted = self.shown_elsewhere(space)?;
            let digest = self.digest(space, &omitted)?.map(|(digest, _)| digest);
            return Ok(LastDigest { omitted, digest });
        }
        self.halt(space);
        self.borrow_all(space)?;
        let taken = self.hash_real(space);
        Ok(self.unless_lost(taken)?.unwrap_or(LastDigest { omitted: Vec::new(), digest: None }))
    }

    /// The space's large shared mappings of which another space has all.
    fn shown_elsewhere(&self, space: SpaceId) -> Result<Vec<AddrRange>, VmmError> {
        let shared = |region: &Region| {
            region.offsets().filter(|_| matches!(region.backing, Backing::Shared { .. }))
        };
        let is_shown = |(object, offsets): (ObjectId, Range<u64>)| {
            let others = self.machine.views(object).filter(|&(other, _)| other != space);
            others
                .filter_map(|(_, region)| shared(&region))
                .any(|(_, it)| it.start <= offsets.start && offsets.end <= it.end)
        };
        let large = self.regions(space)?.iter().filter(|it| it.range.len() >= SHORTEST_OMITTED);
        Ok(large.filter(|it| shared(it).is_some_and(is_shown)).map(|it| it.range).collect())
    }

    fn hash_real(&mut self, space: SpaceId) -> Result<LastDigest, VmmError> {
        let memory = self.machine.memory(space)?;
        let find = || {
            let omitted = [memory.inherited_runs()?, self.shown_elsewhere(space)?].concat();
            Pages::of(memory, &self.machine.objects, &omitted)
                .map(|pages| (omitted, Arc::new(pages)))
        };
        let found = find();
        let (omitted, pages) = memory.helper().check_alive().and(found)?;
        let len: u64 = pages.written().map(|run| run.end - run.start).sum();
        if len >= FEWEST_KEPT
            && self.hashers.pending.len() < MOST_PENDING
            && self.hashers.start(space, &pages, || memory.keep(pages.written()))?
        {
            return Ok(LastDigest { omitted, digest: None });
        }
        let (digest, _) = pages.digest(|start, bytes| memory.read_protected(start, bytes))?;
        Ok(LastDigest { omitted, digest: Some(digest) })
    }

    /// Gives the effect that ends the space.
    pub(super) fn note_last_digest(
        &mut self,
        space: SpaceId,
        last: LastDigest,
    ) -> Result<Effect, VmmError> {
        if !last.omitted.is_empty() {
            self.note(Effect::Omitted { space, ranges: last.omitted })?;
        }
        Ok(last
            .digest
            .map_or(Effect::LoseSpace { space }, |digest| Effect::EndSpace { space, digest }))
    }

    /// Frees the ids of the keepers that have ended.
    pub(super) fn reap_keepers(&mut self) -> Result<(), VmmError> {
        let ended = self.hashers.threads.extract_if(.., |(_, thread)| thread.is_finished());
        for (pid, _) in Vec::from_iter(ended) {
            self.board().inspect(|board| _ = board.end_process(pid));
            self.reap(pid)?;
        }
        Ok(())
    }
}
