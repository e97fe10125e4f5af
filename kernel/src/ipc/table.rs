//! What the three kinds of System V object have in common: keys, ids, owners and modes.

use std::collections::BTreeMap;

use hindsight_vmm::Pid;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::credentials::Capability;
use crate::errno::Errno;
use crate::world::Credentials;

pub const READ: u32 = 0o444;
pub const WRITE: u32 = 0o222;
const MODE_BITS: u32 = 0o777;

/// As on Linux, the low bits of an id are its index in the table, and the rest a sequence number.
const INDEX_BITS: u32 = 15;
const INDEX_MASK: i32 = (1 << INDEX_BITS) - 1;
/// Sequence numbers start high, so that an id that gets out is unlikely to name one of the host's.
const FIRST_SEQUENCE: u16 = 1 << 15;

/// Linux's `struct ipc64_perm`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Permissions {
    pub key: i32,
    uid: u32,
    gid: u32,
    creator_uid: u32,
    creator_gid: u32,
    pub mode: u32,
    sequence: u16,
    padding: [u16; 11],
}

/// Who asks for an object, and when.
pub struct Access {
    pub pid: Pid,
    pub time: u64,
    uid: u32,
    gid: u32,
    groups: Vec<u32>,
    overrides_modes: bool,
    overrides_owners: bool,
}

impl Access {
    pub fn new(pid: Pid, time: u64, credentials: &Credentials) -> Self {
        Self {
            pid,
            time,
            uid: credentials.uid.effective,
            gid: credentials.gid.effective,
            groups: credentials.groups.to_vec(),
            overrides_modes: credentials.is_capable(Capability::IpcOwner),
            overrides_owners: credentials.is_capable(Capability::SysAdmin),
        }
    }
}

impl Permissions {
    pub fn new(&Access { uid, gid, .. }: &Access, mode: u32) -> Self {
        Self {
            uid,
            gid,
            creator_uid: uid,
            creator_gid: gid,
            mode: mode & MODE_BITS,
            ..Self::default()
        }
    }

    /// Whether the caller may change or remove the object.
    pub fn may_control(&self, who: &Access) -> bool {
        self.is_owner(who) || who.overrides_owners
    }

    /// The user and the group, and those that made the object.
    pub fn owners(&self) -> [u32; 4] {
        [self.uid, self.gid, self.creator_uid, self.creator_gid]
    }

    fn is_owner(&self, who: &Access) -> bool {
        [self.uid, self.creator_uid].contains(&who.uid)
    }

    /// `wanted` holds mode bits, of any of the three classes.
    pub fn check(&self, who: &Access, wanted: u32) -> Result<(), Errno> {
        let is_member = |gid| gid == who.gid || who.groups.contains(&gid);
        let granted = match () {
            () if self.is_owner(who) => self.mode >> 6,
            () if is_member(self.gid) || is_member(self.creator_gid) => self.mode >> 3,
            () => self.mode,
        };
        let refused = (wanted >> 6 | wanted >> 3 | wanted) & !granted & 0o7;
        if refused == 0 || who.overrides_modes { Ok(()) } else { Err(Errno::EACCES) }
    }
}

pub struct Entry<T> {
    pub permissions: Permissions,
    pub changed: u64,
    pub object: T,
}

impl<T> Entry<T> {
    /// `IPC_SET`.
    pub fn set_permissions(&mut self, new: &Permissions, who: &Access) -> Result<(), Errno> {
        if [new.uid, new.gid].contains(&u32::MAX) {
            return Err(Errno::EINVAL);
        }
        let own = &mut self.permissions;
        (own.uid, own.gid) = (new.uid, new.gid);
        own.mode = own.mode & !MODE_BITS | new.mode & MODE_BITS;
        self.changed = who.time;
        Ok(())
    }
}

pub struct Table<T> {
    /// By index.
    entries: BTreeMap<i32, Entry<T>>,
    made: u16,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { entries: BTreeMap::new(), made: 0 }
    }
}

fn id_of<T>(index: i32, entry: &Entry<T>) -> i32 {
    i32::from(entry.permissions.sequence) << INDEX_BITS | index
}

impl<T> Table<T> {
    /// The id that a key and the flags of a `get` call name, or `None` if one is to be made.
    pub fn find(
        &self,
        key: i32,
        flags: i32,
        who: &Access,
        suits: impl Fn(&T) -> bool,
    ) -> Result<Option<i32>, Errno> {
        const EXCLUSIVE: i32 = libc::IPC_CREAT | libc::IPC_EXCL;
        match self.iter().find(|(_, entry)| entry.permissions.key == key) {
            _ if key == libc::IPC_PRIVATE => Ok(None),
            None if flags & libc::IPC_CREAT != 0 => Ok(None),
            None => Err(Errno::ENOENT),
            Some(_) if flags & EXCLUSIVE == EXCLUSIVE => Err(Errno::EEXIST),
            Some((_, entry)) if !suits(&entry.object) => Err(Errno::EINVAL),
            Some((id, entry)) => {
                entry.permissions.check(who, flags.cast_unsigned() & MODE_BITS).map(|()| Some(id))
            }
        }
    }

    /// The caller keeps the number of entries below 32,768.
    pub fn insert(&mut self, key: i32, flags: i32, who: &Access, object: T) -> i32 {
        let used = self.entries.keys().zip(0..).take_while(|&(&index, place)| index == place);
        let index = used.last().map_or(0, |(index, _)| index + 1);
        self.made = self.made.wrapping_add(1);
        let sequence = FIRST_SEQUENCE | self.made;
        let permissions =
            Permissions { key, sequence, ..Permissions::new(who, flags.cast_unsigned()) };
        let entry = Entry { permissions, changed: who.time, object };
        id_of(index, self.entries.entry(index).or_insert(entry))
    }

    pub fn get(&mut self, id: i32) -> Result<&mut Entry<T>, Errno> {
        let index = id & INDEX_MASK;
        self.entries.get_mut(&index).filter(|it| id_of(index, it) == id).ok_or(Errno::EINVAL)
    }

    pub fn get_for(&mut self, id: i32, who: &Access, wanted: u32) -> Result<&mut Entry<T>, Errno> {
        let entry = self.get(id)?;
        entry.permissions.check(who, wanted).map(|()| entry)
    }

    pub fn get_owned(&mut self, id: i32, who: &Access) -> Result<&mut Entry<T>, Errno> {
        Some(self.get(id)?).filter(|it| it.permissions.may_control(who)).ok_or(Errno::EPERM)
    }

    /// The id at an index, by which `ipcs` goes through the table.
    pub fn id_at(&self, index: i32) -> Result<i32, Errno> {
        let index = index & INDEX_MASK;
        self.entries.get(&index).map(|entry| id_of(index, entry)).ok_or(Errno::EINVAL)
    }

    pub fn highest_index(&self) -> u64 {
        self.entries.last_key_value().map_or(0, |(index, _)| index.unsigned_abs().into())
    }

    pub fn remove(&mut self, id: i32) -> Option<T> {
        self.entries.remove(&(id & INDEX_MASK)).map(|entry| entry.object)
    }

    pub fn count(&self) -> usize {
        self.entries.len()
    }

    pub fn iter(&self) -> impl Iterator<Item = (i32, &Entry<T>)> {
        self.entries.iter().map(|(&index, entry)| (id_of(index, entry), entry))
    }
}
