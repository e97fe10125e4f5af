//! What structures in shared memory are made of.
//!
//! Another process can change them at any time, so every field is an atomic. The mailbox's turn
//! orders the accesses, which can therefore be relaxed.

use core::marker::PhantomData;
use core::ops::Range;
use core::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};

#[derive(Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    #[inline]
    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Sets one that seldom changes. A store would take its cache line from the core that reads it.
    #[inline]
    pub fn update(&self, value: u64) {
        if self.get() != value {
            self.set(value);
        }
    }

    /// Wraps around, and takes no lock.
    #[inline]
    pub fn add(&self, amount: u64) {
        self.set(self.get().wrapping_add(amount));
    }

    #[inline]
    pub fn is_set(&self) -> bool {
        self.get() != 0
    }
}

#[derive(Default)]
#[repr(transparent)]
pub struct Word32(AtomicU32);

impl Word32 {
    #[inline]
    pub fn get(&self) -> u32 {
        self.0.load(Relaxed)
    }

    #[inline]
    pub fn set(&self, value: u32) {
        self.0.store(value, Relaxed);
    }

    /// As [`Word::update`].
    #[inline]
    pub fn update(&self, value: u32) {
        if self.get() != value {
            self.set(value);
        }
    }
}

/// The address of a `T` in a helper.
///
/// Only this crate makes them, aligned, and only for types that consist of atomics. So any bytes are
/// a valid `T`, and a reference to one is sound while another process writes it.
pub struct Place<T> {
    address: u64,
    structure: PhantomData<fn() -> T>,
}

impl<T> Place<T> {
    pub(crate) const fn at(address: u64) -> Self {
        assert!(address.is_multiple_of(align_of::<T>() as u64));
        Self { address, structure: PhantomData }
    }

    pub const fn address(&self) -> u64 {
        self.address
    }

    pub const fn range(&self) -> Range<u64> {
        self.address..self.address + size_of::<T>() as u64
    }
}
