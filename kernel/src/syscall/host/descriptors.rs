//! The calls of a real process that make, copy or close descriptors, or that control their files.

use hindsight_abi::call::{Arg, Outcome, Shape, int};
use hindsight_abi::fast_path::FileKind;
use hindsight_vmm::{Pid, RawSyscall, UserAddr};
use zerocopy::IntoBytes;

use super::words::*;
use super::{HostCall, forward, identity, paths, shape_of};
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::kinds::open_named;
use crate::file::sink;
use crate::syscall::emulate;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{self, Location, RangeLock, ioctl};

const F_SETSIG: i32 = 10;
const F_GETSIG: i32 = 11;
const F_SETOWN_EX: i32 = 15;
const F_GETOWN_EX: i32 = 16;
const F_OWNER_PGRP: i32 = 2;
const F_DUPFD_QUERY: i32 = 1027;

const PLAIN: Shape = Shape::of(&[Fd]);
const LOCKING: Shape = Shape::of(&[Fd, Value, In(Fixed(32))]);
const DUPLICATING: Shape = Shape::of(&[Fd, Value, NewFd]).giving(Descriptor);

/// The commands that name no process.
pub const FILE_CONTROLS: &[(i32, Shape)] = &[
    (libc::F_SETLK, LOCKING),
    (libc::F_GETFL, PLAIN),
    (libc::F_SETFL, PLAIN),
    (libc::F_GETFD, PLAIN),
    (libc::F_SETFD, PLAIN),
    (libc::F_DUPFD, DUPLICATING),
    (libc::F_DUPFD_CLOEXEC, DUPLICATING),
    (libc::F_SETLKW, LOCKING.waiting(Often)),
    (libc::F_OFD_SETLK, LOCKING),
    (libc::F_OFD_SETLKW, LOCKING.waiting(Often)),
    (F_DUPFD_QUERY, Shape::of(&[Fd, Value, Fd])),
    (F_SETSIG, PLAIN),
    (F_GETSIG, PLAIN),
    (libc::F_SETLEASE, PLAIN),
    (libc::F_GETLEASE, PLAIN),
    (libc::F_NOTIFY, PLAIN),
    (libc::F_SETPIPE_SZ, PLAIN),
    (libc::F_GETPIPE_SZ, PLAIN),
    (libc::F_ADD_SEALS, PLAIN),
    (libc::F_GET_SEALS, PLAIN),
];

/// The requests that programs make of any file.
pub const DEVICE_CONTROLS: &[(i32, Shape)] = &[
    (int(libc::TCGETS), Shape::of(&[Source, Value, Out(Fixed(36))])),
    (int(libc::TIOCGWINSZ), Shape::of(&[Source, Value, Out(Fixed(8))])),
    (int(libc::FIONREAD), Shape::of(&[Source, Value, Out(Fixed(4))])),
    (int(libc::FIONBIO), Shape::of(&[Fd, Value, In(Fixed(4))])),
    (int(libc::FIOASYNC), Shape::of(&[Fd, Value, In(Fixed(4))])),
    (int(libc::FIOCLEX), PLAIN),
    (int(libc::FIONCLEX), PLAIN),
    (int(libc::FICLONE), Shape::of(&[Sink, Value, Source])),
];

/// `None` if the descriptor is not open.
pub(super) fn status(task: &Task, fd: u64) -> SysResult<Option<world::Stat>> {
    let mut status = world::Stat::default();
    Ok(task
        .host()?
        .ask(libc::SYS_fstat, |at| [fd, at], status.as_mut_bytes())?
        .ok()
        .map(|_| status))
}

pub(super) fn kind(task: &Task, fd: u64) -> SysResult<FileKind> {
    if let Some(kind) = task.host()?.known_kind(int(fd).cast_unsigned()) {
        return Ok(kind);
    }
    Ok(status(task, fd)?.map_or(FileKind::Other, |it| FileKind::of(it.mode, it.special_device)))
}

