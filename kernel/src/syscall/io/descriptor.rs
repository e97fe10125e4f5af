//! Closing and duplicating descriptors.

use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;

syscalls! {
    close => sys_close, host(of(&[Fd]).waiting(Rarely).or(descriptors::close));
    close_range => sys_close_range, host(Host::always(descriptors::close_range));
    dup => sys_dup, host(of(&[Fd]).giving(Descriptor).or(descriptors::duplicate));
    dup2 => sys_dup2, host(of(&[Fd, NewFd]).giving(Descriptor).or(descriptors::duplicate));
    dup3 => sys_dup3, host(of(&[Fd, NewFd]).giving(Descriptor).or(descriptors::duplicate));
}

fn sys_close(task: &mut Task, fd: i32) -> SysResult {
    let is_master = task.file(fd).is_ok_and(|file| file.is_terminal_master());
    let closed = task.files_mut().table.close(fd);
    if is_master {
        task.kernel.notice_hangups();
    }
    closed?;
    Ok(0)
}

fn sys_close_range(task: &mut Task, first: u32, last: u32, flags: u32) -> SysResult {
    if first > last || flags & !(libc::CLOSE_RANGE_CLOEXEC | libc::CLOSE_RANGE_UNSHARE) != 0 {
        return Err(Errno::EINVAL.into());
    }
    let [first, last] = [first, last].map(|fd| i32::try_from(fd).unwrap_or(i32::MAX));
    task.files_mut().unshare(flags & libc::CLOSE_RANGE_UNSHARE != 0, false);
    let table = &mut task.files_mut().table;
    if flags & libc::CLOSE_RANGE_CLOEXEC == 0 {
        table.close_range(first..=last);
    } else {
        table.set_close_on_exec(first..=last, true);
    }
    Ok(0)
}

fn sys_dup(task: &mut Task, fd: i32) -> SysResult {
    let file = task.files().table.get_any(fd)?;
    task.install(file, 0)
}

fn sys_dup2(task: &mut Task, old: i32, new: i32) -> SysResult {
    if old != new {
        return sys_dup3(task, old, new, 0);
    }
    task.files().table.get_any(old)?;
    Ok(new.cast_unsigned().into())
}

fn sys_dup3(task: &mut Task, old: i32, new: i32, flags: i32) -> SysResult {
    if old == new || flags & !libc::O_CLOEXEC != 0 {
        return Err(Errno::EINVAL.into());
    }
    let file = task.files().table.get_any(old)?;
    let number = u64::try_from(new).ok().filter(|&new| new < task.descriptor_limit());
    let number = number.ok_or(Errno::EBADF)?;
    task.files_mut().table.replace(new, file, flags != 0);
    Ok(number)
}
