//! The working and root directories, and listing directories.

use std::rc::Rc;

use hindsight_vmm::UserAddr;

use super::open::open;
use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::buffers::{Buffers, Scratch};
use crate::file::path::GuestPath;
use crate::file::{OpenFile, Root, sink};
use crate::syscall::io::read::fault::Room;
use crate::syscall::io::read::seek;
use crate::task::Task;
use crate::world::{ErrnoResult, Kind, Location};

syscalls! {
    getcwd => sys_getcwd, host(of(&[Out(Bytes(1))]).or(paths::getcwd));
    chdir => sys_chdir, host(Host::always(paths::change_directory));
    fchdir => sys_fchdir, host(Host::always(paths::change_directory));
    chroot => sys_chroot,
        host(Host::always(paths::chroot)),
        partial("paths in /proc/PID/maps and in the recording stay those of the host");
    getdents => sys_getdents, host(of(&[Source, Out(Items(2, 1))]));
    getdents64 => sys_getdents64, host(of(&[Source, Out(Items(2, 1))]));
}

fn sys_getcwd(task: &mut Task, out: UserAddr, room: usize) -> SysResult {
    let cwd = &task.files().cwd();
    let path = cwd.path()?;
    if path.ends_with(b" (deleted)") && sink::stat(task, cwd)?.links == 0 {
        return Err(Errno::ENOENT.into());
    }
    let inside = task.path_in_root(cwd, path.clone());
    let mut path = inside.unwrap_or_else(|| [b"(unreachable)", &path[..]].concat());
    path.push(0);
    if path.len() > room {
        return Err(Errno::ERANGE.into());
    }
    task.write_bytes(out, &path)?;
    Ok(path.len() as u64)
}

fn sys_chdir(task: &mut Task, path: UserAddr) -> SysResult {
    let path = GuestPath::read(task, libc::AT_FDCWD, path, 0)?;
    let directory = open(task, &path, libc::O_PATH | libc::O_DIRECTORY, 0)?;
    enter(task, directory)
}

fn sys_fchdir(task: &mut Task, fd: i32) -> SysResult {
    let directory = task.any_file(fd)?;
    if directory.kind() != Kind::Directory {
        return Err(Errno::ENOTDIR.into());
    }
    if directory.proc_path().is_some() {
        return enter(task, directory);
    }
    // Holding the descriptor's own description would keep its `flock` alive after it is closed.
    let opened =
        task.world().open(task.caller(), Location::of(directory.handle()), libc::O_PATH, 0)?;
    enter(task, task.own(opened))
}

fn enter(task: &mut Task, directory: Rc<OpenFile>) -> SysResult {
    let at = Location::of(directory.handle());
    task.world().access(task.caller(), at, libc::X_OK.cast_unsigned())?;
    task.files_mut().set_cwd(directory);
    Ok(0)
}

fn sys_chroot(task: &mut Task, path: UserAddr) -> SysResult {
    let path = GuestPath::read(task, libc::AT_FDCWD, path, 0)?;
    let directory = open(task, &path, libc::O_PATH | libc::O_DIRECTORY, 0)?;
    task.world().access(
        task.caller(),
        Location::of(directory.handle()),
        libc::X_OK.cast_unsigned(),
    )?;
    if !task.process().is_capable(Capability::SysChroot) {
        return Err(Errno::EPERM.into());
    }
    task.files_mut().set_root(Root { directory });
    Ok(0)
}

fn sys_getdents64(task: &mut Task, fd: i32, out: UserAddr, room: u32) -> SysResult {
    list(task, fd, out, room, |_| {})
}

fn sys_getdents(task: &mut Task, fd: i32, out: UserAddr, room: u32) -> SysResult {
    list(task, fd, out, room, to_old_records)
}

fn list(task: &mut Task, fd: i32, out: UserAddr, room: u32, convert: fn(&mut [u8])) -> SysResult {
    let file = task.file(fd)?;
    let mut out = Buffers::single(out, room as usize)?;
    let room = Room::of(task, &file, &out)?;
    let mut records = match read_records(task, &file, room.writable) {
        // The next record does not fit before the bad page. That is a fault if it fits in the buffer.
        Err(Errno::EINVAL) if !room.is_whole() => {
            let position = seek(task, &file, 0, libc::SEEK_CUR)?;
            read_records(task, &file, room.wanted)?;
            seek(task, &file, position.cast_signed(), libc::SEEK_SET)?;
            return Err(Errno::EFAULT.into());
        }
        records => records?,
    };
    convert(&mut records);
    out.scatter(task, &records)?;
    Ok(records.len() as u64)
}

fn read_records(task: &Task, directory: &OpenFile, room: usize) -> ErrnoResult<Scratch> {
    let mut records = Scratch::new(room);
    // The world leaves the padding of records as it finds it.
    records.fill(0);
    let len = directory.ops().read_directory(task, directory, &mut records)?;
    records.truncate(len);
    Ok(records)
}

/// An old record is as long as a new one, but has the type after the name instead of before it.
fn to_old_records(mut records: &mut [u8]) {
    const LEN_AT: usize = 16;
    const TYPE_AT: usize = 18;
    while let Some(&[low, high]) = records.get(LEN_AT..TYPE_AT) {
        let (record, rest) = records.split_at_mut(u16::from_le_bytes([low, high]).into());
        record[TYPE_AT..].rotate_left(1);
        records = rest;
    }
}
