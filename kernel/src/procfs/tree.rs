//! The layout of `/proc/<guest pid>`.
//!
//! The text of files such as `maps` comes from [`crate::procfs`]. An entry that is neither made up
//! nor known to be the same for the guest as for the recorder does not exist.

use std::rc::Rc;

use hindsight_vmm::Pid;

use crate::errno::Errno;
use crate::file::OpenFile;
use crate::ipc::listing::{Listing, listing};
use crate::namespace::PidNamespace;
use crate::procfs;
use crate::task::Task;
use crate::world::{ErrnoResult, Kind, Location};

/// Real entries of `/proc` that lend their metadata to those that are made up.
pub const STAND_IN_FILE: &[u8] = b"/proc/version";
pub const STAND_IN_DIRECTORY: &[u8] = b"/proc/self/.";
pub const STAND_IN_LINK: &[u8] = b"/proc/self/root";

/// Entries that describe the recorder's surroundings, which are the guest's too.
const SHARED: [(&str, Kind); 17] = [
    ("attr", Kind::Directory),
    ("cgroup", Kind::Regular),
    ("coredump_filter", Kind::Regular),
    ("cpuset", Kind::Regular),
    ("gid_map", Kind::Regular),
    ("loginuid", Kind::Regular),
    ("mountinfo", Kind::Regular),
    ("mounts", Kind::Regular),
    ("mountstats", Kind::Regular),
    ("net", Kind::Directory),
    ("ns", Kind::Directory),
    ("oom_adj", Kind::Regular),
    ("oom_score", Kind::Regular),
    ("oom_score_adj", Kind::Regular),
    ("projid_map", Kind::Regular),
    ("setgroups", Kind::Regular),
    ("uid_map", Kind::Regular),
];

pub enum Node {
    Directory(Directory),
    File(File),
    Link(Vec<u8>),
    /// A link that leads to an open file, whatever its name is now.
    Open(Rc<OpenFile>),
    /// A link to one that a guest has made.
    PidNamespace(PidNamespace),
    /// The world's file of this path.
    World(Vec<u8>),
}

pub enum Directory {
    Process { is_thread: bool },
    Threads(Pid),
    Descriptors(Pid, Option<Pid>, Kind),
}

