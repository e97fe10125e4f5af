//! When a real thread runs [directly](hindsight_abi::direct).
//!
//! A space whose balance has run out is translated. It then saves up what direct execution would have spared it, and
//! buys a new balance with that, each time at twice the price.

mod pages;

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use hindsight_abi::direct::{MOST_BALANCE, TRAP_COST};
use hindsight_replay_log::UserAddr;
use hindsight_translator::{ExitKind, VirtualCpu};
use rangemap::RangeSet;

use super::{CacheExit, Memory};
use crate::error::VmmError;
use crate::objects::Objects;

// All are in timestamp counts.
const FIRST_BALANCE: i64 = 1000 * TRAP_COST;
const BOUGHT_BALANCE: i64 = 500 * TRAP_COST;
const LOWEST_PRICE: i64 = 3_000_000;
const HIGHEST_PRICE: i64 = 1000 * LOWEST_PRICE;
/// What it costs to leave the cache for the VMM, and on top of that to translate what is missing.
const EXIT_COST: i64 = 15_000;
const TRANSLATION_COST: i64 = 30_000;
/// What it costs to translate the code that runs on a page which no process has come to before.
const COLD_PAGE_COST: i64 = 24 * TRAP_COST;
/// What translated code loses with each tick.
const TICK_COST: i64 = 3;

/// So much code is never all translated, however many processes run it.
const LARGE: u64 = 4 << 20;
const FIRST_PROGRAMS: u8 = 3;
/// Code to which a direct branch leaves the cache more often than this is translated.
const MOST_DETOURS: u8 = 3;
/// After an anchor a space is translated for so many times what that has cost, and each time for twice as long.
const ANCHOR_PENALTY: u32 = 50;
const MOST_DOUBLINGS: u32 = 8;

/// What a fork inherits.
#[derive(Clone)]
pub struct Direct {
    balance: i64,
    savings: i64,
    price: i64,
    /// The end of the last anchor's penalty, its length, and how often that has doubled.
    penalty: Option<(Instant, Duration, u32)>,
    /// The helper may have lost some, and may have others that have no hazard either. All masked pages are among them.
    executable: RangeSet<u64>,
    /// The code that has been read. The host may still be reading it, for a call that waits.
    exposed: RangeSet<u64>,
    hides_counter: bool,
    /// The traps that the VMM knows of, since it was last shown a fault on a page that has `rdtsc`.
    other_traps: u64,
    /// The host has refused to make a page executable, as it does on a `noexec` mount.
    is_impossible: bool,
    /// What the present run had retired, and how many traps its calls would have taken, when it last left the cache.
    seen: (u64, u64),
}

impl Direct {
    /// Much of what a new program runs at first has been run by others, so only the first few start with a balance.
    pub fn new(host: &DirectHost) -> Self {
        host.programs.update(|count| count.saturating_add(1));
        Self {
            balance: if host.programs.get() <= FIRST_PROGRAMS { FIRST_BALANCE } else { 0 },
            savings: 0,
            price: LOWEST_PRICE,
            penalty: None,
            executable: RangeSet::new(),
            exposed: RangeSet::new(),
            hides_counter: false,
            other_traps: 0,
            is_impossible: false,
            seen: (0, 0),
        }
    }

    fn save(&mut self, amount: i64) {
        self.savings = self.savings.saturating_add(amount).max(0);
        if self.balance <= 0 && self.savings >= self.price {
            (self.balance, self.price) = (BOUGHT_BALANCE, HIGHEST_PRICE.min(2 * self.price));
        }
        if self.balance > 0 {
            self.savings = 0;
        }
    }
}

/// What the spaces of one machine share.
#[derive(Default)]
pub struct DirectHost {
    /// It is wanted, and the host can trap all that it needs to.
    is_on: Cell<bool>,
    /// It has no execute-only memory.
    cannot_mask: Cell<bool>,
    programs: Cell<u8>,
    /// How often the cache has been left for each of some addresses.
    detours: RefCell<rustc_hash::FxHashMap<u64, u8>>,
}

impl Memory {
    /// Call before each run. Says whether the run may go direct, which it does only if that is `wanted`.
    pub(super) fn allow_direct(&mut self, is_wanted: bool, is_uncounted: bool) -> bool {
        if !self.helper.is_real() {
            return false;
        }
        let is_allowed = is_wanted && (is_uncounted || self.can_go_direct());
        let (given, state) = (&self.shared().settings().direct, &self.shared().control().direct);
        given.is_allowed.update(is_allowed.into());
        state.is_uncounted.set(is_uncounted.into());
        state.since.set(0);
        state.clock_reads.set(0);
        self.direct.seen = (0, 0);
        is_allowed
    }

    pub fn can_go_direct(&self) -> bool {
        !self.direct.is_impossible
            && self.host.direct.is_on.get()
            && !self.helper.has_vm()
            && self.direct.penalty.is_none_or(|(end, ..)| end <= Instant::now())
            && self.are_shadows_fenced()
    }

    /// Call for the first space, before it has run.
    pub fn turn_on_direct_execution(&self) -> Result<(), VmmError> {
        // QEMU reports a branch to an address that is not canonical at that address.
        let is_on =
            !VirtualCpu::is_emulated() && !self.helper.has_vm() && self.helper.prepare_traps()?;
        tracing::debug!(is_on, "direct execution");
        self.host.direct.is_on.set(is_on);
        Ok(())
    }