pub(super) fn is_mapped(task: &Task, fd: u64) -> SysResult<bool> {
    if task.host()?.known_kind(int(fd).cast_unsigned()).is_some_and(|it| it != FileKind::Stored) {
        return Ok(false);
    }
    Ok(status(task, fd)?.is_some_and(|it| task.kernel.objects.is_shared(it.id())))
}

/// Takes note of the descriptors that a call has made. Gives its result, unless it is to be made again.
pub(super) fn take_outcome(
    task: &mut Task,
    made: &mut HostCall,
    result: SysResult,
) -> SysResult<Option<u64>> {
    let (value, HostCall { call, shape, .. }) = (result?, &*made);
    match shape.outcome {
        Outcome::Value => {}
        Outcome::Descriptor => task.host()?.make_room_for(value)?,
        Outcome::Pair => {
            let index = shape.args.iter().position(|arg| matches!(arg, Out(_))).unwrap_or(0);
            let [first, second]: [u32; 2] = task.read(UserPtr::new(UserAddr(call.args[index])))?;
            task.host()?.make_room_for(first.max(second).into())?;
        }
        Outcome::Opened => {
            task.host()?.make_room_for(value)?;
            let taken = take_opened(task, made, int(value));
            if !matches!(taken, Ok(true)) {
                task.mirror(libc::SYS_close, &[value])?;
            }
            return taken.map(|is_taken| is_taken.then_some(value));
        }
    }
    Ok(Some(value))
}

/// False if the path must be walked after all.
fn take_opened(
    task: &mut Task,
    HostCall { call, shape, paths, .. }: &mut HostCall,
    fd: i32,
) -> SysResult<bool> {
    let (opened, flags) = (task.kernel.borrow(task.thread(), fd)?, paths::open_flags(*call, shape));
    let file = open_named(task.world_file(world::Opened { stream: paths.stream, ..opened }));
    if (opened.in_proc || opened.id == task.kernel.host.runtime)
        && !std::mem::replace(&mut paths.must_walk, true)
    {
        return Ok(false);
    }
    if file.writable() && sink::is_mapped(task, &file) {
        task.check_not_running(&sink::stat(task, &file)?, Location::of(file.handle()))?;
    }
    if flags & libc::O_TRUNC != 0 {
        sink::reshaped(task, &file, 0..0)?;
    }
    if flags & libc::O_TMPFILE == libc::O_TMPFILE {
        // With O_EXCL it can never have a name.
        task.kernel.objects.note_temporary(file.id(), flags & libc::O_EXCL != 0);
    }
    task.kernel.store_if_asserting(&file)?;
    task.note_opened(&file, flags);
    task.adopt(fd, file);
    Ok(true)
}

/// The kernel's copy of a descriptor goes after the process's, so that this one is not the last.
fn drop_modelled(task: &mut Task, fds: std::ops::RangeInclusive<i32>) {
    task.files_mut().table.close_range(fds);
    task.kernel.notice_hangups();
}

pub fn close(task: &mut Task, call: RawSyscall) -> SysResult {
    let (result, fd) = (on_any_file(task, call), int(call.args[0]));
    drop_modelled(task, fd..=fd);
    result
}

pub fn close_range(
    task: &mut Task,
    RawSyscall { args: [first, last, flags, ..], .. }: RawSyscall,
) -> SysResult {
    let ([first, last, flags], host) =
        ([first, last, flags].map(|it| int(it).cast_unsigned()), task.host()?);
    if first > last {
        return Err(Errno::EINVAL.into());
    }
    let ([start, end], own) = ([first, last].map(u64::from), host.reserved());
    for range in [[start, end.min(own.start.saturating_sub(1))], [start.max(own.end), end]] {
        // A range that holds no descriptor still has its flags checked and its table unshared.
        let [start, end] = if range[0] <= range[1] { range } else { [u32::MAX.into(); 2] };
        host.syscall(libc::SYS_close_range, &[start, end, flags.into()])??;
    }
    if flags & libc::CLOSE_RANGE_UNSHARE != 0 {
        host.note_unshared();
        task.files_mut().unshare(true, false);
    }
    if flags & libc::CLOSE_RANGE_CLOEXEC == 0
        && let Ok(first) = first.try_into()
    {
        drop_modelled(task, first..=last.try_into().unwrap_or(i32::MAX));
    }
    Ok(0)
}

