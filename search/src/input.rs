//! The standard input of a search, which is read once and given to every run.

use std::cell::Cell;
use std::sync::{Arc, Mutex};

use hindsight_model_world::Streams;
use hindsight_vmm::Stream;

use crate::Frontend;
use crate::runner::Deadline;

/// Standard input so far, and whether that is all.
pub type Input = Arc<Mutex<(Vec<u8>, bool)>>;

/// One run's view of the input. Its output is dropped.
pub struct InputReader {
    frontend: Arc<dyn Frontend>,
    input: Input,
    position: Cell<usize>,
    deadline: Deadline,
}

impl InputReader {
    pub fn new(input: &Input, frontend: Arc<dyn Frontend>, deadline: Deadline) -> Self {
        Self { frontend, input: input.clone(), position: Cell::new(0), deadline }
    }

    pub fn read_so_far(&self) -> Vec<u8> {
        self.input.lock().expect("no run panics").0[..self.position.get()].to_vec()
    }
}

impl Streams for InputReader {
    fn read(&self, buf: &mut [u8]) -> usize {
        let (bytes, has_ended) = &mut *self.input.lock().expect("no run panics");
        let (start, known) = (self.position.get(), bytes.len());
        if known < start + buf.len() && !*has_ended {
            let mut more = vec![0; start + buf.len() - known];
            let gives_up = || self.frontend.is_interrupted() || self.deadline.has_passed();
            let len = self.frontend.read_input(&mut more, &gives_up);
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
