//! Copies of a space's memory that another thread reads while the guest goes on.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, TryRecvError, channel};

use hindsight_abi::layout::CONTROL;
use hindsight_replay_log::{Digest, Effect, Pid, SpaceId, UserAddr, spawn_with_signals_blocked};

use super::Recorder;
use crate::error::VmmError;
use crate::fingerprint::Pages;
use crate::helper::real::Keeper;
use crate::helper::{Helper, PageMap};
use crate::space::{Runs, Scan};

/// Fewer pages than this are read in about the time that a fork takes.
const FEWEST_FORKED: u64 = 512;

/// Dropping it ends its process.
pub(super) struct Fork {
    keeper: Keeper,
    map: PageMap,
    _in_use: Arc<()>,
}

impl Fork {
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.keeper.read(address, bytes)
    }

    /// The pages of a [coarse](Scan::Coarse) run that may have been written.
    pub fn narrow(&self, run: Range<u64>) -> io::Result<Runs> {
        let parts = self.map.within(run)?;
        // A dying process's page map shows no pages.
        self.read(CONTROL.address(), &mut [0]).map(|()| parts)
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
    /// The space is halted, and the fork is to keep these runs of it. There is none if the host has no room for one.
    pub(super) fn fork_for_reading(
        &mut self,
        space: SpaceId,
        runs: impl Iterator<Item = Range<u64>>,
    ) -> Result<Option<Fork>, VmmError> {
        self.reap_forks(space)?;
        let kept = self.machine.memory(space)?.keep_copy(&self.machine.objects, runs)?;
        Ok(kept.map(|(keeper, map, helper)| {
            let in_use = Arc::new(());
            self.forks.children.push(Child {
                pid: keeper.pid,
                parent: space,
                in_use: in_use.clone(),
                _helper: helper,
            });
            Fork { keeper, map, _in_use: in_use }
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
        let private = self.machine.memory(space)?.helper().private_page_count()?;
        if private < FEWEST_FORKED {
            return Ok(None);
        }
        self.halt(space);
        self.borrow_all(space)?;
        let (memory, objects) = (self.machine.memory(space)?, &self.machine.objects);
        let mut pages = Pages::scan(memory, objects, &[], Scan::Coarse)?;
        let is_fragile = |run: Range<u64>| {
            memory.regions().find(UserAddr(run.start)).is_some_and(|it| objects.may_change(&it))
        };
        if !self.storing.is_idle() || pages.written().any(is_fragile) {
            return Ok(None);
        }
        let Some(fork) = self.fork_for_reading(space, pages.written())? else { return Ok(None) };
        let ((sender, receiver), count) = (channel(), private + pages.shown_count());
        let hash = move || {
            let narrowed = pages.narrow(|run| fork.narrow(run));
            let digest =
                narrowed.and_then(|()| pages.digest(|address, bytes| fork.read(address, bytes)));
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
