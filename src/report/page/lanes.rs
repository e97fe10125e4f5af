//! The page's timeline: a bar for each thread, from its first event to its last.

use std::collections::BTreeMap;

use hindsight_analysis::report::Scene;
use hindsight_replay_log::{Effect, Recording};
use hindsight_vmm::{Moment, Pid};

use super::text;
use crate::text::{shell_word, words};

/// Beyond these, only threads with marks are drawn.
const MOST_LANES: usize = 300;

/// A failure or a crash, with the id and the title of its card.
pub struct Mark<'a> {
    pub scene: &'a Scene,
    pub id: String,
    pub title: String,
}

struct Lane {
    pid: Pid,
    tid: Pid,
    name: String,
    first: u64,
    last: u64,
}

/// They cover as much of the log as can be read.
fn lanes(recording: &Recording) -> Vec<Lane> {
    let (mut lanes, mut by_thread, mut commands) =
        (Vec::<Lane>::new(), BTreeMap::new(), BTreeMap::<Pid, String>::new());
    for (number, event) in (0..).zip(recording.events().into_iter().flatten().map_while(Result::ok))
    {
        for effect in &event.effects {
            match *effect {
                Effect::StartProcess { pid, parent } => {
                    let command = commands.get(&parent).cloned().unwrap_or_default();
                    commands.insert(pid, command);
                }
                Effect::Exec { pid, ref arguments, .. } => drop(commands.insert(
                    pid,
                    words(arguments).take(32).map(shell_word).collect::<Vec<_>>().join(" "),
                )),
                Effect::CreateThread { thread, pid, tid, .. } => {
                    // An exec goes on in the same lane.
                    let same = by_thread
                        .get(&event.thread)
                        .copied()
                        .filter(|&it: &usize| lanes[it].tid == tid);
                    by_thread.insert(thread, same.unwrap_or(lanes.len()));
                    lanes.extend(same.is_none().then(|| Lane {
                        pid,
                        tid,
                        name: String::new(),
                        first: number,
                        last: number,
                    }));
                }
                Effect::NameThread { thread, ref name } => by_thread
                    .get(&thread)
                    .into_iter()
                    .for_each(|&it| lanes[it].name = String::from_utf8_lossy(name).into_owned()),
                Effect::EndThread { thread } => {
                    by_thread.get(&thread).into_iter().for_each(|&it| lanes[it].last = number)
                }
                _ => {}
            }
        }
        by_thread.get(&event.thread).into_iter().for_each(|&it| lanes[it].last = number);
    }
    let mut order = BTreeMap::new();
    for (index, lane) in lanes.iter_mut().enumerate() {
        order.entry(lane.pid).or_insert(index);
        if let Some(command) = commands.remove(&lane.pid).filter(|it| !it.is_empty()) {
            lane.name = command;
        }
    }
    lanes.sort_by_key(|lane| order[&lane.pid]);
    lanes
}

pub fn to_html(recording: &Recording, marks: &[Mark<'_>]) -> String {
    let lanes = lanes(recording);
    let events = lanes.iter().map(|lane| lane.last).max().unwrap_or(0) + 1;
    let share = |event: u64| format!("{:.2}%", 100.0 * event as f64 / events as f64);
    let (mut html, mut left_out) = (String::new(), 0);
    for (index, Lane { pid, tid, name, first, last }) in lanes.iter().enumerate() {
        let own = marks.iter().filter(|mark| mark.scene.tid == tid.0).filter_map(|mark| {
            let event = Moment::parse(&mark.scene.moment)?.event;
            let title = text(&mark.title);
            (*first..=*last).contains(&event).then(|| {
                format!(
                    r##"<a href="#{}" title="{title}" aria-label="{title}" style="left:{}"></a>"##,
                    mark.id,
                    share(event)
                )
            })
        });
        let own: String = own.collect();
        if index >= MOST_LANES && own.is_empty() {
            left_out += 1;
            continue;
        }
        let (class, name, left, width) = (
            if pid == tid { "process" } else { "thread" },
            text(name),
            share(*first),
            share(last - first + 1),
        );
        html += &format!(
            r#"<div class="{class}" title="{name}"><b>{tid}</b> {name}</div><div class="track {class}"><i style="left:{left};width:{width}"></i>{own}</div>"#
        );
    }
    let more = if left_out > 0 {
        format!(" {left_out} more threads are not drawn.")
    } else {
        String::new()
    };
    format!(
        r#"<h2>Processes and threads</h2><div class="lanes">{html}</div><p class="note">From left to right are the recording's {events} events.{more}</p>"#
    )
}
