//! A replay that can go to any moment, and backward.
//!
//! A [`ReplaySession`] adds what a debugger stops for to the VMM's replay, and a [`Timeline`] adds
//! checkpoints to that.
//!
//! There is only one way to reach a moment: restore a checkpoint before it and replay, with every
//! check on. Where checkpoints are taken depends on the host's speed, so no result may depend on it.

mod checkpoints;
mod disk;
mod diversion;
mod exec;
mod experiments;
mod failures;
mod reverse;
mod seek;
mod session;

use std::cell::Cell;
use std::ops::{Deref, DerefMut, Range};
use std::rc::Rc;
use std::time::{Duration, Instant};

use hindsight_replay_log::{Moment, Recording};
use hindsight_vmm::{Console, Mark, Position, ReplayError, ReplayOptions, Site};

use self::checkpoints::{Checkpoints, Held};
use self::disk::Disk;
pub use self::disk::cached_checkpoints;
use self::diversion::Diversion;
pub use self::experiments::ThreadState;
use self::failures::Failures;
pub use self::failures::Found;
pub use self::reverse::{Reverse, Scan};
pub use self::session::{BreakpointSet, Hit, Origin, ReplaySession, Resume, StopReason};
use self::session::{History, RunPlan};
pub use self::session::{Watch, WatchKind, Writer};

/// On the way to a known place, a checkpoint is left each time the distance falls by this factor.
const CLOSING_IN: u64 = 4;
/// Less work than this is quicker to replay than to fork for.
const NEAR: u64 = 1 << 18;
/// A replay that is to pause, and has not got anywhere yet, goes on for this long.
const SHORTEST_LEG: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Debugging,
    /// It will seldom go back, so checkpoints are far apart.
    Replaying,
}

/// Whoever waits for the timeline.
pub trait Observer {
    /// Is asked every few milliseconds and at many events, so keep it cheap.
    fn interrupted(&mut self) -> bool;

    /// Whether a breakpoint, watch, signal or system call counts. The replay stands where a forward
    /// run would stop.
    fn wants(&mut self, _session: &mut ReplaySession, _stop: &StopReason) -> bool {
        true
    }
}

impl<F: FnMut() -> bool> Observer for F {
    fn interrupted(&mut self) -> bool {
        self()
    }
}

/// A state to come back to, exactly.
pub struct Bookmark {
    mark: Mark,
    position: Position,
    history: History,
    /// Emptied if it comes to take too much memory.
    checkpoint: Rc<Held>,
}

pub struct Timeline {
    session: ReplaySession,
    checkpoints: Checkpoints,
    disk: Disk,
    failures: Failures,
    /// Sites that have the same name count as one.
    name_of: Box<dyn Fn(Site) -> String>,
    /// Moments that follow each other, as the last search backward found them.
    trail: Vec<Mark>,
    /// The work of the stretch that such a search last began.
    scanned: Range<u64>,
    scan_gauge: Rc<Cell<u64>>,
    diversion: Option<Diversion>,
}

impl Deref for Timeline {
    type Target = ReplaySession;

    fn deref(&self) -> &ReplaySession {
        &self.session
    }
}

impl DerefMut for Timeline {
    fn deref_mut(&mut self) -> &mut ReplaySession {
        &mut self.session
    }
}

impl Timeline {
    /// It stands at the first instruction.
    pub fn open(
        recording: &Recording,
        options: ReplayOptions,
        console: Box<dyn Console>,
        purpose: Purpose,
    ) -> Result<Self, ReplayError> {
        let mut session = ReplaySession::open(recording, options, console)?;
        let checkpoints = Checkpoints::new(session.save()?, purpose);
        let disk = Disk::open(recording, options.checks);
        let failures = Failures::load(&disk, options);
        let name_of = Box::new(|site| format!("{site:?}"));
        Ok(Self {
            session,
            checkpoints,
            disk,
            failures,
            name_of,
            trail: Vec::new(),
            scanned: 0..0,
            scan_gauge: Rc::default(),
            diversion: None,
        })
    }

    pub fn resume(
        &mut self,
        how: Resume,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        self.forward(RunPlan::forward(how, Moment::END), observer)
    }

    /// Continues for a caller that wants only output and failures, and so with groups running at the same time. It
    /// stops at the latest at the first moment that is not before `until`.
    /// After `pause` it is interrupted too, but only once it has got somewhere, and where that wastes nothing.
    pub fn evaluate_until(
        &mut self,
        until: Moment,
        pause: Option<Instant>,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        self.forward(
            RunPlan { evaluates: true, prints: true, pause, ..RunPlan::straight_to(until) },
            observer,
        )
    }

