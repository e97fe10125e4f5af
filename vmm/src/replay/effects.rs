//! Applying an event's effects: what replay does beyond [`crate::machine::Machine::apply`].

use hindsight_replay_log::{
    AddrRange, Content, Digest, Effect, Event, ObjectId, SpaceId, Stream, UserAddr,
};

use super::{Replay, ReplayError};
use crate::error::{Invalid, VmmError};
use crate::index;
use crate::objects::Object;

const OUTPUT_BATCH: u64 = 1 << 20;

impl Replay {
    /// Applies the next event, whose number is `number`, and moves past it.
    pub(super) fn apply_event(
        &mut self,
        number: u64,
        event: &Event,
        prints: bool,
    ) -> Result<(), ReplayError> {
        let failed = |error: VmmError| ReplayError::at(number, error);
        for effect in &event.effects {
            match *effect {
                Effect::Output { stream, space, range } if prints => {
                    self.output(stream, space, range).map_err(failed)?
                }
                Effect::OutputBytes { stream, ref bytes } if prints => {
                    self.console.output(stream, bytes)
                }
                Effect::Digest { space, digest } | Effect::EndSpace { space, digest } => {
                    let (actual, _) = self.machine.digest(space).map_err(failed)?;
                    self.check_digest(digest, actual, event)?;
                }
                Effect::Clock { unix_nanos } => {
                    self.place.clock = unix_nanos;
                    self.console.clock(unix_nanos);
                }
                _ => {}
            }
            self.change(effect).map_err(failed)?;
        }
        self.cursor.pass();
        self.place.pass(event, |space| {
            let first = self.machine.threads().find(|thread| thread.info.space == space);
            first.map(|thread| (thread.info.id, thread.info.pid))
        });
        Ok(())
    }

    /// Makes an effect's change to the machine.
    pub(crate) fn change(&mut self, effect: &Effect) -> Result<(), VmmError> {
        match *effect {
            Effect::CreateObject { object, ref name, len, content } => {
                self.create_object(object, name, len, content)
            }
            _ => self.machine.apply(effect),
        }
    }

    fn create_object(
        &mut self,
        id: ObjectId,
        name: &[u8],
        len: u64,
        content: Content,
    ) -> Result<(), VmmError> {
        let object = match content {
            Content::Zeros => Object::zeros(name, len)?,
            Content::Fixed(hash) => Object::fixed(name, self.recording.open_file(hash)?),
            Content::Copy(hash) => Object::copy(name, self.recording.open_file(hash)?)?,
        };
        if object.info().len != len {
            return Err(Invalid::ObjectChange(id).into());
        }
        Ok(self.machine.objects.insert(id, object)?)
    }

    fn output(&mut self, stream: Stream, space: SpaceId, range: AddrRange) -> Result<(), VmmError> {
        for start in (range.start.0..range.end.0).step_by(index(OUTPUT_BATCH)) {
            let mut bytes = vec![0; index(OUTPUT_BATCH.min(range.end.0 - start))];
            self.machine.memory(space)?.read_exact(UserAddr(start), &mut bytes)?;
            self.console.output(stream, &bytes);
        }
        Ok(())
    }

    fn check_digest(
        &mut self,
        recorded: Digest,
        actual: Digest,
        event: &Event,
    ) -> Result<(), ReplayError> {
        self.place.digests.add(actual);
        if actual == recorded {
            self.place.memory_checked = self.place.event + 1;
            return Ok(());
        }
        let mut error =
            self.divergence(format!("the memory digest {recorded}"), format!("it is {actual}"));
        if let ReplayError::Diverged(divergence) = &mut error {
            // The event may have ended its thread by now.
            divergence.at.rip = event.rip;
        }
        Err(error)
    }
}
