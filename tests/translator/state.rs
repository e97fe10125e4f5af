//! Where a generated program lies in memory, the state that a case starts from, and the reports
//! that `driver.c` makes of it.

use hindsight_vmm::NEAR_CODE;
use hindsight_vmm::{CpuLevel, VirtualCpu};
use iced_x86::Register;
use rand::Rng;
use rand::seq::IndexedRandom;
use rand_chacha::ChaCha8Rng;

pub const PAGE: u64 = 4096;
pub const CODE_LEN: u64 = 0x8_0000;
/// A page of data that 32-bit addresses reach.
pub const LOW_PAGE: u64 = 0x3000_0000;
pub const FS_BASE: u64 = 0x1_0040;
pub const TRAP_FLAG: u64 = 1 << 8;
pub const NOT_CANONICAL: u64 = 1 << 63;

/// The names of the first words of a state.
const NAMES: [&str; 25] = [
    "signal", "si_code", "si_addr", "trap", "error", "r8", "r9", "r10", "r11", "r12", "r13", "r14",
    "r15", "rdi", "rsi", "rbp", "rbx", "rdx", "rax", "rcx", "rsp", "rip", "rflags", "fs", "gs",
];
pub const SIGNAL: usize = 0;
pub const ADDRESS: usize = 2;
pub const TRAP: usize = 3;
pub const RAX: usize = 18;
pub const RIP: usize = 21;
const VECTOR: usize = NAMES.len();
pub const MEMORY: usize = VECTOR + 2688 / 8;
const PAGE_WORDS: usize = 512;

/// Each place makes the translator reach `rip`-relative operands in another way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Low,
    /// Below 4 GiB, but past what a sign-extended 32-bit number holds.
    Middle,
    Near,
    Far,
}

impl Place {
    pub const ALL: [Self; 4] = [Self::Low, Self::Middle, Self::Near, Self::Far];

    pub fn code(self) -> u64 {
        match self {
            Self::Low => 0x2000_0000,
            Self::Middle => 0x9000_0000,
            Self::Near => NEAR_CODE.start.0 + 0x3000_0000,
            Self::Far => 0x2345_6000_0000,
        }
    }

    /// A second, writable mapping of the code.
    pub fn alias(self) -> u64 {
        self.code() + 0x10_0000
    }

    /// A page of data next to the code.
    pub fn home_page(self) -> u64 {
        self.code() + 0x20_0000
    }

    pub fn stack_page(self) -> u64 {
        self.code() + 0x30_0000
    }

    pub fn pages(self) -> [u64; 3] {
        [self.home_page(), LOW_PAGE, self.stack_page()]
    }

    pub fn initial_rsp(self) -> u64 {
        self.stack_page() + 0xc00
    }

    pub fn gs_base(self) -> u64 {
        self.home_page() - 0x2010
    }

    /// The index of the word of a state that holds the byte at `address`, if one does.
    pub fn word_at(self, address: u64) -> Option<usize> {
        let page = self.pages().iter().position(|&page| page == address - address % PAGE)?;
        Some(MEMORY + page * PAGE_WORDS + usize::try_from(address % PAGE / 8).unwrap())
    }

    /// What the word at `index` of a state is.
    pub fn name(self, index: usize) -> String {
        match index {
            ..VECTOR => NAMES[index].to_owned(),
            VECTOR..MEMORY => format!("xsave+{}", 8 * (index - VECTOR)),
            _ => {
                let (page, word) = ((index - MEMORY) / PAGE_WORDS, (index - MEMORY) % PAGE_WORDS);
                format!("[{:#x}]", self.pages()[page] + 8 * word as u64)
            }
        }
    }
}

/// All of a general register in `state`, or the base of a segment.
pub fn register(state: &[u64], register: Register) -> u64 {
    let name = format!("{:?}", register.full_register()).to_lowercase();
    NAMES.iter().position(|&it| it == name).map_or(0, |index| state[index])
}

