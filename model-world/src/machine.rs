//! The machine that every run has, whatever the host is.

use std::time::Duration;

use hindsight_kernel::world::{
    ALL_CAPABILITIES, Capabilities, Credentials, Ids, Inherited, Limit, User,
};
use hindsight_vmm::Pid;
use zerocopy::IntoBytes;

use super::files::{DEV, DISK_PAGES, NAMELESS, PROC, SYS};
use crate::convert::fill;

pub const FIRST_PID: Pid = Pid(1000);
/// More than one, or many runtimes would start no threads.
pub const CPUS: u64 = 4;
pub const GIGAHERTZ: u128 = 2;
pub const MEMORY_BYTES: u64 = 16 << 30;
pub const FREE_BYTES: u64 = 12 << 30;
pub const RELEASE: &str = "6.1.0";
pub const VERSION: &str = "#1 SMP Hindsight";

pub fn inherited(user: &User) -> Inherited {
    let ids = |id| Ids { real: id, effective: id, saved: id, fs: id };
    let held = if user.uid == 0 { ALL_CAPABILITIES } else { 0 };
    let mut limits = [Limit { soft: u64::MAX, hard: u64::MAX }; 16];
    for (resource, soft, hard) in [
        (libc::RLIMIT_STACK, 8 << 20, u64::MAX),
        (libc::RLIMIT_CORE, 0, u64::MAX),
        (libc::RLIMIT_NPROC, 4096, 4096),
        (libc::RLIMIT_NOFILE, 1024, 1 << 16),
        (libc::RLIMIT_MEMLOCK, 8 << 20, 8 << 20),
        (libc::RLIMIT_SIGPENDING, 1 << 16, 1 << 16),
        (libc::RLIMIT_MSGQUEUE, 819_200, 819_200),
        (libc::RLIMIT_NICE, 0, 0),
        (libc::RLIMIT_RTPRIO, 0, 0),
    ] {
        limits[resource as usize] = Limit { soft, hard };
    }
    let shell = Pid(FIRST_PID.0 - 1);
    Inherited {
        pid: FIRST_PID,
        parent: shell,
        group: FIRST_PID,
        session: shell,
        pid_max: FIRST_PID.0,
        credentials: Credentials {
            uid: ids(user.uid),
            gid: ids(user.gid),
            groups: user.groups.clone(),
            capabilities: Capabilities { effective: held, permitted: held, inheritable: 0 },
        },
        limits,
        umask: 0o022,
        ignored_signals: 0,
        blocked_signals: 0,
        nice: 0,
        cpus: ((1u64 << CPUS) - 1).to_le_bytes().to_vec(),
    }
}

pub fn uname(host_name: &str) -> [u8; 390] {
    let mut name = [0; 390];
    let fields = ["Linux", host_name, RELEASE, VERSION, "x86_64", "(none)"];
    for (room, field) in name.chunks_mut(65).zip(fields) {
        fill(&mut room[..64], field.as_bytes());
    }
    name
}

pub fn sysinfo(uptime: Duration) -> [u8; 112] {
    let (processes, unit) = (1, 1);
    let words =
        [uptime.as_secs(), 0, 0, 0, MEMORY_BYTES, FREE_BYTES, 0, 0, 0, 0, processes, 0, 0, unit];
    zerocopy::transmute!(words)
}

pub fn statfs(device: u64, used_pages: u64) -> [u8; 120] {
    const FILES: u64 = 1 << 24;
    const VALID_FLAGS: u64 = 0x20;
    let magic = match device {
        PROC => libc::PROC_SUPER_MAGIC,
        SYS => libc::SYSFS_MAGIC,
        DEV | NAMELESS => libc::TMPFS_MAGIC,
        _ => libc::EXT4_SUPER_MAGIC,
    };
    let (magic, free) = (magic.cast_unsigned(), DISK_PAGES.saturating_sub(used_pages));
    let words = [magic, 4096, DISK_PAGES, free, free, FILES, FILES, device, 255, 4096, VALID_FLAGS];
    let mut statfs = [0; 120];
    fill(&mut statfs, words.as_bytes());
    statfs
}
