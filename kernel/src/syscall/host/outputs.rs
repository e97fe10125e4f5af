//! Giving the guest, and the log, what a call of the host's has written.

use hindsight_abi::call::{Output, Role, is_error};
use hindsight_vmm::{Access, AddrRange, RawSyscall, UserAddr};

use super::net;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::file::buffers::Scratch;
use crate::task::Task;

/// The errors that a read gives before it has touched its buffer.
const EARLY_ERRORS: [Errno; 5] =
    [Errno::EBADF, Errno::EINVAL, Errno::EISDIR, Errno::ESPIPE, Errno::EAGAIN];

/// Gives the call's `result`, or `EFAULT` if another thread has taken a buffer away meanwhile.
pub fn deliver(
    task: &mut Task,
    call: RawSyscall,
    outputs: &[Output],
    mut result: u64,
) -> SysResult {
    let given = result;
    for output in outputs.iter().filter(|output| output.room != 0) {
        let mut count = [0; 4];
        if output.count_at != 0 && !is_error(given) {
            task.host()?.read_scratch(output.count_at, &mut count)?;
        }
        let len = output.filled(given, |_| u32::from_ne_bytes(count));
        if output.host == output.guest {
            let len = if len < output.room && may_have_written_more(task, call, given)? {
                output.room
            } else {
                len
            };
            task.kernel
                .machine
                .note_written(task.space, AddrRange::new(output.guest, output.guest + len))?;
        } else if len != 0 && !copy(task, call, output, len)? {
            result = Errno::EFAULT.as_result();
        }
    }
    Ok(result)
}

/// A read that fails part of the way, or that bypasses the page cache, can write more than it says.
fn may_have_written_more(task: &Task, call: RawSyscall, result: u64) -> SysResult<bool> {
    if is_error(result) {
        return Ok(!EARLY_ERRORS.map(Errno::as_result).contains(&result));
    }
    let flags = task.host()?.syscall(libc::SYS_fcntl, &[call.args[0], libc::F_GETFL as u64])?;
    Ok(flags.is_ok_and(|flags| flags & libc::O_DIRECT as u64 != 0))
}

/// Says whether the guest has got the bytes, or has no need to.
fn copy(
    task: &mut Task,
    call: RawSyscall,
    &Output { guest, host, role, .. }: &Output,
    len: u64,
) -> SysResult<bool> {
    let (guest, mut bytes) = (UserAddr(guest), Scratch::try_new(len.try_into().unwrap_or(0))?);
    task.host()?.read_scratch(host, &mut bytes)?;
    if matches!(role, Role::Whole | Role::Counted) {
        return Ok(task.kernel.machine.deliver(task.space, guest, host, &bytes)? == bytes.len());
    }
    if role == Role::Control {
        net::translate_received(task, call, &mut bytes)?;
    } else {
        let mut old = vec![0; bytes.len()];
        task.kernel.machine.read(task.space, guest, &mut old)?;
        // Another thread may have changed the other fields of a `struct pollfd` meanwhile.
        for (new, old) in
            bytes.chunks_exact_mut(8).zip(old.chunks(8)).filter(|_| role == Role::PollList)
        {
            new[..6].copy_from_slice(&old[..6]);
        }
        if *bytes == *old || task.accessible(guest, len, Access::Write)? == 0 {
            return Ok(true);
        }
    }
    Ok(task.kernel.machine.write(task.space, guest, &bytes)? == bytes.len())
}
