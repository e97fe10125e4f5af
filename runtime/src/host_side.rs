//! The helper as a host process: it makes system calls for the VMM, and runs the vCPU if it has one.

use hindsight_abi::batch::BatchCall;
use hindsight_abi::call::{Blocking, is_error};
use hindsight_abi::control::{
    Command, GENERAL_PROTECTION, KVM_FAILED, REFUSED_ACCESS, SHARED_FD, SOCKET_FD,
};
use hindsight_abi::kvm::{EXIT_INTERNAL_ERROR, EXIT_IO, INTERNAL_ERROR_EMULATION, SYNC_X86_REGS};
use hindsight_abi::layout::{BATCH, KVM_RUN, READ_ONLY, SHARED};
use hindsight_abi::task::{Task, TaskSlot};

use crate::calls::{self, Next};
use crate::linux::{self, syscall};
use crate::shared::{control, pointer, settings, task, view};
use crate::{entry, guest_side, mailbox, signals, waiting};

/// Finishes the start of a new or forked helper, which has mapped only the writable part of the shared
/// memory in `descriptor`. A new one has the `stack` that Linux gave it.
///
/// Unless it is a real process, the helper is to die with the VMM, and closes what it inherited, as a
/// pipe that it kept open would never reach its end.
pub extern "C" fn attach(descriptor: u64, stack: u64) -> ! {
    let (start, len) = (READ_ONLY.start, READ_ONLY.end - READ_ONLY.start);
    let sharing = linux::MAP_SHARED | linux::MAP_FIXED;
    let mapping = [start, len, linux::PROT_READ, sharing, descriptor, start - SHARED.start];
    // SAFETY: the only memory that these calls change is not mapped yet.
    unsafe {
        if syscall(linux::SYS_MMAP, mapping) != start {
            entry::die();
        }
        if !settings().is_real.is_set() {
            syscall(linux::SYS_PRCTL, [linux::PR_SET_PDEATHSIG, linux::SIGKILL]);
            syscall(linux::SYS_DUP2, [descriptor, SHARED_FD]);
            syscall(
                linux::SYS_CLOSE_RANGE,
                [SOCKET_FD + 1, settings().kept_from.get().wrapping_sub(1)],
            );
            // The VMM may have died before the signal was asked for.
            if syscall(linux::SYS_GETPPID, []) != settings().parent.get() {
                entry::die();
            }
        }
    }
    if stack != 0 {
        control().host_vdso.set(find_vdso(stack));
    }
    serve(view(TaskSlot::FIRST.task()))
}

/// Finds `AT_SYSINFO_EHDR` on a program's first stack. The runtime is started with no environment.
fn find_vdso(stack: u64) -> u64 {
    const AT_SYSINFO_EHDR: u64 = 33;
    // SAFETY: Linux has put the count, the two lists and the auxiliary vector there.
    let word = |index: u64| unsafe { pointer::<u64>(stack + 8 * index).read() };
    let mut keys = (word(0) + 3..).step_by(2).take_while(|&index| word(index) != 0);
    keys.find(|&index| word(index) == AT_SYSINFO_EHDR).map_or(0, |index| word(index + 1))
}

/// The start of a further task, on its own `stack`.
pub extern "C" fn begin_task(stack: u64) -> ! {
    let slot = TaskSlot::around(stack - 1);
    signals::accept(slot);
    serve_quietly(view(slot.task()))
}

/// Carries out commands, from the time when the task has given up the turn.
pub fn serve(task: &Task) -> ! {
    mailbox::wake_vmm(task);
    serve_quietly(task)
}

/// The same, where the VMM needs no waking.
pub fn serve_quietly(task: &Task) -> ! {
    mailbox::wait_for_turn(task);
    entry::execute()
}

/// Carries out one command, on the stack of the task that has the turn.
pub extern "C" fn execute() -> ! {
    let task = task();
    match mailbox::begin_command(task) {
        Command::Copy => {}
        Command::Batch => make_batch(task),
        Command::Call => make_call(task),
        Command::Exit => {
            mailbox::give_turn(task);
            mailbox::wake_vmm(task);
            // SAFETY: nothing is left that refers to this task's stack.
            unsafe { syscall(linux::SYS_EXIT, []) };
        }
        _ if settings().vcpu.is_set() => run_vcpu(task),
        command => guest_side::execute(command),
    }
    mailbox::give_turn(task);
    serve(task)
}

pub fn arguments(call: &BatchCall) -> [u64; 6] {
    core::array::from_fn(|index| match call.args[index].get() {
        // SAFETY: the VMM names a word of the shared memory.
        at if call.indirect.get() >> index & 1 != 0 => unsafe { pointer::<u32>(at).read().into() },
        value => value,
    })
}

fn make_batch(task: &Task) {
    let (batch, mut has_failed) = (view(BATCH), false);
    task.result.set(0);
    for call in batch.calls.iter().take(batch.len.get() as usize) {
        let result = match call.number.get().into() {
            linux::SYS_CLONE => entry::clone(arguments(call)),
            number => waiting::call_pinned(number, &arguments(call)),
        };
        if !has_failed && (is_error(result) || call.is_main.get() != 0) {
            task.result.set(result);
            has_failed = is_error(result);
        }
    }
}

fn make_call(task: &'static Task) {
    let batch = view(BATCH);
    let (number, args) = (batch.calls[0].number.get().into(), arguments(&batch.calls[0]));
    task.result.set(match Blocking::from_words(batch.blocking.each_ref().map(|it| it.get())) {
        Blocking::Pinned => waiting::call_pinned(number, &args),
        blocking => waiting::call(task, number, &args, blocking),
    });
}

fn run_vcpu(task: &Task) -> ! {
    view(KVM_RUN).valid_regs.set(SYNC_X86_REGS);
    entry::run_vcpu(settings().vcpu.get(), settings().host_stack.get(), task)
}

/// Goes on after `KVM_RUN` has given `result`.
pub extern "C" fn vcpu_stopped(result: u64, task: &Task) -> ! {
    let run = view(KVM_RUN);
    let reason = run.exit_reason.get();
    let fault = match (result.wrapping_neg(), reason) {
        (0, EXIT_IO) => left_vm(task),
        (linux::EINTR, _) => run_vcpu(task),
        (linux::EFAULT, _) => Some(REFUSED_ACCESS),
        // KVM emulates an instruction of the guest's only if the processor has refused it.
        (0, EXIT_INTERNAL_ERROR) if run.suberror.get() == INTERNAL_ERROR_EMULATION => {
            Some(GENERAL_PROTECTION)
        }
        _ => None,
    };
    // The guest side saves the registers, as for any other fault, unless that is what has failed.
    if let Some(vector) = fault.filter(|_| run.rip.get() != entry::fault_exit()) {
        control().fault_vector.set(vector);
        control().registers.rip.set(run.rip.get());
        run.rip.set(entry::fault_exit());
        run.dirty_regs.set(SYNC_X86_REGS);
        run_vcpu(task);
    }
    control().kvm_result.set(result);
    control().kvm_exit_reason.set(reason.into());
    control().slots.exit.set(KVM_FAILED);
    mailbox::give_turn(task);
    serve(task)
}

/// The guest side has left the VM of its own accord. If that was for a call, the VM takes up the command
/// to run again, with the registers that follow the call.
fn left_vm(task: &Task) -> ! {
    match calls::serve_vm() {
        Some(Next::Cache) => run_vcpu(task),
        Some(Next::Vmm) => mailbox::give_turn(task),
        None => {}
    }
    serve(task)
}
