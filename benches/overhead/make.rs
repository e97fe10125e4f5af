//! Recording a parallel build, which is mostly starting processes.

use std::fmt::Write;
use std::fs;

use anyhow::Result;

use crate::bench::{Bench, Job, NATIVE};
use crate::comparison::Comparison;
use crate::workload::{Run, Workload};
use crate::{cores, parallel};

pub const NAME: &str = "make";
pub const TITLE: &str = "make -j";

const TARGET: f64 = 1.5;
const KERNEL_TARGET: f64 = 5.0;
const SOURCES: u32 = 40;

const MAKEFILE: &str = "\
CC = gcc
CFLAGS = -O2
OBJECTS = $(patsubst %.c,%.o,$(sort $(wildcard *.c)))
program: $(OBJECTS)
\t$(CC) $^ -o $@
clean:
\trm -f program $(OBJECTS)
";

pub fn measure(bench: &Bench) -> Result<()> {
    write_project(bench, bench.size(SOURCES).max(2))?;
    let job = Job::new(&["make", "-s", "-C", "project", "-j", &cores::available()?.to_string()]);
    let workload = Workload::new(|place, deadline| {
        bench.run(NATIVE, &Job::new(&["make", "-C", "project", "clean"]))?;
        let run = Run::of(bench, place, &job, deadline)?;
        Ok(Run { outcome: fs::read(bench.path("project/program"))?, ..run })
    });
    Comparison::of_computing(bench, TITLE, TARGET).measure(bench, &workload)?;
    parallel::weigh_kernel(
        bench,
        "the kernel's thread, of a build's CPU time",
        &workload,
        KERNEL_TARGET,
    )?;
    parallel::compare_replays(bench, TITLE, &workload)
}

/// The last file has `main`, which calls all the others.
fn write_project(bench: &Bench, count: u32) -> Result<()> {
    let folder = bench.path("project");
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("Makefile"), MAKEFILE)?;
    let mut main = String::from("int main(int argc, char **argv) {\n");
    for number in 1..count {
        let source = include_str!("programs/unit.c").replace("NUMBER", &number.to_string());
        fs::write(folder.join(format!("unit{number}.c")), source.replace("UNIT", &unit(number)))?;
        writeln!(main, "    void {0}(const char *);\n    {0}(argv[argc - 1]);", unit(number))?;
    }
    Ok(fs::write(folder.join("main.c"), main + "}\n")?)
}

fn unit(number: u32) -> String {
    format!("unit{number}")
}
