//! The controls of a world that a simulation drives: its clock, its nodes and its faults.

use std::fs::File;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hindsight_vmm::{LeftFile, Message};

use super::{ErrnoResult, FileId, Handle, World};

/// Who starts the run. Like the files, which belong to users of the host, this is one of its inputs.
#[derive(Clone, Debug)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
}

/// A machine of the model. All have the same files.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node(pub u8);

impl Node {
    /// The one that runs the user's program.
    pub const CHECKER: Self = Self(0);
    /// How many there can be besides.
    pub const MOST: usize = 63;

    pub fn address(self) -> Ipv4Addr {
        Ipv4Addr::new(10, 0, 0, self.0.saturating_add(1))
    }
}

/// A virtual time as the log has it.
pub fn nanos(time: Duration) -> u64 {
    u64::try_from(time.as_nanos()).unwrap_or(u64::MAX)
}

pub struct ModelSettings {
    pub seed: u64,
    pub user: User,
    /// The host's directory that guests see as `/`.
    pub root: PathBuf,
    /// Where guests start.
    pub directory: PathBuf,
    /// Paths of the host, free of links, that guests do not see.
    pub hidden: Vec<PathBuf>,
    /// The host name of each node, the checker first.
    pub host_names: Vec<String>,
    /// The files of which [`SimulatedWorld::take_tapped_lines`] tells.
    pub tapped: Vec<PathBuf>,
    /// A regular file that guests find with these bytes in place of its own.
    pub replaced: Option<(PathBuf, Arc<[u8]>)>,
}

/// What a loss of power did to the disk.
pub struct Damage {
    pub dropped_writes: usize,
    pub torn_writes: usize,
    pub undone_entries: usize,
    /// The files that it may have changed and that were asked for, with what they now hold.
    pub contents: Vec<(FileId, Vec<u8>)>,
}

pub trait SimulatedWorld: World {
    /// The calls that follow are made on this node.
    fn enter(&self, node: Node);
    /// Takes the place of [`ModelSettings::seed`] from now on.
    fn reseed(&self, seed: u64);
    /// Moves the virtual clock forward.
    fn pass_time(&self, time: Duration);
    /// The virtual time since the run began.
    fn elapsed(&self) -> Duration;
    /// Makes [`World::wait`] return at this monotonic time.
    fn set_alarm(&self, time: Duration);
    /// Whether anything may yet happen without a guest's doing.
    fn has_alarm(&self) -> bool;
    /// Whether a guest has done something that may make a file ready, since this was last asked.
    fn take_readiness_changed(&self) -> bool;
    /// The whole lines that have been written to the tapped files since this was last asked.
    fn take_tapped_lines(&self) -> Vec<Vec<u8>>;
    /// The last messages between nodes, after how many others.
    fn take_messages(&self) -> (u64, Vec<Message>);
    /// One file that holds all that guests have written, and where each of theirs lies in it.
    fn leftovers(&self) -> ErrnoResult<(File, Vec<LeftFile>)>;

    /// Whether the file is on the disk, which is where I/O errors and power loss strike.
    fn is_on_disk(&self, id: FileId) -> bool;
    /// Call before the run if [`Self::cut_power`] may be called during it.
    fn track_unsynced_writes(&self);
    /// The node is silent for `time`, and loses some of what it has not synced. The caller ends its
    /// processes. `is_wanted` chooses the files for [`Damage::contents`].
    fn cut_power(
        &self,
        node: Node,
        time: Duration,
        random: &mut fastrand::Rng,
        is_wanted: &dyn Fn(FileId) -> bool,
    ) -> ErrnoResult<Damage>;
    /// Whether the regular file has bytes, and guests have changed it.
    fn has_been_written(&self, file: Handle) -> bool;
    /// Flips one bit of such a file. Gives the file, and that byte's offset and new value.
    fn flip_bit(&self, file: Handle, random: &mut fastrand::Rng) -> ErrnoResult<(FileId, u64, u8)>;
    /// Splits the network for `time`. `side` has a bit for each node that is cut off from the others.
    fn partition(&self, side: u64, time: Duration);
    /// Moves the node's wall clock.
    fn skew_clock(&self, node: Node, nanos: i64);
    /// Holds up the next thing that the socket sends.
    fn delay(&self, socket: Handle, time: Duration);
    fn is_tcp_connection(&self, socket: Handle) -> bool;
    /// Aborts the socket's connection.
    fn reset(&self, socket: Handle);
}
