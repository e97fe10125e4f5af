//! From a guest's path to a location in the world.
//!
//! The world resolves paths, except those that lead through a guest's own part of `/proc`, where it
//! would find the recorder. A path is walked here only if it may be one of those: when it mentions
//! `proc` or `fd`, starts in `/proc`, or ends in a symbolic link, as `/dev/stdout` does. So is
//! every path of a guest that has changed its root.

use std::cell::OnceCell;
use std::rc::Rc;

use hindsight_vmm::UserAddr;

use super::OpenFile;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::procfs::tree::{self, Node};
use crate::task::Task;
use crate::world::{ErrnoResult, Location};

pub const MAX_LINKS: u32 = 40;

/// A path as the guest gave it.
#[derive(Clone)]
pub struct GuestPath {
    given: Target,
    is_rooted: bool,
}

/// A path that the world can be given.
#[derive(Clone)]
pub struct Target {
    /// Where `path` starts, or the file itself if that is empty.
    pub base: Rc<OpenFile>,
    pub path: Vec<u8>,
    pub follow: bool,
    /// What the guest really named, if the rest is only a stand-in for its metadata.
    pub made_up: Option<MadeUp>,
    /// The guest's path has led through a guest's part of `/proc`.
    pub is_through_proc: bool,
}

#[derive(Clone)]
pub struct MadeUp {
    /// Absolute.
    pub path: Vec<u8>,
    /// The text of a symbolic link.
    pub link: Option<Vec<u8>>,
}

impl MadeUp {
    pub fn is_writable(&self) -> bool {
        self.path.ends_with(b"/comm") || self.path.ends_with(b"/mem")
    }
}

impl Target {
    pub fn of(file: Rc<OpenFile>) -> Self {
        Self { base: file, path: Vec::new(), follow: true, made_up: None, is_through_proc: false }
    }

    /// The path of the entry of `/proc` that this stands in for, if it does.
    pub fn made_up_path(&self) -> Option<&[u8]> {
        let open = self.base.proc_path().filter(|_| self.path.is_empty());
        // `/proc` itself is real, though its listing is not.
        let open = open.filter(|path| path != b"/proc");
        self.made_up.as_ref().map(|made_up| &made_up.path[..]).or(open)
    }

    pub fn location(&self) -> Location<'_> {
        Location { directory: Some(self.base.handle()), path: &self.path, follow: self.follow }
    }
}

impl GuestPath {
    /// Honours `AT_EMPTY_PATH` and `AT_SYMLINK_NOFOLLOW` in `flags`.
    pub fn read(task: &mut Task, dirfd: i32, addr: UserAddr, flags: i32) -> SysResult<Self> {
        let path = task.read_path(addr)?;
        Ok(Self::new(task, dirfd, path, flags)?)
    }

    pub fn new(task: &Task, dirfd: i32, path: Vec<u8>, flags: i32) -> ErrnoResult<Self> {
        if path.is_empty() && flags & libc::AT_EMPTY_PATH == 0 {
            return Err(Errno::ENOENT);
        }
        let base = if dirfd == libc::AT_FDCWD || path.starts_with(b"/") {
            task.files().cwd()
        } else {
            task.any_file(dirfd)?
        };
        let follow = flags & libc::AT_SYMLINK_NOFOLLOW == 0;
        let given = Target { base, path, follow, made_up: None, is_through_proc: false };
        Ok(Self { given, is_rooted: task.files().root().is_some() })
    }

    pub fn follows(&self) -> bool {
        self.given.follow && !self.given.path.is_empty()
    }

    /// A location that is right unless it turns out to be a symbolic link that should be followed.
    /// Calls that can tell use it to save the look that [`Self::resolve`] takes.
    pub fn shortcut(&self) -> Option<Location<'_>> {
        let Target { base, path, .. } = &self.given;
        let mentions_proc =
            path.split(|&byte| byte == b'/').any(|name| matches!(name, b"proc" | b"fd"));
        let starts_in_proc = base.in_proc() && !path.starts_with(b"/");
        (!mentions_proc && !starts_in_proc && !self.is_rooted)
            .then(|| Location { follow: false, ..self.given.location() })
    }

    pub fn resolve(self, task: &Task) -> ErrnoResult<Target> {
        let is_link = |at| task.world().read_link(task.caller(), at).is_ok();
        match self.shortcut() {
            Some(at) if !self.follows() || !is_link(at) => Ok(self.given),
            _ => self.walk(task),
        }
    }

    /// Resolves the path the slow way.
    pub fn walk(self, task: &Task) -> ErrnoResult<Target> {
        walk(task, self.given, MAX_LINKS)
    }
}

/// Reads a path and resolves it. `flags` are as for [`GuestPath::read`].
pub fn resolve(task: &mut Task, dirfd: i32, addr: UserAddr, flags: i32) -> SysResult<Target> {
    Ok(GuestPath::read(task, dirfd, addr, flags)?.resolve(task)?)
}

/// Takes the first name off `rest`, leaving the slashes after it.
fn next_name(rest: &mut Vec<u8>) -> Option<Vec<u8>> {
    let start = rest.iter().position(|&byte| byte != b'/')?;
    let len = rest[start..].iter().take_while(|&&byte| byte != b'/').count();
    Some(rest.drain(..start + len).skip(start).collect())
}

fn drop_last_name(path: &mut Vec<u8>) {
    path.truncate(path.iter().rposition(|&byte| byte == b'/').unwrap_or(0));
}

