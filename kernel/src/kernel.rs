//! All the state of the kernel.

use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::time::Duration;

use hindsight_vmm::{ExitStatus, Pid, Recorder, SpaceId, UserAddr};

use crate::credential_cache::CredentialCache;
use crate::errno::Errno;
use crate::file::OpenFile;
use crate::file::locks::LockWait;
use crate::file::owner::OwnedFile;
use crate::file::unix::UnixSockets;
use crate::futex::Futexes;
use crate::ipc::Ipc;
use crate::memory::{AddressSpace, Objects};
use crate::notice::Notices;
use crate::process::{Process, Thread, Zombie};
use crate::scheduler::Scheduler;
use crate::signal::Job;
use crate::syscall::IoContext;
use crate::task::Task;
use crate::terminal::Terminals;
use crate::time_limit::OnTimeout;
use crate::timer::Timers;
use crate::world::{Clock, World};

/// Thread ids must fit in a CPU-time clock id, which has 28 bits for them.
const ID_LIMIT: i32 = 1 << 28;

pub struct Kernel {
    pub machine: Recorder,
    pub world: Rc<dyn World>,
    pub credential_cache: CredentialCache,
    pub processes: BTreeMap<Pid, Process>,
    pub zombies: BTreeMap<Pid, Zombie>,
    pub threads: BTreeMap<Pid, Thread>,
    pub spaces: BTreeMap<SpaceId, AddressSpace>,
    pub objects: Objects,
    pub futexes: Futexes,
    pub ipc: Ipc,
    pub io_contexts: BTreeMap<(SpaceId, UserAddr), IoContext>,
    pub lock_waits: Vec<Weak<LockWait>>,
    pub signal_files: Vec<Weak<OpenFile>>,
    pub timers: Timers,
    pub scheduler: Scheduler,
    pub job: Job,
    pub terminals: Terminals,
    pub owned_files: Vec<OwnedFile>,
    pub unix_sockets: UnixSockets,
    pub notices: Notices,
    pub on_timeout: Option<OnTimeout>,
    /// How the first process ended, once it has.
    pub status: Option<ExitStatus>,
    /// The same for the other processes that a simulation has started.
    pub awaited_endings: BTreeMap<Pid, Option<ExitStatus>>,
    last_id: i32,
}

impl Kernel {
    pub fn new(mut machine: Recorder, world: Rc<dyn World>) -> Self {
        let mut seed = [0; 8];
        world.fill_random(&mut seed);
        Self {
            credential_cache: CredentialCache::new(&world, &mut machine),
            machine,
            processes: BTreeMap::new(),
            zombies: BTreeMap::new(),
            job: Job::default(),
            terminals: Terminals::new(&world),
            owned_files: Vec::new(),
            unix_sockets: UnixSockets::default(),
            threads: BTreeMap::new(),
            spaces: BTreeMap::new(),
            objects: Objects::default(),
            futexes: Futexes::default(),
            ipc: Ipc::default(),
            io_contexts: BTreeMap::new(),
            lock_waits: Vec::new(),
            signal_files: Vec::new(),
            timers: Timers::default(),
            scheduler: Scheduler::new(u64::from_le_bytes(seed)),
            notices: Notices::default(),
            on_timeout: None,
            status: None,
            awaited_endings: BTreeMap::new(),
            last_id: world.inherited().pid_max,
            world,
        }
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
        let &Thread { id, pid, .. } = self.threads.get(&tid)?;
        let space = self.processes.get(&pid)?.space;
        Some(Task { kernel: self, pid, tid, space, id })
    }

    /// The living threads of a process, in order of their ids.
    pub fn tids(&self, pid: Pid) -> Vec<Pid> {
        self.processes.get(&pid).into_iter().flat_map(|process| &process.threads).copied().collect()
    }

    /// The thread that speaks for a living process: its main one, until that ends.
    pub fn first_thread(&self, pid: Pid) -> Option<&Thread> {
        let threads = &self.processes.get(&pid)?.threads;
        self.threads.get(threads.get(&pid).or(threads.first())?)
    }

    /// The process that a process id or a thread id belongs to.
    pub fn process_of(&self, id: Pid) -> Result<Pid, Errno> {
        match self.threads.get(&id) {
            Some(thread) => Ok(thread.pid),
            None if self.processes.contains_key(&id) => Ok(id),
            None => Err(Errno::ESRCH),
        }
    }

    /// An unused id. It lies above the host's `pid_max`, so it can never name a stranger.
    pub fn allocate_id(&mut self) -> Pid {
        loop {
            if self.last_id + 1 >= ID_LIMIT {
                self.last_id = self.world.inherited().pid_max;
            }
            self.last_id += 1;
            let id = Pid(self.last_id);
            let is_taken = self.threads.contains_key(&id)
                || self.all_processes().any(|(pid, it)| [pid, it.group, it.session].contains(&id));
            if !is_taken {
                return id;
            }
        }
    }
}
