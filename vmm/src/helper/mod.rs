//! The helper: a host process whose address space is one guest's.
//!
//! It starts as a small executable, which `runtime/` compiles to, and is emptied of everything else. From then
//! on it does what the VMM asks through the mailbox: a host system call, or a run of translated code.
//! The host does the memory management, so guest mappings are the helper's own.

mod confine;
mod copies;
mod executable;
mod mailbox;
mod own_memory;
mod pagemap;
mod pool;
mod remote;
mod shared;
mod stack;
mod usage;
pub mod wild;

use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::rc::Rc;
use std::time::Duration;

use hindsight_abi::control::{Command, SOCKET_FD};
use hindsight_abi::layout::{self, REPLY, RUNTIME, SCRATCH};
use hindsight_translator::VectorState;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Pid;
use zerocopy::IntoBytes;

use self::copies::Copies;
pub use self::executable::helper_file;
use self::mailbox::Mailbox;
use self::own_memory::OwnMemory;
pub use self::pool::HelperPool;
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

pub struct Helper {
    pid: Pid,
    pool: Rc<HelperPool>,
    mailbox: Mailbox,
    copies: Copies,
    own: OwnMemory,
    stack: Stack,
    expected: Expected,
}

impl Helper {
    fn new(pid: Pid, pool: &Rc<HelperPool>, mailbox: Mailbox) -> Self {
        let (copies, own, stack, expected) = Default::default();
        Self { pid, pool: pool.clone(), mailbox, copies, own, stack, expected }
    }

    /// Starts a helper with nothing mapped but the runtime and its data.
    pub fn spawn(pool: &Rc<HelperPool>) -> Result<Self, VmmError> {
        let helper = pool.with_room(|| Self::execute(pool))?.emptied()?;
        helper.prepare_for_limit()?;
        Ok(helper)
    }

