//! The least that a recording costs.

use anyhow::Result;

use crate::bench::{Bench, Job, NATIVE};
use crate::results::{Figure, Table};
use crate::samples::median;

const TARGET_MS: f64 = 30.0;

pub fn measure(bench: &Bench) -> Result<()> {
    let job = Job::new(&["true"]);
    let samples = bench.take_turns(&bench.places(), |place| Ok(bench.run(place, &job)?.seconds))?;
    let milliseconds = |place| median(&samples.of(place)) * 1e3;
    for &platform in &bench.platforms {
        let figure = Figure::new(
            Table::Footprint,
            "record -- true",
            platform,
            milliseconds(platform),
            " ms",
        );
        let detail = format!("{:.1} ms natively", milliseconds(NATIVE));
        bench.results.add(figure.at_most(TARGET_MS).detail(detail))?;
    }
    Ok(())
}
