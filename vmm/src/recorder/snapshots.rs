//! Snapshots of the whole machine, from which a recording that keeps only its end can start.
//!
//! All guests stand still while the log is cut, and while threads and shared memory are copied. A space's private memory is
//! **owed** from then on. It is taken just before the space is next used, or else when there is time, so each space makes a
//! pause of its own. A large one is only forked, and another thread reads the fork.
//!
//! No call may be cut short that Linux would have finished, such as a `sendfile`. So a space is copied too if every task
//! that could fork it is in such a call.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use hindsight_replay_log::{
    Backing, Effect, LogError, ObjectId, PAGE_SIZE, PageOwner, Recipe, Snapshot, SpaceId, ThreadId,
    WindowOptions,
};

use super::Recorder;
use super::forks::Fork;
use super::lineage::Lineage;
use crate::PAGE;
use crate::error::VmmError;
use crate::machine::recipe::{self, WrittenRuns};
use crate::space::Scan;

/// Fewer pages than this are copied, to memory that is new to us, in about the time that a fork takes.
const FEWEST_FORKED: u64 = 128;
/// Past this many copied pages the guests wait for the disk.
const MOST_COPIES: usize = 1 << 16;

/// Before a space is taken that nothing needs, the guests get so many times as long as the last pause.
const RESPITE: u32 = 4;

#[derive(Default)]
pub(super) struct Snapshots {
    lineage: Lineage,
    /// The vector states of the threads that have not run since they were last asked.
    vectors: BTreeMap<ThreadId, Vec<u8>>,
    begun: Option<Begun>,
}

/// A snapshot for which the log has been cut.
struct Begun {
    snapshot: Snapshot,
    capture: Capture,
    owed: BTreeSet<SpaceId>,
    pauses: Vec<Duration>,
    next_due: Instant,
}

/// All that a snapshot is made from.
#[derive(Default)]
struct Capture {
    recipe: Recipe,
    /// What follows that recipe, once it has all the spaces.
    threads: Recipe,
    copies: Vec<(PageOwner, u64, Box<[u8]>)>,
    forks: Vec<(SpaceId, Fork, WrittenRuns)>,
}

impl Capture {
    fn copy(
        &mut self,
        snapshot: &mut Snapshot,
        owner: PageOwner,
        start: u64,
        page: &[u8],
    ) -> Result<(), VmmError> {
        self.copies.push((owner, start, page.into()));
        if self.copies.len() == MOST_COPIES {
            self.write_copies(snapshot)?;
        }
        Ok(())
    }

    fn write_copies(&mut self, snapshot: &mut Snapshot) -> Result<(), LogError> {
        self.copies
            .drain(..)
            .try_for_each(|(owner, start, page)| snapshot.add_page(owner, start, &page))
    }

    fn write(mut self, snapshot: &mut Snapshot) -> Result<Recipe, LogError> {
        self.write_copies(snapshot)?;
        let failed = |cause: std::io::Error| LogError::Snapshot(cause.to_string());
        for (space, fork, mut written) in self.forks {
            for (_, runs) in &mut written {
                *runs = runs
                    .drain(..)
                    .map(|run| fork.narrow(run))
                    .collect::<Result<Vec<_>, _>>()
                    .map_err(failed)?
                    .concat();
            }
            let read = |start, bytes: &mut [u8]| fork.read(start, bytes).map_err(failed);
            recipe::each_written_page(&written, read, |start, page| {
                snapshot.add_page(PageOwner::Space(space), start, page)
            })?;
        }
        // The buffers of snapshots are large, and those of the next would not fit the same holes.
        crate::allocator::trim();
        self.recipe.after.extend(self.threads.after);
        Ok(self.recipe)
    }
}

impl Recorder {
    /// From now on only the end is kept. Call after the log has its label, and before any change.
    pub fn keep_last(&mut self, options: WindowOptions) -> Result<(), VmmError> {
        self.snapshots = Some(Snapshots::default());
        self.board().inspect(|board| board.have_vectors_saved());
        Ok(self.log.keep_window(options)?)
    }

