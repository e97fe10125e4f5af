//! The virtual CPU: which instructions the guest may use, and what `cpuid` tells it.

use std::arch::x86_64::__cpuid_count;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};

use iced_x86::{CpuidFeature, Instruction};

use crate::features::{ALWAYS, FEATURES, Feature, SSE_STATE};
use crate::vector::{self, LEGACY_AND_HEADER_LEN};

const EXTENDED: u32 = 0x8000_0000;
const HYPERVISOR: u32 = 0x4000_0000;
const LAST_BASIC: u32 = 0xd;
const LAST_EXTENDED: u32 = 0x8000_0008;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum CpuLevel {
    V2,
    /// x86-64-v3, with AES and PCLMUL.
    V3,
    /// Every feature of the host that can be recorded.
    Host,
}

#[derive(Clone)]
pub struct VirtualCpu {
    features: Arc<[&'static Feature]>,
    /// Whether the guest may use each [`CpuidFeature`].
    allowed: Arc<[bool]>,
    xcr0: u64,
}

impl std::fmt::Debug for VirtualCpu {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.feature_names()).finish()
    }
}

impl VirtualCpu {
    /// As much of `level` as the host has.
    pub fn new(level: CpuLevel) -> Self {
        Self::with(FEATURES.iter().filter(|f| f.level <= level && host_has(f)).collect())
    }

    /// The CPU with exactly these features, or the names of those that the host lacks.
    pub fn from_names(names: &[String]) -> Result<Self, Vec<String>> {
        let find = |name: &String| FEATURES.iter().find(|f| f.name == name && host_has(f));
        let missing: Vec<String> = names.iter().filter(|n| find(n).is_none()).cloned().collect();
        if !missing.is_empty() {
            return Err(missing);
        }
        Ok(Self::with(names.iter().filter_map(find).collect()))
    }

    fn with(features: Vec<&'static Feature>) -> Self {
        let mut allowed = vec![false; CpuidFeature::values().len()];
        for &set in features.iter().flat_map(|f| f.instructions).chain(ALWAYS) {
            allowed[set as usize] = true;
        }
        let xcr0 = features.iter().fold(SSE_STATE, |all, f| all | f.state);
        Self { features: features.into(), allowed: allowed.into(), xcr0 }
    }

