//! Which rows of iced's opcode table a sequence may draw from.

use std::collections::BTreeMap;

use hindsight_vmm::VirtualCpu;
use iced_x86::{Code, CpuidFeature as F, FlowControl, Mnemonic as M, OpCodeOperandKind as K};

/// Every opcode of the virtual CPU that goes on to the next instruction and that has the same
/// result natively.
pub fn comparable(cpu: &VirtualCpu) -> Vec<Code> {
    let features = cpu.feature_names();
    let offered = |code: &Code| code.cpuid_features().iter().all(|&set| has(&features, set));
    // QEMU's CPU takes a base that is not canonical, where a real one faults.
    let is_emulated = VirtualCpu::is_emulated();
    let is_unfit = |code: Code| is_emulated && matches!(code.mnemonic(), M::Wrfsbase | M::Wrgsbase);
    let is_fit = |&code: &Code| !is_trap(code) && !sets_flags_freely(code) && !is_unfit(code);
    straight().filter(offered).filter(is_fit).collect()
}

/// The opcodes that Hindsight answers itself, with a constant or a canonical form.
pub fn constant_traps() -> Vec<Code> {
    straight().filter(|&code| is_trap(code) && !is_external(code)).collect()
}

/// The opcodes whose result comes from outside the machine.
pub fn external_traps() -> Vec<Code> {
    straight().filter(|&code| is_external(code)).collect()
}

/// Opcodes of features that the virtual CPU lacks, apart from those that have an older meaning.
pub fn withheld(cpu: &VirtualCpu) -> Vec<Code> {
    let features = cpu.feature_names();
    let lacks = |&set: &F| {
        let is_vector = format!("{set:?}").starts_with("AVX");
        let is_other =
            matches!(set, F::BMI2 | F::ADX | F::SHA | F::PKU | F::WAITPKG | F::RTM | F::AES);
        (is_vector || is_other) && !has(&features, set)
    };
    straight().filter(|code| code.cpuid_features().iter().any(lacks)).collect()
}

/// Groups opcodes by feature, so that a small set is drawn as often as a large one.
pub fn by_feature(codes: &[Code]) -> Vec<Vec<Code>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &code in codes {
        groups.entry(code.cpuid_features().last()).or_default().push(code);
    }
    groups.into_values().collect()
}

pub fn can_name_memory(code: Code) -> bool {
    code.op_code().op_kinds().iter().any(|kind| {
        let name = format!("{kind:?}");
        name.contains("mem") || name.starts_with("seg_r") || name.starts_with("es_")
    })
}

/// A move of a whole MMX or vector register, or a cache flush.
pub fn is_plain_move(code: Code) -> bool {
    let name = format!("{:?}", code.mnemonic()).to_lowercase();
    let families = ["movq", "movap", "movup", "movdq", "movnt", "clflush", "clwb"];
    families.iter().any(|family| name.trim_start_matches('v').starts_with(family))
}

pub fn is_basic(code: Code) -> bool {
    code.cpuid_features().iter().all(|&set| is_base_set(set))
}

pub fn uses_x87_registers(code: Code) -> bool {
    let kinds = code.op_code().op_kinds();
    code.cpuid_features().iter().any(|set| matches!(set, F::FPU | F::FPU287 | F::FPU387 | F::MMX))
        || kinds.iter().any(|kind| matches!(kind, K::mm_reg | K::mm_rm | K::mm_or_mem))
}

fn straight() -> impl Iterator<Item = Code> {
    Code::values().filter(|code| {
        let row = code.op_code();
        // A row with `fwait` is two instructions, each of which has a row of its own.
        let real = row.is_instruction() && row.mode64() && !row.fwait();
        let everywhere = row.intel_decoder64() && row.amd_decoder64();
        let by_default = row.decoder_option() == 0 && !row.is_reserved_nop();
        real && everywhere && by_default && code.flow_control() == FlowControl::Next
    })
}

fn is_base_set(set: F) -> bool {
    matches!(set, F::INTEL8086 | F::INTEL186 | F::INTEL286 | F::INTEL386 | F::INTEL486 | F::X64)
}

fn has(features: &[&str], set: F) -> bool {
    let name = match set {
        F::MULTIBYTENOP | F::PAUSE | F::PREFETCHW | F::CET_IBT => return true,
        _ if is_base_set(set) => return true,
        F::FPU287 | F::FPU387 => "fpu".to_owned(),
        F::SSE3 => "pni".to_owned(),
        F::CMPXCHG16B => "cx16".to_owned(),
        F::CLFSH => "clflush".to_owned(),
        F::LZCNT => "abm".to_owned(),
        F::SHA => "shani".to_owned(),
        _ => format!("{set:?}").to_lowercase().replace('_', ""),
    };
    features.iter().any(|feature| feature.replace('_', "") == name)
}

/// `popf` could turn alignment checks on, which Hindsight does not carry out, so it appears only
/// with chosen values.
fn sets_flags_freely(code: Code) -> bool {
    matches!(code.mnemonic(), M::Popf | M::Popfq)
}

fn is_external(code: Code) -> bool {
    matches!(code.mnemonic(), M::Rdtsc | M::Rdtscp | M::Rdrand | M::Rdseed)
}

/// Natively these show the host: its clock, its descriptor tables, its kernel's way with a
/// privileged instruction, its vendor's `xsave` and the x87's pointers.
fn is_trap(code: Code) -> bool {
    let row = code.op_code();
    let names_segment =
        row.op_kinds().iter().any(|kind| matches!(kind, K::seg_reg | K::fs | K::gs));
    let shows_host = matches!(
        code.mnemonic(),
        M::Cpuid | M::Rdpid | M::Rdpmc | M::Xgetbv | M::Rdpkru | M::Fnstenv | M::Fnsave
    );
    let uses_descriptors = matches!(
        code.mnemonic(),
        M::Sgdt | M::Sidt | M::Sldt | M::Str | M::Smsw | M::Lsl | M::Lar | M::Verr | M::Verw
    ) || matches!(code.mnemonic(), M::Lfs | M::Lgs | M::Lss);
    let saves_state = code
        .cpuid_features()
        .iter()
        .any(|set| matches!(set, F::FXSR | F::XSAVE | F::XSAVEC | F::XSAVEOPT));
    let privileged = row.is_privileged() && is_basic(code) && code.mnemonic() != M::Mov;
    names_segment
        || shows_host
        || uses_descriptors
        || saves_state
        || privileged
        || is_external(code)
        || row.op_kinds().iter().any(|kind| matches!(kind, K::cr_reg | K::dr_reg))
}
