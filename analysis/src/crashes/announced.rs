//! Crashes that a language's runtime or a sanitizer announces in words.
//!
//! A program may only be showing a log, so the process must also have that runtime.

use std::collections::BTreeSet;

use hindsight_replay_log::{Cause, Effect, Event};
use hindsight_timeline::{BreakpointSet, Observer, ReplaySession, Scan, StopReason};
use hindsight_vmm::{ExitStatus, Storage, ThreadInfo, descriptor_written};

use super::Examiner;
use crate::error::{AnalysisError, Result};
use crate::failure::mappings;
use crate::origin::origin;
use crate::report::{Crash, CrashKind, Hop, MOST_ORIGINS};
use crate::writers::birth_of;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Speaker {
    Rust,
    Go,
    Sanitizer,
    /// Python or Java, of a thread that ends.
    Thread,
    Python,
    Node,
}

/// Each is written by one call.
const MARKERS: [(&str, Speaker); 9] = [
    (" panicked at ", Speaker::Rust),
    ("panic: ", Speaker::Go),
    ("fatal error: ", Speaker::Go),
    ("Sanitizer: ", Speaker::Sanitizer),
    ("Sanitizer has ", Speaker::Sanitizer),
    (" runtime error: ", Speaker::Sanitizer),
    ("Exception in thread ", Speaker::Thread),
    ("Traceback (most recent call last):", Speaker::Python),
    ("\nNode.js v", Speaker::Node),
];

/// How far the rest of a message is looked for, in events of any thread and in calls that write.
const LOOK_AHEAD: usize = 20_000;
const LOOK_BEHIND: u64 = 64;
const MOST_PIECES: usize = 1000;
const MOST_LINES: usize = 24;

pub fn raises_alarm(text: &[u8]) -> bool {
    MARKERS.iter().any(|(marker, _)| memchr::memmem::find(text, marker.as_bytes()).is_some())
}

/// Wants the breakpoints of the threads that may have this name, of which Linux keeps 15 bytes.
struct Panicking<'a> {
    name: Option<&'a str>,
    is_interrupted: &'a dyn Fn() -> bool,
}

impl Observer for Panicking<'_> {
    fn interrupted(&mut self) -> bool {
        (self.is_interrupted)()
    }

    fn wants(&mut self, session: &mut ReplaySession, stop: &StopReason) -> bool {
        let is_named = |it: ThreadInfo| {
            self.name.is_none_or(|name| name.as_bytes().starts_with(&it.name) || it.tid == it.pid)
        };
        *stop == StopReason::Breakpoint && session.current_thread().is_some_and(is_named)
    }
}

/// The last lines say most.
fn shorten(text: &str) -> String {
    let lines: Vec<&str> = text.trim_matches('\n').lines().collect();
    lines[lines.len().saturating_sub(MOST_LINES)..].join("\n")
}

