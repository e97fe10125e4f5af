//! The facts of a simulated run, gathered from its log.

use std::collections::BTreeMap;

use crate::{Effect, Event, Fact, FileHash, InjectedFault, LeftFile, Message, Moment, Pid};

#[derive(Clone, Default)]
pub struct Story {
    pub seed: u64,
    /// The first runs the user's program.
    pub nodes: Vec<String>,
    /// The kinds of fault that were allowed.
    pub allowed: Vec<String>,
    /// Each with the moment of the system call at which it happened.
    pub faults: Vec<(InjectedFault, Moment)>,
    /// In nanoseconds. `None` if the recording is incomplete.
    pub duration: Option<u64>,
    pub messages: Vec<Message>,
    /// How many messages came before those.
    pub earlier_messages: u64,
    /// The stored file that holds what the guests have written, and where each file lies in it.
    pub files: Option<(FileHash, Vec<LeftFile>)>,
    /// The processes that are not on the first node.
    members: BTreeMap<Pid, u8>,
}

impl Story {
    /// Whether there are any besides the first.
    pub fn has_nodes(&self) -> bool {
        self.nodes.len() > 1
    }

    pub fn name(&self, node: u8) -> &str {
        self.nodes.get(usize::from(node)).map_or("?", String::as_str)
    }

    pub fn node_of(&self, pid: Pid) -> u8 {
        self.members.get(&pid).copied().unwrap_or(0)
    }

    /// `effect` is one of `event`, which has this number.
    pub(super) fn add(story: &mut Option<Self>, effect: &Effect, event: &Event, number: u64) {
        match (effect, story) {
            (&Effect::StartProcess { pid, parent }, Some(story)) => {
                story.members.extend(story.members.get(&parent).map(|&node| (pid, node)));
            }
            (Effect::Simulated(fact), story) => {
                let moment = event.moment(number).unwrap_or(Moment::after(0));
                story.get_or_insert_default().add_fact(Fact::clone(fact), moment);
            }
            _ => {}
        }
    }

    fn add_fact(&mut self, fact: Fact, moment: Moment) {
        match fact {
            Fact::Start { seed, nodes, faults } => {
                (self.seed, self.nodes, self.allowed) = (seed, nodes, faults);
            }
            Fact::Boot { pid, node } => drop(self.members.insert(pid, node)),
            Fact::Fault(fault) => self.faults.push((fault, moment)),
            Fact::End { time, earlier, messages } => {
                (self.duration, self.earlier_messages) = (Some(time), earlier);
                self.messages = messages;
            }
            Fact::Files { hash, files, .. } => self.files = Some((hash, files)),
        }
    }
}
