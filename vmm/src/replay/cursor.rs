//! A position in the log, with a batch of calls and one more event of lookahead.

use std::rc::Rc;

use hindsight_replay_log::{Call, Event, Events, LogError, Recording, Trailer};

use super::batch::Batch;

#[derive(Clone)]
enum Ahead {
    Event(Rc<Event>),
    End,
    /// The error waits for its turn, and is then found again.
    Damage,
}

#[derive(Clone)]
pub struct Cursor {
    /// The number of the event that `next` gives.
    number: u64,
    next: Ahead,
    /// The batch that has the next event, if one does, and that event's position in it.
    batch: Option<(Rc<Batch>, usize)>,
    /// What follows the batch, or else the next event.
    beyond: Ahead,
    /// It has none if it is about one [`super::overlap`] task.
    events: Option<Events>,
}

impl Cursor {
    pub fn at(recording: &Recording, number: u64) -> Result<Self, LogError> {
        let mut events = recording.events_from(number)?;
        let beyond =
            events.next().transpose()?.map_or(Ahead::End, |event| Ahead::Event(event.into()));
        let mut cursor =
            Self { number, next: Ahead::End, batch: None, beyond, events: Some(events) };
        cursor.go_beyond();
        Ok(cursor)
    }

    /// One that has only these calls, and then this event.
    pub fn of(calls: Option<Rc<Batch>>, event: Option<Rc<Event>>) -> Self {
        let last = event.map_or(Ahead::End, Ahead::Event);
        let (next, beyond) = match &calls {
            Some(calls) => (Ahead::Event(calls.event(0).into()), last),
            None => (last, Ahead::End),
        };
        Self { number: 0, next, batch: calls.map(|calls| (calls, 0)), beyond, events: None }
    }

    pub fn next(&mut self, recording: &Recording) -> Result<Option<&Rc<Event>>, LogError> {
        if matches!(self.next, Ahead::Damage) {
            *self = Self::at(recording, self.number)?;
        }
        Ok(self.peek())
    }

    /// The next event, if there is one and it can be read.
    pub fn peek(&self) -> Option<&Rc<Event>> {
        self.next.event()
    }

    /// The batch that has the next event, and that event's position in it.
    pub fn batch(&self) -> Option<(&Rc<Batch>, usize)> {
        self.batch.as_ref().map(|(batch, position)| (batch, *position))
    }

    /// The event that follows the batch, if there is one and it can be read.
    pub fn beyond_batch(&self) -> Option<&Rc<Event>> {
        self.beyond.event()
    }

    pub fn is_last(&self) -> bool {
        matches!(self.beyond, Ahead::End)
            && self.batch().is_none_or(|(batch, position)| position + 1 == batch.len())
    }

    /// Moves past `count` events: one, or at most what is left of the batch.
    pub fn pass(&mut self, count: usize) {
        self.number += count as u64;
        match &mut self.batch {
            Some((batch, position)) if *position + count < batch.len() => {
                *position += count;
                self.next = Ahead::Event(batch.event(*position).into());
            }
            _ => self.go_beyond(),
        }
    }

    pub fn trailer(&self) -> Option<Trailer> {
        self.events.as_ref()?.trailer()
    }

    fn go_beyond(&mut self) {
        self.next = std::mem::replace(&mut self.beyond, Ahead::End);
        let old = self.batch.take().and_then(|(batch, _)| Rc::into_inner(batch));
        let Some(events) = &mut self.events else { return };
        let mut batch = self.next.event().and_then(|event| {
            let ((call, pieces), mut batch) = (Call::of(event)?, Batch::new(event.thread, old));
            batch.push(&call, &pieces).then_some(batch)
        });
        let refused = batch.as_mut().and_then(|batch| fill(batch, events));
        self.beyond = match refused.map(Ok).or_else(|| events.next()) {
            Some(Ok(event)) => Ahead::Event(event.into()),
            Some(Err(_)) => Ahead::Damage,
            None => Ahead::End,
        };
        self.batch = batch.map(|batch| (batch.into(), 0));
    }
}

impl Ahead {
    fn event(&self) -> Option<&Rc<Event>> {
        if let Self::Event(event) = self { Some(event) } else { None }
    }
}

/// Adds the calls that come next. A call that the batch refuses has been read too, and is given.
fn fill(batch: &mut Batch, events: &mut Events) -> Option<Event> {
    let mut refused = None;
    while refused.is_none()
        && events.next_call(|call, pieces| {
            if !batch.push(call, pieces) {
                refused = Some(call.to_event(pieces.iter().copied()));
            }
            true
        })
    {}
    refused
}
