//! The detectors' replay, on a thread of its own.
//!
//! It starts at once, on the guess that the assertions' replay will reach the end of the task.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread::{Builder, Scope};

use hindsight_vmm::Moment;

use super::Settings;
use super::job::STRETCH;
use super::stand_in::{self, Passage, StandIn};
use crate::ToolRun;
use crate::error::{AnalysisError, Result};
use crate::report::{Detected, Failure};

/// `None` if it was interrupted.
type Outcome = Result<Option<(Vec<Failure>, Detected)>>;

/// It stops when this is dropped.
pub struct Detecting {
    pub span: Range<Moment>,
    /// From its [`StandIn`].
    pub passages: Option<Receiver<Passage>>,
    state: Arc<State>,
    outcome: Receiver<Outcome>,
}

#[derive(Default)]
struct State {
    furthest: AtomicU64,
    is_cancelled: AtomicBool,
}

impl Detecting {
    /// `None` if there is nothing to detect. A detector must see a process from its start, so that is the last shard's work.
    pub fn start<'s>(
        scope: &'s Scope<'s, '_>,
        settings: Settings<'s>,
        span: Range<Moment>,
        stands_in: bool,
    ) -> Result<Option<Self>> {
        let Settings { recording, options, search, task, shard, is_interrupted, .. } = settings;
        let is_last = shard.is_none_or(|shard| shard.index == shard.count);
        let Some(detection) = settings.detection.filter(|_| is_last) else { return Ok(None) };
        let (state, (sender, outcome)) = (Arc::<State>::default(), channel());
        let (stand_in, passages) = stands_in.then(stand_in::channel).unzip();
        let detecting = Self { span: span.clone(), passages, state: state.clone(), outcome };
        let detect = move || {
            let is_interrupted = &mut |work| {
                state.furthest.fetch_max(work, Relaxed);
                state.is_cancelled.load(Relaxed) || is_interrupted()
            };
            let run = &mut ToolRun { recording, options, search, span, is_interrupted };
            let outcome = match stand_in {
                Some(it) => detection.run_before(&mut StandIn::new(it), run, task.keep_going),
                None => detection.run(run, task.keep_going),
            };
            drop(sender.send(outcome));
        };
        Builder::new().spawn_scoped(scope, detect).map_err(AnalysisError::StartThread)?;
        Ok(Some(detecting))
    }

    /// Meanwhile `progress` hears how much work is done.
    pub fn wait(self, progress: &mut dyn FnMut(u64)) -> Outcome {
        loop {
            match self.outcome.recv_timeout(STRETCH) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => progress(self.state.furthest.load(Relaxed)),
                Err(RecvTimeoutError::Disconnected) => return Err(AnalysisError::JobLost),
            }
        }
    }
}

impl Drop for Detecting {
    fn drop(&mut self) {
        self.state.is_cancelled.store(true, Relaxed);
    }
}
