//! `madvise`. The host does the paging, so most advice is only checked.

use hindsight_vmm::{Access, AddrRange, Backing, PAGE_SIZE, Protection, Region, UserAddr};

use super::mm::pages;
use super::paging::check_mapped;
use crate::errno::Errno;
use crate::error::{SysResult, tolerate};
use crate::file::buffers::CHUNK;
use crate::task::Task;

syscalls! {
    madvise => sys_madvise, partial("MADV_FREE acts as MADV_DONTNEED; MADV_REMOVE writes zeros and frees nothing; no guard regions");
}

fn sys_madvise(task: &mut Task, addr: UserAddr, len: u64, advice: i32) -> SysResult {
    use libc::{MADV_COLD, MADV_DONTNEED, MADV_FREE, MADV_PAGEOUT, MADV_REMOVE};
    let range = pages(addr, len, Errno::EINVAL)?;
    // As on Linux, the pages before the first that is locked take the advice.
    if matches!(advice, MADV_DONTNEED | MADV_FREE | MADV_REMOVE | MADV_COLD | MADV_PAGEOUT)
        && let Some(end) = task.first_locked(range)
    {
        tolerate(advise(task, AddrRange { end, ..range }, advice))?;
        return Err(Errno::EINVAL.into());
    }
    advise(task, range, advice)
}

fn advise(task: &mut Task, range: AddrRange, advice: i32) -> SysResult {
    let regions: Vec<_> = task.regions()?.within(range).collect();
    let anonymous = regions.iter().all(|region| region.backing == Backing::Anonymous);
    let allow = |access| regions.iter().all(|region| region.allows(access));
    match advice {
        libc::MADV_FREE | libc::MADV_WIPEONFORK if !anonymous => return Err(Errno::EINVAL.into()),
        libc::MADV_POPULATE_READ if !allow(Access::Read) => return Err(Errno::EINVAL.into()),
        libc::MADV_POPULATE_WRITE if !allow(Access::Write) => return Err(Errno::EINVAL.into()),
        libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED | libc::MADV_FREE => {
            if !regions.is_empty() {
                task.kernel.machine.discard(task.space, range)?;
            }
        }
        libc::MADV_REMOVE => regions.into_iter().try_for_each(|region| remove(task, region))?,
        libc::MADV_DONTFORK | libc::MADV_DOFORK => {
            task.mark(range, |marks| marks.omitted_by_fork = advice == libc::MADV_DONTFORK);
        }
        libc::MADV_WIPEONFORK | libc::MADV_KEEPONFORK => {
            task.mark(range, |marks| marks.wiped_by_fork = advice == libc::MADV_WIPEONFORK);
        }
        libc::MADV_HUGEPAGE | libc::MADV_NOHUGEPAGE if !regions.is_empty() => {
            task.advise_huge_pages(range, advice == libc::MADV_HUGEPAGE)?;
        }
        libc::MADV_NORMAL..=libc::MADV_WILLNEED
        | libc::MADV_MERGEABLE..=libc::MADV_POPULATE_WRITE => {}
        _ => return Err(Errno::EINVAL.into()),
    }
    check_mapped(task, range)
}

/// Clears the part of an object that a shared mapping shows, whatever its protection.
fn remove(task: &mut Task, Region { range, protection, backing }: Region) -> SysResult<()> {
    let is_barred = task.marks(range).iter().any(|(_, marks)| marks.never_writable);
    match backing {
        Backing::Anonymous => return Err(Errno::EINVAL.into()),
        Backing::Shared { object, offset } if !is_barred => {
            task.kernel.machine.object_will_change(object, offset..offset + range.len())?;
        }
        _ => return Err(Errno::EACCES.into()),
    }
    if protection.write {
        return clear(task, range);
    }
    task.kernel.machine.protect(task.space, range, Protection::READ_WRITE)?;
    let result = clear(task, range);
    task.kernel.machine.protect(task.space, range, protection)?;
    result
}

/// Writes only the pages that need it, and stops at the end of the object.
fn clear(task: &mut Task, range: AddrRange) -> SysResult<()> {
    const ZEROS: [u8; 4096] = [0; 4096];
    let mut bytes = vec![0; CHUNK];
    for start in (range.start.0..range.end.0).step_by(CHUNK) {
        let len = usize::try_from(range.end.0 - start).map_or(CHUNK, |len| len.min(CHUNK));
        let got = task.kernel.machine.read(task.space, UserAddr(start), &mut bytes[..len])?;
        for (page, index) in bytes[..got].chunks(ZEROS.len()).zip(0..) {
            if page != ZEROS {
                task.write_bytes(UserAddr(start + index * PAGE_SIZE), &ZEROS)?;
            }
        }
        if got < len {
            break;
        }
    }
    Ok(())
}
