//! `fcntl`.

use std::rc::Rc;

use hindsight_vmm::{Pid, UserAddr};

use super::lock::{self, Owner};
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::file::owner::Owner as SignalOwner;
use crate::syscall::table::Argument;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::PLAIN_FILE_CONTROLS;

syscalls! {
    fcntl => sys_fcntl,
        host(Host::by(1, descriptors::FILE_CONTROLS).or(descriptors::fcntl));
}

const F_SETOWN_EX: i32 = 15;
const F_GETOWN_EX: i32 = 16;
const F_OWNER_TID: i32 = 0;
const F_OWNER_PID: i32 = 1;
const F_OWNER_PGRP: i32 = 2;
const F_DUPFD_QUERY: i32 = 1027;

fn sys_fcntl(task: &mut Task, fd: i32, command: i32, argument: u64) -> SysResult {
    let file = task.any_file(fd)?;
    let value = i32::decode(argument);
    match command {
        libc::F_DUPFD => duplicate(task, file, value, false),
        libc::F_DUPFD_CLOEXEC => duplicate(task, file, value, true),
        F_DUPFD_QUERY => Ok(Rc::ptr_eq(&file, &task.files().table.get_any(value)?).into()),
        libc::F_GETFD => Ok(task.files().table.closes_on_exec(fd)?.into()),
        libc::F_SETFD => {
            task.files_mut().table.set_close_on_exec(fd..=fd, value & libc::FD_CLOEXEC != 0);
            Ok(0)
        }
        libc::F_GETFL => Ok(task.world().status_flags(file.handle())?.cast_unsigned().into()),
        _ if file.is_path_only() => Err(Errno::EBADF.into()),
        libc::F_SETFL => {
            task.model()?.set_status_flags(task.caller(), file.handle(), value)?;
            Ok(0)
        }
        libc::F_GETLK => lock::test(task, &file, Owner::Process, UserPtr::decode(argument)),
        libc::F_OFD_GETLK => lock::test(task, &file, Owner::Description, UserPtr::decode(argument)),
        libc::F_SETLK | libc::F_SETLKW => lock::set(
            task,
            file,
            Owner::Process,
            UserPtr::decode(argument),
            command == libc::F_SETLKW,
        ),
        libc::F_OFD_SETLK | libc::F_OFD_SETLKW => {
            let wait = command == libc::F_OFD_SETLKW;
            lock::set(task, file, Owner::Description, UserPtr::decode(argument), wait)
        }
        F_GETOWN_EX => get_owner(task, &file, UserAddr(argument)),
        F_SETOWN_EX => task.read(UserPtr::decode(argument)).and_then(|it| set_owner(task, fd, it)),
        libc::F_SETOWN if value < 0 => {
            set_owner(task, fd, [F_OWNER_PGRP, value.checked_neg().ok_or(Errno::EINVAL)?])
        }
        libc::F_SETOWN => set_owner(task, fd, [F_OWNER_PID, value]),
        libc::F_GETOWN => Ok(match task.kernel.file_owners.get(&file) {
            Some(SignalOwner::Group(group)) => -i64::from(group.0),
            Some(SignalOwner::Process(id) | SignalOwner::Thread(id)) => id.0.into(),
            None => 0,
        }
        .cast_unsigned()),
        libc::F_SETLEASE | libc::F_NOTIFY => {
            plain(task, &file, command, value)?;
            // Both make the caller the owner of a file that has none.
            let ends = if command == libc::F_NOTIFY { 0 } else { libc::F_UNLCK };
            if value != ends && task.kernel.file_owners.get(&file).is_none() {
                task.set_file_owner(fd, SignalOwner::Process(task.pid))?;
            }
            Ok(0)
        }
        _ if PLAIN_FILE_CONTROLS.contains(&command) => plain(task, &file, command, value),
        _ => {
            task.notice(format!("fcntl command {command} is not supported, and fails with EINVAL"));
            Err(Errno::EINVAL.into())
        }
    }
}

fn duplicate(task: &mut Task, file: Rc<OpenFile>, from: i32, close_on_exec: bool) -> SysResult {
    if !u64::try_from(from).is_ok_and(|from| from < task.descriptor_limit()) {
        return Err(Errno::EINVAL.into());
    }
    let fd = task.free_descriptor(from)?;
    task.files_mut().table.replace(fd, file, close_on_exec);
    Ok(fd.cast_unsigned().into())
}

fn plain(task: &Task, file: &OpenFile, command: i32, value: i32) -> SysResult {
    Ok(task.world().file_control(task.caller(), file.handle(), command, value)?)
}

/// The C library answers `F_GETOWN` this way, because a group's id would look like an error.
fn get_owner(task: &mut Task, file: &Rc<OpenFile>, out: UserAddr) -> SysResult {
    let (kind, id) = match task.kernel.file_owners.get(file) {
        Some(SignalOwner::Process(pid)) => (F_OWNER_PID, pid),
        Some(SignalOwner::Group(group)) => (F_OWNER_PGRP, group),
        Some(SignalOwner::Thread(tid)) => (F_OWNER_TID, tid),
        None => (F_OWNER_PID, Pid(0)),
    };
    task.write(UserPtr::new(out), &[kind, id.0])?;
    Ok(0)
}

fn set_owner(task: &mut Task, fd: i32, [kind, id]: [i32; 2]) -> SysResult {
    let owner = match kind {
        F_OWNER_TID => SignalOwner::Thread(Pid(id)),
        F_OWNER_PID => SignalOwner::Process(Pid(id)),
        F_OWNER_PGRP => SignalOwner::Group(Pid(id)),
        _ => return Err(Errno::EINVAL.into()),
    };
    task.set_file_owner(fd, owner)?;
    Ok(0)
}
