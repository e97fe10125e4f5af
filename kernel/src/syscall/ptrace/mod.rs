//! `ptrace`.

mod lending;
mod registers;
mod status;

use hindsight_vmm::{Pid, UserAddr};
use libc::*;

pub use self::lending::Loan;
use crate::errno::Errno;
use crate::error::SysResult;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;
use crate::trace::{CallTracing, StopKind, TraceStop, Tracee, Tracer};
use crate::user::UserPtr;

syscalls! {
    ptrace => sys_ptrace, partial("among guests; PTRACE_SINGLEBLOCK steps one instruction; a tracee's seccomp filters cannot be read or suspended; a thread that SIGKILL, or another's exit or execve, ends has no PTRACE_EVENT_EXIT");
}

const PTRACE_OLDSETOPTIONS: u32 = 21;
const PTRACE_SINGLEBLOCK: u32 = 33;

fn sys_ptrace(task: &mut Task, request: u64, tid: Pid, addr: u64, data: u64) -> SysResult {
    let (request, tid) = (u32::try_from(request).or(Err(Errno::EIO))?, task.global(tid));
    match request {
        PTRACE_TRACEME => trace_me(task)?,
        PTRACE_ATTACH => attach(task, tid, None)?,
        PTRACE_SEIZE if addr != 0 => return Err(Errno::EIO.into()),
        PTRACE_SEIZE => attach(task, tid, Some(options(data, Errno::EIO)?))?,
        PTRACE_KILL => traced(task, tid)?
            .kernel
            .send_signal(Target::Thread(tid), SigInfo::from_kernel(Signal::SIGKILL)),
        PTRACE_INTERRUPT if !traced(task, tid)?.tracee().is_some_and(|it| it.is_seized) => {
            return Err(Errno::EIO.into());
        }
        PTRACE_INTERRUPT => task.kernel.request_trap(tid),
        _ => {
            stopped(task, tid)?;
            let result = ask_stopped(task, request, tid, addr, data);
            task.thread_mut().trace.habits.latest = stopped(task, tid).is_ok().then_some(tid);
            return result;
        }
    }
    Ok(0)
}

/// The thread, if it is the task's tracee.
fn traced<'t>(task: &'t mut Task, tid: Pid) -> Result<Task<'t>, Errno> {
    let tracer = task.tid;
    task.kernel
        .task(tid)
        .filter(|it| it.tracee().is_some_and(|it| it.tracer.tid == tracer))
        .ok_or(Errno::ESRCH)
}

/// The same, if it is in a stop that takes requests.
fn stopped<'t>(task: &'t mut Task, tid: Pid) -> Result<(Task<'t>, TraceStop), Errno> {
    let tracee = traced(task, tid)?;
    let stop = tracee.thread().trace.stop.filter(|it| it.kind != StopKind::Listening);
    Ok((tracee, stop.ok_or(Errno::ESRCH)?))
}

fn ask_stopped(task: &mut Task, request: u32, tid: Pid, addr: u64, data: u64) -> SysResult {
    let (at, out) = (UserAddr(addr), UserPtr::<u64>::new(UserAddr(data)));
    match request {
        _ if resume(task, request, tid, data)? => {}
        PTRACE_DETACH => {
            let signal = signal_to_inject(task, data)?;
            task.kernel.detach(tid, signal);
        }
        PTRACE_LISTEN => traced(task, tid)?.listen().then_some(()).ok_or(Errno::EIO)?,
        PTRACE_SETOPTIONS | PTRACE_OLDSETOPTIONS => {
            traced(task, tid)?.tracee_mut().ok_or(Errno::ESRCH)?.options =
                options(data, Errno::EINVAL)?;
        }
        PTRACE_PEEKTEXT | PTRACE_PEEKDATA => {
            let mut word = [0; 8];
            (traced(task, tid)?.peek(at, &mut word)? == word.len())
                .then_some(())
                .ok_or(Errno::EIO)?;
            task.write(out, &u64::from_ne_bytes(word))?;
        }
        PTRACE_POKETEXT | PTRACE_POKEDATA => {
            (traced(task, tid)?.poke(at, &data.to_ne_bytes())? == 8)
                .then_some(())
                .ok_or(Errno::EIO)?;
        }
        _ if registers::ask(task, request, tid, addr, data)? => {}
        _ => return status::ask(task, request, tid, addr, UserAddr(data)),
    }
    Ok(0)
}

fn options(bits: u64, unknown: Errno) -> Result<i32, Errno> {
    let options = i32::try_from(bits).ok().filter(|it| it & !PTRACE_O_MASK == 0).ok_or(unknown)?;
    if options & PTRACE_O_SUSPEND_SECCOMP == 0 { Ok(options) } else { Err(Errno::EPERM) }
}

fn signal_to_inject(task: &Task, number: u64) -> Result<Option<SigInfo>, Errno> {
    let signal = Signal::optional(number.try_into().unwrap_or(-1)).or(Err(Errno::EIO))?;
    Ok(signal.map(|it| task.signal_from_self(it, SI_USER)))
}

/// False if it is another request.
fn resume(task: &mut Task, request: u32, tid: Pid, signal: u64) -> Result<bool, Errno> {
    let (calls, steps) = match request {
        PTRACE_CONT => (CallTracing::Off, false),
        PTRACE_SYSCALL => (CallTracing::Stop, false),
        PTRACE_SINGLESTEP | PTRACE_SINGLEBLOCK => (CallTracing::Off, true),
        PTRACE_SYSEMU => (CallTracing::Emulate, false),
        PTRACE_SYSEMU_SINGLESTEP => (CallTracing::Emulate, true),
        _ => return Ok(false),
    };
    let signal = signal_to_inject(task, signal)?;
    traced(task, tid)?.resume(calls, steps, signal);
    Ok(true)
}

/// A parent that is no guest never hears of it, and the thread runs as if that always resumed it.
fn trace_me(task: &mut Task) -> Result<(), Errno> {
    if task.tracee().is_some() {
        return Err(Errno::EPERM);
    }
    let tracer = Tracer { pid: task.process().parent, tid: task.process().family.parent_thread };
    if task.kernel.processes.has_thread(tracer.tid) {
        task.kernel.attach(task.tid, Tracee::new(tracer, false, 0));
    }
    Ok(())
}

/// With `options` it seizes the thread.
fn attach(task: &mut Task, tid: Pid, options: Option<i32>) -> Result<(), Errno> {
    let Some(thread) = task.kernel.processes.thread(tid) else {
        // A zombie, or an outsider.
        return super::identity::group_and_session(task, tid).and(Err(if tid.0 > 0 {
            Errno::EPERM
        } else {
            Errno::ESRCH
        }));
    };
    if thread.pid == task.pid || thread.trace.tracee.is_some() || !task.may_inspect(thread.pid) {
        return Err(Errno::EPERM);
    }
    task.kernel.attach(
        tid,
        Tracee::new(
            Tracer { pid: task.pid, tid: task.tid },
            options.is_some(),
            options.unwrap_or(0),
        ),
    );
    if options.is_none() {
        task.kernel.send_signal(Target::Thread(tid), SigInfo::from_kernel(Signal::SIGSTOP));
    }
    Ok(())
}
