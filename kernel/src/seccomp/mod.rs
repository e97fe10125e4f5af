//! A thread's seccomp filters, `seccomp(2)`. They are run here, so they bind the guest's calls and none of Hindsight's.

mod program;

use std::rc::Rc;

use hindsight_abi::fast_path::CallSet;
use zerocopy::{Immutable, IntoBytes};

pub use self::program::{Instruction, Program};
use crate::entry::Gate;
use crate::errno::Errno;
use crate::signal::Signal;

/// Linux's `MAX_INSNS_PER_PATH`, and what each filter counts for besides its own.
const MOST_INSTRUCTIONS: usize = 1 << 15;
const PENALTY: usize = 4;

/// `struct seccomp_data`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub struct CallData {
    pub number: i32,
    pub architecture: u32,
    pub rip: u64,
    pub args: [u64; 6],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Allow,
    Errno(u16),
    Trap(u16),
    Trace(u16),
    Notify,
    KillThread(Signal),
    KillProcess,
}

#[derive(Clone, Default)]
pub struct Seccomp {
    is_strict: bool,
    /// The oldest first.
    filters: Vec<Rc<Filter>>,
}

struct Filter {
    program: Program,
    /// The native calls that it and all before it allow, whatever their arguments.
    allowed: CallSet<u64>,
}

impl Seccomp {
    pub fn is_on(&self) -> bool {
        self.mode() != 0
    }

    pub fn mode(&self) -> u32 {
        match self.filters[..] {
            _ if self.is_strict => libc::SECCOMP_MODE_STRICT,
            [] => libc::SECCOMP_MODE_DISABLED,
            _ => libc::SECCOMP_MODE_FILTER,
        }
    }

    pub fn count(&self) -> usize {
        self.filters.len()
    }

    pub fn always_allowed(&self) -> CallSet<u64> {
        let all = CallSet::default().map(|_: u64| if self.is_strict { 0 } else { u64::MAX });
        self.filters.last().map_or(all, |it| it.allowed)
    }

    pub fn make_strict(&mut self) -> Result<(), Errno> {
        self.filters.is_empty().then(|| self.is_strict = true).ok_or(Errno::EINVAL)
    }

    pub fn add(&mut self, program: Program) -> Result<(), Errno> {
        if self.filters.iter().map(|it| it.program.len() + PENALTY).sum::<usize>() + program.len()
            > MOST_INSTRUCTIONS
        {
            return Err(Errno::ENOMEM);
        }
        let mut allowed = self.always_allowed();
        for (word, first) in allowed.iter_mut().zip((0..).step_by(64)) {
            let known = |bit: u32| [first + bit, Gate::Native.architecture()];
            let refused =
                (0..64).filter(|&bit| program.run(&known(bit)) != Some(libc::SECCOMP_RET_ALLOW));
            refused.for_each(|bit| *word &= !(1 << bit));
        }
        self.filters.push(Rc::new(Filter { program, allowed }));
        Ok(())
    }

    /// Whether `other` has all its filters, and perhaps more.
    pub fn leads_to(&self, other: &Self) -> bool {
        !self.is_strict
            && self.count() <= other.count()
            && self.filters.iter().zip(&other.filters).all(|(own, other)| Rc::ptr_eq(own, other))
    }

    pub fn judge(&self, data: &CallData) -> Verdict {
        const MOST_ERRNO: u16 = 4095;
        if self.is_strict {
            let allowed = if data.architecture == Gate::Native.architecture() {
                [0, 1, 15, 60]
            } else {
                [1, 3, 4, 119]
            };
            return if allowed.contains(&data.number) {
                Verdict::Allow
            } else {
                Verdict::KillThread(Signal::SIGKILL)
            };
        }
        let words: &[u32; 16] = zerocopy::transmute_ref!(data);
        let results = self.filters.iter().rev().filter_map(|it| it.program.run(words));
        let result = results.min_by_key(|it| (it & libc::SECCOMP_RET_ACTION_FULL).cast_signed());
        let result = result.unwrap_or(libc::SECCOMP_RET_ALLOW);
        let value = (result & libc::SECCOMP_RET_DATA).try_into().unwrap_or(0);
        match result & libc::SECCOMP_RET_ACTION_FULL {
            libc::SECCOMP_RET_ALLOW | libc::SECCOMP_RET_LOG => Verdict::Allow,
            libc::SECCOMP_RET_ERRNO => Verdict::Errno(MOST_ERRNO.min(value)),
            libc::SECCOMP_RET_TRAP => Verdict::Trap(value),
            libc::SECCOMP_RET_TRACE => Verdict::Trace(value),
            libc::SECCOMP_RET_USER_NOTIF => Verdict::Notify,
            libc::SECCOMP_RET_KILL_THREAD => Verdict::KillThread(Signal::SIGSYS),
            _ => Verdict::KillProcess,
        }
    }
}