    /// Whether the thread that ran last has run directly since its last call in the ring, or the run's start.
    pub fn is_uncounted(&self) -> bool {
        let (given, state) = (&self.shared().settings().direct, &self.shared().control().direct);
        given.is_allowed.get() != 0 && state.is_uncounted.get() != 0
    }

    /// About how long it takes translated code to save up for a new balance.
    pub(super) fn time_to_save(&self) -> Duration {
        Duration::from_nanos(self.direct.price.unsigned_abs() / 2)
    }

    /// Its thread has needed an anchor or a shadow, which has cost this much.
    pub fn penalise(&mut self, cost: Duration) {
        let now = Instant::now();
        let recent = self.direct.penalty.filter(|&(end, length, _)| now < end + 4 * length);
        let doublings = recent.map_or(0, |(.., doublings)| MOST_DOUBLINGS.min(doublings + 1));
        let length = cost * (ANCHOR_PENALTY << doublings);
        self.direct.penalty = Some((now + length, length, doublings));
    }

    /// A run that may go direct has left the cache, having retired `ticks` so far.
    pub(super) fn settle_balance(&mut self, ticks: u64, exit: CacheExit) {
        let control = self.shared().control();
        let spared = if self.direct.hides_counter { 0 } else { control.direct.clock_reads.get() };
        let calls = control.calls.count.get().saturating_sub(spared);
        let balance = control.direct.balance.get();
        let signed = |count: u64| i64::try_from(count).unwrap_or(i64::MAX).min(1 << 40);
        let direct = &mut self.direct;
        let seen = std::mem::replace(&mut direct.seen, (ticks, calls));
        direct.other_traps = direct.other_traps.saturating_add(calls.saturating_sub(seen.1));
        if direct.balance > 0 {
            direct.other_traps = direct.other_traps.saturating_add(1);
            direct.balance = balance.cast_signed().clamp(0, MOST_BALANCE);
            if direct.balance == 0 {
                tracing::debug!(price = direct.price, "a balance has run out");
            } else if direct.balance > MOST_BALANCE / 2 {
                direct.price = LOWEST_PRICE;
            }
            return;
        }
        let last = match exit {
            CacheExit::Exit(ExitKind::Syscall { .. }) => -TRAP_COST,
            CacheExit::Exit(ExitKind::Continue) | CacheExit::Missed => TRANSLATION_COST,
            _ => 0,
        };
        let traps = signed(calls.saturating_sub(seen.1)) * TRAP_COST;
        direct.save(signed(ticks.wrapping_sub(seen.0)) * TICK_COST - traps + last);
    }

    /// Says whether a run that may go direct does so at `rip`, after the exit that was its `last`.
    pub(super) fn goes_direct(
        &mut self,
        objects: &Objects,
        rip: u64,
        last: Option<CacheExit>,
    ) -> Result<bool, VmmError> {
        let is_miss = matches!(last, Some(CacheExit::Missed | CacheExit::Exit(ExitKind::Continue)));
        if is_miss && self.direct.price == LOWEST_PRICE && self.is_in_large_file(rip) {
            self.direct.save(LOWEST_PRICE);
        }
        if self.direct.hides_counter && self.direct.balance <= 0 {
            self.show_counter()?;
        }
        let is_wanted = self.direct.balance > 0
            && !self.helper.must_leave(self.is_uncounted())
            && match last {
                Some(CacheExit::Trapped | CacheExit::Exit(ExitKind::Syscall { .. })) => false,
                Some(CacheExit::NotExecutable { address }) => {
                    self.doubt_execution(address)?;
                    let is_cold = self.is_cold(objects, address);
                    let is_executable = self.make_executable(objects, address, true)?;
                    // That page traps no more, and to translate it would have cost more.
                    let credit = if is_cold { COLD_PAGE_COST } else { 2 * TRAP_COST };
                    self.direct.balance += i64::from(is_executable) * credit;
                    is_executable
                }
                _ if is_miss && self.helper.traps_soon_after(rip) => false,
                Some(CacheExit::Exit(ExitKind::Continue)) => !self.is_frequent_detour(rip),
                _ => true,
            };
        let goes_direct =
            is_wanted && self.make_executable(objects, rip, false)? && self.is_start(objects, rip);
        if matches!(last, Some(CacheExit::Exit(ExitKind::TicksSpent))) {
            self.direct.balance -= EXIT_COST;
        }
        let (given, state) = (&self.shared().settings().direct, &self.shared().control().direct);
        given.hides_counter.update(self.direct.hides_counter.into());
        state.balance.set(self.direct.balance.cast_unsigned());
        state.is_wanted.set(goes_direct.into());
        Ok(goes_direct)
    }

    fn is_in_large_file(&self, rip: u64) -> bool {
        self.regions
            .find(UserAddr(rip))
            .is_some_and(|it| it.range.len() >= LARGE && it.object().is_some())
    }

    fn is_frequent_detour(&self, rip: u64) -> bool {
        let mut detours = self.host.direct.detours.borrow_mut();
        if detours.len() >= 1 << 16 {
            detours.clear();
        }
        let count = detours.entry(rip).or_default();
        *count = count.saturating_add(1);
        *count > MOST_DETOURS
    }
}
