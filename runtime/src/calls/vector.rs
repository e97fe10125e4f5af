//! `xsave`, `xsavec` and `xrstor` as the dynamic loader uses them, around each symbol that it binds lazily.
//!
//! They are no events, so the result must be exactly that of the translator's emulation, which does every other case.

use core::arch::asm;

use hindsight_abi::fast_path::Use;
use hindsight_abi::{Answered, SyscallSite};

use super::memory::{read, require, write};
use super::{RAX, RSP, Slow, register};
use crate::shared::{control, settings};

const X87: u64 = 1;
const SSE: u64 = 2;
const AVX: u64 = 4;
const COMPACTED: u64 = 1 << 63;
const INITIAL_MXCSR: u32 = 0x1f80;
const MXCSR_MASK: u32 = 0xffff;

// Offsets in an area.
const MXCSR: u64 = 24;
const XMM: u64 = 160;
const IN_USE: u64 = 512;
const FORMAT: u64 = 520;
const HEADER_END: u64 = 576;

/// The bit, the offset and the length of each component that a compacted area has. Up to AVX, a standard one is alike.
fn components(requested: u64) -> impl Iterator<Item = (u64, u64, u64)> {
    let mut end = HEADER_END;
    let extended = [(1 << 2, 256), (1 << 5, 64), (1 << 6, 512), (1 << 7, 1024)].into_iter();
    let placed = extended.filter(move |(bit, _)| requested & bit != 0).map(move |(bit, len)| {
        end += len;
        (bit, end - len, len)
    });
    core::iter::once((SSE, XMM, 256)).chain(placed)
}

fn words(start: u64, len: u64) -> impl Iterator<Item = u64> {
    (0..len / 8).map(move |index| start + 8 * index)
}

#[inline(never)]
pub fn transfer(site: &SyscallSite) -> Result<(), Slow> {
    let (area, requested) =
        (register(RSP).wrapping_add(site.offset.into()), register(RAX) & settings().xcr0.get());
    let len = components(requested).fold(HEADER_END, |end, (_, at, len)| end.max(at + len));
    if requested & (X87 | SSE) != SSE || !area.is_multiple_of(64) {
        return Err(Slow);
    }
    let restores = site.instruction == Answered::Xrstor as u8;
    require(area, len, if restores { Use::Load } else { Use::Store })?;
    let is_compacted = if restores {
        read::<u64>(area + FORMAT) != 0
    } else {
        site.instruction == Answered::Xsavec as u8
    };
    if !is_compacted && requested & !(SSE | AVX) != 0 {
        return Err(Slow);
    }
    if restores {
        return restore(area, requested, is_compacted);
    }
    if is_compacted {
        control().has_compacted.set(1);
    }
    save(area, requested, is_compacted);
    Ok(())
}

/// The processor may leave out what it knows to be initial, and may count other zeros as in use.
fn save(area: u64, requested: u64, is_compacted: bool) {
    // SAFETY: a window holds the area, which is aligned.
    unsafe {
        match is_compacted {
            true => {
                asm!("xsavec [{}]", in(reg) area, in("rax") requested, in("rdx") 0, options(nostack))
            }
            false => {
                asm!("xsave [{}]", in(reg) area, in("rax") requested, in("rdx") 0, options(nostack))
            }
        }
        asm!("stmxcsr [{}]", in(reg) area + MXCSR, options(nostack));
    }
    let saved: u64 = read(area + IN_USE);
    let mut in_use = if read::<u32>(area + MXCSR) == INITIAL_MXCSR { 0 } else { SSE };
    for (bit, at, len) in components(requested) {
        if saved & bit == 0 {
            words(area + at, len).for_each(|word| write(word, 0_u64));
        } else if words(area + at, len).any(|word| read::<u64>(word) != 0) {
            in_use |= bit;
        }
    }
    write(area + MXCSR + 4, MXCSR_MASK);
    write(area + IN_USE, in_use | saved & !requested);
}

fn restore(area: u64, requested: u64, is_compacted: bool) -> Result<(), Slow> {
    let in_use: u64 = read(area + IN_USE);
    let mxcsr = if is_compacted && in_use & SSE == 0 { INITIAL_MXCSR } else { read(area + MXCSR) };
    // A processor without `xsavec` would fault, where the emulation does not.
    let is_known =
        || control().has_compacted.is_set() && read::<u64>(area + FORMAT) == requested | COMPACTED;
    let is_valid = (!is_compacted || is_known())
        && in_use & !requested == 0
        && mxcsr & !MXCSR_MASK == 0
        && words(area + FORMAT + 8, HEADER_END - FORMAT - 8).all(|word| read::<u64>(word) == 0);
    if !is_valid {
        return Err(Slow);
    }
    // SAFETY: a window holds the area, and it is valid. The runtime keeps nothing in the registers that change.
    unsafe {
        asm!(
            "xrstor [{area}]", "ldmxcsr [{mxcsr}]",
            area = in(reg) area, mxcsr = in(reg) &raw const mxcsr, in("rax") requested, in("rdx") 0, options(nostack),
        );
    }
    Ok(())
}