    /// The effect is being logged.
    pub(super) fn tell_snapshots(&mut self, effect: &Effect) {
        // What has been changed already cannot be had as it was. No known change gets here.
        if !self.owed_before(effect).is_empty()
            && let Some(begun) = self.take_begun()
        {
            let cause = "memory changed before it was taken".into();
            self.carry_on(begun, Instant::now(), Err(LogError::Snapshot(cause).into()));
        }
        let Some(Snapshots { lineage, vectors, .. }) = &mut self.snapshots else { return };
        match effect {
            Effect::VectorState { thread, .. } | Effect::EndThread { thread } => {
                drop(vectors.remove(thread))
            }
            Effect::Registers { .. } | Effect::Write { .. } => {}
            _ => lineage.see(effect, self.machine.thread(self.current).ok().map(|it| it.info.pid)),
        }
    }

    /// Call often, between two steps. It may cut polls short, of which notices then tell.
    pub fn snapshot_if_due(&mut self) -> Result<(), VmmError> {
        let is_due = self.log.is_snapshot_due() && self.machine.threads().next().is_some();
        while (is_due || self.time_to_next_capture() == Some(Duration::ZERO))
            && let Some(&space) = self.begun().and_then(|it| it.owed.first())
        {
            self.halt(space);
        }
        if !is_due {
            return Ok(());
        }
        let start = Instant::now();
        self.halt_all();
        if self.has_failed_run() {
            return Ok(());
        }
        self.await_all_copies()?;
        if self.unlogged.is_some() {
            self.event()?;
        }
        self.close().and_then(|()| self.write_all())?;
        let Some(snapshot) = self.log.begin_snapshot()? else { return Ok(()) };
        let (owed, (capture, pauses)) = (self.machine.space_ids().collect(), Default::default());
        let mut begun = Begun { snapshot, capture, owed, pauses, next_due: start };
        let result = self.capture_shared(&mut begun);
        self.carry_on(begun, start, result);
        Ok(())
    }

    fn begun(&self) -> Option<&Begun> {
        self.snapshots.as_ref()?.begun.as_ref()
    }

    fn take_begun(&mut self) -> Option<Begun> {
        self.snapshots.as_mut()?.begun.take()
    }

    /// Until [`Self::snapshot_if_due`] would take a space that is owed.
    pub(super) fn time_to_next_capture(&self) -> Option<Duration> {
        self.begun().map(|it| it.next_due.saturating_duration_since(Instant::now()))
    }

    /// The spaces that must be taken before the effect is made.
    pub(super) fn owed_before(&self, effect: &Effect) -> Vec<SpaceId> {
        let Some(begun) = self.begun().filter(|_| !matches!(effect, Effect::Lend { .. })) else {
            return Vec::new();
        };
        // To cut a file short takes written pages from its private mappings.
        let is_over = |space, changed| {
            let is_private =
                |it| matches!(it, Backing::Private { object, .. } if object == changed);
            self.regions(space).is_ok_and(|all| all.iter().any(|it| is_private(it.backing)))
        };
        Vec::from_iter(begun.owed.iter().copied().filter(|&space| {
            effect.spaces().any(|it| it == space)
                || effect.changed_object().is_some_and(|it| is_over(space, it))
        }))
    }

    /// The space is about to run or to be changed.
    pub(super) fn capture_if_owed(&mut self, space: SpaceId) {
        if self.begun().is_some_and(|it| it.owed.contains(&space))
            && let Some(mut begun) = self.take_begun()
        {
            begun.owed.remove(&space);
            let (start, result) = (Instant::now(), self.capture_space(space, &mut begun));
            self.carry_on(begun, start, result);
        }
    }

    /// Ends the pause that began at `start`.
    fn carry_on(&mut self, mut begun: Begun, start: Instant, result: Result<(), VmmError>) {
        let pause = start.elapsed();
        begun.pauses.push(pause);
        begun.next_due = Instant::now() + RESPITE * pause;
        if result.is_ok() && !begun.owed.is_empty() {
            self.snapshots.get_or_insert_default().begun = Some(begun);
            return;
        }
        let Begun { snapshot, capture, pauses, .. } = begun;
        let result = result.map_err(|error| match error {
            VmmError::Log(error) => error,
            // The kernel is about to hear that a process has been killed.
            VmmError::HelperDied => LogError::Stopped,
            error => LogError::Snapshot(error.to_string()),
        });
        self.log
            .complete_snapshot(snapshot, |snapshot| result.and_then(|()| capture.write(snapshot)));
        tracing::debug!(?pauses, "a snapshot");
    }

