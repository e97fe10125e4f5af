//! Knows the recorder's standard output and error by their files, however a guest has reached them:
//! by name, through `/proc`, as another inherited descriptor, or from a socket.

use std::os::fd::OwnedFd;

use hindsight_vmm::Stream;
use rustix::fs::{Mode, OFlags};

use super::file_system;
use super::raw::{self, syscall};
use hindsight_kernel::world::{FileId, Handle, Kind, Location, Opened};

const STREAMS: [(i32, Stream); 2] = [(1, Stream::Stdout), (2, Stream::Stderr)];
const KCMP_FILE: i32 = 0;
const MULTIPLEXER: u64 = libc::makedev(5, 2);

pub struct Outputs(Vec<Output>);

struct Output {
    stream: Stream,
    id: FileId,
    /// Keeps the inode's number from going to another file once the guests have closed this one.
    _pin: Option<OwnedFd>,
}

fn is_known_by_file(kind: Kind) -> bool {
    matches!(kind, Kind::Regular | Kind::Pipe | Kind::Socket)
}

impl Output {
    /// `None` for a file like `/dev/null` or `/dev/ptmx`, whose other users have nothing to do with it.
    fn new(handle: Handle, stream: Stream) -> Option<Self> {
        let stat = file_system::stat(Location::of(handle)).ok()?;
        let is_terminal =
            stat.special_device != MULTIPLEXER && rustix::termios::isatty(raw::fd(&handle));
        if !is_terminal && !is_known_by_file(stat.kind()) {
            return None;
        }
        let pin =
            rustix::fs::open(raw::link_to(handle), OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Some(Self { stream, id: stat.id(), _pin: pin.ok() })
    }
}

impl Outputs {
    pub fn new(inherited: &[i32]) -> Self {
        let open = STREAMS.into_iter().filter(|(number, _)| inherited.contains(number));
        Self(open.filter_map(|(number, stream)| Output::new(Handle(number), stream)).collect())
    }

    /// Whether it can be a description of one of them, which is slow to find out for certain.
    pub fn may_be(&self, opened: &Opened) -> bool {
        !is_known_by_file(opened.kind) || self.reached_by(opened).is_some()
    }

    /// A file that is both counts as standard output.
    pub fn reached_by(&self, opened: &Opened) -> Option<Stream> {
        self.0.iter().find(|output| output.id == opened.id).map(|output| output.stream)
    }
}

/// The stream whose very description the handle is. Containers often refuse to tell.
pub fn duplicated_by(handle: Handle) -> Option<Stream> {
    let pid = std::process::id();
    // SAFETY: comparing descriptors takes no pointers.
    let is = |own: i32| unsafe { syscall!(SYS_kcmp, pid, pid, KCMP_FILE, own, handle) } == Ok(0);
    let itself = STREAMS.into_iter().find(|&(own, _)| own == handle.0);
    itself.or_else(|| STREAMS.into_iter().find(|&(own, _)| is(own))).map(|(_, stream)| stream)
}
