//! `shmget`, `shmat`, `shmdt` and `shmctl`.

use hindsight_vmm::{AddrRange, Backing, ObjectId, PAGE_SIZE, Pid, Protection, UserAddr};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Subject, id_value};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::ipc::segments::{SHM_DEST, SHM_LOCKED, Segment};
use crate::ipc::{Entry, Permissions, READ, WRITE};
use crate::memory::{self, Zone, is_mappable, page_ceil, page_floor};
use crate::syscall::mm::is_affordable;
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    shmget => sys_shmget, host(of(&[]));
    shmat => sys_shmat, host(Host::always(ipc::shmat));
    shmdt => sys_shmdt, host(Host::always(ipc::shmdt));
    shmctl => sys_shmctl, host(Host::always(ipc::shmctl));
}

/// `SHMMNI` and `SHMMAX`.
const MOST_SEGMENTS: usize = 4096;
const LONGEST_SEGMENT: u64 = u64::MAX - (1 << 24);

pub const SHM_STAT: i32 = 13;
pub const SHM_INFO: i32 = 14;
pub const SHM_STAT_ANY: i32 = 15;

/// `struct shmid64_ds`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Status {
    pub permissions: Permissions,
    pub len: u64,
    /// Of the last attachment, detachment and change.
    times: [u64; 3],
    pub creator: i32,
    pub last_user: i32,
    pub attachments: u64,
    unused: [u64; 2],
}

fn sys_shmget(task: &mut Task, key: i32, len: u64, flags: i32) -> SysResult {
    task.kernel.ipc.segments.forget_dead(&task.kernel.machine);
    let who = task.ipc_access();
    if let Some(id) = task.kernel.ipc.segments.find(key, flags, &who, |it| len <= it.len)? {
        return Ok(id_value(id));
    }
    let whole = page_ceil(len).filter(|_| (1..=LONGEST_SEGMENT).contains(&len));
    let whole = whole.filter(|&whole| i64::try_from(whole).is_ok()).ok_or(Errno::EINVAL)?;
    if flags & libc::SHM_HUGETLB != 0
        || flags & libc::SHM_NORESERVE == 0 && !is_affordable(task, whole)
    {
        return Err(Errno::ENOMEM.into());
    }
    if task.kernel.ipc.segments.count() >= MOST_SEGMENTS {
        return Err(Errno::ENOSPC.into());
    }
    let name = format!("/SYSV{key:08x} (deleted)");
    let object = task.kernel.machine.create_object(name.as_bytes(), whole)?;
    let segment =
        Segment { object, len, attached: 0, detached: 0, creator: task.pid, last_user: Pid(0) };
    Ok(id_value(task.kernel.ipc.segments.insert(key, flags, &who, segment)))
}

pub fn protection(flags: i32) -> Protection {
    Protection {
        read: true,
        write: flags & libc::SHM_RDONLY == 0,
        execute: flags & libc::SHM_EXEC != 0,
    }
}

/// Zero leaves the choice to the kernel.
pub fn start_of_attachment(addr: UserAddr, flags: i32) -> Result<u64, Errno> {
    let start = if flags & libc::SHM_RND != 0 { page_floor(addr.0) } else { addr.0 };
    let is_valid = start.is_multiple_of(PAGE_SIZE) && (start != 0 || flags & libc::SHM_REMAP == 0);
    is_valid.then_some(start).ok_or(Errno::EINVAL)
}

pub fn choose_range(task: &Task, start: u64, len: u64, flags: i32) -> SysResult<AddrRange> {
    let regions = task.regions()?;
    let range = if start == 0 {
        memory::place(regions, Zone::Shared, len, PAGE_SIZE).ok_or(Errno::ENOMEM)?
    } else {
        let fits = |&it: &AddrRange| {
            is_mappable(it) && (flags & libc::SHM_REMAP != 0 || regions.is_free(it))
        };
        AddrRange::at(UserAddr(start), len).filter(fits).ok_or(Errno::EINVAL)?
    };
    if task.may_map(len)? { Ok(range) } else { Err(Errno::ENOMEM.into()) }
}

pub fn attach(
    task: &mut Task,
    range: AddrRange,
    protection: Protection,
    object: ObjectId,
) -> SysResult {
    task.map(range, protection, Backing::Shared { object, offset: 0 })?;
    task.mark(range, |marks| marks.never_writable = !protection.write);
    Ok(range.start.0)
}

/// Unmaps what is left of the segment that was attached at `addr`, and gives its object.
pub fn detach(
    task: &mut Task,
    addr: UserAddr,
    is_segment: impl Fn(&Task, ObjectId) -> bool,
) -> SysResult<ObjectId> {
    let in_place = task.regions()?.iter().filter_map(|region| match region.backing {
        Backing::Shared { object, offset }
            if region.range.start.0.checked_sub(offset) == Some(addr.0) =>
        {
            Some((object, region.range))
        }
        _ => None,
    });
    let parts: Vec<_> = in_place.collect();
    let segment = parts
        .iter()
        .map(|part| part.0)
        .find(|&object| is_segment(task, object))
        .ok_or(Errno::EINVAL)?;
    for (_, range) in parts.into_iter().filter(|&(object, _)| object == segment) {
        task.unmap(range)?;
    }
    Ok(segment)
}