impl Examiner<'_> {
    pub(super) fn announced(&mut self, number: u64, earlier: usize) -> Result<Option<Crash>> {
        let text = self.text_of(number)?;
        let found = MARKERS
            .iter()
            .filter_map(|&(marker, speaker)| Some((text.find(marker)?, speaker)))
            .min_by_key(|it| it.0);
        let (Some((at, speaker)), Some((event, thread))) = (found, self.go_to_event(number)?)
        else {
            return Ok(None);
        };
        let text = &text[if speaker == Speaker::Node {
            0
        } else {
            text[..at].rfind('\n').map_or(0, |end| end + 1)
        }..];
        let (files, mut scene) = (mappings(&self.timeline, thread.space)?, self.scene(&thread)?);
        let has_file = |parts: &[&str]| {
            files.iter().any(|file| {
                parts.iter().any(|part| memchr::memmem::find(&file.name, part.as_bytes()).is_some())
            })
        };
        let has_frame = |part: &str| {
            scene
                .backtrace
                .iter()
                .flat_map(|it| [&it.function, &it.module])
                .flatten()
                .any(|it| it.contains(part))
        };
        let (kind, message) = match speaker {
            Speaker::Rust => {
                let message = text.lines().take_while(|it| {
                    !it.is_empty()
                        && !it.starts_with("note: ")
                        && !it.starts_with("stack backtrace:")
                });
                let message = shorten(&message.collect::<Vec<_>>().join("\n"));
                // A test's harness holds the message back until the test is over.
                if !has_frame("panicking::") || has_frame("test::console") {
                    let name = text.split('\'').nth(1);
                    match self.go_back_to(&thread, &["rust_panic", "__rustc::rust_panic"], name)? {
                        Some(Some(panicked)) => scene = self.scene(&panicked)?,
                        None if descriptor_written(&event) == Some(libc::STDERR_FILENO)
                            && at < 200
                            && text.starts_with("thread '") => {}
                        _ => return Ok(None),
                    }
                }
                (CrashKind::Panic, message)
            }
            // Go writes each word by itself.
            Speaker::Go if MARKERS.iter().any(|it| it.0 == text) => {
                let (rest, _) = self.sequel(number, &event, &thread, 16)?;
                self.go_to_event(number)?;
                if let Some(Some(panicked)) = self.go_back_to(
                    &thread,
                    &["runtime.gopanic", "runtime.throw", "runtime.fatal"],
                    None,
                )? {
                    scene = self.scene(&panicked)?;
                } else if !rest.contains("goroutine ") {
                    return Ok(None);
                }
                (
                    CrashKind::Panic,
                    format!("{text}{}", rest.split("\n\n").next().unwrap_or_default()),
                )
            }
            Speaker::Sanitizer
                if (has_frame("san.so") || has_frame("sanitizer"))
                    && !text.starts_with("SUMMARY") =>
            {
                (CrashKind::Sanitizer, text.lines().next().unwrap_or_default().to_owned())
            }
            Speaker::Thread if has_file(&["python", "/libjvm"]) => (
                CrashKind::Exception,
                exception(
                    &(text.to_owned() + &self.sequel(number, &event, &thread, MOST_PIECES)?.0),
                ),
            ),
            Speaker::Python if has_file(&["python"]) => {
                let (rest, status) = self.sequel(number, &event, &thread, MOST_PIECES)?;
                let is_last = !rest.contains(MARKERS[7].0)
                    && descriptor_written(&event) == Some(libc::STDERR_FILENO);
                if !is_last || status != Some(ExitStatus::Exited(1)) {
                    return Ok(None);
                }
                (CrashKind::Exception, shorten(&(text.to_owned() + &rest)))
            }
            Speaker::Node if has_file(&["/node", "/libnode"]) => {
                (CrashKind::Exception, shorten(&(self.prequel(number, &event)? + &text[..at])))
            }
            _ => return Ok(None),
        };
        let is_bounds_check =
            speaker == Speaker::Rust && message.contains("index out of bounds: the len is ");
        let origin = match is_bounds_check && earlier < MOST_ORIGINS {
            true => self.origin_of_index(&thread, text.split('\'').nth(1))?,
            false => Vec::new(),
        };
        Ok(Some(Crash { kind, signal: None, message, scene, origin }))
    }

    /// The thread of that name has panicked at a bounds check, whose first argument is the index.
    fn origin_of_index(&mut self, writer: &ThreadInfo, name: Option<&str>) -> Result<Vec<Hop>> {
        const RDI: Storage = Storage::General(7);
        let Some(Some(thread)) =
            self.go_back_to(writer, &["core::panicking::panic_bounds_check"], name)?
        else {
            return Ok(Vec::new());
        };
        let request = self.request;
        let observer = &mut || (request.is_interrupted)();
        origin(
            &mut self.timeline,
            (&thread, &[RDI]),
            (request.search, request.vocabulary.writer),
            observer,
        )?
        .ok_or(AnalysisError::Interrupted)
    }

    /// What the thread has just written to the same descriptor, with no other call between.
    fn prequel(&mut self, number: u64, last: &Event) -> Result<String> {
        let (start, mut pieces) = (number.saturating_sub(LOOK_BEHIND), Vec::new());
        for (number, event) in
            (start..number).zip(self.request.recording.events_from(start)?.map_while(Result::ok))
        {
            if event.thread == last.thread && descriptor_written(&event) == descriptor_written(last)
            {
                pieces.push(number);
            } else if event.thread == last.thread && matches!(event.cause, Cause::Syscall { .. }) {
                pieces.clear();
            }
        }
        pieces.into_iter().map(|piece| self.text_of(piece)).collect()
    }

    /// What the thread goes on to write to the same descriptor in `most` calls, and how its process ends if that is soon.
    fn sequel(
        &mut self,
        number: u64,
        first: &Event,
        thread: &ThreadInfo,
        most: usize,
    ) -> Result<(String, Option<ExitStatus>)> {
        let (mut pieces, mut ending) = (Vec::new(), None);
        let events =
            self.request.recording.events_from(number + 1)?.map_while(Result::ok).take(LOOK_AHEAD);
        for (number, event) in (number + 1..).zip(events) {
            let is_piece = event.thread == first.thread
                && descriptor_written(&event)
                    .is_some_and(|it| Some(it) == descriptor_written(first));
            pieces.extend((is_piece && pieces.len() < most).then_some(number));
            ending = event.effects.iter().find_map(|effect| match *effect {
                Effect::EndProcess { pid, status } if pid == thread.pid => Some(status),
                _ => None,
            });
            if ending.is_some() {
                break;
            }
        }
        Ok((pieces.into_iter().map(|piece| self.text_of(piece)).collect::<Result<_>>()?, ending))
    }

    /// Goes back to the last call of one of these functions by a thread of that name, and gives the thread. `None` if the
    /// process has no such function.
    fn go_back_to(
        &mut self,
        writer: &ThreadInfo,
        functions: &[&str],
        name: Option<&str>,
    ) -> Result<Option<Option<ThreadInfo>>> {
        let files = mappings(&self.timeline, writer.space)?;
        let program = self
            .timeline
            .program(writer.space)
            .and_then(|it| self.timeline.object(it.object).ok()?.stored);
        let files: Vec<_> =
            files.into_iter().filter(|file| Some(file.path.as_path()) == program).collect();
        let entries =
            functions.iter().flat_map(|function| self.symbols.function_addresses(&files, function));
        let addresses: BTreeSet<_> = entries.map(|address| (writer.space, address)).collect();
        if addresses.is_empty() {
            return Ok(None);
        }
        let (mut end, floor) = (self.timeline.mark(), birth_of(&self.timeline, writer.space));
        let observer = &mut Panicking { name, is_interrupted: self.request.is_interrupted };
        self.timeline.replace_breakpoints(BreakpointSet { addresses, ..BreakpointSet::default() });
        let found = loop {
            match self.timeline.scan_back(end, floor, false, observer)? {
                Scan::Stretch { stops, .. } if let Some(&(mark, _)) = stops.last() => {
                    break Some(mark);
                }
                Scan::Stretch { start, .. } => end = start,
                Scan::Floor => break None,
                Scan::Interrupted => return Err(AnalysisError::Interrupted),
            }
        };
        self.timeline.replace_breakpoints(BreakpointSet::default());
        found.map_or(Ok(()), |mark| self.seek(mark.moment))?;
        Ok(Some(found.and_then(|_| self.timeline.current_thread())))
    }
}

/// A thread's uncaught exception: the lines up to Python's last, which is the first that is not indented, or Java's first few.
fn exception(text: &str) -> String {
    let mut lines = text.lines();
    let heading: Vec<&str> = lines.by_ref().take(2).collect();
    let is_python = heading.last().is_some_and(|it| it.starts_with("Traceback"));
    let is_frame = |it: &&str| it.starts_with(char::is_whitespace) || it.starts_with("Caused by: ");
    let frames = lines.clone().take_while(is_frame).count();
    let rest = lines.take(if is_python { frames + 1 } else { frames.min(MOST_LINES - 2) });
    shorten(
        &heading.into_iter().chain(rest).collect::<Vec<_>>().join("\n").replace("\n\t", "\n    "),
    )
}
