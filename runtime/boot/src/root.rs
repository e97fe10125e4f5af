//! The machine that the program finds: the host's files under a layer in memory, and Linux's own file systems.

use core::ffi::CStr;

use crate::linux::{self, Doing, Failure, Fd, O_RDONLY, mount};
use crate::strings::Text;

const MS_RDONLY: usize = 1;
const MS_BIND: usize = 1 << 12;
const MS_MOVE: usize = 1 << 13;

/// Kinds, places and options. A kernel may lack some.
const FILE_SYSTEMS: [(&CStr, &CStr, &CStr); 7] = [
    (c"proc", c"/proc", c""),
    (c"sysfs", c"/sys", c""),
    (c"cgroup2", c"/sys/fs/cgroup", c""),
    (c"devtmpfs", c"/dev", c""),
    (c"devpts", c"/dev/pts", c"ptmxmode=666"),
    (c"tmpfs", c"/dev/shm", c""),
    (c"mqueue", c"/dev/mqueue", c""),
];

const LINKS: [(&CStr, &CStr); 4] = [
    (c"/proc/self/fd", c"/dev/fd"),
    (c"/proc/self/fd/0", c"/dev/stdin"),
    (c"/proc/self/fd/1", c"/dev/stdout"),
    (c"/proc/self/fd/2", c"/dev/stderr"),
];

/// Opening one loads its module, and udev would make them. These are their minor numbers.
const ON_DEMAND: [(&CStr, usize); 4] = [
    (c"/dev/net/tun", 200),
    (c"/dev/fuse", 229),
    (c"/dev/mapper/control", 236),
    (c"/dev/loop-control", 237),
];
const MISC_MAJOR: usize = 10;

/// Where Debian has them.
const MODULES: &str = "/usr/lib/uml/modules";

pub fn set_up() -> Result<(), Failure> {
    const LAYER: &str = "lay a writable file system over the host's files";
    let release = linux::release().doing(LAYER)?;
    mount(c"none", c"/host", c"hostfs", MS_RDONLY, c"/").doing("mount the host's files inside")?;
    // If it is not built in either, mounting it fails.
    for modules in [MODULES, "/lib/modules"] {
        let path = format_args!("/host{modules}/{release}/kernel/fs/overlayfs/overlay.ko");
        let _ = Fd::open(Text::format(path).as_c_str(), O_RDONLY).and_then(Fd::load_module);
    }
    mount(c"tmpfs", c"/layer", c"tmpfs", 0, c"size=75%").doing(LAYER)?;
    [c"/layer/upper", c"/layer/work"].into_iter().for_each(linux::make_directory);
    let layers = c"lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work";
    mount(c"overlay", c"/new", c"overlay", 0, layers)
        .doing("mount overlayfs, which this kernel must have, built in or as a module")?;
    linux::change_directory(c"/new")
        .and_then(|()| mount(c".", c"/", c"", MS_MOVE, c""))
        .and_then(|()| linux::change_root(c"."))
        .doing(LAYER)?;

    for (kind, place, options) in FILE_SYSTEMS {
        let _ = mount(kind, place, kind, 0, options);
    }
    for (target, path) in LINKS {
        let _ = linux::make_link(target, path);
    }
    [c"/dev/net", c"/dev/mapper"].into_iter().for_each(linux::make_directory);
    for (path, minor) in ON_DEMAND {
        let _ = linux::make_character_device(path, MISC_MAJOR, minor);
    }
    // For modprobe, which the kernel calls when it needs a module.
    let _ = mount(
        Text::format(format_args!("{MODULES}")).as_c_str(),
        c"/lib/modules",
        c"",
        MS_BIND,
        c"",
    );
    let _ = linux::bring_up_loopback();
    Ok(())
}
