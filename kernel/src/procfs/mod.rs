//! The content of the files in /proc that describe a guest, in the formats of `proc(5)`.
//!
//! The kernel does not know which pages are resident, so sizes that depend on that are estimates.

pub mod file;
mod maps;
pub mod tree;

use std::time::Duration;

use hindsight_vmm::{AddrRange, PAGE_SIZE, Pid, Region, SpaceId};
use zerocopy::IntoBytes;

use crate::kernel::Kernel;
use crate::memory::{self, AddressSpace};
use crate::process::thread::{SchedAttr, Thread};
use crate::process::{Change, Process};
use crate::signal::{Action, Signal};
use crate::task::Task;
use crate::time::clock_ticks;
use crate::world::Ids;

/// The files that [`proc_file`] makes.
pub const NAMES: &[&str] = &[
    "auxv",
    "cmdline",
    "comm",
    "environ",
    "io",
    "limits",
    "maps",
    "schedstat",
    "smaps",
    "smaps_rollup",
    "stat",
    "statm",
    "status",
    "wchan",
];

/// The files that only someone who may inspect the process can open.
pub const PRIVATE_NAMES: &[&str] = &["auxv", "environ", "io", "maps", "smaps", "smaps_rollup"];

/// The lines of `/proc/PID/io`, which all read 0.
const IO_COUNTERS: [&str; 7] =
    ["rchar", "wchar", "syscr", "syscw", "read_bytes", "write_bytes", "cancelled_write_bytes"];

const LIMITS: [(&str, &str); 16] = [
    ("cpu time", "seconds"),
    ("file size", "bytes"),
    ("data size", "bytes"),
    ("stack size", "bytes"),
    ("core file size", "bytes"),
    ("resident set", "bytes"),
    ("processes", "processes"),
    ("open files", "files"),
    ("locked memory", "bytes"),
    ("address space", "bytes"),
    ("file locks", "locks"),
    ("pending signals", "signals"),
    ("msgqueue size", "bytes"),
    ("nice priority", ""),
    ("realtime priority", ""),
    ("realtime timeout", "us"),
];

/// The file `name` of a process, or of one of its threads.
pub fn proc_file(task: &mut Task, pid: Pid, tid: Option<Pid>, name: &[u8]) -> Option<Vec<u8>> {
    let (reader, kernel) = (task.pid, &mut *task.kernel);
    let process = kernel.processes.any(pid)?;
    let empty = AddressSpace::default();
    let thread = match tid.filter(|&tid| tid != pid) {
        Some(tid) => Some(kernel.processes.thread(tid).filter(|thread| thread.pid == pid)?),
        None => kernel.processes.first_thread(pid),
    };
    let space = thread.map(|_| process.space);
    let layout = space.and_then(|space| kernel.spaces.get(space)).unwrap_or(&empty);
    let (arguments, environment) = (layout.arguments, layout.environment);
    let subject = Subject { kernel, reader, pid, process, thread, space, layout, tid };
    Some(match name {
        b"auxv" => layout
            .auxv
            .iter()
            .flat_map(|&(key, value)| [key, value])
            .collect::<Vec<_>>()
            .as_bytes()
            .to_vec(),
        b"children" => subject.children().into_bytes(),
        b"cmdline" => command_line(kernel, space, arguments, environment),
        b"comm" => [subject.name(), b"\n"].concat(),
        b"environ" => read(kernel, space, environment),
        b"limits" => subject.limits().into_bytes(),
        b"maps" => subject.maps(),
        b"io" => IO_COUNTERS.map(|name| format!("{name}: 0\n")).concat().into_bytes(),
        b"schedstat" => format!("{} 0 0\n", subject.cpu_time().as_nanos()).into_bytes(),
        b"smaps" => subject.smaps(),
        b"smaps_rollup" => subject.smaps_rollup(),
        b"wchan" => b"0".to_vec(),
        b"stat" => subject.stat(),
        b"statm" => subject.statm().into_bytes(),
        b"status" => subject.status(),
        _ => return None,
    })
}

