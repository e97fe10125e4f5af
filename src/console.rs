//! Sends a replay's text to the standard streams.

use std::cell::RefCell;
use std::io::{self, IsTerminal, Write};
use std::rc::Rc;

use anyhow::Result;
use hindsight_replay_log::Story;
use hindsight_vmm::{Console, Moment, Pid, Stream};

use crate::report::page::Transcript;
use crate::story;
use crate::terminal::{self, Unbuffered};
use crate::text::{self, printable};

/// A replay's view of the standard streams.
struct StreamConsole {
    streams: StandardStreams,
    next: Provenance,
}

/// When some text was written, and by what if that was the program.
#[derive(Clone, Copy, Default)]
struct Provenance {
    unix_nanos: u64,
    origin: Option<(Pid, Moment)>,
}

/// What each line is to start with.
#[derive(Clone, Copy, Default)]
pub struct Prefixes {
    pub timestamps: bool,
    pub origins: bool,
    /// If the run was simulated. Its faults are then shown too.
    pub nodes: bool,
}

impl Console for StreamConsole {
    fn clock(&mut self, unix_nanos: u64) {
        self.next.unix_nanos = unix_nanos;
    }

    fn origin(&mut self, pid: Pid, moment: Moment) {
        self.next.origin = Some((pid, moment));
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) {
        self.next.origin.inspect(|&(_, moment)| self.streams.show_faults_up_to(moment));
        self.streams.write(stream, bytes, self.next);
    }

    fn assertion_output(&mut self, bytes: &[u8]) {
        self.streams.write(Stream::Stderr, bytes, Provenance { origin: None, ..self.next });
    }

    fn assertion_log(&mut self, moment: Moment, tid: Pid, text: &[u8]) {
        let lines = text.strip_suffix(b"\n").unwrap_or(text).split(|&byte| byte == b'\n');
        let lines = lines.map(|line| format!("[{moment} thread {tid}] {}\n", printable(line)));
        self.assertion_output(lines.collect::<String>().as_bytes());
    }
}

/// The replay goes on when its output cannot be written: the verdict is still wanted.
#[derive(Clone)]
pub struct StandardStreams(Rc<RefCell<State>>);

struct State {
    prefixes: Prefixes,
    transcript: Option<Transcript>,
    story: Option<Story>,
    /// How many of its faults lie behind.
    past_faults: usize,
    /// The node of the last line on stdout and on stderr.
    nodes: [Option<u8>; 2],
    stdout_error: Option<io::Error>,
    /// For stdout and stderr.
    is_terminal: [bool; 2],
    is_within_line: [bool; 2],
    /// Whether both go to one place.
    is_shared: bool,
    has_status_line: bool,
}

impl StandardStreams {
    pub fn new(prefixes: Prefixes) -> Self {
        let is_terminal = [io::stdout().is_terminal(), io::stderr().is_terminal()];
        let file = |fd| rustix::fs::fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
        let state = State {
            prefixes,
            transcript: None,
            story: None,
            past_faults: 0,
            nodes: [None; 2],
            stdout_error: None,
            is_terminal,
            is_within_line: [false; 2],
            is_shared: file(rustix::stdio::stdout()) == file(rustix::stdio::stderr()),
            has_status_line: false,
        };
        Self(Rc::new(RefCell::new(state)))
    }

    pub fn console(&self) -> Box<dyn Console> {
        Box::new(StreamConsole { streams: self.clone(), next: Provenance::default() })
    }

    /// Keeps the program's output from now on.
    pub fn start_transcript(&self) {
        self.0.borrow_mut().transcript = Some(Transcript::default());
    }

    pub fn take_transcript(&self) -> Transcript {
        self.0.borrow_mut().transcript.take().unwrap_or_default()
    }

    /// The output that follows is that of this simulated run, from that moment on.
    pub fn tell(&self, story: Story, from: Moment) {
        let state = &mut *self.0.borrow_mut();
        state.past_faults = story.faults.partition_point(|it| it.1 < from);
        state.story = Some(story);
    }

    pub fn take_story(&self) -> Option<Story> {
        self.0.borrow_mut().story.take()
    }

    pub fn show_faults_up_to(&self, moment: Moment) {
        while let Some(line) = self.next_fault(moment) {
            if self.0.borrow().prefixes.nodes {
                self.make_way();
                terminal::say(line);
            }
        }
    }

