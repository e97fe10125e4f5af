//! Saving the window of `--last` when a process crashes and the others go on.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, SyncSender, channel, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use hindsight_replay_log::{Barrier, Crash, LogError, Recording, spawn_with_signals_blocked};
use hindsight_vmm::ExitStatus;

use crate::{terminal, text};

/// If the whole program ends this soon after a crash, its recording serves.
const PATIENCE: Duration = Duration::from_secs(1);
/// A server that crashes again and again must not fill the disk. So many of the first saves stay, and as many of the latest.
const KEPT: usize = 5;
/// Each window that waits to be saved holds files open.
const MOST_WAITING: usize = 16;

/// A window that was opened just after a crash, and so stays readable when the recorder moves on.
struct Opened {
    crash: Crash,
    /// How many events the whole run had by then.
    events: u64,
    window: Result<Recording, LogError>,
    time: Instant,
}

impl Opened {
    fn is_in(&self, window: &Recording) -> bool {
        window.events_dropped().is_none_or(|dropped| dropped < self.events)
    }

    fn what(&self) -> String {
        format!(
            "process {} {}",
            self.crash.pid,
            text::ending(ExitStatus::Killed(self.crash.signal))
        )
    }
}

pub struct CrashSaver {
    /// Dropping it says that the recording is finished.
    running: Sender<()>,
    thread: JoinHandle<()>,
}

impl CrashSaver {
    /// Also gives what it hears of crashes through. It ends once that is dropped.
    pub fn start(recording: PathBuf) -> Result<(Self, Sender<(Crash, Barrier)>)> {
        let ((crashes, heard), (running, finished)) = (channel(), channel());
        let ((windows, opened), path) = (sync_channel(MOST_WAITING), recording.clone());
        let opener = spawn_with_signals_blocked("hindsight-crash", move || {
            open_each(&path, &heard, &windows)
        });
        let saver = spawn_with_signals_blocked("hindsight-save", move || {
            save_each(&recording, &opened, &finished)
        });
        Ok((Self { running, thread: opener.and(saver).context("cannot start a thread")? }, crashes))
    }

    pub fn finish(self) {
        drop(self.running);
        let _ = self.thread.join();
    }
}

fn open_each(recording: &Path, crashes: &Receiver<(Crash, Barrier)>, windows: &SyncSender<Opened>) {
    for (crash, barrier) in crashes {
        let window = barrier.wait().and_then(|()| Recording::open(recording));
        let _ =
            windows.send(Opened { crash, events: barrier.events, window, time: Instant::now() });
    }
}

fn save_each(recording: &Path, opened: &Receiver<Opened>, finished: &Receiver<()>) {
    let (mut saves, mut numbers, mut next) = (VecDeque::new(), 1.., None);
    while let Some(first) = next.take().or_else(|| opened.recv().ok()) {
        let patience = PATIENCE.saturating_sub(first.time.elapsed());
        let has_ended = finished.recv_timeout(patience) == Err(RecvTimeoutError::Disconnected);
        // One save has all the crashes so far that fit a window.
        let (mut last, mut others) = (None, 0);
        for later in opened.try_iter().take(MOST_WAITING) {
            if !later.window.as_ref().is_ok_and(|it| first.is_in(it)) {
                next = Some(later);
                break;
            }
            (last, others) = (Some(later), others + 1);
        }
        let what = match others {
            0 => first.what(),
            _ => format!("{}, and {others} more crashed", first.what()),
        };
        let window = match &last.as_ref().unwrap_or(&first).window {
            _ if has_ended && Recording::open(recording).is_ok_and(|it| first.is_in(&it)) => {
                continue;
            }
            Err(LogError::Stopped) => continue,
            Err(error) => Err(error.to_string()),
            Ok(window) if first.is_in(window) => Ok(window),
            Ok(_) => Err("the window has moved on".to_owned()),
        };
        let saved = window.and_then(|window| {
            let paths = numbers
                .by_ref()
                .map(|number| recording.with_added_extension(format!("crash{number}")));
            let mut tries = paths.map(|path| window.save_as(&path).map(|()| path));
            let saved = tries.find(|it| !matches!(it, Err(LogError::Exists { .. })));
            saved.expect("there are ever more names").map_err(|error| error.to_string())
        });
        match saved {
            Ok(path) => {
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
