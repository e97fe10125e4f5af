//! The rules by which ids and capabilities change, from `credentials(7)` and `capabilities(7)`.

use crate::errno::Errno;
use crate::world::{Credentials, Ids};

/// The capabilities that go with a file system uid of 0.
const FILE_CAPABILITIES: u64 = 0x1_0800_021f;

/// The capabilities that the kernel itself checks.
#[derive(Clone, Copy)]
pub enum Capability {
    Kill = 5,
    SetGid = 6,
    SetUid = 7,
    SetPcap = 8,
    IpcOwner = 15,
    SysChroot = 18,
    SysPtrace = 19,
    SysAdmin = 21,
    SysNice = 23,
    SysResource = 24,
}

/// A change to the user ids or to the group ids. `None` leaves an id as it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum IdChange {
    /// As `setuid`.
    All(u32),
    /// As `setreuid`.
    RealAndEffective(Option<u32>, Option<u32>),
    /// As `setresuid`.
    Each(Option<u32>, Option<u32>, Option<u32>),
    /// As `setfsuid`.
    FileSystem(u32),
}

impl IdChange {
    pub fn apply(self, old: Ids, privileged: bool) -> Result<Ids, Errno> {
        let Ids { real, effective, saved, fs } = old;
        let pick = |wanted: Option<u32>, current, allowed: &[u32]| match wanted {
            Some(id) if privileged || allowed.contains(&id) => Ok(id),
            Some(_) => Err(Errno::EPERM),
            None => Ok(current),
        };
        let held = [real, effective, saved];
        let (real, effective, saved) = match self {
            Self::All(id) if privileged => (id, id, id),
            Self::All(id) => (real, pick(Some(id), effective, &[real, saved])?, saved),
            Self::RealAndEffective(new_real, new_effective) => {
                let chosen = pick(new_effective, effective, &held)?;
                let saves = new_real.is_some() || new_effective.is_some_and(|id| id != real);
                (
                    pick(new_real, real, &[real, effective])?,
                    chosen,
                    if saves { chosen } else { saved },
                )
            }
            Self::Each(new_real, new_effective, new_saved) => (
                pick(new_real, real, &held)?,
                pick(new_effective, effective, &held)?,
                pick(new_saved, saved, &held)?,
            ),
            Self::FileSystem(id) => {
                return Ok(Ids { fs: pick(Some(id), fs, &[real, effective, saved, fs])?, ..old });
            }
        };
        Ok(Ids { real, effective, saved, fs: effective })
    }
}

impl Ids {
    pub fn has_root(self) -> bool {
        [self.real, self.effective, self.saved].contains(&0)
    }
}

impl Credentials {
    /// Takes new user ids, and gains or loses capabilities with root's.
    pub fn set_uids(&mut self, new: Ids, keep_capabilities: bool) {
        let old = std::mem::replace(&mut self.uid, new);
        let sets = &mut self.capabilities;
        if old.has_root() && !new.has_root() && !keep_capabilities {
            (sets.permitted, sets.effective) = (0, 0);
        }
        for (old, new, affected) in
            [(old.fs, new.fs, FILE_CAPABILITIES), (old.effective, new.effective, u64::MAX)]
        {
            match (old, new) {
                (0, 1..) => sets.effective &= !affected,
                (1.., 0) => sets.effective |= sets.permitted & affected,
                _ => {}
            }
        }
    }

    /// Root keeps its capabilities across exec, and never gains any that it has given up. Others
    /// keep the ambient ones.
    pub fn adjust_for_exec(&mut self, bounding_set: u64, ambient: u64) {
        for ids in [&mut self.uid, &mut self.gid] {
            (ids.saved, ids.fs) = (ids.effective, ids.effective);
        }
        let sets = &mut self.capabilities;
        let root = self.uid.real == 0 || self.uid.effective == 0;
        sets.permitted &= if root { bounding_set | sets.inheritable } else { ambient };
        sets.effective = if self.uid.effective == 0 { sets.permitted } else { ambient };
    }

    /// Whether all the ids of `other` are these real ones.
    pub fn owns(&self, other: &Self) -> bool {
        let all_are = |ids: Ids, id| [ids.real, ids.effective, ids.saved] == [id; 3];
        all_are(other.uid, self.uid.real) && all_are(other.gid, self.gid.real)
    }

    /// Whether `other` has no id and no capability that these lack.
    pub fn covers(&self, other: &Self) -> bool {
        self.owns(other) && other.capabilities.permitted & !self.capabilities.permitted == 0
    }

    pub fn is_set_id(&self) -> bool {
        self.uid.real != self.uid.effective || self.gid.real != self.gid.effective
    }

    pub fn is_capable(&self, capability: Capability) -> bool {
        self.capabilities.effective & (1 << capability as u32) != 0
    }
}
