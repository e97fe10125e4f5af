//! What the log alone tells of a recording: its files, its processes, its clock and its totals.
//!
//! Whoever needs such facts asks an [`Index`], so that a new kind of effect is taught to one reader.

mod files;
mod processes;
mod story;

use self::files::FileTable;
pub use self::files::IndexedFile;
use self::processes::ProcessTable;
pub use self::processes::{Crash, Exec, Process, ProcessEnd, TaskStart};
pub use self::story::Story;
use crate::chunk::ChunkReader;
use crate::{
    Digest, DigestChain, Effect, Event, Events, LogError, Pid, Recording, TickCount, Trailer,
};

/// The facts in the events that have been read.
#[derive(Default)]
pub struct Index {
    events: u64,
    ticks: u64,
    clock: Option<ClockSpan>,
    digests: DigestChain,
    files: FileTable,
    /// It grows with the log, so it is kept only for those who ask.
    processes: Option<ProcessTable>,
    story: Option<Story>,
    crashes: Vec<Crash>,
    has_crash_signal: bool,
    trailer: Option<Trailer>,
}

/// The first and the latest reading of the wall clock, in nanoseconds since 1970.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClockSpan {
    pub first: u64,
    pub latest: u64,
}

impl Index {
    pub fn events(&self) -> u64 {
        self.events
    }

    /// Those that were counted, of all threads together.
    pub fn ticks(&self) -> u64 {
        self.ticks
    }

    pub fn clock(&self) -> Option<ClockSpan> {
        self.clock
    }

    /// The memory digests of the events, combined. An intact trailer has the same.
    pub fn digest(&self) -> Digest {
        self.digests.value()
    }

    /// `None` if the recording is incomplete, or has not been read to its end.
    pub fn trailer(&self) -> Option<Trailer> {
        self.trailer
    }

    /// The stored files that a replay needs, in order of first use.
    pub fn files(&self) -> &[IndexedFile] {
        self.files.all()
    }

    /// Whether a file that can change was mapped as code, so that no stored file says what ran.
    pub fn runs_changeable_file(&self) -> bool {
        self.files.runs_changeable_file
    }

    /// None without [`Indexer::with_processes`]. In the order in which they started.
    /// A pid that is used again appears again.
    pub fn processes(&self) -> &[Process] {
        self.processes.as_ref().map_or(&[], ProcessTable::all)
    }

    /// The first thread that had this number as its pid or as its tid.
    pub fn first_task(&self, id: Pid) -> Option<TaskStart> {
        self.processes.as_ref()?.first_task(id)
    }

    pub fn first_crash(&self) -> Option<Crash> {
        self.crashes.first().copied()
    }

    /// In the order in which they happened.
    pub fn crashes(&self) -> &[Crash] {
        &self.crashes
    }

    /// `None` unless the run was simulated.
    pub fn story(&self) -> Option<&Story> {
        self.story.as_ref()
    }

    /// Whether a thread has taken a signal that would be a crash if it had no handler, or a process has crashed.
    pub fn may_have_crash(&self) -> bool {
        self.has_crash_signal || !self.crashes.is_empty()
    }

    fn add(&mut self, event: &Event) {
        for effect in &event.effects {
            match *effect {
                Effect::Clock { unix_nanos } => self.add_clock(unix_nanos),
                Effect::Digest { digest, .. } | Effect::EndSpace { digest, .. } => {
                    self.digests.add(digest);
                }
                Effect::Resume { digest } => self.digests = DigestChain::resume(digest),
                _ => {}
            }
            self.files.add(effect);
            Story::add(&mut self.story, effect, event, self.events);
            if let Effect::EndProcess { pid, status } = *effect {
                self.crashes.extend(Crash::new(pid, status));
            }
            let time = self.clock.map(|clock| clock.latest);
            if let Some(processes) = &mut self.processes {
                processes.add(effect, event.thread, self.events, time);
            }
        }
        self.has_crash_signal |=
            matches!(event.cause, crate::Cause::Signal(it) if Crash::is_signal(it));
        self.count(event.ticks);
    }

    fn add_clock(&mut self, latest: u64) {
        let first = self.clock.map_or(latest, |clock| clock.first);
        self.clock = Some(ClockSpan { first, latest });
    }

    fn count(&mut self, ticks: TickCount) {
        self.events += 1;
        self.ticks = self.ticks.saturating_add(ticks.exact().unwrap_or_default().0);
    }
}

/// Reads the events in order and indexes each, for a caller that also wants them or may stop early.
pub struct Indexer {
    events: Events,
    index: Index,
}

impl Indexer {
    /// Has it index processes too. Call before it gives an event.
    pub fn with_processes(mut self) -> Self {
        self.index.processes = Some(ProcessTable::default());
        self
    }

    /// The same, with the command line of each.
    pub fn with_commands(mut self) -> Self {
        self.index.processes = Some(ProcessTable::with_commands());
        self
    }

    /// Reads the rest, and fails at any damage.
    pub fn read_all(self) -> Result<Index, LogError> {
        let (index, read) = self.finish();
        read.map(|()| index)
    }

