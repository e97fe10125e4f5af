//! The helper: a host process whose address space is one guest's.
//!
//! It starts as an executable of two pages, the runtime, and is emptied of everything else. From then
//! on it does what the VMM asks through the mailbox: a host system call, or a run of translated code.
//! The host does the memory management, so guest mappings are the helper's own.

mod confine;
pub mod control;
mod copies;
mod family;
mod mailbox;
mod remote;
pub mod runtime;
mod shared;

use std::fs::File;
use std::io::{self, IoSlice, Write};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hindsight_translator::layout::{self, RUNTIME};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};
use rustix::process::Pid;

use self::control::{Command, SCRATCH, SHARED, SYSCALL};
use self::copies::Copies;
pub use self::family::Family;
use self::mailbox::Mailbox;
pub use self::shared::Shared;
use crate::error::{Doing, VmmError};
use crate::regions::USER_RANGE;

/// The helper's descriptors for the shared memory and for its end of the socket.
const SHARED_FD: u64 = 0;
const SOCKET_FD: u64 = 1;

/// A C constant as a system call's argument.
pub fn arg(value: impl Into<i64>) -> u64 {
    value.into().cast_unsigned()
}

pub struct Helper {
    pid: Pid,
    family: Rc<Family>,
    mailbox: Mailbox,
    copies: Copies,
}

impl Helper {
    fn new(pid: Pid, family: &Rc<Family>, mailbox: Mailbox) -> Self {
        Self { pid, family: family.clone(), mailbox, copies: Copies::default() }
    }

    /// Starts a helper with nothing mapped but the runtime and its data.
    pub fn spawn(family: &Rc<Family>) -> Result<Self, VmmError> {
        const ACTION: &str = "start a helper process";
        let mailbox = Mailbox::new(family.memory()?);
        let executable = executable().doing(ACTION)?;
        // A group of its own keeps the terminal's signals from it.
        let child = std::process::Command::new(format!("/proc/self/fd/{}", executable.as_raw_fd()))
            .arg0("hindsight-guest")
            .env_clear()
            .stdin(mailbox.shared.file().try_clone_to_owned().doing(ACTION)?)
            .stdout(family.far_end.try_clone().doing(ACTION)?)
            .stderr(Stdio::inherit())
            .process_group(0)
            .spawn()
            .doing(ACTION)?;
        let helper = Self::new(Pid::from_child(&child), family, mailbox);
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
        for (start, end) in [
            (0, RUNTIME.start),
            (RUNTIME.end, layout::DATA.start),
            (layout::UNDO_LOG.end, USER_RANGE.end.0),
        ] {
            helper.require("empty a helper process", libc::SYS_munmap, &[start, end - start])?;
        }
        Ok(helper)
    }

