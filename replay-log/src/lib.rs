//! The format of Hindsight's recordings: events, chunks, stored files and packs.
//!
//! `docs/format.md` is the specification. This crate knows nothing of the machine that the events
//! describe, and trusts nothing that it reads.

mod batch;
mod budget;
mod call;
mod chunk;
mod compressor;
mod contents;
mod decode;
mod digest_chain;
mod directory;
mod error;
mod event;
mod events;
mod facts;
#[cfg(test)]
mod forgery_tests;
mod incoming;
mod index;
mod limits;
mod numbers;
mod outbox;
mod outline;
mod oversize;
mod pace;
mod pack;
mod reader;
mod records;
mod references;
mod secrets;
mod sharing;
mod signal_mask;
mod stock;
mod store;
mod twin;
mod window;
mod writer;

pub use batch::{Barrier, CallSink};
pub use budget::OnStop;
pub use call::{Call, Piece, PieceKind};
pub use contents::{Attachments, is_being_recorded, remove};
pub use digest_chain::DigestChain;
pub use directory::{CHECKPOINTS, DEBUG, FILES, LOG, SOURCES, is_log_part};
pub use error::{Damage, FileDamage, LogError};
pub use event::*;
pub use events::Events;
pub use facts::{Fact, InjectedFault, LeftFile, Message};
pub use incoming::{Arrived, Incoming};
pub use index::{
    ClockSpan, Crash, Exec, Index, IndexedFile, Indexer, Process, ProcessEnd, Story, TaskStart,
};
pub use limits::Limit;
pub use numbers::*;
pub use outline::Outline;
pub use pack::{
    Attachment, Identity, Recipient, is_attachable, is_pack, unpack, use_identities, write_pack,
};
pub use reader::Recording;
pub use secrets::Secret;
pub use serde_bytes::ByteBuf;
pub use sharing::share_files;
pub use signal_mask::spawn_with_signals_blocked;
pub use stock::Stock;
pub use store::StoredFile;
pub use window::{OnTrouble, Recipe, Snapshot, WindowOptions};
pub use writer::Writer;

/// The format that this release writes. It also reads every earlier one.
pub const FORMAT_VERSION: u32 = 2;
