//! Whether an instruction that faulted raises a protection fault (#GP or #SS), or a page fault.
//!
//! Hosts disagree about which addresses they refuse with the former. Intel's LASS refuses the whole
//! upper half. AMD refuses an `fs` or `gs` offset that is not canonical until the base is added. A host
//! with 57-bit addresses refuses fewer. The virtual CPU has 48 bits and no LASS, so the host is believed
//! only where all agree.

use iced_x86::{EncodingKind, Mnemonic as M};

use crate::classify::is_canonical;
use crate::emulate::Raise;
use crate::operands::{Decoded, MemoryUse};

impl Decoded {
    /// The exception that the virtual CPU raises before it looks for the pages of `uses`, if it raises
    /// one. `host_refused` says that the host raised something other than a page fault.
    pub fn protection_fault(&self, uses: &[MemoryUse], host_refused: bool) -> Option<Raise> {
        let last = |it: &MemoryUse| it.address.wrapping_add(it.len.max(1) - 1);
        let is_wild = |it: &&MemoryUse| !is_canonical(it.address) || !is_canonical(last(it));
        if let Some(wild) = uses.iter().find(is_wild) {
            return Some(if wild.stack { Raise::StackSegment } else { Raise::GeneralProtection });
        }
        // Below the upper half, the cause is a misaligned operand or a reserved bit. In it, the cause
        // may be the host's own. With a segment base it always counts as such, as it does in format 1.
        let has_cause = uses.iter().find(|it| it.address >> 63 != 0).is_none_or(|upper| {
            !self.has_segment_base() && !upper.address.is_multiple_of(self.alignment())
        });
        (host_refused && has_cause).then_some(Raise::GeneralProtection)
    }

    /// What its memory operand must be a multiple of.
    fn alignment(&self) -> u64 {
        let len = self.0.memory_size().size() as u64;
        let is_strict = match self.0.mnemonic() {
            M::Movups | M::Movupd | M::Movdqu | M::Lddqu | M::Maskmovdqu => false,
            M::Pcmpestri | M::Pcmpestri64 | M::Pcmpestrm | M::Pcmpestrm64 => false,
            M::Pcmpistri | M::Pcmpistrm => false,
            M::Vmovaps | M::Vmovapd | M::Vmovdqa | M::Vmovdqa32 | M::Vmovdqa64 => true,
            M::Vmovntps | M::Vmovntpd | M::Vmovntdq | M::Vmovntdqa => true,
            _ => self.0.encoding() == EncodingKind::Legacy && len == 16,
        };
        if is_strict { len } else { 1 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::classify::decoder;
    use crate::{CpuLevel, Registers, VectorState, VirtualCpu};

    const UPPER_HALF: u64 = 0xffff_9000_0000_0000;
    const VSYSCALL_PAGE: u64 = 0xffff_ffff_ff60_0000;
    const LOAD: &[u8] = &[0x48, 0x8b, 0x03]; // mov rax, [rbx]
    const PUSH: &[u8] = &[0x50];
    const MOVAPS: &[u8] = &[0x0f, 0x28, 0x03];
    const MOVUPS: &[u8] = &[0x0f, 0x10, 0x03];

    /// The answers for a host that raised a page fault, and for one that refused.
    fn faults(bytes: &[u8], address: u64) -> [Option<Raise>; 2] {
        let decoded = Decoded(decoder(bytes, 0x1000).decode());
        let registers = Registers { rbx: address, rsp: address + 8, ..Registers::default() };
        let vector = VectorState::initial(&VirtualCpu::new(CpuLevel::V2));
        [false, true]
            .map(|host| decoded.protection_fault(&decoded.memory_uses(&registers, &vector), host))
    }

    #[test]
    fn the_upper_half_gives_a_page_fault_with_or_without_lass() {
        for address in [UPPER_HALF, VSYSCALL_PAGE] {
            for bytes in [LOAD, PUSH, MOVAPS, MOVUPS] {
                assert_eq!(faults(bytes, address), [None; 2], "{bytes:x?}");
            }
            assert_eq!(faults(MOVUPS, address + 4), [None; 2]);
            assert_eq!(faults(MOVAPS, address + 4)[1], Some(Raise::GeneralProtection));
        }
    }

    #[test]
    fn addresses_have_48_bits_on_every_host() {
        assert_eq!(faults(LOAD, (1 << 47) - 4), [Some(Raise::GeneralProtection); 2]);
        assert_eq!(faults(PUSH, 1 << 50), [Some(Raise::StackSegment); 2]);
    }
}
