//! Snapshots of the whole machine, from which a recording that keeps only its end can start.
//!
//! All guests stand still while a snapshot is begun. A large space is then only forked, and another thread reads the
//! fork. Shared memory would go on changing in a fork, so it is copied at once, as small spaces are.
//!
//! No call may be cut short that Linux would have finished, such as a `sendfile`. So a space is copied too if every task
//! that could fork it is in such a call.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::time::Instant;

use hindsight_replay_log::{
    Effect, LogError, ObjectId, PAGE_SIZE, PageOwner, Recipe, Snapshot, SpaceId, ThreadId,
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

type Forked = (Fork, WrittenRuns);

#[derive(Default)]
pub(super) struct Snapshots {
    lineage: Lineage,
    /// The vector states of the threads that have not run since they were last asked.
    vectors: BTreeMap<ThreadId, Vec<u8>>,
}

/// All that a snapshot is made from.
#[derive(Default)]
struct Capture {
    recipe: Recipe,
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
        let Some(Snapshots { lineage, vectors }) = &mut self.snapshots else { return };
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
        if !self.log.is_snapshot_due() || self.machine.threads().next().is_none() {
            return Ok(());
        }
        let start = Instant::now();
        if self.has_vm_out_of_reach() {
            return Ok(());
        }
        self.halt_all();
        if self.has_failed_run() || self.has_vm_out_of_reach() {
            return Ok(());
        }
        self.await_all_copies()?;
        if self.unlogged.is_some() {
            self.event()?;
        }
        self.close().and_then(|()| self.write_all())?;
        let halted = start.elapsed();
        let Some(mut snapshot) = self.log.begin_snapshot()? else { return Ok(()) };
        let captured = self.capture(&mut snapshot).map_err(|error| match error {
            VmmError::Log(error) => error,
            // The kernel is about to hear that a process has been killed.
            VmmError::HelperDied => LogError::Stopped,
            error => LogError::Snapshot(error.to_string()),
        });
        self.log.complete_snapshot(snapshot, move |snapshot| captured?.write(snapshot));
        tracing::debug!(?halted, pause = ?start.elapsed(), "a snapshot");
        Ok(())
    }

    /// Only a task can get at the registers in a VM, so a snapshot waits while all of one's are in fragile calls.
    fn has_vm_out_of_reach(&self) -> bool {
        let is_known = |id| self.snapshots.as_ref().is_some_and(|it| it.vectors.contains_key(&id));
        self.machine.threads().filter(|it| it.vector.is_none() && !is_known(it.info.id)).any(
            |thread| {
                let helper = self.machine.memory(thread.info.space).map(|it| it.helper());
                helper.is_ok_and(|it| {
                    it.has_vm() && it.living_task().is_some() && it.spare_task().is_none()
                })
            },
        )
    }

    fn capture(&mut self, snapshot: &mut Snapshot) -> Result<Capture, VmmError> {
        let mut capture = Capture::default();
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
        for (space, forked) in self.fork_spaces()? {
            self.capture_space(space, forked, &mut capture, snapshot)?;
        }
        for thread in Vec::from_iter(self.machine.threads().map(|it| it.info.id)) {
            let image = self.vector_image(thread)?;
            recipe::add_thread(&mut capture.recipe, self.machine.thread(thread)?, Some(image));
        }
        Ok(capture)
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

    fn has_spare_task(&self, space: SpaceId) -> Result<bool, VmmError> {
        Ok(self.machine.memory(space)?.helper().spare_task().is_some())
    }

    fn scan(&self, space: SpaceId, scan: Scan) -> Result<WrittenRuns, VmmError> {
        let memory = self.machine.memory(space)?;
        let written = memory.scan_for_writes(memory.regions().iter(), scan);
        memory.helper().check_alive().and(written)
    }

    /// Gives every space, and for each large one a fork and the coarse runs of all its regions. Linux makes the forks side by side.
    fn fork_spaces(&mut self) -> Result<Vec<(SpaceId, Option<Forked>)>, VmmError> {
        let spaces = Vec::from_iter(self.machine.space_ids());
        // To reap takes a task of the parent's, whose own fork may be under way by then.
        for &space in &spaces {
            if self.has_spare_task(space)? {
                self.reap_forks(space)?;
            }
        }
        let begun = Vec::from_iter(spaces.iter().map(|&space| {
            let helper = self.machine.memory(space)?.helper();
            if !self.has_spare_task(space)? || helper.private_page_count()? < FEWEST_FORKED {
                return Ok(None);
            }
            let all = self.scan(space, Scan::Coarse)?;
            Ok(helper.begin_copy()?.map(|forking| (forking, all)))
        }));
        // Each is finished, whatever has become of the others.
        let finished = Vec::from_iter(spaces.into_iter().zip(begun).map(|(space, begun)| {
            let begun: Result<_, VmmError> = begun;
            let Some((forking, all)) = begun? else { return Ok((space, None)) };
            let kept = all.iter().filter(|it| !self.machine.objects.may_change(&it.0));
            let runs = Vec::from_iter(kept.flat_map(|it| it.1.clone()));
            Ok((space, self.finish_fork(space, forking, runs.into_iter())?.map(|fork| (fork, all))))
        }));
        finished.into_iter().collect()
    }

    fn capture_space(
        &mut self,
        space: SpaceId,
        forked: Option<Forked>,
        capture: &mut Capture,
        snapshot: &mut Snapshot,
    ) -> Result<(), VmmError> {
        let has_task = self.has_spare_task(space)?;
        let (all, copied) = match forked {
            Some((fork, all)) => {
                let (copied, kept) =
                    all.iter().cloned().partition(|it| self.machine.objects.may_change(&it.0));
                capture.forks.push((space, fork, kept));
                (all, copied)
            }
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
