//! Semaphore sets.
//!
//! As on Linux, whoever changes a set carries out the operations of the waiters that it satisfies.
//! So a waiter cannot miss a value that is gone again before its next turn.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, IntoBytes};

use super::table::Table;
use crate::errno::Errno;
use crate::scheduler::{Scheduler, Wake};

/// `SEMVMX`.
pub const LARGEST_VALUE: u16 = 32_767;

/// `struct sembuf`.
#[derive(Clone, Copy, FromBytes, IntoBytes)]
#[repr(C)]
pub struct Operation {
    pub number: u16,
    pub change: i16,
    flags: i16,
}

impl Operation {
    fn has(self, flag: i32) -> bool {
        i32::from(self.flags) & flag != 0
    }
}

/// One call of `semop`. It waits for as long as its caller holds it.
pub struct Request {
    pub pid: Pid,
    pub tid: Pid,
    pub operations: Vec<Operation>,
    pub outcome: Cell<Option<Result<(), Errno>>>,
}

#[derive(Clone, Copy, Default)]
pub struct Semaphore {
    pub value: u16,
    pub last_user: Pid,
}

#[derive(Default)]
pub struct Set {
    pub semaphores: Vec<Semaphore>,
    pub operated: u64,
    /// What the end of each process adds to each semaphore.
    undo: BTreeMap<(Pid, u16), i16>,
    waiters: Vec<Weak<Request>>,
}

/// What a request would do now.
enum Plan {
    /// The new value and the new adjustment of each semaphore that it names.
    Go(BTreeMap<u16, (u16, i16)>),
    WaitFor(Operation),
}

impl Set {
    pub fn new(count: usize) -> Self {
        Self { semaphores: vec![Semaphore::default(); count], ..Self::default() }
    }

    fn plan(&self, request: &Request) -> Result<Plan, Errno> {
        let mut changes = BTreeMap::new();
        for &operation in &request.operations {
            let Operation { number, change, .. } = operation;
            let semaphore = self.semaphores.get(usize::from(number)).ok_or(Errno::EFBIG)?;
            let undo = self.undo.get(&(request.pid, number)).copied().unwrap_or(0);
            let (value, undo) = changes.entry(number).or_insert((semaphore.value, undo));
            match value.checked_add_signed(change).filter(|&new| change != 0 || new == 0) {
                Some(new @ ..=LARGEST_VALUE) => *value = new,
                Some(_) => return Err(Errno::ERANGE),
                None if operation.has(libc::IPC_NOWAIT) => return Err(Errno::EAGAIN),
                None => return Ok(Plan::WaitFor(operation)),
            }
            if operation.has(libc::SEM_UNDO) {
                *undo = undo.checked_sub(change).ok_or(Errno::ERANGE)?;
            }
        }
        Ok(Plan::Go(changes))
    }

    /// Carries out all of the request or none of it. `None` means that it has to wait.
    pub fn attempt(&mut self, request: &Request, time: u64) -> Option<Result<(), Errno>> {
        let changes = match self.plan(request) {
            Ok(Plan::Go(changes)) => changes,
            Ok(Plan::WaitFor(_)) => return None,
            Err(errno) => return Some(Err(errno)),
        };
        for (number, (value, undo)) in changes {
            self.semaphores[usize::from(number)] = Semaphore { value, last_user: request.pid };
            match undo {
                0 => self.undo.remove(&(request.pid, number)),
                _ => self.undo.insert((request.pid, number), undo),
            };
        }
        self.operated = time;
        Some(Ok(()))
    }

    pub fn add_waiter(&mut self, request: &Rc<Request>) {
        self.waiters.retain(|waiter| waiter.strong_count() != 0);
        self.waiters.push(Rc::downgrade(request));
    }

    /// In the order in which they came.
    fn waiters(&self) -> Vec<Rc<Request>> {
        let alive = self.waiters.iter().filter_map(Weak::upgrade);
        alive.filter(|request| request.outcome.get().is_none()).collect()
    }

    /// How many wait for a semaphore to be zero, or else to grow.
    pub fn count_waiters(&self, number: u16, for_zero: bool) -> u64 {
        let counts = |plan| matches!(plan, Ok(Plan::WaitFor(it)) if it.number == number && (it.change == 0) == for_zero);
        self.waiters().iter().filter(|request| counts(self.plan(request))).count() as u64
    }

    /// Sets the values from `first` on, which no process will then undo anything to.
    pub fn assign(&mut self, first: usize, values: &[u16], pid: Pid) {
        for (semaphore, &value) in self.semaphores.iter_mut().skip(first).zip(values) {
            *semaphore = Semaphore { value, last_user: pid };
        }
        let assigned = first..first + values.len();
        self.undo.retain(|&(_, number), _| !assigned.contains(&number.into()));
    }

    /// Finishes one request that can be, and gives its thread. Those that change nothing go first.
    fn serve_one(&mut self, time: u64) -> Option<Pid> {
        let mut waiters = self.waiters();
        waiters.sort_by_key(|request| request.operations.iter().any(|it| it.change != 0));
        waiters.into_iter().find_map(|request| {
            request.outcome.set(Some(self.attempt(&request, time)?));
            Some(request.tid)
        })
    }
}

impl Table<Set> {
    /// Call after every change to a set.
    pub fn serve_waiters(&mut self, scheduler: &mut Scheduler, id: i32, time: u64) {
        while let Some(tid) = self.get(id).ok().and_then(|set| set.object.serve_one(time)) {
            scheduler.wake(tid, Wake::Ready);
        }
    }

    pub fn remove_set(&mut self, scheduler: &mut Scheduler, id: i32) {
        for request in self.remove(id).iter().flat_map(Set::waiters) {
            request.outcome.set(Some(Err(Errno::EIDRM)));
            scheduler.wake(request.tid, Wake::Ready);
        }
    }

    /// Takes back what a process that is ending did with `SEM_UNDO`.
    pub fn undo(&mut self, scheduler: &mut Scheduler, pid: Pid, time: u64) {
        let own = (pid, 0)..=(pid, u16::MAX);
        let ids: Vec<_> = self
            .iter()
            .filter_map(|(id, set)| set.object.undo.range(own.clone()).next().map(|_| id))
            .collect();
        for id in ids {
            let Ok(set) = self.get(id).map(|it| &mut it.object) else { continue };
            for ((_, number), undo) in set.undo.extract_if(own.clone(), |_, _| true) {
                let semaphore = &mut set.semaphores[usize::from(number)];
                let value = semaphore.value.saturating_add_signed(undo).min(LARGEST_VALUE);
                *semaphore = Semaphore { value, last_user: pid };
            }
            self.serve_waiters(scheduler, id, time);
        }
    }
}
