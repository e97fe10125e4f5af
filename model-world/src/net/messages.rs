//! The last messages between nodes, which a recording keeps for people to read.

use std::collections::VecDeque;
use std::time::Duration;

use hindsight_kernel::world::{Node, nanos};
use hindsight_vmm::Message;

use super::Net;

const MOST_KEPT: usize = 20_000;
const BYTES_KEPT: usize = 48;

#[derive(Default)]
pub struct Messages {
    pub earlier: u64,
    pub last: VecDeque<Message>,
}

impl Net {
    /// `arrival` is a monotonic time, or `None` if the bytes are lost.
    pub(super) fn note_message(
        &self,
        [from, to]: [Node; 2],
        arrival: Option<Duration>,
        bytes: &[u8],
    ) {
        if from == to {
            return;
        }
        let (messages, sent) = (&mut *self.messages.borrow_mut(), self.clock.elapsed());
        if messages.last.len() == MOST_KEPT {
            messages.last.pop_front();
            messages.earlier += 1;
        }
        messages.last.push_back(Message {
            from: from.0,
            to: to.0,
            sent: nanos(sent),
            arrival: arrival.map(|it| nanos(sent + it.saturating_sub(self.clock.now()))),
            len: bytes.len() as u64,
            start: bytes[..bytes.len().min(BYTES_KEPT)].to_vec().into(),
        });
    }
}
