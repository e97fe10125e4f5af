//! The residency of pages. The host does the paging, so most of these calls only check their arguments.

use hindsight_vmm::{AddrRange, Backing, PAGE_SIZE, USER_RANGE, UserAddr};

use super::mm::pages;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::memory::page_floor;
use crate::task::Task;

syscalls! {
    msync => sys_msync;
    mincore => sys_mincore, partial("every mapped page counts as resident");
    mlock => sys_mlock, partial("locked pages may still be swapped out; no limit applies");
    mlock2 => sys_mlock2, partial("locked pages may still be swapped out; no limit applies");
    munlock => sys_munlock;
    mlockall => sys_mlockall, partial("locked pages may still be swapped out; no limit applies");
    munlockall => sys_munlockall;
    membarrier => sys_membarrier;
}

pub fn check_mapped(task: &Task, range: AddrRange) -> SysResult {
    if range.is_empty() || task.regions()?.covers(range) {
        Ok(0)
    } else {
        Err(Errno::ENOMEM.into())
    }
}

fn sys_msync(task: &mut Task, addr: UserAddr, len: u64, flags: i32) -> SysResult {
    const BOTH: i32 = libc::MS_ASYNC | libc::MS_SYNC;
    if flags & !(BOTH | libc::MS_INVALIDATE) != 0 || flags & BOTH == BOTH {
        return Err(Errno::EINVAL.into());
    }
    let range = pages(addr, len, Errno::ENOMEM)?;
    if flags & libc::MS_INVALIDATE != 0 && task.first_locked(range).is_some() {
        return Err(Errno::EBUSY.into());
    }
    let synced = task.regions()?.within(range).filter(|_| flags & libc::MS_SYNC != 0);
    for region in Vec::from_iter(synced) {
        if let Backing::Shared { object, .. } = region.backing {
            task.kernel.mapped_files().sync_object(object)?;
        }
    }
    check_mapped(task, range)
}

fn sys_mincore(task: &mut Task, addr: UserAddr, len: u64, out: UserAddr) -> SysResult {
    const RESIDENT: [u8; 4096] = [1; 4096];
    let range = pages(addr, len, Errno::ENOMEM)?;
    check_mapped(task, range)?;
    let count = usize::try_from(range.len() / PAGE_SIZE).map_err(|_| Errno::ENOMEM)?;
    for done in (0..count).step_by(RESIDENT.len()) {
        let at = out.checked_add(done as u64).ok_or(Errno::EFAULT)?;
        task.write_bytes(at, &RESIDENT[..RESIDENT.len().min(count - done)])?;
    }
    Ok(0)
}

fn sys_mlock(task: &mut Task, addr: UserAddr, len: u64) -> SysResult {
    set_locked(task, addr, len, true)
}

fn sys_munlock(task: &mut Task, addr: UserAddr, len: u64) -> SysResult {
    set_locked(task, addr, len, false)
}

/// As on Linux, the pages before the first hole are changed.
fn set_locked(task: &mut Task, addr: UserAddr, len: u64, locked: bool) -> SysResult {
    let len = len.checked_add(addr.0 % PAGE_SIZE).ok_or(Errno::EINVAL)?;
    let range = pages(UserAddr(page_floor(addr.0)), len, Errno::EINVAL)?;
    let end = task.regions()?.within(range).fold(range.start, |end, region| {
        if region.range.start == end { region.range.end } else { end }
    });
    if end != range.start {
        task.mark(AddrRange { end, ..range }, |marks| marks.locked = locked);
    }
    check_mapped(task, range)
}

fn sys_mlock2(task: &mut Task, addr: UserAddr, len: u64, flags: u32) -> SysResult {
    if flags & !libc::MLOCK_ONFAULT == 0 {
        sys_mlock(task, addr, len)
    } else {
        Err(Errno::EINVAL.into())
    }
}

fn sys_mlockall(task: &mut Task, flags: i32) -> SysResult {
    const WHICH: i32 = libc::MCL_CURRENT | libc::MCL_FUTURE;
    if flags & WHICH == 0 || flags & !(WHICH | libc::MCL_ONFAULT) != 0 {
        return Err(Errno::EINVAL.into());
    }
    task.address_space().locks_new_mappings = flags & libc::MCL_FUTURE != 0;
    if flags & libc::MCL_CURRENT != 0 {
        task.mark(USER_RANGE, |marks| marks.locked = true);
    }
    Ok(0)
}

fn sys_munlockall(task: &mut Task) -> SysResult {
    task.address_space().locks_new_mappings = false;
    task.mark(USER_RANGE, |marks| marks.locked = false);
    Ok(0)
}

/// One thread runs at a time, so every barrier has already happened.
fn sys_membarrier(_: &mut Task, command: u32, flags: u32) -> SysResult {
    /// All commands but those for restartable sequences.
    const COMMANDS: u32 = 0x7f;
    match command {
        _ if flags != 0 => Err(Errno::EINVAL.into()),
        0 => Ok(COMMANDS.into()),
        _ if command.is_power_of_two() && command & COMMANDS != 0 => Ok(0),
        _ => Err(Errno::EINVAL.into()),
    }
}
