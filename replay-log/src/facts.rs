//! What a simulation tells of itself. Replay needs none of it. As in `event.rs`, a released type never changes.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::numbers::{FileHash, Pid};

/// A node is a position in the list of [`Fact::Start`]. Times are nanoseconds since the run began.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fact {
    /// The first node runs the user's program. `faults` are the kinds that may happen.
    Start { seed: u64, nodes: Vec<String>, faults: Vec<String> },
    /// The process runs a node's command. All others are on their parent's node.
    Boot { pid: Pid, node: u8 },
    /// It has happened at this event's system call.
    Fault(InjectedFault),
    /// `messages` are the last that went from one node to another, after `earlier` others.
    End { time: u64, earlier: u64, messages: Vec<Message> },
    /// The files that the guests have written, one after another in a stored file.
    Files { hash: FileHash, len: u64, files: Vec<LeftFile> },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct InjectedFault {
    pub kind: String,
    /// As `--only` takes it.
    pub decision: String,
    pub node: u8,
    pub pid: Pid,
    pub tid: Pid,
    pub time: u64,
    /// For how long something is down, cut off or held up.
    pub duration: u64,
    pub description: String,
}

/// One datagram, or what one call has sent along a connection.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Message {
    pub from: u8,
    pub to: u8,
    pub sent: u64,
    /// `None` if it was lost.
    pub arrival: Option<u64>,
    pub len: u64,
    /// Its first few bytes.
    pub start: ByteBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LeftFile {
    /// Absolute, and free of symbolic links.
    pub path: ByteBuf,
    pub len: u64,
    /// `None` if it was too large to keep.
    pub offset: Option<u64>,
}
