//! The figures of one table, in rows and columns.

use std::fmt::Write;

use anyhow::Result;

use crate::bench::NATIVE;
use crate::results::Figure;

pub struct Grid {
    pub figures: Vec<Figure>,
    pub rows: Vec<String>,
    pub columns: Vec<String>,
}

impl Grid {
    /// Rows that `order` does not name come last, in the order in which they were first measured.
    pub fn new(figures: Vec<Figure>, order: &[&str]) -> Self {
        let mut rows = distinct(figures.iter().map(|figure| figure.name.clone()));
        rows.sort_by_key(|row| order.iter().position(|name| name == row).unwrap_or(order.len()));
        let mut columns = distinct(figures.iter().map(|figure| figure.column.clone()));
        columns.sort_by_key(|column| (column != NATIVE, column.clone()));
        Self { figures, rows, columns }
    }

    /// One for each column.
    pub fn cells(&self, row: &str) -> Vec<Option<&Figure>> {
        let in_row = || self.figures.iter().filter(|figure| figure.name == row);
        self.columns.iter().map(|column| in_row().find(|figure| figure.column == *column)).collect()
    }

    pub fn markdown(&self, title: &str) -> Result<String> {
        let has_targets = self.figures.iter().any(|figure| figure.target.is_some());
        let mut head = vec![title];
        head.extend(self.columns.iter().map(String::as_str).chain(has_targets.then_some("Target")));
        let mut text = format!("| {} |\n|{}\n", head.join(" | "), "---|".repeat(head.len()));
        for row in &self.rows {
            let cells = self.cells(row);
            write!(text, "| {row} |")?;
            for figure in &cells {
                write!(text, " {} |", figure.map(Figure::value_text).unwrap_or_default())?;
            }
            if has_targets {
                let targets = cells.iter().flatten().filter_map(|figure| figure.target_text());
                write!(text, " {} |", distinct(targets).join(", "))?;
            }
            text.push('\n');
        }
        Ok(text)
    }
}

/// In the order of first appearance.
fn distinct(values: impl Iterator<Item = String>) -> Vec<String> {
    let mut found = Vec::new();
    for value in values {
        if !found.contains(&value) {
            found.push(value);
        }
    }
    found
}
