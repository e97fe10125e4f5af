//! Typed pointers into guest memory.

use std::marker::PhantomData;

use hindsight_vmm::UserAddr;

use crate::errno::Errno;

/// The longest path, with its terminator.
pub const PATH_MAX: usize = 4096;

/// The guest's address of a `T`.
pub struct UserPtr<T> {
    addr: UserAddr,
    target: PhantomData<T>,
}

impl<T> Clone for UserPtr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for UserPtr<T> {}

impl<T> UserPtr<T> {
    pub fn new(addr: UserAddr) -> Self {
        Self { addr, target: PhantomData }
    }

    pub fn addr(self) -> UserAddr {
        self.addr
    }

    pub fn is_null(self) -> bool {
        self.addr.0 == 0
    }

    /// The address of element `index` of an array that starts here.
    pub fn at(self, index: usize) -> Result<Self, Errno> {
        let bytes = index.checked_mul(size_of::<T>()).ok_or(Errno::EFAULT)?;
        self.addr.checked_add(bytes as u64).map(Self::new).ok_or(Errno::EFAULT)
    }
}
