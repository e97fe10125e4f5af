//! Learning that a real process has ended, or may have been stopped.
//!
//! Its parent is not made to report that, as the signal would cut short whatever call the parent is in. So once there
//! is a process that is not the recorder's child, a thread watches them all.

use std::cell::OnceCell;
use std::io::{self, PipeWriter};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::thread::JoinHandle;

use hindsight_replay_log::{Pid, spawn_with_signals_blocked};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::board::{ask_for_stops, wake_recorder};
use super::process::HostProcess;

/// How often the recorder looks for processes that an outsider has stopped.
const PERIOD: Timespec = Timespec { tv_sec: 0, tv_nsec: 250_000_000 };
const END: u64 = 1;

pub struct Deaths {
    /// Holds the pidfd of each living process.
    pidfds: OwnedFd,
    /// Closing the pipe ends the thread.
    watcher: OnceCell<(PipeWriter, JoinHandle<()>)>,
}

impl Deaths {
    pub fn new() -> io::Result<Self> {
        Ok(Self { pidfds: epoll::create(CreateFlags::CLOEXEC)?, watcher: OnceCell::new() })
    }

    pub fn add(&self, process: &HostProcess) -> io::Result<()> {
        let data = EventData::new_u64(process.pid.0.cast_unsigned().into());
        Ok(epoll::add(&self.pidfds, &process.pidfd, data, EventFlags::IN)?)
    }

    pub fn remove(&self, process: &HostProcess) {
        let _ = epoll::delete(&self.pidfds, &process.pidfd);
    }

    /// One that has ended. It is given again until it is removed.
    pub fn any(&self) -> Option<Pid> {
        let mut events = [MaybeUninit::uninit(); 1];
        let (events, _) =
            epoll::wait(&self.pidfds, &mut events, Some(&Timespec::default())).ok()?;
        Some(Pid(hindsight_abi::call::int(events.first()?.data.u64())))
    }

    /// Call before a process makes another.
    pub fn watch(&self) -> io::Result<()> {
        if self.watcher.get().is_some() {
            return Ok(());
        }
        let (news, (reader, writer)) = (epoll::create(CreateFlags::CLOEXEC)?, io::pipe()?);
        epoll::add(&news, &self.pidfds, EventData::new_u64(0), EventFlags::IN | EventFlags::ET)?;
        epoll::add(&news, &reader, EventData::new_u64(END), EventFlags::IN)?;
        let watch = move || {
            let (mut events, _reader) = ([MaybeUninit::uninit(); 1], reader);
            loop {
                match epoll::wait(&news, &mut events, Some(&PERIOD)) {
                    Ok(([event], _)) if event.data.u64() == END => return,
                    Ok(([], _)) => ask_for_stops(),
                    _ => wake_recorder(true),
                }
            }
        };
        let thread = spawn_with_signals_blocked("hindsight-ends", watch)?;
        self.watcher.get_or_init(|| (writer, thread));
        Ok(())
    }

    pub fn stop_watching(&mut self) {
        if let Some((writer, thread)) = self.watcher.take() {
            drop(writer);
            let _ = thread.join();
        }
    }
}
