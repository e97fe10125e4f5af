//! Resizing and moving mappings.

use hindsight_vmm::{AddrRange, Backing, PAGE_SIZE, Region, UserAddr};

use super::mm::{is_affordable, pages};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::memory::{self, Zone, advanced, is_mappable, page_ceil, page_floor};
use crate::task::Task;

syscalls! {
    mremap => sys_mremap, class(Remaps);
    remap_file_pages => sys_remap_file_pages;
}

fn sys_mremap(
    task: &mut Task,
    addr: UserAddr,
    old_len: u64,
    new_len: u64,
    flags: i32,
    new_addr: UserAddr,
) -> SysResult {
    let [may_move, fixed, keeps_old] =
        [libc::MREMAP_MAYMOVE, libc::MREMAP_FIXED, libc::MREMAP_DONTUNMAP]
            .map(|flag| flags & flag != 0);
    let old = pages(addr, old_len, Errno::EINVAL)?;
    let asked_len = new_len;
    let new_len = page_ceil(new_len).filter(|&len| len != 0).ok_or(Errno::EINVAL)?;
    let must_move = fixed || keeps_old;
    if flags & !7 != 0 || must_move && !may_move || keeps_old && old.len() != new_len {
        return Err(Errno::EINVAL.into());
    }
    if let Some((object, _)) = task.regions()?.find(addr).and_then(|region| region.object())
        && new_len > old.len()
    {
        task.kernel.mapped_files().follow_growth(object)?;
    }
    let region = task.regions()?.find(addr).ok_or(Errno::EFAULT)?;
    let kept = AddrRange::new(addr.0, addr.0 + old.len().min(new_len));
    let dropped = AddrRange { start: kept.end, end: old.end };

    let target = if !must_move && new_len <= old.len() {
        kept
    } else {
        check_source(task, region, kept, new_len)?;
        let regions = task.regions()?;
        let in_place = AddrRange::at(addr, new_len).filter(|grown| {
            !must_move && regions.is_free(AddrRange { start: old.end, end: grown.end })
        });
        if fixed {
            let target = pages(new_addr, new_len, Errno::EINVAL)?;
            Some(target).filter(|&it| is_mappable(it) && !it.overlaps(old)).ok_or(Errno::EINVAL)?
        } else {
            let is_shared = matches!(region.backing, Backing::Shared { .. });
            let zone = if is_shared { Zone::Shared } else { Zone::Data };
            let elsewhere = || memory::place(regions, zone, new_len, PAGE_SIZE);
            in_place.or_else(|| may_move.then(elsewhere)?).ok_or(Errno::ENOMEM)?
        }
    };

    let marks = task.marks_at(addr);
    let backing = advanced(region.backing, addr.0 - region.range.start.0);
    if let Backing::Private { object, offset } | Backing::Shared { object, offset } = backing {
        let end =
            offset.checked_add(new_len).filter(|end| end.cast_signed() > 0).ok_or(Errno::EINVAL)?;
        let end = end - (new_len - asked_len);
        task.kernel.machine.prepare_mapping(object, end.min(offset + kept.len())..end)?;
    }
    // The new tail comes first, since that is what the host may refuse.
    let tail = AddrRange::new(target.start.0 + kept.len(), target.end.0);
    if !tail.is_empty() {
        task.map(tail, region.protection, advanced(backing, kept.len()))?;
    }
    if !dropped.is_empty() {
        task.unmap(dropped)?;
    }
    if target.start != addr && !kept.is_empty() {
        task.move_mapping(kept, AddrRange { start: target.start, end: tail.start })?;
        if keeps_old {
            task.map(kept, region.protection, backing)?;
            task.set_marks(kept, marks);
        }
    }
    task.set_marks(if target.start == addr { tail } else { target }, marks);
    if let Some(wanted) = marks.huge_pages {
        task.advise_huge_pages(target, wanted)?;
    }
    Ok(target.start.0)
}

/// Makes part of a shared mapping show other pages of its object.
fn sys_remap_file_pages(
    task: &mut Task,
    addr: UserAddr,
    len: u64,
    prot: u64,
    page: u64,
    _flags: i32,
) -> SysResult {
    let range = pages(UserAddr(page_floor(addr.0)), page_floor(len), Errno::EINVAL)?;
    let regions = task.regions()?;
    let first = regions.find(range.start).filter(|_| prot == 0 && !range.is_empty());
    let Some(Region { protection, backing: Backing::Shared { object, .. }, .. }) = first else {
        return Err(Errno::EINVAL.into());
    };
    let is_alike =
        |it: Region| matches!(it.backing, Backing::Shared { object: its, .. } if its == object);
    let fits =
        |offset: &u64| offset.checked_add(range.len()).is_some_and(|end| end.cast_signed() > 0);
    let offset = page.checked_mul(PAGE_SIZE).filter(fits);
    let offset = offset.filter(|_| regions.covers(range) && regions.within(range).all(is_alike));
    let (offset, marks) = (offset.ok_or(Errno::EINVAL)?, task.marks_at(range.start));
    task.kernel.machine.prepare_mapping(object, offset..offset + range.len())?;
    task.map(range, protection, Backing::Shared { object, offset })?;
    task.set_marks(range, marks);
    Ok(0)
}

/// Checks that `kept`, which starts in `region`, can move or grow to `new_len`.
fn check_source(task: &Task, region: Region, kept: AddrRange, new_len: u64) -> SysResult<()> {
    let shared = matches!(region.backing, Backing::Shared { .. });
    let added = new_len - kept.len();
    if kept.is_empty() && !shared {
        // An empty source asks for a second view, which only shared memory can have.
        Err(Errno::EINVAL.into())
    } else if kept.end > region.range.end {
        Err(Errno::EFAULT.into())
    } else if !task.may_map(added)?
        || !shared && region.protection.write && !is_affordable(task, added)
    {
        Err(Errno::ENOMEM.into())
    } else {
        Ok(())
    }
}
