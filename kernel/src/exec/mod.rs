//! Starting programs.
//!
//! [`Program::resolve`] opens and checks every file involved and changes nothing. So an exec
//! that fails leaves its caller as it was, unless the host then refuses a real process the memory.

mod elf;
mod load;
mod script;
mod stack;
mod vdso;

use std::os::unix::fs::FileExt;
use std::rc::Rc;

use hindsight_vmm::{AddrRange, Departure, SpaceId};

pub use self::elf::Elf;
use self::load::Loaded;
pub use self::stack::{LONGEST_STRING, argument_room};
use crate::errno::Errno;
use crate::error::{RunError, SysResult};
use crate::kernel::Kernel;
use crate::process::thread::Thread;
use crate::signal::Signal;
use crate::task::Task;
use crate::timer::TimerId;
use crate::world::Contents;

/// How many scripts may stand between the file that is executed and an ELF file.
const DEEPEST_SCRIPT: usize = 5;

/// Why a file cannot be executed.
#[derive(Debug, thiserror::Error)]
pub enum ExecError {
    #[error(transparent)]
    Open(#[from] Errno),
    #[error("it is neither an ELF program nor a script that starts with #!")]
    UnknownFormat,
    #[error("it is a 32-bit program, and only x86-64 programs are supported")]
    ThirtyTwoBit,
    #[error("it was built for another processor, and only x86-64 programs are supported")]
    OtherProcessor,
    #[error("it is an ELF file but not a program")]
    NotAProgram,
    #[error("it is a malformed ELF file: {0}")]
    Malformed(&'static str),
    #[error("it must be loaded at {0}, where guests cannot map memory")]
    Misplaced(AddrRange),
    #[error("its #! line names no interpreter, or is too long")]
    BadScript,
    #[error("its interpreters are scripts nested too deeply")]
    TooDeep,
    #[error("its interpreter {:?}: {cause}", String::from_utf8_lossy(path))]
    Interpreter { path: Vec<u8>, cause: Box<ExecError> },
    #[error("its dynamic loader {:?}: {cause}", String::from_utf8_lossy(path))]
    Loader { path: Vec<u8>, cause: Box<ExecError> },
}

impl ExecError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Open(errno) => *errno,
            Self::TooDeep => Errno::ELOOP,
            Self::Loader { cause, .. } if cause.errno() == Errno::ENOEXEC => Errno::ELIBBAD,
            Self::Interpreter { cause, .. } | Self::Loader { cause, .. } => cause.errno(),
            _ => Errno::ENOEXEC,
        }
    }

    /// Whether Linux might have run it.
    pub fn is_our_limit(&self) -> bool {
        match self {
            Self::ThirtyTwoBit | Self::Misplaced(_) => true,
            Self::Interpreter { cause, .. } | Self::Loader { cause, .. } => cause.is_our_limit(),
            _ => false,
        }
    }
}

/// What `execve` is given.
#[derive(Clone)]
pub struct Invocation {
    pub path: Vec<u8>,
    pub arguments: Vec<Vec<u8>>,
    pub environment: Vec<Vec<u8>>,
}

struct Image {
    contents: Contents,
    elf: Elf,
}

impl Image {
    fn new(contents: Contents) -> Result<Self, ExecError> {
        Ok(Self { elf: Elf::parse(&contents.file, contents.version.len)?, contents })
    }
}

/// A program that is ready to load.
pub struct Program {
    invocation: Invocation,
    executable: Image,
    loader: Option<Image>,
}

/// Opens an interpreter by its path.
pub type Opener<'a> = &'a mut dyn FnMut(&[u8]) -> Result<Contents, Errno>;

impl Program {
    /// Follows `#!` lines from `file` to an ELF file, and finds that file's dynamic loader.
    pub fn resolve(
        file: Contents,
        mut invocation: Invocation,
        open: Opener,
    ) -> Result<Self, ExecError> {
        if invocation.arguments.is_empty() {
            invocation.arguments.push(Vec::new());
        }
        let (executable, loader) =
            follow(file, &invocation.path, &mut invocation.arguments, open, 0)?;
        Ok(Self { invocation, executable, loader })
    }

    /// That of the ELF file.
    pub fn path(&self) -> &[u8] {
        &self.executable.contents.path
    }
}

/// The lowest address of an executable that cannot be moved.
pub fn fixed_start(file: &Contents) -> Option<u64> {
    let elf = Elf::parse(&file.file, file.version.len).ok()?;
    (!elf.relocatable).then_some(elf.span.start.0)
}

pub fn is_script(file: &Contents) -> bool {
    let mut head = [0; 2];
    file.file.read_exact_at(&mut head, 0).is_ok() && head == *b"#!"
}

