//! The two ways to run translated code in a helper.

mod device;
mod kvm;
mod process;
mod slots;
mod tables;

use std::ops::Range;
use std::rc::Rc;
use std::time::{Duration, Instant};

use crate::error::VmmError;
use crate::helper::{Helper, HelperPool};
use crate::regions::{Region, RegionMap};

/// What differs between platforms once a helper is set up.
pub trait Platform {
    /// The guest touched `address` and the processor found no page. Says whether the platform was at
    /// fault and has mended it, so that the access can be tried again.
    fn admit(
        &mut self,
        helper: &Helper,
        regions: &RegionMap,
        address: u64,
    ) -> Result<bool, VmmError>;

    /// Addresses around this one at which an access would find no need for [`Self::admit`].
    fn admitted_around(&self, address: u64) -> Option<Range<u64>>;

    fn has_admitted(&self, address: u64) -> bool {
        self.admitted_around(address).is_some()
    }

    /// `region` has just been mapped.
    fn mapped(&mut self, helper: &Helper, region: &Region) -> Result<(), VmmError>;

    /// From now on guest code must reach all that the helper has mapped.
    fn admit_all(&mut self, _helper: &Helper) -> Result<(), VmmError> {
        Ok(())
    }

    /// A task has been killed, perhaps while it ran guest code. Lets another take commands.
    fn recover(&self, _helper: &Helper) -> Result<(), VmmError> {
        Ok(())
    }

    /// How many times in a row an instruction may be refused, though the processor would run it, with the stack
    /// pointer at `rsp`.
    fn false_refusals(&self, _rsp: u64) -> u32 {
        0
    }

    /// Whether another space could do all here that it could in a new helper.
    fn is_reusable(&self) -> bool;
}

/// For a helper that never runs guest code.
pub fn none() -> Box<dyn Platform> {
    Box::new(process::Process)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PlatformKind {
    /// Guest code runs in ring 3 of a VM that the helper owns.
    Kvm,
    /// Guest code runs in the helper itself.
    Process,
}

#[derive(Clone, Copy, Debug)]
pub struct Probe {
    /// The median time for the guest to reach the VMM and be resumed, with no spinning.
    pub exit_time: Duration,
    /// KVM works without the processor's help, which makes exits and page faults slow.
    pub software: bool,
}

impl PlatformKind {
    pub const ALL: [Self; 2] = [Self::Kvm, Self::Process];

    pub fn name(self) -> &'static str {
        match self {
            Self::Kvm => "kvm",
            Self::Process => "process",
        }
    }

    /// kvm, unless it is missing or software-only.
    pub fn auto() -> Self {
        if !kvm::is_software() && Self::Kvm.probe().is_ok() { Self::Kvm } else { Self::Process }
    }

    /// What each page costs to touch again after a fork, where that is far more than Linux's own cost.
    pub(crate) fn refault_time(self) -> Option<Duration> {
        (self == Self::Kvm && kvm::is_software()).then_some(Duration::from_micros(100))
    }

    /// Starts a guest on the platform, and times its exits.
    pub fn probe(self) -> Result<Probe, VmmError> {
        let (helper, _platform) = self.start(&self.pool(false)?, 0b11)?;
        helper.set_spin_limit(Duration::ZERO);
        let mut times = [Duration::ZERO; 9];
        for time in &mut times {
            let start = Instant::now();
            helper.save_vector()?;
            *time = start.elapsed();
        }
        times.sort();
        Ok(Probe {
            exit_time: times[times.len() / 2],
            software: self == Self::Kvm && kvm::is_software(),
        })
    }

    pub(crate) fn pool(self, is_real: bool) -> Result<Rc<HelperPool>, VmmError> {
        match lack_of_host() {
            Some(lack) => Err(self.unavailable(lack)),
            None => HelperPool::new(is_real).map_err(|error| self.unavailable(error)),
        }
    }

    /// Starts a helper that is ready to run code with the vector state in `xcr0`.
    pub(crate) fn start(
        self,
        pool: &Rc<HelperPool>,
        xcr0: u64,
    ) -> Result<(Helper, Box<dyn Platform>), VmmError> {
        let start = || -> Result<(Helper, Box<dyn Platform>), VmmError> {
            let helper = match &pool.board {
                Some(board) => Helper::spawn_real(pool, board)?,
                None => Helper::spawn(pool)?,
            };
            helper.map_cache(self.cache_protection())?;
            if !helper.is_real() {
                process::catch_faults(&helper)?;
                helper.confine()?;
            }
            let platform = self.install(&helper, xcr0)?;
            Ok((helper, platform))
        };
        start().map_err(|error| match error.into_refusal() {
            refused @ VmmError::Refused(_) => refused,
            error => self.unavailable(error),
        })
    }

    pub(crate) fn cache_protection(self) -> i32 {
        match self {
            Self::Kvm => kvm::CACHE_PROTECTION,
            Self::Process => process::CACHE_PROTECTION,
        }
    }

    fn unavailable(self, reason: impl ToString) -> VmmError {
        VmmError::Unavailable { platform: self.name(), reason: reason.to_string() }
    }

    /// Sets up a helper that is new or newly forked.
    pub(crate) fn install(self, helper: &Helper, xcr0: u64) -> Result<Box<dyn Platform>, VmmError> {
        helper.set_spin_limit(process::SPIN_LIMIT);
        helper.shared().settings().xcr0.set(xcr0);

        Ok(match self {
            Self::Kvm => Box::new(kvm::Kvm::start(helper, xcr0)?),
            Self::Process => {
                helper.protect_cache(process::CACHE_PROTECTION)?;
                Box::new(process::Process)
            }
        })
    }
}

/// What both platforms need, and this host lacks.
fn lack_of_host() -> Option<&'static str> {
    const HWCAP2_FSGSBASE: usize = 2;
    if !is_x86_feature_detected!("xsave") {
        Some("this processor has no XSAVE")
    } else if rustix::param::linux_hwcap().1 & HWCAP2_FSGSBASE == 0 {
        Some("FSGSBASE is off; it needs Linux 5.9 and a processor from 2012 or later")
    } else {
        None
    }
}