pub enum File {
    Text { pid: Pid, tid: Option<Pid>, name: &'static str },
    DescriptorInfo { file: Rc<OpenFile>, close_on_exec: bool },
    IpcTable(Listing),
    Memory(Pid),
    PidNamespace,
}

/// Only a number's usual spelling names anything.
fn number(name: &[u8]) -> Option<i32> {
    let number: i32 = str::from_utf8(name).ok()?.parse().ok()?;
    (number.to_string().as_bytes() == name).then_some(number)
}

/// Linux gives out the numbers of its own namespaces from 0xf000_0000 up.
const FIRST_NAMESPACE_NUMBER: usize = 0xe000_0000;

/// The text of a link to it. In `/proc` that also names its file.
pub fn namespace_name(pids: PidNamespace) -> String {
    format!("pid:[{}]", FIRST_NAMESPACE_NUMBER + pids.0)
}

pub fn named_namespace(name: &[u8]) -> Option<PidNamespace> {
    let number: usize =
        str::from_utf8(name.strip_prefix(b"pid:[")?.strip_suffix(b"]")?).ok()?.parse().ok()?;
    number.checked_sub(FIRST_NAMESPACE_NUMBER).map(PidNamespace)
}

/// The path with other ids of processes and threads.
fn with_ids(path: &[u8], mut change: impl FnMut(usize, Pid) -> Pid) -> Vec<u8> {
    let names = Vec::from_iter(path.split(|&byte| byte == b'/'));
    let changed = names.iter().enumerate().map(|(index, name)| match number(name) {
        Some(id) if index == 2 || index == 4 && names[3] == b"task" => {
            change(names.len() - 1 - index, Pid(id)).to_string().into()
        }
        _ => name.to_vec(),
    });
    Vec::from_iter(changed).join(&b'/')
}

/// The last name of a path in `/proc` is as the task has given it, and may be a local id.
pub fn make_last_global(task: &Task, path: &mut Vec<u8>) -> ErrnoResult<()> {
    let mut exists = true;
    *path = with_ids(path, |names_after, id| {
        let id = if names_after == 0 { task.global(id) } else { id };
        exists &= task.kernel.processes.any(id).is_some() || task.kernel.processes.has_thread(id);
        id
    });
    exists.then_some(()).ok_or(Errno::ENOENT)
}

pub fn local_path(task: &Task, path: &[u8]) -> Vec<u8> {
    with_ids(path, |_, id| task.local(id))
}

/// The host's own entry for one that is made up.
pub fn hosts_path(task: &Task, path: &[u8]) -> Vec<u8> {
    with_ids(path, |_, id| task.kernel.host.ids.for_host(id))
}

/// The path of a directory of the host's `/proc` that a real process has opened, such as its `ns`.
pub fn path_of_hosts(task: &Task, directory: &OpenFile) -> Option<Vec<u8>> {
    let is_hosts = task.is_real() && directory.in_world_proc() && directory.proc_path().is_none();
    let path =
        is_hosts.then(|| directory.path().ok()).flatten().filter(|it| it.starts_with(b"/proc/"))?;
    Some(with_ids(&path, |_, id| task.kernel.host.ids.for_guests(id)))
}

/// What an absolute path free of links and with global ids names, or `None` if that is the world's business.
pub fn lookup(task: &Task, path: &[u8]) -> ErrnoResult<Option<Node>> {
    let Some(path) = path.strip_prefix(b"/proc/") else { return Ok(None) };
    let names: Vec<&[u8]> = path.split(|&byte| byte == b'/').collect();
    let id = match names[..] {
        [b"self"] => return Ok(Some(Node::Link(task.local(task.pid).to_string().into()))),
        [b"thread-self"] => {
            return Ok(Some(Node::Link(
                format!("{}/task/{}", task.local(task.pid), task.local(task.tid)).into(),
            )));
        }
        [b"sysvipc", name] if !task.is_real() => {
            return Ok(listing(name).map(File::IpcTable).map(Node::File));
        }
        [name]
            if named_namespace(name).is_some_and(|it| task.kernel.namespaces.pids.exists(it)) =>
        {
            return Ok(Some(Node::File(File::PidNamespace)));
        }
        _ => number(names[0]).map(Pid),
    };
    let (pid, tid) = match id {
        Some(pid) if task.kernel.processes.any(pid).is_some() => (pid, None),
        Some(tid) if let Some(thread) = task.kernel.processes.thread(tid) => {
            (thread.pid, Some(tid))
        }
        Some(pid) if task.world().is_recorders_own(pid) => return Err(Errno::ENOENT),
        _ => return Ok(None),
    };
    let node = match &names[1..] {
        [b"task"] => Node::Directory(Directory::Threads(pid)),
        [b"task", tid, names @ ..] => {
            let tid = number(tid).map(Pid).filter(|tid| listed_tids(task, pid).contains(tid));
            entry(task, pid, Some(tid.ok_or(Errno::ENOENT)?), names)?
        }
        names => entry(task, pid, tid, names)?,
    };
    Ok(Some(node))
}

/// The main thread is listed for as long as the process is.
fn listed_tids(task: &Task, pid: Pid) -> Vec<Pid> {
    std::iter::once(pid)
        .chain(task.kernel.processes.tids(pid).into_iter().filter(|&tid| tid != pid))
        .collect()
}

fn entry(task: &Task, pid: Pid, tid: Option<Pid>, names: &[&[u8]]) -> ErrnoResult<Node> {
    let is_private = match names {
        [b"cwd" | b"root" | b"exe" | b"mem"] | [b"fd" | b"fdinfo", _] => true,
        [name] => procfs::PRIVATE_NAMES.iter().any(|it| it.as_bytes() == *name),
        _ => false,
    };
    if is_private && !task.may_inspect(pid) {
        return Err(Errno::EACCES);
    }
    permitted_entry(task, pid, tid, names).ok_or(Errno::ENOENT)
}

fn permitted_entry(task: &Task, pid: Pid, tid: Option<Pid>, names: &[&[u8]]) -> Option<Node> {
    let own_thread = tid.and_then(|tid| task.kernel.processes.thread(tid));
    let thread = own_thread.or(task.kernel.processes.first_thread(pid));
    let files = thread.map(|thread| &thread.files);
    Some(match names {
        [] => Node::Directory(Directory::Process { is_thread: tid.is_some() }),
        [b"cwd"] => Node::Open(files?.cwd()),
        [b"root"] => files?.root().map_or(Node::Link(b"/".to_vec()), |it| Node::Open(it.directory)),
        [b"exe"] => {
            let executable = task.kernel.processes.get(pid)?.executable.as_ref()?;
            Node::Open(task.own(task.world().open_contents(executable).ok()?))
        }
        [b"fd"] => Node::Directory(Directory::Descriptors(pid, tid, Kind::Symlink)),
        [b"fdinfo"] => Node::Directory(Directory::Descriptors(pid, tid, Kind::Regular)),
        [b"fd", fd] => Node::Open(task.kernel.file_of(thread?, number(fd)?).ok()?),
        [b"fdinfo", fd] => {
            let (thread, fd) = (thread?, number(fd)?);
            let file = task.kernel.file_of(thread, fd).ok()?;
            let close_on_exec = task.kernel.closes_on_exec(thread, fd).ok()?;
            Node::File(File::DescriptorInfo { file, close_on_exec })
        }
        [b"mem"] => Node::File(File::Memory(pid)),
        [b"ns", name @ (b"pid" | b"pid_for_children")]
            if let own = task.kernel.processes.any(pid)?.pids
                && let pids =
                    thread?.sandbox.childrens_pids.filter(|_| *name != b"pid").unwrap_or(own)
                && pids != PidNamespace::FIRST =>
        {
            Node::PidNamespace(pids)
        }
        [first, ..] if SHARED.iter().any(|(name, _)| name.as_bytes() == *first) => {
            let process = if task.is_real() {
                // A thread may have namespaces of its own.
                task.kernel.host.ids.for_host(own_thread.map_or(pid, |it| it.tid)).to_string()
            } else {
                "self".to_owned()
            };
            Node::World([b"/proc/", process.as_bytes(), b"/", &names.join(&b'/')].concat())
        }
        [b"children"] if tid.is_some() => Node::File(File::Text { pid, tid, name: "children" }),
        [wanted] => {
            let name = procfs::NAMES.iter().find(|name| name.as_bytes() == *wanted)?;
            Node::File(File::Text { pid, tid, name })
        }
        _ => return None,
    })
}

/// The user and the group that own a made-up entry: those of its process.
pub fn owner(task: &Task, path: &[u8]) -> Option<(u32, u32)> {
    let mut names = path.strip_prefix(b"/proc/")?.split(|&byte| byte == b'/');
    let id = Pid(number(names.next()?)?);
    let process = task.kernel.processes.any(task.kernel.processes.process_of(id).unwrap_or(id))?;
    let (uid, gid) = (process.credentials.uid.effective, process.credentials.gid.effective);
    Some(if process.attributes.dumpable || names.next().is_none() { (uid, gid) } else { (0, 0) })
}

/// The world's `/proc`, with the guests in place of the recorder and its helpers.
pub(super) fn root_entries(task: &Task) -> ErrnoResult<Vec<(String, Kind)>> {
    const LEN_AT: usize = 16;
    let (world, flags) = (task.world(), libc::O_RDONLY | libc::O_DIRECTORY);
    let directory = task.own(world.open(task.caller(), Location::new(b"/proc"), flags, 0)?);
    let (mut entries, mut buf) = (Vec::new(), vec![0; 1 << 15]);
    while let len @ 1.. = world.read_directory(directory.handle(), &mut buf)? {
        let mut records = &buf[..len];
        while let Some([low, high, kind, rest @ ..]) = records.get(LEN_AT..) {
            let name = rest.split(|&byte| byte == 0).next().unwrap_or_default();
            let is_ours = |pid| {
                task.is_in_pid_namespace()
                    || task.kernel.processes.any(pid).is_some()
                    || world.is_recorders_own(pid)
            };
            if !number(name).map(Pid).is_some_and(is_ours) {
                let kind = Kind::of_mode(u32::from(*kind) << 12);
                entries.push((String::from_utf8_lossy(name).into_owned(), kind));
            }
            records = &records[u16::from_le_bytes([*low, *high]).into()..];
        }
    }
    let mut guests: Vec<_> = task
        .kernel
        .processes
        .all()
        .map(|(pid, _)| task.local(pid))
        .filter(|it| it.0 != 0)
        .collect();
    guests.sort_unstable();
    entries.extend(guests.iter().map(|pid| (pid.to_string(), Kind::Directory)));
    Ok(entries)
}

/// The link count and the size that `stat` gives for a directory.
pub struct Extent {
    pub links: u32,
    pub len: u64,
}

impl Directory {
    /// There is a link for each directory in it, `.` and `..` included. The size of `fd` is the number of
    /// descriptors. Programs count their threads and their descriptors by these.
    pub fn extent(&self, task: &Task) -> Extent {
        let entries = self.entries(task);
        let count = |wanted| entries.iter().filter(|&&(_, kind)| kind == wanted).count();
        let len = if let Self::Descriptors(..) = self { count(Kind::Symlink) } else { 0 };
        Extent { links: count(Kind::Directory).try_into().unwrap_or(u32::MAX), len: len as u64 }
    }

