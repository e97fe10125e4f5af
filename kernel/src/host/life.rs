//! What the host is told of a real process, so that outsiders see it as the guest does.

use std::time::Duration;

use hindsight_vmm::{Pid, VmmError};
use zerocopy::IntoBytes;

use super::{Ids, Leftovers};
use crate::error::RunError;
use crate::kernel::Kernel;
use crate::memory::AddressSpace;
use crate::syscall;
use crate::task::Task;
use crate::world::{FileId, Limit, Location};

/// The limits that concern calls which the host makes.
const HOSTS_LIMITS: [u32; 3] = [libc::RLIMIT_FSIZE, libc::RLIMIT_MSGQUEUE, libc::RLIMIT_MEMLOCK];

fn argument(id: Pid) -> u64 {
    id.0.cast_unsigned().into()
}

impl Kernel {
    /// Sets up the first process, which has just been started, and the fast path.
    pub fn set_up_host(&mut self) -> Result<(), RunError> {
        let (first, inherited) = (self.first_pid(), self.world.inherited().clone());
        let proc = self.world.stat(inherited.caller(), Location::new(b"/proc/self"));
        let proc = proc.map_err(|errno| RunError::World { action: "look at /proc", errno })?;
        let mut task = self.task(first).expect("the first process has just been started");
        task.kernel.host.ids = Ids::new(first, inherited.group, task.host()?.pid());
        let table = &task.files().table;
        let files = table.descriptors().into_iter().filter_map(|fd| table.get(fd).ok());
        let outputs = files.filter(|file| file.stream().is_some() && !file.is_memory_device());
        let outputs: std::collections::BTreeSet<_> =
            outputs.map(|it| [it.id().device, it.id().inode]).collect();
        task.give_inherited()?;
        task.mirror_limit(libc::RLIMIT_NOFILE)?;
        if let Some(board) = self.machine.board() {
            board.publish_shapes(syscall::host::shape_rows());
            let [device, inode] = board.follow(proc.device, &Vec::from_iter(outputs));
            self.host.runtime = FileId { device, inode };
        }
        Ok(())
    }

    /// Tells the user, once, why the recorder has not ended some time after the program did.
    pub fn name_leftovers(&mut self) {
        const PATIENCE: Duration = Duration::from_secs(2);
        const MOST_NAMED: usize = 3;
        let Some(leftovers) = self.processes.first_status().map(|_| self.host.leftovers) else {
            return;
        };
        match leftovers {
            Leftovers::Unseen => self.host.leftovers = Leftovers::Due(self.now() + PATIENCE),
            Leftovers::Due(due) if due <= self.now() => {
                let threads =
                    self.processes.pids().filter_map(|pid| self.processes.first_thread(pid));
                let names = threads
                    .take(MOST_NAMED)
                    .map(|it| format!("{} {:?}", it.pid, String::from_utf8_lossy(&it.name)));
                let more = self
                    .processes
                    .count()
                    .checked_sub(MOST_NAMED + 1)
                    .map(|it| format!("{} more", it + 1));
                let names = Vec::from_iter(names.chain(more)).join(", ");
                self.notices.once(format!("the program has ended, and record waits for the processes that it has left: {names}"));
                self.host.leftovers = Leftovers::Named;
            }
            _ => {}
        }
    }

    /// Frees the host's ids of the processes that have been reaped.
    pub(super) fn reap_on_host(&mut self) -> Result<(), VmmError> {
        self.processes
            .take_reaped()
            .into_iter()
            .try_for_each(|pid| self.machine.reap(self.host.ids.reap(pid)))
    }

    /// The process has been stopped, so its calls must take nothing that others could have.
    pub fn interrupt_host_calls(&self, pid: Pid) {
        for tid in self.processes.tids(pid).into_iter().filter(|_| self.is_real()) {
            // The next command meets any error again.
            self.processes.thread(tid).inspect(|thread| drop(self.machine.host(thread.id)));
        }
    }
}

/// None of these does anything unless the task is real. The kernel's answer stands if the host refuses.
impl Task<'_> {
    pub fn mirror(&self, number: i64, arguments: &[u64]) -> Result<(), VmmError> {
        if self.is_real() { self.host()?.syscall(number, arguments).map(drop) } else { Ok(()) }
    }

    /// The same for a call with a structure, whose address `arguments` is given.
    pub fn mirror_with<const N: usize>(
        &self,
        number: i64,
        bytes: &[u8],
        arguments: impl FnOnce(u64) -> [u64; N],
    ) -> Result<(), VmmError> {
        if self.is_real() {
            self.mirror(number, &arguments(self.host()?.put(bytes)))
        } else {
            Ok(())
        }
    }

    pub fn mirror_name(&self) -> Result<(), VmmError> {
        let name = [&self.thread().name[..], &[0]].concat();
        self.mirror_with(libc::SYS_prctl, &name, |at| [libc::PR_SET_NAME as u64, at])
    }

    /// Shows the program's arguments and environment in the host's `/proc`: `PR_SET_MM_MAP(2const)`.
    pub fn mirror_layout(&mut self) -> Result<(), VmmError> {
        const SAME_EXECUTABLE: u64 = 0xffff_ffff << 32;
        let AddressSpace { code, heap, first_rsp, arguments, environment, .. } =
            *self.address_space();
        let ends = [code, heap, heap].map(|range| [range.start.0, range.end.0]);
        let lists = [arguments, environment].map(|range| [range.start.0, range.end.0]);
        let map =
            [ends.as_flattened(), &[first_rsp.0], lists.as_flattened(), &[0, SAME_EXECUTABLE]]
                .concat();
        let (option, len) =
            ([libc::PR_SET_MM as u64, libc::PR_SET_MM_MAP as u64], map.as_bytes().len() as u64);
        self.mirror_with(libc::SYS_prctl, map.as_bytes(), |at| [option[0], option[1], at, len])
    }

    pub fn mirror_limit(&self, resource: u32) -> Result<(), VmmError> {
        let Limit { soft, hard } = self.process().limits[resource as usize];
        match resource {
            libc::RLIMIT_NOFILE if self.is_real() => self.host()?.limit_descriptors(soft, hard),
            _ if HOSTS_LIMITS.contains(&resource) => {
                self.mirror_with(libc::SYS_setrlimit, [soft, hard].as_bytes(), |at| {
                    [resource.into(), at]
                })
            }
            _ => Ok(()),
        }
    }

    /// The task has moved `pid` to `group`, or to a session of its own.
    pub fn mirror_group(&self, pid: Pid, group: Pid, is_session: bool) -> Result<(), VmmError> {
        let (Some(board), ids) = (self.kernel.machine.board(), self.kernel.host.ids) else {
            return Ok(());
        };
        let (pid, group) = (ids.for_host(pid), ids.group_for_host(group));
        let number = if is_session { libc::SYS_setsid } else { libc::SYS_setpgid };
        board.join_group(pid, group, || {
            Ok(self.host()?.syscall(number, &[argument(pid), argument(group)])?.is_ok())
        })
    }
}
