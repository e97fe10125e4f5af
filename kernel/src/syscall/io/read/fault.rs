//! Reads into guest memory that ends before the length that was asked for.
//!
//! Linux finds a bad page only when it has a byte to store there. So such a read may still wait, meet
//! the end of the file or fail for another reason, and each kind of file has its own rule for what
//! becomes of the bytes. The rules are here, over either world.

use hindsight_vmm::{Access, AddrRange, Backing, PAGE_SIZE, UserAddr};

use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::file::buffers::{Buffers, Scratch};
use crate::task::Task;
use crate::world::{ErrnoResult, Kind, Transfer};

const PAGE_LEN: usize = 4096;
/// No one buffer in the queue of a stream socket is longer.
const LONGEST_SEGMENT: usize = 1 << 16;
/// No inotify event, and no count of an eventfd or a timerfd, is longer.
const LONGEST_RECORD: usize = 16 + 256;

/// The length of the next step of a read, and how much of that can be stored.
#[derive(Clone, Copy)]
pub struct Room {
    pub wanted: usize,
    pub writable: usize,
}

impl Room {
    pub fn of(task: &mut Task, file: &OpenFile, buffers: &Buffers) -> SysResult<Self> {
        let wanted = buffers.remaining().min(file.read_chunk_len(buffers.remaining()));
        for (addr, range) in buffers.pieces(wanted) {
            let len = writable_len(task, addr, range.len())?;
            if len < range.len() {
                return Ok(Self { wanted, writable: range.start + len });
            }
        }
        Ok(Self { wanted, writable: wanted })
    }

    pub fn is_whole(self) -> bool {
        self.writable == self.wanted
    }
}

/// How many of the `len` bytes from `addr` can be stored. A page past the end of its file cannot be,
/// whatever its protection.
pub fn writable_len(task: &mut Task, addr: UserAddr, len: usize) -> SysResult<usize> {
    let mut end = addr.0 + task.accessible(addr, len as u64, Access::Write)?;
    let regions = task.regions()?.within(AddrRange::new(addr.0, end));
    let of_files: Vec<_> = regions.filter(|region| region.backing != Backing::Anonymous).collect();
    let mut exists = |at| task.kernel.machine.read(task.space, UserAddr(at), &mut [0]);
    for AddrRange { start, end: limit } in of_files.into_iter().map(|region| region.range) {
        if exists(limit.0 - 1)? == 0 {
            end = start.0;
            while end < limit.0 && exists(end)? != 0 {
                end = (end + 1).next_multiple_of(PAGE_SIZE).min(limit.0);
            }
            break;
        }
    }
    Ok(usize::try_from(end - addr.0).unwrap_or(len))
}

/// Takes from `file` what Linux would store in a `room` that is not whole. `read` reads the file at an
/// offset, or else at its position.
pub(super) fn read_short(
    task: &mut Task,
    file: &OpenFile,
    offset: Option<i64>,
    room: Room,
    read: impl Fn(&mut Task, Option<i64>, &mut [u8]) -> ErrnoResult<usize>,
) -> ErrnoResult<Scratch> {
    let take = |task: &mut Task, offset, len| {
        let mut bytes = Scratch::new(len);
        read(task, offset, &mut bytes).map(|len| {
            bytes.truncate(len);
            bytes
        })
    };
    let has_position = file.kind().is_always_ready() || file.is_memory_device() || offset.is_some();
    let bytes = match file.kind() {
        _ if has_position && room.writable == 0 => {
            // A read at an offset leaves the position alone.
            let offset = offset.map_or_else(|| position(task, file), Ok)?;
            take(task, Some(offset), room.wanted.min(PAGE_LEN))?
        }
        _ if has_position => take(task, offset, room.writable)?,
        Kind::Pipe => return read_pipe(task, file, room),
        Kind::Socket => take(task, None, socket_read_len(task, file, room, 0)?)?,
        Kind::Anonymous => {
            // Records come whole, and the first that faults is the last to be taken.
            let lens = room.writable + 1..=room.wanted.min(room.writable + LONGEST_RECORD);
            let mut attempts = lens.map(|len| take(task, None, len));
            attempts.find(|it| !matches!(it, Err(Errno::EINVAL))).ok_or(Errno::EINVAL)??
        }
        _ => take(task, None, room.writable.max(1))?,
    };
    if bytes.len() <= room.writable { Ok(bytes) } else { Err(Errno::EFAULT) }
}

fn position(task: &Task, file: &OpenFile) -> ErrnoResult<i64> {
    super::seek(task, file, 0, libc::SEEK_CUR).map(u64::cast_signed).or(Err(Errno::EFAULT))
}

/// A pipe gives up only those of its buffers that fit whole, and keeps the rest.
fn read_pipe(task: &Task, pipe: &OpenFile, room: Room) -> ErrnoResult<Scratch> {
    // `tee` into a pipe with one slot copies the first buffer, and so tells its length.
    let world = task.world();
    let [reader, writer] = world.create_pipe(task.caller(), 0)?.map(|end| task.own(end));
    world.file_control(task.caller(), writer.handle(), libc::F_SETPIPE_SZ, 1)?;
    let (mut bytes, mut done) = (Scratch::new(room.wanted), 0);
    loop {
        let most = room.wanted - done;
        match world.transfer(Transfer::Tee, pipe.end(None), writer.end(None), most) {
            Ok(len) if len != 0 && done + len <= room.writable => {
                let part = &mut bytes[done..done + len];
                let taken = world.read(reader.end(None), part, 0);
                match taken.and_then(|_| world.read(pipe.end(None), part, 0)) {
                    Ok(len) => done += len,
                    Err(errno) if done == 0 => return Err(errno),
                    Err(_) => break,
                }
            }
            Ok(1..) if done == 0 => return Err(Errno::EFAULT),
            Err(errno) if done == 0 => return Err(errno),
            _ => break,
        }
    }
    bytes.truncate(done);
    Ok(bytes)
}

/// How much to ask of a socket with these `flags` of `recv`. A stream keeps what cannot be stored. A
/// datagram is taken all the same, and so lost.
pub fn socket_read_len(
    task: &Task,
    socket: &OpenFile,
    room: Room,
    flags: i32,
) -> ErrnoResult<usize> {
    if room.is_whole() || !socket.is_stream_socket() {
        return Ok(room.wanted);
    }
    if room.writable >= LONGEST_SEGMENT {
        return Ok(room.writable);
    }
    let mut ahead = Scratch::new(room.writable + 1);
    let peeked = task.world().receive(socket.handle(), &mut ahead, 0, flags | libc::MSG_PEEK)?;
    if peeked.len <= room.writable { Ok(peeked.len.max(1)) } else { Err(Errno::EFAULT) }
}
