//! Keeping up with the namespaces that a task has entered.

use hindsight_vmm::Pid;

use super::{IpcNamespace, PidNamespace};
use crate::credentials::Capability;
use crate::errno::Errno;
use crate::error::{RunError, SysResult, tolerate};
use crate::file::Root;
use crate::file::kinds::open_named;
use crate::kernel::Kernel;
use crate::process::clone::CloneRequest;
use crate::signal::{SigInfo, Signal, Target};
use crate::task::Task;
use crate::world::{ALL_CAPABILITIES, Location};

impl Task<'_> {
    /// `flags` are those of the call that asks for it.
    pub fn new_pid_namespace(&mut self, flags: i32) -> Result<PidNamespace, Errno> {
        if flags & libc::CLONE_NEWUSER == 0 && !self.process().is_capable(Capability::SysAdmin) {
            return Err(Errno::EPERM);
        }
        if self.thread().sandbox.childrens_pids.is_some() {
            return Err(Errno::EINVAL);
        }
        let parent = self.process().pids;
        self.kernel.namespaces.pids.create(parent)
    }

    pub fn pids_for_child(&mut self, request: &CloneRequest) -> Result<PidNamespace, Errno> {
        let chosen = self.thread().sandbox.childrens_pids;
        let is_init = self.kernel.namespaces.pids.init(self.process().pids) == Some(self.pid);
        match chosen.unwrap_or(self.process().pids) {
            _ if chosen.is_some() && request.has(libc::CLONE_THREAD)
                || is_init && request.has(libc::CLONE_PARENT) =>
            {
                Err(Errno::EINVAL)
            }
            _ if request.has(libc::CLONE_NEWPID) => {
                self.new_pid_namespace(hindsight_abi::call::int(request.flags))
            }
            pids if self.kernel.namespaces.pids.has_ended(pids) => Err(Errno::ENOMEM),
            pids => Ok(pids),
        }
    }

    /// The host has put it into other namespaces of the kinds among these flags of `clone`.
    pub fn note_new_namespaces(&mut self, flags: i32) -> Result<(), RunError> {
        if flags & libc::CLONE_NEWUSER != 0 {
            let process = self.process_mut();
            process.outer_credentials.get_or_insert_with(|| process.credentials.clone());
            let attributes = &mut process.attributes;
            (attributes.bounding_set, attributes.ambient_set) = (ALL_CAPABILITIES, 0);
            (attributes.secure_bits, attributes.keep_capabilities) = (0, false);
            tolerate(self.learn_credentials())?;
        }
        if flags & libc::CLONE_NEWNS != 0 {
            self.files_mut().unshare(false, true);
            tolerate(self.learn_directories())?;
        }
        if flags & libc::CLONE_NEWIPC != 0 {
            self.kernel.namespaces.ipc_count += 1;
            self.thread_mut().sandbox.ipc = IpcNamespace::Made(self.kernel.namespaces.ipc_count);
        }
        Ok(())
    }

    /// From now on the kernel walks the task's paths from the root that the host has for it.
    pub fn learn_directories(&mut self) -> SysResult<()> {
        let directory = open_named(self.borrow_directory(c"/")?);
        self.files_mut().set_root(Root { directory });
        let cwd = open_named(self.borrow_directory(c".")?);
        self.files_mut().set_cwd(cwd);
        Ok(())
    }
}

impl Kernel {
    /// `pivot_root` has moved every thread of its namespace that had the old root.
    pub fn learn_all_roots(&mut self) {
        for tid in Vec::from_iter(
            self.processes.threads().filter(|it| it.files.root().is_some()).map(|it| it.tid),
        ) {
            let Some(mut task) = self.task(tid) else { continue };
            let [root, cwd] = ["root", "cwd"].map(|name| {
                let path = task.hosts_entry(name);
                let opened = task.world().open(
                    task.world().inherited().caller(),
                    Location::new(path.as_bytes()),
                    libc::O_PATH,
                    0,
                );
                opened.ok().map(|it| open_named(task.world_file(it)))
            });
            root.into_iter().for_each(|directory| task.files_mut().set_root(Root { directory }));
            if let Some(cwd) = cwd.filter(|_| task.files().cwd().proc_path().is_none()) {
                task.files_mut().set_cwd(cwd);
            }
        }
    }

    /// If the process was the init of a namespace, all that are left in that are killed.
    pub fn end_pid_namespace_of(&mut self, pid: Pid) {
        let namespace = self.processes.any(pid).map(|it| it.pids);
        let Some(namespace) = namespace.filter(|&it| self.namespaces.pids.init(it) == Some(pid))
        else {
            return;
        };
        self.namespaces.pids.end(namespace);
        for member in Vec::from_iter(
            self.processes.pids().filter(|&it| self.namespaces.pids.local(namespace, it).0 != 0),
        ) {
            self.send_signal(Target::Process(member), SigInfo::from_kernel(Signal::SIGKILL));
        }
    }
}
