//! The digest of a whole recording.

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::Digest;

/// Combines the memory digests (`Effect::Digest`, `Effect::EndSpace`), in log order.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct DigestChain(Digest);

impl DigestChain {
    /// One whose value so far is this.
    pub fn resume(digest: Digest) -> Self {
        Self(digest)
    }

    pub fn add(&mut self, digest: Digest) {
        let pair = [self.0.0.to_le_bytes(), digest.0.to_le_bytes()];
        self.0 = Digest(xxh3_128(pair.as_flattened()));
    }

    pub fn value(&self) -> Digest {
        self.0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chain(digests: &[u128]) -> Digest {
        let mut chain = DigestChain::default();
        digests.iter().for_each(|&digest| chain.add(Digest(digest)));
        chain.value()
    }

    #[test]
    fn order_and_count_matter() {
        assert_ne!(chain(&[1, 2]), chain(&[2, 1]));
        assert_ne!(chain(&[0]), chain(&[]));
        assert_ne!(chain(&[0]), chain(&[0, 0]));
    }
}
