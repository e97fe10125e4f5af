//! Writing. As on Linux, a write that may block returns only when all of it is done.
//!
//! Linux lets no other writer into the middle of a write to a file, and a device may take each write
//! as one record. So those reach the world in one call, however long they are.

use std::rc::Rc;

use hindsight_vmm::UserAddr;

use super::Placement;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::file::OpenFile;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::buffers::{Buffers, CHUNK, IoVector, MAX_DATAGRAM, PIPE_CHUNK};
use crate::file::sink::{self, PendingWrite};
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::Kind;

syscalls! {
    write => sys_write, class(Writes(Buffer)), host(of(&[Sink, Sent]).waiting(Output).or(net::binding));
    pwrite64 => sys_pwrite64, class(Writes(Buffer)), host(of(&[Sink, Sent]));
    writev => sys_writev, class(Writes(Vectors)), host(of(&[Sink, Gather]).waiting(Output).or(net::binding));
    pwritev => sys_pwritev, class(Writes(Vectors)), host(of(&[Sink, Gather]));
    pwritev2 => sys_pwritev2, class(Writes(Vectors)), host(of(&[Sink, Gather]).waiting(Output));
}

fn writable(task: &Task, fd: i32) -> Result<Rc<OpenFile>, Errno> {
    Some(task.file(fd)?).filter(|file| file.writable()).ok_or(Errno::EBADF)
}

fn sys_write(task: &mut Task, fd: i32, buf: UserAddr, len: usize) -> SysResult {
    write(task, writable(task, fd)?, Buffers::single(buf, len)?, Placement::default())
}

fn sys_pwrite64(task: &mut Task, fd: i32, buf: UserAddr, len: usize, offset: i64) -> SysResult {
    let place = Placement::at(offset)?;
    write(task, writable(task, fd)?, Buffers::single(buf, len)?, place)
}

fn sys_writev(task: &mut Task, fd: i32, vectors: UserPtr<IoVector>, count: usize) -> SysResult {
    write_vectors(task, fd, vectors, count, Placement::default())
}

fn sys_pwritev(
    task: &mut Task,
    fd: i32,
    vectors: UserPtr<IoVector>,
    count: usize,
    offset: i64,
) -> SysResult {
    write_vectors(task, fd, vectors, count, Placement::at(offset)?)
}

fn sys_pwritev2(
    task: &mut Task,
    fd: i32,
    vectors: UserPtr<IoVector>,
    count: usize,
    offset: i64,
    _offset_high: u64,
    flags: u32,
) -> SysResult {
    write_vectors(task, fd, vectors, count, Placement::with_flags(offset, flags)?)
}

pub(super) fn write_vectors(
    task: &mut Task,
    fd: i32,
    vectors: UserPtr<IoVector>,
    count: usize,
    place: Placement,
) -> SysResult {
    let file = writable(task, fd)?;
    let buffers = Buffers::from_vectors(task, vectors, count)?;
    if buffers.remaining() == 0 { Ok(0) } else { write(task, file, buffers, place) }
}

fn write(task: &mut Task, file: Rc<OpenFile>, mut buffers: Buffers, place: Placement) -> SysResult {
    let mut chunk = file.ops().begin_write(task, &file, buffers.remaining())?;
    retry_blocking(task, Blocking::unless(place.dont_wait), move |task| {
        loop {
            let wanted = buffers.remaining().min(chunk);
            let len = match write_chunk(task, &file, &mut buffers, wanted, place) {
                Ok(len) => len,
                Err(SysError::Guest(Errno::EAGAIN)) => {
                    return Ok(Attempt::unready(&file, libc::POLLOUT, buffers.done()));
                }
                // With no memory for a copy of it all, only an append must not be divided.
                Err(SysError::Guest(Errno::ENOMEM))
                    if wanted > MAX_DATAGRAM && !sink::appends(task, &file, place.flags)? =>
                {
                    chunk = CHUNK;
                    continue;
                }
                // A socket that has taken some bytes keeps its signal for the next call.
                Err(SysError::Guest(errno)) if buffers.done() == 0 || file.kind() == Kind::Pipe => {
                    return Attempt::failed(
                        sink::signal_failure(task, &file, errno),
                        buffers.done(),
                    );
                }
                Err(error) => return Attempt::failed(error, buffers.done()),
            };
            match file.kind() {
                _ if buffers.remaining() == 0 || len == 0 => break,
                _ if len == wanted => {}
                Kind::Socket => return Ok(Attempt::unready(&file, libc::POLLOUT, buffers.done())),
                // What takes only a part is a stream of bytes, as a terminal is.
                Kind::Pipe | Kind::CharacterDevice => chunk = PIPE_CHUNK,
                _ => break,
            }
        }
        Ok(Attempt::Done(buffers.done() as u64))
    })
}

fn write_chunk(
    task: &mut Task,
    file: &OpenFile,
    buffers: &mut Buffers,
    wanted: usize,
    place: Placement,
) -> SysResult<usize> {
    let offset = place.offset_after(buffers.done());
    let sink = PendingWrite::new(task, file, offset, place.flags)?;
    let wanted = sink.allowed(task, wanted)?;
    let bytes = buffers.gather(task, wanted)?;
    if bytes.len() < wanted && !file.kind().is_always_ready() {
        return Err(Errno::EFAULT.into());
    }
    sink.will_write(task, bytes.len())?;
    let len = file.ops().write(task, file, offset, &bytes, place.flags)?;
    sink.wrote(task, &bytes[..len], Some(buffers))?;
    Ok(len)
}
