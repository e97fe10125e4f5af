//! Sharing the cores among threads that each run machines.

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The calling thread is number `job` of `jobs`. If they fill the cores, it keeps to one, with its
/// helpers: passing the turn on one core is far cheaper than waking another that is busy.
pub fn pin_to_core(job: usize, jobs: usize) {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let cores: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    if !cores.is_empty() && 2 * jobs > cores.len() {
        let mut own = CpuSet::new();
        own.set(cores[job % cores.len()]);
        let _ = sched_setaffinity(None, &own);
    }
}
