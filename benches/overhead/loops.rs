//! Workloads that make a few kinds of system call over and over.

use std::fmt::Write;
use std::fs::{self, File};
use std::io::{self, Read};

use anyhow::{Result, ensure};

use crate::bench::{Bench, Job, NATIVE};
use crate::inputs;
use crate::results::TIMES;
use crate::workload::{Footprint, Run, Workload};

const CLOCK_READS: u32 = 6_000_000;
const CLOCK_BYTES_TARGET: f64 = 5.0;
const DD_BYTES: u32 = 400_000;
const TRANSACTIONS: u32 = 6_000;
const BIG_FILE_MIB: u32 = 1_000;
const BIG_FILE_SIZE_TARGET: f64 = 1.1;

pub fn python_clock(bench: &Bench) -> Result<Workload<'_>> {
    clock(bench, "python3", "clock.py", "Python's log, a clock read")
}

pub fn perl_clock(bench: &Bench) -> Result<Workload<'_>> {
    clock(bench, "perl", "clock.pl", "Perl's log, a clock read")
}

fn clock<'a>(
    bench: &'a Bench,
    interpreter: &str,
    script: &str,
    name: &'static str,
) -> Result<Workload<'a>> {
    let reads = bench.size(CLOCK_READS);
    inputs::write_program(bench, script, &[])?;
    let job = Job::new(&[interpreter, script, &reads.to_string()]);
    Ok(Workload::printing(bench, job).with_footprint(Footprint {
        name,
        fields: &["log_bytes"],
        divisor: reads.into(),
        unit: " B",
        target: CLOCK_BYTES_TARGET,
    }))
}

pub fn dd(bench: &Bench) -> Result<Workload<'_>> {
    let text = inputs::text(bench.size(DD_BYTES) as usize);
    fs::write(bench.path("dd.in"), &text)?;
    let job = Job::new(&["dd", "if=dd.in", "of=dd.out", "bs=1", "status=none"]);
    Ok(Workload::new(move |place, deadline| {
        bench.remove("dd.out")?;
        let run = Run::of(bench, place, &job, deadline)?;
        ensure!(fs::read(bench.path("dd.out"))? == text, "{place}: the copy differs");
        Ok(run)
    }))
}

/// Each statement is a transaction. None waits for the disk, which would hide the recorder's cost.
pub fn transactions(bench: &Bench) -> Result<Workload<'_>> {
    let mut script = String::from("PRAGMA synchronous = OFF;\n");
    writeln!(script, "CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT);")?;
    for number in 0..bench.size(TRANSACTIONS) {
        writeln!(script, "INSERT INTO item(name) VALUES ('item {number}');")?;
    }
    writeln!(script, "SELECT count(*), sum(length(name)) FROM item;")?;
    fs::write(bench.path("transactions.sql"), script)?;
    let job = Job::new(&["sqlite3", "-bail", "items.db", ".read transactions.sql"]);
    Ok(Workload::new(move |place, deadline| {
        bench.remove("items.db")?;
        bench.remove("items.db-journal")?;
        Run::of(bench, place, &job, deadline)
    }))
}

pub fn pipe(bench: &Bench) -> Result<Workload<'_>> {
    let name = "recording of the piped file, against the file";
    with_big_file(bench, name, &["sh", "-c", r#"cat "$0" | wc -c"#])
}

pub fn scan(bench: &Bench) -> Result<Workload<'_>> {
    inputs::write_program(bench, "scan.c", &[])?;
    bench.run(NATIVE, &Job::new(&["gcc", "-O2", "-o", "scan", "scan.c"]))?;
    let name = "recording of the scanned file, against the file";
    with_big_file(bench, name, &[&inputs::word(&bench.path("scan"))?])
}

/// Its bytes are random, so that compression cannot hide a second copy of them in the log.
fn with_big_file<'a>(
    bench: &'a Bench,
    name: &'static str,
    command: &[&str],
) -> Result<Workload<'a>> {
    let mebibytes = bench.size(BIG_FILE_MIB);
    let folder = inputs::kept(&format!("random-{mebibytes}"), |folder| {
        let mut random = File::open("/dev/urandom")?.take(u64::from(mebibytes) << 20);
        io::copy(&mut random, &mut File::create(folder.join("file"))?)?;
        Ok(())
    })?;
    let job = Job::new(&[command, &[&format!("{folder}/file")]].concat());
    Ok(Workload::printing(bench, job).with_footprint(Footprint {
        name,
        fields: &["log_bytes", "file_bytes"],
        divisor: f64::from(mebibytes) * f64::from(1 << 20),
        unit: TIMES,
        target: BIG_FILE_SIZE_TARGET,
    }))
}
