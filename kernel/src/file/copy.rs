//! Copying between [`Buffers`] in guest memory and the host's.

use super::buffers::{Buffers, IoVector, MAX_VECTORS, Scratch};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;
use crate::user::UserPtr;

impl Buffers {
    pub fn from_vectors(
        task: &mut Task,
        array: UserPtr<IoVector>,
        count: usize,
    ) -> SysResult<Self> {
        if count > MAX_VECTORS {
            return Err(Errno::EINVAL.into());
        }
        let vectors = task.read_array(array, count)?;
        if vectors.iter().any(|&[_, len]| i64::try_from(len).is_err()) {
            return Err(Errno::EINVAL.into());
        }
        Ok(Self::new(vectors)?)
    }

    /// Copies in up to `limit` of the next bytes, stopping where the guest could not read.
    pub fn gather(&self, task: &mut Task, limit: usize) -> SysResult<Scratch> {
        let mut bytes = Scratch::try_new(self.remaining().min(limit))?;
        for (addr, range) in self.pieces(bytes.len()) {
            let got = task.kernel.machine.read(task.space, addr, &mut bytes[range.clone()])?;
            if got < range.len() {
                bytes.truncate(range.start + got);
                return if bytes.is_empty() { Err(Errno::EFAULT.into()) } else { Ok(bytes) };
            }
        }
        Ok(bytes)
    }

    /// Copies `bytes` out, and moves past them.
    pub fn scatter(&mut self, task: &mut Task, bytes: &[u8]) -> SysResult<()> {
        for (addr, range) in self.pieces(bytes.len()) {
            task.write_bytes(addr, &bytes[range])?;
        }
        self.advance(bytes.len());
        Ok(())
    }
}
