//! Moves bytes through the host's descriptors without ever waiting for another party.

use std::os::fd::AsRawFd;
use std::ptr;

use rustix::fs::{Mode, OFlags};
use rustix::net::SendFlags;

use super::file_system;
use super::raw::{self, syscall};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{End, ErrnoResult, Handle, Kind, Location, Transfer};

const NOWAIT: u32 = libc::RWF_NOWAIT.cast_unsigned();

/// A signal for the guest has cut a host call short. The guest's call then waits, and meets it.
fn interrupted_as_blocked<T>(result: ErrnoResult<T>) -> ErrnoResult<T> {
    result.map_err(|error| if error == Errno::EINTR { Errno::EAGAIN } else { error })
}

/// The file's kind, if a call on it may wait. Its status flags are the guest's, so it is polled first.
fn waiting_kind(end: End) -> Option<Kind> {
    let may_wait = end.offset.is_none() && !end.is_always_ready;
    let kind = may_wait.then(|| file_system::stat(Location::of(end.handle)))?.ok()?.kind();
    (!kind.is_always_ready()).then_some(kind)
}

/// Whether waiting for `events` makes sense: a call in the wrong direction fails at once.
fn must_wait(end: End, events: i16) -> bool {
    let wrong_mode = if events == libc::POLLIN { libc::O_WRONLY } else { libc::O_RDONLY };
    !raw::is_ready(end.handle, events)
        && raw::status_flags(end.handle).is_ok_and(|flags| flags & libc::O_ACCMODE != wrong_mode)
}

pub fn read(from: End, buf: &mut [u8], flags: u32) -> ErrnoResult<usize> {
    if waiting_kind(from).is_some() && !buf.is_empty() && must_wait(from, libc::POLLIN) {
        return Err(Errno::EAGAIN);
    }
    let (handle, start, len) = (from.handle, buf.as_mut_ptr(), buf.len());
    let vector = libc::iovec { iov_base: start.cast(), iov_len: len };
    // SAFETY: each call writes at most `len` bytes at `start`.
    interrupted_as_blocked(unsafe {
        match (from.offset, flags) {
            (None, 0) => syscall!(SYS_read, handle, start, len),
            (Some(offset), 0) => syscall!(SYS_pread64, handle, start, len, offset),
            (offset, _) => {
                syscall!(SYS_preadv2, handle, &raw const vector, 1, offset.unwrap_or(-1), 0, flags)
            }
        }
    })
}

pub fn write(to: End, bytes: &[u8], flags: u32) -> ErrnoResult<usize> {
    let Some(kind) = waiting_kind(to).filter(|_| !bytes.is_empty()) else {
        return write_now(to, bytes, flags);
    };
    match write_now(to, bytes, flags | NOWAIT) {
        Err(Errno::EOPNOTSUPP) => {}
        result => return result,
    }
    if must_wait(to, libc::POLLOUT) {
        return Err(Errno::EAGAIN);
    }
    // Such a device may take each write as one record, as a tape does.
    if kind == Kind::CharacterDevice && !rustix::termios::isatty(raw::fd(&to.handle)) {
        return write_now(to, bytes, flags);
    }
    // The reader of the recorder's own streams is outside, and soon makes more room.
    if kind == Kind::CharacterDevice && to.handle.0 > 2 {
        return write_passed_device(to, bytes, flags);
    }
    if kind == Kind::Socket {
        // Unlike a shorter write, this keeps a datagram whole.
        let sent = rustix::net::send(raw::fd(&to.handle), bytes, SendFlags::DONTWAIT);
        return interrupted_as_blocked(raw::answer(sent));
    }
    // A pipe that polls as writable has room for this much.
    write_now(to, &bytes[..bytes.len().min(libc::PIPE_BUF)], flags)
}

/// The reader of a pseudo-terminal may be a guest, which cannot make room
/// while the recorder waits. So a slave is written through a description that does not block, and
/// a master, which cannot be opened again, gets no more than one that polls as writable must take.
fn write_passed_device(to: End, bytes: &[u8], flags: u32) -> ErrnoResult<usize> {
    const SLAVE_MAJOR: u32 = 136;
    const SMALLEST_BUFFER: usize = 256;
    let device = raw::answer(rustix::fs::fstat(raw::fd(&to.handle)))?.st_rdev;
    let own_flags = OFlags::WRONLY | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
    if libc::major(device) == SLAVE_MAJOR
        && raw::status_flags(to.handle)? & libc::O_ACCMODE != libc::O_RDONLY
        && let Ok(own) = rustix::fs::open(raw::link_to(to.handle), own_flags, Mode::empty())
    {
        return write_now(End { handle: Handle(own.as_raw_fd()), ..to }, bytes, flags);
    }
    let is_master = device == libc::makedev(5, 2);
    let most = if is_master { SMALLEST_BUFFER } else { libc::PIPE_BUF };
    write_now(to, &bytes[..bytes.len().min(most)], flags)
}

fn write_now(to: End, bytes: &[u8], flags: u32) -> ErrnoResult<usize> {
    let (handle, start, len) = (to.handle, bytes.as_ptr(), bytes.len());
    let vector = libc::iovec { iov_base: start.cast_mut().cast(), iov_len: len };
    // SAFETY: each call reads at most `len` bytes at `start`.
    interrupted_as_blocked(unsafe {
        match (to.offset, flags) {
            (None, 0) => syscall!(SYS_write, handle, start, len),
            (Some(offset), 0) => syscall!(SYS_pwrite64, handle, start, len, offset),
            (offset, _) => {
                syscall!(SYS_pwritev2, handle, &raw const vector, 1, offset.unwrap_or(-1), 0, flags)
            }
        }
    })
}

pub fn transfer(how: Transfer, from: End, to: End, mut len: usize) -> ErrnoResult<usize> {
    if how != Transfer::CopyRange && len != 0 {
        let (source, sink) = (waiting_kind(from), waiting_kind(to));
        if (source.is_some() && must_wait(from, libc::POLLIN))
            || (sink.is_some() && must_wait(to, libc::POLLOUT))
        {
            return Err(Errno::EAGAIN);
        }
        if sink.is_some_and(|kind| kind != Kind::Pipe) {
            len = len.min(libc::PIPE_BUF);
        }
    }
    let (mut from_offset, mut to_offset) = (from.offset, to.offset);
    let from_offset = from_offset.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
    let to_offset = to_offset.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
    let (from, to, flags) = (from.handle, to.handle, libc::SPLICE_F_NONBLOCK);
    // SAFETY: the only pointers are the two offsets, each null or live.
    interrupted_as_blocked(unsafe {
        match how {
            Transfer::SendFile => syscall!(SYS_sendfile, to, from, from_offset, len),
            Transfer::CopyRange => {
                syscall!(SYS_copy_file_range, from, from_offset, to, to_offset, len, 0)
            }
            Transfer::Splice => syscall!(SYS_splice, from, from_offset, to, to_offset, len, flags),
            Transfer::Tee => syscall!(SYS_tee, from, to, len, flags),
        }
    })
}
