//! Whole-file locks and record locks in a simulation.

use std::rc::Rc;

use hindsight_vmm::Pid;

use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::locks::{Claim, LockWait};
use crate::file::{OpenFile, sink};
use crate::scheduler::Wake;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{ErrnoResult, FileId, RangeLock};

syscalls! {
    flock => sys_flock, host(of(&[Fd]).waiting(Rarely).or(descriptors::on_any_file));
}

/// Who holds a record lock.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Process,
    Description,
}

/// Repeats an attempt to take or release a lock for as long as someone else has it, if `wait`.
///
/// Only a guest's explicit change wakes a waiter. It finds out about the others by trying again.
fn acquire(
    task: &mut Task,
    file: FileId,
    claim: Option<Claim>,
    wait: bool,
    attempt: impl Fn(&mut Task) -> ErrnoResult<()> + 'static,
) -> SysResult {
    let mut waiting = None;
    retry_blocking(task, Blocking::AsFile, move |task| match attempt(task) {
        Err(Errno::EAGAIN) if wait => {
            if claim.as_ref().is_some_and(|claim| task.kernel.would_deadlock(task.pid, claim)) {
                return Err(Errno::EDEADLK.into());
            }
            let wait = LockWait { tid: task.tid, file, claim: claim.clone() };
            waiting.get_or_insert_with(|| task.kernel.lock_waits.add(wait));
            Ok(Attempt::Busy)
        }
        result => {
            result?;
            waiting.take();
            for waiter in task.kernel.lock_waits.waiters(file) {
                task.kernel.scheduler.wake(waiter, Wake::Ready);
                // Or a loop that locks and unlocks would have the lock back before they run.
                task.kernel.scheduler.request_yield(task.tid);
            }
            Ok(Attempt::Done(0))
        }
    })
}

fn sys_flock(task: &mut Task, fd: i32, operation: i32) -> SysResult {
    let file = task.file(fd)?;
    let wait = operation & libc::LOCK_NB == 0;
    acquire(task, file.id(), None, wait, move |task| {
        task.model()?.lock_file(file.handle(), operation)
    })
}

/// The request as a process's holder must make it: that description has a position of its own.
fn from_start(task: &Task, file: &OpenFile, mut lock: RangeLock) -> ErrnoResult<RangeLock> {
    let origin = match i32::from(lock.whence) {
        libc::SEEK_SET => 0,
        libc::SEEK_CUR => task.world().seek(file.handle(), 0, libc::SEEK_CUR).unwrap_or(0),
        libc::SEEK_END => sink::stat(task, file)?.len,
        _ => return Err(Errno::EINVAL),
    };
    lock.start = lock.start.checked_add_unsigned(origin).ok_or(Errno::EOVERFLOW)?;
    (lock.whence, lock.pid) = (0, 0);
    Ok(lock)
}

/// What a lock that counts from the start of the file covers, unless the world would refuse it.
fn claim(file: &OpenFile, lock: RangeLock) -> Option<Claim> {
    const END: u64 = 1 << 63;
    let start = u64::try_from(lock.start).ok()?;
    let other = if lock.len == 0 { END } else { start.checked_add_signed(lock.len)? };
    Some(Claim { file: file.id(), range: start.min(other)..start.max(other), kind: lock.kind })
}

pub fn test(
    task: &mut Task,
    file: &Rc<OpenFile>,
    owner: Owner,
    pointer: UserPtr<RangeLock>,
) -> SysResult {
    let mut asked = task.read(pointer)?;
    let (mut found, asker) = match owner {
        Owner::Description => (task.model()?.test_range(file.handle(), asked)?, Pid(0)),
        Owner::Process if asked.kind == RangeLock::UNLOCK => return Err(Errno::EINVAL.into()),
        Owner::Process => {
            let holder = task.files_mut().table.lock_owner(file)?;
            (
                task.model()?.test_range(holder.file.handle(), from_start(task, file, asked)?)?,
                task.pid,
            )
        }
    };
    // The world gives no pid for a description's lock, and a guest process's is one to it.
    if found.pid == -1
        && let Some(holder) = claim(file, found).and_then(|it| task.kernel.holder_of(&it, asker))
    {
        found.pid = holder.0;
    }
    asked.kind = RangeLock::UNLOCK;
    task.write(pointer, if found.kind == RangeLock::UNLOCK { &asked } else { &found })?;
    Ok(0)
}

pub fn set(
    task: &mut Task,
    file: Rc<OpenFile>,
    owner: Owner,
    pointer: UserPtr<RangeLock>,
    wait: bool,
) -> SysResult {
    let lock = task.read(pointer)?;
    if (lock.kind == RangeLock::READ && !file.readable())
        || (lock.kind == RangeLock::WRITE && !file.writable())
    {
        return Err(Errno::EBADF.into());
    }
    if owner == Owner::Description {
        let id = file.id();
        return acquire(task, id, None, wait, move |task| {
            task.model()?.lock_range(file.handle(), lock)
        });
    }
    let lock = from_start(task, &file, lock)?;
    let claim = claim(&file, lock).ok_or(Errno::EINVAL)?;
    acquire(task, file.id(), Some(claim.clone()), wait, move |task| {
        let holder = task.files_mut().table.lock_owner(&file)?;
        task.model()?.lock_range(holder.file.handle(), lock).map(|()| holder.note(claim.clone()))
    })
}
