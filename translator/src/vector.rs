//! The x87, SSE, AVX and AVX-512 registers, in a form that does not depend on the processor.
//!
//! What `xsave` writes varies: in-use bits follow context switches, the x87 pointers name the code
//! cache, and vendors differ in `MXCSR_MASK` and in offsets. None of that may reach the guest.

use std::ops::Range;

use iced_x86::Register;

use crate::cpu::{VirtualCpu, host_cpuid};

pub(crate) const LEGACY_LEN: usize = 512;
pub(crate) const LEGACY_AND_HEADER_LEN: usize = 576;
pub(crate) const X87: u64 = 1;
pub(crate) const SSE: u64 = 2;
pub(crate) const AVX: u64 = 4;
pub(crate) const COMPACTED: u64 = 1 << 63;

const CONTROL_STATUS_TAG: Range<usize> = 0..5;
const X87_HEAD: Range<usize> = 0..24;
const MXCSR: Range<usize> = 24..28;
const MXCSR_AND_MASK: Range<usize> = 24..32;
const ST: Range<usize> = 32..160;
const XMM: Range<usize> = 160..416;
const IN_USE: Range<usize> = 512..520;

const INITIAL_CONTROL_STATUS_TAG: [u8; 5] = [0x7f, 3, 0, 0, 0];
const INITIAL_MXCSR: [u8; 4] = [0x80, 0x1f, 0, 0];

/// A state component past the legacy area, at the offset that Intel gives it.
#[derive(Clone, Copy)]
pub(crate) struct Component {
    pub number: u32,
    pub offset: usize,
    pub len: usize,
}

impl Component {
    pub fn range(self) -> Range<usize> {
        self.offset..self.offset + self.len
    }

    fn bit(self) -> u64 {
        1 << self.number
    }

    fn on_host(self) -> Range<usize> {
        let offset = host_cpuid(0xd, self.number)[1] as usize;
        offset..offset + self.len
    }
}

pub(crate) fn extended(mask: u64) -> impl Iterator<Item = Component> {
    [(2, 576, 256), (5, 1088, 64), (6, 1152, 512), (7, 1664, 1024)]
        .into_iter()
        .map(|(number, offset, len)| Component { number, offset, len })
        .filter(move |component| mask & component.bit() != 0)
}

