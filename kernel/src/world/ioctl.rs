//! The device requests that a world answers, and the shape of each one's argument.
//!
//! No argument here holds a pointer or a descriptor. See `ioctl_tty(2)` and `netdevice(7)`.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// The argument is a number, or is unused.
    Value,
    /// It points to this many bytes that the device reads.
    In(usize),
    /// It points to this many bytes that the device writes.
    Out(usize),
    InOut(usize),
}

pub const TCGETS: u32 = 0x5401;

/// The kernel's `struct termios`, which is shorter than the C library's.
pub const TERMIOS_LEN: usize = 36;
const TERMIOS2_LEN: usize = 44;
const TERMIO_LEN: usize = 18;
const WINSIZE_LEN: usize = 8;
const IFREQ_LEN: usize = 40;
const FSXATTR_LEN: usize = 28;
const INT_LEN: usize = 4;

const FIGETBSZ: u64 = 2;
pub const SIOCATMARK: u64 = 0x8905;
const SIOCGSTAMP: u64 = 0x8906;
const SIOCGSTAMPNS: u64 = 0x8907;
pub const SIOCSPGRP: u64 = 0x8902;
const SIOCGPGRP: u64 = 0x8904;
const BLKGETSIZE64: u64 = 0x8008_1272;
const FS_IOC_FSGETXATTR: u64 = 0x801c_581f;
const RNDGETENTCNT: u64 = 0x8004_5200;

pub fn shape(request: u32) -> Option<Shape> {
    use libc::*;
    Some(match u64::from(request) {
        libc::TCGETS => Shape::Out(TERMIOS_LEN),
        TCSETS | TCSETSW | TCSETSF => Shape::In(TERMIOS_LEN),
        TCGETS2 => Shape::Out(TERMIOS2_LEN),
        TCSETS2 | TCSETSW2 | TCSETSF2 => Shape::In(TERMIOS2_LEN),
        TCGETA => Shape::InOut(TERMIO_LEN),
        TCSETA | TCSETAW | TCSETAF => Shape::In(TERMIO_LEN),
        TIOCGWINSZ => Shape::Out(WINSIZE_LEN),
        TIOCSWINSZ => Shape::In(WINSIZE_LEN),
        TIOCSTI => Shape::In(1),
        TCSBRK | TCSBRKP | TCXONC | TCFLSH | TIOCEXCL | TIOCNXCL | TIOCSBRK | TIOCCBRK
        | TIOCSCTTY | TIOCNOTTY | TIOCSIG => Shape::Value,
        TIOCGPGRP | TIOCGSID | TIOCGPTN | TIOCGPTLCK | TIOCGPKT | TIOCGEXCL | TIOCGETD
        | TIOCGDEV | TIOCMGET | TIOCOUTQ | FIONREAD | SIOCATMARK | SIOCOUTQNSD | SIOCGPGRP
        | FIGETBSZ | BLKSSZGET | BLKPBSZGET | RNDGETENTCNT | FS_IOC_GETFLAGS
        | FS_IOC_GETVERSION => Shape::Out(INT_LEN),
        TIOCSPGRP | TIOCSPTLCK | TIOCPKT | TIOCSETD | TIOCMSET | TIOCMBIS | TIOCMBIC | FIOASYNC
        | SIOCSPGRP | FS_IOC_SETFLAGS => Shape::In(INT_LEN),
        FIOQSIZE | BLKGETSIZE64 => Shape::Out(8),
        SIOCGSTAMP | SIOCGSTAMPNS => Shape::Out(16),
        FS_IOC_FSGETXATTR => Shape::Out(FSXATTR_LEN),
        SIOCGIFNAME | SIOCGIFINDEX | SIOCGIFFLAGS | SIOCGIFADDR | SIOCGIFDSTADDR
        | SIOCGIFBRDADDR | SIOCGIFNETMASK | SIOCGIFMETRIC | SIOCGIFMTU | SIOCGIFHWADDR
        | SIOCGIFMAP | SIOCGIFTXQLEN => Shape::InOut(IFREQ_LEN),
        SIOCSIFFLAGS | SIOCSIFADDR | SIOCSIFDSTADDR | SIOCSIFBRDADDR | SIOCSIFNETMASK
        | SIOCSIFMTU | SIOCSIFHWADDR | SIOCSIFNAME | SIOCSIFTXQLEN => Shape::In(IFREQ_LEN),
        NS_GET_NSTYPE => Shape::Value,
        NS_GET_OWNER_UID => Shape::Out(INT_LEN),
        _ => return None,
    })
}
