//! Having a real thread make calls of the host's, and logging what those write.

use std::fs;
use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use hindsight_abi::call::Blocking;
use hindsight_abi::fast_path::{FileClass, FileKind, description};
use hindsight_abi::layout::{FILE_CLASSES, MAPPED_STATUS, REPLY};
use hindsight_replay_log::{AddrRange, Pid, SpaceId, ThreadId, UserAddr};
use hindsight_translator::Access;
use rustix::fs::Dir;

use super::Recorder;
use super::changes::MOST_BYTES;
use crate::error::{Doing, VmmError};
use crate::helper::real::{CallEnd, HostTask, Own};
use crate::helper::{Call, Helper, arg};
use crate::objects::FileStatus;

/// The host's thread of one guest thread. Nothing that it does is logged. Once its process has been killed,
/// its calls give zero or [`VmmError::Refused`].
pub struct HostThread<'a> {
    helper: &'a Helper,
    task: &'a Rc<HostTask>,
}

impl Recorder {
    /// If the thread waits in a call, that is cut short, and a notice tells of its end.
    pub fn host(&self, thread: ThreadId) -> Result<HostThread<'_>, VmmError> {
        let (helper, task) = (self.machine.helper(thread)?, self.machine.task(thread)?);
        helper.select(task).map(|()| HostThread { helper, task })
    }

    /// Linux 6.13 and newer give a process that has a VM one more thread, and so keep it out of other user
    /// and mount namespaces. That thread is gone shortly after the VM.
    pub fn leave_vm(&mut self, thread: ThreadId, space: SpaceId) -> Result<(), VmmError> {
        const LONGEST_WAIT_MS: u32 = 5000;
        let tasks = format!("/proc/{}/task", self.host(thread)?.task.pid());
        let is_kvms = |task: &PathBuf| {
            fs::read(task.join("comm")).is_ok_and(|name| name.starts_with(b"kvm-nx-lpage"))
        };
        let worker =
            fs::read_dir(tasks).into_iter().flatten().flatten().map(|it| it.path()).find(is_kvms);
        if let Some(worker) = worker {
            self.machine.memory_mut(space)?.leave_vm()?;
            for _ in (0..LONGEST_WAIT_MS).take_while(|_| worker.exists()) {
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    /// Whether the thread's call that was left to wait is over, so that finishing it cuts nothing short.
    pub fn has_call_ended(&self, thread: ThreadId) -> bool {
        self.machine.task(thread).is_ok_and(|task| task.has_ended_call())
    }

    /// Lets the host access what the guest can of `range`, in the next call.
    pub fn expose(
        &mut self,
        space: SpaceId,
        range: AddrRange,
        access: Access,
    ) -> Result<(), VmmError> {
        self.capture_if_owed(space);
        self.machine.memory_mut(space)?.expose(range, access)
    }

    /// Logs what `range` holds, as far as the guest can write it. The host has written there.
    pub fn note_written(&mut self, space: SpaceId, range: AddrRange) -> Result<(), VmmError> {
        let end = range.start.0
            + self.regions(space)?.accessible(range.start, range.len(), Access::Write);
        for start in (range.start.0..end).step_by(MOST_BYTES) {
            let mut bytes = vec![0; MOST_BYTES.min(crate::index(end - start))];
            let len = self.read(space, UserAddr(start), &mut bytes)?;
            self.note_write(space, UserAddr(start), &bytes[..len])?;
        }
        Ok(())
    }

    /// As [`Self::write`], for `bytes` that a call has left at `source` in scratch memory.
    pub fn deliver(
        &mut self,
        space: SpaceId,
        addr: UserAddr,
        source: u64,
        bytes: &[u8],
    ) -> Result<usize, VmmError> {
        self.prepare_access(space, addr, bytes.len(), Access::Write)?;
        let written = self.machine.memory_mut(space)?.write_from(addr, source, bytes);
        let len = self.unless_lost(written)?.unwrap_or(0);
        self.note_write(space, addr, &bytes[..len]).map(|()| len)
    }

    /// If the next mapping in the thread's space shows a file itself, it is made from this descriptor.
    pub fn map_next_from(
        &mut self,
        thread: ThreadId,
        descriptor: Option<u32>,
    ) -> Result<(), VmmError> {
        self.host(thread)?;
        let space = self.machine.thread(thread)?.info.space;
        self.machine.memory_mut(space)?.source = descriptor.map(u64::from);
        Ok(())
    }
}

/// Calls.
impl HostThread<'_> {
    /// The host's id of its process.
    pub fn pid(&self) -> Pid {
        self.task.pid()
    }

    /// Another process of its space would take the commands of one that has been killed.
    fn living(&self) -> Result<&Helper, VmmError> {
        let gone = || VmmError::Refused(rustix::io::Errno::SRCH.into());
        (!self.task.is_gone()).then_some(self.helper).ok_or_else(gone)
    }

    fn unless_gone(
        &self,
        action: impl FnOnce(&Helper) -> Result<(), VmmError>,
    ) -> Result<(), VmmError> {
        self.living().map_or(Ok(()), action)
    }

    /// Makes a call that does not wait. The inner result is the call's.
    pub fn syscall(&self, number: i64, arguments: &[u64]) -> Result<io::Result<u64>, VmmError> {
        self.living()
            .map_or(Ok(Ok(0)), |helper| helper.batch(&[Call::new(number, arguments).main()]))
    }

    /// Whether its process passes `SIGCHLD` on, as it does every other signal. A new program does not.
    pub fn catch_child_signals(&self, is_caught: bool) -> Result<(), VmmError> {
        self.unless_gone(|helper| {
            helper.batch(&[helper.set_action(libc::SIGCHLD, is_caught)]).map(drop)
        })
    }

    /// Puts a structure of less than half a page where the next call can read it, and gives its address.
    pub fn put(&self, bytes: &[u8]) -> u64 {
        self.helper.scratch(0, bytes)
    }

    /// The same for a path, of any length. It takes the place of what scratch memory holds.
    pub fn put_path(&self, path: &[u8]) -> Result<u64, VmmError> {
        self.grow_scratch(path.len() as u64 + 1)?;
        self.write_scratch(self.scratch().start, &[path, &[0]].concat())
            .map(|()| self.scratch().start)
    }

    /// Makes a call that fills `reply`, which is at most a page. `arguments` is given the address to pass.
    pub fn ask<const N: usize>(
        &self,
        number: i64,
        arguments: impl FnOnce(u64) -> [u64; N],
        reply: &mut [u8],
    ) -> Result<io::Result<u64>, VmmError> {
        self.helper.with_reply(reply, || self.syscall(number, &arguments(REPLY.start)))
    }

    /// Makes a call for the guest. `None` if it waits, until a notice or [`Self::finish_call`].
    pub fn call(
        &self,
        number: u64,
        args: &[u64; 6],
        blocking: Blocking,
    ) -> Result<Option<CallEnd>, VmmError> {
        self.helper.call_for_guest(Call::new(number.cast_signed(), args), blocking)
    }

    /// How the call ended that was left to wait.
    pub fn finish_call(&self) -> Result<CallEnd, VmmError> {
        self.helper.finish_call(self.task)
    }
}

/// Scratch memory, where the host writes for a call. A hole follows it.
impl HostThread<'_> {
    pub fn scratch(&self) -> Range<u64> {
        self.task.scratch()
    }

    /// Says whether it now has so much. What it held may be lost.
    pub fn grow_scratch(&self, len: u64) -> Result<bool, VmmError> {
        self.living()?.grow_scratch(len)
    }

    /// Gives back what is more than most calls need.
    pub fn trim_scratch(&self) -> Result<(), VmmError> {
        self.unless_gone(Helper::trim_scratch)
    }

    /// What cannot be read is left as it is.
    pub fn read_scratch(&self, address: u64, bytes: &mut [u8]) -> Result<(), VmmError> {
        match self.helper.read(address, bytes) {
            Err(VmmError::HelperDied) => Ok(()),
            result => result.map(drop),
        }
    }

    pub fn write_scratch(&self, address: u64, bytes: &[u8]) -> Result<(), VmmError> {
        if self.helper.write_soon(address, bytes) {
            return Ok(());
        }
        match self.helper.write(address, bytes) {
            Err(VmmError::HelperDied) => Ok(()),
            result => result.map(drop),
        }
    }
}

