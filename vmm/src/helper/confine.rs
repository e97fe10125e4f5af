//! The seccomp filter of a helper.
//!
//! Translated code holds no system call instruction, so this guards against our own mistakes: only
//! the runtime may call the host, and only to manage memory, to wait, to fork and to use KVM.

use hindsight_abi::layout::RUNTIME;
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};

use super::{Helper, arg};
use crate::error::VmmError;

const AUDIT_ARCH_X86_64: u64 = 0xc000_003e;
// Offsets in `struct seccomp_data`.
const NUMBER: u64 = 0;
const ARCHITECTURE: u64 = 4;
const IP_LOW: u64 = 8;
const IP_HIGH: u64 = 12;
const ARGUMENTS: u64 = 16;

const ALLOWED: [i64; 13] = [
    libc::SYS_futex,
    libc::SYS_rt_sigreturn,
    libc::SYS_mmap,
    libc::SYS_munmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_madvise,
    libc::SYS_recvmsg,
    libc::SYS_close,
    libc::SYS_exit_group,
    // To set up a copy.
    libc::SYS_dup2,
    libc::SYS_close_range,
    libc::SYS_getppid,
];

/// Calls that are allowed for one purpose: the argument that tells, its bits that do, and their value.
/// Linux ignores the high half of each of these arguments.
const NARROWED: [(i64, u64, u64, i32); 3] = [
    (libc::SYS_ioctl, 1, 0xff00, kvm_bindings::KVMIO.cast_signed() << 8),
    (libc::SYS_clone, 0, 0xffff_ffff, libc::CLONE_PARENT | libc::SIGCHLD),
    (libc::SYS_prctl, 0, 0xffff_ffff, libc::PR_SET_PDEATHSIG),
];

/// A `struct sock_filter`.
fn instruction(code: u32, if_true: u8, if_false: u8, operand: u64) -> u64 {
    u64::from(code) | u64::from(if_true) << 16 | u64::from(if_false) << 24 | operand << 32
}

fn filter() -> Vec<u64> {
    let load = |offset| instruction(BPF_LD | BPF_W | BPF_ABS, 0, 0, offset);
    let verdict = |action: u32| instruction(BPF_RET | BPF_K, 0, 0, action.into());
    let kill = verdict(libc::SECCOMP_RET_KILL_PROCESS);
    let insist = |value| [instruction(BPF_JMP | BPF_JEQ | BPF_K, 1, 0, value), kill];

    let mut program = vec![load(ARCHITECTURE)];
    program.extend(insist(AUDIT_ARCH_X86_64));
    program.push(load(IP_HIGH));
    program.extend(insist(RUNTIME.start >> 32));
    program.extend([load(IP_LOW), instruction(BPF_ALU | BPF_AND | BPF_K, 0, 0, 0xffff_0000)]);
    program.extend(insist(RUNTIME.start & 0xffff_ffff));
    program.push(load(NUMBER));
    for number in ALLOWED {
        program.extend([
            instruction(BPF_JMP | BPF_JEQ | BPF_K, 0, 1, arg(number)),
            verdict(libc::SECCOMP_RET_ALLOW),
        ]);
    }
    for (number, argument, mask, value) in NARROWED {
        program.push(instruction(BPF_JMP | BPF_JEQ | BPF_K, 0, 5, arg(number)));
        program.push(load(ARGUMENTS + 8 * argument));
        program.push(instruction(BPF_ALU | BPF_AND | BPF_K, 0, 0, mask));
        program.extend(insist(arg(value)));
        program.push(verdict(libc::SECCOMP_RET_ALLOW));
    }
    program.push(kill);
    program
}

impl Helper {
    pub fn confine(&self) -> Result<(), VmmError> {
        const ACTION: &str = "confine a helper process with seccomp";
        let (program, at) = (filter(), super::SCRATCH.start);
        self.shared().set_all(at, &[program.len() as u64, at + 16]);
        self.shared().set_all(at + 16, &program);
        self.require(ACTION, libc::SYS_prctl, &[arg(libc::PR_SET_NO_NEW_PRIVS), 1])?;
        // Older kernels otherwise turn on a mitigation that slows down every load.
        let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        self.require(ACTION, libc::SYS_seccomp, &[arg(libc::SECCOMP_SET_MODE_FILTER), flags, at])
            .map(drop)
    }
}
