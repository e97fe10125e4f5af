//! Copies of a space's memory that another thread reads while the guest goes on.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use hindsight_replay_log::{Digest, Effect, Pid, SpaceId, UserAddr, spawn_with_signals_blocked};

use super::Recorder;
use crate::error::VmmError;
use crate::fingerprint::Pages;
use crate::helper::Helper;
use crate::helper::real::Keeper;

/// Fewer bytes than this are read in about the time that a fork takes.
const FEWEST_FORKED: u64 = 4 << 20;

/// Dropping it ends its process.
pub(super) struct Fork {
    keeper: Keeper,
    _in_use: Arc<()>,
}

impl Fork {
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.keeper.read(address, bytes)
    }
}

/// A fork's process, until that has been reaped.
struct Child {
    pid: Pid,
    parent: SpaceId,
    in_use: Arc<()>,
    _helper: Helper,
}

#[derive(Default)]
pub(super) struct Forks {
    children: Vec<Child>,
    /// That of the last [`Effect::DeferredDigest`], until it is logged.
    digest: Option<Receiver<Digest>>,
}

impl Forks {
    pub fn has_process(&self, pid: Pid) -> bool {
        self.children.iter().any(|child| child.pid == pid)
    }

    pub fn is_hashing(&self) -> bool {
        self.digest.is_some()
    }
}

impl Recorder {
    /// The space is halted. There is no fork if the runs are short, or if the host has no room for one.
    pub(super) fn fork_for(
        &mut self,
        space: SpaceId,
        runs: impl Iterator<Item = Range<u64>>,
    ) -> Result<Option<Fork>, VmmError> {
        let runs = Vec::from_iter(runs);
        if runs.iter().map(|run| run.end - run.start).sum::<u64>() < FEWEST_FORKED {
            return Ok(None);
        }
        self.reap_forks(space)?;
        let kept =
            self.machine.memory(space)?.keep_copy(&self.machine.objects, runs.into_iter())?;
        Ok(kept.map(|(keeper, helper)| {
            let in_use = Arc::new(());
            self.forks.children.push(Child {
                pid: keeper.pid,
                parent: space,
                in_use: in_use.clone(),
                _helper: helper,
            });
            Fork { keeper, _in_use: in_use }
        }))
    }

    /// A parent must reap, so that is left until its space is `halted` anyway.
    pub(super) fn reap_forks(&mut self, halted: SpaceId) -> Result<(), VmmError> {
        let is_due = |it: &mut Child| {
            Arc::strong_count(&it.in_use) == 1
                && (it.parent == halted || self.machine.memory(it.parent).is_err())
        };
        for child in Vec::from_iter(self.forks.children.extract_if(.., is_due)) {
            self.board().inspect(|board| _ = board.end_process(child.pid));
            self.reap(child.pid)?;
        }
        Ok(())
    }

    /// Has the space's digest made from a fork, if that pays. Says how many pages it has been given.
    pub(super) fn defer_digest(&mut self, space: SpaceId) -> Result<Option<u64>, VmmError> {
        self.halt(space);
        self.borrow_all(space)?;
        let (memory, objects) = (self.machine.memory(space)?, &self.machine.objects);
        let pages = Pages::of(memory, objects, &[])?;
        let is_fragile = |run: Range<u64>| {
            memory.regions().find(UserAddr(run.start)).is_some_and(|it| objects.may_change(&it))
        };
        if !self.storing.is_idle() || pages.written().any(is_fragile) {
            return Ok(None);
        }
        let Some(fork) = self.fork_for(space, pages.written())? else { return Ok(None) };
        let ((sender, receiver), count) = (channel(), pages.count());
        let hash = move || {
            let digest = pages.digest(|address, bytes| fork.read(address, bytes));
            digest.into_iter().for_each(|(digest, _)| _ = sender.send(digest));
        };
        if spawn_with_signals_blocked("hindsight-hash", hash).is_err() {
            return Ok(None);
        }
        self.forks.digest = Some(receiver);
        self.note(Effect::DeferredDigest { space }).map(|()| Some(count))
    }

    /// Logs that digest if it is ready, or if this `may_wait` for it.
    pub(super) fn take_in_digest(&mut self, may_wait: bool) -> Result<(), VmmError> {
        let Some(receiver) = &self.forks.digest else { return Ok(()) };
        let digest = match receiver.try_recv() {
            Err(TryRecvError::Empty) if may_wait => receiver.recv().ok(),
            Err(TryRecvError::Empty) => return Ok(()),
            received => received.ok(),
        };
        self.forks.digest = None;
        digest.map_or(Ok(()), |digest| self.note(Effect::LateDigest { digest }))
    }
}
