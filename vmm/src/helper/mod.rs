//! The helper: a host process whose address space is one guest's.
//!
//! It starts as a small executable, which `runtime/` compiles to, and is emptied of everything else. From then
//! on it does what the VMM asks through the mailbox: a host system call, or a run of translated code.
//! The host does the memory management, so guest mappings are the helper's own.

mod batch;
mod confine;
mod copies;
mod descriptors;
mod executable;
mod mailbox;
mod masks;
mod own_memory;
mod pagemap;
mod pool;
mod queue;
pub mod real;
mod remote;
mod shared;
mod stack;
mod usage;
pub mod wild;

use std::cell::Cell;
use std::io;
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use hindsight_abi::control::{Command, SHARED_FD, SOCKET_FD};
use hindsight_abi::layout::{self, REPLY, RUNTIME, SCRATCH};
use hindsight_translator::VectorState;
use rustix::process::Pid;

pub use self::batch::Call;
use self::copies::Copies;
pub use self::executable::helper_file;
use self::mailbox::Mailbox;
pub use self::masks::Masked;
use self::masks::Masks;
use self::own_memory::OwnMemory;
pub use self::pagemap::PageMap;
pub use self::pool::HelperPool;
use self::real::Tasks;
pub use self::shared::Shared;
use self::stack::Stack;
pub use self::usage::Usage;
use self::wild::Expected;
use crate::error::{Doing, VmmError};
use crate::regions::USER_RANGE;

/// A C constant as a system call's argument.
pub fn arg(value: impl Into<i64>) -> u64 {
    value.into().cast_unsigned()
}

/// The signals that the guest's own instructions raise.
pub const FAULTS: [i32; 5] =
    [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP];
pub const SA_RESTORER: u64 = 0x0400_0000;

pub struct Helper {
    /// The process that it started as.
    pid: Pid,
    pool: Rc<HelperPool>,
    mailbox: Mailbox,
    copies: Copies,
    own: OwnMemory,
    stack: Stack,
    masks: Masks,
    expected: Expected,
    /// It has none unless it is a real process.
    tasks: Option<Tasks>,
    /// If it is not, the numbers of its [`real::Own`] descriptors.
    plain_descriptors: [Cell<u64>; 4],
    /// Where a real process has a vDSO that it cannot get rid of.
    pub sealed: Option<Range<u64>>,
    /// How far the ring has been read.
    ring_tail: Cell<u64>,
}

impl Helper {
    fn new(pid: Pid, pool: &Rc<HelperPool>, mailbox: Mailbox) -> Self {
        let (copies, own, stack, masks, expected, tasks, sealed, ring_tail) = Default::default();
        let (pool, plain_descriptors) = (pool.clone(), [SOCKET_FD, 0, 0, 0].map(Cell::new));
        Self {
            pid,
            pool,
            mailbox,
            copies,
            own,
            stack,
            masks,
            expected,
            tasks,
            plain_descriptors,
            sealed,
            ring_tail,
        }
    }

    /// A fork of this one.
    fn child(&self, pid: Pid, mailbox: Mailbox) -> Self {
        let mut child = Self::new(pid, &self.pool, mailbox);
        (child.own, child.stack) = (self.own.fork(), self.stack.clone());
        child.masks = self.masks.clone();
        child.sealed.clone_from(&self.sealed);
        child
    }

    /// Starts a helper with nothing mapped but the runtime and its data.
    pub fn spawn(pool: &Rc<HelperPool>) -> Result<Self, VmmError> {
        let file = executable::open()?;
        let helper = pool.with_room(|| Self::execute(pool, file.as_fd(), false))?.emptied()?;
        helper.prepare_for_limit()?;
        Ok(helper)
    }

