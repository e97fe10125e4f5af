//! Giving a file an owner, and passing on the signals that the file then causes.

use super::owner::Owner;
use crate::errno::Errno;
use crate::kernel::Kernel;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;
use crate::world::ErrnoResult;

impl Task<'_> {
    /// An id of 0 takes the owner away.
    pub fn set_file_owner(&mut self, fd: i32, owner: Owner) -> ErrnoResult<()> {
        let file = self.file(fd)?;
        let (Owner::Thread(id) | Owner::Process(id) | Owner::Group(id)) = owner;
        let exists = self.kernel.processes.process_of(id).is_ok()
            || self.kernel.processes.any(id).is_some()
            || self.kernel.session_of_group(id).is_some();
        if id.0 != 0 && !exists {
            return Err(Errno::ESRCH);
        }
        let recorder = if id.0 == 0 { 0 } else { self.kernel.first_pid().0 };
        self.world().file_control(self.caller(), file.handle(), libc::F_SETOWN, recorder)?;
        self.kernel.file_owners.set(file.downgrade(), fd, (id.0 != 0).then_some(owner));
        Ok(())
    }
}

impl Kernel {
    /// Passes on a signal from outside if a file with an owner caused it, and says whether one did.
    pub fn signal_file_owners(&mut self, signal: Signal, info: SigInfo) -> bool {
        let is_from_file = match info.descriptor() {
            Some(_) => signal != Signal::SIGCHLD,
            None => signal == Signal::SIGIO && info.code == libc::SI_KERNEL,
        };
        let causes = self.file_owners.causes(signal, info);
        for &(fd, owner) in &causes {
            let info = info.descriptor().map_or(info, |_| info.with_descriptor(fd));
            match owner {
                Owner::Thread(tid) => self.send_signal(Target::Thread(tid), info),
                Owner::Process(pid) => self.send_signal(Target::Process(pid), info),
                Owner::Group(group) => self.signal_group(group, info),
            }
        }
        // One whose file has been closed since would kill a first process that never asked for it.
        !causes.is_empty() || !self.file_owners.is_empty() && is_from_file
    }
}
