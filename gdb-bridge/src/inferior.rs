//! The one process that gdb is looking at: its threads, its program, its libraries and traps.

use std::collections::BTreeMap;
use std::path::PathBuf;

use hindsight_symbols::{Layout, Rendezvous};
use hindsight_timeline::Timeline;
use hindsight_vmm::{ObjectId, Pid, SpaceId, ThreadInfo, UserAddr};

use crate::BridgeError;
use crate::debuggee::{Debuggee, Mapped, Object};
use crate::files::Files;
use crate::forks::Forks;
use crate::module_ids::ModuleIds;
use crate::registers::RegisterFile;
use crate::stop::{Reason, Stop};
use crate::traps::Traps;

const NOWHERE: u64 = 1;
/// In `r11`, it tells `hindsight-go-on` in commands.gdb that an errand is not over.
const UNDER_WAY: u64 = 1_751_740_004;

pub(crate) struct Library {
    pub path: String,
    pub stored: PathBuf,
    /// How far it was moved when it was loaded.
    pub bias: u64,
    /// Where its dynamic section is in memory, or 0 if it has none.
    pub dynamic: u64,
    pub has_thread_locals: bool,
}

pub(crate) struct Inferior<'a> {
    pub timeline: &'a mut Timeline,
    pub files: Files,
    pub pid: Pid,
    /// The id by which the debugger knows the process. See [`crate::forks`].
    pub shown_pid: Pid,
    pub forks: Forks,
    pub space: SpaceId,
    /// The published path of the program.
    pub program: String,
    object: Option<ObjectId>,
    auxv: Vec<(u64, u64)>,
    /// The debugger has been told of an exec, which may stand for a move to another program.
    has_execed: bool,
    /// See [`Self::rename_vdso`].
    is_vdso_renamed: bool,
    /// What gdb sees of a thread until it resumes, which it is about to do. The thread may have ended.
    pub stand_in: Option<(ThreadInfo, RegisterFile)>,
    /// The thread that has stopped for a system call, and the call's number.
    pub syscall: Option<(Pid, u64)>,
    pub traps: Traps,
    pub is_lldb: bool,
    pub module_ids: ModuleIds,
    layouts: BTreeMap<ObjectId, Option<Layout>>,
}

impl<'a> Inferior<'a> {
    /// The process that the timeline follows, or else that of the thread that paused last.
    pub fn new(timeline: &'a mut Timeline, files: Files) -> Result<Self, BridgeError> {
        let followed = timeline.followed();
        let mut threads = timeline.current_thread().into_iter().chain(timeline.threads());
        let thread = threads.find(|thread| followed.is_none_or(|pid| pid == thread.pid));
        let thread = thread.ok_or(BridgeError::NoProgram)?;
        timeline.follow(thread.pid);
        let mut inferior = Self {
            timeline,
            files,
            pid: thread.pid,
            shown_pid: thread.pid,
            forks: Forks::default(),
            space: thread.space,
            program: String::new(),
            object: None,
            auxv: Vec::new(),
            has_execed: false,
            is_vdso_renamed: false,
            stand_in: None,
            syscall: None,
            is_lldb: false,
            module_ids: ModuleIds::default(),
            layouts: BTreeMap::new(),
            traps: Traps::default(),
        };
        inferior.load_program(thread.space);
        Ok(inferior)
    }

    /// Forgets the old program, and learns the one in `space`.
    pub fn load_program(&mut self, space: SpaceId) {
        self.traps.clear(self.timeline, self.space);
        self.has_execed |= space != self.space;
        self.space = space;
        self.layouts.clear();
        self.files.clear();
        self.module_ids.note_exec();
        let Some(executable) = self.timeline.executable(space) else { return };
        let object = &executable.object;
        self.program = self.files.publish(object, &object.name).unwrap_or_default();
        (self.object, self.auxv) = (Some(object.id), executable.auxv);

        // gdb looks for the dynamic loader under the path that the program gives, links and all.
        let interpreter = self.layout(object).and_then(|layout| layout.interpreter.clone());
        let loader = self.auxiliary(libc::AT_BASE).and_then(|base| self.object_at(base));
        if let (Some(interpreter), Some(loader)) = (interpreter, loader) {
            self.files.publish(&loader, &interpreter);
        }
    }

