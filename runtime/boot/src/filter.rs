//! The seccomp filter that keeps the kernel from the host's network, and from changing the host's files.
//!
//! A read-only mount inside would not do, as root there can mount the host's files again.

use crate::linux::{self, Errno};

const OPEN: u64 = 2;
const OPENAT: u64 = 257;
/// O_WRONLY, O_RDWR, O_CREAT and O_TRUNC.
const CHANGING: u64 = 0o1103;
/// The kernel's memory is a file with no name.
const TMPFILE: u64 = 0o20_000_000;
/// Later calls may change files too, and the kernel needs none of them.
const FIRST_UNKNOWN: u64 = 440;

#[rustfmt::skip]
const REFUSED: [u64; 39] = [
    41, 42, 49, // socket, connect, bind
    76, 82, 83, 84, 85, 86, 87, 88, 133, // truncate, rename, mkdir, rmdir, creat, link, unlink, symlink, mknod
    90, 91, 92, 93, 94, 132, 235, // modes, owners and times
    188, 189, 190, 197, 198, 199, // extended attributes
    258, 259, 260, 261, 263, 264, 265, 266, 268, 280, 316, // all those, from a directory
    304, 425, 437, // open_by_handle_at, io_uring_setup, openat2
];

const fn instruction(code: u64, if_true: u64, if_false: u64, operand: u64) -> u64 {
    code | if_true << 16 | if_false << 24 | operand << 32
}

const LOAD: u64 = 0x20;
const JUMP_IF_EQUAL: u64 = 0x15;
const JUMP_IF_AT_LEAST: u64 = 0x35;
const JUMP_IF_ANY_BIT: u64 = 0x45;
const RETURN: u64 = 0x06;
const ERRNO: u64 = 0x5_0000;
const EROFS: u64 = 30;
const ENOSYS: u64 = 38;
const AUDIT_ARCH_X86_64: u64 = 0xc000_003e;

const fn load_argument(index: u64) -> u64 {
    instruction(LOAD, 0, 0, 16 + 8 * index)
}

const HEAD: [u64; 5] = [
    instruction(LOAD, 0, 0, 4),
    instruction(JUMP_IF_EQUAL, 0, 2, AUDIT_ARCH_X86_64),
    instruction(LOAD, 0, 0, 0),
    instruction(JUMP_IF_AT_LEAST, 0, 1, FIRST_UNKNOWN),
    instruction(RETURN, 0, 0, ERRNO | ENOSYS),
];

const TAIL: [u64; 9] = [
    instruction(JUMP_IF_EQUAL, 0, 2, OPEN),
    load_argument(1),
    instruction(JUMP_IF_ANY_BIT, 4, 3, TMPFILE),
    instruction(JUMP_IF_EQUAL, 0, 3, OPENAT),
    load_argument(2),
    instruction(JUMP_IF_ANY_BIT, 1, 0, TMPFILE),
    instruction(JUMP_IF_ANY_BIT, 1, 0, CHANGING),
    instruction(RETURN, 0, 0, 0x7fff_0000),
    instruction(RETURN, 0, 0, ERRNO | EROFS),
];

pub fn install() -> Result<(), Errno> {
    let mut program = [0; HEAD.len() + REFUSED.len() + TAIL.len()];
    let to_last = (TAIL.len() as u64 - 1..(TAIL.len() + REFUSED.len()) as u64 - 1).rev();
    let refusals = REFUSED.into_iter().zip(to_last);
    let refusals = refusals.map(|(number, skip)| instruction(JUMP_IF_EQUAL, skip, 0, number));
    for (slot, word) in program.iter_mut().zip(HEAD.into_iter().chain(refusals).chain(TAIL)) {
        *slot = word;
    }
    linux::install_filter(&program)
}
