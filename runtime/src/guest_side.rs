//! The commands that need the guest's processor, and the wait for them inside a VM.

use hindsight_abi::control::{Command, MISSED};
use hindsight_abi::layout::{REPLY, VECTOR, VM_VECTOR};
use hindsight_abi::task::Task;

use crate::shared::{control, settings, task};
use crate::{calls, cpu, direct, entry, host_side, mailbox, waiting};

/// Returns unless it enters the cache, which leads to [`left_cache`].
pub fn execute(command: Command) {
    if matches!(command, Command::Run | Command::LoadVector) {
        task().has_saved_vectors.set(0);
    }
    match command {
        Command::Run => enter_cache(),
        Command::SaveVector => cpu::save_vector(REPLY.start),
        Command::LoadVector => cpu::load_vector(VECTOR),
        Command::Copy | Command::Batch | Command::Call | Command::Exit => {}
    }
}

fn enter_cache() -> ! {
    let control = control();
    task().has_door.set(1);
    if control.mailbox.load_vector.is_set() {
        control.mailbox.load_vector.set(0);
        cpu::load_vector(VECTOR);
    }
    cpu::load_segment_bases(&control.registers);
    if control.direct.is_wanted.get() != 0 {
        control.direct.is_wanted.set(0);
        direct::enter();
    }
    if control.mailbox.serialize.is_set() { entry::resume_serializing() } else { entry::resume() }
}

/// Goes on once the general registers and the flags are saved.
pub extern "C" fn left_cache() -> ! {
    let (task, is_in_vm) = (task(), settings().vcpu.is_set());
    if control().slots.exit.get() == MISSED && !control().is_late.is_set() {
        direct::try_at(control().registers.rip.get());
    }
    cpu::save_segment_bases(&control().registers);
    task.has_saved_vectors.set(waiting::save_vectors().into());
    mailbox::give_turn(task);
    if !is_in_vm {
        host_side::serve(task);
    }
    wait_in_vm(task);
    serve_in_vm()
}

/// Carries out commands in a VM, from the time when the turn is the helper's.
pub extern "C" fn serve_in_vm() -> ! {
    let task = task();
    calls::note_entry();
    loop {
        execute(mailbox::begin_command(task));
        mailbox::give_turn(task);
        wait_in_vm(task);
    }
}

/// Returns with the turn, or else leaves the VM: to wake, to sleep, or to make a system call.
fn wait_in_vm(task: &Task) {
    if mailbox::is_vmm_asleep()
        || !mailbox::spin_for_turn(task)
        || matches!(mailbox::command(), Command::Batch | Command::Call | Command::Exit)
    {
        leave_vm();
    }
}

/// The task may go on to a call that waits, and then nothing could fetch the vector state for a snapshot.
#[inline(always)]
pub fn leave_vm() -> ! {
    if waiting::are_vectors_wanted() {
        cpu::save_vector(VM_VECTOR);
    }
    entry::leave_vm()
}
