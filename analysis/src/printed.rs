//! From a line that a program has written to the code that made it.

use std::collections::BTreeMap;

use hindsight_replay_log::Recording;
use hindsight_symbols::{Search, Symbols};
use hindsight_timeline::{Observer, Timeline, Writer};
use hindsight_vmm::{
    AddrRange, MachinePool, Moment, Pid, Replay, ReplayError, ReplayOptions, RunLimit, Silence,
    Stepping, UserAddr, Watched, Written, descriptor_written,
};
pub use regex_lite::Regex;

use crate::error::{AnalysisError, Result};
use crate::failure::scene;
use crate::writers::{Witness, last_writers};

/// Of one call, and of one line.
const MOST_BYTES: u64 = 1 << 26;
const LONGEST_LINE: usize = 1 << 16;
/// The C library has a buffer of its own if it is this many calls deep when it writes.
const STDIO_DEPTH: usize = 3;

/// A replay with no assertions that is taken from one event's moment to another's.
pub struct EventWalker(Replay);

impl EventWalker {
    pub fn open(recording: &Recording, options: ReplayOptions) -> Result<Self, ReplayError> {
        let options = ReplayOptions { assertions: false, checks: None, ..options };
        Ok(Self(Replay::open(&MachinePool::default(), recording, options, Box::new(Silence))?.0))
    }

    pub fn replay(&self) -> &Replay {
        &self.0
    }

    /// Goes on until the thread of event `number` has arrived. `None` if there is no such event, or `stop` says true.
    pub fn arrive(
        &mut self,
        number: u64,
        stop: &mut dyn FnMut() -> bool,
    ) -> Result<Option<&Replay>, ReplayError> {
        let (until, stepping) = (Moment::after(number), Stepping::AsNeeded);
        let limit = RunLimit {
            until,
            work: u64::MAX,
            stepping,
            evaluates: false,
            prints: false,
            passes_calls: true,
        };
        while let Some(turn) = self.0.next_turn()?.filter(|turn| turn.moment < until && !stop()) {
            match self.0.check_arrival(&turn)? {
                true if turn.moment.event + 1 == number => return Ok(Some(&self.0)),
                true => drop(self.0.apply_next(false)?),
                false => drop(self.0.run(&turn, &limit, &Watched::default())?),
            }
        }
        Ok(None)
    }
}

/// The call that has written the start of a match.
#[derive(Clone, Copy)]
pub struct Match {
    call: Moment,
    /// Where it has taken that byte from.
    address: Option<UserAddr>,
    /// The last call that wrote to the same descriptor.
    previous: Moment,
    has_other_lines: bool,
}

/// The line that is being written to one descriptor.
#[derive(Default)]
struct Line {
    bytes: Vec<u8>,
    /// What a match at each offset at which a call's bytes start would be.
    pieces: Vec<(usize, Match)>,
    last_call: Option<Moment>,
}

impl Line {
    fn find(&self, pattern: &Regex) -> Option<Match> {
        let text = String::from_utf8_lossy(&self.bytes);
        let start = pattern
            .find(text.trim_end_matches(['\n', '\r']))?
            .start()
            .min(self.bytes.len().saturating_sub(1));
        let &(offset, found) = self.pieces.iter().rfind(|piece| piece.0 <= start)?;
        Some(Match {
            address: found.address.and_then(|it| it.checked_add((start - offset) as u64)),
            ..found
        })
    }

    fn add(&mut self, written: &Written, call: Moment, pattern: &Regex) -> Option<Match> {
        let previous = self.last_call.replace(call).unwrap_or(Moment::after(0));
        let has_other_lines = memchr::memchr(b'\n', written.bytes.trim_ascii()).is_some();
        let mut offset = 0;
        for part in written.bytes.split_inclusive(|&byte| byte == b'\n') {
            self.pieces.push((
                self.bytes.len(),
                Match { call, address: written.address_of(offset), previous, has_other_lines },
            ));
            self.bytes.extend(part);
            offset += part.len();
            if part.ends_with(b"\n") || self.bytes.len() >= LONGEST_LINE {
                if let Some(found) = self.find(pattern) {
                    return Some(found);
                }
                *self = Self { last_call: self.last_call, ..Self::default() };
            }
        }
        None
    }
}

/// The first line that matches, of all that any process, or that one, writes to any descriptor.
pub fn find_line(
    recording: &Recording,
    options: ReplayOptions,
    (pattern, wanted): (&Regex, Option<Pid>),
    stop: &mut dyn FnMut() -> bool,
) -> Result<Option<Match>> {
    let (mut walker, mut lines) =
        (EventWalker::open(recording, options)?, BTreeMap::<_, Line>::new());
    for (number, event) in (0..).zip(recording.events()?) {
        let event = event?;
        let copies = event
            .effects
            .iter()
            .any(|it| matches!(it, hindsight_replay_log::Effect::OutputBytes { .. }));
        if descriptor_written(&event).is_none() && !copies {
            continue;
        }
        let replay = walker.arrive(number, stop)?.ok_or(AnalysisError::Interrupted)?;
        let pid = replay
            .thread(event.thread)
            .map(|thread| thread.pid)
            .filter(|&pid| wanted.is_none_or(|it| it == pid));
        if let Some((pid, written)) = pid.zip(replay.written(&event, MOST_BYTES))
            && let Some(found) = lines.entry((pid, written.descriptor)).or_default().add(
                &written,
                replay.moment(),
                pattern,
            )
        {
            return Ok(Some(found));
        }
    }
    Ok(lines.values().filter_map(|line| line.find(pattern)).min_by_key(|found| found.call))
}

impl Match {
    /// The moment of the call or, if the line has waited in a buffer, the one at which it was put there. The timeline is left
    /// where it was.
    pub fn moment(
        &self,
        timeline: &mut Timeline,
        search: &Search,
        observer: &mut dyn Observer,
    ) -> Result<Moment> {
        timeline
            .excursion(|timeline| Ok(self.buffered(timeline, search, observer)))?
            .map(|put| put.unwrap_or(self.call))
    }

    fn buffered(
        &self,
        timeline: &mut Timeline,
        search: &Search,
        observer: &mut dyn Observer,
    ) -> Result<Option<Moment>> {
        timeline.seek(self.call, observer)?;
        let (Some(thread), Some(byte)) =
            (timeline.current_thread(), self.address.and_then(|it| AddrRange::at(it, 1)))
        else {
            return Ok(None);
        };
        let frames = scene(timeline, &mut Symbols::new(search.clone()), &thread)?.backtrace;
        let mut calls: Vec<_> = frames
            .iter()
            .take_while(|frame| frame.is_runtime())
            .map(|frame| &frame.address)
            .collect();
        calls.dedup();
        if !self.has_other_lines && calls.len() < STDIO_DEPTH {
            return Ok(None);
        }
        let writes = last_writers(
            timeline,
            thread.space,
            &[byte],
            timeline.mark(),
            &mut Witness::new(observer),
        )?;
        let put = writes.ok_or(AnalysisError::Interrupted)?.pop();
        Ok(put
            .filter(|put| put.by == Writer::Instruction && put.moment > self.previous)
            .map(|put| put.moment))
    }
}