    /// The names of its features, as in `/proc/cpuinfo`.
    pub fn feature_names(&self) -> Vec<&'static str> {
        self.features.iter().map(|f| f.name).collect()
    }

    pub fn xcr0(&self) -> u64 {
        self.xcr0
    }

    /// The length of an image of the vector state.
    pub fn xsave_size(&self) -> usize {
        vector::extended(self.xcr0).last().map_or(LEGACY_AND_HEADER_LEN, |c| c.range().end)
    }

    /// The real CPU's vendor.
    pub fn vendor() -> String {
        let [_, b, c, d] = host_cpuid(0, 0);
        text([b, d, c])
    }

    /// Whether the host's CPU is itself QEMU's software one.
    pub fn is_emulated() -> bool {
        text(host_cpuid(HYPERVISOR, 0).into_iter().skip(1)) == "TCGTCGTCGTCG"
    }

    /// The real CPU's brand string.
    pub fn brand() -> String {
        text((2..=4).flat_map(|leaf| host_cpuid(EXTENDED + leaf, 0)))
    }

    /// `eax`, `ebx`, `ecx` and `edx`. The model and caches are the host's; it has one core, number 0.
    pub fn cpuid(&self, leaf: u32, subleaf: u32) -> [u32; 4] {
        let subleaf = if hindsight_abi::board::has_subleaves(leaf) { subleaf } else { 0 };
        let host = || host_cpuid(leaf, subleaf);
        let mut answer = match (leaf, subleaf) {
            (0, _) => [LAST_BASIC, host()[1], host()[2], host()[3]],
            (1, _) => [host()[0], host()[1] & 0xffff | 1 << 16, 0, 0],
            (2, _) | (0x8000_0002..=0x8000_0006, _) => host(),
            (4, 0..16) => [host()[0] & 0x3fff, host()[1], host()[2], host()[3]],
            (7, 0) => [1, 0, 0, 0],
            (0xd, _) => self.xsave_leaf(subleaf),
            (EXTENDED, _) => [LAST_EXTENDED, host()[1], host()[2], host()[3]],
            (0x8000_0001, _) => [host()[0], 0, 0, 0],
            (LAST_EXTENDED, _) => [48 << 8 | 46, 0, 0, 0],
            _ => [0; 4],
        };
        for feature in self.features.iter().filter(|f| (f.word.0, f.word.1) == (leaf, subleaf)) {
            answer[feature.word.2] |= 1 << feature.bit;
        }
        answer
    }

    fn xsave_leaf(&self, subleaf: u32) -> [u32; 4] {
        let word = |value: usize| u32::try_from(value).expect("an XSAVE area is small");
        let components = || vector::extended(self.xcr0);
        match subleaf {
            0 => [(self.xcr0 & 0xff) as u32, word(self.xsave_size()), word(self.xsave_size()), 0],
            1 => [0, word(components().fold(LEGACY_AND_HEADER_LEN, |sum, c| sum + c.len)), 0, 0],
            _ => components()
                .find(|c| c.number == subleaf)
                .map_or([0; 4], |c| [word(c.len), word(c.offset), 0, 0]),
        }
    }

    pub(crate) fn has(&self, set: CpuidFeature) -> bool {
        self.allowed[set as usize]
    }

    pub(crate) fn knows(&self, instruction: &Instruction) -> bool {
        instruction.cpuid_features().iter().all(|&set| self.has(set))
    }

    /// A feature that `instruction` needs, and that only the level keeps from the guest.
    pub(crate) fn withheld(&self, instruction: &Instruction) -> Option<&'static str> {
        let set = instruction.cpuid_features().iter().find(|&&set| !self.has(set))?;
        FEATURES.iter().find(|f| f.instructions.contains(set) && host_has(f)).map(|f| f.name)
    }
}

fn host_has(feature: &Feature) -> bool {
    let (leaf, subleaf, register) = feature.word;
    // These macros also ask whether the operating system has turned the state on.
    let state_is_on = match feature.state {
        crate::features::AVX512_STATE => is_x86_feature_detected!("avx512f"),
        crate::features::AVX_STATE => is_x86_feature_detected!("avx"),
        _ => true,
    };
    state_is_on && host_cpuid(leaf, subleaf)[register] >> feature.bit & 1 == 1
}

/// The real answer, or zeros past the last leaf. It is kept, as `cpuid` traps in a virtual machine.
pub(crate) fn host_cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    static ANSWERS: Mutex<BTreeMap<(u32, u32), [u32; 4]>> = Mutex::new(BTreeMap::new());
    let mut answers = ANSWERS.lock().unwrap_or_else(PoisonError::into_inner);
    let mut ask = |leaf: u32, subleaf: u32| {
        *answers.entry((leaf, subleaf)).or_insert_with(|| {
            let answer = __cpuid_count(leaf, subleaf);
            [answer.eax, answer.ebx, answer.ecx, answer.edx]
        })
    };
    if leaf > ask(leaf & (EXTENDED | HYPERVISOR), 0)[0] { [0; 4] } else { ask(leaf, subleaf) }
}

fn text(words: impl IntoIterator<Item = u32>) -> String {
    let bytes: Vec<u8> = words.into_iter().flat_map(u32::to_le_bytes).collect();
    String::from_utf8_lossy(&bytes).trim_matches(['\0', ' ']).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_level_hides_the_features_above_it() {
        let cpu = VirtualCpu::new(CpuLevel::V2);
        assert_eq!(cpu.cpuid(1, 0)[2] >> 28 & 1, 0, "AVX");
        assert_eq!(cpu.cpuid(1, 0)[3] >> 26 & 1, 1, "SSE2");
        assert_eq!((cpu.xcr0(), cpu.xsave_size()), (3, 576));
    }

    #[test]
    fn features_that_the_host_lacks_are_named() {
        let names = ["sse2".to_owned(), "warp_drive".to_owned()];
        assert_eq!(VirtualCpu::from_names(&names).unwrap_err(), ["warp_drive"]);
    }
}
