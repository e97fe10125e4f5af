//! From a path to a file: `path_resolution(7)`.

use std::rc::Rc;

use super::Tree;
use super::inode::{Body, Inode, SEARCH};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{Caller, ErrnoResult};

const MAX_LINKS: u32 = 40;
const MAX_NAME: usize = 255;

/// A path, and where it starts unless it is absolute.
#[derive(Clone)]
pub struct Route<'a> {
    pub start: Rc<Inode>,
    /// An empty one names `start`.
    pub path: &'a [u8],
    pub follow: bool,
}

/// The last step of a path.
pub struct Slot {
    pub parent: Rc<Inode>,
    pub name: Vec<u8>,
    pub inode: Option<Rc<Inode>>,
    /// The path ends in a slash.
    pub wants_directory: bool,
}

impl Slot {
    /// Whether it can be made, renamed and removed, unlike `.`, `..` and `/`.
    pub fn is_entry(&self) -> bool {
        !matches!(&self.name[..], b"" | b"." | b"..")
    }

    pub fn existing(&self) -> ErrnoResult<Rc<Inode>> {
        let inode = self.inode.clone().ok_or(Errno::ENOENT)?;
        if self.wants_directory && !inode.is_directory() { Err(Errno::ENOTDIR) } else { Ok(inode) }
    }
}

/// The names of a path, last first.
fn names(path: &[u8]) -> impl Iterator<Item = Vec<u8>> {
    path.rsplit(|&byte| byte == b'/').filter(|name| !name.is_empty()).map(<[u8]>::to_vec)
}

impl Tree {
    pub fn find(&self, who: Caller, route: &Route) -> ErrnoResult<Rc<Inode>> {
        self.walk(who, route, route.follow || route.path.ends_with(b"/"))?.existing()
    }

    /// `follow` says whether a symbolic link in the last step stands for its target.
    pub fn walk(&self, who: Caller, route: &Route, follow: bool) -> ErrnoResult<Slot> {
        let mut here =
            Rc::clone(if route.path.starts_with(b"/") { &self.root } else { &route.start });
        let mut left: Vec<_> = names(route.path).collect();
        let (mut links, mut wants_directory) = (0, route.path.ends_with(b"/"));
        while let Some(name) = left.pop() {
            let inode = self.step(who, &here, &name)?;
            match inode.as_ref().map(|inode| &inode.body) {
                Some(Body::Symlink(target)) if follow || !left.is_empty() => {
                    links += 1;
                    if links > MAX_LINKS {
                        return Err(Errno::ELOOP);
                    }
                    if target.starts_with(b"/") {
                        here = Rc::clone(&self.root);
                    }
                    wants_directory |= left.is_empty() && target.ends_with(b"/");
                    left.extend(names(target));
                }
                _ if left.is_empty() => {
                    return Ok(Slot { parent: here, name, inode, wants_directory });
                }
                _ => here = inode.ok_or(Errno::ENOENT)?,
            }
        }
        Ok(Slot { inode: Some(Rc::clone(&here)), parent: here, name: Vec::new(), wants_directory })
    }

    fn step(&self, who: Caller, here: &Rc<Inode>, name: &[u8]) -> ErrnoResult<Option<Rc<Inode>>> {
        here.directory()?;
        here.check(who, SEARCH)?;
        match name {
            b"." => Ok(Some(Rc::clone(here))),
            b".." => Ok(Some(here.parent().unwrap_or_else(|| Rc::clone(here)))),
            _ if name.len() > MAX_NAME => Err(Errno::ENAMETOOLONG),
            _ => self.entry(here, name),
        }
    }
}
