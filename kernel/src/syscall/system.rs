//! What the machine says about itself, and entropy.

use hindsight_vmm::UserAddr;

use super::io::read::fault::writable_len;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;

syscalls! {
    uname => sys_uname, host(of(&[Out(Fixed(390))]));
    sysinfo => sys_sysinfo, host(of(&[Out(Fixed(112))]));
    getrandom => sys_getrandom, host(of(&[Out(Bytes(1))]));
    get_mempolicy => sys_numa, partial("fails with ENOSYS, as without NUMA");
    set_mempolicy => sys_numa, partial("fails with ENOSYS, as without NUMA");
    mbind => sys_numa, partial("fails with ENOSYS, as without NUMA");
    move_pages => sys_numa, partial("fails with ENOSYS, as without NUMA");
    perf_event_open => sys_perf_event_open, partial("fails with EACCES, as where counters are forbidden");
    io_uring_setup => sys_io_uring_setup, partial("fails with ENOSYS, and libraries fall back");
}

/// The most that one call of `getrandom` gives.
const MOST_RANDOM_BYTES: usize = (32 << 20) - 1;

fn sys_uname(task: &mut Task, out: UserAddr) -> SysResult {
    task.write_bytes(out, &task.kernel.world.uname())?;
    Ok(0)
}

fn sys_sysinfo(task: &mut Task, out: UserAddr) -> SysResult {
    task.write_bytes(out, &task.kernel.world.sysinfo())?;
    Ok(0)
}

fn sys_getrandom(task: &mut Task, out: UserAddr, len: usize, flags: u32) -> SysResult {
    const EXCLUSIVE: u32 = libc::GRND_RANDOM | libc::GRND_INSECURE;
    if flags & !(EXCLUSIVE | libc::GRND_NONBLOCK) != 0 || flags & EXCLUSIVE == EXCLUSIVE {
        return Err(Errno::EINVAL.into());
    }
    let writable = writable_len(task, out, len.min(MOST_RANDOM_BYTES))?;
    if writable == 0 && len != 0 {
        return Err(Errno::EFAULT.into());
    }
    let mut bytes = vec![0; writable];
    match len == 8 && is_variable_of_libc(task, out) {
        true => task.world().fill_hardening_key(&mut bytes),
        false => task.world().fill_random(&mut bytes),
    }
    task.write_bytes(out, &bytes)?;
    Ok(writable as u64)
}

/// `malloc` keeps its key in the library's last pages, or in the zeros that follow them.
fn is_variable_of_libc(task: &Task, addr: UserAddr) -> bool {
    let name = || {
        let (regions, machine) = (task.regions().ok()?, &task.kernel.machine);
        let region = regions.find(addr)?;
        let before = || regions.find(UserAddr(region.range.start.0.checked_sub(1)?))?.object();
        let object = machine.object(region.object().or_else(before)?.0).ok()?;
        object.name.rsplit(|&byte| byte == b'/').next()
    };
    name().is_some_and(|name| name.starts_with(b"libc.so"))
}

fn sys_numa(_: &mut Task, _: u64, _: u64, _: u64, _: u64, _: u64) -> SysResult {
    Err(Errno::ENOSYS.into())
}

fn sys_perf_event_open(_: &mut Task, _: u64, _: u64, _: u64, _: u64, _: u64) -> SysResult {
    Err(Errno::EACCES.into())
}

fn sys_io_uring_setup(_: &mut Task, _entries: u32, _parameters: UserAddr) -> SysResult {
    Err(Errno::ENOSYS.into())
}
