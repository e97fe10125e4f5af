//! Reaching into a helper's memory from the VMM.

#![allow(unsafe_code)] // host calls that have no safe wrapper

use std::io;

use super::Helper;
use crate::error::{Doing, VmmError};
use crate::index;

/// Less than the most that one call moves.
const MOST: usize = 1 << 30;

impl Helper {
    /// Reads up to the first page that the helper itself could not read.
    pub fn read(&self, address: u64, bytes: &mut [u8]) -> Result<usize, VmmError> {
        let (pid, len) = (self.pid.as_raw_nonzero().get(), bytes.len());
        self.settle(address..address.saturating_add(len as u64))?;
        transfer(address, len, |done, remote| {
            let local = libc::iovec {
                iov_base: bytes[done..].as_mut_ptr().cast(),
                iov_len: remote.iov_len,
            };
            // SAFETY: `local` lies in `bytes`, and the kernel checks the other process's side.
            unsafe { libc::process_vm_readv(pid, &local, 1, &remote, 1, 0) }
        })
    }

    /// Writes up to the first page that the helper itself could not write.
    pub fn write(&self, address: u64, bytes: &[u8]) -> Result<usize, VmmError> {
        self.settle(address..address.saturating_add(bytes.len() as u64))?;
        transfer(address, bytes.len(), |done, remote| {
            let local = libc::iovec {
                iov_base: bytes[done..].as_ptr().cast_mut().cast(),
                iov_len: remote.iov_len,
            };
            // SAFETY: `local` lies in `bytes` and is only read; the kernel checks the other side.
            unsafe {
                libc::process_vm_writev(self.pid.as_raw_nonzero().get(), &local, 1, &remote, 1, 0)
            }
        })
    }
}

fn transfer(
    address: u64,
    len: usize,
    mut call: impl FnMut(usize, libc::iovec) -> isize,
) -> Result<usize, VmmError> {
    let mut done = 0;
    while done < len {
        let iov_base = std::ptr::without_provenance_mut(index(address) + done);
        match usize::try_from(call(done, libc::iovec { iov_base, iov_len: MOST.min(len - done) })) {
            Ok(moved) => done += moved,
            Err(_) => match io::Error::last_os_error() {
                error if error.raw_os_error() == Some(libc::EFAULT) => break,
                error if error.raw_os_error() == Some(libc::ESRCH) => {
                    return Err(VmmError::HelperDied);
                }
                error => {
                    return Err(error)
                        .doing("reach the guest's memory (see kernel.yama.ptrace_scope)");
                }
            },
        }
    }
    Ok(done)
}
