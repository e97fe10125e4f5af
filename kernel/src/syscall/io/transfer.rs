//! Moving bytes from file to file.
//!
//! The bytes never cross guest memory. Where the machine must know them all the same, they are
//! looked at in the source before the world moves them.

use std::rc::Rc;
use std::time::Duration;

use super::Placement;
use super::read::read_vectors;
use super::write::write_vectors;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::file::OpenFile;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::buffers::{CHUNK, IoVector, MAX_TRANSFER, PIPE_CHUNK, Scratch};
use crate::file::sink::{self, PendingWrite};
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{ErrnoResult, Kind, Transfer};

syscalls! {
    sendfile => sys_sendfile, class(Copies { to: 0 }),
        host(of(&[Sink, Source, InOut(Fixed(8))]).waiting(Output));
    copy_file_range => sys_copy_file_range, class(Copies { to: 2 }),
        host(of(&[Source, InOut(Fixed(8)), Sink, InOut(Fixed(8))]));
    splice => sys_splice, class(Copies { to: 2 }),
        host(of(&[Source, InOut(Fixed(8)), Sink, InOut(Fixed(8))]).waiting(Often));
    tee => sys_tee, host(of(&[Source, Sink]).waiting(Often));
    vmsplice => sys_vmsplice, partial("copies the pages");
}

const SPLICE_FLAGS: u32 =
    libc::SPLICE_F_MOVE | libc::SPLICE_F_NONBLOCK | libc::SPLICE_F_MORE | libc::SPLICE_F_GIFT;

/// A file, with the offset that the guest keeps for it, if it does.
struct Side {
    file: Rc<OpenFile>,
    offset: Option<(UserPtr<i64>, i64)>,
}

impl Side {
    fn new(task: &Task, fd: i32) -> ErrnoResult<Self> {
        Ok(Self { file: task.file(fd)?, offset: None })
    }

    fn with_offset(task: &mut Task, fd: i32, pointer: UserPtr<i64>) -> SysResult<Self> {
        let side = Self::new(task, fd)?;
        Ok(Self { offset: task.read_optional(pointer)?.map(|offset| (pointer, offset)), ..side })
    }

    fn offset(&self) -> Option<i64> {
        self.offset.map(|(_, offset)| offset)
    }

    fn advance(&mut self, task: &mut Task, len: usize) -> SysResult<()> {
        let Some((pointer, offset)) = &mut self.offset else { return Ok(()) };
        *offset = offset.saturating_add_unsigned(len as u64);
        task.write(*pointer, offset)
    }
}

fn sys_sendfile(
    task: &mut Task,
    to: i32,
    from: i32,
    offset: UserPtr<i64>,
    len: usize,
) -> SysResult {
    let (from, to) = (Side::with_offset(task, from, offset)?, Side::new(task, to)?);
    transfer(task, Transfer::SendFile, from, to, len, 0)
}

fn sys_copy_file_range(
    task: &mut Task,
    from: i32,
    from_offset: UserPtr<i64>,
    to: i32,
    to_offset: UserPtr<i64>,
    len: usize,
    flags: u32,
) -> SysResult {
    let from = Side::with_offset(task, from, from_offset)?;
    let to = Side::with_offset(task, to, to_offset)?;
    if flags != 0 {
        return Err(Errno::EINVAL.into());
    }
    transfer(task, Transfer::CopyRange, from, to, len, 0)
}

fn sys_splice(
    task: &mut Task,
    from: i32,
    from_offset: UserPtr<i64>,
    to: i32,
    to_offset: UserPtr<i64>,
    len: usize,
    flags: u32,
) -> SysResult {
    let from = Side::with_offset(task, from, from_offset)?;
    let to = Side::with_offset(task, to, to_offset)?;
    transfer(task, Transfer::Splice, from, to, len, flags)
}

fn sys_tee(task: &mut Task, from: i32, to: i32, len: usize, flags: u32) -> SysResult {
    transfer(task, Transfer::Tee, Side::new(task, from)?, Side::new(task, to)?, len, flags)
}

