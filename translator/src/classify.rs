//! Decides what becomes of each guest instruction.

use iced_x86::{Code, CpuidFeature, Decoder, DecoderOptions, FlowControl, Instruction};
use iced_x86::{Mnemonic as M, OpKind};

use crate::cpu::VirtualCpu;
use crate::exit::Hypercall;

pub const LONGEST_INSTRUCTION: usize = 15;
/// The length of an assertion's site, and of a hypercall.
pub const SITE_LEN: u64 = 9;
/// NOPs that no compiler emits. A 32-bit operand follows each.
const SITE: [u8; 5] = [0x4f, 0x0f, 0x1f, 0x84, 0xa5];
const HYPERCALL: [u8; 5] = [0x4f, 0x0f, 0x1f, 0x84, 0xa6];

/// Whether the start of an assertion's site is anywhere in `bytes`.
pub fn may_hold_site(bytes: &[u8]) -> bool {
    bytes.array_windows().any(|it| *it == SITE)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// Runs as it is, apart from a `rip`-relative operand.
    Plain,
    /// Runs as this other instruction.
    Replaced(Code),
    /// Plain, but stores x87 pointers, which are then zeroed: `len` bytes from `offset`.
    X87Environment {
        offset: u8,
        len: u8,
    },
    /// Left out of the translation.
    Nop,
    /// The site of an assertion.
    Site {
        body: u64,
    },
    Hypercall(Hypercall),
    Syscall,
    /// Leaves the cache, for [`crate::emulate()`].
    Emulated,
    Jump,
    Call,
    /// `jcc`
    Conditional,
    /// `loop` and `jrcxz`, which have no long form.
    Loop,
    IndirectJump,
    IndirectCall,
    Return,
}

impl Class {
    pub fn is_indirect_branch(self) -> bool {
        matches!(self, Self::IndirectJump | Self::IndirectCall | Self::Return)
    }
}

/// The virtual CPU has 48-bit addresses, whatever the host has.
pub fn is_canonical(address: u64) -> bool {
    address.wrapping_add(1 << 47) >> 48 == 0
}

/// With AMD's rules a 16-bit branch decodes as one, so that it can be refused.
pub fn decoder(bytes: &[u8], rip: u64) -> Decoder<'_> {
    Decoder::with_ip(64, bytes, rip, DecoderOptions::AMD)
}

/// `bytes` are exactly the instruction's.
pub fn classify(instruction: &Instruction, bytes: &[u8], cpu: &VirtualCpu) -> Class {
    if let Some(class) = hint(instruction, bytes).or_else(|| older_meaning(instruction, cpu)) {
        return class;
    }
    if is_undefined(instruction, cpu) || instruction.is_privileged() || is_special(instruction) {
        return Class::Emulated;
    }
    match instruction.code() {
        Code::Syscall => Class::Syscall,
        Code::Jmp_rel8_64 | Code::Jmp_rel32_64 => Class::Jump,
        Code::Call_rel32_64 => Class::Call,
        Code::Jmp_rm64 => Class::IndirectJump,
        Code::Call_rm64 => Class::IndirectCall,
        Code::Retnq | Code::Retnq_imm16 => Class::Return,
        code if let Some((offset, len)) = x87_pointers(code) => {
            Class::X87Environment { offset, len }
        }
        code if code.is_jcc_short_or_near() => Class::Conditional,
        code if code.is_loop() || code.is_loopcc() || code.is_jcx_short() => Class::Loop,
        _ if instruction.flow_control() == FlowControl::Next => Class::Plain,
        _ => Class::Emulated,
    }
}

/// The offset and the length of the pointers in the x87 environment that it stores, if it stores one.
pub fn x87_pointers(code: Code) -> Option<(u8, u8)> {
    match code {
        Code::Fnstenv_m28byte | Code::Fnsave_m108byte => Some((12, 14)),
        Code::Fnstenv_m14byte | Code::Fnsave_m94byte => Some((6, 8)),
        _ => None,
    }
}

/// Whether a jump in this function leads back to its first instruction.
pub fn loops_to_start(function: &[u8]) -> bool {
    let is_jump = |it: &Instruction| {
        matches!(
            it.flow_control(),
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch
        )
    };
    decoder(function, 0)
        .into_iter()
        .any(|it| is_jump(&it) && it.op0_kind() == OpKind::NearBranch64 && it.near_branch64() == 0)
}

/// Whether it is sure to change no register but the general ones and the flags.
pub fn is_integer_only(instruction: &Instruction) -> bool {
    use CpuidFeature::*;
    instruction.cpuid_features().iter().all(|feature| {
        let is_base =
            matches!(feature, INTEL8086 | INTEL186 | INTEL286 | INTEL386 | INTEL486 | X64);
        is_base
            || matches!(
                feature,
                CMOV | BMI1 | BMI2 | LZCNT | POPCNT | MOVBE | MULTIBYTENOP | CET_IBT
            )
    })
}

/// Whether the virtual CPU raises #UD for it.
pub fn is_undefined(instruction: &Instruction, cpu: &VirtualCpu) -> bool {
    // The vendors disagree about branches with a 16-bit operand size.
    let narrow_branch = instruction.op0_kind() == OpKind::NearBranch16
        || matches!(
            instruction.code(),
            Code::Jmp_rm16 | Code::Call_rm16 | Code::Retnw | Code::Retnw_imm16
        );
    let unknown = !cpu.knows(instruction) && instruction.mnemonic() != M::Xgetbv;
    narrow_branch || unknown || instruction.flow_control() == FlowControl::Exception
}

