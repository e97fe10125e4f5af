//! Applying an event's effects: what replay does beyond [`crate::machine::Machine::apply`].

use std::ops::Range;

use hindsight_replay_log::{
    AddrRange, ByteBuf, Cause, Content, Digest, DigestChain, Effect, Event, FileHash, Moment,
    ObjectId, PAGE_SIZE, PageOwner, PageRun, SpaceId, Stream, UserAddr,
};
use zerocopy::FromBytes;

use super::error::{outside_write, quoted};
use super::{Replay, ReplayError};
use crate::error::{Invalid, VmmError};
use crate::fingerprint::{object_digest, output_checksum};
use crate::objects::Object;
use crate::{PAGE, index};

/// The most that is copied at a time, and the longest output that has a checksum.
const BATCH: u64 = 1 << 20;

impl Replay {
    /// Applies the next event, whose number is `number`, and moves past it.
    pub(super) fn apply_event(
        &mut self,
        number: u64,
        event: &Event,
        prints: bool,
    ) -> Result<(), ReplayError> {
        tracing::trace!(number, thread = %event.thread, cause = ?event.cause, "applying");
        let failed = |error: VmmError| ReplayError::at(number, error);
        let mut omitted = None;
        self.watch_errors(number, event);
        for effect in &event.effects {
            if let Effect::Output { .. } | Effect::OutputBytes { .. } = effect {
                let moment = event.moment(number).unwrap_or(Moment::after(number));
                let pid = self.thread(event.thread).map(|thread| thread.pid).unwrap_or_default();
                self.console.origin(pid, moment);
            }
            match *effect {
                Effect::Output { stream, space, range, checksum: None } if prints => {
                    self.print_unchecked(number, stream, space, range).map_err(failed)?
                }
                Effect::Output { stream, space, range, checksum: Some(recorded) } => {
                    let bytes = self.output(space, range).map_err(failed)?;
                    let actual = output_checksum(&bytes);
                    if actual != recorded {
                        let expected = format!("output with the checksum {recorded:016x}");
                        return Err(self.mismatch(expected, format!("it is {actual:016x}"), event));
                    }
                    self.text_watch.look_at(number, &bytes);
                    if prints {
                        self.console.output(stream, &bytes);
                    }
                }
                Effect::ObjectDigest { object, offset, len, digest } => self
                    .check_object(object, offset..offset.saturating_add(len), digest, event)
                    .map_err(failed)??,
                Effect::OutputBytes { stream, ref bytes } => {
                    self.text_watch.look_at(number, bytes);
                    if prints {
                        self.console.output(stream, bytes);
                    }
                }
                Effect::Digest { space, digest } | Effect::EndSpace { space, digest } => {
                    let omitted =
                        omitted.take_if(|(of, _)| *of == space).map_or(&[][..], |it| it.1);
                    let (actual, _) =
                        self.machine.digest_without(space, omitted).map_err(failed)?;
                    self.check_digest(digest, actual, event)?;
                }
                Effect::DeferredDigest { space } => {
                    self.check_deferred_digest(number, space, event)?
                }
                Effect::Resume { digest } => self.position.digests = DigestChain::resume(digest),
                Effect::Omitted { space, ref ranges } => omitted = Some((space, &ranges[..])),
                Effect::Clock { unix_nanos } => self.set_clock(unix_nanos),
                _ => {}
            }
            self.change(effect).map_err(failed)?;
        }
        self.cursor.pass(1);
        self.position.pass((event.cause != Cause::Start).into());
        Ok(())
    }

    /// Makes an effect's change to the machine.
    pub(super) fn change(&mut self, effect: &Effect) -> Result<(), VmmError> {
        match *effect {
            Effect::CreateObject { object, ref name, len, content } => {
                self.create_object(object, name, len, content)
            }
            Effect::FillObject { object, hash, ref runs } => self.fill_object(object, hash, runs),
            Effect::Pages { hash, ref parts, .. } => self.copy_pages(hash, parts),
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
            Content::Copy(hash) => Object::fixed(name, self.recording.open_file(hash)?).copy()?,
            Content::Blank => Object::blank(name, len)?,
        };
        if object.info().len != len {
            return Err(Invalid::ObjectChange(id).into());
        }
        Ok(self.machine.objects.insert(id, object)?)
    }

    fn copy_pages(
        &mut self,
        hash: FileHash,
        parts: &[(PageOwner, ByteBuf)],
    ) -> Result<(), VmmError> {
        let (source, mut bytes) = (Object::fixed(b"", self.recording.open_file(hash)?), Vec::new());
        for (owner, runs) in parts {
            for run in <[PageRun]>::ref_from_bytes(runs).map_err(|_| Invalid::Pages)? {
                let [first, len] = [run.first, run.count].map(|it| u64::from(it.get()) * PAGE_SIZE);
                for done in (0..len).step_by(index(BATCH)) {
                    bytes.resize(index(BATCH.min(len - done)), 0);
                    let start = run.start.get().checked_add(len).map(|end| end - len + done);
                    let is_read = source.read(first + done, &mut bytes)? == bytes.len();
                    let start = start
                        .filter(|it| is_read && it.is_multiple_of(PAGE_SIZE))
                        .ok_or(Invalid::Pages)?;
                    match *owner {
                        PageOwner::Space(space) => {
                            self.machine.memory_mut(space)?.write_all(UserAddr(start), &bytes)?
                        }
                        PageOwner::Object(object) => {
                            (0..).zip(bytes.chunks(PAGE)).try_for_each(|(number, page)| {
                                self.machine.objects.put_page(
                                    object,
                                    start + number * PAGE_SIZE,
                                    page,
                                )
                            })?
                        }
                    }
                }
            }
        }
        Ok(())
    }

