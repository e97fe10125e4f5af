//! The faults of a finished run, each with its moment in the recording.

use std::path::Path;

use anyhow::Result;
use hindsight_kernel::{Heartbeat, Injected};
use hindsight_replay_log::{Cause, Recording};
use hindsight_vmm::Moment;
use serde_json::{Value, json};

pub struct Faults(Vec<(Injected, Moment)>);

impl Faults {
    /// A fault's moment is that of the system call at which it happened.
    pub fn locate(faults: &[Injected], recording: &Path) -> Result<Self> {
        let (mut left, mut located, mut calls) = (faults.iter().peekable(), Vec::new(), 0);
        for (number, event) in (0u64..).zip(Recording::open(recording)?.events()?) {
            if left.peek().is_none() {
                break;
            }
            let event = event?;
            Heartbeat::beat();
            if let (Cause::Syscall { .. }, Some(moment)) = (event.cause, event.moment(number)) {
                located.extend(
                    left.next_if(|it| it.system_call == calls).map(|it| (it.clone(), moment)),
                );
                calls += 1;
            }
        }
        Ok(Self(located))
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(|(Injected { decision, node, tid, time, description, .. }, moment)| {
            let seconds = time.as_secs_f64();
            format!(
                "  {decision} at {moment} ({seconds:.6} s, {node}, thread {tid}): {description}"
            )
        })
    }

    pub fn json(&self) -> Value {
        let describe = |(fault, moment): &(Injected, Moment)| {
            json!({
                "kind": fault.fault.name(),
                "decision": fault.decision.to_string(),
                "moment": moment.to_string(),
                "seconds": fault.time.as_secs_f64(),
                "node": fault.node,
                "pid": fault.pid.0,
                "tid": fault.tid.0,
                "description": fault.description,
            })
        };
        self.0.iter().map(describe).collect()
    }
}