    /// It covers the events that have been given so far.
    pub fn index(&self) -> &Index {
        &self.index
    }

    /// Reads the rest, and also gives the place after the last event.
    pub(crate) fn read_to_end(mut self) -> Result<(Index, ChunkReader), LogError> {
        std::iter::from_fn(|| self.next_ticks()).try_for_each(|ticks| ticks.map(drop))?;
        Ok((self.index, self.events.into_log()))
    }

    /// Reads the rest. After an error the index covers all that came before it.
    pub fn finish(mut self) -> (Index, Result<(), LogError>) {
        let read = std::iter::from_fn(|| self.next_ticks()).try_for_each(|ticks| ticks.map(drop));
        (self.index, read)
    }

    /// As `next`, but it gives only the event's ticks, which for a [`crate::Call`] is much quicker.
    pub fn next_ticks(&mut self) -> Option<Result<TickCount, LogError>> {
        let (index, mut ticks) = (&mut self.index, TickCount(0));
        let is_call = self.events.next_call(|call, _| {
            call.clock.into_iter().for_each(|clock| index.add_clock(clock));
            index.count(call.ticks);
            ticks = call.ticks;
            true
        });
        if is_call { Some(Ok(ticks)) } else { Some(self.next()?.map(|event| event.ticks)) }
    }
}

impl Iterator for Indexer {
    type Item = Result<Event, LogError>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = self.events.next();
        match &item {
            Some(Ok(event)) => self.index.add(event),
            _ => self.index.trailer = self.events.trailer(),
        }
        item
    }
}

impl Recording {
    /// One that leaves processes out.
    pub fn indexer(&self) -> Result<Indexer, LogError> {
        Ok(Indexer { events: self.events()?, index: Index::default() })
    }

    /// As much of it as can be read, if the run was simulated. Otherwise only the first event is read.
    pub fn story(&self) -> Result<Option<Story>, LogError> {
        let mut indexer = self.indexer()?;
        indexer.next().transpose()?;
        Ok(indexer.index.story.is_some().then(|| indexer.finish().0.story).flatten())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Cause, Content, ExitStatus, FileHash, ObjectId, SpaceId, ThreadId};

    fn index_of(events: impl IntoIterator<Item = Vec<Effect>>) -> Index {
        let mut index =
            Index { processes: Some(ProcessTable::with_commands()), ..Index::default() };
        for effects in events {
            let (ticks, rip, check) = Default::default();
            let (thread, cause) = (ThreadId(1), Cause::Preempt);
            index.add(&Event { thread, ticks, rip, cause, check, effects });
        }
        index
    }

    fn thread(number: u32, pid: i32, tid: i32, parent: Option<ThreadId>) -> Effect {
        let (thread, space) = (ThreadId(number), SpaceId(1));
        Effect::CreateThread { thread, space, pid: Pid(pid), tid: Pid(tid), parent }
    }

    #[test]
    fn a_fork_runs_the_program_of_its_maker_and_only_a_fault_is_a_crash() {
        let start = |pid, parent| Effect::StartProcess { pid: Pid(pid), parent: Pid(parent) };
        let kill =
            |pid, signal| Effect::EndProcess { pid: Pid(pid), status: ExitStatus::Killed(signal) };
        let exec = Effect::Exec {
            pid: Pid(5),
            path: b"/a".to_vec().into(),
            arguments: b"a\0".to_vec().into(),
        };
        let index = index_of([
            vec![start(5, 1), exec, thread(1, 5, 5, None)],
            vec![thread(2, 5, 6, Some(ThreadId(1)))],
            vec![start(7, 5), thread(3, 7, 7, Some(ThreadId(1)))],
            vec![kill(7, 15), kill(5, 11)],
        ]);
        let [first, fork] = index.processes() else { panic!("there are two processes") };
        assert_eq!((first.threads, fork.threads, fork.parent_position), (2, 1, Some(0)));
        assert_eq!((fork.has_execed, &*fork.exec.as_ref().unwrap().path), (false, &b"/a"[..]));
        assert_eq!(index.first_task(Pid(6)), Some(TaskStart { pid: Pid(5), event: 1 }));
        assert_eq!(index.first_crash(), Some(Crash { pid: Pid(5), signal: 11 }));
    }

    #[test]
    fn a_file_is_listed_once_with_all_its_names() {
        let hash = FileHash([7; 32]);
        let create = |object, name: &[u8], content| Effect::CreateObject {
            object: ObjectId(object),
            name: name.to_vec().into(),
            len: 9,
            content,
        };
        let index = index_of([vec![
            create(1, b"a", Content::Copy(hash)),
            create(2, b"b", Content::Fixed(hash)),
            Effect::Program { space: SpaceId(1), object: ObjectId(2), auxv: Vec::new() },
        ]]);
        let [file] = index.files() else { panic!("there is one file") };
        assert_eq!(
            (file.len, file.names.len(), file.is_program, file.is_code),
            (9, 2, true, false)
        );
        assert_eq!(file.first_name.as_deref(), Some(&b"a"[..]));
    }
}
