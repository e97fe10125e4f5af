//! The process platform: translated code runs in the helper, and faults arrive as signals.

use std::time::Duration;

use super::Platform;
use crate::error::VmmError;
use crate::helper::control::{SCRATCH, SIGNAL_STACK};
use crate::helper::runtime::Entry;
use crate::helper::{Helper, arg};
use crate::regions::{Region, RegionMap};

/// Several times what it takes to wake an idle core of a virtual machine.
pub const PATIENCE: Duration = Duration::from_micros(150);

const SA_RESTORER: u64 = 0x0400_0000;

pub struct Process;

/// Sets up what a forked helper inherits.
pub fn prepare(helper: &Helper) -> Result<(), VmmError> {
    const ACTION: &str = "set up a helper's fault handlers";
    helper.map_cache(libc::PROT_READ | libc::PROT_EXEC)?;
    let (at, handler) = (SCRATCH.start, Entry::SignalHandler.address());
    helper.shared().set_all(at, &[SIGNAL_STACK.start, 0, SIGNAL_STACK.end - SIGNAL_STACK.start]);
    helper.require(ACTION, libc::SYS_sigaltstack, &[at])?;
    // The handler makes its own sigreturn, but Linux wants a restorer all the same.
    let flags = arg(libc::SA_SIGINFO | libc::SA_ONSTACK) | SA_RESTORER;
    helper.shared().set_all(at, &[handler, flags, handler, u64::MAX]);
    for signal in [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGTRAP] {
        helper.require(ACTION, libc::SYS_rt_sigaction, &[arg(signal), at, 0, 8])?;
    }
    Ok(())
}

/// The host's page tables are the guest's, so there is nothing to keep in step.
impl Platform for Process {
    fn admit(&mut self, _: &Helper, _: &RegionMap, _: u64) -> Result<bool, VmmError> {
        Ok(false)
    }

    fn has_admitted(&self, _: u64) -> bool {
        true
    }

    fn mapped(&mut self, _: &Helper, _: &Region) -> Result<(), VmmError> {
        Ok(())
    }

    fn is_reusable(&self) -> bool {
        true
    }
}
