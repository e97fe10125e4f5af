//! The seccomp filter of a helper.
//!
//! Translated code holds no system call instruction, so this guards against our own mistakes: only
//! the runtime may call the host, and only to manage memory, to wait, to fork and to use KVM.

use std::mem::offset_of;

use hindsight_abi::layout::{RUNTIME, SCRATCH};
use libc::{BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp};
use seccompiler::{SeccompCondition, SeccompFilter, SeccompRule, TargetArch, sock_filter};

use super::{Helper, arg};
use crate::error::{Doing, VmmError};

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
    // To set up a forked helper.
    libc::SYS_dup2,
    libc::SYS_close_range,
    libc::SYS_getppid,
];

/// Calls that are allowed for one purpose: the argument that tells, its bits that do, and their value.
/// Linux ignores the high half of each of these arguments.
const NARROWED: [(i64, u8, u64, i32); 3] = [
    (libc::SYS_ioctl, 1, 0xff00, kvm_bindings::KVMIO.cast_signed() << 8),
    (libc::SYS_clone, 0, 0xffff_ffff, libc::CLONE_PARENT | libc::SIGCHLD),
    (libc::SYS_prctl, 0, 0xffff_ffff, libc::PR_SET_PDEATHSIG),
];

/// Kills the helper for any call but those above.
fn calls_filter() -> Result<BpfProgram, BackendError> {
    let mut rules = Vec::from(ALLOWED.map(|number| (number, Vec::new())));
    for (number, argument, mask, value) in NARROWED {
        let (width, test) = (SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(mask));
        let condition = SeccompCondition::new(argument, width, test, arg(value))?;
        rules.push((number, vec![SeccompRule::new(vec![condition])?]));
    }
    let (otherwise, matched) = (SeccompAction::KillProcess, SeccompAction::Allow);
    SeccompFilter::new(rules.into_iter().collect(), otherwise, matched, TargetArch::x86_64)?
        .try_into()
}

/// Kills the helper for a call from outside the runtime, and else falls through to what follows.
/// seccompiler has no condition on the instruction pointer.
fn caller_filter() -> BpfProgram {
    const LEN: u64 = RUNTIME.end - RUNTIME.start;
    const { assert!(LEN.is_power_of_two() && RUNTIME.start.is_multiple_of(LEN)) };
    let instruction = |code: u32, skipped_if_true, operand: u64| sock_filter {
        code: (code & 0xffff) as u16,
        jt: skipped_if_true,
        jf: 0,
        k: (operand & 0xffff_ffff) as u32,
    };
    let require_half = |half: u64| {
        let offset = offset_of!(libc::seccomp_data, instruction_pointer) as u64 + 4 * half;
        [
            instruction(BPF_LD | BPF_W | BPF_ABS, 0, offset),
            instruction(BPF_ALU | BPF_AND | BPF_K, 0, !(LEN - 1) >> (32 * half)),
            instruction(BPF_JMP | BPF_JEQ | BPF_K, 1, RUNTIME.start >> (32 * half)),
            instruction(BPF_RET | BPF_K, 0, libc::SECCOMP_RET_KILL_PROCESS.into()),
        ]
    };
    [0, 1].into_iter().flat_map(require_half).collect()
}

impl Helper {
    pub fn confine(&self) -> Result<(), VmmError> {
        const ACTION: &str = "confine a helper process with seccomp";
        let filter = [caller_filter(), calls_filter().expect("the rules are valid")].concat();
        self.require(ACTION, libc::SYS_prctl, &[arg(libc::PR_SET_NO_NEW_PRIVS), 1])?;
        self.add_filter(&filter)?.map(drop).doing(ACTION)
    }

    pub(super) fn add_filter(
        &self,
        filter: &[sock_filter],
    ) -> Result<std::io::Result<u64>, VmmError> {
        let as_word = |it: &sock_filter| {
            u64::from(it.code)
                | u64::from(it.jt) << 16
                | u64::from(it.jf) << 24
                | u64::from(it.k) << 32
        };
        // A `struct sock_fprog`, and the instructions that it points to.
        let (header, instructions) = (SCRATCH.start, SCRATCH.start + 16);
        self.shared().write_words(header, &[filter.len() as u64, instructions]);
        self.shared().write_words(instructions, &Vec::from_iter(filter.iter().map(as_word)));
        // Older kernels otherwise turn on a mitigation that slows down every load.
        let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let arguments = [arg(libc::SECCOMP_SET_MODE_FILTER), flags, header];
        self.syscall(libc::SYS_seccomp, &arguments)
    }
}

#[cfg(test)]
mod tests {
    use hindsight_abi::layout::CACHE;

    use super::*;
    use crate::helper::HelperPool;

    /// A helper with `code` at the start of the cache.
    fn helper_with(code: &[u8], is_confined: bool) -> Helper {
        let pool = HelperPool::new(false).unwrap();
        let helper = Helper::spawn(&pool).unwrap();
        pool.cache.write(CACHE.start, code);
        helper.map_cache(libc::PROT_READ | libc::PROT_EXEC).unwrap();
        // A helper that the filter kills is to leave no core file.
        helper.require("set", libc::SYS_prctl, &[arg(libc::PR_SET_DUMPABLE), 0]).unwrap();
        if is_confined {
            helper.confine().unwrap();
        }
        helper
    }

    #[test]
    fn only_the_listed_calls_and_purposes_are_allowed() {
        let survives =
            |number, arguments: &[u64]| match helper_with(&[], true).syscall(number, arguments) {
                Err(VmmError::HelperDied) => false,
                result => result.map(|_| true).unwrap(),
            };
        assert!(survives(libc::SYS_getppid, &[]));
        assert!(!survives(libc::SYS_getpid, &[]));
        assert!(survives(libc::SYS_prctl, &[arg(libc::PR_SET_PDEATHSIG), arg(libc::SIGKILL)]));
        assert!(!survives(libc::SYS_prctl, &[arg(libc::PR_GET_DUMPABLE)]));
        // The descriptor is not open, so neither request does anything.
        assert!(survives(libc::SYS_ioctl, &[99, 0xae80]));
        assert!(!survives(libc::SYS_ioctl, &[99, 0x5401]));
    }

    #[test]
    fn code_in_the_cache_cannot_make_even_an_allowed_call() {
        const SYSCALL_THEN_JMP_RBX: [u8; 4] = [0x0f, 0x05, 0xff, 0xe3];
        let run = |is_confined| {
            let helper = helper_with(&SYSCALL_THEN_JMP_RBX, is_confined);
            let registers = &helper.shared().control().registers;
            let [rax, _, _, rbx, ..] = &registers.general;
            rax.set(arg(libc::SYS_getppid));
            rbx.set(hindsight_abi::Routine::Exit.address());
            registers.rip.set(CACHE.start);
            helper.start_run().and_then(|()| helper.finish_run()).map(|_| rax.get())
        };
        assert_eq!(run(false).unwrap(), u64::from(std::process::id()));
        assert!(matches!(run(true), Err(VmmError::HelperDied)));
    }
}