/// A number that is often at an edge, as an integer or as floating point.
pub fn value(random: &mut ChaCha8Rng) -> u64 {
    let edges = [0, 1, u64::MAX, 1 << 63, u64::MAX >> 1, 1 << 31, 0xffff_ffff, 0x8000, 0x7ff << 52];
    match random.random_range(0..8) {
        0 => *edges.choose(random).unwrap(),
        1 => random.random_range(0..70),
        2 => random.random_range(-300.0..300.0f64).to_bits(),
        3 => u64::from(random.random_range(-9.0..9.0f32).to_bits()) * 0x1_0000_0001,
        _ => random.random(),
    }
}

/// Registers, vector state and memory, in words.
pub fn initial(random: &mut ChaCha8Rng, place: Place, rip: u64, flags: u64, xcr0: u64) -> Vec<u64> {
    let mut state: Vec<u64> = (0..MEMORY + 3 * PAGE_WORDS).map(|_| value(random)).collect();
    state[..5].fill(0);
    let rflags = random.random::<u64>() & 0xcd5 | 0x202 | flags;
    state[RIP - 1..VECTOR].copy_from_slice(&[
        place.initial_rsp(),
        rip,
        rflags,
        FS_BASE,
        place.gs_base(),
    ]);

    let vector = &mut state[VECTOR..MEMORY];
    let masks = if random.random_ratio(1, 8) { random.random_range(0..64) } else { 63 };
    let control = 0x40 | masks | random.random_range(0..16) << 8;
    let status = random.random::<u64>() & 0x7f00;
    let (top, depth) = (status >> 11 & 7, random.random_range(3..=8));
    let tags: u64 = (0..depth).map(|index| 1 << ((top + index) % 8)).sum();
    let mxcsr = masks << 7 | random.random::<u64>() & 0xe040;
    vector[..4].copy_from_slice(&[control | status << 16 | tags << 32, 0, 0, mxcsr]);
    for (index, register) in (0..).zip(vector[4..20].chunks_mut(2)) {
        let exponent = random.random_range(0x3ff0..0x4010) | random.random::<u64>() & 0x8000;
        let full = [register[0] | 1 << 63, exponent];
        register.copy_from_slice(&if index < depth { full } else { [0, 0] });
    }
    for (component, words) in [(63, 52..72), (2, 72..104), (63, 104..136), (5, 136..336)] {
        if xcr0 >> component & 1 == 0 || random.random_ratio(1, 6) {
            vector[words].fill(0);
        }
    }
    if is_zen_5() && vector[72..104].iter().all(|&word| word == 0) {
        vector[144..208].fill(0);
    }
    state
}

/// It cannot keep zeros in bits 128 to 255 of all of zmm0 to zmm15 with something above them, even for a native
/// program. An SSE instruction between two context switches brings back what those bits held before.
fn is_zen_5() -> bool {
    let signature = VirtualCpu::new(CpuLevel::Host).cpuid(1, 0)[0];
    (signature >> 8 & 0xf) + (signature >> 20 & 0xff) == 0x1a
}

/// The words that changed before one signal.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    pub case: usize,
    pub changes: Vec<(usize, u64)>,
}

impl Report {
    pub fn parse_all(output: &[u8]) -> Vec<Self> {
        let mut pairs = output.as_chunks::<8>().0.as_chunks::<2>().0.iter().map(|pair| {
            let [index, value] = pair.map(u64::from_le_bytes);
            (usize::try_from(index).unwrap(), value)
        });
        let mut reports = Vec::new();
        while let Some((case, count)) = pairs.next() {
            let changes = pairs.by_ref().take(count.try_into().unwrap()).collect();
            reports.push(Self { case, changes });
        }
        reports
    }

    pub fn apply(&self, state: &mut [u64]) {
        self.changes.iter().for_each(|&(index, value)| state[index] = value);
    }
}
