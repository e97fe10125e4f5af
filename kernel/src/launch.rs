//! Finding the program that the user named, and running it as the first process.

use std::collections::BTreeSet;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use hindsight_vmm::{BOOT_NAME, ThreadId};

use crate::errno::Errno;
use crate::error::{RunError, SysError};
use crate::exec::{ExecError, Invocation, Program, is_script};
use crate::file::kinds::open_file;
use crate::file::world_file::WorldFile;
use crate::file::{FdTable, Files};
use crate::guest_kernel::GuestKernel;
use crate::kernel::Kernel;
use crate::process::thread::{SchedAttr, Thread};
use crate::process::{Attributes, Family, Process, Watchers};
use crate::signal::{ProcessSignals, SigSet};
use crate::world::{Clock, Contents, Inherited, Kind, Location, World};

const SHELL: &[u8] = b"/bin/sh";

/// Why a command cannot be started.
#[derive(Debug, thiserror::Error)]
pub enum LaunchError {
    #[error("no program was named")]
    NoCommand,
    #[error("cannot run {program:?}: it was not found in PATH")]
    NotInPath { program: OsString },
    #[error("cannot run {program:?}: {cause}")]
    Exec { program: OsString, cause: ExecError },
    #[error("cannot boot {file:?}: {cause}")]
    Kernel { file: OsString, cause: String },
    #[error("cannot inspect the recorder's own process: {0}")]
    Host(#[from] io::Error),
    #[error("cannot start in {directory:?} in the model: {errno}")]
    Directory { directory: PathBuf, errno: Errno },
}

impl LaunchError {
    /// Whether a shell would give status 127 for it, and not 126.
    pub fn is_not_found(&self) -> bool {
        match self {
            Self::NoCommand | Self::NotInPath { .. } => true,
            Self::Exec { cause, .. } => cause.errno() == Errno::ENOENT,
            Self::Kernel { .. } | Self::Host(_) | Self::Directory { .. } => false,
        }
    }
}

/// Opens and checks a program. As in `execvp`, a `name` without a slash is looked for in `directories`.
/// With a `kernel`, it gives the program that boots that and runs this one inside.
pub fn find_program(
    world: &dyn World,
    name: &OsStr,
    directories: &[PathBuf],
    arguments: &[OsString],
    environment: impl IntoIterator<Item = (OsString, OsString)>,
    kernel: Option<&GuestKernel>,
) -> Result<Program, LaunchError> {
    let program = || arguments.first().map_or(name, |it| it).to_owned();
    let (path, file) = search_path(world, name, directories).map_err(|errno| match errno {
        Some(errno) => LaunchError::Exec { program: program(), cause: errno.into() },
        None => LaunchError::NotInPath { program: program() },
    })?;
    let mut arguments =
        Vec::from_iter(arguments.iter().map(|argument| argument.as_bytes().to_vec()));
    let environment = environment
        .into_iter()
        .map(|(name, value)| [name.as_bytes(), b"=", value.as_bytes()].concat())
        .collect();
    let mut open =
        |path: &[u8]| world.open_executable(world.inherited().caller(), Location::new(path));
    let (path, file) = match is_bare_script(&file) {
        true => {
            arguments.splice(..arguments.len().min(1), [SHELL.to_vec(), path]);
            (SHELL.to_vec(), open(SHELL).map_err(ExecError::from))
        }
        false => (path, Ok(file)),
    };
    let invocation = Invocation { path, arguments, environment };
    let found = file
        .and_then(|file| Program::resolve(file, invocation.clone(), &mut open))
        .map_err(|cause| LaunchError::Exec { program: program(), cause })?;
    kernel.map_or(Ok(found), |kernel| kernel.launcher(world, directories, invocation))
}

/// Whether it is text with no `#!`, which `execvp` and the shells give to the shell.
fn is_bare_script(file: &Contents) -> bool {
    let mut head = [0; 128];
    let head = file.file.read_at(&mut head, 0).map_or(&[0][..], |len| &head[..len]);
    !is_script(file) && !head.starts_with(b"\x7fELF") && !head.contains(&0)
}

/// Fails with `None` if no directory has a file of that name.
pub(crate) fn search_path(
    world: &dyn World,
    name: &OsStr,
    directories: &[PathBuf],
) -> Result<(Vec<u8>, Contents), Option<Errno>> {
    let who = world.inherited().caller();
    if name.is_empty() {
        return Err(Some(Errno::ENOENT));
    }
    if name.as_bytes().contains(&b'/') {
        return Ok((
            name.as_bytes().to_vec(),
            world.open_executable(who, Location::new(name.as_bytes()))?,
        ));
    }
    let mut error = None;
    for candidate in directories.iter().map(|directory| directory.join(name)) {
        let at = Location::new(candidate.as_os_str().as_bytes());
        match world.open_executable(who, at) {
            Ok(file) => return Ok((at.path.to_vec(), file)),
            // A directory that cannot be searched says nothing about the program.
            Err(errno) if world.stat(who, at).is_ok_and(|it| it.kind() == Kind::Regular) => {
                // This is the program that `execvp` would run, so no later one may stand in for it.
                if world.access(who, at, libc::X_OK.cast_unsigned()).is_ok() {
                    return Err(Some(errno));
                }
                error = Some(errno)
            }
            Err(_) => {}
        }
    }
    Err(error)
}

/// The descriptors and the directory that a process starts with if its parent is no guest.
fn inherited_files(world: &Rc<dyn World>) -> Result<Files, Errno> {
    let mut table = FdTable::default();
    for (fd, opened) in world.take_inherited() {
        table.replace(fd, open_file(WorldFile::new(world, opened)), false);
    }
    let inherited = world.inherited();
    // Unlike `.`, this needs no right to search the directory.
    let cwd = world.open(inherited.caller(), Location::new(b"/proc/self/cwd"), libc::O_PATH, 0)?;
    Ok(Files::new(table, open_file(WorldFile::new(world, cwd)), inherited.umask))
}

impl Kernel {
    /// Starts the program that the user named, with all that the world has it inherit.
    pub fn start_first_process(&mut self, program: Program) -> Result<(), RunError> {
        self.has_guest_kernel = program.path() == BOOT_NAME;
        self.stamp_clock();
        self.start_process(program, self.world.inherited().clone())
    }