fn sys_shmat(task: &mut Task, id: i32, addr: UserAddr, flags: i32) -> SysResult {
    task.kernel.ipc.segments.forget_dead(&task.kernel.machine);
    let (start, protection) = (start_of_attachment(addr, flags)?, protection(flags));
    let wanted = READ | (WRITE * u32::from(protection.write)) | u32::from(protection.execute);
    let who = task.ipc_access();
    let segment = task.kernel.ipc.segments.get_for(id, &who, wanted)?.object;
    let range = choose_range(task, start, segment.len.next_multiple_of(PAGE_SIZE), flags)?;
    let start = attach(task, range, protection, segment.object)?;
    task.kernel.ipc.segments.get(id)?.object =
        Segment { attached: who.time, last_user: who.pid, ..segment };
    Ok(start)
}

fn sys_shmdt(task: &mut Task, addr: UserAddr) -> SysResult {
    let find = |task: &Task, object| {
        let mut segments = task.kernel.ipc.segments.iter().map(|(id, entry)| (id, entry.object));
        segments.find(|(_, segment)| segment.object == object)
    };
    let object = detach(task, addr, |task, object| find(task, object).is_some())?;
    let (id, segment) = find(task, object).ok_or(Errno::EINVAL)?;
    task.kernel.ipc.segments.get(id)?.object =
        Segment { detached: task.kernel.ipc_time(), last_user: task.pid, ..segment };
    Ok(0)
}

fn sys_shmctl(task: &mut Task, id: i32, command: i32, buf: UserPtr<Status>) -> SysResult {
    task.kernel.ipc.segments.forget_dead(&task.kernel.machine);
    let who = task.ipc_access();
    match command {
        libc::IPC_STAT => return describe(task, Subject::Id, id, buf),
        SHM_STAT => return describe(task, Subject::Index, id, buf),
        SHM_STAT_ANY => return describe(task, Subject::AnyIndex, id, buf),
        libc::IPC_INFO | SHM_INFO => return summarise(task, command, buf.addr()),
        libc::IPC_SET => {
            let new = task.read(buf)?.permissions;
            task.kernel.ipc.segments.get_owned(id, &who)?.set_permissions(&new, &who)?;
        }
        libc::IPC_RMID => {
            let Entry { permissions, object, .. } = task.kernel.ipc.segments.get_owned(id, &who)?;
            if permissions.mode & SHM_DEST == 0 {
                (permissions.key, permissions.mode) =
                    (libc::IPC_PRIVATE, permissions.mode | SHM_DEST);
                task.kernel.machine.release_object(object.object)?;
            }
        }
        libc::SHM_LOCK | libc::SHM_UNLOCK => {
            let mode = &mut task.kernel.ipc.segments.get_owned(id, &who)?.permissions.mode;
            *mode = *mode & !SHM_LOCKED | (SHM_LOCKED * u32::from(command == libc::SHM_LOCK));
        }
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(0)
}

fn describe(task: &mut Task, subject: Subject, name: i32, out: UserPtr<Status>) -> SysResult {
    let who = task.ipc_access();
    let (id, result) = subject.find(&mut task.kernel.ipc.segments, name, &who)?;
    let &mut Entry { permissions, changed, object: segment } = task.kernel.ipc.segments.get(id)?;
    let status = Status {
        permissions,
        len: segment.len,
        times: [segment.attached, segment.detached, changed],
        creator: segment.creator.0,
        last_user: segment.last_user.0,
        attachments: task.kernel.spaces.attachments(&task.kernel.machine, segment.object),
        unused: [0; 2],
    };
    task.write(out, &status).map(|()| result)
}

/// Writes a `struct shminfo64` of limits, or a `struct shm_info` of use.
fn summarise(task: &mut Task, command: i32, out: UserAddr) -> SysResult {
    let segments = &task.kernel.ipc.segments;
    let pages = segments.iter().map(|(_, it)| it.object.len.div_ceil(PAGE_SIZE));
    let (pages, most) = (pages.fold(0, u64::saturating_add), MOST_SEGMENTS as u64);
    let words: &[u64] = match command {
        libc::IPC_INFO => &[LONGEST_SEGMENT, 1, most, most, LONGEST_SEGMENT, 0, 0, 0, 0],
        _ => &[segments.count() as u64, pages, pages, 0, 0, 0],
    };
    let highest = segments.highest_index();
    task.write_bytes(out, words.as_bytes()).map(|()| highest)
}
