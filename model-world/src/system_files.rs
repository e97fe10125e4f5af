//! `/dev`, `/proc`, `/sys`, and the files of `/etc` that name the machine and its neighbours.

use std::collections::BTreeMap;
use std::rc::Rc;

use hindsight_kernel::Errno;
use hindsight_kernel::world::{ErrnoResult, FileId, Node};

use super::ModelWorld;
use super::clock::{START_OF_RUN, UPTIME};
use super::files::{DEV, DISK, HOST_FILE_TIME, Inode, PROC, SYS, Tree};
use super::machine::{CPUS, FREE_BYTES, GIGAHERTZ, MEMORY_BYTES, RELEASE, VERSION};

pub type Generator = fn(&ModelWorld) -> String;

const ROOT: (u32, u32) = (0, 0);

const DEVICES: [(&str, u32, u32); 7] = [
    ("null", 1, 3),
    ("zero", 1, 5),
    ("full", 1, 7),
    ("random", 1, 8),
    ("urandom", 1, 9),
    ("tty", 5, 0),
    ("ptmx", 5, 2),
];

const LINKS: [(&str, &str); 7] = [
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
    ("proc/mounts", "self/mounts"),
    ("proc/net", "self/net"),
    ("proc/self/root", "/"),
];

const MOUNTS: [(&str, &str, u64); 4] =
    [("/", "ext4", DISK), ("/dev", "tmpfs", DEV), ("/proc", "proc", PROC), ("/sys", "sysfs", SYS)];

const FIXED: [(&str, &str); 30] = [
    ("etc/resolv.conf", "nameserver 127.0.0.1\n"),
    ("proc/cmdline", "\n"),
    ("proc/filesystems", "nodev\tsysfs\nnodev\ttmpfs\nnodev\tproc\n\text4\n"),
    ("proc/loadavg", "0.00 0.00 0.00 1/1 1000\n"),
    ("proc/self/cgroup", "0::/\n"),
    ("proc/self/coredump_filter", "00000033\n"),
    ("proc/self/cpuset", "/\n"),
    ("proc/self/gid_map", "         0          0 4294967295\n"),
    ("proc/self/loginuid", "4294967295"),
    ("proc/self/mountstats", ""),
    ("proc/self/oom_adj", "0\n"),
    ("proc/self/oom_score", "0\n"),
    ("proc/self/oom_score_adj", "0\n"),
    ("proc/self/setgroups", "allow\n"),
    ("proc/self/uid_map", "         0          0 4294967295\n"),
    ("proc/self/net/if_inet6", "00000000000000000000000000000001 01 80 10 80       lo\n"),
    ("proc/sys/fs/file-max", "1048576\n"),
    ("proc/sys/fs/pipe-max-size", "1048576\n"),
    ("proc/sys/kernel/cap_last_cap", "40\n"),
    ("proc/sys/kernel/ngroups_max", "65536\n"),
    ("proc/sys/kernel/ostype", "Linux\n"),
    ("proc/sys/kernel/pid_max", "4194304\n"),
    ("proc/sys/kernel/random/boot_id", "48696e64-7369-4768-b400-000000000001\n"),
    ("proc/sys/net/core/somaxconn", "4096\n"),
    ("proc/sys/net/ipv4/ip_local_port_range", "32768\t60999\n"),
    ("proc/sys/vm/max_map_count", "65530\n"),
    ("proc/sys/vm/overcommit_memory", "0\n"),
    ("proc/sysvipc/msg", ""),
    ("proc/sysvipc/sem", ""),
    ("proc/sysvipc/shm", ""),
];

