//! Making a guest's system call on the host, in the guest's own process.
//!
//! A call's [`Shape`] says what its arguments mean. From that, [`plan`] works out the arguments for the
//! host and the [`Output`]s to log. The runtime's fast path and the kernel's slow path both use it, and
//! differ only in how they reach guest memory.

mod blocking;
mod output;
mod plan;
mod shape;

pub use self::blocking::Blocking;
pub use self::output::{Output, Role};
pub use self::plan::{Memory, Plan, plan};
pub use self::shape::{Arg, Follow, Len, Outcome, Shape, Wait};

/// What a call gives in place of a result if a signal came while it waited, and Linux would restart it.
pub const RESTARTABLE: u64 = 512_u64.wrapping_neg();
/// What it gives if the signal came before it began.
pub const NOT_BEGUN: u64 = 513_u64.wrapping_neg();

/// An address at which nothing is ever mapped.
pub const BAD_ADDRESS: u64 = crate::layout::RESERVED.start;

/// Whether a system call's result is a negated error number.
pub const fn is_error(result: u64) -> bool {
    result > 4096_u64.wrapping_neg()
}

/// Whether a path may lead to something that the kernel makes up, or to a file that it follows by name.
pub fn may_be_modelled(path: &[u8]) -> bool {
    let mut names = path.split(|&byte| byte == b'/');
    names.any(|name| matches!(name, b"proc" | b"fd" | b"stdout" | b"stderr"))
}

/// Whether the fast path's `openat2` may have given this result where the guest's own call would have given another:
/// `EPERM`, `EAGAIN`, `EINVAL`, `ENOSYS` or `ELOOP`.
pub fn is_doubtful_open(result: u64) -> bool {
    matches!(result.wrapping_neg(), 1 | 11 | 22 | 38 | 40)
}

/// Whether a socket option's value is plain data. The gaps are options that hold pointers or
/// descriptors, or that let the host touch a buffer after the call has returned.
pub fn is_plain_option(level: i32, name: i32) -> bool {
    const IP: i32 = 0;
    const SOCKET: i32 = 1;
    const TCP: i32 = 6;
    const UDP: i32 = 17;
    const IPV6: i32 = 41;
    const ICMPV6: i32 = 58;
    const RAW: i32 = 255;
    const PACKET: i32 = 263;
    const NETLINK: i32 = 270;
    match level {
        SOCKET => matches!(name, 1..=25 | 27..=49 | 53..=59 | 61..=75),
        IP => matches!(name, 1..=15 | 18..=26 | 32..=52 | 80),
        IPV6 => matches!(name, 1..=33 | 36..=62 | 66..=67 | 70..=78 | 80),
        TCP => matches!(name, 1..=34 | 36..=37 | 43),
        UDP => matches!(name, 1 | 100..=104),
        NETLINK => matches!(name, 1..=5 | 8..=12),
        PACKET => matches!(name, 1..=2 | 6 | 8..=10 | 20 | 23),
        RAW | ICMPV6 => name == 1,
        _ => false,
    }
}

/// An argument that Linux reads as an `int`.
pub const fn int(argument: u64) -> i32 {
    ((argument & 0xffff_ffff) as u32).cast_signed()
}
