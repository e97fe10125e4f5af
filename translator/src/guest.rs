//! Guest code, as the translator's user supplies it.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::tracing::Tracing;

/// The executable memory of one address space.
pub trait GuestCode {
    /// Reads executable bytes, up to the first that is not.
    fn fetch(&mut self, address: u64, bytes: &mut [u8]) -> Fetched;
    /// The image that holds `address`, if one does.
    fn image(&self, address: u64) -> Option<Image>;
    /// Whether [`Self::image`] would give one, which may be quicker to tell.
    fn has_image(&self, address: u64) -> bool {
        self.image(address).is_some()
    }
    /// False only if a fetch would give nothing.
    fn is_executable(&self, _address: u64) -> bool {
        true
    }
    /// Whether the code at `address` is the C library's, the C++ library's or the loader's.
    fn is_library(&self, address: u64) -> bool;
    /// The addresses in `range` that have checks, with their numbers, in order of number.
    fn checks(&self, range: Range<u64>) -> Vec<(u64, u16)>;
    /// What [`crate::Probe::Tool`] traces of the instruction at `address`.
    fn tracing(&self, _address: u64) -> Tracing {
        Tracing::default()
    }
}

/// What [`GuestCode::fetch`] read.
#[derive(Clone, Copy, Debug)]
pub struct Fetched {
    pub len: usize,
    /// Some of the bytes can change with no call to [`crate::CodeCache::invalidate`], so their
    /// translation must validate them as it runs.
    pub volatile: bool,
    /// The bytes are volatile but could be write-protected, so their translation should count its
    /// runs, and take [`crate::ExitKind::Hot`] after many.
    pub counts_runs: bool,
}

/// A mapping of a file whose bytes cannot change, or a page of [volatile](Fetched::volatile) code that seldom does. Spaces
/// with equal images share their translations.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Image {
    /// Where its blocks start. They may go on to the end of its last page.
    pub range: Range<u64>,
    /// A hash of the whole file, or of the page as the space first found it.
    pub content: [u8; 32],
    pub offset: u64,
}

/// An instruction runs into memory that cannot be executed, at `address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Unfetchable {
    pub address: u64,
}
