//! The kernel as a set of subsystems.
//!
//! The code has three layers, and imports go only downward:
//!
//! 1. A subsystem, such as [`Scheduler`] or [`Futexes`], keeps its state private and knows no [`Kernel`].
//!    It is handed what else it needs, so it can be tested alone.
//! 2. Operations that span subsystems, such as exit or sending a signal, are methods of [`Kernel`] or
//!    [`Task`], in files of their own that no subsystem imports.
//! 3. System calls decode their arguments, and call either.
//!
//! The one cycle is that a thread holds open files and a blocked call, and both are given a [`Task`].

use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{Pid, Recorder};

use crate::aio::IoContexts;
use crate::file::locks::LockWaits;
use crate::file::owner::FileOwners;
use crate::futex::Futexes;
use crate::host::Host;
use crate::ipc::Ipc;
use crate::memory::AddressSpaces;
use crate::memory::objects::{MappedFiles, Objects};
use crate::namespace::Namespaces;
use crate::notice::Notices;
use crate::process::table::ProcessTable;
use crate::process::thread::Thread;
use crate::scheduler::Scheduler;
use crate::signal::job::Job;
use crate::signal::pipe::SignalPipes;
use crate::socket::passed_outputs::PassedOutputs;
use crate::socket::unix::UnixSockets;
use crate::task::Task;
use crate::terminal::Terminals;
use crate::time_limit::{LiveThread, OnTimeout};
use crate::timer::Timers;
use crate::trace::Tracing;
use crate::world::{Clock, World};

pub struct Kernel {
    /// The only way to change the guest, and it logs each change.
    pub machine: Recorder,
    /// The only way to learn of anything outside the guest.
    pub world: Rc<dyn World>,
    /// It is unused unless the guests are real processes.
    pub host: Host,
    pub processes: ProcessTable,
    pub scheduler: Scheduler,
    pub terminals: Terminals,
    pub spaces: AddressSpaces,
    pub objects: Objects,
    pub futexes: Futexes,
    pub timers: Timers,
    pub signal_pipes: SignalPipes,
    pub job: Job,
    pub tracing: Tracing,
    pub namespaces: Namespaces,
    pub ipc: Ipc,
    pub io_contexts: IoContexts,
    pub lock_waits: LockWaits,
    pub file_owners: FileOwners,
    pub unix_sockets: UnixSockets,
    pub passed_outputs: PassedOutputs,
    /// Once a program has been given it.
    pub vdso: Option<hindsight_vmm::ObjectId>,
    /// The first process has booted one.
    pub has_guest_kernel: bool,
    pub notices: Notices,
    pub on_timeout: Option<OnTimeout>,
}

impl Kernel {
    pub fn new(machine: Recorder, world: Rc<dyn World>) -> Self {
        let mut seed = [0; 8];
        world.fill_random(&mut seed);
        Self {
            machine,
            host: Host::default(),
            has_guest_kernel: false,
            processes: ProcessTable::new(world.inherited().pid, world.inherited().pid_max),
            scheduler: Scheduler::new(u64::from_le_bytes(seed)),
            terminals: Terminals::new(&world),
            spaces: AddressSpaces::default(),
            objects: Objects::default(),
            futexes: Futexes::default(),
            timers: Timers::default(),
            signal_pipes: SignalPipes::default(),
            job: Job::default(),
            tracing: Tracing::default(),
            namespaces: Namespaces::default(),
            ipc: Ipc::default(),
            io_contexts: IoContexts::default(),
            lock_waits: LockWaits::default(),
            file_owners: FileOwners::default(),
            unix_sockets: UnixSockets::default(),
            passed_outputs: PassedOutputs::default(),
            vdso: None,
            notices: Notices::default(),
            on_timeout: None,
            world,
        }
    }

    pub fn mapped_files(&mut self) -> MappedFiles<'_> {
        self.objects.with(&mut self.machine, &self.world)
    }

    /// The thread gets no turn until it is enqueued.
    pub fn add_thread(&mut self, thread: Thread) {
        self.scheduler.add_thread(thread.tid);
        self.processes.add_thread(thread);
    }

    /// The monotonic clock, on which all deadlines lie.
    pub fn now(&self) -> Duration {
        self.world.now(Clock::Monotonic)
    }

    /// The process that the user started, which has the recorder's own pid.
    pub fn first_pid(&self) -> Pid {
        self.world.inherited().pid
    }

    /// The kernel on behalf of `tid`, if that thread is alive.
    pub fn task(&mut self, tid: Pid) -> Option<Task<'_>> {
        let &Thread { id, pid, .. } = self.processes.thread(tid)?;
        let space = self.processes.get(pid)?.space;
        Some(Task { kernel: self, pid, tid, space, id })
    }

    pub fn live_threads(&self) -> Vec<LiveThread> {
        let mut threads = Vec::new();
        for (pid, process) in self.processes.iter() {
            let own =
                process.threads.iter().filter_map(|&tid| Some((tid, self.processes.thread(tid)?)));
            threads.extend(own.map(|(tid, thread)| LiveThread {
                id: thread.id,
                space: process.space,
                pid,
                tid,
                name: thread.name.clone(),
                is_blocked: self.scheduler.is_blocked(tid),
                is_stopped: process.stopped.is_some() || thread.trace.stop.is_some(),
            }));
        }
        threads
    }
}
