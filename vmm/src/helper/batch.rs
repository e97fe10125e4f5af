//! System calls that a helper makes for the VMM, any number of them in one turn.

use std::io;

use hindsight_abi::batch::{BatchCall, MOST_CALLS};
use hindsight_abi::control::Command;
use hindsight_abi::layout::BATCH;

use super::{Helper, arg};
use crate::error::{Doing, VmmError};

#[derive(Clone, Copy)]
pub struct Call {
    number: i64,
    args: [u64; 6],
    indirect: u32,
    is_main: bool,
}

impl Call {
    pub fn new(number: i64, args: &[u64]) -> Self {
        let args = std::array::from_fn(|index| args.get(index).copied().unwrap_or(0));
        Self { number, args, indirect: 0, is_main: false }
    }

    /// Its result is that of the batch, unless a call fails.
    pub fn main(self) -> Self {
        Self { is_main: true, ..self }
    }

    /// The argument at `index` is the `int` that lies at `address` when the call is made.
    pub(super) fn loading(mut self, index: usize, address: u64) -> Self {
        (self.args[index], self.indirect) = (address, self.indirect | 1 << index);
        self
    }

    pub(super) fn write_to(&self, call: &BatchCall) {
        call.number.set((arg(self.number) & 0xffff_ffff) as u32);
        call.indirect.set(self.indirect);
        call.is_main.set(self.is_main.into());
        call.args.iter().zip(self.args).for_each(|(word, value)| word.set(value));
    }
}

/// A system call's value, or its error.
pub fn decode(result: u64) -> io::Result<u64> {
    match i32::try_from(result.wrapping_neg()) {
        Ok(errno @ 1..4096) => Err(io::Error::from_raw_os_error(errno)),
        _ => Ok(result),
    }
}

impl Helper {
    pub(super) fn write_batch(&self, calls: &[Call]) {
        assert!(calls.len() <= MOST_CALLS, "a batch is short");
        tracing::trace!(numbers = ?Vec::from_iter(calls.iter().map(|it| it.number)), "asking a helper");
        let batch = self.shared().view(BATCH);
        batch.len.set(calls.len().try_into().expect("a batch is short"));
        calls.iter().zip(&batch.calls).for_each(|(call, place)| call.write_to(place));
    }

    /// Makes all the calls, and gives the first error. For a real process that has been killed they
    /// succeed and do nothing, so that the kernel can finish its step before it hears of that.
    pub fn batch(&self, calls: &[Call]) -> Result<io::Result<u64>, VmmError> {
        match self.call_with(Command::Batch, || self.write_batch(calls)) {
            Err(VmmError::HelperDied) if self.is_real() => Ok(Ok(0)),
            result => result.map(decode),
        }
    }

    /// Calls that must succeed.
    pub fn require_all(&self, action: &'static str, calls: &[Call]) -> Result<u64, VmmError> {
        self.batch(calls)?.doing(action)
    }

    /// Makes a system call in the helper. The inner result is the call's.
    pub fn syscall(&self, number: i64, arguments: &[u64]) -> Result<io::Result<u64>, VmmError> {
        use libc::{SYS_madvise, SYS_mmap, SYS_mprotect, SYS_mremap, SYS_munmap};
        match [SYS_mmap, SYS_munmap, SYS_mprotect, SYS_mremap, SYS_madvise].contains(&number) {
            true => self.memory_call(number, arguments, |it| self.plain_syscall(number, it)),
            false => self.plain_syscall(number, arguments),
        }
    }

    pub(super) fn plain_syscall(
        &self,
        number: i64,
        arguments: &[u64],
    ) -> Result<io::Result<u64>, VmmError> {
        self.batch(&[Call::new(number, arguments).main()])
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
}
