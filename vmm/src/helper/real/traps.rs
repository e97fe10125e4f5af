//! Having the host trap what code that runs directly must not do unseen.

use hindsight_abi::direct::DISPATCH;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
use seccompiler::sock_filter;

use crate::error::VmmError;
use crate::helper::{Call, Helper, arg};

/// Traps calls to the legacy vsyscall page, which only seccomp sees. Linux remembers that it allows all other numbers.
fn vsyscall_filter() -> Vec<sock_filter> {
    const NUMBER: u32 = 0;
    const HIGH_HALF_OF_RIP: u32 = 12;
    let instruction = |code: u32, k: u32, jt: u8, jf: u8| sock_filter {
        code: u16::try_from(code).expect("it is an opcode"),
        jt,
        jf,
        k,
    };
    let load = |offset| instruction(BPF_LD | BPF_W | BPF_ABS, offset, 0, 0);
    let skip = |value: i64, if_equal, if_not| {
        instruction(BPF_JMP | BPF_JEQ, value.try_into().expect("it has 32 bits"), if_equal, if_not)
    };
    vec![
        load(NUMBER),
        skip(libc::SYS_gettimeofday, 2, 0),
        skip(libc::SYS_time, 1, 0),
        skip(libc::SYS_getcpu, 0, 3),
        load(HIGH_HALF_OF_RIP),
        skip(u32::MAX.into(), 0, 1),
        instruction(BPF_RET, libc::SECCOMP_RET_TRAP, 0, 0),
        instruction(BPF_RET, libc::SECCOMP_RET_ALLOW, 0, 0),
    ]
}

fn has_vsyscall_page() -> bool {
    std::fs::read("/proc/self/maps").map_or(true, |maps| maps.ends_with(b"[vsyscall]\n"))
}

impl Helper {
    /// Whether direct execution from `rip` usually ends before it has paid for its trap.
    pub fn traps_soon_after(&self, rip: u64) -> bool {
        self.tasks().board.short_stints().are_usual_at(rip)
    }

    /// Call for the first guest's process. Says whether the host can trap everything, in that and its descendants.
    pub fn prepare_traps(&self) -> Result<bool, VmmError> {
        let counter = Call::new(libc::SYS_prctl, &[libc::PR_SET_TSC, libc::PR_TSC_ENABLE].map(arg));
        if self.batch(&[Call::new(libc::SYS_prctl, &DISPATCH), counter])?.is_err() {
            return Ok(false);
        }
        if !has_vsyscall_page() || self.add_filter(&vsyscall_filter())?.is_ok() {
            return Ok(true);
        }
        // Without `CAP_SYS_ADMIN` a filter needs this. The only program that the host ever executes is the runtime.
        let _ = self.syscall(libc::SYS_prctl, &[arg(libc::PR_SET_NO_NEW_PRIVS), 1])?;
        Ok(self.add_filter(&vsyscall_filter())?.is_ok())
    }
}