/// The copy of a descriptor is modelled if that is.
pub fn duplicate(task: &mut Task, call: RawSyscall) -> SysResult {
    let file = task.files().table.get_any(int(call.args[0]));
    let shape = shape_of(call).ok_or(Errno::EINVAL)?;
    let new = duplicate_on_host(task, call, shape)?;
    match file {
        Ok(file) => task.files_mut().table.replace(int(new), file, false),
        Err(_) => drop_modelled(task, int(new)..=int(new)),
    }
    Ok(new)
}

fn duplicate_on_host(task: &mut Task, mut call: RawSyscall, shape: Shape) -> SysResult {
    /// Valgrind takes its own descriptors from among the highest twelve, with `F_DUPFD`.
    const NEAR: u64 = 64;
    let asked = |index| Some((index, u64::try_from(int(call.args[index])).ok()?));
    let Some((index, mut wanted)) = shape.position(NewFd).and_then(asked) else {
        return HostCall::new(task, call, shape).make(task);
    };
    if !task.host()?.is_past_hosts_limit(wanted) {
        let result = HostCall::new(task, call, shape).make(task);
        let is_full = matches!(result, Err(SysError::Guest(Errno::EMFILE)));
        let mut higher = (wanted..wanted + NEAR).filter(|_| is_full);
        match task.host().map(|host| higher.find(|&it| host.is_past_hosts_limit(it)))? {
            Some(next) => (call.args[index], wanted) = (next, next),
            None => return result,
        }
    }
    let host = task.host()?;
    host.make_room_for(wanted)?;
    if host.is_reserved(int(call.args[0]).cast_unsigned()) {
        return Err(Errno::EBADF.into());
    }
    Ok(host.duplicate(call.number.cast_signed(), &call.args, wanted)??)
}

/// Makes the call even on a file that is made up, whose stand-in it does no harm.
pub fn on_any_file(task: &mut Task, call: RawSyscall) -> SysResult {
    HostCall::new(task, call, shape_of(call).ok_or(Errno::EINVAL)?).make(task)
}

pub fn fcntl(task: &mut Task, call: RawSyscall) -> SysResult {
    let (command, at, ids) = (int(call.args[1]), UserAddr(call.args[2]), task.kernel.host.ids);
    let make = |task: &mut Task, call, arg: Arg| {
        HostCall::new(task, call, Shape::of(&[Fd, Value, arg])).make(task)
    };
    match command {
        libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => duplicate(task, call),
        libc::F_GETLK | libc::F_SETLK | libc::F_SETLKW if has_recorders_locks(task, call) => {
            lock_as_recorder(task, call)
        }
        libc::F_GETLK | libc::F_OFD_GETLK => {
            make(task, call, InOut(Fixed(32)))?;
            identity::translate_ids(task, at, &[std::mem::offset_of!(RangeLock, pid)]).map(|()| 0)
        }
        libc::F_SETOWN => set_owner(task, call.args[0], None, int(at.0)),
        F_SETOWN_EX => {
            let [kind, id] = task.read(UserPtr::new(at))?;
            set_owner(task, call.args[0], Some(kind), id)
        }
        libc::F_GETOWN | F_GETOWN_EX => {
            let mut owner = [0; 2];
            task.host()?.ask(
                libc::SYS_fcntl,
                |at| [call.args[0], F_GETOWN_EX as u64, at],
                owner.as_mut_bytes(),
            )??;
            let [kind, id] = owner;
            let id = if kind == F_OWNER_PGRP {
                task.local(ids.group_for_guests(Pid(id)))
            } else {
                task.id_for_guest(Pid(id))
            };
            match command {
                F_GETOWN_EX => task.write(UserPtr::new(at), &[kind, id.0]).map(|()| 0),
                _ => Ok(i64::from(if kind == F_OWNER_PGRP { -id.0 } else { id.0 }).cast_unsigned()),
            }
        }
        _ if shape_of(call).is_some() => on_any_file(task, call),
        _ => emulate(task, call),
    }
}