fn sys_vmsplice(
    task: &mut Task,
    fd: i32,
    vectors: UserPtr<IoVector>,
    count: usize,
    flags: u32,
) -> SysResult {
    if flags & !SPLICE_FLAGS != 0 {
        return Err(Errno::EINVAL.into());
    }
    let pipe = Some(task.file(fd)?).filter(|file| file.kind() == Kind::Pipe).ok_or(Errno::EBADF)?;
    let place =
        Placement { dont_wait: flags & libc::SPLICE_F_NONBLOCK != 0, ..Placement::default() };
    let copy = if pipe.writable() { write_vectors } else { read_vectors };
    copy(task, fd, vectors, count, place)
}

fn transfer(
    task: &mut Task,
    how: Transfer,
    mut from: Side,
    mut to: Side,
    len: usize,
    flags: u32,
) -> SysResult {
    if !from.file.readable() || !to.file.writable() {
        return Err(Errno::EBADF.into());
    }
    if flags & !SPLICE_FLAGS != 0 || from.file.proc_path().is_some() {
        return Err(Errno::EINVAL.into());
    }
    let len = len.min(MAX_TRANSFER);
    // With a pipe at either end, Linux returns as soon as it has moved anything.
    let completes = from.file.kind() != Kind::Pipe && to.file.kind() != Kind::Pipe;
    let mut done = 0;
    retry_blocking(task, Blocking::unless(flags & libc::SPLICE_F_NONBLOCK != 0), move |task| {
        loop {
            match step(task, how, &mut from, &mut to, len - done) {
                Ok(moved) => {
                    done += moved;
                    if moved == 0 || done == len || !completes {
                        return Ok(Attempt::Done(done as u64));
                    }
                }
                Err(SysError::Guest(Errno::EAGAIN)) => {
                    let mut source = [from.file.interest(libc::POLLIN)];
                    task.world().wait(&mut source, Some(Duration::ZERO));
                    return Ok(match source[0].ready {
                        0 => Attempt::unready(&from.file, libc::POLLIN, done),
                        _ => Attempt::unready(&to.file, libc::POLLOUT, done),
                    });
                }
                Err(SysError::Guest(errno)) if done == 0 => {
                    return Err(sink::signal_failure(task, &to.file, errno));
                }
                Err(error) => return Attempt::failed(error, done),
            }
        }
    })
}

fn step(
    task: &mut Task,
    how: Transfer,
    from: &mut Side,
    to: &mut Side,
    len: usize,
) -> SysResult<usize> {
    let sink = PendingWrite::new(task, &to.file, to.offset(), 0)?;
    let mut len = sink.allowed(task, len)?;
    let mut seen = None;
    if sink.is_observed() && len != 0 {
        let chunk = if to.file.kind() == Kind::Regular { CHUNK } else { PIPE_CHUNK };
        len = seen.insert(peek(task, how, from, len.min(chunk))?).len();
    }
    sink.will_write(task, len)?;
    let moved =
        task.world().transfer(how, from.file.end(from.offset()), to.file.end(to.offset()), len)?;
    if let Some(bytes) = &seen {
        sink.wrote(task, &bytes[..moved], None)?;
    }
    from.advance(task, moved)?;
    to.advance(task, moved)?;
    Ok(moved)
}

/// The next bytes of the source, which stay there. A source that could give other bytes when it is
/// read again is refused with `EINVAL`, on which programs fall back to `read` and `write`.
fn peek(task: &Task, how: Transfer, from: &Side, len: usize) -> ErrnoResult<Scratch> {
    let (world, file) = (task.world(), &from.file);
    let mut bytes = Scratch::new(len);
    let len = match file.kind() {
        Kind::Regular | Kind::BlockDevice if !file.in_proc() => {
            let position = || world.seek(file.handle(), 0, libc::SEEK_CUR).map(u64::cast_signed);
            world.read(file.end(Some(from.offset().map_or_else(position, Ok)?)), &mut bytes, 0)?
        }
        _ if how == Transfer::CopyRange => return Err(Errno::EINVAL),
        Kind::Pipe => {
            let [reader, writer] = world.create_pipe(task.caller(), 0)?.map(|end| task.own(end));
            let len = world.transfer(Transfer::Tee, file.end(None), writer.end(None), len)?;
            world.read(reader.end(None), &mut bytes[..len], 0)?
        }
        Kind::Socket => world.receive(file.handle(), &mut bytes, 0, libc::MSG_PEEK)?.len,
        _ => return Err(Errno::EINVAL),
    };
    bytes.truncate(len);
    Ok(bytes)
}
