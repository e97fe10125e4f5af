//! The kvm platform: the helper owns a VM, and translated code runs in its ring 3.
//!
//! A VM belongs to the address space that made it, and KVM refuses its ioctls to any other. So the
//! helper makes those here, with their arguments in shared memory. [`Device`] has the rest.

use std::mem::offset_of;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use hindsight_abi::EntryPoint;
use hindsight_abi::control::{self, Command};
use hindsight_abi::kvm::{self as abi, KvmRun};
use hindsight_abi::layout::{KVM_RUN, PLATFORM, VECTOR};
use hindsight_replay_log::{Backing, PAGE_SIZE, UserAddr};
use hindsight_translator::flags;
use kvm_bindings::{KVM_CAP_EXIT_ON_EMULATION_FAILURE, kvm_enable_cap};
use kvm_bindings::{kvm_regs, kvm_run, kvm_sregs, kvm_xcrs};
use rustix::ioctl::opcode;
use zerocopy::IntoBytes;

use super::device::Device;
use super::slots::{Extent, Slots};
use super::tables::{self, IOCTL_AREA, PageTables};
use super::{Platform, process};
use crate::error::{Doing, VmmError};
use crate::helper::real::Own;
use crate::helper::{Helper, arg};
use crate::regions::{Region, RegionMap};

const KVMIO: u8 = 0xae;
const CREATE_VM: u32 = opcode::none(KVMIO, 1);
const CREATE_VCPU: u32 = opcode::none(KVMIO, 0x41);
const SET_USER_MEMORY_REGION: u32 = opcode::write::<[u64; 4]>(KVMIO, 0x46);
const SET_TSS_ADDR: u32 = opcode::none(KVMIO, 0x47);
const SET_REGS: u32 = opcode::write::<kvm_regs>(KVMIO, 0x82);
const GET_SREGS: u32 = opcode::read::<kvm_sregs>(KVMIO, 0x83);
const SET_SREGS: u32 = opcode::write::<kvm_sregs>(KVMIO, 0x84);
const SET_CPUID2: u32 = opcode::write::<u64>(KVMIO, 0x90);
const ENABLE_CAP: u32 = opcode::write::<kvm_enable_cap>(KVMIO, 0xa3);
const SET_XCRS: u32 = opcode::write::<kvm_xcrs>(KVMIO, 0xa7);

// The runtime cannot depend on kvm-bindings, and has its own copy of these.
const _: () = assert!(
    offset_of!(KvmRun, exit_reason) == offset_of!(kvm_run, exit_reason)
        && offset_of!(KvmRun, suberror) == offset_of!(kvm_run, __bindgen_anon_1.internal.suberror)
        && offset_of!(KvmRun, valid_regs) == offset_of!(kvm_run, kvm_valid_regs)
        && offset_of!(KvmRun, dirty_regs) == offset_of!(kvm_run, kvm_dirty_regs)
        && offset_of!(KvmRun, rip) == offset_of!(kvm_run, s.regs.regs.rip)
        && abi::EXIT_IO == kvm_bindings::KVM_EXIT_IO
        && abi::EXIT_INTERNAL_ERROR == kvm_bindings::KVM_EXIT_INTERNAL_ERROR
        && abi::INTERNAL_ERROR_EMULATION == kvm_bindings::KVM_INTERNAL_ERROR_EMULATION
        && abi::SYNC_X86_REGS == kvm_bindings::KVM_SYNC_X86_REGS as u64
);

/// Lets ring 3 ring the doorbell. The guest never sees it, as `pushf` is emulated.
const IOPL_3: u64 = 3 << 12;
/// In CR0: x87, MMX and vector instructions raise #NM.
const TASK_SWITCHED: u64 = 1 << 3;

/// Over three times an exit on software KVM.
const SOFTWARE_SPIN_LIMIT: Duration = Duration::from_micros(400);
/// On software KVM the first touch of a page is nine times cheaper if it is resident, and cheaper
/// still in a huge page. Mappings up to the first size are populated, and up to the second get those.
const POPULATE_UP_TO: u64 = 512 << 10;
const HUGE_PAGES_UP_TO: u64 = 16 << 30;