    fn execute(pool: &Rc<HelperPool>) -> Result<Self, VmmError> {
        const ACTION: &str = "start a helper process";
        let mailbox = Mailbox::new(pool.memory()?);
        let executable = executable::open()?;
        // A group of its own keeps the terminal's signals from it.
        let child = std::process::Command::new(format!("/proc/self/fd/{}", executable.as_raw_fd()))
            .arg0("hindsight-guest")
            .env_clear()
            .stdin(mailbox.shared.file().try_clone_to_owned().doing(ACTION)?)
            .stdout(pool.far_end.try_clone().doing(ACTION)?)
            .stderr(Stdio::inherit())
            .process_group(0)
            .spawn()
            .doing(ACTION)?;
        let helper = Self::new(Pid::from_child(&child), pool, mailbox);
        let name = helper.scratch(0, b"hindsight-guest\0");
        helper.require(ACTION, libc::SYS_prctl, &[arg(libc::PR_SET_NAME), name])?;
        let faults = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP];
        let blocked = helper.scratch(
            0,
            &faults.iter().fold(u64::MAX, |all, n| all & !(1 << (n - 1))).to_le_bytes(),
        );
        helper.require(
            ACTION,
            libc::SYS_rt_sigprocmask,
            &[arg(libc::SIG_SETMASK), blocked, 0, 8],
        )?;
        Ok(helper)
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
        let mailbox = Mailbox::new(self.pool.memory()?);
        let memory = self.lend(mailbox.shared.file())?;
        let arguments = [arg(libc::CLONE_PARENT | libc::SIGCHLD), 0, 0, 0, 0, memory];
        let child =
            self.with_room(|| self.require("fork a helper process", libc::SYS_clone, &arguments));
        let child = child.and_then(|pid| {
            let pid = i32::try_from(pid).ok().filter(|&pid| pid > 1).and_then(Pid::from_raw);
            let mut child = Self::new(
                pid.ok_or(VmmError::Corrupted(layout::CONTROL.address()))?,
                &self.pool,
                mailbox,
            );
            (child.own, child.stack) = (self.own.fork(), self.stack.clone());
            Ok(child)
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

    /// How long both sides spin before they sleep.
    pub fn set_spin_limit(&self, spin_limit: Duration) {
        self.mailbox.spin_limit.set(spin_limit);
    }

    pub fn call(&self, command: Command) -> Result<(), VmmError> {
        self.hand_over_copies();
        self.mailbox.call(command, self.pid, &self.pool.spinning)
    }

    /// Enters the cache with the registers in the control page, and gives its [`Self::exit`].
    pub fn run(&self) -> Result<u32, VmmError> {
        self.count_run()?;
        self.call(Command::Run)?;
        self.accept_signal_frame()?;
        Ok(self.exit())
    }

    /// What `xsave` makes of the guest side's registers.
    pub fn save_vector(&self) -> Result<[u8; VectorState::HARDWARE_LEN], VmmError> {
        const HEADER: u64 = 512;
        let mut area = [0; VectorState::HARDWARE_LEN];
        self.with_reply(&mut area, || {
            // `xsave` leaves most of the header as it finds it.
            self.shared().write(REPLY.start + HEADER, &[0; 64]);
            self.call(Command::SaveVector)
        })?;
        Ok(area)
    }

    /// How the guest side last stopped: an exit of the cache, or a value from [`hindsight_abi::control`].
    pub fn exit(&self) -> u32 {
        self.shared().slots().exit.get()
    }

    /// Makes a system call in the helper. The inner result is the call's.
    pub fn syscall(&self, number: i64, arguments: &[u64]) -> Result<io::Result<u64>, VmmError> {
        use libc::{SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap};
        match [SYS_mmap, SYS_munmap, SYS_mprotect, SYS_mremap, SYS_madvise].contains(&number) {
            true => self.memory_call(number, arguments),
            false => self.plain_syscall(number, arguments),
        }
    }

    fn plain_syscall(&self, number: i64, arguments: &[u64]) -> Result<io::Result<u64>, VmmError> {
        let call = &self.shared().control().syscall;
        call.number.set(arg(number));
        for (index, argument) in call.arguments.iter().enumerate() {
            argument.set(arguments.get(index).copied().unwrap_or(0));
        }
        self.call(Command::Syscall)?;
        let result = call.result.get();
        Ok(match i32::try_from(result.wrapping_neg()) {
            Ok(errno @ 1..4096) => Err(io::Error::from_raw_os_error(errno)),
            _ => Ok(result),
        })
    }

    /// A system call that must succeed.
    pub fn require(
        &self,
        action: &'static str,
        number: i64,
        arguments: &[u64],
    ) -> Result<u64, VmmError> {
        self.syscall(number, arguments)?.doing(action)
    }

    /// Puts a structure where a system call can read it, and gives its address.
    pub fn scratch(&self, offset: u64, bytes: &[u8]) -> u64 {
        self.shared().write(SCRATCH.start + offset, bytes);
        SCRATCH.start + offset
    }

    /// Gives the helper a copy of a descriptor, and says what number it has there.
    pub fn lend(&self, descriptor: BorrowedFd<'_>) -> Result<u64, VmmError> {
        const ACTION: &str = "pass a file to a helper process";
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut ancillary, descriptors) = (SendAncillaryBuffer::new(&mut space), [descriptor]);
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(
            &self.pool.socket,
            &[IoSlice::new(&[0])],
            &mut ancillary,
            SendFlags::NOSIGNAL,
        )
        .doing(ACTION)?;

        // A msghdr, its iovec, the byte, and a cmsghdr with one descriptor.
        let [header, vector, byte, control] = [0, 64, 80, 96].map(|offset| REPLY.start + offset);
        let mut reply = [0u64; 15];
        self.with_reply(reply.as_mut_bytes(), || {
            self.shared().write_words(header, &[0, 0, vector, 1, control, 24, 0]);
            self.shared().write_words(vector, &[byte, 1]);
            self.shared().write_words(control, &[0; 3]);
            self.require(ACTION, libc::SYS_recvmsg, &[SOCKET_FD, header, arg(libc::MSG_DONTWAIT)])
        })?;
        match reply {
            [.., 0, _, _] => Err(rustix::io::Errno::MFILE).doing(ACTION),
            [.., number] => Ok(number & 0xffff_ffff),
        }
    }

    pub fn close(&self, descriptor: u64) -> Result<(), VmmError> {
        self.require("close a helper's descriptor", libc::SYS_close, &[descriptor]).map(drop)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.pool.retire(self.pid, self.shared().clone(), self.expected.is_checked());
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
        let helper = Helper::execute(&HelperPool::new().unwrap()).unwrap();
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
