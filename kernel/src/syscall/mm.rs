//! Mapping, unmapping and protecting memory.

use std::ops::Range;

use hindsight_vmm::{AddrRange, Backing, ObjectId, PAGE_SIZE, Protection, USER_RANGE, UserAddr};

use crate::errno::Errno;
use crate::error::{SysResult, tolerate};
use crate::file::OpenFile;
use crate::memory::{self, Marks, Zone, is_mappable, page_ceil, page_floor};
use crate::task::Task;
use crate::world::{Kind, Location};

syscalls! {
    brk => sys_brk, class(MovesBreak);
    mmap => sys_mmap, class(Maps), partial("no huge pages or devices; MAP_GROWSDOWN does not grow; no mapping keeps the locks of a closed descriptor");
    munmap => sys_munmap;
    mprotect => sys_mprotect, class(Protects);
    pkey_mprotect => sys_pkey_mprotect, partial("there are no protection keys");
    pkey_alloc => sys_pkey_alloc, partial("there are no protection keys");
    pkey_free => sys_pkey_free, partial("there are no protection keys");
}

/// No machine refuses a mapping shorter than this for want of memory.
const ALWAYS_AFFORDABLE: u64 = 64 << 20;
const PROT_SEM: i32 = 8;

/// The pages from an aligned `addr` that hold `len` bytes. If they wrap, the error is `too_long`.
pub fn pages(addr: UserAddr, len: u64, too_long: Errno) -> Result<AddrRange, Errno> {
    if !addr.0.is_multiple_of(PAGE_SIZE) {
        return Err(Errno::EINVAL);
    }
    page_ceil(len).and_then(|len| AddrRange::at(addr, len)).ok_or(too_long)
}

/// Linux's heuristic: no one mapping may need more than all memory and swap.
pub fn is_affordable(task: &Task, len: u64) -> bool {
    const TOTAL_RAM: usize = 4;
    const TOTAL_SWAP: usize = 8;
    len <= ALWAYS_AFFORDABLE || {
        let sysinfo: [u64; 14] = zerocopy::transmute!(task.kernel.world.sysinfo());
        len <= sysinfo[TOTAL_RAM].saturating_add(sysinfo[TOTAL_SWAP]) || always_overcommits(task)
    }
}

/// Whether `vm.overcommit_memory` is 1, which turns the heuristic off.
fn always_overcommits(task: &Task) -> bool {
    let (at, mut mode) = (Location::new(b"/proc/sys/vm/overcommit_memory"), [0]);
    let file = task.world().open(task.caller(), at, libc::O_RDONLY, 0).map(|it| task.own(it));
    file.and_then(|file| task.world().read(file.end(None), &mut mode, 0)).is_ok() && mode == *b"1"
}

fn sys_brk(task: &mut Task, wanted: UserAddr) -> SysResult {
    let heap = task.address_space().heap;
    let (Some(old), Some(new)) = (page_ceil(heap.end.0), page_ceil(wanted.0)) else {
        return Ok(heap.end.0);
    };
    if wanted < heap.start || wanted.0 - heap.start.0 > task.process().limit(libc::RLIMIT_DATA) {
        return Ok(heap.end.0);
    }
    if new < old {
        task.unmap(AddrRange::new(new, old))?;
    } else if new > old {
        let added = AddrRange::new(old, new);
        if !task.regions()?.is_free(added)
            || !task.may_map(added.len())?
            || !is_affordable(task, added.len())
        {
            return Ok(heap.end.0);
        }
        let mapped = task.map(added, Protection::READ_WRITE, Backing::Anonymous);
        if tolerate(mapped.map_err(Into::into))?.is_none() {
            return Ok(heap.end.0);
        }
    }
    task.address_space().heap.end = wanted;
    Ok(wanted.0)
}

