//! How the memory of a space begins and ends.

use std::ops::Range;
use std::rc::Rc;

use hindsight_replay_log::{AddrRange, Backing, UserAddr};
use hindsight_translator::{Access, View};

use super::direct::Direct;
use super::host::{Host, Written};
use super::memory::{Contents, Memory};
use super::trace::Trace;
use crate::checks::ZONE;
use crate::error::VmmError;
use crate::helper::real::Keeper;
use crate::helper::{Call, Helper, PageMap, arg};
use crate::objects::Objects;
use crate::platform::{self, Platform, PlatformKind};
use crate::regions::{USER_RANGE, usable_parts};

impl Memory {
    pub fn new(host: &Rc<Host>, contents: Contents) -> Result<Self, VmmError> {
        let (helper, platform) = host.helper()?;
        Ok(Self { contents, ..Self::with(host, helper, platform) })
    }

    /// A copy that can be read and copied, but not run.
    pub fn freeze(&self) -> Result<Self, VmmError> {
        self.make_deferred()?;
        let frozen = self.copy_into(self.helper.fork()?, platform::none());
        frozen.rest();
        Ok(frozen)
    }

    pub fn fork(&self) -> Result<Self, VmmError> {
        self.make_deferred()?;
        let (helper, setup) = (self.helper.fork()?, &self.host.setup);
        self.rest();
        let platform = setup.platform.install(&helper, setup.cpu.xcr0())?;
        Ok(self.copy_into(helper, platform))
    }

    /// The memory of a child that the selected task of a real process makes with these flags of `clone`.
    pub fn fork_real(&self, flags: u64) -> Result<Self, VmmError> {
        self.make_deferred()?;
        let (helper, setup) = (self.helper.fork_real(flags)?, &self.host.setup);
        // The descriptors of a VM would take the place of the parent's.
        let shares_table = flags & arg(libc::CLONE_FILES) != 0;
        let kind = if shares_table || !self.aliases.is_empty() {
            PlatformKind::Process
        } else {
            setup.platform
        };
        let platform = kind.install(&helper, setup.cpu.xcr0()).inspect_err(|_| helper.discard())?;
        self.is_leaf.set(false);
        Ok(Self { is_leaf: true.into(), ..self.copy_into(helper, platform) })
    }

    /// Long runs of pages that it has not written since it was forked. A page that it had would be its alone.
    pub fn inherited_runs(&self) -> Result<Vec<AddrRange>, VmmError> {
        const SHORTEST: u64 = 1 << 20;
        if !self.is_leaf.get() {
            return Ok(Vec::new());
        }
        let (pages, mut runs) = (self.helper.private_pages()?, Vec::new());
        for range in self.writable_once.iter().map(|it| it.range).filter(|it| it.len() >= SHORTEST)
        {
            let shared = pages.shared_within(range.start.0..range.end.0)?.into_iter();
            runs.extend(
                shared.map(|it| AddrRange::new(it.start, it.end)).filter(|it| it.len() >= SHORTEST),
            );
        }
        Ok(runs)
    }

    /// No thread is left in it. Has a process of ours keep these runs readable, once the guest's is gone.
    pub fn keep(&self, runs: impl Iterator<Item = Range<u64>>) -> Result<Option<Keeper>, VmmError> {
        if !self.aliases.is_empty() || self.helper.has_vm() || self.files_may_shrink {
            return Ok(None);
        }
        let shared = self.regions.iter().filter(|it| matches!(it.backing, Backing::Shared { .. }));
        self.helper.keep_memory(&self.keepers_calls(shared.map(|it| it.range), runs))
    }

    /// The same with a copy, while the guest goes on. None of the runs may show an object that can change.
    pub fn keep_copy(
        &self,
        objects: &Objects,
        runs: impl Iterator<Item = Range<u64>>,
    ) -> Result<Option<(Keeper, PageMap, Helper)>, VmmError> {
        // The pages that it shares with the copy are not its parent's.
        self.is_leaf.set(false);
        let changeable = self.regions.iter().filter(|it| objects.may_change(it)).map(|it| it.range);
        self.helper.keep_copy(&self.keepers_calls(changeable.chain(self.aliases.ranges()), runs))
    }

