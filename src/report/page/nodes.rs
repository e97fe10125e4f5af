//! The page's view of a simulated run: a lane for each node, with its faults and its messages.

use hindsight_replay_log::{Message, Story};

use super::text;
use crate::story::{describe_fault, seconds};
use crate::text::quoted;

/// As in the style sheet.
const LANE_HEIGHT: usize = 48;
const AXIS_HEIGHT: usize = 16;
const TIME_LABELS: u64 = 10;

struct Chart<'a> {
    story: &'a Story,
    duration: u64,
}

fn y(node: u8) -> usize {
    usize::from(node) * LANE_HEIGHT + LANE_HEIGHT / 2
}

impl Chart<'_> {
    fn x(&self, time: u64) -> String {
        format!("{:.5}%", 100.0 * time.min(self.duration) as f64 / self.duration as f64)
    }

    /// One that is lost ends halfway.
    fn message(&self, &Message { from, to, sent, arrival, len, ref start }: &Message) -> String {
        let (class, fate, end) = match arrival {
            Some(_) => ("", "", y(to)),
            None => (r#" class="lost""#, ", lost", y(from).midpoint(y(to))),
        };
        let (names, time) = ([from, to].map(|it| self.story.name(it)).join(" to "), seconds(sent));
        let title = text(&format!("{time:.6} s, {names}, {len} bytes{fate}: {}", quoted(start)));
        let (x1, y1, x2) = (self.x(sent), y(from), self.x(arrival.unwrap_or(sent)));
        format!(
            r#"<line{class} x1="{x1}" y1="{y1}" x2="{x2}" y2="{end}"><title>{title}</title></line>"#
        )
    }

    fn faults(&self) -> impl Iterator<Item = String> {
        self.story.faults.iter().map(|placed @ (fault, _)| {
            let (title, x, y) = (text(&describe_fault(self.story, placed)), self.x(fault.time), y(fault.node));
            let (top, width) = (y - 8, self.x(fault.duration));
            format!(
                r#"<g><title>{title}</title><rect x="{x}" y="{top}" width="{width}" height="16"/><circle cx="{x}" cy="{y}" r="5"/></g>"#
            )
        })
    }
}

pub fn to_html(story: &Story) -> String {
    let last = story.faults.last().map(|it| it.0.time);
    let chart = Chart { story, duration: story.duration.or(last).unwrap_or(0).max(1) };
    let nodes = || (0..=u8::MAX).take(story.nodes.len());
    let names: String = nodes().map(|it| format!("<b>{}</b>", text(story.name(it)))).collect();
    let height = nodes().count() * LANE_HEIGHT + AXIS_HEIGHT;
    let lanes =
        nodes().map(|it| format!(r#"<line class="lane" x2="100%" y1="{0}" y2="{0}"/>"#, y(it)));
    let times = (0..TIME_LABELS).map(|it| chart.duration / TIME_LABELS * it);
    let times = times.map(|it| {
        format!(r#"<text x="{}" y="{}">{:.3} s</text>"#, chart.x(it), height - 4, seconds(it))
    });
    let messages = story.messages.iter().map(|it| chart.message(it));
    let shapes: String = lanes.chain(times).chain(messages).chain(chart.faults()).collect();
    let earlier = (story.earlier_messages != 0)
        .then(|| format!(" The first {} are not drawn.", story.earlier_messages));
    let (seed, faults, earlier) = (story.seed, story.faults.len(), earlier.unwrap_or_default());
    let messages = story.earlier_messages.saturating_add(story.messages.len() as u64);
    format!(
        r#"<h2>Nodes</h2><div class="nodes"><div>{names}</div><div id="traffic"><svg height="{height}" role="img" aria-label="The nodes' faults and messages">{shapes}</svg></div></div>
<p class="note"><label>Zoom <input id="zoom" type="range" max="12" value="0"></label> Seed {seed}. Faults, in red: {faults}. Messages: {messages}.{earlier} Point at one to read it.</p>"#
    )
}
