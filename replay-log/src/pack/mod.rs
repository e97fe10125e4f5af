//! Packs: a recording in one file, with any debug files and sources attached.
//!
//! A pack can hold only regular files and directories, under names that its reader has
//! checked, and it is unpacked only into a new private directory. So it cannot reach anything else.

mod blocks;
mod cache;
mod draft;
mod encryption;
mod entries;
#[cfg(test)]
mod tests;
mod unpack;
mod write;

pub use blocks::is_pack;
pub(crate) use cache::{forget, unpacked};
pub use encryption::{Identity, Recipient, use_identities};
pub(crate) use entries::PackReader;
pub use entries::is_attachable;
pub use unpack::unpack;
pub use write::{Attachment, write_pack};
