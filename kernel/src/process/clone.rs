//! Making threads and processes.

use std::collections::BTreeSet;
use std::time::Duration;

use hindsight_abi::call::int;
use hindsight_vmm::{Pid, Registers, SpaceId};

use super::pidfd::NewPidfd;
use super::thread::{Sandbox, Thread};
use super::{Attributes, Family, Process, Watchers};
use crate::errno::Errno;
use crate::error::{SysResult, tolerate};
use crate::scheduler::PreemptionPoint;
use crate::signal::Signal;
use crate::task::Task;
use crate::user::UserPtr;
use crate::wait;
use crate::world::Clock;

const MDWE_NO_INHERIT: u64 = 2;
pub const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;

/// A call of the clone family whose arguments have been checked.
pub struct CloneRequest {
    pub flags: u64,
    pub exit_signal: Option<Signal>,
    /// What the new thread starts with.
    pub registers: Registers,
    pub pidfd: UserPtr<i32>,
    pub parent_tid: UserPtr<i32>,
    pub child_tid: UserPtr<i32>,
}

impl CloneRequest {
    pub fn has(&self, flag: i32) -> bool {
        self.flags & u64::from(flag.cast_unsigned()) != 0
    }
}

impl Task<'_> {
    pub fn clone_thread(&mut self, request: &CloneRequest) -> SysResult {
        if !self.may_add_thread() {
            return Err(Errno::EAGAIN.into());
        }
        let files =
            self.files().for_clone(request.has(libc::CLONE_FILES), request.has(libc::CLONE_FS));
        let pidfd =
            request.has(libc::CLONE_PIDFD).then(|| self.prepare_pidfd(request)).transpose()?;
        let pids = self.pids_for_child(request)?;
        let (space, tid) = self.start_child(request)?;
        self.kernel.namespaces.pids.enter(tid, pids);
        let pid = if request.has(libc::CLONE_THREAD) { self.pid } else { tid };
        if pid == tid {
            let child = Process { pids, ..self.child_process(space, request) };
            self.kernel.machine.start_process(pid, child.parent)?;
            self.kernel.processes.add(pid, child);
        }
        let id = self.kernel.machine.create_thread(space, pid, tid, Some(self.id))?;
        self.kernel.machine.set_registers(id, &request.registers)?;

        let parent = self.thread();
        let mut thread =
            Thread::new(id, pid, tid, parent.signals.mask, parent.sched_attr.clone(), files);
        thread.name.clone_from(&parent.name);
        thread.sandbox = Sandbox { childrens_pids: None, ..parent.sandbox.clone() };
        // Two threads that run at once in one space cannot share a signal stack.
        if !request.has(libc::CLONE_VM) || request.has(libc::CLONE_VFORK) {
            thread.signals.stack = parent.signals.stack;
        }
        if request.has(libc::CLONE_CHILD_CLEARTID) {
            thread.clear_tid = request.child_tid.addr();
        }
        thread.vfork_parent = request.has(libc::CLONE_VFORK).then_some(self.tid);
        self.kernel.add_thread(thread);
        if let Some(pidfd) = pidfd {
            let file = self.kernel.watch_process(pid, pidfd);
            tolerate(self.install(file, libc::O_CLOEXEC))?;
        }
        let mut child = self.kernel.task(tid).expect("the thread has just been made");

        child.note_new_namespaces(int(request.flags))?;
        if request.has(libc::CLONE_CHILD_SETTID) {
            tolerate(child.write(request.child_tid, &child.local(tid).0))?;
        }
        if request.has(libc::CLONE_PARENT_SETTID) {
            tolerate(self.write(request.parent_tid, &self.local(tid).0))?;
        }
        self.kernel.scheduler.enqueue(tid);
        self.trace_child(tid, int(request.flags), request.exit_signal);
        let result = self.id_value(tid);
        if !request.has(libc::CLONE_VFORK) {
            self.kernel.scheduler.reconsider_turn(self.tid, PreemptionPoint::NewThread);
            return Ok(result);
        }
        self.thread_mut().vfork_child = Some(tid);
        wait::block(Vec::new(), None, move |task, _| {
            task.thread_mut().vfork_child = None;
            task.note_event(libc::PTRACE_EVENT_VFORK_DONE, task.id_for_tracer(tid));
            Ok(result)
        })
    }

    /// Does all that can fail of giving the caller a pidfd.
    fn prepare_pidfd(&mut self, request: &CloneRequest) -> SysResult<NewPidfd> {
        let (fd, pidfd) = (self.free_descriptor(0)?, self.new_pidfd(0)?);
        self.write(request.pidfd, &fd).map(|()| pidfd)
    }

    /// Gives the child's space and id, or fails and leaves nothing behind.
    fn start_child(&mut self, request: &CloneRequest) -> SysResult<(SpaceId, Pid)> {
        let kernel = &mut *self.kernel;
        let (space, tid) = match () {
            () if kernel.is_real() => kernel.machine.clone_task(self.id, request.flags)?,
            () if request.has(libc::CLONE_VM) => (self.space, kernel.processes.allocate_id()),
            () => (kernel.machine.fork_space(self.space)?, kernel.processes.allocate_id()),
        };
        if space != self.space {
            self.bequeath_memory(space)?;
        }
        Ok((space, tid))
    }

    /// What a child inherits, as `fork(2)` lists it.
    fn child_process(&self, space: SpaceId, request: &CloneRequest) -> Process {
        let own = self.process();
        let (parent, parent_thread, exit_signal) = if request.has(libc::CLONE_PARENT) {
            (own.parent, own.family.parent_thread, own.family.exit_signal)
        } else {
            (self.pid, self.tid, request.exit_signal)
        };
        let mut signals = own.signals.for_child(request.has(libc::CLONE_SIGHAND));
        if request.flags & CLONE_CLEAR_SIGHAND != 0 {
            signals.reset_handlers();
        }
        Process {
            space,
            threads: BTreeSet::new(),
            parent,
            family: Family { parent_thread, exit_signal, ..Family::default() },
            group: own.group,
            session: own.session,
            terminal: own.terminal,
            stopped: None,
            watchers: Watchers::default(),
            executable: own.executable.clone(),
            credentials: own.credentials.clone(),
            outer_credentials: own.outer_credentials.clone(),
            pids: own.pids,
            last_uid_change: None,
            limits: own.limits,
            signals,
            attributes: Attributes {
                subreaper: false,
                parent_death_signal: 0,
                write_execute: Some(own.attributes.write_execute)
                    .filter(|it| it & MDWE_NO_INHERIT == 0)
                    .unwrap_or(0),
                ..own.attributes.clone()
            },
            started: self.kernel.world.now(Clock::Boottime),
            cpu_time: Duration::ZERO,
            most_resident_bytes: 0,
        }
    }
}
