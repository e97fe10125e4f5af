//! What the VMM can ask of KVM itself: all that concerns `/dev/kvm`, and no one VM.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;

use kvm_bindings::{CpuId, KVM_API_VERSION, KVM_MAX_CPUID_ENTRIES};
use kvm_ioctls::Cap;

use crate::error::{Doing, VmmError};
use crate::helper::Helper;

const OPEN: &str = "open /dev/kvm";

/// What this host's KVM can do.
pub struct Device {
    pub most_slots: u64,
    /// All the features that a vCPU can have.
    pub cpuid: CpuId,
}

impl Device {
    /// Fails unless KVM has all that the platform needs.
    pub fn query() -> Result<Self, VmmError> {
        let kvm = kvm_ioctls::Kvm::new().doing(OPEN)?;
        let version = u32::try_from(kvm.get_api_version());
        let version = version.map_err(|_| io::Error::last_os_error()).doing("use /dev/kvm")?;
        if version != KVM_API_VERSION || !kvm.check_extension(Cap::SyncRegs) {
            return Err(io::ErrorKind::Unsupported).doing("use this version of /dev/kvm");
        }
        let cpuid =
            kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("set a vCPU's features")?;
        Ok(Self { most_slots: kvm.get_nr_memslots() as u64, cpuid })
    }

    /// How many bits a guest-physical address has.
    pub fn physical_bits(&self) -> u32 {
        const ADDRESS_SIZES: u32 = 0x8000_0008;
        let sizes = self.cpuid.as_slice().iter().find(|entry| entry.function == ADDRESS_SIZES);
        sizes.map_or(36, |entry| (entry.eax & 0xff).clamp(36, 46))
    }

    /// Gives the helper a descriptor with which to create a VM, and says what number it has there.
    pub fn lend_to(&self, helper: &Helper) -> Result<u64, VmmError> {
        helper.lend(File::options().read(true).write(true).open("/dev/kvm").doing(OPEN)?.as_fd())
    }
}
