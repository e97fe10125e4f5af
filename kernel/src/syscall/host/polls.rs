//! The polls of a real process, which the kernel makes itself for a thread that is [in a herd](Task::is_in_herd).

use hindsight_abi::call::{Arg, int};
use hindsight_vmm::{RawSyscall, UserAddr};

use super::{by_row, shape_of};
use crate::errno::Errno;
use crate::error::{SysError, SysResult, tolerate};
use crate::syscall::emulate;
use crate::task::Task;
use crate::user::UserPtr;

/// The kernel borrows each descriptor for each look, so a longer list is the host's.
const LONGEST_LIST: i32 = 16;
/// The sets of `select` are no longer than the smallest table of descriptors.
const LONGEST_SET: i32 = 64;

fn is_short(call: RawSyscall) -> bool {
    match shape_of(call).map(|shape| shape.args[0]) {
        Some(Arg::PollList) => (0..=LONGEST_LIST).contains(&int(call.args[1])),
        Some(Arg::FdCount) => int(call.args[0]) <= LONGEST_SET,
        _ => true,
    }
}

/// Any of the calls that wait for several descriptors.
pub fn wait(task: &mut Task, call: RawSyscall) -> SysResult {
    if !task.is_in_herd() {
        return by_row(task, call);
    }
    task.note_members_poll();
    match is_short(call).then(|| emulate(task, call)) {
        Some(Err(SysError::Guest(errno @ (Errno::EINTR | Errno::EFAULT)))) => Err(errno.into()),
        // Any other error has come before the call had an effect, and may be one of borrowing.
        Some(Err(SysError::Guest(_))) | None => {
            task.leave_herd();
            by_row(task, call)
        }
        Some(result) => result,
    }
}

pub fn epoll_ctl(task: &mut Task, call: RawSyscall) -> SysResult {
    if int(call.args[1]) == libc::EPOLL_CTL_ADD {
        let events = tolerate(task.read(UserPtr::<i32>::new(UserAddr(call.args[3]))))?;
        task.kernel.host.herds.has_exclusive |=
            events.is_some_and(|it| it & libc::EPOLLEXCLUSIVE != 0);
    }
    by_row(task, call)
}
