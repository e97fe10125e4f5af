//! The commands that need the guest's processor, and the wait for them inside a VM.

use hindsight_abi::control::Command;
use hindsight_abi::layout::{REPLY, VECTOR};

use crate::shared::{control, settings};
use crate::{cpu, entry, host_side, mailbox};

/// Returns unless it enters the cache, which leads to [`left_cache`].
pub fn execute(command: Command) {
    match command {
        Command::Run => enter_cache(),
        Command::SaveVector => cpu::save_vector(REPLY.start),
        Command::LoadVector => cpu::load_vector(VECTOR),
        Command::Copy | Command::Syscall => {}
    }
}

fn enter_cache() -> ! {
    let control = control();
    if control.mailbox.load_vector.is_set() {
        cpu::load_vector(VECTOR);
    }
    cpu::load_segment_bases(&control.registers);
    if control.mailbox.serialize.is_set() { entry::resume_serializing() } else { entry::resume() }
}

/// Goes on once the general registers and the flags are saved.
pub extern "C" fn left_cache() -> ! {
    cpu::save_segment_bases(&control().registers);
    mailbox::give_turn();
    if !settings().vcpu.is_set() {
        host_side::serve();
    }
    wait_in_vm();
    serve_in_vm()
}

/// Carries out commands in a VM, from the time when the turn is the helper's.
pub extern "C" fn serve_in_vm() -> ! {
    loop {
        execute(mailbox::begin_command());
        mailbox::give_turn();
        wait_in_vm();
    }
}

/// Returns with the turn, or else leaves the VM: to wake, to sleep, or to make a system call.
fn wait_in_vm() {
    if mailbox::is_vmm_asleep()
        || !mailbox::spin_for_turn()
        || mailbox::command() == Command::Syscall
    {
        entry::leave_vm();
    }
}
