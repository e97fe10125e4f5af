//! The processor's state that is not in the general registers.

use core::arch::asm;

use hindsight_abi::control::SavedRegisters;

use crate::shared::settings;

pub fn timestamp() -> u64 {
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { core::arch::x86_64::_rdtsc() }
}

/// Saves the guest's vector state in the XSAVE area at `area`, which is one of the ABI's.
pub fn save_vector(area: u64) {
    let components = settings().xcr0.get();
    // SAFETY: the ABI sets a page aside for each area.
    unsafe {
        asm!("xsave64 [{}]", in(reg) area, in("rax") components, in("rdx") 0, options(nostack))
    }
}

/// Saves the x87 and SSE registers there, whether or not they are in use.
pub fn save_legacy_vector(area: u64) {
    // SAFETY: the ABI sets a page aside for each area.
    unsafe { asm!("fxsave64 [{}]", in(reg) area, options(nostack)) }
}

/// Loads the guest's vector state from the XSAVE area at `area`, which is one of the ABI's.
pub fn load_vector(area: u64) {
    let components = settings().xcr0.get();
    // SAFETY: the runtime keeps nothing in the registers that this changes.
    unsafe {
        asm!("xrstor64 [{}]", in(reg) area, in("rax") components, in("rdx") 0, options(nostack))
    }
}

fn segment_bases() -> (u64, u64) {
    let (fs, gs);
    // SAFETY: the VMM has checked that the processor and the host allow these instructions.
    unsafe { asm!("rdfsbase {}", "rdgsbase {}", out(reg) fs, out(reg) gs, options(nostack, nomem)) }
    (fs, gs)
}

pub fn save_segment_bases(registers: &SavedRegisters) {
    let (fs, gs) = segment_bases();
    registers.fs_base.set(fs);
    registers.gs_base.set(gs);
}

/// They seldom change, and are slow to write.
pub fn load_segment_bases(registers: &SavedRegisters) {
    let (fs, gs) = (registers.fs_base.get(), registers.gs_base.get());
    if (fs, gs) != segment_bases() {
        // SAFETY: the runtime has no thread-local storage.
        unsafe {
            asm!("wrfsbase {}", "wrgsbase {}", in(reg) fs, in(reg) gs, options(nostack, nomem))
        }
    }
}

/// The core that the host's side runs on. Linux keeps that in the limit of a segment, for its vDSO.
pub fn core() -> u32 {
    const SELECTOR: u32 = 0x7b;
    let mut limit = u32::MAX;
    // SAFETY: it touches no memory, and changes nothing if there is no such segment.
    unsafe { asm!("lsl {:e}, {:e}", inout(reg) limit, in(reg) SELECTOR, options(nomem, nostack)) };
    limit & 0xfff
}
