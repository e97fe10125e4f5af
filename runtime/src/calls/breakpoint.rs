//! Passing a breakpoint whose [condition](hindsight_abi::condition) is false.

use hindsight_abi::condition::{Subject, evaluate, general_register, take_entry};
use hindsight_abi::fast_path::Use;
use hindsight_abi::layout::{CONDITIONS, SITE_VECTOR};

use super::memory::{read, require};
use super::site_rip;
use crate::cpu;
use crate::shared::{control, pointer, settings};

const STACK_DEPTH: usize = 16;
const RIP: u16 = 16;
/// Their offset in what `fxsave` writes.
const XMM_REGISTERS: u64 = 160;

#[inline(never)]
pub fn is_passed() -> bool {
    // SAFETY: the VMM has written so many bytes there, and the guest cannot change them.
    let mut table = unsafe {
        core::slice::from_raw_parts(
            pointer(CONDITIONS.start),
            usize::try_from(settings().run.conditions_len.get()).unwrap_or(0),
        )
    };
    let (mut is_listed, mut thread) = (false, Thread { has_saved_vectors: false });
    while let Some((address, code)) = take_entry(&mut table) {
        if address == site_rip() {
            if evaluate(code, &mut [0; STACK_DEPTH], &mut thread) != Some(0) {
                return false;
            }
            is_listed = true;
        }
    }
    is_listed
}

struct Thread {
    has_saved_vectors: bool,
}

impl Subject for Thread {
    fn register(&mut self, number: u16) -> Option<u64> {
        match number {
            RIP => Some(site_rip()),
            _ => Some(control().registers.general.get(general_register(number)?)?.get()),
        }
    }

    fn vector(&mut self, number: u8) -> Option<u64> {
        if !core::mem::replace(&mut self.has_saved_vectors, true) {
            cpu::save_legacy_vector(SITE_VECTOR);
        }
        (number < 16).then(|| read(SITE_VECTOR + XMM_REGISTERS + 16 * u64::from(number)))
    }

    fn load(&mut self, address: u64, len: u8) -> Option<u64> {
        require(address, len.into(), Use::Load).ok()?;
        Some(match len {
            1 => read::<u8>(address).into(),
            2 => read::<u16>(address).into(),
            4 => read::<u32>(address).into(),
            _ => read(address),
        })
    }
}
