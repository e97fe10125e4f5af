//! The gate's code as a space gets it: what `runtime/gate` compiles to, and a body for each check.

use hindsight_abi::gate::Entry;
use hindsight_abi::layout::{CHECK_SPACING, GATE, check_body};

use crate::index;

const CODE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/gate.bin"));

const INT3: u8 = 0xcc;
const JMP: u8 = 0xe9;
const MOV_R10: [u8; 2] = [0x49, 0xba];
const MOV_R11: [u8; 2] = [0x49, 0xbb];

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

/// Each of `checks` is a function, and whether it returns a byte.
pub fn code(checks: impl Iterator<Item = (u64, bool)>) -> Vec<u8> {
    let mut code = CODE.to_vec();
    for (number, (function, returns_byte)) in (0..).zip(checks) {
        let start = check_body(number) - GATE.start;
        let after = if returns_byte { Entry::AfterByte } else { Entry::AfterInt };
        code.resize(index(start), INT3);
        for (opcode, value) in [(MOV_R10, after.address()), (MOV_R11, function)] {
            code.extend(opcode.into_iter().chain(value.to_le_bytes()));
        }
        code.push(JMP);
        let distance = Entry::Enter.address().wrapping_sub(GATE.start + code.len() as u64 + 4);
        code.extend(&distance.to_le_bytes()[..4]);
        code.resize(index(start + CHECK_SPACING), INT3);
    }
    code
}
