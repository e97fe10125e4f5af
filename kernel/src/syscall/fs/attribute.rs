//! Extended attributes.

use hindsight_vmm::UserAddr;
use libc::AT_FDCWD;

use super::NO_FOLLOW;
use super::metadata::change;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::path::{Target, resolve};
use crate::task::Task;
use crate::world::Change;

syscalls! {
    getxattr => get::<Followed>, host(of(&[PATH, Name, Out(Bytes(3))]));
    lgetxattr => get::<Unfollowed>, host(of(&[LINK, Name, Out(Bytes(3))]));
    fgetxattr => get::<Descriptor>, host(of(&[Fd, Name, Out(Bytes(3))]));
    listxattr => list::<Followed>, host(of(&[PATH, Out(Bytes(2))]));
    llistxattr => list::<Unfollowed>, host(of(&[LINK, Out(Bytes(2))]));
    flistxattr => list::<Descriptor>, host(of(&[Fd, Out(Bytes(2))]));
    setxattr => set::<Followed>, host(of(&[PATH, Name, In(Bytes(3))]));
    lsetxattr => set::<Unfollowed>, host(of(&[LINK, Name, In(Bytes(3))]));
    fsetxattr => set::<Descriptor>, host(of(&[Fd, Name, In(Bytes(3))]));
    removexattr => remove::<Followed>, host(of(&[PATH, Name]));
    lremovexattr => remove::<Unfollowed>, host(of(&[LINK, Name]));
    fremovexattr => remove::<Descriptor>, host(of(&[Fd, Name]));
}

const MAX_NAME: usize = 255;
const MAX_VALUE: usize = 1 << 16;

/// One of the three ways in which these calls name a file.
trait Naming {
    type Argument;
    fn target(task: &mut Task, argument: Self::Argument) -> SysResult<Target>;
}

struct Followed;
struct Unfollowed;
struct Descriptor;

impl Naming for Followed {
    type Argument = UserAddr;
    fn target(task: &mut Task, path: UserAddr) -> SysResult<Target> {
        resolve(task, AT_FDCWD, path, 0)
    }
}

impl Naming for Unfollowed {
    type Argument = UserAddr;
    fn target(task: &mut Task, path: UserAddr) -> SysResult<Target> {
        resolve(task, AT_FDCWD, path, NO_FOLLOW)
    }
}

impl Naming for Descriptor {
    type Argument = i32;
    fn target(task: &mut Task, fd: i32) -> SysResult<Target> {
        Ok(Target::of(task.file(fd)?))
    }
}

fn read_name(task: &mut Task, addr: UserAddr) -> SysResult<Vec<u8>> {
    let name = task.read_string(addr, MAX_NAME + 1)?;
    if name.is_empty() || name.len() > MAX_NAME {
        return Err(Errno::ERANGE.into());
    }
    task.kernel.machine.note_text(addr, &name)?;
    Ok(name)
}

fn copy_out(
    task: &mut Task,
    target: &Target,
    name: Option<&[u8]>,
    out: UserAddr,
    room: usize,
) -> SysResult {
    let mut buf = vec![0; room.min(MAX_VALUE)];
    let len = task.model().or(Err(Errno::EOPNOTSUPP))?.attribute(
        task.caller(),
        target.location(),
        name,
        &mut buf,
    )?;
    buf.truncate(len);
    task.write_bytes(out, &buf)?;
    Ok(len as u64)
}

fn get<N: Naming>(
    task: &mut Task,
    file: N::Argument,
    name: UserAddr,
    out: UserAddr,
    room: usize,
) -> SysResult {
    let target = N::target(task, file)?;
    let name = read_name(task, name)?;
    copy_out(task, &target, Some(&name), out, room)
}

fn list<N: Naming>(task: &mut Task, file: N::Argument, out: UserAddr, room: usize) -> SysResult {
    let target = N::target(task, file)?;
    copy_out(task, &target, None, out, room)
}

fn set<N: Naming>(
    task: &mut Task,
    file: N::Argument,
    name: UserAddr,
    value: UserAddr,
    len: usize,
    flags: u32,
) -> SysResult {
    let target = N::target(task, file)?;
    let name = read_name(task, name)?;
    if len > MAX_VALUE {
        return Err(Errno::E2BIG.into());
    }
    let value = task.read_bytes(value, len)?;
    change(task, &target, Change::SetAttribute { name: &name, value: &value, flags })
}

fn remove<N: Naming>(task: &mut Task, file: N::Argument, name: UserAddr) -> SysResult {
    let target = N::target(task, file)?;
    let name = read_name(task, name)?;
    change(task, &target, Change::RemoveAttribute { name: &name })
}
