//! A seccomp filter that refuses the ways to reach the network or to change the system.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::io;

use seccompiler::SeccompCmpOp::{Eq, Ne};
use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCondition};
use seccompiler::{SeccompFilter, SeccompRule, TargetArch};

/// A call of the x32 ABI has the same architecture, and this bit in its number.
const X32: i64 = 0x4000_0000;
/// `ioctl`, `ptrace` and `kexec_load`, which have numbers of their own in that ABI.
const RENUMBERED_IN_X32: [i64; 3] = [514, 521, 528];

const REFUSED: [i64; 21] = [
    libc::SYS_socket,
    libc::SYS_connect,
    libc::SYS_bind,
    libc::SYS_listen,
    // A ring makes calls that no filter sees.
    libc::SYS_io_uring_setup,
    libc::SYS_ptrace,
    libc::SYS_pidfd_getfd,
    libc::SYS_bpf,
    libc::SYS_perf_event_open,
    libc::SYS_add_key,
    libc::SYS_request_key,
    libc::SYS_keyctl,
    libc::SYS_unshare,
    libc::SYS_setns,
    libc::SYS_mount,
    libc::SYS_open_by_handle_at,
    libc::SYS_init_module,
    libc::SYS_finit_module,
    libc::SYS_kexec_load,
    libc::SYS_kexec_file_load,
    libc::SYS_reboot,
];

/// A call of another architecture, such as `int 0x80`, kills the process.
fn filter() -> Result<BpfProgram, BackendError> {
    let second_argument = |op, value| SeccompCondition::new(1, SeccompCmpArgLen::Dword, op, value);
    let all_x32 = REFUSED.into_iter().chain([libc::SYS_socketpair]).chain(RENUMBERED_IN_X32);
    let always = REFUSED.into_iter().chain(all_x32.map(|number| X32 | number));
    let mut refused: BTreeMap<_, _> = always.map(|number| (number, Vec::new())).collect();

    // An end of a pair of datagram sockets could send to any named socket.
    let is_not =
        |kind: i32| second_argument(Ne, (kind | libc::SOCK_CLOEXEC).cast_unsigned().into());
    let is_other_kind = vec![is_not(libc::SOCK_STREAM)?, is_not(libc::SOCK_SEQPACKET)?];
    refused.insert(libc::SYS_socketpair, vec![SeccompRule::new(is_other_kind)?]);
    // These two can type into the user's terminal.
    let is_request = |request| SeccompRule::new(vec![second_argument(Eq, request)?]);
    refused.insert(libc::SYS_ioctl, vec![is_request(libc::TIOCSTI)?, is_request(libc::TIOCLINUX)?]);

    let refuse = SeccompAction::Errno(libc::EPERM.cast_unsigned());
    SeccompFilter::new(refused, SeccompAction::Allow, refuse, TargetArch::x86_64)?.try_into()
}

pub fn restrict() -> io::Result<()> {
    let mut filter = filter().map_err(io::Error::other)?;
    let len = filter.len().try_into().expect("the filter is short");
    let program = libc::sock_fprog { len, filter: filter.as_mut_ptr().cast() };
    // Older kernels otherwise turn on a mitigation that slows down every load, in the helpers too.
    // seccompiler cannot pass this flag, so it does not install the filter.
    let (mode, flags) = (libc::SECCOMP_SET_MODE_FILTER, libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW);
    // SAFETY: the kernel only copies the program and its instructions, which outlive the call.
    // seccompiler's instructions have the layout of `struct sock_filter`.
    match unsafe { libc::syscall(libc::SYS_seccomp, mode, flags, &raw const program) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