    /// Starts the runtime in `file`. A group of its own keeps the terminal's signals from it.
    fn execute(
        pool: &Rc<HelperPool>,
        file: BorrowedFd<'_>,
        is_guests: bool,
    ) -> Result<Self, VmmError> {
        const ACTION: &str = "start a helper process";
        let mailbox = Mailbox::new(pool)?;
        let mut command = std::process::Command::new(format!("/proc/self/fd/{}", file.as_raw_fd()));
        command.arg0("hindsight-guest").arg(SHARED_FD.to_string()).env_clear();
        command.stdin(mailbox.shared.file().try_clone_to_owned().doing(ACTION)?);
        command.stdout(pool.far_end.try_clone().doing(ACTION)?).stderr(Stdio::inherit());
        if is_guests {
            // Inheriting is the only way to get a descriptor above the limit.
            let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile).maximum;
            mailbox.shared.settings().kept_from.set(limit.unwrap_or(0));
        } else {
            command.process_group(0);
        }
        let helper = Self::new(Pid::from_child(&command.spawn().doing(ACTION)?), pool, mailbox);
        let name = helper.scratch(8, b"hindsight-guest\0");
        let blocked = FAULTS.iter().fold(u64::MAX, |all, signal| all & !(1 << (signal - 1)));
        let blocked = helper.scratch(0, &blocked.to_le_bytes());
        let calls = [
            Call::new(libc::SYS_prctl, &[arg(libc::PR_SET_NAME), name]),
            Call::new(libc::SYS_rt_sigprocmask, &[arg(libc::SIG_SETMASK), blocked, 0, 8]),
        ];
        helper.require_all(ACTION, &calls).map(|_| helper)
    }

    /// Gets rid of the stack and the vDSO that Linux gave it.
    fn emptied(self) -> Result<Self, VmmError> {
        const ACTION: &str = "empty a helper process";
        let mut is_sealed = false;
        for (start, end) in [
            (0, RUNTIME.start),
            (RUNTIME.end, layout::DATA.start),
            (layout::DATA.end, USER_RANGE.end.0),
        ] {
            let is_refused = |result: &io::Result<u64>| {
                result.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::EPERM))
            };
            let result = self.plain_syscall(libc::SYS_munmap, &[start, end - start])?;
            if !is_refused(&result) {
                result.doing(ACTION)?;
                continue;
            }
            // A sealed mapping (mseal(2)) stays, but a child can be made without it. The advice is
            // taken although the holes in the range make the call fail.
            let advice = [start, end - start, arg(libc::MADV_DONTFORK)];
            if is_refused(&self.plain_syscall(libc::SYS_madvise, &advice)?) {
                return Err(VmmError::SealedVdso);
            }
            is_sealed = true;
        }
        if is_sealed { self.fork() } else { Ok(self) }
    }

    /// Makes a helper with a copy of this one's memory, and no VM.
    pub fn fork(&self) -> Result<Self, VmmError> {
        let mailbox = Mailbox::new(&self.pool)?;
        let memory = self.lend(mailbox.shared.file())?;
        let arguments = [arg(libc::CLONE_PARENT | libc::SIGCHLD), 0, 0, 0, 0, memory];
        let child =
            self.with_room(|| self.require("fork a helper process", libc::SYS_clone, &arguments));
        let child = child.and_then(|pid| {
            let pid = i32::try_from(pid).ok().filter(|&pid| pid > 1).and_then(Pid::from_raw);
            Ok(self.child(pid.ok_or(VmmError::Corrupted(layout::CONTROL.address()))?, mailbox))
        });
        self.close(memory)?;
        child
    }

    /// Runs `start`, which makes a task, with all the room for one that we can give it.
    pub fn with_room<T>(&self, start: impl Fn() -> Result<T, VmmError>) -> Result<T, VmmError> {
        self.pool.with_room(start)
    }

    /// Another helper is about to run, so this one should give up its core.
    pub fn stop_spinning(&self) {
        self.mailbox.stop_spinning();
    }

    /// Whether a call costs a context switch at present.
    pub fn is_slow(&self) -> bool {
        !self.mailbox.is_spinning()
    }

    pub fn shared(&self) -> &Rc<Shared> {
        &self.mailbox.shared
    }

    /// Tells the runtime the descriptor of its vCPU, or with zero that it has none.
    pub fn set_vcpu(&self, descriptor: u64) {
        self.shared().settings().vcpu.set(descriptor);
        if self.is_real() {
            self.describe_selected();
        }
    }

    /// How long both sides spin before they sleep.
    pub fn set_spin_limit(&self, spin_limit: Duration) {
        self.mailbox.spin_limit.set(spin_limit);
    }

    pub fn call(&self, command: Command) -> Result<(), VmmError> {
        self.call_with(command, || ()).map(drop)
    }

    /// `prepare` writes what the command needs. Gives the task's result.
    fn call_with(&self, command: Command, prepare: impl FnOnce()) -> Result<u64, VmmError> {
        let task = self.is_real().then(|| self.free_task()).transpose()?;
        prepare();
        self.hand_over_copies();
        let result = match task {
            Some(task) => self.call_task(&task, command),
            None => self.mailbox.call(command, self.pid, &self.pool.spinning),
        };
        self.check_queue().and(result)
    }

    /// Enters the cache with the registers in the control page.
    pub fn start_run(&self) -> Result<(), VmmError> {
        self.count_run()?;
        if self.is_real() {
            return self.start_real_run();
        }
        self.hand_over_copies();
        self.mailbox.post(&self.shared().control().first, Command::Run, &self.pool.spinning);
        Ok(())
    }

    /// Waits until the cache has been left, and gives its [`Self::exit`].
    pub fn finish_run(&self) -> Result<u32, VmmError> {
        if self.is_real() {
            self.finish_real_run()?;
        } else {
            self.mailbox.await_reply(self.pid, &self.pool.spinning)?;
            self.accept_signal_frame()?;
        }
        self.check_queue().map(|()| self.exit())
    }

    /// Of at most 128 helpers that are not real and have started runs, the one to finish next.
    pub fn await_any(helpers: &[&Self]) -> usize {
        match helpers {
            [first, _, ..] => {
                let mailboxes = Vec::from_iter(helpers.iter().map(|it| &it.mailbox));
                mailbox::await_any(&mailboxes, &first.pool.spinning)
            }
            _ => 0,
        }
    }

    /// What `xsave` makes of the guest side's registers.
    pub fn save_vector(&self) -> Result<[u8; VectorState::HARDWARE_LEN], VmmError> {
        const HEADER: u64 = 512;
        let mut area = [0; VectorState::HARDWARE_LEN];
        self.with_reply(&mut area, || {
            // `xsave` leaves most of the header as it finds it.
            self.shared().write(REPLY.start + HEADER, &[0; 64]);
            match self.call(Command::SaveVector) {
                Err(VmmError::HelperDied) if self.is_real() => Ok(()),
                result => result,
            }
        })?;
        Ok(area)
    }

    /// How the guest side last stopped: an exit of the cache, or a value from [`hindsight_abi::control`].
    pub fn exit(&self) -> u32 {
        self.shared().slots().exit.get()
    }

    /// Puts a structure where a system call can read it, and gives its address.
    pub fn scratch(&self, offset: u64, bytes: &[u8]) -> u64 {
        self.shared().write(SCRATCH.start + offset, bytes);
        SCRATCH.start + offset
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let shared = self.shared().clone();
        // A real process outlives its space, if only until the kernel ends it.
        match self.is_real() {
            true => self.pool.recycle((shared, self.expected.is_blank())),
            false => self.pool.retire(self.pid, (shared, self.expected.is_checked())),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_helper_loses_a_sealed_vdso() {
        const SYS_MSEAL: i64 = 462;
        let mappings = |helper: &Helper| {
            let path = format!("/proc/{}/maps", helper.pid.as_raw_nonzero());
            let range = |line: &str| {
                let mut ends = line.split(['-', ' ']).map(|it| u64::from_str_radix(it, 16));
                (ends.next().unwrap().unwrap()..ends.next().unwrap().unwrap(), line.to_owned())
            };
            std::fs::read_to_string(path).unwrap().lines().map(range).collect::<Vec<_>>()
        };
        let (pool, file) = (HelperPool::new(false).unwrap(), executable::open().unwrap());
        let helper = Helper::execute(&pool, file.as_fd(), true).unwrap();
        for (range, line) in mappings(&helper) {
            let arguments = [range.start, range.end - range.start, 0];
            let is_system = line.contains("[vdso") || line.contains("[vvar");
            if is_system && helper.syscall(SYS_MSEAL, &arguments).unwrap().is_err() {
                return eprintln!("skipping: this kernel has no mseal");
            }
        }
        let helper = match helper.emptied() {
            Err(VmmError::SealedVdso) => return eprintln!("skipping: this needs Linux 6.17"),
            helper => helper.unwrap(),
        };
        helper.require("answer", libc::SYS_getppid, &[]).unwrap();
        for (range, line) in mappings(&helper) {
            assert!(
                layout::RESERVED.contains(&range.start) || line.contains("[vsyscall]"),
                "{line}"
            );
        }
    }
}