/// As much of the range as can be read. A zombie has no space.
fn read(kernel: &mut Kernel, space: Option<SpaceId>, range: AddrRange) -> Vec<u8> {
    let mut bytes = vec![0; usize::try_from(range.len()).unwrap_or(0)];
    let len = space.and_then(|space| kernel.machine.read(space, range.start, &mut bytes).ok());
    bytes.truncate(len.unwrap_or(0));
    bytes
}

/// A title that a program has written over its arguments may run on into its environment.
fn command_line(
    kernel: &mut Kernel,
    space: Option<SpaceId>,
    arguments: AddrRange,
    environment: AddrRange,
) -> Vec<u8> {
    let bytes = read(kernel, space, arguments);
    if bytes.last().is_none_or(|&last| last == 0) {
        return bytes;
    }
    let mut title = read(kernel, space, AddrRange { end: environment.end, ..arguments });
    title.truncate(title.iter().position(|&byte| byte == 0).map_or(title.len(), |end| end + 1));
    title
}

struct Subject<'a> {
    kernel: &'a Kernel,
    reader: Pid,
    pid: Pid,
    process: &'a Process,
    /// A zombie has neither a thread nor a space.
    thread: Option<&'a Thread>,
    space: Option<SpaceId>,
    layout: &'a AddressSpace,
    /// Set if the file is the thread's own.
    tid: Option<Pid>,
}

