//! Reading, and moving a file's position.

pub mod fault;

use std::ops::ControlFlow;
use std::rc::Rc;

use hindsight_vmm::UserAddr;

use self::fault::Room;
use super::Placement;
use crate::errno::Errno;
use crate::error::{SysError, SysResult};
use crate::file::OpenFile;
use crate::file::blocking::{Attempt, Blocking, retry_blocking};
use crate::file::buffers::{Buffers, CHUNK, IoVector, Scratch};
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    read => sys_read, class(Reads(Buffer)), host(of(&[Source, Received]).waiting(Input));
    pread64 => sys_pread64, class(Reads(Buffer)), host(of(&[Source, Received]).waiting(Input));
    readv => sys_readv, class(Reads(Vectors)), host(of(&[Source, Scatter]).waiting(Input));
    preadv => sys_preadv, class(Reads(Vectors)), host(of(&[Source, Scatter]).waiting(Input));
    preadv2 => sys_preadv2, class(Reads(Vectors)), host(of(&[Source, Scatter]).waiting(Input));
    lseek => sys_lseek, host(of(&[Source]));
}

fn readable(task: &Task, fd: i32) -> Result<Rc<OpenFile>, Errno> {
    let file = Some(task.file(fd)?).filter(|file| file.readable()).ok_or(Errno::EBADF)?;
    file.ops().check_readable().map(|()| file)
}

fn sys_read(task: &mut Task, fd: i32, buf: UserAddr, len: usize) -> SysResult {
    read(task, readable(task, fd)?, Buffers::single(buf, len)?, Placement::default())
}

fn sys_pread64(task: &mut Task, fd: i32, buf: UserAddr, len: usize, offset: i64) -> SysResult {
    let place = Placement::at(offset)?;
    read(task, readable(task, fd)?, Buffers::single(buf, len)?, place)
}

fn sys_readv(task: &mut Task, fd: i32, vectors: UserPtr<IoVector>, count: usize) -> SysResult {
    read_vectors(task, fd, vectors, count, Placement::default())
}

fn sys_preadv(
    task: &mut Task,
    fd: i32,
    vectors: UserPtr<IoVector>,
    count: usize,
    offset: i64,
) -> SysResult {
    read_vectors(task, fd, vectors, count, Placement::at(offset)?)
}

fn sys_preadv2(
    task: &mut Task,
    fd: i32,
    vectors: UserPtr<IoVector>,
    count: usize,
    offset: i64,
    _offset_high: u64,
    flags: u32,
) -> SysResult {
    read_vectors(task, fd, vectors, count, Placement::with_flags(offset, flags)?)
}

pub(super) fn read_vectors(
    task: &mut Task,
    fd: i32,
    vectors: UserPtr<IoVector>,
    count: usize,
    place: Placement,
) -> SysResult {
    let file = readable(task, fd)?;
    let buffers = Buffers::from_vectors(task, vectors, count)?;
    read(task, file, buffers, place)
}

fn read(task: &mut Task, file: Rc<OpenFile>, buffers: Buffers, place: Placement) -> SysResult {
    let mut buffers = match place.offset {
        Some(_) => buffers,
        None => match file.ops().read_records(task, &file, buffers) {
            ControlFlow::Break(result) => return result,
            ControlFlow::Continue(buffers) => buffers,
        },
    };
    // Other files give what they have, and asking again could take a second message.
    let fills_buffers = file.kind().is_always_ready() || file.is_memory_device();
    retry_blocking(task, Blocking::unless(place.dont_wait), move |task| {
        loop {
            match read_chunk(task, &file, &mut buffers, place) {
                Ok(CHUNK) if fills_buffers && buffers.remaining() != 0 => {}
                Ok(_) => return Ok(Attempt::Done(buffers.done() as u64)),
                Err(SysError::Guest(Errno::EAGAIN)) => {
                    return Ok(Attempt::unready(&file, libc::POLLIN, buffers.done()));
                }
                Err(error) => return Attempt::failed(error, buffers.done()),
            }
        }
    })
}

fn read_chunk(
    task: &mut Task,
    file: &OpenFile,
    buffers: &mut Buffers,
    place: Placement,
) -> SysResult<usize> {
    let room = Room::of(task, file, buffers)?;
    let offset = place.offset_after(buffers.done());
    let read = |task: &mut Task, offset, bytes: &mut [u8]| {
        file.ops().read(task, file, offset, bytes, place.flags)
    };
    let bytes = if room.is_whole() {
        let mut bytes = Scratch::new(room.wanted);
        let len = read(task, offset, &mut bytes)?;
        bytes.truncate(len);
        bytes
    } else {
        fault::read_short(task, file, offset, room, read)?
    };
    buffers.scatter(task, &bytes)?;
    Ok(bytes.len())
}

fn sys_lseek(task: &mut Task, fd: i32, offset: i64, whence: i32) -> SysResult {
    Ok(seek(task, &*task.file(fd)?, offset, whence)?)
}

pub fn seek(task: &Task, file: &OpenFile, offset: i64, whence: i32) -> Result<u64, Errno> {
    file.ops().seek(task, file, offset, whence)
}
