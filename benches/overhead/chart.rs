//! Turns the saved figures into the chart and the tables of docs/performance.md.

use std::fs;

use anyhow::{Result, ensure};

use crate::bench::{Bench, checkout};
use crate::calls::{COMMANDS, SERVERS};
use crate::grid::Grid;
use crate::programs::{CPU_BOUND, JITS};
use crate::results::Table;
use crate::{compute, make, parallel, short, svg, threads};

const DRAWN: [(Table, &str); 2] = [
    (Table::Recording, "Recording, against native"),
    (Table::Calls, "Recording system calls, against native"),
];

const NOT_DRAWN: [(Table, &str); 8] = [
    (Table::Trees, "Recording processes side by side, against native"),
    (Table::TreeReplay, "Replay on every core, against one"),
    (Table::Threads, "Two threads and a pipe, recorded"),
    (Table::Replay, "Replay, against recording on process"),
    (Table::Assertions, "Assertions"),
    (Table::Vmware, "Apache under ab"),
    (Table::Footprint, "Footprint"),
    (Table::Peers, "Peers, against native"),
];

pub fn publish(bench: &Bench) -> Result<()> {
    let (drawn, not_drawn) = (grids(bench, &DRAWN), grids(bench, &NOT_DRAWN));
    ensure!(!drawn.is_empty(), "{} has no figures to draw", bench.results.path.display());
    let path = match bench.options.quick {
        true => bench.results.path.with_extension("svg"),
        false => checkout("docs/performance.svg"),
    };
    fs::write(&path, svg::draw(&drawn))?;
    eprintln!("wrote {}", path.display());
    for (title, grid) in drawn.iter().chain(&not_drawn) {
        println!("{}", grid.markdown(title)?);
    }
    Ok(())
}

/// Leaves out the tables that have no figures.
fn grids<'a>(bench: &Bench, tables: &[(Table, &'a str)]) -> Vec<(&'a str, Grid)> {
    let order = row_order();
    let grid = |table| Grid::new(bench.results.table(table), &order);
    let grids = tables.iter().map(|&(table, title)| (title, grid(table)));
    grids.filter(|(_, grid)| !grid.rows.is_empty()).collect()
}

/// Single rows can be measured in any order.
fn row_order() -> Vec<&'static str> {
    let mut order = Vec::from_iter(CPU_BOUND.iter().map(|program| program.name));
    order.push(compute::MEAN);
    order.extend(JITS.iter().map(|program| program.name));
    order.extend(short::ROWS.iter().map(|row| row.title));
    order.extend(parallel::SIDE_BY_SIDE.iter().map(|row| row.title));
    order.extend([make::TITLE, parallel::SHELL_TITLE, parallel::FORK_TITLE]);
    order.extend(COMMANDS.iter().chain(&SERVERS).map(|row| row.title));
    order.push(threads::TITLE);
    order
}
