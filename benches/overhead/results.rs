//! The figures. Each is printed and saved as soon as it is known, in place of an earlier one.

use std::cell::RefCell;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::samples::median;

pub const TIMES: &str = "×";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Table {
    Recording,
    Calls,
    Trees,
    TreeReplay,
    Threads,
    Replay,
    Assertions,
    Vmware,
    Footprint,
    Peers,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Figure {
    pub table: Table,
    pub name: String,
    /// A platform with its cores, a peer, or native.
    pub column: String,
    pub value: f64,
    /// Whether a run was stopped at its deadline, so that the true value is greater.
    pub is_lower_bound: bool,
    pub unit: String,
    /// The most that the value should be.
    pub target: Option<f64>,
    /// What the value came from.
    detail: String,
    measured: String,
}

impl Figure {
    pub fn new(table: Table, name: &str, column: &str, value: f64, unit: &str) -> Self {
        Self {
            table,
            name: name.to_owned(),
            column: column.to_owned(),
            value,
            is_lower_bound: false,
            unit: unit.to_owned(),
            target: None,
            detail: String::new(),
            measured: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        }
    }

    /// The median of the rounds' ratios, given the seconds of each round.
    pub fn ratio(table: Table, name: &str, column: &str, times: &[f64], base: &[f64]) -> Self {
        let mut ratios: Vec<f64> = times.iter().zip(base).map(|(time, base)| time / base).collect();
        ratios.sort_by(f64::total_cmp);
        let (least, most) = (ratios[0], ratios[ratios.len() - 1]);
        let (time, base) = (median(times), median(base));
        Self::new(table, name, column, median(&ratios), TIMES)
            .detail(format!("{time:.3} s against {base:.3} s; {least:.2} to {most:.2}"))
    }

    pub fn at_most(self, target: impl Into<Option<f64>>) -> Self {
        Self { target: target.into(), ..self }
    }

    pub fn over(self, value: f64) -> Self {
        Self { value, is_lower_bound: true, ..self }
    }

    pub fn detail(self, detail: String) -> Self {
        Self { detail, ..self }
    }

    pub fn is_missed(&self) -> bool {
        self.target.is_some_and(|target| self.is_lower_bound || self.value > target)
    }

    pub fn value_text(&self) -> String {
        if self.is_lower_bound {
            let scale = if self.value < 10.0 { 10.0 } else { 1.0 };
            return format!("over {}{}", (self.value * scale).floor() / scale, self.unit);
        }
        let decimals = if self.value < 10.0 { 2 } else { usize::from(self.value < 100.0) };
        format!("{:.decimals$}{}", self.value, self.unit)
    }

    pub fn target_text(&self) -> Option<String> {
        self.target.map(|target| format!("≤ {target}{}", self.unit))
    }
}

pub struct Results {
    pub path: PathBuf,
    figures: RefCell<Vec<Figure>>,
}

impl Results {
    pub fn open(quick: bool) -> Result<Self> {
        let folder = Path::new(env!("CARGO_TARGET_TMPDIR"));
        fs::create_dir_all(folder)?;
        let path = folder.join(if quick { "overhead-quick.json" } else { "overhead.json" });
        let figures = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
            bytes => serde_json::from_slice(&bytes?)
                .with_context(|| format!("cannot read {}; remove it", path.display()))?,
        };
        Ok(Self { path, figures: RefCell::new(figures) })
    }

    pub fn add(&self, figure: Figure) -> Result<()> {
        let Figure { name, column, detail, .. } = &figure;
        let verdict = if figure.is_missed() { "MISSED" } else { "met" };
        let target = figure.target_text().map(|target| format!("{target} {verdict}"));
        let (value, target) = (figure.value_text(), target.unwrap_or_default());
        let verb = if matches!(figure.table, Table::Replay | Table::TreeReplay) {
            "replay of "
        } else {
            ""
        };
        let label = format!("{verb}{name}");
        println!("{label:54} {column:17} {value:>10}  {target:19} {detail}");

        let mut figures = self.figures.borrow_mut();
        let key = (figure.table, name, column);
        match figures.iter().position(|old| (old.table, &old.name, &old.column) == key) {
            Some(index) => figures[index] = figure,
            None => figures.push(figure),
        }
        Ok(fs::write(&self.path, serde_json::to_vec_pretty(&*figures)?)?)
    }

    pub fn table(&self, table: Table) -> Vec<Figure> {
        self.figures.borrow().iter().filter(|figure| figure.table == table).cloned().collect()
    }
}