    /// Whether `space` has this program at these addresses, as a fork does.
    pub fn has_same_program(&self, space: SpaceId) -> bool {
        let program = self.timeline.program(space);
        program.is_some_and(|it| Some(it.object) == self.object && it.auxv == self.auxv)
    }

    /// Turns to the thread's process, which has the same program.
    pub fn enter(&mut self, thread: &ThreadInfo) {
        self.traps.carry(self.timeline, self.space, thread.space);
        self.timeline.follow(thread.pid);
        (self.pid, self.space) = (thread.pid, thread.space);
    }

    /// The thread of a process that paused, or failing that its oldest.
    pub fn leading_thread_of(&self, pid: Pid) -> Option<ThreadInfo> {
        let is_own = |thread: &ThreadInfo| thread.pid == pid;
        let oldest = || self.timeline.threads().into_iter().filter(is_own).min_by_key(|it| it.id);
        self.timeline.current_thread().filter(is_own).or_else(oldest)
    }

    /// The threads, oldest first.
    pub fn threads(&self) -> Vec<ThreadInfo> {
        let mut threads = self.timeline.threads();
        threads.extend(self.stand_in.iter().map(|(thread, _)| thread.clone()));
        threads.retain(|thread| thread.pid == self.pid);
        threads.sort_by_key(|thread| thread.id);
        threads.dedup_by_key(|thread| thread.id);
        threads
    }

    pub fn thread(&self, tid: Pid) -> Option<ThreadInfo> {
        self.threads().into_iter().find(|thread| thread.tid == tid)
    }

    /// The thread that paused, or failing that any thread.
    pub fn leading_thread(&self) -> Option<ThreadInfo> {
        let current = self.timeline.current_thread().filter(|thread| thread.pid == self.pid);
        current.or_else(|| self.threads().into_iter().next())
    }

    pub fn registers(&mut self, tid: Pid) -> Option<RegisterFile> {
        if let Some((_, registers)) = self.stand_in.as_ref().filter(|each| each.0.tid == tid) {
            return Some(registers.clone());
        }
        let child = || self.forks.child.clone().filter(|child| child.tid == tid);
        let thread = self.thread(tid).or_else(child)?.id;
        Some(RegisterFile {
            general: self.timeline.registers(thread).ok()?,
            vector: self.timeline.vector_state(thread).unwrap_or_default(),
            syscall: self.syscall.filter(|&(caller, _)| caller == tid).map(|(_, number)| number),
        })
    }

    /// Shows the thread at an address with no breakpoint, so that gdb goes on after the next stop.
    pub fn show_nowhere(&mut self, tid: Pid) {
        self.stand_in = self.thread(tid).zip(self.registers(tid));
        if let Some((_, registers)) = &mut self.stand_in {
            registers.general.rip = NOWHERE;
        }
    }

    /// The same in the middle of an errand, for a thread that need not exist.
    pub fn show_under_way(&mut self, thread: ThreadInfo) {
        let registers = self.leading_thread().and_then(|it| self.registers(it.tid));
        self.stand_in = registers.map(|mut registers| {
            (registers.general.rip, registers.general.r11) = (NOWHERE, UNDER_WAY);
            (thread, registers)
        });
    }

    /// A stop of the thread that paused if it is this process's, and otherwise of any that is.
    pub fn stop(&self, reason: Reason) -> Stop {
        match self.leading_thread() {
            Some(thread) => Stop { tid: thread.tid, reason },
            None => Stop { tid: self.pid, reason: Reason::Gone },
        }
    }

    pub fn mappings(&self) -> Vec<Mapped> {
        self.timeline.mappings(self.space)
    }

