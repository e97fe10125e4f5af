//! Every process, zombie and thread, by its id.

use std::collections::BTreeMap;

use hindsight_vmm::{ExitStatus, IdMap, Pid, SpaceId};

use super::Process;
use crate::errno::Errno;
use crate::process::thread::Thread;

/// Thread ids must fit in a CPU-time clock id, which has 28 bits for them.
const ID_LIMIT: i32 = 1 << 28;

pub struct ProcessTable {
    living: BTreeMap<Pid, Process>,
    zombies: BTreeMap<Pid, Zombie>,
    threads: IdMap<Pid, Thread>,
    /// The process that the user started, and how it ended once it has.
    first: (Pid, Option<ExitStatus>),
    /// The processes of [`Self::watch_ending`], and how each ended once it has.
    watched: BTreeMap<Pid, Option<ExitStatus>>,
    /// No process outside has a pid this high.
    pid_max: i32,
    last_id: i32,
    /// Those that have been forgotten since this was last taken.
    reaped: Vec<Pid>,
}

/// What is left of a process that has ended. It has no threads, and its space is gone.
pub struct Zombie {
    pub process: Process,
    pub name: Vec<u8>,
}

/// Processes. Where nothing else is said, only the living count.
impl ProcessTable {
    pub fn new(first: Pid, pid_max: i32) -> Self {
        let (living, zombies, threads, watched) = Default::default();
        Self {
            living,
            zombies,
            threads,
            first: (first, None),
            watched,
            pid_max,
            last_id: pid_max,
            reaped: Vec::new(),
        }
    }

    pub fn get(&self, pid: Pid) -> Option<&Process> {
        self.living.get(&pid)
    }

    pub fn get_mut(&mut self, pid: Pid) -> Option<&mut Process> {
        self.living.get_mut(&pid)
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.living.contains_key(&pid)
    }

    pub fn count(&self) -> usize {
        self.living.len()
    }

    pub fn is_empty(&self) -> bool {
        self.living.is_empty()
    }

    /// In order of their pids.
    pub fn iter(&self) -> impl Iterator<Item = (Pid, &Process)> {
        self.living.iter().map(|(&pid, process)| (pid, process))
    }

    pub fn pids(&self) -> impl Iterator<Item = Pid> {
        self.living.keys().copied()
    }

    pub fn values(&self) -> impl Iterator<Item = &Process> {
        self.living.values()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut Process> {
        self.living.values_mut()
    }

    /// A living process or a zombie.
    pub fn any(&self, pid: Pid) -> Option<&Process> {
        self.get(pid).or_else(|| Some(&self.zombie(pid)?.process))
    }

    pub fn any_mut(&mut self, pid: Pid) -> Option<&mut Process> {
        self.living.get_mut(&pid).or_else(|| Some(&mut self.zombies.get_mut(&pid)?.process))
    }

    /// The living processes, and then the zombies.
    pub fn all(&self) -> impl Iterator<Item = (Pid, &Process)> {
        self.iter().chain(self.zombies.iter().map(|(&pid, zombie)| (pid, &zombie.process)))
    }

    pub fn zombie(&self, pid: Pid) -> Option<&Zombie> {
        self.zombies.get(&pid)
    }

    pub fn zombie_count(&self) -> usize {
        self.zombies.len()
    }

    /// Enters a process that has no thread yet, as a child of its parent if that is a guest.
    pub fn add(&mut self, pid: Pid, process: Process) {
        if let Some(parent) = self.get_mut(process.parent) {
            parent.family.children.push(pid);
        }
        self.living.insert(pid, process);
    }

    /// Notes the end of a process that has no thread left, and gives the space that it lived in.
    pub fn make_zombie(&mut self, pid: Pid, name: Vec<u8>, status: ExitStatus) -> Option<SpaceId> {
        let process = Process { executable: None, ..self.living.remove(&pid)? };
        let space = process.space;
        self.zombies.insert(pid, Zombie { process, name });
        self.watched.entry(pid).and_modify(|ending| *ending = Some(status));
        if pid == self.first.0 {
            self.first.1 = Some(status);
        }
        Some(space)
    }

    /// Forgets the process, if it is a zombie.
    pub fn reap(&mut self, pid: Pid) {
        let Some(zombie) = self.zombies.remove(&pid) else { return };
        // The host has no part in an id that we have made up.
        self.reaped.extend((pid.0 <= self.pid_max).then_some(pid));
        if let Some(parent) = self.any_mut(zombie.process.parent) {
            parent.family.children.retain(|&child| child != pid);
        }
    }

    pub fn take_reaped(&mut self) -> Vec<Pid> {
        std::mem::take(&mut self.reaped)
    }

    /// Gives the children that the thread `from` made to the thread `to` of the same process.
    /// Gives those children.
    pub fn move_children(&mut self, pid: Pid, from: impl Fn(Pid) -> bool, to: Pid) -> Vec<Pid> {
        let mut children = self.any(pid).map_or(Vec::new(), |it| it.family.children.clone());
        children.retain(|&child| {
            let family = self.any_mut(child).map(|child| &mut child.family);
            family.filter(|it| from(it.parent_thread)).map(|it| it.parent_thread = to).is_some()
        });
        children
    }

    /// How the process that the user started has ended, once it has.
    pub fn first_status(&self) -> Option<ExitStatus> {
        self.first.1
    }

    /// Keeps the status of a process that no guest waits for, until [`Self::take_endings`].
    pub fn watch_ending(&mut self, pid: Pid) {
        self.watched.insert(pid, None);
    }

    pub fn take_endings(&mut self) -> impl Iterator<Item = (Pid, ExitStatus)> {
        self.watched
            .extract_if(.., |_, status| status.is_some())
            .filter_map(|(pid, status)| Some((pid, status?)))
    }
}

/// Threads and ids.
impl ProcessTable {
    pub fn thread(&self, tid: Pid) -> Option<&Thread> {
        self.threads.get(&tid)
    }