fn walk(task: &Task, given: Target, mut links_left: u32) -> ErrnoResult<Target> {
    // `here` is absolute and free of links, is empty for the root, and has global ids.
    let mut here = match given.path.first() {
        None => return Ok(given),
        Some(b'/') => Vec::new(),
        Some(_) if let Some(path) = tree::path_of_hosts(task, &given.base) => path,
        Some(_) => match given.base.path().ok().and_then(|it| task.path_in_root(&given.base, it)) {
            Some(path) if path == b"/" => Vec::new(),
            Some(path) if path.starts_with(b"/") => path,
            _ => return Ok(given),
        },
    };
    let mut met_guest = !given.path.starts_with(b"/") && given.base.proc_path().is_some();
    let mut rest = given.path.clone();
    let absolute =
        |path: Vec<u8>, made_up| Target { path, made_up, is_through_proc: true, ..given.clone() };
    let root = task.files().root();
    let (starts_in_proc, sees_proc) =
        (!given.path.starts_with(b"/") && given.base.in_proc(), OnceCell::new());
    let in_world = |path: &[u8]| match &root {
        _ if starts_in_proc && path.starts_with(b"/proc") => absolute(path.to_vec(), None),
        Some(root) => {
            Target { base: Rc::clone(&root.directory), ..absolute([b".", path].concat(), None) }
        }
        None => absolute([b"/", path].concat(), None),
    };
    let has_proc = |path: &[u8]| {
        path.starts_with(b"/proc/")
            && (starts_in_proc || *sees_proc.get_or_init(|| task.sees_proc()))
    };
    let lookup = |path: &[u8]| if has_proc(path) { tree::lookup(task, path) } else { Ok(None) };

    while let Some(name) = next_name(&mut rest) {
        match &name[..] {
            b"." => continue,
            b".." => {
                drop_last_name(&mut here);
                continue;
            }
            _ => here.extend([b"/", &name[..]].concat()),
        }
        if task.is_in_pid_namespace() && has_proc(&here) {
            tree::make_last_global(task, &mut here)?;
        }
        let stops_at_link = rest.is_empty() && !given.follow;
        let node = lookup(&here)?;
        met_guest |= node.is_some();
        let link_itself = |link| {
            let made_up = MadeUp { path: here.clone(), link: Some(link) };
            Ok(absolute(tree::STAND_IN_LINK.to_vec(), Some(made_up)))
        };
        let link = match node {
            None if stops_at_link => break,
            None => match task
                .world()
                .read_link(task.caller(), Location { follow: false, ..in_world(&here).location() })
            {
                Ok(link) => link,
                Err(Errno::EINVAL) => continue,
                Err(_) => break,
            },
            Some(Node::Link(link)) if stops_at_link => return link_itself(link),
            Some(Node::Open(file)) if stops_at_link => {
                let path = file
                    .proc_path()
                    .map_or_else(|| file.path(), |it| Ok(tree::local_path(task, it)))?;
                return link_itself(task.path_in_root(&file, path.clone()).unwrap_or(path));
            }
            Some(Node::PidNamespace(pids)) if stops_at_link => {
                return link_itself(tree::namespace_name(pids).into());
            }
            Some(Node::PidNamespace(pids)) => {
                format!("/proc/{}", tree::namespace_name(pids)).into()
            }
            Some(Node::Link(link)) => link,
            Some(Node::Open(file)) => match file.proc_path() {
                Some(path) => {
                    here = path.to_vec();
                    continue;
                }
                None => return walk_from(task, file, &rest, given.follow, links_left),
            },
            // Some of its links are made up.
            Some(Node::World(_)) if here.ends_with(b"/ns") => continue,
            Some(Node::World(path)) => return Ok(absolute([path, rest].concat(), None)),
            Some(Node::Directory(_)) => continue,
            Some(Node::File(_)) if rest.is_empty() => break,
            Some(Node::File(_)) => return Err(Errno::ENOTDIR),
        };
        links_left = links_left.checked_sub(1).ok_or(Errno::ELOOP)?;
        if link.starts_with(b"/") {
            here.clear()
        } else {
            drop_last_name(&mut here)
        }
        rest = [link, rest].concat();
    }

    if !met_guest && root.is_none() {
        return Ok(given);
    }
    let stand_in = match lookup(&here)? {
        Some(Node::Directory(_)) => tree::STAND_IN_DIRECTORY,
        Some(Node::File(_)) => tree::STAND_IN_FILE,
        Some(Node::World(path)) => return Ok(absolute(path, None)),
        _ => {
            let is_through_proc = met_guest || given.is_through_proc;
            return Ok(Target { is_through_proc, ..in_world(&[here, rest].concat()) });
        }
    };
    Ok(absolute(stand_in.to_vec(), Some(MadeUp { path: here, link: None })))
}

/// Goes on from an open file that a link such as `/proc/self/fd/3` led to.
fn walk_from(
    task: &Task,
    base: Rc<OpenFile>,
    rest: &[u8],
    follow: bool,
    links_left: u32,
) -> ErrnoResult<Target> {
    let path = match rest.iter().position(|&byte| byte != b'/') {
        Some(start) => rest[start..].to_vec(),
        None if rest.is_empty() => Vec::new(),
        None => b".".to_vec(),
    };
    let links_left = links_left.checked_sub(1).ok_or(Errno::ELOOP)?;
    walk(task, Target { base, path, follow, made_up: None, is_through_proc: true }, links_left)
}
