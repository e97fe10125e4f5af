//! `poll` and `ppoll`.

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{PollCall, Timeout, Watched, wait_for};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::signal::SigSet;
use crate::task::Task;
use crate::time::Timespec;
use crate::user::UserPtr;

syscalls! {
    poll => sys_poll, class(Waits),
        host(of(&[PollList, Value, Millis]).waiting(Poll).or(polls::wait));
    ppoll => sys_ppoll, class(Waits),
        host(of(&[PollList, Value, Remaining, Mask]).waiting(Poll).or(polls::wait));
}

/// Linux's default `fs.nr_open`, for a guest whose own limit is higher still.
const MAX_ENTRIES: u64 = 1 << 20;

/// Linux's `struct pollfd`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Entry {
    fd: i32,
    events: i16,
    ready: i16,
}

struct Poll {
    array: UserPtr<Entry>,
    entries: Vec<Entry>,
}

impl PollCall for Poll {
    fn poll(&mut self, task: &mut Task) -> SysResult<Result<usize, Watched>> {
        let mut watched = Watched::default();
        for entry in &mut self.entries {
            entry.ready = 0;
            match task.file(entry.fd) {
                Ok(file) => watched.add(file, entry.events),
                Err(_) if entry.fd < 0 => {}
                Err(Errno::EBADF) => entry.ready = libc::POLLNVAL,
                Err(errno) => return Err(errno.into()),
            }
        }
        watched.look(task);
        let open = self.entries.iter_mut().filter(|entry| entry.fd >= 0 && entry.ready == 0);
        open.zip(&watched.interests).for_each(|(entry, interest)| entry.ready = interest.ready);
        let count = self.entries.iter().filter(|entry| entry.ready != 0).count();
        Ok(if count == 0 { Err(watched) } else { Ok(count) })
    }

    /// Another thread may have changed the other fields meanwhile, and those changes stay.
    fn store(&mut self, task: &mut Task) -> SysResult<()> {
        let mut stored = task.read_array(self.array, self.entries.len())?;
        let mut changed = false;
        for (stored, entry) in stored.iter_mut().zip(&self.entries) {
            changed |= std::mem::replace(&mut stored.ready, entry.ready) != entry.ready;
        }
        if changed { task.write_bytes(self.array.addr(), stored.as_bytes()) } else { Ok(()) }
    }
}

fn poll(task: &mut Task, array: UserPtr<Entry>, count: u32, timeout: Timeout) -> SysResult {
    if u64::from(count) > task.descriptor_limit().min(MAX_ENTRIES) {
        return Err(Errno::EINVAL.into());
    }
    let entries = task.read_array(array, count as usize)?;
    wait_for(task, Poll { array, entries }, timeout, None)
}

fn sys_poll(task: &mut Task, array: UserPtr<Entry>, count: u32, millis: i32) -> SysResult {
    poll(task, array, count, Timeout::from_millis(task, millis))
}

fn sys_ppoll(
    task: &mut Task,
    array: UserPtr<Entry>,
    count: u32,
    timeout: UserPtr<Timespec>,
    mask: UserPtr<SigSet>,
    mask_len: usize,
) -> SysResult {
    let timeout = Timeout::from_timespec(task, timeout)?;
    task.mask_signals_during_call(mask, mask_len)?;
    poll(task, array, count, timeout)
}