/// Instructions that older processors treat as NOPs stay NOPs.
fn hint(instruction: &Instruction, bytes: &[u8]) -> Option<Class> {
    match instruction.mnemonic() {
        M::Nop => Some(match bytes.split_last_chunk::<4>() {
            Some((head, &operand)) if head == SITE => {
                let distance = i32::from_le_bytes(operand).into();
                Class::Site { body: instruction.next_ip().wrapping_add_signed(distance) }
            }
            Some((head, &operand)) if head == HYPERCALL => {
                Class::Hypercall(u32::from_le_bytes(operand).into())
            }
            _ => Class::Nop,
        }),
        M::Reservednop
        | M::Pause
        | M::Endbr32
        | M::Endbr64
        | M::Rdsspd
        | M::Rdsspq
        | M::Cldemote
        | M::Prefetchit0
        | M::Prefetchit1
        | M::Prefetchwt1 => Some(Class::Nop),
        _ => None,
    }
}

/// Without their features, `tzcnt` and `lzcnt` are `bsf` and `bsr`. Compilers rely on the first.
fn older_meaning(instruction: &Instruction, cpu: &VirtualCpu) -> Option<Class> {
    let (feature, code) = match instruction.code() {
        Code::Tzcnt_r16_rm16 => (CpuidFeature::BMI1, Code::Bsf_r16_rm16),
        Code::Tzcnt_r32_rm32 => (CpuidFeature::BMI1, Code::Bsf_r32_rm32),
        Code::Tzcnt_r64_rm64 => (CpuidFeature::BMI1, Code::Bsf_r64_rm64),
        Code::Lzcnt_r16_rm16 => (CpuidFeature::LZCNT, Code::Bsr_r16_rm16),
        Code::Lzcnt_r32_rm32 => (CpuidFeature::LZCNT, Code::Bsr_r32_rm32),
        Code::Lzcnt_r64_rm64 => (CpuidFeature::LZCNT, Code::Bsr_r64_rm64),
        _ => return None,
    };
    (!cpu.has(feature)).then_some(Class::Replaced(code))
}

/// Instructions whose result would come from the host, the platform or the translator.
pub fn is_special(instruction: &Instruction) -> bool {
    match instruction.mnemonic() {
        M::Cpuid
        | M::Rdtsc
        | M::Rdtscp
        | M::Rdrand
        | M::Rdseed
        | M::Rdpid
        | M::Rdpmc
        | M::Xgetbv
        | M::Pushf
        | M::Pushfq
        | M::Popf
        | M::Popfq
        | M::Fxsave
        | M::Fxsave64
        | M::Fxrstor
        | M::Fxrstor64
        | M::Xsave
        | M::Xsave64
        | M::Xsavec
        | M::Xsavec64
        | M::Xsaveopt
        | M::Xsaveopt64
        | M::Xrstor
        | M::Xrstor64
        | M::Sgdt
        | M::Sidt
        | M::Sldt
        | M::Str
        | M::Smsw
        | M::Lsl
        | M::Lar
        | M::Verr
        | M::Verw
        | M::Lfs
        | M::Lgs
        | M::Lss => true,
        M::Mov | M::Push | M::Pop => (0..instruction.op_count()).any(|operand| {
            instruction.op_kind(operand) == OpKind::Register
                && instruction.op_register(operand).is_segment_register()
        }),
        _ => false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CpuLevel;

    fn class(bytes: &[u8]) -> Class {
        classify(&decoder(bytes, 0x1000).decode(), bytes, &VirtualCpu::new(CpuLevel::V2))
    }

    #[test]
    fn narrow_branches_are_refused_but_the_thread_local_call_is_not_one() {
        assert_eq!(class(&[0x66, 0xe8, 0, 0]), Class::Emulated);
        assert_eq!(class(&[0x66, 0xc3]), Class::Emulated);
        assert_eq!(class(&[0x66, 0x74, 0]), Class::Emulated);
        assert_eq!(class(&[0x66, 0x66, 0x48, 0xe8, 0, 0, 0, 0]), Class::Call);
    }

    #[test]
    fn hints_stay_nops_and_missing_features_do_not_run() {
        assert_eq!(class(&[0xf3, 0x0f, 0x1e, 0xfa]), Class::Nop); // endbr64
        assert_eq!(class(&[0xf3, 0x48, 0x0f, 0x1e, 0xc8]), Class::Nop); // rdsspq rax
        assert_eq!(class(&[0xc5, 0xf8, 0x77]), Class::Emulated); // vzeroupper
        assert_eq!(class(&[0xf3, 0x0f, 0xbc, 0xc0]), Class::Replaced(Code::Bsf_r32_rm32));
    }

    #[test]
    fn a_site_names_its_body() {
        let site = [0x4f, 0x0f, 0x1f, 0x84, 0xa5, 0xf0, 0xff, 0xff, 0xff];
        assert_eq!(class(&site), Class::Site { body: 0x1009 - 16 });
    }
}