/// Whether KVM here runs guests without the processor's help.
pub fn is_software() -> bool {
    !["kvm_intel", "kvm_amd"]
        .iter()
        .any(|module| Path::new("/sys/module").join(module).join("parameters").exists())
        || is_pvm()
}

/// Unlike [`is_software`], this is no guess: it is false where `/sys` is hidden.
fn is_pvm() -> bool {
    Path::new("/sys/module/kvm_pvm").exists()
}

/// The guest's page tables keep it from writing the cache. The host's allow it, as KVM maps pages
/// ahead of need only if they are writable.
pub const CACHE_PROTECTION: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub struct Kvm {
    tables: PageTables,
    slots: Slots,
    software: bool,
    /// The guest has outgrown the VM, and runs in the helper itself.
    has_left: bool,
}

fn ioctl(
    helper: &Helper,
    action: &'static str,
    descriptor: u64,
    request: u32,
    argument: u64,
) -> Result<u64, VmmError> {
    helper.require(action, libc::SYS_ioctl, &[descriptor, request.into(), argument])
}

impl Kvm {
    pub fn start(helper: &Helper, xcr0: u64) -> Result<Self, VmmError> {
        let device = Device::query()?;
        helper.protect_cache(CACHE_PROTECTION)?;
        helper.map_shared(PLATFORM, libc::PROT_READ | libc::PROT_WRITE)?;
        helper.without_descriptor_limit(|| {
            let descriptor = device.lend_to(helper)?;
            let vm = ioctl(helper, "create a VM", descriptor, CREATE_VM, 0)?;
            helper.close(descriptor)?;
            ioctl(helper, "create a VM", vm, SET_TSS_ADDR, 0xfffb_d000)?;
            let vcpu = ioctl(helper, "create a vCPU", vm, CREATE_VCPU, 0)?;
            helper.keep(vcpu, Own::Vcpu)?;
            helper.keep(vm, Own::Vm)
        })?;
        let (vm, vcpu) = (helper.own(Own::Vm)?, helper.own(Own::Vcpu)?);
        let (protection, sharing) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        helper.require(
            "map a vCPU",
            libc::SYS_mmap,
            &[KVM_RUN.address(), PAGE_SIZE, arg(protection), arg(sharing), vcpu, 0],
        )?;
        set_cpuid(helper, &device, vcpu)?;

        let (slots, own) = Slots::new(device.most_slots, device.physical_bits());
        let tables = PageTables::new(helper.shared())?;
        let kvm = Self { tables, slots, software: is_software(), has_left: false };
        kvm.add_slots(helper, &own)?;
        set_registers(helper, vcpu, xcr0)?;
        helper.set_vcpu(vcpu);
        helper.set_spin_limit(if kvm.software { SOFTWARE_SPIN_LIMIT } else { process::SPIN_LIMIT });
        if kvm.software && is_pvm() {
            disarm_emulator(helper, vm, vcpu)?;
        } else {
            first_run(helper)?;
        }
        Ok(kvm)
    }

    fn set_slot(&self, helper: &Helper, slot: [u64; 4]) -> Result<(), VmmError> {
        let (vm, slot) = (helper.own(Own::Vm)?, helper.scratch(0, slot.as_bytes()));
        ioctl(helper, "change a VM's memory", vm, SET_USER_MEMORY_REGION, slot).map(drop)
    }

    fn add_slots(&self, helper: &Helper, extent: &Extent) -> Result<(), VmmError> {
        extent.slots().try_for_each(|slot| self.set_slot(helper, slot))
    }

    /// Makes room by deleting all slots but the first. Those that are needed again will fault.
    fn delete_slots(&mut self, helper: &Helper, regions: &RegionMap) -> Result<(), VmmError> {
        let deleted = self.slots.clear(regions);
        self.tables.clear(helper.shared())?;
        for Extent { range, physical, .. } in self.slots.extents() {
            self.tables.map(helper.shared(), range.clone(), *physical)?;
        }
        deleted.into_iter().try_for_each(|number| self.set_slot(helper, [number, 0, 0, 0]))
    }

