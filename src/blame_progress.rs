//! How far back the search for blame has got, as a line on a terminal.

use std::cell::Cell;
use std::io::{IsTerminal, Write, stderr};
use std::rc::Rc;
use std::time::{Duration, Instant};

use hindsight_timeline::{Observer, Timeline};

use crate::terminal::Unbuffered;

const BETWEEN_LINES: Duration = Duration::from_millis(200);

/// Erases its line when it is dropped.
pub struct BlameProgress<'a> {
    interrupted: &'a mut dyn FnMut() -> bool,
    /// The work at the failure, and how much of it has not been searched.
    failure: u64,
    reached: Rc<Cell<u64>>,
    began: Instant,
    /// When the next line is due. Never, if there is no terminal.
    due: Option<Instant>,
}

impl<'a> BlameProgress<'a> {
    /// The timeline stands at the failure.
    pub fn new(timeline: &Timeline, interrupted: &'a mut dyn FnMut() -> bool) -> Self {
        let (failure, reached, began) = (timeline.work(), timeline.scan_gauge(), Instant::now());
        reached.set(failure);
        let due = stderr().is_terminal().then_some(began);
        Self { interrupted, failure, reached, began, due }
    }
}

impl Observer for BlameProgress<'_> {
    fn interrupted(&mut self) -> bool {
        if self.due.is_some_and(|due| Instant::now() >= due) {
            let searched = u128::from(self.failure.saturating_sub(self.reached.get()));
            let share = searched * 100 / u128::from(self.failure.max(1));
            let seconds = self.began.elapsed().as_secs();
            show(&format!("hindsight: searching for blame: {share}% of the way back, {seconds}s"));
            self.due = Some(Instant::now() + BETWEEN_LINES);
        }
        (self.interrupted)()
    }
}

impl Drop for BlameProgress<'_> {
    fn drop(&mut self) {
        if self.due.is_some_and(|due| due > self.began) {
            show("");
        }
    }
}

fn show(line: &str) {
    // A line that wraps cannot be erased.
    let columns = rustix::termios::tcgetwinsize(stderr()).map_or(0, |size| size.ws_col);
    let width = usize::from(columns.checked_sub(1).unwrap_or(79));
    let _ = Unbuffered(stderr()).write_all(format!("\r{line:.width$}\x1b[K").as_bytes());
}
