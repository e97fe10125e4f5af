//! Which system calls are a chance for which fault.

use std::fmt;
use std::rc::Rc;

use hindsight_vmm::{RawSyscall, UserAddr};
use syscalls::Sysno;

use super::plan::Fault;
use crate::file::OpenFile;
use crate::syscall::class::{Class, Payload};
use crate::syscall::class_of;
use crate::syscall::table::Argument;
use crate::task::Task;
use crate::user::UserPtr;
use crate::world::{Handle, Kind, SimulatedWorld};

/// A failure to read files under these says nothing about the program.
const SYSTEM_DIRECTORIES: [&[u8]; 6] =
    [b"/usr/lib", b"/usr/share/", b"/lib", b"/etc/", b"/usr/include/", b"/usr/local/lib"];
/// Less than `malloc` ever asks for, and more than a static program needs to start.
const LEAST_HEAP_GROWTH: u64 = 1 << 14;

pub struct Call {
    pub raw: RawSyscall,
    name: Sysno,
    class: Class,
    /// The file that it reads, writes, syncs or connects.
    file: Option<Rc<OpenFile>>,
}

/// Whether the call asks for more memory. `follows_refusal` takes in the further steps of an allocator whose first has been refused.
pub fn is_allocation(task: &mut Task, raw: RawSyscall, follows_refusal: bool) -> bool {
    let [first, second, third, fourth, ..] = raw.args;
    match class_of(raw.number) {
        Class::MovesBreak => first >= task.address_space().heap.end.0 + LEAST_HEAP_GROWTH,
        Class::Maps => {
            i32::decode(fourth) & (libc::MAP_ANONYMOUS | libc::MAP_FIXED) == libc::MAP_ANONYMOUS
        }
        Class::Remaps => third > second,
        Class::Protects => follows_refusal && i32::decode(third) & libc::PROT_WRITE != 0,
        _ => false,
    }
}

impl Call {
    pub fn new(task: &Task, raw: RawSyscall) -> Option<Self> {
        let (name, class) = (Sysno::new(usize::try_from(raw.number).ok()?)?, class_of(raw.number));
        let file =
            class.descriptor_argument().and_then(|at| task.file(i32::decode(raw.args[at])).ok());
        Some(Self { raw, name, class, file })
    }

    pub fn takes_vectors(&self) -> bool {
        self.class.payload() == Some(Payload::Vectors)
    }

    pub fn handle_of(&self, kind: Kind) -> Option<Handle> {
        self.file.as_ref().filter(|file| file.kind() == kind).map(|file| file.handle())
    }

    /// Whether its file is on the disk, and is not part of the system.
    fn uses_disk(&self, world: &dyn SimulatedWorld) -> bool {
        self.file.as_ref().is_some_and(|file| {
            let is_system =
                |path: Vec<u8>| SYSTEM_DIRECTORIES.iter().any(|it| path.starts_with(it));
            world.is_on_disk(file.id())
                && matches!(file.kind(), Kind::Regular | Kind::Directory)
                && (file.writable() || !file.path().is_ok_and(is_system))
        })
    }

    fn sends(&self) -> bool {
        self.handle_of(Kind::Socket).is_some()
            && (self.class.is_output() || self.class == Class::Connects)
    }

    /// Whether Linux may do less than the third argument asks for.
    fn may_be_short(&self, task: &mut Task, world: &dyn SimulatedWorld) -> bool {
        let ([_, buffer, count, flags, ..], Some(file)) = (self.raw.args, &self.file) else {
            return false;
        };
        let least_done = match self.class {
            Class::Reads(Payload::Buffer) | Class::Writes(Payload::Buffer) => 1,
            Class::Receives(Payload::Buffer) => {
                u64::from(i32::decode(flags) & libc::MSG_WAITALL == 0)
            }
            _ if self.takes_vectors() => {
                task.read(UserPtr::<[u64; 2]>::new(UserAddr(buffer))).map_or(0, |[_, len]| len)
            }
            _ => 0,
        };
        let is_divisible = match file.kind() {
            Kind::Socket => file.is_stream_socket(),
            // A short write to a pipe is whole, but the output could be anything.
            Kind::Pipe => {
                self.class.is_input() || count > libc::PIPE_BUF as u64 || file.stream().is_some()
            }
            _ => self.uses_disk(world),
        };
        count > 1 && least_done != 0 && is_divisible
    }

    /// Whether killing the node before this call differs from killing it at the previous milestone.
    fn is_milestone(&self) -> bool {
        use Class::*;
        match self.class {
            Reads(_) | Receives(_) => {
                self.file.as_ref().is_some_and(|it| it.kind() != Kind::Regular)
            }
            Writes(_) | Copies { .. } | SyncsFile | SyncsFileSystem | Truncates | Connects => true,
            ChangesName | MakesDirectory | Waits | EndsProcess => true,
            _ => false,
        }
    }

    pub fn is_chance_of(&self, fault: Fault, task: &mut Task, world: &dyn SimulatedWorld) -> bool {
        match fault {
            Fault::Alloc => is_allocation(task, self.raw, false),
            Fault::Eio => self.uses_disk(world),
            Fault::Enospc => {
                self.class == Class::MakesDirectory
                    || (self.class.is_output() || self.class == Class::AllocatesDisk)
                        && self.uses_disk(world)
            }
            Fault::ShortIo => self.may_be_short(task, world),
            Fault::Delay => self.sends() || self.class == Class::SyncsFile && self.uses_disk(world),
            Fault::Reset => {
                self.class != Class::Connects
                    && self.handle_of(Kind::Socket).is_some_and(|it| world.is_tcp_connection(it))
            }
            Fault::Partition => self.sends(),
            Fault::Clock => match self.class {
                Class::ReadsClock => matches!(
                    i32::decode(self.raw.args[0]),
                    libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE
                ),
                class => class == Class::ReadsWallClock,
            },
            Fault::Kill | Fault::PowerLoss | Fault::Pause => self.is_milestone(),
            Fault::Corrupt => {
                (self.class.is_input() || self.class == Class::SyncsFile)
                    && self.uses_disk(world)
                    && self.handle_of(Kind::Regular).is_some_and(|it| world.has_been_written(it))
            }
        }
    }
}

impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.file.as_ref().and_then(|file| file.path().ok()) {
            Some(path) => write!(f, "{} on {}", self.name, String::from_utf8_lossy(&path)),
            None => write!(f, "{}", self.name),
        }
    }
}
