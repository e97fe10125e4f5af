//! The standard input of a search, which is read once and given to every run.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use hindsight_model_world::Streams;
use hindsight_vmm::Stream;

use crate::interrupt::Deadline;
use crate::run::streams;

/// Standard input so far, and whether that is all.
pub type Input = Arc<Mutex<(Vec<u8>, bool)>>;

pub struct SharedInput {
    input: Input,
    position: Cell<usize>,
    deadline: Deadline,
}

impl SharedInput {
    pub fn new(input: &Input, deadline: Deadline) -> Self {
        Self { input: input.clone(), position: Cell::new(0), deadline }
    }
}

impl Streams for SharedInput {
    fn read(&self, buf: &mut [u8]) -> usize {
        let (bytes, has_ended) = &mut *self.input.lock().expect("no run panics");
        let (start, known) = (self.position.get(), bytes.len());
        if known < start + buf.len() && !*has_ended {
            let mut more = vec![0; start + buf.len() - known];
            let len = streams::read_input(&mut more, self.deadline);
            *has_ended = len < more.len();
            bytes.extend(&more[..len]);
        }
        let len = buf.len().min(bytes.len() - start);
        buf[..len].copy_from_slice(&bytes[start..start + len]);
        self.position.set(start + len);
        len
    }

    fn write(&self, _stream: Stream, _bytes: &[u8]) {}
}