    pub fn thread_mut(&mut self, tid: Pid) -> Option<&mut Thread> {
        self.threads.get_mut(&tid)
    }

    pub fn has_thread(&self, tid: Pid) -> bool {
        self.threads.contains_key(&tid)
    }

    pub fn thread_count(&self) -> usize {
        self.threads.len()
    }

    pub fn threads(&self) -> impl Iterator<Item = &Thread> {
        self.threads.values()
    }

    pub fn add_thread(&mut self, thread: Thread) {
        self.get_mut(thread.pid)
            .expect("a new thread's process is alive")
            .threads
            .insert(thread.tid);
        self.threads.insert(thread.tid, thread);
    }

    pub fn remove_thread(&mut self, tid: Pid) -> Option<Thread> {
        let thread = self.threads.remove(&tid)?;
        if let Some(process) = self.get_mut(thread.pid) {
            process.threads.remove(&tid);
        }
        Some(thread)
    }

    /// The living threads of a process, in order of their ids.
    pub fn tids(&self, pid: Pid) -> Vec<Pid> {
        self.living.get(&pid).into_iter().flat_map(|process| &process.threads).copied().collect()
    }

    /// The thread that speaks for a living process: its main one, until that ends.
    pub fn first_thread(&self, pid: Pid) -> Option<&Thread> {
        let threads = &self.living.get(&pid)?.threads;
        self.threads.get(threads.get(&pid).or(threads.first())?)
    }

    /// The process that a process id or a thread id belongs to.
    pub fn process_of(&self, id: Pid) -> Result<Pid, Errno> {
        match self.threads.get(&id) {
            Some(thread) => Ok(thread.pid),
            None if self.living.contains_key(&id) => Ok(id),
            None => Err(Errno::ESRCH),
        }
    }

    /// An unused id for a simulated thread. It lies above the world's `pid_max`, so it can never name a stranger.
    pub fn allocate_id(&mut self) -> Pid {
        loop {
            if self.last_id + 1 >= ID_LIMIT {
                self.last_id = self.pid_max;
            }
            self.last_id += 1;
            let id = Pid(self.last_id);
            let is_taken = self.threads.contains_key(&id)
                || self.all().any(|(pid, it)| [pid, it.group, it.session].contains(&id));
            if !is_taken {
                return id;
            }
        }
    }

    /// The living processes of a group.
    pub fn group_members(&self, group: Pid) -> Vec<Pid> {
        self.living.iter().filter(|(_, it)| it.group == group).map(|(&pid, _)| pid).collect()
    }
}
