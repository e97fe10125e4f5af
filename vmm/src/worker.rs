//! Threads that run many machines, side by side with other such threads.

use std::cell::RefCell;
use std::rc::Rc;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::error::VmmError;
use crate::space::{Host, Setup};

thread_local! {
    /// `None` unless the thread is a worker.
    static HOSTS: RefCell<Option<Vec<Rc<Host>>>> = const { RefCell::new(None) };
}

/// While it lives, each machine of this thread starts with the code cache and helpers of the last.
pub struct Worker(());

impl Worker {
    /// The thread is number `job` of `jobs`. If they fill the cores, it keeps to one, with its helpers:
    /// passing the turn on one core is far cheaper than waking another that is busy.
    pub fn start(job: usize, jobs: usize) -> Self {
        let allowed = sched_getaffinity(None).unwrap_or_default();
        let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
        if !cores.is_empty() && 2 * jobs > cores.len() {
            let mut own = CpuSet::new();
            own.set(cores[job % cores.len()]);
            let _ = sched_setaffinity(None, &own);
        }
        HOSTS.set(Some(Vec::new()));
        Self(())
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        HOSTS.take();
    }
}

/// A host that no other machine is using.
pub(crate) fn host(setup: Setup) -> Result<Rc<Host>, VmmError> {
    HOSTS.with_borrow_mut(|hosts| {
        let Some(hosts) = hosts else { return Host::new(setup) };
        if let Some(host) = hosts.iter().find(|host| !host.is_taken.get() && host.setup == setup) {
            host.is_taken.set(true);
            host.tallies.take();
            host.cache.borrow_mut().set_breakpoints(Default::default());
            return Ok(host.clone());
        }
        Host::new(setup).inspect(|host| hosts.push(host.clone()))
    })
}