    /// Goes on as the process platform does, which the guest cannot tell.
    fn leave(&mut self, helper: &Helper) -> Result<(), VmmError> {
        let vector = helper.save_vector()?;
        helper.require("end a VM", libc::SYS_munmap, &[KVM_RUN.address(), PAGE_SIZE])?;
        helper.require(
            "end a VM",
            libc::SYS_munmap,
            &[PLATFORM.start, PLATFORM.end - PLATFORM.start],
        )?;
        helper.set_vcpu(0);
        [Own::Vcpu, Own::Vm].into_iter().try_for_each(|own| helper.close(helper.own(own)?))?;
        helper.protect_cache(process::CACHE_PROTECTION)?;
        helper.set_spin_limit(process::SPIN_LIMIT);
        helper.shared().write(VECTOR, &vector);
        self.has_left = true;
        helper.call(Command::LoadVector)
    }
}

impl Platform for Kvm {
    fn admit(
        &mut self,
        helper: &Helper,
        regions: &RegionMap,
        address: u64,
    ) -> Result<bool, VmmError> {
        let region = regions.find(UserAddr(address)).filter(|it| it.protection.allows_loads());
        let Some(region) = region.filter(|_| !self.has_admitted(address)) else { return Ok(false) };
        if self.slots.is_full() {
            // Each access would soon cost a slot, which is thousands of times its own time.
            if self.slots.is_thrashing() {
                return self.leave(helper).map(|()| true);
            }
            self.delete_slots(helper, regions)?;
        }
        let extent = self.slots.add(address, region.range);
        self.add_slots(helper, &extent)?;
        self.tables.map(helper.shared(), extent.range, extent.physical)?;
        Ok(true)
    }

    fn admit_all(&mut self, helper: &Helper) -> Result<(), VmmError> {
        if self.has_left { Ok(()) } else { self.leave(helper) }
    }

    fn recover(&self, helper: &Helper) -> Result<(), VmmError> {
        match self.has_left {
            true => Ok(()),
            false => {
                set_registers(helper, helper.own(Own::Vcpu)?, helper.shared().settings().xcr0.get())
            }
        }
    }

    fn admitted_around(&self, address: u64) -> Option<Range<u64>> {
        if self.has_left { Some(0..u64::MAX) } else { self.slots.around(address) }
    }

    fn mapped(&mut self, helper: &Helper, region: &Region) -> Result<(), VmmError> {
        let advice = match (region.range.len(), region.backing) {
            _ if !self.software || self.has_left || !region.protection.write => return Ok(()),
            (..=POPULATE_UP_TO, Backing::Anonymous) => libc::MADV_POPULATE_WRITE,
            (..=HUGE_PAGES_UP_TO, Backing::Anonymous) => libc::MADV_HUGEPAGE,
            _ => return Ok(()),
        };
        // It is only advice, which an older kernel may not know.
        helper
            .syscall(libc::SYS_madvise, &[region.range.start.0, region.range.len(), arg(advice)])
            .map(drop)
    }

    /// PVM does not give the processor back to a guest whose stack pointer is no user address. After an interrupt
    /// or a first touch of a page it emulates instead, and raises an exception at an instruction that it lacks.
    /// An entry from the runtime runs that one natively, but for its own first touches, of which a gather has 34.
    fn false_refusals(&self, rsp: u64) -> u32 {
        if self.software && !self.has_left && rsp >> 47 != 0 { 40 } else { 0 }
    }

    fn is_reusable(&self) -> bool {
        !self.has_left && self.slots.has_windows_left()
    }
}