/// The components in `mask`, each with its offset in a standard or a compacted area.
pub(crate) fn placed(mask: u64, compacted: bool) -> impl Iterator<Item = (Component, usize)> {
    extended(mask).scan(LEGACY_AND_HEADER_LEN, move |next, component| {
        *next += component.len;
        Some((component, if compacted { *next - component.len } else { component.offset }))
    })
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VectorState {
    /// The standard layout, with every register present and the header zero.
    bytes: Vec<u8>,
    xcr0: u64,
}

impl VectorState {
    /// Enough for any area that [`Self::to_hardware`] writes.
    pub const HARDWARE_LEN: usize = 2688;

    pub fn initial(cpu: &VirtualCpu) -> Self {
        let mut bytes = vec![0; cpu.xsave_size()];
        bytes[CONTROL_STATUS_TAG].copy_from_slice(&INITIAL_CONTROL_STATUS_TAG);
        bytes[MXCSR].copy_from_slice(&INITIAL_MXCSR);
        bytes[MXCSR.end..MXCSR.end + 2].fill(0xff);
        Self { bytes, xcr0: cpu.xcr0() }
    }

    /// Reads what the host's `xsave` wrote.
    pub fn from_hardware(cpu: &VirtualCpu, area: &[u8; Self::HARDWARE_LEN]) -> Self {
        let mut state = Self::initial(cpu);
        let in_use = word(area, IN_USE.start);
        state.load_legacy(area, in_use & (X87 | SSE));
        state.bytes[MXCSR].copy_from_slice(&area[MXCSR]);
        for component in extended(in_use & state.xcr0) {
            state.bytes[component.range()].copy_from_slice(&area[component.on_host()]);
        }
        state
    }

    /// An area for the host's `xrstor`.
    pub fn to_hardware(&self) -> [u8; Self::HARDWARE_LEN] {
        let mut area = [0; Self::HARDWARE_LEN];
        area[..LEGACY_LEN].copy_from_slice(&self.bytes[..LEGACY_LEN]);
        // Marking zeroed upper halves as in use would slow down the SSE code that follows.
        area[IN_USE].copy_from_slice(&self.in_use().to_le_bytes());
        for component in extended(self.xcr0) {
            area[component.on_host()].copy_from_slice(&self.bytes[component.range()]);
        }
        area
    }

    /// What the guest's `xsave` of everything writes into zeroed memory.
    pub fn image(&self) -> Vec<u8> {
        let mut image = vec![0; self.bytes.len()];
        self.save(&mut image, self.xcr0, false);
        image
    }

    /// Takes no bytes for the initial state, a legacy area, or a whole image. Gives `None` where
    /// `xrstor` would fault.
    pub fn from_image(cpu: &VirtualCpu, image: &[u8]) -> Option<Self> {
        let mut state = Self::initial(cpu);
        let valid = match image.len() {
            0 => true,
            LEGACY_LEN => state.restore_legacy(image),
            len => len == cpu.xsave_size() && state.restore(image, cpu.xcr0()),
        };
        valid.then_some(state)
    }

    /// `fxsave`
    pub(crate) fn save_legacy(&self, area: &mut [u8]) {
        area[..XMM.end].copy_from_slice(&self.visible().bytes[..XMM.end]);
    }

    /// `xsave`. Every requested component is written, and is in use unless it has its initial value.
    pub(crate) fn save(&self, area: &mut [u8], requested: u64, compacted: bool) {
        let state = self.visible();
        let legacy = [(X87, X87_HEAD), (X87, ST), (SSE, XMM), (SSE | AVX, MXCSR_AND_MASK)];
        for (_, range) in legacy.into_iter().filter(|(bits, _)| requested & bits != 0) {
            area[range.clone()].copy_from_slice(&state.bytes[range]);
        }
        for (component, at) in placed(requested, compacted) {
            area[at..at + component.len].copy_from_slice(&state.bytes[component.range()]);
        }
        let kept = if compacted { 0 } else { word(area, IN_USE.start) & !requested };
        area[IN_USE].copy_from_slice(&(kept | state.in_use() & requested).to_le_bytes());
        if compacted {
            area[IN_USE.end..IN_USE.end + 8]
                .copy_from_slice(&(requested | COMPACTED).to_le_bytes());
        }
    }

    /// `fxrstor`, or false if it would fault.
    pub(crate) fn restore_legacy(&mut self, area: &[u8]) -> bool {
        let valid = is_valid_mxcsr(area);
        if valid {
            self.load_legacy(area, X87 | SSE);
            self.bytes[MXCSR].copy_from_slice(&area[MXCSR]);
        }
        valid
    }

    /// `xrstor`, or false if it would fault. See "Operation of XRSTOR" in Intel's manual, volume 1.
    pub(crate) fn restore(&mut self, area: &[u8], requested: u64) -> bool {
        let (in_use, format) = (word(area, IN_USE.start), word(area, IN_USE.end));
        let compacted = format & COMPACTED != 0;
        let (present, reserved) = match compacted {
            true => (format & !COMPACTED, IN_USE.end + 8..LEGACY_AND_HEADER_LEN),
            false => (self.xcr0, IN_USE.end..IN_USE.end + 16),
        };
        let loads_mxcsr =
            if compacted { requested & in_use & SSE } else { requested & (SSE | AVX) };
        if present & !self.xcr0 != 0
            || in_use & !present != 0
            || !is_zero(&area[reserved])
            || loads_mxcsr != 0 && !is_valid_mxcsr(area)
        {
            return false;
        }
        if requested & X87 != 0 {
            self.bytes[ST].fill(0);
            self.bytes[CONTROL_STATUS_TAG].copy_from_slice(&INITIAL_CONTROL_STATUS_TAG);
        }
        if requested & SSE != 0 {
            self.bytes[XMM].fill(0);
            self.bytes[MXCSR].copy_from_slice(&INITIAL_MXCSR);
        }
        extended(requested).for_each(|component| self.bytes[component.range()].fill(0));
        self.load_legacy(area, requested & in_use);
        if loads_mxcsr != 0 {
            self.bytes[MXCSR].copy_from_slice(&area[MXCSR]);
        }
        for (component, at) in placed(present, compacted) {
            if requested & in_use & component.bit() != 0 {
                self.bytes[component.range()].copy_from_slice(&area[at..at + component.len]);
            }
        }
        true
    }

    /// An element of `size` bytes (at most 8) of a vector or mask register.
    pub(crate) fn element(&self, register: Register, index: usize, size: usize) -> Option<u64> {
        let (number, byte) = (register.number(), index * size);
        let at = match byte {
            _ if register.is_k() => 1088 + 8 * number,
            // The image has them in the order of the x87 stack, whose top is in the status word.
            _ if register.is_mm() => {
                ST.start + 16 * ((number + 8 - usize::from(self.bytes[3] >> 3 & 7)) % 8) + byte
            }
            _ if !register.is_vector_register() => return None,
            _ if number >= 16 => 1664 + 64 * (number - 16) + byte,
            0..16 => XMM.start + 16 * number + byte,
            16..32 => LEGACY_AND_HEADER_LEN + 16 * number + byte - 16,
            _ => 1152 + 32 * number + byte - 32,
        };
        let mut value = [0; 8];
        value.get_mut(..size)?.copy_from_slice(self.bytes.get(at..at + size)?);
        Some(u64::from_le_bytes(value))
    }

    fn load_legacy(&mut self, area: &[u8], components: u64) {
        if components & X87 != 0 {
            self.bytes[CONTROL_STATUS_TAG].copy_from_slice(&area[CONTROL_STATUS_TAG]);
            for at in ST.step_by(16) {
                self.bytes[at..at + 10].copy_from_slice(&area[at..at + 10]);
            }
        }
        if components & SSE != 0 {
            self.bytes[XMM].copy_from_slice(&area[XMM]);
        }
    }

    /// The state with its empty x87 registers zeroed: the host's kernel may or may not have kept them.
    fn visible(&self) -> Self {
        let mut state = self.clone();
        let (top, tags) = (usize::from(self.bytes[3] >> 3 & 7), self.bytes[4]);
        for (index, register) in state.bytes[ST].chunks_mut(16).enumerate() {
            if tags >> ((top + index) % 8) & 1 == 0 {
                register.fill(0);
            }
        }
        state
    }

    fn in_use(&self) -> u64 {
        let bytes = &self.bytes;
        let x87 = bytes[CONTROL_STATUS_TAG] != INITIAL_CONTROL_STATUS_TAG || !is_zero(&bytes[ST]);
        let sse = bytes[MXCSR] != INITIAL_MXCSR || !is_zero(&bytes[XMM]);
        extended(self.xcr0)
            .filter(|component| !is_zero(&bytes[component.range()]))
            .fold(u64::from(x87) * X87 + u64::from(sse) * SSE, |all, component| {
                all | component.bit()
            })
    }
}

pub(crate) fn word(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().expect("eight bytes"))
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().fold(0, |all, byte| all | byte) == 0
}

