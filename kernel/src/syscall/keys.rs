//! Linux's keyrings, which only a real process has.

use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;

syscalls! {
    add_key => sys_keys, host(of(&[Name, Name, In(Bytes(3))])), partial("not in a simulation");
    request_key => sys_keys, host(of(&[Name, Name, Name]).waiting(Rarely)), partial("not in a simulation");
    keyctl => sys_keys, host(Host::always(identity::keyctl)), partial("not in a simulation; no cryptography, watches or instantiation");
}

fn sys_keys(_: &mut Task, _: u64, _: u64, _: u64, _: u64, _: u64) -> SysResult {
    Err(Errno::ENOSYS.into())
}