    fn next_fault(&self, limit: Moment) -> Option<String> {
        let State { story, past_faults, transcript, .. } = &mut *self.0.borrow_mut();
        let story = story.as_ref()?;
        let fault = story.faults.get(*past_faults).filter(|it| it.1 <= limit)?;
        let line = format!("fault {}", story::describe_fault(story, fault));
        transcript.iter_mut().for_each(|it| it.add_remark((fault.0.pid, fault.1), &line));
        *past_faults += 1;
        Some(line)
    }

    fn write(&self, stream: Stream, bytes: &[u8], provenance: Provenance) {
        let (state, index) = (&mut *self.0.borrow_mut(), usize::from(stream == Stream::Stderr));
        let Some(&last) = bytes.last() else { return };
        if state.is_terminal[index] {
            state.erase_status_line();
        }
        let is_within_line = std::mem::replace(&mut state.is_within_line[index], last != b'\n');
        if let Some((transcript, origin)) = state.transcript.as_mut().zip(provenance.origin) {
            transcript.add(stream, origin, bytes);
        }
        let story = state.story.as_ref().filter(|it| state.prefixes.nodes && it.has_nodes());
        let node = story.zip(provenance.origin).map(|(story, (pid, _))| story.node_of(pid));
        let is_cut_in = std::mem::replace(&mut state.nodes[index], node) != node && is_within_line;
        let label = story.zip(node).map(|(story, node)| label(story, node));
        let stamped = state.prefixes.text(provenance, label).map(|prefix| {
            let line_end = if is_cut_in { &b"\n"[..] } else { b"" };
            [line_end, &stamp(bytes, &prefix, is_within_line && !is_cut_in)].concat()
        });
        let bytes = stamped.as_deref().unwrap_or(bytes);
        match stream {
            Stream::Stdout if state.stdout_error.is_some() => {}
            Stream::Stdout => state.stdout_error = Unbuffered(io::stdout()).write_all(bytes).err(),
            Stream::Stderr => to_stderr(bytes),
        }
    }

    /// Fails if some of the program's standard output was lost.
    pub fn check(&self) -> Result<()> {
        terminal::check_output(self.0.borrow_mut().stdout_error.take().map_or(Ok(()), Err))
    }

    /// Whether a line of ours would not land in the middle of one of the program's.
    pub fn is_between_lines(&self) -> bool {
        let State { is_shared, is_within_line, .. } = *self.0.borrow();
        !(is_within_line[1] || is_within_line[0] && is_shared)
    }

    /// Shows it on the terminal until anything else is written there.
    pub fn show_status_line(&self, line: &str) {
        self.0.borrow_mut().has_status_line = true;
        to_stderr(format!("\r{line}\x1b[K").as_bytes());
    }

    /// Call before a message of Hindsight's own.
    pub fn make_way(&self) {
        if !self.is_between_lines() {
            to_stderr(b"\n");
        }
        let state = &mut *self.0.borrow_mut();
        state.erase_status_line();
        state.is_within_line = [state.is_within_line[0] && !state.is_shared, false];
    }
}

impl State {
    fn erase_status_line(&mut self) {
        if std::mem::take(&mut self.has_status_line) {
            to_stderr(b"\r\x1b[K");
        }
    }
}

fn to_stderr(bytes: &[u8]) {
    let _ = Unbuffered(io::stderr()).write_all(bytes);
}

impl Prefixes {
    fn text(
        self,
        Provenance { unix_nanos, origin }: Provenance,
        label: Option<String>,
    ) -> Option<String> {
        let time = self.timestamps.then(|| format!("[{}] ", text::time(unix_nanos)));
        let origin =
            origin.filter(|_| self.origins).map(|(pid, moment)| format!("[{pid} {moment}] "));
        time.into_iter().chain(origin).chain(label).reduce(|first, next| first + &next)
    }
}

/// All have one width.
fn label(story: &Story, node: u8) -> String {
    let width = story.nodes.iter().map(String::len).max().unwrap_or(0).min(63);
    format!("{:width$} | ", printable(story.name(node)))
}

fn stamp(bytes: &[u8], prefix: &str, is_within_line: bool) -> Vec<u8> {
    let mut stamped = Vec::new();
    for (index, line) in bytes.split_inclusive(|&byte| byte == b'\n').enumerate() {
        if index > 0 || !is_within_line {
            stamped.extend(prefix.as_bytes());
        }
        stamped.extend(line);
    }
    stamped
}
