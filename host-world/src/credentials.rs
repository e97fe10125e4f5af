//! Looks at the host's files with a guest's credentials.
//!
//! Only the calling thread changes, and only if the guest differs from the recorder. The saved ids
//! stay, which is what lets the recorder come back.

use std::cell::RefCell;

use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::raw::{answer, syscall};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{Caller, Credentials, ErrnoResult};

const UNCHANGED: u32 = u32::MAX;

pub struct CredentialSwitcher {
    own: Credentials,
    /// The thread's supplementary groups. They stay after a call: a recorder that can set them is
    /// privileged, and so does not depend on them.
    groups: RefCell<Vec<u32>>,
}

impl CredentialSwitcher {
    pub fn new(own: Credentials) -> Self {
        Self { groups: RefCell::new(own.groups.clone()), own }
    }

    pub fn as_caller<T>(
        &self,
        who: Caller,
        call: impl FnOnce() -> ErrnoResult<T>,
    ) -> ErrnoResult<T> {
        let guest = who.credentials;
        self.set_groups(&guest.groups)?;
        let rights = |of: &Credentials| {
            (of.uid.effective, of.uid.fs, of.gid.effective, of.gid.fs, of.capabilities.effective)
        };
        if rights(guest) == rights(&self.own) {
            return call();
        }
        let result = self.assume(guest).and_then(|()| call());
        self.resume(guest).expect("the saved ids and permitted capabilities allow the way back");
        result
    }

    fn set_groups(&self, wanted: &[u32]) -> ErrnoResult<()> {
        let mut groups = self.groups.borrow_mut();
        if *groups != wanted {
            // SAFETY: the pointer and the length describe one slice.
            unsafe { syscall!(SYS_setgroups, wanted.len(), wanted.as_ptr()) }?;
            *groups = wanted.to_vec();
        }
        Ok(())
    }

    /// Whether taking the guest's effective user id is all it takes to get its capabilities, as
    /// it is for one that simply dropped root. See `capabilities(7)`.
    fn follows_from_uid(&self, guest: &Credentials) -> bool {
        self.own.uid.effective == 0
            && self.own.capabilities.effective == self.own.capabilities.permitted
            && guest.uid.effective != 0
            && guest.uid.fs == guest.uid.effective
            && guest.capabilities.effective == 0
    }

    fn assume(&self, guest: &Credentials) -> ErrnoResult<()> {
        let Credentials { uid, gid, .. } = guest;
        // SAFETY: none of these calls takes a pointer. Unlike libc's, they change one thread.
        unsafe {
            syscall!(SYS_setresgid, UNCHANGED, gid.effective, UNCHANGED)?;
            if gid.fs != gid.effective {
                syscall!(SYS_setfsgid, gid.fs)?;
            }
            syscall!(SYS_setresuid, UNCHANGED, uid.effective, UNCHANGED)?;
            if self.follows_from_uid(guest) {
                return Ok(());
            }
            self.set_effective(self.own.capabilities.permitted)?;
            syscall!(SYS_setfsuid, uid.fs)?;
        }
        self.set_effective(guest.capabilities.effective)
    }

    fn resume(&self, guest: &Credentials) -> Result<(), Errno> {
        let follows = self.follows_from_uid(guest);
        if !follows {
            self.set_effective(self.own.capabilities.permitted)?;
        }
        // SAFETY: neither call takes a pointer.
        unsafe {
            syscall!(SYS_setresuid, UNCHANGED, self.own.uid.effective, UNCHANGED)?;
            syscall!(SYS_setresgid, UNCHANGED, self.own.gid.effective, UNCHANGED)?;
        }
        if !follows {
            self.set_effective(self.own.capabilities.effective)?;
        }
        // A change of ids clears this, and helpers that inherited that could not be read.
        answer(set_dumpable_behavior(DumpableBehavior::Dumpable))
    }

    fn set_effective(&self, effective: u64) -> ErrnoResult<()> {
        let own = self.own.capabilities;
        let sets = CapabilitySets {
            effective: CapabilitySet::from_bits_retain(effective & own.permitted),
            permitted: CapabilitySet::from_bits_retain(own.permitted),
            inheritable: CapabilitySet::from_bits_retain(own.inheritable),
        };
        answer(set_capabilities(None, sets))
    }
}
