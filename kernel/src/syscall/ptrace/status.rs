//! The requests of `ptrace` that are about why a tracee has stopped, and about its signals.

use hindsight_vmm::{Pid, UserAddr};
use libc::*;
use zerocopy::IntoBytes;

use super::traced;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::signal::{SigInfo, SigSet};
use crate::task::Task;
use crate::trace::StopKind;
use crate::user::UserPtr;

pub fn ask(task: &mut Task, request: u32, tid: Pid, addr: u64, data: UserAddr) -> SysResult {
    let size = usize::try_from(addr).unwrap_or(usize::MAX);
    match request {
        PTRACE_GETEVENTMSG => {
            let message = traced(task, tid)?.tracee().map_or(0, |it| it.message);
            task.write(UserPtr::new(data), &message)?;
        }
        PTRACE_GETSIGINFO => {
            let info = traced(task, tid)?.thread().trace.stop.and_then(|it| it.info);
            task.write(UserPtr::new(data), &info.ok_or(Errno::EINVAL)?)?;
        }
        PTRACE_SETSIGINFO => {
            let new: SigInfo = task.read(UserPtr::new(data))?;
            *traced(task, tid)?
                .thread_mut()
                .trace
                .stop
                .as_mut()
                .and_then(|it| it.info.as_mut())
                .ok_or(Errno::EINVAL)? = new;
        }
        PTRACE_PEEKSIGINFO => {
            return peek_signals(task, tid, UserPtr::new(UserAddr(addr)), UserPtr::new(data));
        }
        PTRACE_GETSIGMASK => {
            SigSet::check_size(size)?;
            let mask = traced(task, tid)?.thread().signals.lasting_mask();
            task.write(UserPtr::new(data), &mask)?;
        }
        PTRACE_SETSIGMASK => {
            SigSet::check_size(size)?;
            let (mask, mut tracee) = (task.read(UserPtr::new(data))?, traced(task, tid)?);
            tracee.restore_mask();
            tracee.set_mask(mask);
        }
        PTRACE_GET_SYSCALL_INFO => {
            let info = describe_call(&traced(task, tid)?)?;
            return task
                .write_bytes(data, &info[..info.len().min(size)])
                .map(|()| info.len() as u64);
        }
        // No guest has registered an area.
        PTRACE_GET_RSEQ_CONFIGURATION => {
            return task.write_bytes(data, &[0; 24][..size.min(24)]).map(|()| 24);
        }
        _ => return Err(Errno::EIO.into()),
    }
    Ok(0)
}

fn peek_signals(
    task: &mut Task,
    tid: Pid,
    arguments: UserPtr<[u32; 4]>,
    out: UserPtr<SigInfo>,
) -> SysResult {
    const SHARED: u32 = 1;
    let [first, high, flags, count] = task.read(arguments)?;
    if flags & !SHARED != 0 || count.cast_signed() < 0 {
        return Err(Errno::EINVAL.into());
    }
    let tracee = traced(task, tid)?;
    let queue = if flags == SHARED {
        &tracee.process().signals.pending
    } else {
        &tracee.thread().signals.pending
    };
    let infos = Vec::from_iter(queue.iter().skip(first as usize).take(if high == 0 {
        count as usize
    } else {
        0
    }));
    task.write_bytes(out.addr(), infos.as_bytes()).map(|()| infos.len() as u64)
}

/// As much of `struct ptrace_syscall_info` as applies.
fn describe_call(tracee: &Task) -> SysResult<Vec<u8>> {
    let (registers, trace) = (tracee.registers()?, &tracee.thread().trace);
    let call = trace.gate.call(trace.call.unwrap_or(u64::MAX), &registers);
    let (entry, message) = (
        [call.number.as_bytes(), call.args.as_bytes()].concat(),
        tracee.tracee().map_or(0, |it| it.message),
    );
    let (operation, rest) = match trace.stop.filter(|it| it.code >= 0x80).map(|it| it.kind) {
        Some(StopKind::CallEntry) => (1, entry),
        Some(StopKind::CallExit) => (
            2,
            [registers.rax.as_bytes(), &[Errno::of_result(registers.rax).is_some().into()]]
                .concat(),
        ),
        Some(StopKind::Seccomp) => (3, [&entry, &message.as_bytes()[..4]].concat()),
        _ => (0, Vec::new()),
    };
    let head =
        [operation | u64::from(trace.gate.architecture()) << 32, registers.rip, registers.rsp];
    Ok([head.as_bytes(), &rest].concat())
}
