//! A debugger's access to memory, which protections do not stop: `ptrace` and `/proc/PID/mem`.

use hindsight_vmm::{AddrRange, Backing, PAGE_SIZE, Protection, UserAddr, VmmError};

use super::page_floor;
use crate::task::Task;

impl Task<'_> {
    /// Says how many bytes it got.
    pub fn peek(&mut self, addr: UserAddr, buf: &mut [u8]) -> Result<usize, VmmError> {
        self.force_access(addr, buf.len(), false, |task, at, part| {
            task.kernel.machine.read(task.space, at, &mut buf[part])
        })
    }

    /// Says how many it has written. A shared mapping must be writable.
    pub fn poke(&mut self, addr: UserAddr, bytes: &[u8]) -> Result<usize, VmmError> {
        self.force_access(addr, bytes.len(), true, |task, at, part| {
            task.kernel.machine.write(task.space, at, &bytes[part])
        })
    }

    /// A page that refuses the access is opened for as long as that takes.
    fn force_access(
        &mut self,
        addr: UserAddr,
        len: usize,
        writes: bool,
        mut copy: impl FnMut(&mut Self, UserAddr, std::ops::Range<usize>) -> Result<usize, VmmError>,
    ) -> Result<usize, VmmError> {
        let mut done = 0;
        loop {
            done += copy(self, UserAddr(addr.0 + done as u64), done..len)?;
            let at = UserAddr(addr.0 + done as u64);
            let region = self
                .regions()?
                .find(at)
                .filter(|it| !writes || !matches!(it.backing, Backing::Shared { .. }));
            let Some(old) = region.map(|it| it.protection).filter(|_| done < len) else {
                return Ok(done);
            };
            let page = AddrRange::new(page_floor(at.0), page_floor(at.0) + PAGE_SIZE);
            let end = len.min(done + usize::try_from(page.end.0 - at.0).unwrap_or(0));
            self.kernel.machine.protect(
                self.space,
                page,
                Protection { read: true, write: old.write || writes, ..old },
            )?;
            done += copy(self, at, done..end)?;
            self.kernel.machine.protect(self.space, page, old)?;
            if done < end {
                return Ok(done);
            }
        }
    }
}