    /// Makes a helper with a copy of this one's memory, and no VM.
    pub fn fork(&self) -> Result<Self, VmmError> {
        let mailbox = Mailbox::new(self.family.memory()?);
        let memory = self.lend(mailbox.shared.file())?;
        let arguments = [arg(libc::CLONE_PARENT | libc::SIGCHLD), 0, 0, 0, 0, memory];
        let child = self.require("fork a helper process", libc::SYS_clone, &arguments);
        let child = child.and_then(|pid| {
            let pid = i32::try_from(pid).ok().filter(|&pid| pid > 1).and_then(Pid::from_raw);
            let pid = pid.ok_or(VmmError::Corrupted(SYSCALL))?;
            Ok(Self::new(pid, &self.family, mailbox))
        });
        self.close(memory)?;
        child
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
    pub fn set_patience(&self, patience: Duration) {
        self.mailbox.patience.set(patience);
    }

    pub fn call(&self, command: Command) -> Result<(), VmmError> {
        self.hand_over_copies();
        self.mailbox.call(command, self.pid, &self.family.spinning)
    }

    /// How the guest side last stopped: an exit of the cache, or a value from [`control`].
    pub fn exit(&self) -> u32 {
        self.shared().flag(layout::Slot::Exit.address()).load(Relaxed)
    }

    /// Makes a system call in the helper. The inner result is the call's.
    pub fn syscall(&self, number: i64, arguments: &[u64]) -> Result<io::Result<u64>, VmmError> {
        let mut words = [0; 7];
        words[0] = arg(number);
        words[1..=arguments.len()].copy_from_slice(arguments);
        self.shared().set_all(SYSCALL, &words);
        self.call(Command::Syscall)?;
        let result = self.shared().get(SYSCALL);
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

    /// Puts a structure where a system call can see it, and gives its address.
    pub fn scratch(&self, offset: u64, bytes: &[u8]) -> u64 {
        self.shared().write(SCRATCH.start + offset, bytes);
        SCRATCH.start + offset
    }

    /// Maps the code cache. A forked helper has it already.
    pub fn map_cache(&self, protection: i32) -> Result<(), VmmError> {
        let descriptor = self.lend(self.family.cache.file())?;
        self.map(layout::CACHE, protection, descriptor, 0)?;
        self.close(descriptor)
    }

    /// Maps more of its own shared memory, for reading and writing.
    pub fn map_shared(&self, range: Range<u64>) -> Result<(), VmmError> {
        let offset = range.start - SHARED.start;
        self.map(range, libc::PROT_READ | libc::PROT_WRITE, SHARED_FD, offset)
    }

    fn map(&self, range: Range<u64>, access: i32, file: u64, offset: u64) -> Result<(), VmmError> {
        let flags = arg(libc::MAP_SHARED | libc::MAP_FIXED);
        let arguments = [range.start, range.end - range.start, arg(access), flags, file, offset];
        self.require("map the code cache", libc::SYS_mmap, &arguments).map(drop)
    }

    /// Gives the helper a copy of a descriptor, and says what number it has there.
    pub fn lend(&self, descriptor: BorrowedFd<'_>) -> Result<u64, VmmError> {
        const ACTION: &str = "pass a file to a helper process";
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut ancillary, descriptors) = (SendAncillaryBuffer::new(&mut space), [descriptor]);
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
        rustix::net::sendmsg(
            &self.family.socket,
            &[IoSlice::new(&[0])],
            &mut ancillary,
            SendFlags::NOSIGNAL,
        )
        .doing(ACTION)?;

        // A msghdr, its iovec, the byte, and a cmsghdr with one descriptor.
        let [header, vector, byte, control] = [0, 64, 80, 96].map(|offset| SCRATCH.start + offset);
        self.shared().set_all(header, &[0, 0, vector, 1, control, 24, 0]);
        self.shared().set_all(vector, &[byte, 1]);
        self.shared().set_all(control, &[0; 3]);
        self.require(ACTION, libc::SYS_recvmsg, &[SOCKET_FD, header, arg(libc::MSG_DONTWAIT)])?;
        match self.shared().get_all(control) {
            [0, _, _] => Err(rustix::io::Errno::MFILE).doing(ACTION),
            [_, _, number] => Ok(number & 0xffff_ffff),
        }
    }

    pub fn close(&self, descriptor: u64) -> Result<(), VmmError> {
        self.require("close a helper's descriptor", libc::SYS_close, &[descriptor]).map(drop)
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        self.family.bury(self.pid, self.shared().clone());
    }
}

fn executable() -> io::Result<File> {
    // Kernels that know MFD_EXEC may require it, and the others refuse it.
    let create = |flags| memfd_create("hindsight-guest", flags | MemfdFlags::CLOEXEC);
    let mut file = File::from(create(MemfdFlags::EXEC).or_else(|_| create(MemfdFlags::empty()))?);
    file.write_all(&runtime::executable())?;
    // The child's first descriptors are replaced before it runs the file.
    Ok(rustix::io::fcntl_dupfd_cloexec(file, 3)?.into())
}