/// Runs the vCPU, and says whether it can use its vector registers. KVM starts a thread of its own
/// now, which a limit on tasks may refuse.
fn first_run(helper: &Helper) -> Result<bool, VmmError> {
    helper.with_room(|| {
        helper.shared().slots().exit.set(0);
        helper.save_vector()?;
        let state = helper.shared().control();
        let (reason, result) = (state.kvm_exit_reason.get(), state.kvm_result.get());
        match (helper.exit(), i32::try_from(result.wrapping_neg())) {
            (control::KVM_FAILED, Ok(errno @ 1..)) => {
                Err(std::io::Error::from_raw_os_error(errno)).doing("start a VM")
            }
            (control::KVM_FAILED, _) => Err(VmmError::Kvm { reason, result: result.cast_signed() }),
            (exit, _) => Ok(exit != control::FAULTED),
        }
    })
}

/// PVM answers a general protection fault by emulating the instruction. Its emulator lacks
/// most instructions, and its MMX changes the x87 state before it faults. So the emulator is to say
/// when it gives up, and to refuse every x87, MMX and vector instruction: it obeys CR0.TS, which
/// PVM does not pass on to the processor. Makes the [`first_run`], which shows if one does.
fn disarm_emulator(helper: &Helper, vm: u64, vcpu: u64) -> Result<(), VmmError> {
    const ACTION: &str = "set a vCPU's registers";
    let mut request = [0u64; size_of::<kvm_enable_cap>() / 8];
    request[..2].copy_from_slice(&[KVM_CAP_EXIT_ON_EMULATION_FAILURE.into(), 1]);
    let request = helper.scratch(0, request.as_bytes());
    // Before Linux 5.14 it raises #UD instead.
    let _ = helper.syscall(libc::SYS_ioctl, &[vm, ENABLE_CAP.into(), request])?;
    let flip = || {
        let mut system = get_system_registers(helper, vcpu)?;
        system.cr0 ^= TASK_SWITCHED;
        ioctl(helper, ACTION, vcpu, SET_SREGS, helper.scratch(0, system.as_bytes())).map(drop)
    };
    flip()?;
    if first_run(helper)? { Ok(()) } else { flip() }
}

/// Gives the vCPU all that KVM supports. The guest's own `cpuid` never reaches it.
fn set_cpuid(helper: &Helper, device: &Device, vcpu: u64) -> Result<(), VmmError> {
    const ACTION: &str = "set a vCPU's features";
    let entries = device.cpuid.as_slice();
    // A `struct kvm_cpuid2`.
    let request = [(entries.len() as u64).as_bytes(), entries.as_bytes()].concat();
    helper.shared().fill(IOCTL_AREA, &request).doing(ACTION)?;
    ioctl(helper, ACTION, vcpu, SET_CPUID2, IOCTL_AREA).map(drop)
}

fn set_registers(helper: &Helper, vcpu: u64, xcr0: u64) -> Result<(), VmmError> {
    const ACTION: &str = "set a vCPU's registers";
    let mut system = get_system_registers(helper, vcpu)?;
    tables::describe_system(helper.shared(), &mut system)?;
    let mut extended = kvm_xcrs { nr_xcrs: 1, ..kvm_xcrs::default() };
    extended.xcrs[0].value = xcr0;
    let general = kvm_regs {
        rip: EntryPoint::Vcpu.address(),
        rflags: flags::FIXED | IOPL_3,
        ..kvm_regs::default()
    };
    for (request, bytes) in [
        (SET_SREGS, system.as_bytes()),
        (SET_XCRS, extended.as_bytes()),
        (SET_REGS, general.as_bytes()),
    ] {
        let argument = helper.scratch(0, bytes);
        ioctl(helper, ACTION, vcpu, request, argument)?;
    }
    Ok(())
}

fn get_system_registers(helper: &Helper, vcpu: u64) -> Result<kvm_sregs, VmmError> {
    const ACTION: &str = "set a vCPU's registers";
    let mut registers = kvm_sregs::default();
    ioctl(helper, ACTION, vcpu, GET_SREGS, IOCTL_AREA)?;
    helper.shared().fetch(IOCTL_AREA, registers.as_mut_bytes()).doing(ACTION)?;
    Ok(registers)
}
