//! Replay of a program that only waits, against its recording.

use anyhow::Result;

use crate::bench::{Bench, Job, PROCESS};
use crate::cores::Cores;
use crate::series::Series;
use crate::workload::{Run, Workload};

const TARGET: f64 = 0.1;
const MILLISECONDS: u32 = 1000;

pub fn measure(bench: &Bench) -> Result<()> {
    if bench.options.no_replay {
        return Ok(());
    }
    let seconds = (f64::from(bench.size(MILLISECONDS)) / 1e3).to_string();
    let job = Job::new(&["sleep", &seconds]);
    let workload = Workload::new(|place, deadline| Run::of(bench, place, &job, deadline));
    let mut series = Series::start(bench, &workload, true)?;
    bench.take_turns(&[PROCESS], |platform| series.run(platform))?;
    series.report_replays(&format!("sleep {seconds}"), Cores::All, TARGET)
}
