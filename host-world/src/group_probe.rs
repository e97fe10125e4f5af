//! Tells a signal for the recorder from one for its whole process group.
//!
//! Their `siginfo_t` is the same, yet `timeout` and a shell's `kill %1` mean every process of the
//! job. So the group gets one more member, which blocks all signals and says when asked whether it
//! has one pending. Linux signals a group's newest member first, so it has it before the recorder.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use super::raw::syscall;
use hindsight_kernel::Errno;

/// How long to wait for the probe, which answers at once unless someone has stopped it.
const PATIENCE: Duration = Duration::from_secs(2);

pub struct GroupProbe {
    pid: libc::pid_t,
    socket: UnixStream,
}

impl GroupProbe {
    pub fn start() -> io::Result<Self> {
        let (socket, far_end) = UnixStream::pair()?;
        socket.set_read_timeout(Some(PATIENCE))?;
        let (all, mut mask) = (u64::MAX, 0u64);
        // SAFETY: both masks are 8 bytes long. The child makes nothing but raw system calls, so the
        // locks of the threads that it lacks do not matter.
        let pid = unsafe {
            let _ =
                syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const all, &raw mut mask, 8);
            let pid = syscall!(SYS_fork);
            if pid == Ok(0) {
                serve(far_end.as_raw_fd());
            }
            let _ = syscall!(SYS_rt_sigprocmask, libc::SIG_SETMASK, &raw const mask, 0, 8);
            pid.map_err(io::Error::other)?
        };
        Ok(Self { pid: pid.try_into().map_err(io::Error::other)?, socket })
    }

    /// Whether it has been sent `signal` since it was last asked about that.
    pub fn saw(&self, signal: u8) -> bool {
        let (mut socket, mut answer) = (&self.socket, [0; 2]);
        if socket.write_all(&[signal]).is_err() {
            return false;
        }
        // An answer that came too late for its question is passed over.
        while socket.read_exact(&mut answer).is_ok() {
            if answer[0] == signal {
                return answer[1] != 0;
            }
        }
        false
    }
}

impl Drop for GroupProbe {
    fn drop(&mut self) {
        // SAFETY: the pointers are null. Until it is reaped, the pid is our child's.
        unsafe {
            libc::kill(self.pid, libc::SIGKILL);
            while syscall!(SYS_wait4, self.pid, 0, 0, 0) == Err(Errno::EINTR) {}
        }
    }
}

/// The child's whole life, which ends with the recorder's.
fn serve(socket: i32) -> ! {
    let (mut signal, no_time) = (0u8, [0u64; 2]);
    // SAFETY: each pointer is to a live value of the length that its call expects.
    unsafe {
        let _ = syscall!(SYS_prctl, libc::PR_SET_NAME, c"hindsight-group".as_ptr());
        // The end of the socket would not reach one that has been stopped.
        let _ = syscall!(SYS_prctl, libc::PR_SET_PDEATHSIG, libc::SIGKILL);
        let _ = syscall!(SYS_dup2, socket, 0);
        let _ = syscall!(SYS_close_range, 1, u32::MAX, 0);
        while syscall!(SYS_read, 0, &raw mut signal, 1) == Ok(1) {
            let set = 1u64.wrapping_shl(u32::from(signal).wrapping_sub(1));
            let taken = syscall!(SYS_rt_sigtimedwait, &raw const set, 0, no_time.as_ptr(), 8);
            let answer = [signal, taken.is_ok().into()];
            let _ = syscall!(SYS_write, 0, answer.as_ptr(), answer.len());
        }
        libc::_exit(0)
    }
}
