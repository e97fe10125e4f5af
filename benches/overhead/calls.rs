//! The rows for work that is mostly system calls, each on all cores and on one.

use anyhow::Result;

use crate::bench::Bench;
use crate::child::is_installed;
use crate::comparison::Comparison;
use crate::workload::Workload;
use crate::{loops, servers, trees};

pub struct Row {
    /// As `--program` takes it.
    pub name: &'static str,
    pub title: &'static str,
    target: f64,
    prepare: Prepare,
}

type Prepare = fn(&Bench) -> Result<Workload>;

const fn row(name: &'static str, title: &'static str, target: f64, prepare: Prepare) -> Row {
    Row { name, title, target, prepare }
}

pub static COMMANDS: [Row; 9] = [
    row("python-clock", "Python reading the clock", 2.0, loops::python_clock),
    row("perl-clock", "Perl reading the clock", 2.0, loops::perl_clock),
    row("dd", "dd bs=1", 1.5, loops::dd),
    row("transactions", "sqlite3, small transactions", 1.5, loops::transactions),
    row("find", "find", 1.5, trees::find),
    row("cp", "cp -r", 1.5, trees::copy),
    row("git", "git status", 1.5, trees::git_status),
    row("pipe", "a big file through a pipe", 2.5, loops::pipe),
    row("scan", "a big file through a shared mapping", 3.0, loops::scan),
];

pub static SERVERS: [Row; 3] = [
    row("redis", "redis under redis-benchmark", 1.3, servers::redis),
    row("nginx", "nginx under ab", 1.3, servers::nginx),
    row("apache", "Apache under ab", 1.3, servers::apache),
];

pub fn measure(bench: &Bench, rows: &[Row]) -> Result<()> {
    for row in rows.iter().filter(|row| bench.options.is_chosen(row.name)) {
        // `make bench` cannot install nginx without starting a public server.
        if row.name == "nginx" && !is_installed(row.title, &["nginx"]) {
            continue;
        }
        bench.attempt(row.name, || {
            let workload = (row.prepare)(bench)?;
            for &cores in &bench.options.cores {
                let comparison = Comparison::of_calls(bench, row.title, row.target, cores);
                bench.attempt(&cores.column(row.name), || {
                    comparison.measure(bench, &workload).map(drop)
                });
            }
            Ok(())
        });
    }
    Ok(())
}
