//! The helper as a host process: it makes system calls for the VMM, and runs the vCPU if it has one.

use hindsight_abi::Word;
use hindsight_abi::control::{
    Command, GENERAL_PROTECTION, KVM_FAILED, REFUSED_ACCESS, SHARED_FD, SOCKET_FD,
};
use hindsight_abi::kvm::{EXIT_INTERNAL_ERROR, EXIT_IO, INTERNAL_ERROR_EMULATION, SYNC_X86_REGS};
use hindsight_abi::layout::{KVM_RUN, READ_ONLY, SHARED};

use crate::linux::{self, syscall};
use crate::shared::{control, settings, view};
use crate::{entry, guest_side, mailbox};

/// Finishes the start of a new or forked helper, which has mapped only the writable part of the shared
/// memory in `descriptor`.
///
/// The helper is to die with the VMM. It closes what it inherited, as a pipe that it kept open would
/// never reach its end.
pub extern "C" fn attach(descriptor: u64) -> ! {
    let (start, len) = (READ_ONLY.start, READ_ONLY.end - READ_ONLY.start);
    let sharing = linux::MAP_SHARED | linux::MAP_FIXED;
    let mapping = [start, len, linux::PROT_READ, sharing, SHARED_FD, start - SHARED.start];
    // SAFETY: the only memory that these calls change is not mapped yet.
    unsafe {
        syscall(linux::SYS_PRCTL, [linux::PR_SET_PDEATHSIG, linux::SIGKILL]);
        syscall(linux::SYS_DUP2, [descriptor, SHARED_FD]);
        syscall(linux::SYS_CLOSE_RANGE, [SOCKET_FD + 1, u32::MAX.into()]);
        // The VMM may have died before the signal was asked for.
        if syscall(linux::SYS_MMAP, mapping) != start
            || syscall(linux::SYS_GETPPID, []) != settings().parent.get()
        {
            entry::die();
        }
    }
    serve()
}

/// Carries out commands, from the time when the turn is the VMM's.
pub fn serve() -> ! {
    loop {
        mailbox::wait_for_turn();
        match mailbox::begin_command() {
            Command::Copy => {}
            Command::Syscall => make_syscall(),
            _ if settings().vcpu.is_set() => run_vcpu(),
            command => guest_side::execute(command),
        }
        mailbox::give_turn();
    }
}

fn make_syscall() {
    let call = &control().syscall;
    let arguments = call.arguments.each_ref().map(Word::get);
    call.result.set(match call.number.get() {
        linux::SYS_CLONE => entry::fork(arguments),
        // SAFETY: the VMM leaves the runtime's own mappings alone.
        number => unsafe { syscall(number, arguments) },
    });
}

fn run_vcpu() -> ! {
    view(KVM_RUN).valid_regs.set(SYNC_X86_REGS);
    entry::run_vcpu(settings().vcpu.get())
}

/// Goes on after `KVM_RUN` has given `result`.
pub extern "C" fn vcpu_stopped(result: u64) -> ! {
    let run = view(KVM_RUN);
    let reason = run.exit_reason.get();
    let fault = match (result.wrapping_neg(), reason) {
        (0, EXIT_IO) => serve(),
        (linux::EINTR, _) => run_vcpu(),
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
        run_vcpu();
    }
    control().kvm_result.set(result);
    control().kvm_exit_reason.set(reason.into());
    control().slots.exit.set(KVM_FAILED);
    mailbox::give_turn();
    serve()
}