fn follow(
    file: Contents,
    path: &[u8],
    arguments: &mut Vec<Vec<u8>>,
    open: Opener,
    depth: usize,
) -> Result<(Image, Option<Image>), ExecError> {
    let mut head = [0; script::HEAD_LEN];
    let len = file.file.read_at(&mut head, 0).map_err(Errno::from)?;
    if head.starts_with(elf::MAGIC) {
        let executable = Image::new(file)?;
        let loader = executable.elf.interpreter.as_ref().map(|path| {
            let loader = open(path).map_err(ExecError::from).and_then(Image::new);
            loader.map_err(|cause| ExecError::Loader { path: path.clone(), cause: cause.into() })
        });
        return Ok((executable, loader.transpose()?));
    }
    let line = head[..len].strip_prefix(b"#!").ok_or(ExecError::UnknownFormat)?;
    let (interpreter, argument) = script::parse(line).ok_or(ExecError::BadScript)?;
    if depth == DEEPEST_SCRIPT {
        return Err(ExecError::TooDeep);
    }
    let first = [Some(interpreter), argument, Some(path)];
    arguments.splice(..1, first.into_iter().flatten().map(<[u8]>::to_vec));
    let file = open(interpreter).map_err(ExecError::from);
    file.and_then(|file| follow(file, interpreter, arguments, open, depth + 1)).map_err(|cause| {
        match cause {
            ExecError::TooDeep => cause,
            _ => ExecError::Interpreter { path: interpreter.to_vec(), cause: cause.into() },
        }
    })
}

impl Task<'_> {
    /// Replaces the process's program. On success this task's thread is gone.
    pub fn exec(&mut self, program: Program) -> SysResult<()> {
        // Its ids may have been mapped since they were learnt.
        if self.process().outer_credentials.is_some() {
            self.learn_credentials()?;
        }
        let mut credentials = self.process().credentials.clone();
        let ambient = self.process().ambient_capabilities();
        credentials.adjust_for_exec(self.process().attributes.bounding_set, ambient);
        let stack_limit = self.process().limit(libc::RLIMIT_STACK);
        let next = if self.is_real() {
            self.learn_close_on_exec()?;
            Next::Real(self.kernel.machine.departure(self.id)?, Box::new(program))
        } else {
            Next::Loaded(self.kernel.load(program, &credentials, stack_limit)?)
        };

        let old = self.thread_mut();
        let files = old.files.for_clone(true, true);
        let mut thread =
            Thread::new(old.id, old.pid, old.pid, old.signals.mask, old.sched_attr.clone(), files);
        thread.signals.pending = std::mem::take(&mut old.signals.pending);
        (thread.cpu_time, thread.sandbox) = (old.cpu_time, old.sandbox.clone());
        thread.trace = self.keep_tracing();
        let (pid, tid) = (self.pid, self.tid);
        let bereaved = self.kernel.processes.move_children(pid, |maker| maker != tid, tid);
        self.kernel.send_parent_death_signals(pid, &bereaved);
        self.kernel.processes.move_children(pid, |_| true, pid);
        self.kernel.note_resident_size(pid);
        self.kernel.end_threads(self.pid)?;
        thread.files.unshare(true, false);
        thread.files.table.close_on_exec();
        self.kernel.timers.remove_all(self.pid, |id| matches!(id, TimerId::Posix(_)));

        let loaded = match next {
            Next::Loaded(loaded) => self.move_to(loaded.space).map(|()| loaded)?,
            Next::Real(departure, program) => {
                let space = self.kernel.machine.exec(departure).map_err(RunError::from)?;
                self.move_to(space)?;
                self.kernel.load_into(space, *program, &credentials, stack_limit)?
            }
        };
        let may_differ = self.is_real()
            && (credentials != self.world().inherited().credentials
                || self.process().outer_credentials.is_some()
                || self.process().attributes.secure_bits != 0);
        let process = self.process_mut();
        process.executable = Some(Rc::new(loaded.executable));
        process.credentials = credentials;
        process.last_uid_change = None;
        (process.family.has_execed, process.family.exit_signal) = (true, Some(Signal::SIGCHLD));
        process.signals.reset_handlers();
        (process.attributes.dumpable, process.attributes.keep_capabilities) = (true, false);
        self.kernel.start_main_thread(thread, loaded.start)?;
        let mut task = self.kernel.task(pid).expect("the thread has just been made");
        if may_differ {
            task.learn_credentials()?;
        }
        Ok(task.report_exec(tid)?)
    }

    fn move_to(&mut self, space: SpaceId) -> Result<(), RunError> {
        self.process_mut().space = space;
        self.kernel.leave_space(self.space)
    }
}

/// The program that a process is about to change to.
enum Next {
    Loaded(Loaded),
    /// A real process has a new space only once it has given up the old.
    Real(Departure, Box<Program>),
}

/// Where a loaded program starts.
pub struct Start {
    rip: u64,
    rsp: u64,
    path: Vec<u8>,
    arguments: Vec<Vec<u8>>,
}

impl Kernel {
    /// Gives a process that has just been loaded its one thread, whose `id` is replaced.
    pub fn start_main_thread(&mut self, mut thread: Thread, start: Start) -> Result<(), RunError> {
        let pid = thread.pid;
        let process = self.processes.get(pid).expect("the process has been made");
        self.machine.note_exec(pid, &start.path, &start.arguments)?;
        thread.id = self.machine.create_thread(process.space, pid, pid, None)?;
        self.add_thread(thread);
        self.scheduler.enqueue(pid);
        let mut task = self.task(pid).expect("the thread has just been made");
        task.edit_registers(|registers| (registers.rip, registers.rsp) = (start.rip, start.rsp))?;
        task.mirror_layout()?;
        Ok(task.set_name(start.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default())?)
    }
}
