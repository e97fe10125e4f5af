//! Opening files by name.

use std::rc::Rc;

use hindsight_vmm::UserAddr;
use libc::{AT_FDCWD, O_ACCMODE, O_CREAT, O_DIRECTORY, O_NONBLOCK, O_PATH, O_RDONLY, O_TRUNC};

use super::NO_FOLLOW;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::kinds::open_named;
use crate::file::path::{GuestPath, Target};
use crate::file::world_file::OWN_TERMINAL;
use crate::file::{OpenFile, sink};
use crate::procfs::file::ProcFile;
use crate::task::Task;
use crate::world::{Contents, ErrnoResult, Kind, Opened, Stat};

syscalls! {
    open => sys_open, host(of(&[PATH, OpenFlags]).waiting(Rarely).giving(Opened));
    openat => sys_openat, host(of(&[Dir, PATH, OpenFlags]).waiting(Rarely).giving(Opened));
    creat => sys_creat, host(Host::always(paths::creat));
}

fn sys_open(task: &mut Task, path: UserAddr, flags: i32, mode: u32) -> SysResult {
    sys_openat(task, AT_FDCWD, path, flags, mode)
}

fn sys_creat(task: &mut Task, path: UserAddr, mode: u32) -> SysResult {
    sys_openat(task, AT_FDCWD, path, O_CREAT | libc::O_WRONLY | O_TRUNC, mode)
}

fn sys_openat(task: &mut Task, dirfd: i32, path: UserAddr, flags: i32, mode: u32) -> SysResult {
    let path = task.read_path(path)?;
    open_path(task, dirfd, path, flags, mode)
}

pub fn open_path(
    task: &mut Task,
    dirfd: i32,
    path: Vec<u8>,
    mut flags: i32,
    mode: u32,
) -> SysResult {
    if flags & O_PATH != 0 {
        flags &= O_PATH | O_DIRECTORY | libc::O_NOFOLLOW | libc::O_CLOEXEC;
    }
    let exclusive = flags & O_CREAT != 0 && flags & libc::O_EXCL != 0;
    let at_flags = if exclusive || flags & libc::O_NOFOLLOW != 0 { NO_FOLLOW } else { 0 };
    let path = GuestPath::new(task, dirfd, path, at_flags)?;
    let may_wait = flags & (O_NONBLOCK | O_PATH) == 0;
    let changes = flags & (O_ACCMODE | O_TRUNC) != 0 && flags & O_DIRECTORY == 0 && !exclusive;
    let mut opened = None;
    retry_blocking(task, Blocking::AsFile, move |task| {
        let file = match opened.take() {
            Some(file) => file,
            None => {
                task.free_descriptor(0)?;
                if changes
                    && let Ok(target) = path.clone().resolve(task)
                    && let Ok(found) = task.world().stat(task.caller(), target.location())
                {
                    task.check_not_running(&found, target.location())?;
                    if flags & O_TRUNC != 0 {
                        task.kernel.mapped_files().file_will_change(found.id(), 0..u64::MAX)?;
                    }
                }
                match open(task, &path, flags, mode) {
                    // Someone holds a lease on the file, or nobody reads the FIFO yet.
                    Err(Errno::EAGAIN) if may_wait => return Ok(Attempt::Busy),
                    Err(Errno::ENXIO) => match stat(task, &path) {
                        Ok(stat) if may_wait && stat.kind() == Kind::Pipe => {
                            return Ok(Attempt::Busy);
                        }
                        Ok(stat) if stat.special_device == OWN_TERMINAL => {
                            task.open_own_terminal(flags)?
                        }
                        _ => return Err(Errno::ENXIO.into()),
                    },
                    Ok(file) if file.is_own_terminal() && !file.is_path_only() => {
                        task.open_own_terminal(flags)?
                    }
                    result => result?,
                }
            }
        };
        let reads_fifo = file.kind() == Kind::Pipe && flags & O_ACCMODE == O_RDONLY;
        if may_wait
            && reads_fifo
            && task.model().is_ok_and(|model| !model.has_met_writer(file.handle()))
        {
            opened = Some(file);
            return Ok(Attempt::Busy);
        }
        if flags & O_TRUNC != 0 {
            sink::reshaped(task, &file, 0..0)?;
        }
        task.kernel.store_if_asserting(&file)?;
        task.note_opened(&file, flags);
        task.install(file, flags).map(Attempt::Done)
    })
}

fn stat(task: &Task, path: &GuestPath) -> ErrnoResult<Stat> {
    task.world().stat(task.caller(), path.clone().resolve(task)?.location())
}

pub fn open(task: &Task, path: &GuestPath, flags: i32, mode: u32) -> ErrnoResult<Rc<OpenFile>> {
    if let Some(at) = path.shortcut() {
        match task.world().open(task.caller(), at, flags, mode).map(|opened| task.own(opened)) {
            Ok(file) if file.in_proc() || (file.kind() == Kind::Symlink && path.follows()) => {}
            // These are the ways in which Linux refuses a link that it is told not to follow.
            Err(Errno::ELOOP) if path.follows() => {}
            Err(Errno::ENOTDIR) if path.follows() && flags & O_DIRECTORY != 0 => {}
            Err(Errno::EACCES) if path.follows() && flags & O_CREAT != 0 => {}
            result => return result,
        }
    }
    open_target(task, path.clone().walk(task)?, flags, mode)
}

fn open_target(task: &Task, target: Target, flags: i32, mode: u32) -> ErrnoResult<Rc<OpenFile>> {
    let world_flags = match &target.made_up {
        Some(made_up) if made_up.is_writable() => flags & !(O_ACCMODE | O_TRUNC),
        Some(_) if flags & (O_ACCMODE | O_TRUNC) != O_RDONLY => return Err(Errno::EACCES),
        _ => flags,
    };
    let opened = task.world().open(task.caller(), target.location(), world_flags, mode)?;
    // An empty path is what is left of a name like `/dev/stdout`.
    let stream = target.base.stream().filter(|_| target.path.is_empty());
    let file = task.world_file(Opened { stream, flags, ..opened });
    Ok(match target.made_up {
        Some(made_up) => OpenFile::new(file, ProcFile::new(made_up.path)),
        None => open_named(file),
    })
}

/// Opens a program for `execveat`, which takes `AT_EMPTY_PATH` and `AT_SYMLINK_NOFOLLOW`.
pub fn open_executable(
    task: &mut Task,
    dirfd: i32,
    path: &[u8],
    flags: i32,
) -> SysResult<Contents> {
    let target = GuestPath::new(task, dirfd, path.to_vec(), flags)?.resolve(task)?;
    Ok(task.world().open_executable(task.caller(), target.location())?)
}