const GENERATED: [(&str, Generator); 16] = [
    ("etc/hostname", host_name),
    ("etc/hosts", hosts),
    ("proc/cpuinfo", processors),
    ("proc/meminfo", memory),
    ("proc/self/mountinfo", mount_info),
    ("proc/self/mounts", mounts),
    ("proc/self/net/dev", traffic),
    ("proc/stat", statistics),
    ("proc/sys/kernel/hostname", host_name),
    ("proc/sys/kernel/osrelease", |_| format!("{RELEASE}\n")),
    ("proc/sys/kernel/random/uuid", uuid),
    ("proc/uptime", |world| format!("{:.2} 0.00\n", world.clock.now().as_secs_f64())),
    ("proc/version", |_| format!("Linux version {RELEASE} {VERSION}\n")),
    ("sys/devices/system/cpu/online", processor_range),
    ("sys/devices/system/cpu/possible", processor_range),
    ("sys/devices/system/cpu/present", processor_range),
];

/// Makes the directories on the way, and gives the last with the name in it.
fn parent_of<'a>(tree: &Tree, path: &'a str) -> ErrnoResult<(Rc<Inode>, &'a str)> {
    let (directories, name) = path.rsplit_once('/').ok_or(Errno::EINVAL)?;
    let mut here = Rc::clone(&tree.root);
    for name in directories.split('/') {
        here = match tree.entry(&here, name.as_bytes())? {
            Some(known) if known.is_directory() => known,
            _ => add(tree, &here, name, here.id().device, libc::S_IFDIR | 0o755),
        };
    }
    Ok((here, name))
}

fn add(tree: &Tree, parent: &Rc<Inode>, name: &str, device: u64, mode: u32) -> Rc<Inode> {
    let inode = tree.new_inode(ROOT, device, mode);
    inode.status.borrow_mut().modified = HOST_FILE_TIME;
    parent.plant(name.as_bytes(), &inode);
    inode
}

fn add_at(tree: &Tree, path: &str, mode: u32) -> ErrnoResult<Rc<Inode>> {
    let (parent, name) = parent_of(tree, path)?;
    Ok(add(tree, &parent, name, parent.id().device, mode))
}

/// Puts them over the host's. Gives those whose text is made whenever they are opened.
pub fn plant(world: &ModelWorld) -> ErrnoResult<BTreeMap<FileId, Generator>> {
    let (tree, mut generated) = (&world.tree, BTreeMap::new());
    for (path, _, device) in &MOUNTS[1..] {
        add(tree, &tree.root, &path[1..], *device, libc::S_IFDIR | 0o755);
    }
    for (name, major, minor) in DEVICES {
        let device = add_at(tree, &format!("dev/{name}"), libc::S_IFCHR | 0o666)?;
        device.status.borrow_mut().special_device = libc::makedev(major, minor);
    }
    add_at(tree, "dev/shm", libc::S_IFDIR | 0o1777)?;
    add_at(tree, "dev/antithesis", libc::S_IFDIR | 0o777)?;
    let processors = (0..CPUS).map(|cpu| format!("sys/devices/system/cpu/cpu{cpu}"));
    for path in ["dev/pts", "proc/self/attr", "proc/self/ns"]
        .map(String::from)
        .into_iter()
        .chain(processors)
    {
        add_at(tree, &path, libc::S_IFDIR | 0o755)?;
    }
    // The kernel has the real ones, and looks there once it finds that a path ends in a link.
    let descriptors = add_at(tree, "proc/self/fd", libc::S_IFDIR | 0o755)?;
    descriptors.directory()?.borrow_mut().wildcard =
        Some(tree.new_symlink(ROOT, PROC, b"/dev/null"));
    let links = LINKS.map(|(path, target)| (path, target.as_bytes()));
    for (path, target) in links.into_iter().chain([("proc/self/cwd", &world.directory[..])]) {
        let (parent, name) = parent_of(tree, path)?;
        parent.plant(name.as_bytes(), &tree.new_symlink(ROOT, parent.id().device, target));
    }
    let fixed = FIXED.map(|(path, text)| (path, text.to_owned(), None));
    let made = GENERATED.map(|(path, generator)| (path, generator(world), Some(generator)));
    for (path, text, generator) in fixed.into_iter().chain(made) {
        let file = add_at(tree, path, libc::S_IFREG | 0o644)?;
        file.data()?.borrow_mut().write(0, text.as_bytes())?;
        // Guests may add to this one.
        generated.extend(generator.filter(|_| path != "etc/hosts").map(|it| (file.id(), it)));
    }
    Ok(generated)
}

