//! The memory that the cache's user maps, and that the cache only writes.

/// The memory of [`hindsight_abi::layout::CACHE`], or of one space's [`hindsight_abi::layout::DATA`].
pub trait CacheMemory {
    fn write(&mut self, address: u64, bytes: &[u8]);

    /// Writes by one store, which no guest sees before any earlier write.
    fn patch(&mut self, address: u64, bytes: [u8; 4]) {
        self.write(address, &bytes);
    }
}
