//! The faults of a simulated run, as text and as JSON.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use hindsight_replay_log::{InjectedFault, Moment, Recording, Story};
use serde_json::{Value, json};

pub fn read(recording: &Path) -> Result<Story> {
    Recording::open(recording)?.story()?.context("the recording is not of a simulated run")
}

pub fn seconds(nanos: u64) -> f64 {
    Duration::from_nanos(nanos).as_secs_f64()
}

pub fn describe_fault(story: &Story, (fault, moment): &(InjectedFault, Moment)) -> String {
    let InjectedFault { decision, node, tid, time, description, .. } = fault;
    let (seconds, node) = (seconds(*time), story.name(*node));
    format!("{decision} at {moment} ({seconds:.6} s, {node}, thread {tid}): {description}")
}

pub fn fault_lines(story: &Story) -> impl Iterator<Item = String> {
    story.faults.iter().map(|fault| format!("  {}", describe_fault(story, fault)))
}

pub fn faults_json(story: &Story) -> Value {
    let describe = |(fault, moment): &(InjectedFault, Moment)| {
        json!({
            "kind": fault.kind,
            "decision": fault.decision,
            "moment": moment.to_string(),
            "seconds": seconds(fault.time),
            "node": story.name(fault.node),
            "pid": fault.pid.0,
            "tid": fault.tid.0,
            "description": fault.description,
        })
    };
    story.faults.iter().map(describe).collect()
}
