//! What the spaces of one machine share: the code cache, and helpers that are ready for use.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use hindsight_abi::layout::NORMAL_TABLE;
use hindsight_translator::{CacheMemory, CodeCache, VirtualCpu};

use super::direct::DirectHost;
use super::{Tallies, TracePlan};
use crate::checks::Checks;
use crate::error::VmmError;
use crate::helper::real::Board;
use crate::helper::{Helper, HelperPool, Shared, wild};
use crate::platform::{Platform, PlatformKind};

/// Every exec needs a helper a moment before it gives one back.
const MOST_IDLE: usize = 3;

#[derive(Clone)]
pub struct Setup {
    pub platform: PlatformKind,
    pub cpu: VirtualCpu,
    pub assertions: bool,
    pub checks: Option<&'static Checks>,
    /// Guests are real processes: see [`crate::helper::real`].
    pub is_real: bool,
}

impl PartialEq for Setup {
    fn eq(&self, other: &Self) -> bool {
        let key = |it: &Self| {
            (
                it.platform,
                it.cpu.feature_names(),
                [it.assertions, it.is_real],
                it.checks.map(std::ptr::from_ref),
            )
        };
        key(self) == key(other)
    }
}

/// Shared memory as the translator writes it.
pub struct Written {
    pub(super) shared: Rc<Shared>,
    pub writes: u64,
}

impl Written {
    pub fn new(shared: &Rc<Shared>) -> Self {
        Self { shared: shared.clone(), writes: 0 }
    }
}

impl CacheMemory for Written {
    fn write(&mut self, address: u64, bytes: &[u8]) {
        match NORMAL_TABLE.contains(&address) {
            true => wild::write_to_table(&self.shared, address, bytes),
            false => self.shared.write(address, bytes),
        }
        self.writes += 1;
    }

    fn patch(&mut self, address: u64, bytes: [u8; 4]) {
        self.shared.patch(address, bytes);
        self.writes += 1;
    }
}

pub struct Host {
    pub setup: Setup,
    pub cache: RefCell<CodeCache<Written>>,
    /// Whether the processor needs telling about new code. QEMU's emulated one does not, and before
    /// version 9.1 it faults on the `iretq` that tells it.
    pub serializes: bool,
    pub tallies: RefCell<Tallies>,
    /// Translations for a tool are made by it, so it never changes.
    pub trace_plan: OnceCell<Rc<dyn TracePlan>>,
    pub(super) direct: DirectHost,
    /// How many spaces have been left running.
    under_way: Cell<usize>,
    idle: RefCell<Vec<(Helper, Box<dyn Platform>)>>,
    pub pool: Rc<HelperPool>,
}

impl Host {
    /// Fails at once if the platform is unavailable.
    pub fn new(setup: Setup) -> Result<Rc<Self>, VmmError> {
        tracing::debug!(platform = setup.platform.name(), "starting a code cache");
        let pool = setup.platform.pool(setup.is_real)?;
        let first = setup.platform.start(&pool, setup.cpu.xcr0())?;
        let cache = CodeCache::new(Written::new(&pool.cache), setup.cpu.clone(), setup.assertions);
        Ok(Rc::new(Self {
            setup,
            cache: RefCell::new(cache),
            serializes: !VirtualCpu::is_emulated(),
            tallies: RefCell::default(),
            trace_plan: OnceCell::new(),
            direct: DirectHost::default(),
            under_way: Cell::new(0),
            idle: RefCell::new(vec![first]),
            pool,
        }))
    }

    pub fn board(&self) -> Option<&Rc<Board>> {
        self.pool.board.as_ref()
    }

    /// A space is left running, or its exit is about to be looked up.
    pub(super) fn count_under_way(&self, change: isize) {
        self.under_way.update(|count| count.saturating_add_signed(change));
        self.cache.borrow_mut().set_in_use(self.under_way.get() != 0);
    }

    /// Whether the cache must drop code before any space can enter it, and others are still in it.
    pub fn is_jammed(&self) -> bool {
        self.under_way.get() != 0 && self.cache.borrow().needs_quiet()
    }

    /// A helper with no guest memory.
    pub(super) fn helper(&self) -> Result<(Helper, Box<dyn Platform>), VmmError> {
        let idle = self.idle.borrow_mut().pop();
        idle.map_or_else(|| self.setup.platform.start(&self.pool, self.setup.cpu.xcr0()), Ok)
    }

    pub(super) fn wants_helper(&self) -> bool {
        self.idle.borrow().len() < MOST_IDLE
    }

    pub(super) fn keep(&self, helper: Helper, platform: Box<dyn Platform>) {
        helper.stop_spinning();
        self.idle.borrow_mut().push((helper, platform));
    }
}