    /// All but the spaces.
    fn capture_shared(
        &mut self,
        Begun { capture, snapshot, .. }: &mut Begun,
    ) -> Result<(), VmmError> {
        let (unix_nanos, digest) = (self.clock.max(self.logged_clock), self.digests.value());
        capture.recipe.before.extend([Effect::Clock { unix_nanos }, Effect::Resume { digest }]);
        capture.recipe.before.extend(self.snapshots.iter().flat_map(|it| it.lineage.effects()));
        recipe::add_objects(&mut capture.recipe, &self.machine.objects);
        let changeable = self.machine.objects.iter().filter(|it| !it.1.is_fixed());
        for object in Vec::from_iter(changeable.map(|it| it.0)) {
            self.each_page_at_replay(object, |offset, page| {
                capture.copy(snapshot, PageOwner::Object(object), offset, page)
            })?;
        }
        for thread in Vec::from_iter(self.machine.threads().map(|it| it.info.id)) {
            let image = self.vector_image(thread)?;
            recipe::add_thread(&mut capture.threads, self.machine.thread(thread)?, Some(image));
        }
        Ok(())
    }

    /// Shows the pages that replay is to have of the object.
    fn each_page_at_replay(
        &mut self,
        id: ObjectId,
        mut show: impl FnMut(u64, &[u8]) -> Result<(), VmmError>,
    ) -> Result<(), VmmError> {
        let object = self.machine.objects.get(id)?;
        if !object.is_hosts() {
            return object.each_whole_page(show);
        }
        let (len, mapped) = (object.info().len, self.mapped_offsets(id));
        let last = len - len % PAGE_SIZE;
        mapped
            .iter()
            .try_for_each(|part| object.each_page(part.start..part.end.min(last), &mut show))?;
        if last != len && mapped.contains(&last) {
            let mut page = [0; PAGE];
            object.read_mapped(last, &mut page).and_then(|_| show(last, &page))?;
        }
        self.forget_unmapped_pages(id);
        Ok(())
    }

    fn scan(&self, space: SpaceId, scan: Scan) -> Result<WrittenRuns, VmmError> {
        let memory = self.machine.memory(space)?;
        let written = memory.scan_for_writes(memory.regions().iter(), scan);
        memory.helper().check_alive().and(written)
    }

    fn capture_space(
        &mut self,
        space: SpaceId,
        Begun { capture, snapshot, .. }: &mut Begun,
    ) -> Result<(), VmmError> {
        let helper = self.machine.memory(space)?.helper();
        let has_task = helper.spare_task().is_some();
        let mut forked = None;
        if has_task && helper.private_page_count()? >= FEWEST_FORKED {
            let all = self.scan(space, Scan::Coarse)?;
            let (copied, kept): (WrittenRuns, _) =
                all.iter().cloned().partition(|it| self.machine.objects.may_change(&it.0));
            if let Some(fork) =
                self.fork_for_reading(space, kept.iter().flat_map(|it| it.1.clone()))?
            {
                capture.forks.push((space, fork, kept));
                forked = Some((all, copied));
            }
        }
        let (all, copied) = match forked {
            Some(runs) => runs,
            None => self.scan(space, Scan::Exact).map(|all| (all.clone(), all))?,
        };
        let memory = self.machine.memory(space)?;
        recipe::add_space(&mut capture.recipe, space, memory, self.machine.program(space), &all);
        let copy =
            |start, page: &[u8]| capture.copy(snapshot, PageOwner::Space(space), start, page);
        // To open protected pages in the usual way takes a task.
        let file = (!has_task).then(|| memory.helper().proc_file("mem")).transpose()?;
        let read = |start, bytes: &mut [u8]| match &file {
            Some(file) if file.read_exact_at(bytes, start).is_ok() => Ok(()),
            _ => memory.read_protected(start, bytes),
        };
        recipe::each_written_page(&copied, read, copy)
    }

    fn vector_image(&mut self, thread: ThreadId) -> Result<Vec<u8>, VmmError> {
        let vectors = &mut self.snapshots.get_or_insert_default().vectors;
        if let Some(image) = vectors.get(&thread) {
            return Ok(image.clone());
        }
        let image = self.machine.vector_state_in_call(thread)?.image();
        vectors.insert(thread, image.clone());
        Ok(image)
    }

    /// The thread is about to run, or to go on with its slice.
    pub(super) fn forget_vector_state(&mut self, thread: ThreadId) {
        self.snapshots.iter_mut().for_each(|it| drop(it.vectors.remove(&thread)));
    }
}
