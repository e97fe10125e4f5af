//! Reaching into a helper's memory from the VMM.
//!
//! Linux lets only those who may trace a process do that. Root in a container may not, once the guest has
//! changed its user. Then the guest's process opens its own files in `/proc`, and passes them on.

#![allow(unsafe_code)] // host calls that have no safe wrapper

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use hindsight_abi::layout::CONTROL;
use hindsight_replay_log::Pid;

use super::{Call, Helper, arg};
use crate::error::{Doing, VmmError};
use crate::index;

/// Less than the most that one call moves.
const MOST: usize = 1 << 30;
const ACTION: &str = "reach the guest's memory (see kernel.yama.ptrace_scope)";

impl Helper {
    /// Reads up to the first page that the helper itself could not read.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        match self.has_mask_in(&(address..address.saturating_add(bytes.len() as u64))) {
            true => self.read_with_masks(address, bytes),
            false => self.read_as_is(address, bytes),
        }
    }

    pub(super) fn read_as_is(&self, address: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        self.transfer(address, bytes.len(), |way, done, remote| {
            let bytes = &mut bytes[done..][..remote.iov_len];
            let address = remote.iov_base.addr() as u64;
            match way {
                Way::Process(pid) => read_process(pid, address, bytes),
                Way::File(file) => file.read_at(bytes, address),
            }
        })
    }

    /// Writes up to the first page that the helper itself could not write.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<usize, VmmError> {
        self.transfer(address, bytes.len(), |way, done, remote| {
            let bytes = &bytes[done..][..remote.iov_len];
            let local =
                libc::iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
            match way {
                Way::Process(pid) => {
                    // SAFETY: `local` lies in `bytes` and is only read; the kernel checks the other side.
                    moved(unsafe { libc::process_vm_writev(pid.0, &local, 1, &remote, 1, 0) })
                }
                Way::File(file) => file.write_at(bytes, remote.iov_base.addr() as u64),
            }
        })
    }

    /// Fails if the memory is gone. A dying process's page map says nothing of that, and shows no pages.
    pub fn check_alive(&self) -> Result<(), VmmError> {
        self.read(CONTROL.address(), &mut [0]).map(drop)
    }

    /// A process that has this space.
    fn living_pid(&self) -> Result<Pid, VmmError> {
        match self.is_real() {
            true => self.living_task().map(|task| task.pid()).ok_or(VmmError::HelperDied),
            false => Ok(Pid(self.pid.as_raw_nonzero().get())),
        }
    }

    fn transfer(
        &self,
        address: u64,
        len: usize,
        mut call: impl FnMut(Way<'_>, usize, libc::iovec) -> io::Result<usize>,
    ) -> Result<usize, VmmError> {
        self.settle(address..address.saturating_add(len as u64))?;
        let mut done = 0;
        while done < len {
            let iov_base = std::ptr::without_provenance_mut(index(address) + done);
            let (remote, pid) =
                (libc::iovec { iov_base, iov_len: MOST.min(len - done) }, self.living_pid()?);
            let file = self.tasks.as_ref().map(|tasks| tasks.memory_file.borrow());
            let way = file.as_ref().and_then(|it| it.as_ref()).map_or(Way::Process(pid), Way::File);
            let (result, is_direct) = (call(way, done, remote), matches!(way, Way::Process(_)));
            drop(file);
            match (result.map_err(|error| error.raw_os_error().unwrap_or(0)), &self.tasks) {
                (Ok(0) | Err(libc::ESRCH), None) => return Err(VmmError::HelperDied),
                (Ok(0) | Err(libc::ESRCH), Some(_)) => self.lose_process(pid),
                (Ok(moved), _) => done += moved,
                (Err(libc::EFAULT | libc::EIO), _) => break,
                (Err(libc::EPERM), Some(tasks)) if is_direct => {
                    tasks.memory_file.replace(Some(self.own_proc_file("mem", libc::O_RDWR)?));
                }
                (Err(errno), _) => return Err(io::Error::from_raw_os_error(errno)).doing(ACTION),
            }
        }
        Ok(done)
    }

    fn lose_process(&self, pid: Pid) {
        self.pool.board.iter().for_each(|board| board.lose_process(pid));
    }

    /// Opens one of the files of `/proc/PID` for reading, where that is the selected task's process if it lives.
    pub fn proc_file(&self, name: &str) -> Result<File, VmmError> {
        match File::open(format!("/proc/{}/{name}", self.living_pid()?)) {
            Err(_) if self.is_real() => {
                self.check_alive().and_then(|()| self.own_proc_file(name, libc::O_RDONLY))
            }
            file => file.doing(ACTION),
        }
    }

    /// The files are the process's own only while it is dumpable, which a change of user ends.
    fn own_proc_file(&self, name: &str, flags: i32) -> Result<File, VmmError> {
        let directory = self.lend(File::open("/proc").doing(ACTION)?.as_fd())?;
        let dumpable = |value| Call::new(libc::SYS_prctl, &[arg(libc::PR_SET_DUMPABLE), value]);
        let was_dumpable =
            self.require(ACTION, libc::SYS_prctl, &[arg(libc::PR_GET_DUMPABLE)])? == 1;
        let descriptor = self.without_descriptor_limit(|| {
            let path = self.scratch(0, format!("self/{name}\0").as_bytes());
            let open = Call::new(libc::SYS_openat, &[directory, path, arg(flags)]).main();
            let close = Call::new(libc::SYS_close, &[directory]);
            self.require_all(ACTION, &[dumpable(1), open, dumpable(was_dumpable.into()), close])
        })?;
        let file = self.borrow((descriptor & 0xffff_ffff) as u32)?;
        self.close(descriptor)?;
        self.living_pid()?;
        file.map(File::from).doing(ACTION)
    }
}

#[derive(Clone, Copy)]
enum Way<'a> {
    Process(Pid),
    /// Its `/proc/PID/mem`.
    File(&'a File),
}

pub(super) fn read_process(pid: Pid, address: u64, bytes: &mut [u8]) -> io::Result<usize> {
    let local = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len: bytes.len() };
    let remote =
        libc::iovec { iov_base: std::ptr::without_provenance_mut(index(address)), ..local };
    // SAFETY: `local` lies in `bytes`, and the kernel checks the other process's side.
    moved(unsafe { libc::process_vm_readv(pid.0, &local, 1, &remote, 1, 0) })
}

fn moved(result: isize) -> io::Result<usize> {
    usize::try_from(result).map_err(|_| io::Error::last_os_error())
}
