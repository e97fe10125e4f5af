//! The settings of a machine that are known to stop Hindsight, each with its cure.
//!
//! They only explain a trial that has failed. A setting alone proves nothing, as root is exempt from some.

use std::fs::{self, File};
use std::io::ErrorKind;

use rustix::process::{Resource, getrlimit};

/// Below these, even a small program may not fit.
const FEW_DESCRIPTORS: u64 = 256;
const FEW_TASKS: u64 = 64;

/// What stands in the way of both platforms, given what the failed trials said.
pub fn of_recording(complaints: &str) -> Vec<String> {
    let noexec = setting("vm/memfd_noexec").filter(|_| complaints.contains("memfd_noexec"));
    let mut found = Vec::from_iter(memfd_obstacle(noexec));
    if complaints.contains("ptrace_scope") {
        found.push(memory_obstacle(setting("kernel/yama/ptrace_scope")).to_owned());
    }
    let limits = [
        (Resource::As, u64::MAX, "address space", "-v"),
        (Resource::Data, u64::MAX, "data", "-d"),
        (Resource::Fsize, u64::MAX, "file size", "-f"),
        (Resource::Nofile, FEW_DESCRIPTORS, "open files", "-n"),
        (Resource::Nproc, FEW_TASKS, "processes", "-u"),
    ];
    for (resource, enough, name, option) in limits {
        if let Some(limit) = getrlimit(resource).current.filter(|&limit| limit < enough) {
            found.push(format!("the limit on {name} is {limit}; raise it with `ulimit {option}`"));
        }
    }
    if found.is_empty() && is_filtered() {
        let filter = "a seccomp filter, such as a container's or a service's, may be refusing a \
                      system call; try without it";
        found.push(filter.to_owned());
    }
    found
}

/// What stands in the way of kvm alone.
pub fn of_kvm() -> Option<&'static str> {
    match File::options().read(true).write(true).open("/dev/kvm").err()?.kind() {
        ErrorKind::NotFound => {
            Some("turn virtualisation on, or give the container --device /dev/kvm")
        }
        ErrorKind::PermissionDenied => Some("join the group that owns /dev/kvm"),
        _ => None,
    }
}

fn memfd_obstacle(noexec: Option<u32>) -> Option<String> {
    let cause = "vm.memfd_noexec is 2, so helper processes need TMPDIR or the cache on a file system \
                 that is not mounted noexec; or as root, run `sysctl vm.memfd_noexec=1`, on the host if \
                 this is a container";
    (noexec? >= 2).then(|| cause.to_owned())
}

/// Why `process_vm_readv` is refused: Documentation/admin-guide/LSM/Yama.rst in Linux.
fn memory_obstacle(ptrace_scope: Option<u32>) -> &'static str {
    match ptrace_scope {
        Some(2) => {
            "kernel.yama.ptrace_scope is 2, so Hindsight may not read its own children's memory; as \
             root, run `sysctl kernel.yama.ptrace_scope=1`, or give it CAP_SYS_PTRACE"
        }
        Some(3..) => {
            "kernel.yama.ptrace_scope is 3, so Hindsight may not read its own children's memory; set \
             it to 1 in /etc/sysctl.d, and reboot"
        }
        _ => {
            "a seccomp filter or a security module refuses process_vm_readv and process_vm_writev; \
             allow them, which in Docker is `--cap-add SYS_PTRACE`"
        }
    }
}

fn setting(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/proc/sys/{name}")).ok()?.trim().parse().ok()
}

fn is_filtered() -> bool {
    fs::read_to_string("/proc/self/status").is_ok_and(|status| status.contains("Seccomp:\t2"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_setting_has_its_own_cure() {
        assert!(memory_obstacle(Some(2)).contains("sysctl kernel.yama.ptrace_scope=1"));
        assert!(memory_obstacle(Some(3)).contains("reboot"));
        assert!([None, Some(1)].map(memory_obstacle).iter().all(|it| it.contains("seccomp")));
        assert_eq!(
            [None, Some(1), Some(2)].map(|it| memfd_obstacle(it).is_some()),
            [false, false, true]
        );
    }
}
