//! Saving the window of `--last` when a process crashes and the others go on.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use hindsight_replay_log::{Barrier, Crash, LogError, Recording, spawn_with_signals_blocked};
use hindsight_vmm::ExitStatus;

use crate::{terminal, text};

/// If the whole program ends this soon after a crash, its recording serves.
const PATIENCE: Duration = Duration::from_secs(1);
/// A server that crashes again and again must not fill the disk. So many of the first saves stay, and as many of the latest.
const KEPT: usize = 5;

pub struct CrashSaver {
    /// Dropping it says that the recording is finished.
    running: Sender<()>,
    thread: JoinHandle<()>,
}

impl CrashSaver {
    /// Also gives what it hears of crashes through. It ends once that is dropped.
    pub fn start(recording: PathBuf) -> Result<(Self, Sender<(Crash, Barrier)>)> {
        let ((crashes, heard), (running, finished)) = (channel(), channel());
        let thread = spawn_with_signals_blocked("hindsight-save", move || {
            save_each(&recording, &heard, &finished)
        });
        Ok((Self { running, thread: thread.context("cannot start a thread")? }, crashes))
    }

    pub fn finish(self) {
        drop(self.running);
        let _ = self.thread.join();
    }
}

fn save_each(recording: &Path, crashes: &Receiver<(Crash, Barrier)>, finished: &Receiver<()>) {
    let (mut saves, mut numbers) = (VecDeque::new(), 1..);
    while let Ok((Crash { pid, signal }, first)) = crashes.recv() {
        let what = format!("process {pid} {}", text::ending(ExitStatus::Killed(signal)));
        // One save has all the crashes so far.
        let last = crashes.try_iter().last().map(|(_, barrier)| barrier);
        let mut save = || {
            last.as_ref().unwrap_or(&first).wait()?;
            let window = Recording::open(recording)?;
            let has_ended = finished.recv_timeout(PATIENCE) == Err(RecvTimeoutError::Disconnected);
            if has_ended
                && Recording::open(recording)?
                    .events_dropped()
                    .is_none_or(|dropped| dropped < first.events)
            {
                return Ok(None);
            }
            let paths = numbers
                .by_ref()
                .map(|number| recording.with_added_extension(format!("crash{number}")));
            let mut tries = paths.map(|path| window.save_as(&path).map(|()| path));
            tries.find(|it| !matches!(it, Err(LogError::Exists { .. }))).transpose()
        };
        match save() {
            Ok(None) | Err(LogError::Stopped) => {}
            Ok(Some(path)) => {
                terminal::say(format_args!("{what}; saved {}", path.display()));
                saves.push_back(path);
            }
            Err(error) => terminal::warn(format_args!("{what}, and that cannot be saved: {error}")),
        }
        if saves.len() > 2 * KEPT {
            saves.remove(KEPT).iter().for_each(|path| super::discard(path));
        }
    }
}
