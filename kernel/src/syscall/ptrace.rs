//! The part of `ptrace` that stops a guest's thread and looks at it.

use hindsight_vmm::{Pid, Registers, UserAddr};
use zerocopy::IntoBytes;

use crate::errno::Errno;
use crate::error::SysResult;
use crate::process::thread::Trace;
use crate::task::Task;
use crate::user::UserPtr;

syscalls! {
    ptrace => sys_ptrace, partial("attaches to a guest, reads its registers and memory, and detaches");
}

const NT_X86_XSTATE: u64 = 0x202;
/// The length of `struct user_fpregs_struct`, with which an XSAVE image starts.
const LEGACY_LEN: usize = 512;

fn sys_ptrace(task: &mut Task, request: u32, tid: Pid, addr: u64, data: UserAddr) -> SysResult {
    match request {
        libc::PTRACE_ATTACH => attach(task, tid)?,
        libc::PTRACE_DETACH => {
            tracee(task, tid)?;
            task.kernel.release_tracees(|thread| thread.tid == tid);
        }
        libc::PTRACE_PEEKTEXT | libc::PTRACE_PEEKDATA => {
            let word = tracee(task, tid)?.read(UserPtr::<u64>::new(UserAddr(addr)));
            task.write(UserPtr::new(data), &word?)?;
        }
        libc::PTRACE_GETREGS | libc::PTRACE_GETFPREGS => {
            let set =
                if request == libc::PTRACE_GETREGS { libc::NT_PRSTATUS } else { libc::NT_PRFPREG };
            let bytes = register_set(&mut tracee(task, tid)?, set.cast_unsigned().into())?;
            task.write_bytes(data, &bytes)?;
        }
        libc::PTRACE_GETREGSET => {
            let mut bytes = register_set(&mut tracee(task, tid)?, addr)?;
            let [out, room]: [u64; 2] = task.read(UserPtr::new(data))?;
            bytes.truncate(usize::try_from(room).unwrap_or(usize::MAX));
            task.write_bytes(UserAddr(out), &bytes)?;
            task.write(UserPtr::new(data), &[out, bytes.len() as u64])?;
        }
        _ => {
            task.notice(format!("ptrace request {request} is not supported, and fails with EPERM"));
            return Err(Errno::EPERM.into());
        }
    }
    Ok(0)
}

fn attach(task: &mut Task, tid: Pid) -> Result<(), Errno> {
    let thread = task.kernel.processes.thread(tid).ok_or(Errno::ESRCH)?;
    if thread.pid == task.pid || thread.trace.is_some() || !task.may_inspect(thread.pid) {
        return Err(Errno::EPERM);
    }
    task.kernel.halt(thread.pid);
    task.named_thread(tid)?.trace = Some(Trace { tracer: task.pid, unreported: true });
    Ok(())
}

fn tracee<'t>(task: &'t mut Task, tid: Pid) -> Result<Task<'t>, Errno> {
    let tracer = task.pid;
    task.kernel.task(tid).filter(|it| it.thread().is_traced_by(tracer)).ok_or(Errno::ESRCH)
}

fn register_set(tracee: &mut Task, set: u64) -> SysResult<Vec<u8>> {
    if set == libc::NT_PRSTATUS as u64 {
        return Ok(general_registers(&tracee.registers()?).as_bytes().to_vec());
    }
    let mut image = tracee.kernel.machine.vector_state(tracee.id)?;
    match set {
        NT_X86_XSTATE => {}
        _ if set == libc::NT_PRFPREG as u64 => image.truncate(LEGACY_LEN),
        _ => return Err(Errno::EINVAL.into()),
    }
    Ok(image)
}

/// `struct user_regs_struct`, for a thread that is in no system call.
#[rustfmt::skip]
fn general_registers(r: &Registers) -> [u64; 27] {
    let (no_call, code_selector, stack_selector) = (u64::MAX, 0x33, 0x2b);
    [
        r.r15, r.r14, r.r13, r.r12, r.rbp, r.rbx, r.r11, r.r10, r.r9, r.r8, r.rax, r.rcx, r.rdx,
        r.rsi, r.rdi, no_call, r.rip, code_selector, r.rflags, r.rsp, stack_selector, r.fs_base,
        r.gs_base, 0, 0, 0, 0,
    ]
}