fn sys_mmap(
    task: &mut Task,
    addr: UserAddr,
    len: u64,
    prot: i32,
    flags: i32,
    fd: i32,
    offset: u64,
) -> SysResult {
    let has = |flag| flags & flag != 0;
    if !offset.is_multiple_of(PAGE_SIZE) {
        return Err(Errno::EINVAL.into());
    }
    let asked = offset..offset.saturating_add(len);
    let copy = match flags & (libc::MAP_TYPE | libc::MAP_ANONYMOUS) {
        libc::MAP_PRIVATE => {
            known_copy(task, fd, asked.clone(), has(libc::MAP_FIXED).then_some(addr))?
        }
        _ => None,
    };
    let file = if has(libc::MAP_ANONYMOUS) || copy.is_some() { None } else { Some(task.file(fd)?) };
    if len == 0 {
        return Err(Errno::EINVAL.into());
    }
    let len = page_ceil(len).filter(|_| !has(libc::MAP_HUGETLB)).ok_or(Errno::ENOMEM)?;
    let shared = match flags & libc::MAP_TYPE {
        libc::MAP_PRIVATE => false,
        libc::MAP_SHARED_VALIDATE if has(libc::MAP_SYNC) => return Err(Errno::EOPNOTSUPP.into()),
        libc::MAP_SHARED | libc::MAP_SHARED_VALIDATE => true,
        _ => return Err(Errno::EINVAL.into()),
    };
    let protection = memory::protection(prot);
    check_write_execute(task, protection, true)?;
    let is_too_far = offset.checked_add(len).is_none_or(|end| i64::try_from(end).is_err());
    if is_too_far && !has(libc::MAP_ANONYMOUS) {
        return Err(Errno::EOVERFLOW.into());
    }
    if let Some(file) = &file {
        check_file(file, protection.write && shared)?;
    }
    let file = file.filter(|file| !file.is_zero_device());
    let shows_file = file.is_some() || copy.is_some();

    let zone = match () {
        () if has(libc::MAP_32BIT) => Zone::Low,
        () if shows_file && (protection.execute || has(libc::MAP_DENYWRITE)) => Zone::Code,
        () if shared => Zone::Shared,
        () => Zone::Data,
    };
    let range = choose_range(task, addr, len, flags, zone)?;
    let replaced: u64 = task.regions()?.within(range).map(|region| region.range.len()).sum();
    let committed = if shared { file.is_none() } else { protection.write };
    if !task.may_map(len - replaced)?
        || committed && !has(libc::MAP_NORESERVE) && !is_affordable(task, len)
    {
        return Err(Errno::ENOMEM.into());
    }

    let never_writable = shared && file.as_ref().is_some_and(|file| !file.writable());
    let kernel = &mut *task.kernel;
    let backing = match (file, shared) {
        (None, false) => {
            copy.map_or(Backing::Anonymous, |object| Backing::Private { object, offset })
        }
        (None, true) => {
            let object = kernel.machine.create_object(b"/dev/zero (deleted)", len)?;
            let backing = Backing::Shared { object, offset: 0 };
            let mapped = task.map(range, protection, backing);
            task.kernel.machine.release_object(object)?;
            return Ok(mapped.map(|()| range.start.0)?);
        }
        (Some(file), false) => Backing::Private {
            object: kernel.mapped_files().private_object(&file.contents()?, asked)?,
            offset,
        },
        (Some(file), true) => {
            Backing::Shared { object: kernel.mapped_files().shared_object(&file, asked)?, offset }
        }
    };
    if task.is_real() && backing != Backing::Anonymous {
        task.kernel.machine.map_next_from(task.id, fd.try_into().ok())?;
    }
    if let Err(error) = task.map(range, protection, backing) {
        task.kernel.mapped_files().release_unmapped_files()?;
        return Err(error.into());
    }
    let locked = has(libc::MAP_LOCKED) || task.address_space().locks_new_mappings;
    task.set_marks(range, Marks { never_writable, locked, ..Marks::default() });
    if has(libc::MAP_STACK) {
        task.advise_huge_pages(range, false)?;
    }
    Ok(range.start.0)
}

/// `PR_SET_MDWE`: memory is never both writable and executable, and never becomes executable.
fn check_write_execute(task: &Task, new: Protection, may_execute: bool) -> Result<(), Errno> {
    let is_refused =
        task.process().attributes.write_execute != 0 && new.execute && (new.write || !may_execute);
    if is_refused { Err(Errno::EACCES) } else { Ok(()) }
}

