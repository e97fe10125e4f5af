//! The guest code that enters a check, and the allocator whose blocks outlast a rewind.

#![allow(unsafe_code)] // `global_asm!`, and reading its bytes. They never run in this process.

use hindsight_abi::Slot;
use hindsight_abi::layout::{CHECK_SPACING, check_body};

use super::{GATE, HEAP, STATE};
use crate::index;

const CODE_LEN: usize = 1024;
const SPACING: u64 = 8;

/// Not zero until the functions in [`LIST`] have been called.
pub const IS_PENDING: u64 = STATE.start.0;
/// Not zero once they have been called for the first time.
pub const IS_CONSTRUCTED: u64 = STATE.start.0 + 8;
/// Pairs of a function and the place for its result, or zero. A null function ends them.
pub const LIST: u64 = GATE.start.0 + (128 << 10);

/// In the order of the table in `gate.s`.
#[derive(Clone, Copy)]
enum Entry {
    Enter,
    AfterInt,
    AfterByte,
    Malloc,
    Calloc,
    Realloc,
    Free,
    Strdup,
}

impl Entry {
    fn address(self) -> u64 {
        GATE.start.0 + SPACING * self as u64
    }
}

const fn at(address: u64) -> i64 {
    address.wrapping_sub(GATE.start.0).cast_signed()
}

std::arch::global_asm!(
    include_str!("gate.s"),
    code_len = const CODE_LEN,
    spacing = const SPACING,
    is_pending = const at(IS_PENDING),
    is_constructed = const at(IS_CONSTRUCTED),
    heap_used = const at(STATE.start.0 + 16),
    free_lists = const at(STATE.start.0 + 64),
    list = const at(LIST),
    heap = const at(HEAP.start.0),
    heap_len = const HEAP.end.0 - HEAP.start.0,
    fuel = const at(Slot::Fuel.address()),
    negated_site_rsp = const at(Slot::NegatedSiteRsp.address()),
);

// SAFETY: `gate.s` defines the symbol as that many bytes of read-only data.
unsafe extern "C" {
    safe static hindsight_gate: [u8; CODE_LEN];
}

/// Our own function of this name, which a library gets in place of the program's.
pub fn builtin(name: &str) -> Option<u64> {
    let entry = match name {
        // With C++'s `new`, `new[]`, and the plain and sized `delete` and `delete[]`.
        "malloc" | "_Znwm" | "_Znam" => Entry::Malloc,
        "free" | "_ZdlPv" | "_ZdaPv" | "_ZdlPvm" | "_ZdaPvm" => Entry::Free,
        "calloc" => Entry::Calloc,
        "realloc" => Entry::Realloc,
        "strdup" => Entry::Strdup,
        _ => return None,
    };
    Some(entry.address())
}

/// The gate's code, with a body for each function and whether it returns a byte.
pub fn code(checks: impl Iterator<Item = (u64, bool)>) -> Vec<u8> {
    let mut code = hindsight_gate.to_vec();
    for (number, (function, returns_byte)) in (0..).zip(checks) {
        let (start, after) =
            (check_body(number), if returns_byte { Entry::AfterByte } else { Entry::AfterInt });
        code.resize(index(start - GATE.start.0), 0xcc);
        for (opcode, value) in [([0x49, 0xba], after.address()), ([0x49, 0xbb], function)] {
            code.extend(opcode.into_iter().chain(value.to_le_bytes())); // mov r10 or r11, value
        }
        code.push(0xe9); // jmp
        let distance = Entry::Enter.address().wrapping_sub(GATE.start.0 + code.len() as u64 + 4);
        code.extend(&distance.to_le_bytes()[..4]);
        code.resize(index(start + CHECK_SPACING - GATE.start.0), 0xcc);
    }
    code
}
