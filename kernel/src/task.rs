//! The handle through which a system call sees the kernel and its own caller.

use hindsight_vmm::{Pid, RegionMap, Registers, SpaceId, ThreadId, VmmError};

use crate::credentials::Capability;
use crate::errno::Errno;
use crate::file::world_file::WorldFile;
use crate::kernel::Kernel;
use crate::memory::AddressSpace;
use crate::process::Process;
use crate::process::thread::{NAME_MAX, Thread};
use crate::world::{Caller, Model, Opened, World};

/// The kernel, on behalf of one living thread.
pub struct Task<'k> {
    pub kernel: &'k mut Kernel,
    pub pid: Pid,
    pub tid: Pid,
    pub space: SpaceId,
    pub id: ThreadId,
}

impl Task<'_> {
    pub fn process(&self) -> &Process {
        self.kernel.processes.get(self.pid).expect("a task's process is alive")
    }

    pub fn process_mut(&mut self) -> &mut Process {
        self.kernel.processes.get_mut(self.pid).expect("a task's process is alive")
    }

    pub fn thread(&self) -> &Thread {
        self.kernel.processes.thread(self.tid).expect("a task's thread is alive")
    }

    pub fn thread_mut(&mut self) -> &mut Thread {
        self.kernel.processes.thread_mut(self.tid).expect("a task's thread is alive")
    }

    pub fn address_space(&mut self) -> &mut AddressSpace {
        self.kernel.spaces.get_mut(self.space).expect("a task's space is alive")
    }

    pub fn regions(&self) -> Result<&RegionMap, VmmError> {
        self.kernel.machine.regions(self.space)
    }

    pub fn registers(&self) -> Result<Registers, VmmError> {
        self.kernel.machine.registers(self.id)
    }

    pub fn edit_registers(&mut self, edit: impl FnOnce(&mut Registers)) -> Result<(), VmmError> {
        let mut registers = self.registers()?;
        edit(&mut registers);
        self.kernel.machine.set_registers(self.id, &registers)
    }

    pub fn set_name(&mut self, name: &[u8]) -> Result<(), VmmError> {
        let name = &name[..name.len().min(NAME_MAX)];
        self.thread_mut().name = name.to_vec();
        self.mirror_name()?;
        self.kernel.machine.name_thread(self.id, name)
    }

    /// The thread that a system call names, where 0 is the caller.
    pub fn named_thread(&mut self, tid: Pid) -> Result<&mut Thread, Errno> {
        let tid = if tid.0 == 0 { self.tid } else { tid };
        self.kernel.processes.thread_mut(tid).ok_or(Errno::ESRCH)
    }

    /// The process that a system call names, where 0 is the caller's. It may be a zombie.
    pub fn named_process(&mut self, pid: Pid) -> Result<&mut Process, Errno> {
        let pid = if pid.0 == 0 {
            self.pid
        } else {
            self.kernel.processes.process_of(pid).unwrap_or(pid)
        };
        self.kernel.processes.any_mut(pid).ok_or(Errno::ESRCH)
    }

    /// Whether another thread, of any process, lives in the same space.
    pub fn shares_space(&self) -> bool {
        let sharers = self.kernel.processes.values().filter(|it| it.space == self.space);
        sharers.map(|process| process.threads.len()).sum::<usize>() > 1
    }

    /// Whether it may see another process's memory and descriptors: `ptrace(2)`, "access mode".
    pub fn may_inspect(&self, pid: Pid) -> bool {
        let own = self.process();
        if pid != self.pid && self.is_judged_by_host(pid) {
            return self.may_inspect_on_host(pid);
        }
        pid == self.pid
            || own.is_capable(Capability::SysPtrace)
            || self.kernel.processes.any(pid).is_some_and(|other| {
                other.attributes.dumpable && own.credentials.covers(&other.credentials)
            })
    }

    /// Tells the user something, unless they have been told already.
    pub fn notice(&mut self, text: String) {
        self.kernel.notices.once(text);
    }

    pub fn world(&self) -> &dyn World {
        &*self.kernel.world
    }

    pub fn model(&self) -> Result<&dyn Model, Errno> {
        self.kernel.world.model()
    }

    pub fn caller(&self) -> Caller<'_> {
        let process = self.process();
        Caller {
            credentials: process.outer_credentials.as_ref().unwrap_or(&process.credentials),
            umask: self.thread().files.umask(),
        }
    }

    /// Takes ownership of a handle.
    pub fn world_file(&self, opened: Opened) -> WorldFile {
        WorldFile::new(&self.kernel.world, opened)
    }
}
