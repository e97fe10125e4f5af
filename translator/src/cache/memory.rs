//! The memory that the cache's user maps, and that the cache only writes.

/// The memory of [`crate::layout::CACHE`], or of one space's [`crate::layout::DATA`].
pub trait CacheMemory {
    fn write(&mut self, address: u64, bytes: &[u8]);
}
