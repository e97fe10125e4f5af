//! Makes host calls with a guest's credentials and umask.
//!
//! Only the calling thread changes, and only if the guest differs from the recorder. The saved ids
//! stay, which is what lets the recorder come back. Going there and back takes five system calls, so
//! the kernel may have a guest's credentials kept from one call to the next.

use std::cell::{Cell, RefCell};

use rustix::fs::Mode;
use rustix::process::{DumpableBehavior, set_dumpable_behavior, umask};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use super::raw::{answer, syscall};
use hindsight_kernel::Errno;
use hindsight_kernel::world::{Caller, Credentials, ErrnoResult};

const UNCHANGED: u32 = u32::MAX;

pub struct CredentialSwitcher {
    own: Credentials,
    own_umask: u32,
    /// The thread's supplementary groups. They stay after a call: a recorder that can set them is
    /// privileged, and so does not depend on them.
    groups: RefCell<Vec<u32>>,
    /// Yama lets only the privileged reach a guest's memory, which happens between any two calls.
    needs_capability: bool,
    may_keep: Cell<bool>,
    /// The guest whose credentials the thread still has.
    kept: RefCell<Option<Credentials>>,
}

impl CredentialSwitcher {
    pub fn new(own: Credentials, own_umask: u32) -> Self {
        let (may_keep, kept) = Default::default();
        let scope = std::fs::read("/proc/sys/kernel/yama/ptrace_scope");
        let needs_capability = scope.is_ok_and(|text| text.starts_with(b"2"));
        Self {
            groups: RefCell::new(own.groups.clone()),
            own,
            own_umask,
            needs_capability,
            may_keep,
            kept,
        }
    }

    pub fn keep_credentials(&self, may_keep: bool) {
        self.may_keep.set(may_keep && !self.needs_capability);
        if !may_keep {
            self.restore_own();
        }
    }

    fn restore_own(&self) {
        if let Some(guest) = self.kept.take() {
            self.resume(&guest)
                .expect("the saved ids and permitted capabilities allow the way back");
        }
    }

    pub fn as_caller<T>(
        &self,
        who: Caller,
        call: impl FnOnce() -> ErrnoResult<T>,
    ) -> ErrnoResult<T> {
        let guest = who.credentials;
        if self.kept.borrow().as_ref() == Some(guest) {
            return call();
        }
        self.restore_own();
        self.set_groups(&guest.groups)?;
        let rights = |of: &Credentials| {
            (of.uid.effective, of.uid.fs, of.gid.effective, of.gid.fs, of.capabilities.effective)
        };
        if rights(guest) == rights(&self.own) {
            return call();
        }
        let assumed = self.assume(guest);
        let result = assumed.and_then(|()| call());
        self.kept.replace(Some(guest.clone()));
        if assumed.is_err() || !self.may_keep.get() {
            self.restore_own();
        }
        result
    }

    /// For calls that may create a file.
    pub fn creating<T>(
        &self,
        who: Caller,
        call: impl FnOnce() -> ErrnoResult<T>,
    ) -> ErrnoResult<T> {
        if who.umask == self.own_umask {
            return self.as_caller(who, call);
        }
        umask(Mode::from_bits_retain(who.umask));
        let result = self.as_caller(who, call);
        umask(Mode::from_bits_retain(self.own_umask));
        result
    }

    /// For `kill`, which also grants what the real user id may do.
    pub fn signalling<T>(
        &self,
        who: Caller,
        call: impl FnOnce() -> ErrnoResult<T>,
    ) -> ErrnoResult<T> {
        self.keep_credentials(false);
        let real = who.credentials.uid.real;
        if real == self.own.uid.real {
            return self.as_caller(who, call);
        }
        // SAFETY: the call takes no pointers.
        let set_real = |uid: u32| unsafe { syscall!(SYS_setresuid, uid, UNCHANGED, UNCHANGED) };
        set_real(real)?;
        let result = self.as_caller(who, call);
        set_real(self.own.uid.real).expect("a recorder that could change its id still can");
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

impl Drop for CredentialSwitcher {
    fn drop(&mut self) {
        self.restore_own();
    }
}