    /// A mapping holds its file open, and so its locks. So a keeper unmaps those of `files`.
    fn keepers_calls(
        &self,
        files: impl Iterator<Item = AddrRange>,
        runs: impl Iterator<Item = Range<u64>>,
    ) -> Vec<Call> {
        let unmap = files.map(|it| Call::new(libc::SYS_munmap, &[it.start.0, it.len()]));
        let hidden =
            runs.filter(|run| self.regions.accessible(UserAddr(run.start), 1, Access::Read) == 0);
        let show = hidden.map(|run| {
            Call::new(libc::SYS_mprotect, &[run.start, run.end - run.start, arg(libc::PROT_READ)])
        });
        unmap.chain(show).collect()
    }

    /// The empty memory that the selected task of a real process has after `execve`.
    pub fn exec(&self) -> Result<Self, VmmError> {
        let (helper, setup) = (self.helper.exec()?, &self.host.setup);
        self.rest();
        helper.map_cache(setup.platform.cache_protection())?;
        let platform = setup.platform.install(&helper, setup.cpu.xcr0())?;
        Ok(Self::with(&self.host, helper, platform))
    }

    /// From now on its code runs in the helper itself.
    pub fn leave_vm(&mut self) -> Result<(), VmmError> {
        self.platform.admit_all(&self.helper)
    }

    /// A process of the space has been killed, and another may go on in it.
    pub fn recover(&mut self) -> Result<(), VmmError> {
        match self.helper.living_task() {
            // It may have been halfway through masking a page.
            Some(_) => self.platform.recover(&self.helper).and(self.unmask(0..u64::MAX)),
            None => Ok(()),
        }
    }

    /// Leaves the helper for another space, if one is wanted.
    pub fn end(mut self) -> Result<(), VmmError> {
        if self.helper.is_real() {
            return self.helper.check_and_empty_table().map(|()| self.retire());
        }
        self.helper.check_for_wild_stores()?;
        self.retire();
        let is_kept = self.host.wants_helper() && self.platform.is_reusable();
        // A mapping holds its file open, and so its locks, which must be gone when we return.
        let shares = self.regions.iter().any(|it| matches!(it.backing, Backing::Shared { .. }));
        if is_kept || shares {
            for part in
                usable_parts(USER_RANGE).into_iter().chain(self.host.setup.checks.map(|_| ZONE))
            {
                let range = [part.start.0, part.len()];
                self.helper.require("empty a helper process", libc::SYS_munmap, &range)?;
            }
        }
        if is_kept {
            self.host.keep(self.helper, self.platform);
        }
        Ok(())
    }

    pub fn belongs_to(&self, host: &Rc<Host>) -> bool {
        Rc::ptr_eq(&self.host, host)
    }

    /// Ends it without waiting.
    pub fn abandon(mut self) {
        self.retire();
    }

    fn retire(&mut self) {
        self.collect_tallies();
        self.end_search();
        self.cached(|cache, view| cache.release(view));
    }

    fn copy_into(&self, helper: Helper, platform: Box<dyn Platform>) -> Self {
        let (regions, writable_once) = (self.regions.clone(), self.writable_once.clone());
        Self {
            shadows: self.shadows.clone(),
            aliases: self.aliases.fork(),
            regions,
            writable_once,
            contents: self.contents,
            guards: self.guards.clone(),
            direct: self.direct.clone(),
            files_may_shrink: self.files_may_shrink,
            may_copy_changeable_pages: self.may_copy_changeable_pages,
            small_pages: self.small_pages.clone(),
            ..Self::with(&self.host, helper, platform)
        }
    }

    fn with(host: &Rc<Host>, helper: Helper, platform: Box<dyn Platform>) -> Self {
        let (host, mut view) = (host.clone(), View::new(Written::new(helper.shared())));
        if helper.is_real() {
            view.note_blank_table();
        }
        let (
            regions,
            writable_once,
            code_pages,
            watched,
            guards,
            tallied,
            windows,
            deferred,
            read_pages,
        ) = Default::default();
        let mut memory = Self {
            trace: Trace::default(),
            direct: Direct::new(&host.direct),
            host,
            helper,
            platform,
            regions,
            view,
            code_pages,
            writable_once,
            watched,
            guards,
            tallied,
            windows,
            deferred,
            read_pages,
            contents: Contents::Real,
            source: None,
            search: None,
            changed_pages: Default::default(),
            shadows: Default::default(),
            aliases: Default::default(),
            files_may_shrink: false,
            may_copy_changeable_pages: false,
            small_pages: Default::default(),
            is_leaf: Default::default(),
        };
        memory.regions.obstacle =
            memory.helper.sealed.clone().map(|it| AddrRange::new(it.start, it.end));
        memory.close_windows(USER_RANGE);
        memory.publish_routes();
        memory.restart_checks();
        memory
    }
}
