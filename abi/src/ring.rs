//! The ring, which carries system calls that never leave the helper.
//!
//! While recording, the runtime appends a [`Recorded`] for each call that it has made. At replay the VMM
//! writes an [`Expected`] for each that is to come. Either is followed by its pieces: a [`PieceHead`]
//! and its bytes, padded to a multiple of eight. Positions only grow, and wrap around in the ring.

use crate::layout::RING;

pub const LEN: u64 = RING.end - RING.start;

#[derive(Clone, Copy)]
#[cfg_attr(feature = "derives", derive(zerocopy::FromBytes))]
#[repr(C)]
pub struct Recorded {
    /// With all that follows. It has [`HAS_REQUEST`] added, unless the request is that of the run's last call.
    pub len: u32,
    pub check: u32,
    /// Those of the run that were left.
    pub ticks_left: u64,
    pub timestamp: u64,
    /// See [`crate::board::Bell::sequence`].
    pub sequence: u64,
    pub result: u64,
}

/// A [`Request`] lies between the [`Recorded`] and its pieces.
pub const HAS_REQUEST: u32 = 1;
/// It is no system call. Its result is an [`crate::Answered`], and in place of pieces it has the first four registers
/// as they are afterwards.
pub const IS_INSTRUCTION: u32 = 2;
/// The thread has run directly since its previous event, so its ticks are an estimate.
pub const IS_UNCOUNTED: u32 = 4;
pub const FLAGS: u32 = HAS_REQUEST | IS_INSTRUCTION | IS_UNCOUNTED;

/// What an event holds of the registers at the `syscall` instruction.
#[derive(Clone, Copy)]
#[cfg_attr(feature = "derives", derive(zerocopy::FromBytes))]
#[repr(C)]
pub struct Request {
    pub rip: u64,
    pub rflags: u64,
    pub number: u64,
    pub args: [u64; 6],
}

impl Request {
    /// The registers that its words come from.
    pub const REGISTERS: [usize; 9] = [16, 17, 0, 7, 6, 2, 10, 8, 9];
}

#[derive(Clone, Copy)]
#[cfg_attr(
    feature = "derives",
    derive(zerocopy::FromBytes, zerocopy::Immutable, zerocopy::IntoBytes)
)]
#[repr(C)]
pub struct Expected {
    /// With its pieces.
    pub len: u64,
    /// Since the previous event, as the log has them.
    pub ticks: u64,
    /// If not zero, they were not counted, and are at most so many.
    pub most_ticks: u64,
    pub rip: u64,
    pub check: u64,
    pub number: u64,
    pub args: [u64; 6],
    pub r11: u64,
    pub result: u64,
}

#[derive(Clone, Copy)]
#[cfg_attr(
    feature = "derives",
    derive(zerocopy::FromBytes, zerocopy::Immutable, zerocopy::IntoBytes)
)]
#[repr(C)]
pub struct PieceHead {
    pub address: u64,
    pub len: u32,
    /// If not zero, it is a string that the call has read. If zero, the call has written it.
    pub is_text: u32,
}

/// The length of the instruction. One with prefixes takes the slow path.
pub const SYSCALL_LEN: u64 = 2;

/// Whether the check of a system call that was not counted takes this register for zero. The instruction changes
/// `rcx` and `r11` before it traps.
#[inline(always)]
pub const fn is_lost_by_trap(register: usize) -> bool {
    matches!(register, 1 | 11)
}

/// An event's check: XXH3-64 of the registers, with the arithmetic flags cleared. This is the
/// algorithm's case for 129 to 240 bytes, as the runtime can use no library.
#[inline]
pub fn register_check(register: impl Fn(usize) -> u64) -> u32 {
    const RFLAGS: usize = 17;
    const ARITHMETIC: u64 = 0x8d5;
    const PRIME: u64 = 0x9e37_79b1_85eb_ca87;
    let word =
        |index| if index == RFLAGS { register(index) & !ARITHMETIC } else { register(index) };
    let mix = |pair: usize, [first, second]: [u64; 2]| {
        let product = u128::from(word(2 * pair) ^ first) * u128::from(word(2 * pair + 1) ^ second);
        (product & 0xffff_ffff_ffff_ffff) as u64 ^ (product >> 64) as u64
    };
    let avalanche = |hash: u64| {
        let hash = (hash ^ hash >> 37).wrapping_mul(0x1656_6791_9e37_79f9);
        hash ^ hash >> 32
    };
    let mut sum = 160_u64.wrapping_mul(PRIME);
    for (pair, keys) in KEYS[..8].iter().enumerate() {
        sum = sum.wrapping_add(mix(pair, *keys));
    }
    sum = avalanche(sum).wrapping_add(mix(8, KEYS[8])).wrapping_add(mix(9, KEYS[9]));
    (avalanche(sum.wrapping_add(mix(9, KEYS[10]))) & 0xffff_ffff) as u32
}

/// The parts of XXH3's default secret at 0, 16, … 112, and then at 3, 19 and 119.
const KEYS: [[u64; 2]; 11] = [
    [0xbe4b_a423_396c_feb8, 0x1cad_21f7_2c81_017c],
    [0xdb97_9083_e96d_d4de, 0x1f67_b3b7_a4a4_4072],
    [0x78e5_c0cc_4ee6_79cb, 0x2172_ffcc_7dd0_5a82],
    [0x8e24_43f7_7446_08b8, 0x4c26_3a81_e690_35e0],
    [0xcb00_c391_bb52_283c, 0xa32e_531b_8b65_d088],
    [0x4ef9_0da2_9748_6471, 0xd8ac_dea9_46ef_1938],
    [0x3f34_9ce3_3f76_faa8, 0x1d4f_0bc7_c7bb_dcf9],
    [0x3159_b4cd_4be0_518a, 0x6473_78d9_c97e_9fc8],
    [0x8101_7cbe_4ba4_2339, 0x6dd4_de1c_ad21_f72c],
    [0xa440_72db_9790_83e9, 0xe679_cb1f_67b3_b7a4],
    [0x7378_d9c9_7e9f_c831, 0xebd3_3483_acc5_ea64],
];
