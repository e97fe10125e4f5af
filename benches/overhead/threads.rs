//! Whether a recorded thread takes longer to wake when many others wait.

use anyhow::{Context, Result, ensure};

use crate::bench::{Bench, Job, NATIVE, PROCESS};
use crate::comparison::REPLAY_TARGET;
use crate::cores::Cores;
use crate::inputs;
use crate::results::{Figure, Table};
use crate::samples::median;
use crate::series::Series;
use crate::workload::{Run, Workload};

pub const NAME: &str = "threads";
pub const TITLE: &str = "round trips beside blocked threads";

const BLOCKED: u32 = 2_000;
const MILLISECONDS: u32 = 600;
/// The same as with none, to within what the benchmark can tell apart.
const TARGET: f64 = 1.1;

pub fn measure(bench: &Bench) -> Result<()> {
    inputs::write_program(bench, "round_trip.c", &[])?;
    bench
        .run(NATIVE, &Job::new(&["gcc", "-O2", "-pthread", "-o", "round_trip", "round_trip.c"]))?;
    for &cores in &bench.options.cores {
        bench.attempt(&cores.column(NAME), || cores.pin(|| compare(bench, cores)));
    }
    Ok(())
}

fn compare(bench: &Bench, cores: Cores) -> Result<()> {
    let blocked = bench.size(BLOCKED);
    let program = inputs::word(&bench.path("round_trip"))?;
    let workloads = [0, blocked].map(|blocked| round_trips(bench, &program, blocked));
    let platforms = bench.call_platforms();
    let mut alone = Series::start(bench, &workloads[0], false)?;
    let mut beside = Series::start(bench, &workloads[1], platforms.contains(&PROCESS))?;
    let sides = Vec::from_iter(platforms.iter().flat_map(|&at| [(at, 0), (at, blocked)]));
    let samples = bench.take_turns(&sides, |(platform, blocked)| {
        let seconds = if blocked == 0 { alone.run(platform) } else { beside.run(platform) }?;
        ensure!(seconds.is_finite(), "{platform}: it ran past the deadline with {blocked} threads");
        Ok(seconds * 1e6)
    })?;
    for &platform in platforms {
        let column = cores.column(platform);
        let [base, times] = [0, blocked].map(|blocked| samples.of((platform, blocked)));
        for (name, times) in
            [("alone", &base), (&format!("beside {blocked} blocked threads"), &times)]
        {
            let name = format!("round trip {name}");
            bench.results.add(Figure::new(Table::Threads, &name, &column, median(times), " µs"))?;
        }
        let name = "beside them, against alone";
        let figure = Figure::ratio(Table::Threads, name, &column, &times, &base);
        bench.results.add(figure.at_most(TARGET).detail(String::new()))?;
    }
    beside.report_replays(TITLE, cores, REPLAY_TARGET)
}

/// A run's time is that of one round trip, by the program's own clock.
fn round_trips<'a>(bench: &'a Bench, program: &str, blocked: u32) -> Workload<'a> {
    let milliseconds = bench.size(MILLISECONDS).to_string();
    let job = Job::new(&[program, &blocked.to_string(), &milliseconds]);
    Workload::new(move |place, deadline| {
        let run = Run::of(bench, place, &job, deadline)?;
        let seconds = str::from_utf8(&run.outcome)?.trim().parse().context("it printed no time")?;
        Ok(Run { seconds, outcome: Vec::new(), ..run })
    })
}