/// The stored copy for a private mapping that a real process makes of `fd`, if it is known by its status alone.
fn known_copy(
    task: &mut Task,
    fd: i32,
    bytes: Range<u64>,
    place: Option<UserAddr>,
) -> SysResult<Option<ObjectId>> {
    let Some(fd) = u32::try_from(fd).ok().filter(|_| task.is_real()) else { return Ok(None) };
    let Some(status) = task.host()?.take_mapped_status(fd) else { return Ok(None) };
    let regions = task.regions()?;
    let replaced = place.and_then(|it| Some(regions.find(it)?.object()?.0));
    Ok(task.kernel.mapped_files().known_copy(status, bytes, replaced)?)
}

fn check_file(file: &OpenFile, writes: bool) -> Result<(), Errno> {
    if !file.readable() || writes && !file.writable() {
        Err(Errno::EACCES)
    } else if file.kind() != Kind::Regular && !file.is_zero_device() {
        Err(Errno::ENODEV)
    } else {
        Ok(())
    }
}

fn choose_range(
    task: &Task,
    addr: UserAddr,
    len: u64,
    flags: i32,
    zone: Zone,
) -> SysResult<AddrRange> {
    let regions = task.regions()?;
    if flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == 0 {
        let hinted = AddrRange::at(UserAddr(page_floor(addr.0)), len).filter(|&range| {
            regions.is_free(range) && (zone != Zone::Low || range.end.0 <= 2 << 30)
        });
        let range = hinted.or_else(|| memory::place(regions, zone, len, PAGE_SIZE));
        return Ok(range.ok_or(Errno::ENOMEM)?);
    }
    let range = pages(addr, len, Errno::ENOMEM)?;
    if range.start < USER_RANGE.start {
        Err(Errno::EPERM.into())
    } else if !is_mappable(range) {
        Err(Errno::ENOMEM.into())
    } else if flags & libc::MAP_FIXED_NOREPLACE != 0 && !regions.is_free(range) {
        Err(Errno::EEXIST.into())
    } else {
        Ok(range)
    }
}

fn sys_munmap(task: &mut Task, addr: UserAddr, len: u64) -> SysResult {
    let range = pages(addr, len, Errno::EINVAL)?;
    if range.is_empty() || range.end > USER_RANGE.end {
        return Err(Errno::EINVAL.into());
    }
    task.unmap(range)?;
    Ok(0)
}

fn sys_mprotect(task: &mut Task, addr: UserAddr, len: u64, prot: i32) -> SysResult {
    const KNOWN: i32 =
        libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC | PROT_SEM | libc::PROT_GROWSDOWN;
    let mut range = pages(addr, len, Errno::ENOMEM)?;
    if range.is_empty() {
        return Ok(0);
    }
    let stack = task.address_space().stack;
    let grows_down = prot & libc::PROT_GROWSDOWN != 0;
    if prot & !KNOWN != 0 || grows_down && !stack.contains(addr) {
        return Err(Errno::EINVAL.into());
    }
    let regions = task.regions()?;
    if grows_down {
        range.start = regions.find(addr).ok_or(Errno::ENOMEM)?.range.start.max(stack.start);
    }

    // As on Linux, the pages before the first that cannot be changed are changed.
    let protection = memory::protection(prot);
    check_write_execute(task, protection, regions.within(range).all(|it| it.protection.execute))?;
    let mut changed = AddrRange { start: range.start, end: range.start };
    let mut error = Errno::ENOMEM;
    for part in regions.within(range).map(|region| region.range) {
        if part.start != changed.end {
            break;
        }
        changed.end = part.end;
    }
    if protection.write
        && let Some((part, _)) = task.marks(changed).iter().find(|(_, marks)| marks.never_writable)
    {
        (changed.end, error) = (part.start, Errno::EACCES);
    }
    if !changed.is_empty() {
        task.kernel.machine.protect(task.space, changed, protection)?;
    }
    if changed == range { Ok(0) } else { Err(error.into()) }
}

fn sys_pkey_mprotect(task: &mut Task, addr: UserAddr, len: u64, prot: i32, key: i32) -> SysResult {
    if key == -1 { sys_mprotect(task, addr, len, prot) } else { Err(Errno::EINVAL.into()) }
}

fn sys_pkey_free(_: &mut Task, _key: i32) -> SysResult {
    Err(Errno::EINVAL.into())
}

fn sys_pkey_alloc(_: &mut Task, _flags: u32, _rights: u32) -> SysResult {
    Err(Errno::ENOSPC.into())
}