/// Descriptors.
impl HostThread<'_> {
    /// That of one of the guest's, if the fast path has found it out. The descriptor may have been closed since.
    pub fn known_kind(&self, descriptor: u32) -> Option<FileKind> {
        let entry = FileClass::entry(self.helper.shared().view(FILE_CLASSES), descriptor);
        entry.get(self.helper.epoch(), descriptor).map(FileKind::from_class)
    }

    /// That of the file of which the thread is making a private mapping, if the fast path has found it readable.
    pub fn take_mapped_status(&self, descriptor: u32) -> Option<FileStatus> {
        let shared = self.helper.shared();
        let described = &shared.control().calls.described;
        let is_its = described.get() == description(shared.settings().task.get(), descriptor);
        described.set(0);
        let words = || shared.view(MAPPED_STATUS).each_ref().map(|it| it.get());
        is_its.then(words).and_then(FileStatus::from_words)
    }

    /// A copy of one of the guest's.
    pub fn borrow(&self, descriptor: u32) -> Result<OwnedFd, VmmError> {
        if self.is_reserved(descriptor) {
            return Err(VmmError::Refused(rustix::io::Errno::BADF.into()));
        }
        self.living()?.borrow(descriptor)?.map_err(VmmError::Refused)
    }

    /// Gives the guest a copy, with the lowest number that it has free.
    pub fn give(&self, file: BorrowedFd<'_>, closes_on_exec: bool) -> Result<u64, VmmError> {
        self.living()?
            .give(file, closes_on_exec)
            .and_then(|number| self.make_room_for(number).map(|()| number))
    }

    /// Gives it a copy with this number, which is free.
    pub fn give_as(&self, file: BorrowedFd<'_>, number: u64) -> Result<(), VmmError> {
        const ACTION: &str = "give a guest the descriptors that it inherits";
        if number >= self.helper.hard_descriptor_limit() {
            self.helper.note_displaced(number);
            return self
                .helper
                .require(ACTION, libc::SYS_fcntl, &[number, arg(libc::F_GETFD)])
                .map(drop);
        }
        self.make_room_for(number)?;
        match self.helper.lend(file)? {
            lent if lent == number => Ok(()),
            lent => {
                self.duplicate(libc::SYS_dup2, &[lent, number], number)?.doing(ACTION)?;
                self.helper.close(lent)
            }
        }
    }

    /// Makes a call that asks for the descriptor `wanted`, and does not wait.
    pub fn duplicate(
        &self,
        number: i64,
        arguments: &[u64],
        wanted: u64,
    ) -> Result<io::Result<u64>, VmmError> {
        if !self.is_past_hosts_limit(wanted) {
            return self.syscall(number, arguments);
        }
        match self.helper.without_descriptor_limit(|| self.syscall(number, arguments))? {
            // `F_DUPFD` has gone past the guest's limit too.
            Ok(new) if new > wanted && !self.is_past_hosts_limit(new) => {
                self.helper.close(new).map(|()| Err(rustix::io::Errno::MFILE.into()))
            }
            result => Ok(result),
        }
    }

    /// Whether only [`Self::duplicate`] can give the guest this descriptor.
    pub fn is_past_hosts_limit(&self, descriptor: u64) -> bool {
        self.helper.is_past_hosts_limit(descriptor)
    }

    /// Holds a copy until the next is held, out of the guest's way, and says what number that has. Closing it
    /// must do no harm, as for one with `O_PATH`.
    pub fn hold(&self, file: BorrowedFd<'_>) -> Result<u64, VmmError> {
        let helper = self.living()?;
        helper.without_descriptor_limit(|| helper.keep(helper.lend(file)?, Own::File))?;
        helper.own(Own::File)
    }

    /// Closes the copy that it holds.
    pub fn let_go(&self) -> Result<(), VmmError> {
        self.syscall(libc::SYS_close, &[self.helper.own(Own::File)?]).map(drop)
    }

    /// Opens a directory with `O_PATH`, as the guest would.
    pub fn open_directory(&self, path: &std::ffi::CStr) -> Result<OwnedFd, VmmError> {
        let (helper, flags) = (self.living()?, arg(libc::O_PATH | libc::O_DIRECTORY));
        let open = || self.syscall(libc::SYS_open, &[self.put(path.to_bytes_with_nul()), flags]);
        let opened = match open()? {
            Err(_) => helper.without_descriptor_limit(open)?,
            opened => opened,
        };
        let descriptor = opened.map_err(VmmError::Refused)?;
        let file = self.living()?.borrow((descriptor & 0xffff_ffff) as u32)?;
        self.syscall(libc::SYS_close, &[descriptor]).and(file.map_err(VmmError::Refused))
    }

    /// Those that the guest has, in order.
    pub fn descriptors(&self) -> Result<Vec<u32>, VmmError> {
        const ACTION: &str = "list a guest's descriptors";
        let directory = self.living()?.proc_file(&format!("task/{}/fd", self.task.tid))?;
        let names = Dir::new(directory).doing(ACTION)?.map_while(Result::ok);
        let numbers = names.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
        Ok(numbers.filter(|&number| !self.is_reserved(number)).collect())
    }

    /// A number above all of the guest's.
    pub fn descriptor_end(&self) -> u64 {
        self.helper.descriptor_bounds()[0]
    }

    /// The number that a new one would get.
    pub fn lowest_free(&self) -> Result<u64, VmmError> {
        let copy = self
            .syscall(libc::SYS_dup, &[self.living()?.own(Own::Socket)?])?
            .map_err(VmmError::Refused)?;
        self.syscall(libc::SYS_close, &[copy]).map(|_| copy)
    }

    /// The numbers of the helper's own. To the guest they are not open.
    pub fn reserved(&self) -> Range<u64> {
        self.helper.own_numbers()
    }

    pub fn is_reserved(&self, descriptor: u32) -> bool {
        self.reserved().contains(&descriptor.into())
    }

    /// The guest has, or is about to have, a descriptor of this number.
    pub fn make_room_for(&self, descriptor: u64) -> Result<(), VmmError> {
        self.helper.forget_classes();
        self.unless_gone(|helper| helper.make_room_for(descriptor))
    }

    /// A call has given the thread a table of its own.
    pub fn note_unshared(&self) {
        self.helper.note_unshared();
    }

    pub fn limit_descriptors(&self, soft: u64, hard: u64) -> Result<(), VmmError> {
        self.unless_gone(|helper| helper.limit_descriptors(soft, hard))
    }
}
