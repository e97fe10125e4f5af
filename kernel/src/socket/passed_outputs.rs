//! The recorder's standard output and error on their way through a Unix socket.
//!
//! The world may be unable to tell a description that arrives from any other of the same file, and
//! one file can be both outputs, or be `/dev/null`. So the kernel notes what guests have sent where.

use std::collections::VecDeque;
use std::rc::{Rc, Weak};

use hindsight_vmm::Stream;

use super::unix::{UnixEnd, remember};
use crate::file::world_file::WorldFile;
use crate::world::{FileId, Opened};

#[derive(Clone, Default)]
pub struct PassedOutputs(VecDeque<Passed>);

#[derive(Clone)]
struct Passed {
    file: FileId,
    /// `None` for a `/dev/null` that is not an output, though another may be.
    stream: Option<Stream>,
    /// `None` if the receiving socket is not known to be a guest's.
    to: Option<Weak<UnixEnd>>,
}

impl PassedOutputs {
    pub fn note_sent(&mut self, file: &WorldFile, to: Option<&Rc<UnixEnd>>) {
        if file.stream().is_some() || file.is_memory_device() {
            let (stream, to) = (file.stream(), to.map(Rc::downgrade));
            remember(&mut self.0, Passed { file: file.id(), stream, to });
        }
    }

    /// Gives a description that has arrived at `socket` the stream that it was sent as.
    pub fn recognise(&mut self, opened: Opened, socket: Option<&Rc<UnixEnd>>) -> Opened {
        let here = socket.map(Rc::as_ptr);
        let oldest = |to| {
            let is_it =
                |it: &Passed| it.file == opened.id && it.to.as_ref().map(Weak::as_ptr) == to;
            self.0.iter().position(is_it)
        };
        match oldest(here).or_else(|| oldest(None)).and_then(|index| self.0.remove(index)) {
            Some(Passed { stream, .. }) => Opened { stream, ..opened },
            None => opened,
        }
    }
}