    /// The ELF files whose code is mapped, apart from the program, oldest first.
    ///
    /// The loader's link map is not consulted: a program under a debugger may have overwritten it.
    pub fn libraries(&mut self) -> Vec<Library> {
        let entry = self.auxiliary(libc::AT_ENTRY);
        let vdso = self.auxiliary(libc::AT_SYSINFO_EHDR).filter(|_| !self.lists_vdso());
        let known_to_gdb = [entry, vdso].map(|addr| Some(self.object_at(addr?)?.id));
        let renamed = self.auxiliary(libc::AT_SYSINFO_EHDR).filter(|_| self.is_vdso_renamed);
        let renamed = renamed.and_then(|addr| Some(self.object_at(addr)?.id));
        let mut libraries = BTreeMap::new();
        for mapped in self.mappings() {
            if let Some(id) = mapped.source.as_ref().map(|(object, _)| object.id)
                && !known_to_gdb.contains(&Some(id))
                && let Some(mut library) = self.describe(mapped).filter(|it| it.dynamic != 0)
            {
                if renamed == Some(id) {
                    library.path.insert_str(0, "/.");
                }
                libraries.insert((id, library.bias), library);
            }
        }
        libraries.into_values().collect()
    }

    /// Makes gdb load a library anew. Until it does, gdb 13 does not count the child of a fork as a user of
    /// the program's file, and closes that when the parent's inferior is removed.
    pub fn rename_vdso(&mut self) {
        (self.has_execed, self.is_vdso_renamed) = (true, !self.is_vdso_renamed);
    }

    /// gdb reads the vDSO from memory, but only for its first program, and lldb knows no file that the
    /// list of libraries lacks.
    fn lists_vdso(&self) -> bool {
        self.is_lldb || self.has_execed
    }

    /// The auxiliary vector for the debugger. It does not name a vDSO that is listed as a library,
    /// since gdb would strike that from the list.
    pub fn shown_auxv(&self) -> impl Iterator<Item = (u64, u64)> {
        let is_hidden = |key| key == libc::AT_SYSINFO_EHDR && self.lists_vdso();
        self.auxv.iter().copied().filter(move |&(key, _)| !is_hidden(key))
    }

    /// What tells one set of libraries from another.
    pub fn library_places(&mut self) -> Vec<(String, u64)> {
        self.libraries().into_iter().map(|library| (library.path, library.bias)).collect()
    }

    /// The program as an entry in the list of libraries.
    pub fn program_as_library(&mut self) -> Option<Library> {
        let entry = self.auxiliary(libc::AT_ENTRY)?;
        let mapped = self.mappings().into_iter().find(|each| each.region.range.contains(entry))?;
        self.describe(mapped)
    }

    /// The address of the loader's `r_debug`, found as gdb finds it, or 0 until the loader has set it.
    pub fn loader_rendezvous(&mut self) -> Option<u64> {
        let program = self.program_as_library()?;
        match Rendezvous::read(&program.stored)? {
            Rendezvous::At(address) => Some(address.wrapping_add(program.bias)),
            Rendezvous::NamedAt(address) => {
                let (address, mut word) = (address.wrapping_add(program.bias), [0; 8]);
                let is_read = self.timeline.read_all(self.space, address, &mut word);
                is_read.then(|| u64::from_le_bytes(word))
            }
        }
    }

    pub fn program_layout(&mut self) -> Option<&Layout> {
        self.layout(&self.timeline.executable(self.space)?.object)
    }

    /// None unless it is the code of a stored ELF file.
    fn describe(&mut self, Mapped { region, source }: Mapped) -> Option<Library> {
        let (object, offset) = source.filter(|_| region.protection.execute)?;
        let layout = self.layout(&object)?;
        let bias = layout.bias(region.range.start.0..region.range.end.0, offset)?;
        let dynamic = layout.dynamic.map_or(0, |dynamic| dynamic.wrapping_add(bias));
        let has_thread_locals = layout.thread_local_distance.is_some_and(|len| len != 0);
        let path = self.files.publish(&object, &object.name)?;
        Some(Library { path, stored: object.stored?, bias, dynamic, has_thread_locals })
    }

    fn auxiliary(&self, key: u64) -> Option<UserAddr> {
        self.auxv.iter().find(|entry| entry.0 == key).map(|entry| UserAddr(entry.1))
    }

    fn object_at(&self, addr: UserAddr) -> Option<Object> {
        let mapped = self.mappings().into_iter().find(|each| each.region.range.contains(addr))?;
        Some(mapped.source?.0)
    }

    fn layout(&mut self, object: &Object) -> Option<&Layout> {
        let read = || Layout::read(object.stored.as_ref()?);
        self.layouts.entry(object.id).or_insert_with(read).as_ref()
    }
}
