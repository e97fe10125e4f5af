//! A process's side of its pidfds, each of which is a pipe to the world.

use std::time::Duration;

use crate::file::world_file::WorldFile;
use crate::world::{FileId, World};

/// The writing ends.
#[derive(Default)]
pub struct Watchers(Vec<WorldFile>);

impl Watchers {
    /// Also lets go of those whose pidfd has been closed.
    pub fn add(&mut self, world: &dyn World, writer: WorldFile) {
        // A pipe without a reader polls as an error.
        let mut interests: Vec<_> = self.0.iter().map(|it| it.interest(0)).collect();
        world.wait(&mut interests, Some(Duration::ZERO));
        let mut closed = interests.iter().map(|interest| interest.ready != 0);
        self.0.retain(|_| closed.next() == Some(false));
        self.0.push(writer);
    }

    /// Makes the pidfds readable.
    pub fn notify(&self) {
        for writer in &self.0 {
            // It fails only if the pidfd has been closed, or is readable already.
            let _ = writer.write_to_world(None, &[0], 0);
        }
    }

    pub fn has_pipe(&self, id: FileId) -> bool {
        self.0.iter().any(|it| it.id() == id)
    }
}
