//! Message queues.

use std::collections::VecDeque;

use hindsight_vmm::Pid;

use crate::scheduler::WaitQueue;

pub struct Message {
    pub kind: i64,
    pub text: Vec<u8>,
}

/// The time and the process of the last send, or of the last receive.
#[derive(Clone, Copy, Default)]
pub struct LastUse(pub u64, pub Pid);

#[derive(Default)]
pub struct Queue {
    pub messages: VecDeque<Message>,
    /// The most bytes that it holds, and also the most messages.
    pub capacity: u64,
    pub sent: LastUse,
    pub received: LastUse,
    /// Senders and receivers alike, who all try again after any change.
    pub sleepers: WaitQueue,
}

impl Queue {
    pub fn bytes(&self) -> u64 {
        self.messages.iter().map(|message| message.text.len() as u64).sum()
    }

    pub fn has_room(&self, len: usize) -> bool {
        self.bytes() + len as u64 <= self.capacity && (self.messages.len() as u64) < self.capacity
    }

    /// The place of the message that `msgrcv(2)` takes for a type.
    pub fn choose(&self, wanted: i64, except: bool) -> Option<usize> {
        let mut kinds = self.messages.iter().map(|message| message.kind);
        match wanted {
            0 => kinds.next().map(|_| 0),
            1.. => kinds.position(|kind| (kind == wanted) != except),
            _ => (kinds.zip(0..).min())
                .filter(|&(lowest, _)| lowest <= wanted.saturating_neg())
                .map(|(_, place)| place),
        }
    }
}
