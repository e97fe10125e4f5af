//! Large programs that do little, so that their code runs once and their files must be stored.

use std::fs;
use std::path::Path;

use anyhow::Result;

use crate::bench::{Bench, Job};
use crate::comparison::Comparison;
use crate::inputs::word;
use crate::workload::{Run, Workload};

pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    words: &'static [&'static str],
    target: f64,
}

pub static ROWS: [Row; 3] = [
    Row {
        name: "imports",
        title: "python3 importing asyncio and unittest",
        words: &["python3", "-c", "import asyncio, unittest"],
        target: 2.0,
    },
    Row { name: "node-e", title: "node -e 1", words: &["node", "-e", "1"], target: 2.5 },
    Row { name: "rustc", title: "rustc on one line", words: &["rustc", "line.rs"], target: 3.0 },
];

pub fn measure(bench: &Bench) -> Result<()> {
    fs::write(bench.path("line.rs"), "fn main() {}\n")?;
    // The toolchain's own, and not rustup's proxy.
    let rustc = word(&Path::new(env!("CARGO")).with_file_name("rustc"))?;
    for row in ROWS.iter().filter(|row| bench.options.is_chosen(row.name)) {
        let words = row.words.iter().map(|&it| if it == "rustc" { &rustc } else { it });
        let job = Job::new(&Vec::from_iter(words));
        let workload = Workload::new(|place, deadline| Run::of(bench, place, &job, deadline));
        let comparison = Comparison::of_computing(bench, row.title, row.target);
        bench.attempt(row.name, || comparison.measure(bench, &workload).map(drop));
    }
    Ok(())
}