    fn fill_object(
        &mut self,
        id: ObjectId,
        hash: FileHash,
        runs: &[(u64, u64)],
    ) -> Result<(), VmmError> {
        let (source, mut done) = (Object::fixed(b"", self.recording.open_file(hash)?), 0);
        for &(offset, len) in runs {
            for start in (0..len).step_by(index(BATCH)) {
                let mut bytes = vec![0; index(BATCH.min(len - start))];
                if source.read(done, &mut bytes)? != bytes.len() {
                    return Err(Invalid::ObjectChange(id).into());
                }
                self.machine.objects.write(id, offset.saturating_add(start), &bytes)?;
                done += bytes.len() as u64;
            }
        }
        Ok(())
    }

    fn output(&self, space: SpaceId, range: AddrRange) -> Result<Vec<u8>, VmmError> {
        if range.len() > BATCH {
            return Err(Invalid::Range(range).into());
        }
        let mut bytes = vec![0; index(range.len())];
        self.machine.memory(space)?.read_exact(range.start, &mut bytes).map(|()| bytes)
    }

    fn print_unchecked(
        &mut self,
        number: u64,
        stream: Stream,
        space: SpaceId,
        range: AddrRange,
    ) -> Result<(), VmmError> {
        for start in (range.start.0..range.end.0).step_by(index(BATCH)) {
            let piece = AddrRange::new(start, range.end.0.min(start.saturating_add(BATCH)));
            let bytes = self.output(space, piece)?;
            self.text_watch.look_at(number, &bytes);
            self.console.output(stream, &bytes);
        }
        Ok(())
    }

    /// The inner result is the verdict.
    fn check_object(
        &self,
        id: ObjectId,
        pages: Range<u64>,
        recorded: Digest,
        event: &Event,
    ) -> Result<Result<(), ReplayError>, VmmError> {
        let object = self.machine.objects.get(id)?;
        let (actual, _) = object_digest(object, pages)?;
        if actual == recorded {
            return Ok(Ok(()));
        }
        let name = object.info().name;
        let expected = format!("the digest {recorded} for part of {}", quoted(name));
        let mut error = self.mismatch(expected, format!("it is {actual}"), event);
        if let ReplayError::Diverged(divergence) = &mut error {
            divergence.suspect_first(outside_write(&quoted(name)));
        }
        Ok(Err(error))
    }

    fn check_digest(
        &mut self,
        recorded: Digest,
        actual: Digest,
        event: &Event,
    ) -> Result<(), ReplayError> {
        self.position.digests.add(actual);
        self.compare_digests(recorded, actual, event)
    }

    /// Its value lies further on in the log, unless the recorder has not lived to learn it.
    fn check_deferred_digest(
        &mut self,
        number: u64,
        space: SpaceId,
        event: &Event,
    ) -> Result<(), ReplayError> {
        let outcome = |effect: &Effect| match *effect {
            Effect::LateDigest { digest } => Some(Some(digest)),
            Effect::DeferredDigest { .. } => Some(None),
            _ => None,
        };
        // Damage is reported when the replay gets there.
        let Ok(mut events) = self.recording.events_from(number + 1) else { return Ok(()) };
        let mut later = std::iter::from_fn(|| {
            while events.next_call(|_, _| true) {}
            events.next()?.ok()
        });
        let Some(recorded) = later.find_map(|it| it.effects.iter().find_map(outcome)).flatten()
        else {
            return Ok(());
        };
        let (actual, _) =
            self.machine.digest(space).map_err(|error| ReplayError::at(number, error))?;
        self.compare_digests(recorded, actual, event)
    }

    fn compare_digests(
        &mut self,
        recorded: Digest,
        actual: Digest,
        event: &Event,
    ) -> Result<(), ReplayError> {
        if actual == recorded {
            self.position.memory_checked = self.position.event + 1;
            return Ok(());
        }
        Err(self.mismatch(
            format!("the memory digest {recorded}"),
            format!("it is {actual}"),
            event,
        ))
    }

    /// A divergence that one of the event's effects shows.
    fn mismatch(&self, expected: String, actual: String, event: &Event) -> ReplayError {
        let mut error = self.divergence(expected, actual);
        if let ReplayError::Diverged(divergence) = &mut error {
            // The event may have ended its thread by now.
            divergence.at.rip = event.rip;
        }
        error
    }
}
