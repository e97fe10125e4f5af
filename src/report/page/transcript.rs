//! The program's output, kept for the page.

use hindsight_replay_log::Story;
use hindsight_vmm::{Moment, Pid, Stream};
use serde_json::{Value, json};

use crate::text::printable;

/// A browser holds the page's text in memory several times over.
const MOST_BYTES: usize = 1 << 27;
const MOST_LINES: usize = 1 << 22;

#[derive(Default)]
pub struct Transcript {
    lines: Vec<Line>,
    /// For stdout and stderr, the line that has not ended.
    open: [Option<usize>; 2],
    bytes: usize,
    left_out: u64,
}

struct Line {
    /// `None` for a line of ours.
    stream: Option<Stream>,
    origin: (Pid, Moment),
    bytes: Vec<u8>,
}

impl Transcript {
    pub fn add(&mut self, stream: Stream, origin: (Pid, Moment), bytes: &[u8]) {
        if self.bytes >= MOST_BYTES || self.lines.len() >= MOST_LINES {
            self.left_out += bytes.len() as u64;
            return;
        }
        self.bytes += bytes.len();
        let open = &mut self.open[usize::from(stream == Stream::Stderr)];
        for part in bytes.split_inclusive(|&byte| byte == b'\n') {
            let index =
                open.filter(|&it| self.lines[it].origin.0 == origin.0).unwrap_or_else(|| {
                    self.lines.push(Line { stream: Some(stream), origin, bytes: Vec::new() });
                    self.lines.len() - 1
                });
            self.lines[index].bytes.extend(part.strip_suffix(b"\n").unwrap_or(part));
            *open = (!part.ends_with(b"\n")).then_some(index);
        }
    }

    pub fn add_remark(&mut self, origin: (Pid, Moment), text: &str) {
        let line = Line { stream: None, origin, bytes: printable(text).into() };
        self.lines.extend((self.lines.len() < MOST_LINES).then_some(line));
    }

    /// Each of the `calls` is a line of its own: how many lines start in it, its descriptor or 0, its process, its moment and its node.
    pub(super) fn to_json(&self, story: Option<&Story>) -> Value {
        let (mut text, mut calls) = (String::new(), String::new());
        for lines in self.lines.chunk_by(|a, b| (a.stream, a.origin) == (b.stream, b.origin)) {
            let descriptor = lines[0].stream.map_or(0, |it| 1 + u8::from(it == Stream::Stderr));
            let (pid, moment) = lines[0].origin;
            let node = story.map_or(0, |it| it.node_of(pid));
            calls += &format!("{} {descriptor} {pid} {moment} {node}\n", lines.len());
            lines
                .iter()
                .for_each(|line| text.extend([&String::from_utf8_lossy(&line.bytes), "\n"]));
        }
        let nodes = Vec::from_iter(
            story.filter(|it| it.has_nodes()).iter().flat_map(|it| &it.nodes).map(printable),
        );
        json!({ "nodes": nodes, "text": text, "calls": calls, "leftOut": self.left_out })
    }
}
