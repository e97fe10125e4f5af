//! Linux as Hindsight's guests see it, over a [`world`] that another crate supplies.

mod aio;
mod clock;
mod credentials;
mod entry;
mod errno;
mod error;
mod events;
mod exec;
mod exit;
mod file;
mod futex;
mod guest_kernel;
pub mod heartbeat;
mod host;
mod ipc;
mod kernel;
mod launch;
mod memory;
mod namespace;
mod notice;
mod operands;
mod process;
mod procfs;
mod real_time;
mod run;
mod scheduler;
mod seccomp;
mod signal;
mod simulation;
mod socket;
mod syscall;
mod task;
mod terminal;
mod time;
mod time_limit;
mod timer;
mod trace;
mod uaccess;
mod user;
mod vsyscall;
mod wait;
pub mod world;

pub use errno::{Errno, errno_name};
pub use error::RunError;
/// For `fuzz/`.
#[doc(hidden)]
pub use exec::Elf;
pub use exec::Program;
pub use guest_kernel::GuestKernel;
pub use heartbeat::{EndRequest, Heartbeat};
pub use launch::{LaunchError, find_program};
pub use real_time::{RealTimeOptions, run_in_real_time};
pub use signal::signal_name;
pub use simulation::{
    CHECKER_NAME, Choice, ChoiceName, Decision, Ending, Expendable, Fault, FaultLimits, FaultsFrom,
    Fork, MOST_NODES, NodeCommand, NodeExit, Outcome, Plan, Purpose, Scenario, Script, SdkOutput,
    Simulation, Supervisor, log_uniform,
};
pub use syscall::{SyscallInfo, describe_syscall, syscall_shape};
pub use time::{Timespec, clock_ticks};
pub use time_limit::{LiveThread, OnTimeout};
pub use world::User;
