//! A replay that can go to any moment, and backward.
//!
//! There is only one way to reach a moment: restore a checkpoint before it and replay, with every
//! check on. Where checkpoints are taken depends on the host's speed, so no result may depend on it.

mod blame;
mod checkpoints;
mod disk;
mod diversion;
mod failures;
mod reverse;
mod seek;

use std::ops::{Deref, DerefMut};
use std::rc::Rc;
use std::time::Instant;

use hindsight_replay_log::{Moment, Recording};

pub use self::blame::Blame;
use self::checkpoints::{Checkpoints, Held};
use self::disk::Disk;
pub use self::disk::cached_checkpoints;
use self::diversion::Diversion;
use self::failures::Failures;
pub use self::failures::Found;
pub use self::reverse::Reverse;
use crate::replay::{
    Console, Course, Pause, Place, Replay, ReplayError, ReplayOptions, Resume, Spot,
};
use crate::space::Site;

/// On the way to a known place, a checkpoint is left each time the distance falls by this factor.
const CLOSING_IN: u64 = 4;
/// Less work than this is quicker to replay than to fork for.
const NEAR: u64 = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Debugging,
    /// It will seldom go back, so checkpoints are far apart.
    Replaying,
}

/// Whoever waits for the timeline.
pub trait Observer {
    /// Is asked every few milliseconds and at every event, so keep it cheap.
    fn interrupted(&mut self) -> bool;

    /// Whether a breakpoint, watch, signal or system call counts. The replay stands where a forward
    /// run would pause.
    fn wants(&mut self, _replay: &mut Replay, _pause: &Pause) -> bool {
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
    spot: Spot,
    place: Place,
    /// Emptied if it comes to take too much memory.
    saved: Rc<Held>,
}

pub struct Timeline {
    replay: Replay,
    checkpoints: Checkpoints,
    disk: Disk,
    failures: Failures,
    /// Sites that have the same name count as one.
    name_of: Box<dyn Fn(Site) -> String>,
    /// Moments that follow each other, as the last search backward found them.
    trail: Vec<Spot>,
    diversion: Option<Diversion>,
}

impl Deref for Timeline {
    type Target = Replay;

    fn deref(&self) -> &Replay {
        &self.replay
    }
}

impl DerefMut for Timeline {
    fn deref_mut(&mut self) -> &mut Replay {
        &mut self.replay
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
        let mut replay = Replay::open(recording, options, console)?;
        let checkpoints = Checkpoints::new(replay.save()?, purpose);
        let disk = Disk::open(recording, options.checks);
        let failures = Failures::load(&disk, options);
        let name_of = Box::new(|site| format!("{site:?}"));
        Ok(Self {
            replay,
            checkpoints,
            disk,
            failures,
            name_of,
            trail: Vec::new(),
            diversion: None,
        })
    }

    pub fn resume(
        &mut self,
        how: Resume,
        observer: &mut dyn Observer,
    ) -> Result<Pause, ReplayError> {
        self.forward(Course::forward(how, Moment::END), observer)
    }

    /// Continues, and pauses at the latest at the first moment that is not before `until`.
    pub fn resume_until(
        &mut self,
        until: Moment,
        observer: &mut dyn Observer,
    ) -> Result<Pause, ReplayError> {
        self.forward(Course::forward(Resume::Continue, until), observer)
    }

    pub fn bookmark(&mut self) -> Result<Bookmark, ReplayError> {
        self.end_diversion()?;
        let (spot, place) = (self.replay.spot(), self.replay.place.clone());
        Ok(Bookmark { spot, place, saved: self.checkpoints.hold(&mut self.replay)? })
    }

    pub fn return_to(
        &mut self,
        Bookmark { spot, place, saved }: &Bookmark,
    ) -> Result<(), ReplayError> {
        self.diversion = None;
        if let Some(saved) = saved.borrow().as_ref().filter(|it| it.machine.objects.is_intact()) {
            return self.replay.restore(saved);
        }
        self.restore_before(spot.moment, &|_| true, &mut || false)?;
        self.go_quietly(spot.moment, None, &mut || false)?;
        self.replay.place.clone_from(place);
        Ok(())
    }

    /// Sets the most memory that checkpoints and bookmarks may hold.
    pub fn cap_checkpoints(&mut self, bytes: u64) {
        self.checkpoints.cap = bytes;
    }

    /// Keeps a checkpoint here for good.
    pub fn checkpoint(&mut self) -> Result<(), ReplayError> {
        self.end_diversion()?;
        self.checkpoints.take(&mut self.replay, true);
        Ok(())
    }

    fn forward(
        &mut self,
        course: Course,
        observer: &mut dyn Observer,
    ) -> Result<Pause, ReplayError> {
        self.end_diversion()?;
        self.replay.place.shown.stepped = None;
        loop {
            let pause = self.travel(course, None, observer)?;
            let counts = match pause {
                Pause::Failure(_) => self.replay.follows_current_thread(),
                _ => !pause.is_optional() || observer.wants(&mut self.replay, &pause),
            };
            if counts {
                return Ok(pause);
            }
        }
    }

    /// Advances to the next pause, and leaves checkpoints on the way. They get denser toward `aim`.
    fn travel(
        &mut self,
        course: Course,
        aim: Option<u64>,
        observer: &mut dyn Observer,
    ) -> Result<Pause, ReplayError> {
        let from = self.replay.moment();
        let pause = loop {
            let distance = aim.map_or(0, |aim| aim.saturating_sub(self.replay.place.work()));
            let stop = aim.filter(|_| distance > NEAR).map(|aim| aim - distance / CLOSING_IN);
            let leg =
                Course { work: stop.map_or(course.work, |stop| stop.min(course.work)), ..course };
            let (due, mut is_interrupted) = (self.checkpoints.due(), false);
            let pause = self.replay.advance(&leg, &mut || {
                is_interrupted = observer.interrupted();
                is_interrupted || Instant::now() >= due
            })?;
            let work = self.replay.place.work();
            if pause != Pause::Interrupted || is_interrupted || work >= course.work {
                break pause;
            }
            if work >= leg.work {
                self.checkpoints.take(&mut self.replay, false);
            } else if let Some(saved) = self.checkpoints.take_periodic(&mut self.replay) {
                self.disk.save_if_far(&saved, &mut || _ = observer.interrupted());
            }
        };
        if course.evaluates && self.replay.options.assertions {
            self.note_evaluated(from, &pause, observer);
        }
        Ok(pause)
    }
}
