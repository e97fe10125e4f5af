//! A queue of signals that have been sent and not yet taken.

use std::collections::{BTreeMap, VecDeque};

use super::{SigInfo, SigSet, Signal};

#[derive(Default)]
pub struct Pending {
    /// No queue is empty.
    queues: BTreeMap<Signal, VecDeque<SigInfo>>,
}

impl Pending {
    pub fn set(&self) -> SigSet {
        self.queues.keys().copied().collect()
    }

    pub fn count(&self) -> usize {
        self.queues.values().map(VecDeque::len).sum()
    }

    /// In the order of their numbers.
    pub fn iter(&self) -> impl Iterator<Item = SigInfo> {
        self.queues.values().flatten().copied()
    }

    pub fn push(&mut self, signal: Signal, info: SigInfo) {
        let queue = self.queues.entry(signal).or_default();
        if queue.is_empty() || signal.is_realtime() {
            queue.push_back(info);
        }
    }

    pub fn peek(&self, signal: Signal) -> Option<&SigInfo> {
        self.queues.get(&signal)?.front()
    }

    pub fn pop(&mut self, signal: Signal) -> Option<SigInfo> {
        let queue = self.queues.get_mut(&signal)?;
        let info = queue.pop_front();
        if queue.is_empty() {
            self.queues.remove(&signal);
        }
        info
    }

    pub fn discard(&mut self, signals: SigSet) {
        self.queues.retain(|&signal, _| !signals.contains(signal));
    }

    /// Takes back the signal of a POSIX timer, and gives its overrun.
    pub fn remove_timer(&mut self, timer: i32) -> Option<i32> {
        let overrun = self.queues.values_mut().find_map(|queue| {
            let sent_by_it = |info: &SigInfo| info.timer().is_some_and(|(id, _)| id == timer);
            let index = queue.iter().position(sent_by_it)?;
            Some(queue.remove(index)?.timer()?.1)
        });
        self.queues.retain(|_, queue| !queue.is_empty());
        overrun
    }
}
