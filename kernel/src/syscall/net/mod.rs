//! Sockets.

mod address;
pub mod connection;
pub mod control;
pub mod option;
pub mod receive;
pub mod send;

use std::rc::Rc;

use hindsight_vmm::UserAddr;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::OpenFile;
use crate::file::buffers::{Buffers, MAX_VECTORS};
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{ErrnoResult, Kind};

/// Linux's `struct msghdr`.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    address: u64,
    address_len: i32,
    padding: u32,
    vectors: u64,
    vector_count: usize,
    control: u64,
    control_len: usize,
    flags: i32,
    tail_padding: u32,
}

/// Linux's `struct mmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct BatchEntry {
    header: Header,
    len: u32,
    padding: u32,
}

impl Header {
    fn buffers(&self, task: &mut Task) -> SysResult<Buffers> {
        if self.vector_count > MAX_VECTORS {
            return Err(Errno::EMSGSIZE.into());
        }
        Buffers::from_vectors(task, UserPtr::new(UserAddr(self.vectors)), self.vector_count)
    }
}

impl BatchEntry {
    fn store_len(task: &mut Task, entry: UserPtr<Self>, len: u64) -> SysResult<()> {
        let len = u32::try_from(len).unwrap_or(u32::MAX);
        task.write(field(entry.addr(), std::mem::offset_of!(Self, len))?, &len)
    }
}

/// The field at `offset` in the structure at `base`.
fn field<T>(base: UserAddr, offset: usize) -> ErrnoResult<UserPtr<T>> {
    base.checked_add(offset as u64).map(UserPtr::new).ok_or(Errno::EFAULT)
}

fn socket_of(task: &Task, fd: i32) -> ErrnoResult<Rc<OpenFile>> {
    Some(task.file(fd)?).filter(|file| file.kind() == Kind::Socket).ok_or(Errno::ENOTSOCK)
}
