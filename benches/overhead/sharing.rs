//! Whether shared memory that no outsider can write records as fast as private memory.

use anyhow::Result;

use crate::bench::{Bench, Job, NATIVE, PROCESS};
use crate::inputs;
use crate::results::{Figure, Table};

const UPDATES: u32 = 200_000_000;
const STARTS: u32 = 300;
/// The same, to within what the benchmark can tell apart.
const TARGET: f64 = 1.1;

pub fn measure(bench: &Bench) -> Result<()> {
    inputs::write_program(bench, "sharing.c", &[])?;
    bench.run(NATIVE, &Job::new(&["gcc", "-O2", "-o", "sharing", "sharing.c"]))?;
    let updates = format!("./sharing anonymous $0 {}", bench.size(UPDATES));
    let starts = format!("for i in $(seq {}); do ./sharing cache $0; done", bench.size(STARTS));
    for (name, script) in [
        ("anonymous memory that guests share, against private", updates),
        ("a start with glibc's shared mapping, against private", starts),
    ] {
        let samples = bench.take_turns(&["shared", "private"], |how| {
            Ok(bench.run(PROCESS, &Job::new(&["sh", "-ec", &script, how]))?.seconds)
        })?;
        let (shared, private) = (samples.of("shared"), samples.of("private"));
        let figure = Figure::ratio(Table::Footprint, name, PROCESS, &shared, &private);
        bench.results.add(figure.at_most(TARGET))?;
    }
    Ok(())
}
