//! Mounts and host names, which only a real process can change.

use crate::errno::Errno;
use crate::error::SysResult;
use crate::task::Task;

syscalls! {
    mount => sys_refused, host(Host::always(namespaces::mount)), partial("not in a simulation; a new /proc is the recorder's, and ignores its options");
    umount2 => sys_refused, host(Host::always(namespaces::unmount)), partial("not in a simulation");
    pivot_root => sys_refused, host(Host::always(namespaces::pivot_root)), partial("not in a simulation");
    open_tree => sys_refused, host(of(&[Dir, Path(ByDefault(2))]).giving(Descriptor).or(namespaces::on_real_proc)), partial("not in a simulation");
    move_mount => sys_refused, host(of(&[Dir, LINK, Dir, LINK]).or(namespaces::on_real_proc)), partial("not in a simulation");
    mount_setattr => sys_refused, host(of(&[Dir, Path(ByDefault(2)), Value, In(Bytes(4))])), partial("not in a simulation");
    fsopen => sys_refused, host(of(&[Name]).giving(Descriptor)), partial("not in a simulation");
    fspick => sys_refused, host(of(&[Dir, PATH]).giving(Descriptor)), partial("not in a simulation");
    fsconfig => sys_refused, host(Host::always(namespaces::fsconfig)), partial("not in a simulation");
    fsmount => sys_refused, host(of(&[Fd]).giving(Descriptor)), partial("not in a simulation");
    sethostname => sys_refused, host(of(&[In(Items(1, 1))])), partial("not in a simulation");
    setdomainname => sys_refused, host(of(&[In(Items(1, 1))])), partial("not in a simulation");
}

fn sys_refused(_: &mut Task, _: u64, _: u64, _: u64, _: u64, _: u64) -> SysResult {
    Err(Errno::EPERM.into())
}
