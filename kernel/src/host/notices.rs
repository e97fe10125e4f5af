//! Acting on what happens to real processes, and sleeping until something does.

use std::time::Duration;

use hindsight_vmm::{Notice, Pid};

use crate::error::RunError;
use crate::heartbeat;
use crate::kernel::Kernel;
use crate::scheduler::Wake;
use crate::signal::{SigInfo, Signal, Target};

impl Kernel {
    /// Ends no thread, so a system call may use it.
    pub fn take_notices(&mut self) -> Result<(), RunError> {
        while let Some(notice) = self.machine.next_notice()? {
            let ids = self.host.ids;
            match notice {
                Notice::CallEnded(tid) => {
                    let thread = self.processes.thread(ids.for_guests(tid));
                    if let Some(thread) = thread.filter(|it| self.machine.has_call_ended(it.id)) {
                        self.scheduler.wake(thread.tid, Wake::Ready);
                    }
                }
                Notice::Signal { pid, tid, info } => {
                    self.take_host_signal(
                        ids.for_guests(pid),
                        ids.for_guests(tid),
                        zerocopy::transmute!(info),
                    );
                }
                Notice::Killed(pid) => {
                    self.release_held_locks(ids.for_guests(pid))?;
                    self.send_signal(
                        Target::Process(ids.for_guests(pid)),
                        SigInfo::from_kernel(Signal::SIGKILL),
                    );
                    // Linux knows nothing of the guests that wait for its robust locks.
                    self.futexes.wake_shared(&mut self.scheduler);
                }
                Notice::Stopped(pid) => {
                    self.host.is_first_halted |= ids.for_guests(pid) == self.first_pid();
                    self.send_signal(
                        Target::Process(ids.for_guests(pid)),
                        SigInfo::from_kernel(Signal::SIGSTOP),
                    );
                }
                Notice::Outside if self.host.watched.is_some() => self.poll(Some(Duration::ZERO)),
                Notice::Outside => {}
            }
        }
        Ok(())
    }

    /// The host has given the thread a signal, which may be for its whole process.
    fn take_host_signal(&mut self, pid: Pid, tid: Pid, info: SigInfo) {
        let sender = info.sender().map(|sender| self.host.ids.for_guests(sender));
        // A guest's own signals never reach the host, so one in its name was raised by a call.
        let is_for_thread =
            info.code == libc::SI_TKILL || info.code == libc::SI_USER && sender == Some(pid);
        let target = if is_for_thread && self.processes.has_thread(tid) {
            Target::Thread(tid)
        } else {
            Target::Process(pid)
        };
        self.send_signal(target, sender.map_or(info, |sender| info.with_sender(sender)));
    }

    /// Call between two steps.
    pub fn follow_host(&mut self) -> Result<(), RunError> {
        self.reap_on_host()?;
        self.end_stale_watch();
        self.take_notices()
    }

    /// Call before a guest runs, as it may close a file that the world has been watching.
    pub(super) fn end_stale_watch(&mut self) {
        if self.host.watched.take_if(|it| *it != self.scheduler.poller_changes()).is_some() {
            self.world.watch(&[]);
        }
    }

    fn watch(&mut self) {
        let (_, interests) = self.scheduler.interests();
        if !interests.is_empty() {
            self.host.watched = Some(self.scheduler.poller_changes());
            self.world.watch(&interests);
        }
    }

    /// Says whether a poller has been woken.
    fn look_at_pollers(&mut self) -> bool {
        let changes = self.scheduler.poller_changes();
        self.poll(Some(Duration::ZERO));
        self.scheduler.poller_changes() != changes
    }

    /// Sleeps until a slice has ended, or there may be a notice, a signal for the recorder, or a modelled file that is ready.
    pub fn await_host(&mut self, timeout: Option<Duration>) -> Result<(), RunError> {
        if self.has_slices_under_way() {
            // Most slices are too short for a watch to pay.
            if self.needs_watch_for_herd() {
                self.watch();
            }
            let poll = self.scheduler.next_poll().map(|it| it.saturating_sub(self.now()));
            return Ok(heartbeat::waiting(|| {
                self.machine.wait(timeout.into_iter().chain(poll).min())
            })?);
        }
        if self.has_waiting_herd() && self.look_at_pollers() {
            return Ok(());
        }
        self.watch();
        heartbeat::waiting(|| self.machine.wait(timeout))?;
        self.poll(Some(Duration::ZERO));
        Ok(())
    }
}