fn is_valid_mxcsr(area: &[u8]) -> bool {
    is_zero(&area[MXCSR.start + 2..MXCSR.end])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::CpuLevel;

    #[test]
    fn what_varies_between_processors_is_left_out() {
        let cpu = VirtualCpu::new(CpuLevel::V3);
        let mut area = VectorState::initial(&cpu).to_hardware();
        area[IN_USE.start] = 3;
        area[6..24].fill(0x55); // the last opcode and its pointers
        area[30] = 2; // AMD's MXCSR_MASK
        area[ST.start] = 9; // an empty register
        assert_eq!(
            VectorState::from_hardware(&cpu, &area).image(),
            VectorState::initial(&cpu).image()
        );
    }

    #[test]
    fn both_formats_restore_what_they_saved() {
        let cpu = VirtualCpu::new(CpuLevel::Host);
        let mut state = VectorState::initial(&cpu);
        state.bytes[XMM].fill(7);
        extended(cpu.xcr0()).for_each(|component| state.bytes[component.range()].fill(8));
        for compacted in [false, true] {
            let mut area = vec![0; cpu.xsave_size()];
            state.save(&mut area, cpu.xcr0(), compacted);
            assert_eq!(VectorState::from_image(&cpu, &area).as_ref(), Some(&state));
        }
    }

    #[test]
    fn images_that_would_fault_are_refused() {
        let cpu = VirtualCpu::new(CpuLevel::V3);
        for at in [MXCSR.start + 2, IN_USE.start + 1, IN_USE.end] {
            let mut image = VectorState::initial(&cpu).image();
            image[at] = 1;
            assert_eq!(VectorState::from_image(&cpu, &image), None);
        }
    }
}