/// Locks survive `execve`, so the first process may start with some. To the host those are the recorder's.
fn has_recorders_locks(task: &Task, call: RawSyscall) -> bool {
    let file = task.files().table.get(int(call.args[0]));
    task.pid == task.kernel.first_pid()
        && file.is_ok_and(|file| task.world().has_inherited_locks(file.id()))
}

fn lock_as_recorder(
    task: &mut Task,
    RawSyscall { args: [fd, command, at, ..], .. }: RawSyscall,
) -> SysResult {
    let (file, command, at) =
        (task.file(int(fd))?, int(command), UserPtr::<RangeLock>::new(UserAddr(at)));
    let (mut lock, waits) = (task.read(at)?, command == libc::F_SETLKW);
    retry_blocking(task, Blocking::AsFile, move |task| {
        match task.world().use_inherited_locks(
            file.handle(),
            if waits { libc::F_SETLK } else { command },
            &mut lock,
        ) {
            Err(Errno::EAGAIN | Errno::EACCES) if waits => return Ok(Attempt::Busy),
            Ok(()) if command == libc::F_GETLK => task.write(at, &lock)?,
            result => result?,
        }
        Ok(Attempt::Done(0))
    })
}

/// With no `kind`, a negative id is that of a group.
fn set_owner(task: &Task, fd: u64, kind: Option<i32>, id: i32) -> SysResult {
    const F_OWNER_PID: i32 = 1;
    let (host, ids) = (task.host()?, task.kernel.host.ids);
    let owner = match kind {
        Some(F_OWNER_PGRP) => [F_OWNER_PGRP, ids.group_for_host(task.global(Pid(id))).0],
        None if id < 0 => [
            F_OWNER_PGRP,
            ids.group_for_host(task.global(Pid(id.checked_neg().ok_or(Errno::EINVAL)?))).0,
        ],
        _ => [kind.unwrap_or(F_OWNER_PID), task.id_for_host(Pid(id)).0],
    };
    Ok(host.syscall(libc::SYS_fcntl, &[fd, F_SETOWN_EX as u64, host.put(owner.as_bytes())])??)
}

pub fn ioctl(task: &mut Task, call: RawSyscall) -> SysResult {
    let request = int(call.args[1]).cast_unsigned();
    let fixed = |len: usize| Fixed(len.try_into().expect("these structures are short"));
    let known = ioctl::shape(request).map(|shape| match shape {
        ioctl::Shape::Value => Value,
        ioctl::Shape::In(len) => In(fixed(len)),
        ioctl::Shape::Out(len) | ioctl::Shape::InOut(len) => InOut(fixed(len)),
    });
    match shape_of(call).or(known.map(|arg| Shape::of(&[Source, Value, arg]))) {
        _ if u64::from(request) == ioctl::SIOCSPGRP => {
            let id = task.read(UserPtr::new(UserAddr(call.args[2])))?;
            set_owner(task, call.args[0], None, id)
        }
        Some(shape) if shape.args[0] == Fd => on_any_file(task, call),
        Some(shape) => forward(task, call, shape),
        None => emulate(task, call),
    }
}

pub fn memfd_create(task: &mut Task, call: RawSyscall) -> SysResult {
    let fd = HostCall::new(task, call, Shape::of(&[Name]).giving(Descriptor)).make(task)?;
    status(task, fd)?.inspect(|it| task.kernel.objects.note_unshared(it.id()));
    Ok(fd)
}