fn host_name(world: &ModelWorld) -> String {
    format!("{}\n", world.host_name())
}

fn hosts(world: &ModelWorld) -> String {
    let nodes = (0..u8::MAX).map(Node).zip(&world.host_names);
    let nodes: String = nodes.map(|(node, name)| format!("{} {name}\n", node.address())).collect();
    format!("127.0.0.1 localhost\n::1 ip6-localhost ip6-loopback\n{nodes}")
}

fn processor_range(_: &ModelWorld) -> String {
    format!("0-{}\n", CPUS - 1)
}

/// The flags are those of x86-64-v2, which every virtual CPU has.
fn processors(_: &ModelWorld) -> String {
    let describe = |cpu| {
        format!(
            "processor\t: {cpu}\nvendor_id\t: Hindsight\ncpu family\t: 6\nmodel\t\t: 0\n\
             model name\t: Hindsight virtual CPU\ncpu MHz\t\t: {GIGAHERTZ}000.000\nphysical id\t: 0\n\
             siblings\t: {CPUS}\ncore id\t\t: {cpu}\ncpu cores\t: {CPUS}\n\
             flags\t\t: fpu tsc cx8 cmov mmx fxsr sse sse2 syscall lm pni ssse3 cx16 sse4_1 sse4_2 \
             popcnt lahf_lm\n\n"
        )
    };
    (0..CPUS).map(describe).collect()
}

fn memory(_: &ModelWorld) -> String {
    let sizes =
        [("MemTotal:", MEMORY_BYTES), ("MemFree:", FREE_BYTES), ("MemAvailable:", FREE_BYTES)];
    let zeros =
        ["Buffers:", "Cached:", "Active:", "Inactive:", "SwapTotal:", "SwapFree:", "Shmem:"];
    let rows = sizes.into_iter().chain(zeros.map(|name| (name, 0)));
    rows.map(|(name, bytes)| format!("{name:16}{:8} kB\n", bytes / 1024)).collect()
}

fn mounts(_: &ModelWorld) -> String {
    MOUNTS.map(|(path, kind, _)| format!("{kind} {path} {kind} rw 0 0\n")).concat()
}

fn mount_info(_: &ModelWorld) -> String {
    let describe = |(path, kind, device)| {
        let (major, minor) = (libc::major(device), libc::minor(device));
        format!("{device} {DISK} {major}:{minor} / {path} rw - {kind} {kind} rw\n")
    };
    MOUNTS.map(describe).concat()
}

fn statistics(world: &ModelWorld) -> String {
    let idle = hindsight_kernel::clock_ticks(world.clock.now());
    let row = |name: String, idle: u64| format!("cpu{name} 0 0 0 {idle} 0 0 0 0 0 0\n");
    let each: String = (0..CPUS).map(|cpu| row(cpu.to_string(), idle)).collect();
    let (all, boot) =
        (row(" ".into(), idle.saturating_mul(CPUS)), (START_OF_RUN - UPTIME).as_secs());
    format!(
        "{all}{each}intr 0\nctxt 0\nbtime {boot}\nprocesses 1\nprocs_running 1\nprocs_blocked 0\n"
    )
}

/// Nothing is counted.
fn traffic(_: &ModelWorld) -> String {
    let rows = ["lo", "eth0"].map(|name| format!("{name:>6}:{}\n", " 0".repeat(16))).concat();
    format!(
        "Inter-|   Receive |  Transmit\n face |bytes packets errs drop fifo frame compressed \
         multicast|bytes packets errs drop fifo colls carrier compressed\n{rows}"
    )
}

fn uuid(world: &ModelWorld) -> String {
    let hex = format!("{:032x}", world.entropy.borrow_mut().u128(..));
    format!("{}-{}-4{}-a{}-{}\n", &hex[..8], &hex[8..12], &hex[13..16], &hex[17..20], &hex[20..])
}