    pub fn bookmark(&mut self) -> Result<Bookmark, ReplayError> {
        self.end_diversion()?;
        let (mark, position) = (self.mark(), self.position().clone());
        let history = self.history().clone();
        Ok(Bookmark {
            mark,
            position,
            history,
            checkpoint: self.checkpoints.hold(&mut self.session)?,
        })
    }

    pub fn return_to(&mut self, bookmark: &Bookmark) -> Result<(), ReplayError> {
        let Bookmark { mark, position, history, checkpoint } = bookmark;
        self.diversion = None;
        if let Some(checkpoint) = checkpoint.borrow().as_ref().filter(|it| it.snapshot.is_intact())
        {
            return self.session.restore(checkpoint);
        }
        self.restore_before(mark.moment, &|_| true, &mut || false)?;
        self.go_quietly(mark.moment, None, &mut || false)?;
        self.session.replay_mut().set_position(position.clone());
        self.session.set_history(history.clone());
        Ok(())
    }

    /// Lets `explore` move the timeline, which meanwhile has no breakpoint and follows no process, and
    /// then puts everything back.
    pub fn excursion<T>(
        &mut self,
        explore: impl FnOnce(&mut Self) -> Result<T, ReplayError>,
    ) -> Result<T, ReplayError> {
        let bookmark = self.bookmark()?;
        let followed = self.replace_followed(None);
        let breakpoints = self.replace_breakpoints(BreakpointSet::default());
        let result = explore(self);
        self.replace_followed(followed);
        self.replace_breakpoints(breakpoints);
        self.return_to(&bookmark)?;
        result
    }

    /// Sets the most memory that checkpoints and bookmarks may hold.
    pub fn cap_checkpoints(&mut self, bytes: u64) {
        self.checkpoints.cap = bytes;
    }

    /// Keeps a checkpoint here for good.
    pub fn checkpoint(&mut self) -> Result<(), ReplayError> {
        self.end_diversion()?;
        self.checkpoints.take(&mut self.session, true);
        Ok(())
    }

    fn forward(
        &mut self,
        plan: RunPlan,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        self.end_diversion()?;
        self.session.cancel_step();
        loop {
            let stop = self.travel(plan, None, observer)?;
            let counts = match stop {
                StopReason::Failure(_) => self.session.follows_current_thread(),
                _ => !stop.is_optional() || observer.wants(&mut self.session, &stop),
            };
            if counts {
                return Ok(stop);
            }
        }
    }

    /// Advances to the next stop, and leaves checkpoints on the way. They get denser toward `aim`.
    fn travel(
        &mut self,
        plan: RunPlan,
        aim: Option<u64>,
        observer: &mut dyn Observer,
    ) -> Result<StopReason, ReplayError> {
        let from = self.session.moment();
        let stop = loop {
            let distance = aim.map_or(0, |aim| aim.saturating_sub(self.session.work()));
            let next = aim.filter(|_| distance > NEAR).map(|aim| aim - distance / CLOSING_IN);
            let work = next.map_or(plan.work, |next| next.min(plan.work));
            let (due, soonest) = (self.checkpoints.due(), Instant::now() + SHORTEST_LEG);
            let pause = plan.pause.map_or(due, |it| due.min(it.max(soonest)));
            let leg = RunPlan { work, pause: Some(pause), ..plan };
            let mut is_interrupted = false;
            let (began, work_before) = (Instant::now(), self.session.work());
            let stop = self.session.advance(&leg, &mut || {
                is_interrupted = observer.interrupted();
                is_interrupted
            })?;
            if let Some(start) = self.session.torn_at() {
                self.restore_before(start, &|_| true, &mut || false)?;
                self.go_quietly(start, None, &mut || false)?;
                if is_interrupted {
                    break stop;
                }
                continue;
            }
            let work = self.session.work();
            if plan.observes {
                self.scan_gauge
                    .set(self.scanned.end.saturating_sub(work).saturating_add(self.scanned.start));
            } else {
                // Breakpoints and watches would make replay seem slower than it is.
                self.disk.note_replay(began.elapsed(), work.saturating_sub(work_before));
            }
            let has_paused =
                plan.pause.is_some_and(|it| it <= Instant::now()) && self.session.moment() != from;
            if stop != StopReason::Interrupted || is_interrupted || work >= plan.work {
                break stop;
            }
            if work >= leg.work {
                self.checkpoints.take(&mut self.session, false);
            } else if due <= Instant::now()
                && let Some(checkpoint) = self.checkpoints.take_periodic(&mut self.session)
            {
                self.disk.save_if_far(&checkpoint, &mut || _ = observer.interrupted());
            }
            if has_paused {
                break stop;
            }
        };
        if plan.evaluates && self.session.options().assertions {
            self.note_evaluated(from, &stop, observer);
        }
        Ok(stop)
    }
}
