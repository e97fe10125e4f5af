//! Giving a simulated file an owner.

use super::owner::Owner;
use crate::errno::Errno;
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
        self.kernel.file_owners.set(file.downgrade(), (id.0 != 0).then_some(owner));
        Ok(())
    }
}
