//! The detectors' replay in place of that of the assertions, for as long as there are none.
//!
//! Both make the same checks and have the same output, so a second one would only take a core. It is needed again once the
//! program comes near an assertion, or has something to debug that is far enough in to want that one's checkpoints.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};

use hindsight_vmm::{Moment, Replay, Tallies};

use super::job::{Ending, STRETCH, Stretch};
use super::output::{Output, Relay};
use crate::findings::Onlooker;

/// What takes the detectors less than this, a debugger replays in about two seconds.
const FAR: Duration = Duration::from_secs(8);

/// A stretch, and what was printed in it.
pub type Passage = (Vec<Output>, Stretch);

/// Whoever reads the passages must go on from the last one unless it ends the recording.
pub fn channel() -> (SyncSender<Passage>, Receiver<Passage>) {
    sync_channel(2)
}

pub struct StandIn {
    /// `None` once it has given up.
    sender: Option<SyncSender<Passage>>,
    /// Nor is any output kept then.
    output: Rc<RefCell<Option<Vec<Output>>>>,
    began: Instant,
    due: Instant,
}

impl StandIn {
    pub fn new(sender: SyncSender<Passage>) -> Self {
        let output = Rc::new(RefCell::new(Some(Vec::new())));
        let began = Instant::now();
        Self { sender: Some(sender), output, began, due: began + STRETCH }
    }

    fn send(&mut self, replay: &Replay, reached: Moment, ending: Ending) {
        let (work, digest, tallies, alarms) =
            (replay.work(), replay.digest(), Tallies::new(), Default::default());
        let stretch = Stretch { reached, work, digest, tallies, alarms, ending };
        let output = self.output.replace(Some(Vec::new())).unwrap_or_default();
        if self.sender.as_ref().is_none_or(|sender| sender.send((output, stretch)).is_err()) {
            self.give_up();
        }
        self.due = Instant::now() + STRETCH;
    }

    /// Says whether it still stands in.
    fn check(&mut self, replay: &Replay, has_findings: bool) -> bool {
        let wants_checkpoints = has_findings && self.began.elapsed() > FAR;
        if wants_checkpoints || replay.has_skipped_sites() || replay.has_noted_events() {
            self.give_up();
        }
        self.sender.is_some()
    }

    fn give_up(&mut self) {
        self.sender = None;
        self.output.take();
    }
}

impl Onlooker for StandIn {
    fn begin(&mut self, replay: &mut Replay) {
        let kept = self.output.clone();
        let keep = move |output| kept.borrow_mut().as_mut().map_or((), |it| it.push(output));
        replay.set_console(Box::new(Relay::new(keep)));
        replay.watch_text(crate::crashes::raises_alarm);
    }

    fn look(&mut self, replay: &Replay, has_findings: bool) {
        if self.check(replay, has_findings) && !replay.has_arrived() && Instant::now() >= self.due {
            self.send(replay, replay.moment(), Ending::Paused);
        }
    }

    fn end(&mut self, replay: &mut Replay, has_findings: bool) {
        let is_over = matches!(replay.next_turn(), Ok(None));
        // The other replay will meet any error too, and report it.
        if is_over && self.check(replay, has_findings) && replay.finish().is_ok() {
            self.send(replay, Moment::END, Ending::End(replay.exit_status()));
        }
        self.give_up();
    }
}
