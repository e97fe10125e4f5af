//! The little of Linux's interface on x86-64 that the runtime uses.

use core::arch::asm;
use core::sync::atomic::AtomicU32;

pub const SYS_CLOSE: u64 = 3;
pub const SYS_FSTAT: u64 = 5;
pub const SYS_POLL: u64 = 7;
pub const SYS_MMAP: u64 = 9;
pub const SYS_MUNMAP: u64 = 11;
pub const SYS_RT_SIGPROCMASK: u64 = 14;
pub const SYS_RT_SIGRETURN: u64 = 15;
pub const SYS_IOCTL: u64 = 16;
pub const SYS_DUP2: u64 = 33;
pub const SYS_GETPID: u64 = 39;
pub const SYS_CLONE: u64 = 56;
pub const SYS_EXIT: u64 = 60;
pub const SYS_FCNTL: u64 = 72;
pub const SYS_GETTIMEOFDAY: u64 = 96;
pub const SYS_GETPPID: u64 = 110;
pub const SYS_SIGALTSTACK: u64 = 131;
pub const SYS_PRCTL: u64 = 157;
pub const SYS_GETTID: u64 = 186;
pub const SYS_TIME: u64 = 201;
pub const SYS_FUTEX: u64 = 202;
pub const SYS_CLOCK_GETTIME: u64 = 228;
pub const SYS_EXIT_GROUP: u64 = 231;
pub const SYS_NEWFSTATAT: u64 = 262;
pub const SYS_STATX: u64 = 332;
pub const SYS_OPENAT2: u64 = 437;
pub const SYS_CLOSE_RANGE: u64 = 436;

pub const EINTR: u64 = 4;
pub const ENXIO: u64 = 6;
pub const EFAULT: u64 = 14;
pub const EMFILE: u64 = 24;

pub const AT_FDCWD: u64 = 100_u64.wrapping_neg();
pub const AT_EMPTY_PATH: u64 = 0x1000;
pub const F_GETFL: u64 = 3;
pub const F_GETLEASE: u64 = 1025;
pub const F_WRLCK: u64 = 1;
pub const O_ACCMODE: u64 = 3;
pub const O_PATH: u64 = 0o10000000;
pub const O_TRUNC: u64 = 0o1000;
pub const O_NONBLOCK: u64 = 0o4000;
pub const O_DIRECT: u64 = 0o40000;
pub const FUTEX_WAIT: u64 = 0;
pub const FUTEX_WAKE: u64 = 1;
pub const KVM_RUN: u64 = 0xae80;
pub const MAP_SHARED: u64 = 0x01;
pub const MAP_PRIVATE: u64 = 0x02;
pub const MAP_TYPE: u64 = 0x0f;
pub const MAP_FIXED: u64 = 0x10;
pub const MAP_ANONYMOUS: u64 = 0x20;
pub const PROT_READ: u64 = 1;
pub const PROT_WRITE: u64 = 2;
pub const PR_SET_PDEATHSIG: u64 = 1;
pub const PR_SET_TSC: u64 = 26;
pub const PR_TSC_ENABLE: u64 = 1;
pub const PR_TSC_SIGSEGV: u64 = 2;
pub const SIGTRAP: i32 = 5;
pub const SIGSEGV: i32 = 11;
pub const SIGSYS: i32 = 31;
pub const SIGKILL: u64 = 9;
pub const SIGSTOP: u64 = 19;
pub const SIG_BLOCK: i32 = 0;
pub const SIG_UNBLOCK: i32 = 1;
pub const SIG_SETMASK: i32 = 2;
pub const SYS_SECCOMP: i32 = 1;
pub const SI_TKILL: i32 = -6;

/// The start of a `siginfo_t`.
#[repr(C)]
pub struct SignalInfo {
    number_and_errno: u64,
    pub code: i32,
    fields: [u64; 4],
}

impl SignalInfo {
    /// The process that sent it, if one did.
    pub fn sender(&self) -> u32 {
        (self.fields[0] & 0xffff_ffff) as u32
    }

    /// For `SIGSYS`: where the call was made.
    pub fn call_address(&self) -> u64 {
        self.fields[0]
    }

    pub fn words(&self) -> [u64; 6] {
        let [first, second, third, fourth] = self.fields;
        [self.number_and_errno, self.code.cast_unsigned().into(), first, second, third, fourth]
    }
}

/// The start of a `ucontext_t`.
#[repr(C)]
pub struct SignalContext {
    _flags_link_and_stack: [u64; 5],
    _first_registers: [u64; 13],
    pub rax: u64,
    pub rcx: u64,
    pub rsp: u64,
    pub rip: u64,
    _flags_and_segments: [u64; 2],
    error: u64,
    pub vector: u64,
    _old_mask: u64,
    pub cr2: u64,
}

impl SignalContext {
    /// Whether its exception was a page fault on fetching an instruction.
    pub fn is_fetch(&self) -> bool {
        const FETCH: u64 = 1 << 4;
        self.vector == hindsight_abi::control::PAGE_FAULT && self.error & FETCH != 0
    }
}

/// Gives the result, or a negated error number.
///
/// # Safety
///
/// The call must leave the runtime's code and stack as they are, and return in one process only.
#[inline(always)]
pub unsafe fn syscall<const N: usize>(number: u64, arguments: [u64; N]) -> u64 {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result;
    // SAFETY: the caller vouches for the call, and these are all the registers that it changes.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    result
}

pub fn futex(word: &AtomicU32, operation: u64, value: u32) {
    // SAFETY: waiting and waking change no memory.
    unsafe { syscall(SYS_FUTEX, [word.as_ptr().addr() as u64, operation, value.into()]) };
}
