//! Linux as Hindsight's guests see it.

mod credentials;
mod errno;
mod error;
mod exec;
mod exit;
mod file;
mod futex;
mod heartbeat;
mod ipc;
mod kernel;
mod launch;
mod memory;
mod notice;
mod process;
mod procfs;
mod run;
mod scheduler;
mod signal;
mod simulation;
mod syscall;
mod task;
mod terminal;
mod time;
mod time_limit;
mod timer;
mod user;
mod vsyscall;
mod wait;
mod world;

pub use errno::errno_name;
pub use error::RunError;
/// For `fuzz/`.
#[doc(hidden)]
pub use exec::Elf;
pub use heartbeat::{EndRequest, Heartbeat};
pub use launch::{Launch, LaunchError, record};
pub use signal::signal_name;
pub use simulation::{
    CHECKER_NAME, Decision, Ending, Fault, Fork, Injected, MOST_NODES, NodeCommand, NodeExit,
    Outcome, Plan, Scenario, Script, Simulation, Supervisor,
};
pub use syscall::{SyscallInfo, describe_syscall};
pub use time_limit::{LiveThread, OnTimeout};
pub use world::{Streams, User};