    pub(super) fn entries(&self, task: &Task) -> Vec<(String, Kind)> {
        let mut entries =
            vec![(".".to_owned(), Kind::Directory), ("..".to_owned(), Kind::Directory)];
        match *self {
            Self::Process { is_thread } => {
                let directories =
                    ["fd", "fdinfo"].into_iter().chain((!is_thread).then_some("task"));
                let named = (directories.map(|name| (name, Kind::Directory)))
                    .chain(["cwd", "exe", "root"].map(|name| (name, Kind::Symlink)))
                    .chain(procfs::NAMES.iter().map(|&name| (name, Kind::Regular)))
                    .chain([("mem", Kind::Regular)])
                    .chain(is_thread.then_some(("children", Kind::Regular)))
                    .chain(SHARED);
                entries.extend(named.map(|(name, kind)| (name.to_owned(), kind)));
            }
            Self::Threads(pid) => {
                let tids = listed_tids(task, pid).into_iter();
                entries.extend(tids.map(|tid| (task.local(tid).to_string(), Kind::Directory)));
            }
            Self::Descriptors(pid, tid, kind) => {
                let thread = tid.and_then(|tid| task.kernel.processes.thread(tid));
                let thread = thread.or(task.kernel.processes.first_thread(pid)).into_iter();
                let fds = thread.flat_map(|thread| task.kernel.descriptors_of(thread));
                entries.extend(fds.map(|fd| (fd.to_string(), kind)));
            }
        }
        entries
    }
}

impl File {
    pub(super) fn text(&self, task: &mut Task) -> ErrnoResult<Vec<u8>> {
        match self {
            Self::Text { pid, tid, name } => {
                procfs::proc_file(task, *pid, *tid, name.as_bytes()).ok_or(Errno::ESRCH)
            }
            Self::Memory(_) | Self::PidNamespace => Err(Errno::EINVAL),
            Self::IpcTable(list) => Ok(list(task.kernel).into()),
            Self::DescriptorInfo { file, close_on_exec } => {
                let position = task.world().seek(file.handle(), 0, libc::SEEK_CUR).unwrap_or(0);
                let flags = task.world().status_flags(file.handle())?
                    | if *close_on_exec { libc::O_CLOEXEC } else { 0 };
                let own_lines = file.ops().fdinfo(task);
                Ok(format!("pos:\t{position}\nflags:\t0{flags:o}\n{own_lines}").into())
            }
        }
    }
}
