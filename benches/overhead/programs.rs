//! The programs that only compute, and their inputs.

use std::fs;

use anyhow::{Context, Result};

use crate::bench::{Bench, Job, NATIVE};
use crate::inputs::{text, write_program};

/// The files that a program's words may name are in the scratch directory.
pub struct Program {
    pub name: &'static str,
    /// Separated by spaces. `N` stands for the size.
    line: &'static str,
    input: Input,
    size: u32,
}

enum Input {
    /// The file `text`, of as many KiB as the size.
    Text,
    /// A file of `programs/`.
    Script(&'static str),
    /// The same, compiled beforehand.
    Java(&'static str),
}

use Input::{Java, Script, Text};

const fn program(name: &'static str, line: &'static str, input: Input, size: u32) -> Program {
    Program { name, line, input, size }
}

pub static CPU_BOUND: [Program; 10] = [
    program("gzip", "gzip -6nc text", Text, 30_000),
    program("xz", "xz -6c -T1 text", Text, 2_500),
    program("bzip2", "bzip2 -9c text", Text, 20_000),
    program("zstd", "zstd -12c --single-thread text", Text, 15_000),
    program("sort", "sort -f --parallel=1 -S256M text", Text, 80_000),
    program("sqlite3", "sqlite3 -bail -init work.sql :memory: .quit", Script("work.sql"), 700_000),
    program("python3", "python3 work.py N", Script("work.py"), 330),
    program("perl", "perl work.pl N", Script("work.pl"), 330),
    program("lua", "lua5.4 work.lua N", Script("work.lua"), 400),
    program("g++", "g++ -O2 -S -o - work.cpp", Script("work.cpp"), 1),
];

pub static JITS: [Program; 3] = [
    program("node", "node work.js N", Script("work.js"), 400),
    program("java", "java Work N", Java("Work.java"), 1_000),
    program("luajit", "luajit work.lua N", Script("work.lua"), 500),
];

pub fn named(name: &str) -> Result<&'static Program> {
    CPU_BOUND.iter().chain(&JITS).find(|program| program.name == name).context("no such program")
}

impl Program {
    /// Writes the input.
    pub fn job(&self, bench: &Bench) -> Result<Job> {
        let size = bench.size(self.size);
        let number = size.to_string();
        match self.input {
            Text => fs::write(bench.path("text"), text(size as usize * 1024))?,
            Script(name) | Java(name) => write_program(bench, name, &[("size", &number)])?,
        }
        if let Java(name) = self.input {
            bench.run(NATIVE, &Job::new(&["javac", name]))?;
        }
        let words = self.line.split(' ').map(|word| if word == "N" { &number } else { word });
        Ok(Job::new(&Vec::from_iter(words)))
    }
}
