//! What a process has used, as `getrusage` and `wait4` report it.

use std::time::Duration;

use zerocopy::{Immutable, IntoBytes};

use crate::time::Timeval;

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub cpu_time: Duration,
    pub most_resident_bytes: u64,
}

impl Usage {
    pub fn plus(self, other: Self) -> Self {
        Self {
            cpu_time: self.cpu_time + other.cpu_time,
            most_resident_bytes: self.most_resident_bytes.max(other.most_resident_bytes),
        }
    }
}

/// `struct rusage`.
#[derive(Default, IntoBytes, Immutable)]
#[repr(C)]
pub struct Rusage {
    user_time: Timeval,
    system_time: Timeval,
    most_resident_kib: u64,
    counters: [u64; 13],
}

impl From<Usage> for Rusage {
    fn from(usage: Usage) -> Self {
        let most_resident_kib = usage.most_resident_bytes / 1024;
        Self { user_time: usage.cpu_time.into(), most_resident_kib, ..Self::default() }
    }
}
