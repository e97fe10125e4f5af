//! `execve` and `execveat`.

use std::ffi::CStr;

use hindsight_vmm::UserAddr;

use super::fs::open_executable;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::exec::{Invocation, LONGEST_STRING, Program, argument_room, is_script};
use crate::memory::page_floor;
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    execve => sys_execve, partial("x86-64 programs only; set-id bits are ignored");
    execveat => sys_execveat, partial("x86-64 programs only; set-id bits are ignored");
}

fn sys_execve(
    task: &mut Task,
    path: UserAddr,
    argv: UserPtr<u64>,
    envp: UserPtr<u64>,
) -> SysResult {
    sys_execveat(task, libc::AT_FDCWD, path, argv, envp, 0)
}

fn sys_execveat(
    task: &mut Task,
    directory: i32,
    path: UserAddr,
    argv: UserPtr<u64>,
    envp: UserPtr<u64>,
    flags: i32,
) -> SysResult {
    if flags & !(libc::AT_EMPTY_PATH | libc::AT_SYMLINK_NOFOLLOW) != 0 {
        return Err(Errno::EINVAL.into());
    }
    let path = task.read_path(path)?;
    let file = open_executable(task, directory, &path, flags)?;
    super::host::landlock::check_execute(task, directory, &path, flags)?;
    let loses_path = directory != libc::AT_FDCWD
        && !path.starts_with(b"/")
        && task.kernel.closes_on_exec(task.thread(), directory)?;
    if loses_path && is_script(&file) {
        return Err(Errno::ENOENT.into());
    }
    let mut room = argument_room(task.process().limit(libc::RLIMIT_STACK));
    let invocation = Invocation {
        path: path_from_anywhere(directory, path),
        arguments: read_strings(task, argv, &mut room)?,
        environment: read_strings(task, envp, &mut room)?,
    };

    let shown = String::from_utf8_lossy(&invocation.path).into_owned();
    let mut failure = None;
    let resolved = Program::resolve(file, invocation, &mut |path| {
        open_executable(task, libc::AT_FDCWD, path, 0).map_err(|error| match error {
            SysError::Guest(errno) => errno,
            _ => {
                failure = Some(error);
                Errno::EIO
            }
        })
    });
    match resolved {
        Ok(program) => task.exec(program).and(Err(SysError::Diverted)),
        Err(unfit) => {
            if unfit.is_our_limit() {
                task.notice(format!("cannot run {shown:?}: {unfit}"));
            }
            Err(failure.unwrap_or(unfit.errno().into()))
        }
    }
}

/// The name by which an interpreter can find its script.
fn path_from_anywhere(directory: i32, path: Vec<u8>) -> Vec<u8> {
    match path.first() {
        Some(b'/') => path,
        _ if directory == libc::AT_FDCWD => path,
        Some(_) => [format!("/dev/fd/{directory}/").into_bytes(), path].concat(),
        None => format!("/dev/fd/{directory}").into_bytes(),
    }
}

/// Reads a null-terminated array of strings, and takes their size from `room`.
fn read_strings(task: &mut Task, array: UserPtr<u64>, room: &mut usize) -> SysResult<Vec<Vec<u8>>> {
    let (mut strings, mut pointers, mut texts) = (Vec::new(), Page::default(), Page::default());
    while !array.is_null() {
        let at = array.at(strings.len())?;
        let pointer = match pointers.rest_at(task, at.addr())?.first_chunk() {
            Some(&bytes) => u64::from_ne_bytes(bytes),
            None => task.read(at)?,
        };
        if pointer == 0 {
            break;
        }
        let text = match CStr::from_bytes_until_nul(texts.rest_at(task, UserAddr(pointer))?) {
            Ok(text) => text.to_bytes().to_vec(),
            Err(_) => task.read_string(UserAddr(pointer), LONGEST_STRING)?,
        };
        let left = room.checked_sub(text.len() + 1 + size_of::<u64>());
        *room = left.filter(|_| text.len() < LONGEST_STRING).ok_or(Errno::E2BIG)?;
        strings.push(text);
    }
    Ok(strings)
}

/// The page of guest memory that was read last. Arguments mostly lie together, and each read costs a call of the host's.
#[derive(Default)]
struct Page(Option<(u64, Vec<u8>)>);

const PAGE_LEN: usize = 4096;

impl Page {
    /// The bytes from `addr` to the end of its page.
    fn rest_at(&mut self, task: &mut Task, addr: UserAddr) -> SysResult<&[u8]> {
        let start = page_floor(addr.0);
        let page = match self.0.take().filter(|page| page.0 == start) {
            Some(page) => page,
            None => (start, task.read_bytes(UserAddr(start), PAGE_LEN)?),
        };
        Ok(&self.0.insert(page).1[usize::try_from(addr.0 - start).unwrap_or(PAGE_LEN)..])
    }
}
