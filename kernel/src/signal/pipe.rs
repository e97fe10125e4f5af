//! The pipes that stand for signalfds in the world, so that those can be polled like any file.
//!
//! What a signalfd holds depends on who asks, so each thread sets the pipes right just before it looks
//! at descriptors.

use std::cell::Cell;
use std::rc::{Rc, Weak};

use super::{SigSet, Signal};
use crate::file::world_file::WorldFile;
use crate::world::World;

pub struct SignalPipe {
    mask: Cell<SigSet>,
    writer: WorldFile,
    /// The pipe holds a byte.
    is_raised: Cell<bool>,
    /// A signal has come since that was written, so edge-triggered epoll is owed an edge.
    has_news: Cell<bool>,
}

impl SignalPipe {
    fn is_stale(&self, pending: SigSet) -> bool {
        let is_ready = !(pending & self.mask()).is_empty();
        is_ready != self.is_raised.get() || is_ready && self.has_news.get()
    }

    pub fn new(mask: SigSet, writer: WorldFile) -> Rc<Self> {
        Rc::new(Self { mask: mask.into(), writer, is_raised: false.into(), has_news: false.into() })
    }

    pub fn mask(&self) -> SigSet {
        self.mask.get()
    }

    pub fn set_mask(&self, mask: SigSet) {
        self.mask.set(mask);
    }
}

/// The pipe of every open signalfd, with its reading end.
#[derive(Default)]
pub struct SignalPipes(Vec<(Weak<WorldFile>, Weak<SignalPipe>)>);

impl SignalPipes {
    pub fn add(&mut self, reader: Weak<WorldFile>, pipe: &Rc<SignalPipe>) {
        self.0.retain(|(reader, _)| reader.strong_count() != 0);
        self.0.push((reader, Rc::downgrade(pipe)));
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    fn iter(&self) -> impl Iterator<Item = (Rc<WorldFile>, Rc<SignalPipe>)> {
        self.0.iter().filter_map(|(reader, pipe)| reader.upgrade().zip(pipe.upgrade()))
    }

    /// Notes that the signal has been sent, and says whether that could make a signalfd ready.
    pub fn note_signal(&self, signal: Signal) -> bool {
        let mut is_wanted = false;
        for (_, pipe) in self.iter().filter(|(_, pipe)| pipe.mask().contains(signal)) {
            pipe.has_news.set(true);
            is_wanted = true;
        }
        is_wanted
    }

    /// Whether [`Self::refresh`] would change nothing.
    pub fn are_fresh(&self, pending: SigSet, is_held: impl Fn(&WorldFile) -> bool) -> bool {
        self.iter().all(|(reader, pipe)| !pipe.is_stale(pending) || !is_held(&reader))
    }

    /// Makes the signalfds that a thread holds poll as they should while it has these signals pending.
    pub fn refresh(
        &self,
        world: &dyn World,
        pending: impl Fn() -> SigSet,
        is_held: impl Fn(&WorldFile) -> bool,
    ) {
        for (reader, pipe) in self.iter() {
            let is_ready = !(pending() & pipe.mask()).is_empty();
            if pipe.is_stale(pending()) && is_held(&reader) {
                // Neither can fail: both ends are open, and the pipe holds at most this one byte.
                if pipe.is_raised.replace(is_ready) {
                    let _ = world.read(reader.end(None), &mut [0], 0);
                }
                if is_ready {
                    let _ = world.write(pipe.writer.end(None), &[0], 0);
                }
                pipe.has_news.set(false);
            }
        }
    }
}
