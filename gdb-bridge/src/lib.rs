//! gdb's remote protocol over a Hindsight replay.
//!
//! A packet travels from `wire` to `session`, which answers what gdbstub has no hook for and hands
//! the rest through `stub` to `target`. Those look at the program through `inferior`. A resume
//! goes to `execution`, unless it is part of a function call (`diversion`) or of one of Hindsight's
//! own commands (`errand`).
//!
//! gdb can change nothing for good, and is given no file but those of the recording and their debug files.

mod agent;
mod debug_links;
mod debuggee;
mod diversion;
mod documents;
mod errand;
mod execution;
mod files;
mod forks;
mod heartbeat;
mod host_io;
mod inferior;
mod keyboard;
mod launch;
mod lldb;
mod module_ids;
mod registers;
mod script;
mod session;
mod settings;
mod signals;
mod stop;
mod stub;
mod target;
mod text;
mod thread_locals;
mod traps;
mod wire;

use std::io;
use std::path::PathBuf;

pub use errand::Guide;
use hindsight_vmm::ReplayError;
pub use launch::{Listener, ProgramFile, gdb_lacks_xml, program_file, run_gdb};
pub use script::GDB_COMMANDS;
pub use settings::{gdb_settings, gdb_word};

#[derive(Debug, thiserror::Error)]
pub enum BridgeError {
    /// The replay diverged, or the recording is damaged.
    #[error(transparent)]
    Replay(#[from] ReplayError),
    #[error("{} is not installed, or is not on PATH", .0.display())]
    GdbMissing(PathBuf),
    #[error(
        "this gdb was built without XML support, and cannot read a replay's registers or libraries; \
         install your distribution's full gdb package, or build gdb with --with-expat"
    )]
    GdbWithoutXml,
    #[error("cannot run gdb: {0}")]
    Gdb(io::Error),
    #[error("cannot make a temporary directory for gdb: {0}")]
    TemporaryDirectory(io::Error),
    #[error("the connection to the debugger failed: {0}")]
    Connection(io::Error),
    #[error("the debugger broke the remote protocol: {0}")]
    Protocol(String),
    #[error("the program has ended, so there is nothing to debug")]
    NoProgram,
}