    /// Starts a process whose parent is no guest.
    pub fn start_process(
        &mut self,
        program: Program,
        inherited: Inherited,
    ) -> Result<(), RunError> {
        let failed = |action, errno| RunError::World { action, errno };
        let files = inherited_files(&self.world)
            .map_err(|errno| failed("open the working directory", errno))?;
        let stack_limit = inherited.limits[libc::RLIMIT_STACK as usize].soft;
        let loaded = match self.load(program, &inherited.credentials, stack_limit) {
            Ok(loaded) => loaded,
            Err(SysError::Fatal(error)) => return Err(error),
            Err(SysError::Guest(errno)) => return Err(failed("load the program", errno)),
            Err(SysError::Block(_) | SysError::Diverted) => {
                unreachable!("loading is no system call")
            }
        };
        let process = Process {
            space: loaded.space,
            threads: BTreeSet::new(),
            parent: inherited.parent,
            group: inherited.group,
            session: inherited.session,
            terminal: self.terminals.inherited(),
            family: Family::default(),
            stopped: None,
            watchers: Watchers::default(),
            executable: Some(Rc::new(loaded.executable)),
            credentials: inherited.credentials.clone(),
            outer_credentials: None,
            pids: Default::default(),
            last_uid_change: None,
            limits: inherited.limits,
            signals: ProcessSignals::new(SigSet(inherited.ignored_signals)),
            attributes: Attributes::inherited(&inherited.credentials),
            started: self.world.now(Clock::Boottime),
            cpu_time: Duration::ZERO,
            most_resident_bytes: 0,
        };
        self.machine.start_process(inherited.pid, inherited.parent)?;
        self.processes.add(inherited.pid, process);
        let sched_attr =
            SchedAttr { nice: inherited.nice, affinity: inherited.cpus, ..SchedAttr::default() };
        let mask = SigSet(inherited.blocked_signals);
        self.start_main_thread(
            Thread::new(ThreadId::default(), inherited.pid, inherited.pid, mask, sched_attr, files),
            loaded.start,
        )
    }
}
