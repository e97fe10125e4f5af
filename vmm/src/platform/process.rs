//! The process platform: translated code runs in the helper, and faults arrive as signals.

use std::ops::Range;
use std::time::Duration;

use hindsight_abi::EntryPoint;
use hindsight_abi::layout::{REPLY, SCRATCH};

use super::Platform;
use crate::error::VmmError;
use crate::helper::{FAULTS, Helper, SA_RESTORER, arg};
use crate::regions::{Region, RegionMap};

/// Several times what it takes to wake an idle core of a virtual machine.
pub const SPIN_LIMIT: Duration = Duration::from_micros(150);

pub struct Process;

pub const CACHE_PROTECTION: i32 = libc::PROT_READ | libc::PROT_EXEC;

/// A forked helper inherits this.
pub fn catch_faults(helper: &Helper) -> Result<(), VmmError> {
    const ACTION: &str = "set up a helper's fault handlers";
    let (at, handler) = (SCRATCH.start, EntryPoint::SignalHandler.address());
    helper.shared().write_words(at, &[REPLY.start, 0, REPLY.end - REPLY.start]);
    helper.require(ACTION, libc::SYS_sigaltstack, &[at])?;
    // The handler makes its own sigreturn, but Linux wants a restorer all the same.
    let flags = arg(libc::SA_SIGINFO | libc::SA_ONSTACK) | SA_RESTORER;
    helper.shared().write_words(at, &[handler, flags, handler, u64::MAX]);
    for signal in FAULTS {
        helper.require(ACTION, libc::SYS_rt_sigaction, &[arg(signal), at, 0, 8])?;
    }
    Ok(())
}

/// The host's page tables are the guest's, so there is nothing to keep in step.
impl Platform for Process {
    fn admit(&mut self, _: &Helper, _: &RegionMap, _: u64) -> Result<bool, VmmError> {
        Ok(false)
    }

    fn admitted_around(&self, _: u64) -> Option<Range<u64>> {
        Some(0..u64::MAX)
    }

    fn mapped(&mut self, _: &Helper, _: &Region) -> Result<(), VmmError> {
        Ok(())
    }

    fn is_reusable(&self) -> bool {
        true
    }
}