impl Subject<'_> {
    fn local(&self, id: Pid) -> Pid {
        self.kernel.seen_by(self.reader, id)
    }

    /// From the reader's pid namespace to the subject's.
    fn nested(&self, id: Pid) -> String {
        let (pids, readers) = (
            &self.kernel.namespaces.pids,
            self.kernel.processes.any(self.reader).map(|it| it.pids),
        );
        let inner =
            Vec::from_iter(pids.lineage(self.process.pids).take_while(|&it| Some(it) != readers));
        Vec::from_iter(
            readers.iter().chain(inner.iter().rev()).map(|&it| pids.local(it, id).to_string()),
        )
        .join("\t")
    }

    fn name(&self) -> &[u8] {
        let zombie = self.kernel.processes.zombie(self.pid).map(|zombie| &zombie.name);
        self.thread.map(|thread| &thread.name).or(zombie).map_or(&[], Vec::as_slice)
    }

    fn children(&self) -> String {
        let made_here = |child: &&Pid| {
            self.kernel.processes.any(**child).map(|it| it.family.parent_thread) == self.tid
        };
        self.process
            .family
            .children
            .iter()
            .filter(made_here)
            .map(|&pid| format!("{} ", self.local(pid)))
            .collect()
    }

    /// The thread's pending signals and its mask.
    fn thread_signals(&self) -> (u64, u64) {
        self.thread.map_or((0, 0), |it| (it.signals.pending.set().0, it.signals.mask.0))
    }

    fn regions(&self) -> impl Iterator<Item = Region> {
        let map = self.space.and_then(|space| self.kernel.machine.regions(space).ok());
        map.into_iter().flat_map(|map| map.iter())
    }

    fn bytes(&self, counted: impl Fn(&Region) -> bool) -> u64 {
        self.regions().filter(counted).map(|region| region.range.len()).sum()
    }

    fn resident_bytes(&self) -> u64 {
        self.space.map_or(0, |space| self.kernel.resident_bytes(space))
    }

    fn cpu_time(&self) -> Duration {
        self.tid.and(self.thread).map_or(self.process.cpu_time, |it| it.cpu_time)
    }

    fn state(&self) -> (char, &'static str) {
        match self.thread {
            None => ('Z', "zombie"),
            Some(thread) if thread.trace.stop.is_some() => ('t', "tracing stop"),
            Some(_) if self.process.stopped.is_some() => ('T', "stopped"),
            Some(thread) if thread.vfork_child.is_some() => ('D', "disk sleep"),
            Some(thread) if self.kernel.scheduler.is_blocked(thread.tid) => ('S', "sleeping"),
            Some(_) => ('R', "running"),
        }
    }

    fn affinity(&self) -> &[u8] {
        self.thread.map_or(&self.kernel.world.inherited().cpus, |it| &it.sched_attr.affinity)
    }

    /// In words of 32 bits, from the highest that is in use.
    fn allowed_cpu_mask(&self) -> String {
        let word = |bytes: &[u8]| bytes.iter().rfold(0, |word, &byte| word << 8 | u32::from(byte));
        let words = self.affinity().chunks(4).map(word).rev().skip_while(|&word| word == 0);
        let texts = words.enumerate().map(|(index, word)| match index {
            0 => format!("{word:x}"),
            _ => format!(",{word:08x}"),
        });
        texts.collect()
    }

    fn allowed_cpus(&self) -> String {
        let mask = self.affinity();
        let cpus: Vec<_> =
            (0..mask.len() * 8).filter(|cpu| mask[cpu / 8] >> (cpu % 8) & 1 != 0).collect();
        let runs = cpus.chunk_by(|cpu, next| cpu + 1 == *next).map(|run| match run {
            [first, .., last] => format!("{first}-{last}"),
            _ => run[0].to_string(),
        });
        runs.collect::<Vec<_>>().join(",")
    }

    fn limits(&self) -> String {
        let row = |name: &str, soft: &str, hard: &str, units: &str| {
            let width = if units.is_empty() { 0 } else { 10 };
            format!("{name:25} {soft:20} {hard:20} {units:width$}\n")
        };
        let amount =
            |value| if value == u64::MAX { "unlimited".into() } else { format!("{value}") };
        let rows = LIMITS.iter().zip(self.process.limits).map(|((name, units), limit)| {
            row(&format!("Max {name}"), &amount(limit.soft), &amount(limit.hard), units)
        });
        std::iter::once(row("Limit", "Soft Limit", "Hard Limit", "Units")).chain(rows).collect()
    }

    fn stat(&self) -> Vec<u8> {
        let Self { process, thread, layout, .. } = self;
        let [parent, group, session] =
            [process.parent, process.group, process.session].map(|it| self.local(it));
        let AddressSpace { code, data, heap, arguments, environment, first_rsp, .. } = layout;
        let sched_attr = thread.map_or_else(SchedAttr::default, |thread| thread.sched_attr.clone());
        let time = clock_ticks(self.cpu_time());
        let reaped_time = clock_ticks(process.family.reaped_usage.cpu_time);
        let ending = process.family.unreported.filter(|it| matches!(it, Change::Ended(_)));
        let numbers = [
            process.threads.len().max(1) as u64,
            0,
            clock_ticks(process.started),
            self.bytes(|_| true),
            self.resident_bytes() / PAGE_SIZE,
            process.limit(libc::RLIMIT_RSS),
            code.start.0,
            code.end.0,
            first_rsp.0,
            0,
            0,
            self.thread_signals().0,
            self.thread_signals().1,
            process.signals.select(Action::is_ignore).0,
            process.signals.select(Action::is_handler).0,
        ];
        let addresses = [data.start, data.end, heap.start, arguments.start, arguments.end]
            .into_iter()
            .chain([environment.start, environment.end]);
        let terminal =
            process.terminal.and_then(|id| self.kernel.terminals.terminal_device(id)).unwrap_or(0);
        let foreground =
            process.terminal.and_then(|id| self.kernel.terminals.foreground(id)).unwrap_or(Pid(-1));
        let rest = format!(
            ") {} {parent} {group} {session} {terminal} {foreground} 0 0 0 0 0 {time} 0 \
             {reaped_time} 0 {} {} {} 0 0 0 {} 0 {} {} 0 0 0 {} {}\n",
            self.state().0,
            20 + sched_attr.nice,
            sched_attr.nice,
            spaced(numbers),
            process.family.exit_signal.map_or(0, Signal::number),
            sched_attr.priority,
            sched_attr.policy,
            spaced(addresses.map(|address| address.0)),
            ending.map_or(0, Change::wait_status),
        );
        let id = format!("{} (", self.local(self.tid.unwrap_or(self.pid)));
        [id.as_bytes(), self.name(), rest.as_bytes()].concat()
    }

    fn statm(&self) -> String {
        let (all, data) = (self.bytes(|_| true), self.bytes(|region| region.protection.write));
        let sizes = [all, self.resident_bytes(), 0, self.layout.code.len(), 0, data, 0];
        spaced(sizes.map(|bytes| bytes.div_ceil(PAGE_SIZE))) + "\n"
    }

    fn status(&self) -> Vec<u8> {
        let Self { process, thread, layout, .. } = self;
        let credentials = &process.credentials;
        let ids = |ids: Ids| format!("{}\t{}\t{}\t{}", ids.real, ids.effective, ids.saved, ids.fs);
        let size = |bytes: u64| format!("{:8} kB", bytes / 1024);
        let set = |bits: u64| format!("{bits:016x}");
        let (letter, state) = self.state();
        let data =
            self.bytes(|region| region.protection.write && !region.range.overlaps(layout.stack));
        let locked = layout.marks.iter().filter(|(_, marks)| marks.locked);
        let fields = [
            ("Umask", format!("{:04o}", thread.map_or(0, |thread| thread.files.umask()))),
            ("State", format!("{letter} ({state})")),
            ("Tgid", self.local(self.pid).to_string()),
            ("Ngid", "0".into()),
            ("Pid", self.local(self.tid.unwrap_or(self.pid)).to_string()),
            ("PPid", self.local(process.parent).to_string()),
            (
                "TracerPid",
                thread
                    .and_then(|it| it.trace.tracee.as_ref())
                    .map_or(0, |it| self.local(it.tracer.tid).0)
                    .to_string(),
            ),
            ("Uid", ids(credentials.uid)),
            ("Gid", ids(credentials.gid)),
            ("FDSize", thread.map_or(0, |it| it.files.table.capacity()).to_string()),
            ("Groups", spaced(credentials.groups.iter().map(|&group| group.into())) + " "),
            ("NStgid", self.nested(self.pid)),
            ("NSpid", self.nested(self.tid.unwrap_or(self.pid))),
            ("NSpgid", self.nested(process.group)),
            ("NSsid", self.nested(process.session)),
            ("VmPeak", size(self.bytes(|_| true))),
            ("VmSize", size(self.bytes(|_| true))),
            ("VmLck", size(locked.map(|(range, _)| range.end - range.start).sum())),
            ("VmHWM", size(self.resident_bytes())),
            ("VmRSS", size(self.resident_bytes())),
            ("RssAnon", size(self.resident_bytes())),
            ("RssFile", size(0)),
            ("RssShmem", size(0)),
            ("VmData", size(data)),
            ("VmStk", size(layout.stack.len())),
            ("VmExe", size(memory::page_ceil(layout.code.len()).unwrap_or_default())),
            ("VmSwap", size(0)),
            ("Threads", process.threads.len().max(1).to_string()),
            ("SigPnd", set(self.thread_signals().0)),
            ("ShdPnd", set(process.signals.pending.set().0)),
            ("SigBlk", set(self.thread_signals().1)),
            ("SigIgn", set(process.signals.select(Action::is_ignore).0)),
            ("SigCgt", set(process.signals.select(Action::is_handler).0)),
            ("CapInh", set(credentials.capabilities.inheritable)),
            ("CapPrm", set(credentials.capabilities.permitted)),
            ("CapEff", set(credentials.capabilities.effective)),
            ("CapBnd", set(process.attributes.bounding_set)),
            ("CapAmb", set(process.ambient_capabilities())),
            ("NoNewPrivs", u8::from(process.attributes.no_new_privileges).to_string()),
            ("Seccomp", thread.map_or(0, |it| it.sandbox.seccomp.mode()).to_string()),
            ("Seccomp_filters", thread.map_or(0, |it| it.sandbox.seccomp.count()).to_string()),
            ("Cpus_allowed", self.allowed_cpu_mask()),
            ("Cpus_allowed_list", self.allowed_cpus()),
            ("Mems_allowed", "00000001".into()),
            ("Mems_allowed_list", "0".into()),
            ("voluntary_ctxt_switches", "0".into()),
            ("nonvoluntary_ctxt_switches", "0".into()),
        ];
        let rest: String =
            fields.iter().map(|(name, value)| format!("{name}:\t{value}\n")).collect();
        [b"Name:\t", self.name(), b"\n", rest.as_bytes()].concat()
    }
}

fn spaced(numbers: impl IntoIterator<Item = u64>) -> String {
    numbers.into_iter().map(|number| number.to_string()).collect::<Vec<_>>().join(" ")
}
