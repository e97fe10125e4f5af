//! Turns the saved figures into the chart and the tables of docs/performance.md.

use std::fmt::Write;
use std::fs;

use anyhow::{Result, ensure};

use crate::bench::{Bench, checkout};
use crate::results::{Figure, Table};

const TABLES: [(Table, &str); 6] = [
    (Table::Recording, "Recording, against native"),
    (Table::Replay, "Replay, against recording"),
    (Table::Assertions, "Assertions"),
    (Table::Vmware, "Apache under ab"),
    (Table::Footprint, "Footprint"),
    (Table::Peers, "Peers, against native"),
];

const COLOURS: [&str; 2] = ["#0072b2", "#e69f00"];
const WIDTH: f64 = 700.0;
const LEFT: f64 = 190.0;
const PLOT_WIDTH: f64 = 440.0;
const TOP: f64 = 56.0;
const BAR: f64 = 12.0;
const GAP: f64 = 8.0;
/// A longer bar is cut off, so that it does not squash the others.
const LONGEST: f64 = 5.0;

pub fn publish(bench: &Bench) -> Result<()> {
    let recording = bench.results.table(Table::Recording);
    ensure!(!recording.is_empty(), "{} has no figures to draw", bench.results.path.display());
    let path = match bench.options.quick {
        true => bench.results.path.with_extension("svg"),
        false => checkout("docs/performance.svg"),
    };
    fs::write(&path, svg(&recording)?)?;
    eprintln!("wrote {}", path.display());
    for (table, title) in TABLES {
        let figures = bench.results.table(table);
        if !figures.is_empty() {
            println!("{}", markdown(title, &figures)?);
        }
    }
    Ok(())
}

/// In the order of first appearance.
fn distinct<T: PartialEq>(values: impl Iterator<Item = T>) -> Vec<T> {
    let mut found = Vec::new();
    for value in values {
        if !found.contains(&value) {
            found.push(value);
        }
    }
    found
}

fn rows_and_columns(figures: &[Figure]) -> (Vec<&str>, Vec<&str>) {
    let rows = distinct(figures.iter().map(|figure| figure.name.as_str()));
    (rows, distinct(figures.iter().map(|figure| figure.column.as_str())))
}

fn cell<'a>(figures: &'a [Figure], row: &str, column: &str) -> Option<&'a Figure> {
    figures.iter().find(|figure| figure.name == row && figure.column == column)
}

fn markdown(title: &str, figures: &[Figure]) -> Result<String> {
    let (rows, columns) = rows_and_columns(figures);
    let has_targets = figures.iter().any(|figure| figure.target.is_some());
    let mut head = [&[title], &columns[..]].concat();
    head.extend(has_targets.then_some("Target"));
    let mut text = format!("| {} |\n|{}\n", head.join(" | "), "---|".repeat(head.len()));
    for row in rows {
        let cells = Vec::from_iter(columns.iter().map(|column| cell(figures, row, column)));
        write!(text, "| {row} |")?;
        for figure in &cells {
            write!(text, " {} |", figure.map(Figure::value_text).unwrap_or_default())?;
        }
        if has_targets {
            let targets =
                distinct(cells.iter().flatten().filter_map(|figure| figure.target_text()));
            write!(text, " {} |", targets.join(", "))?;
        }
        text.push('\n');
    }
    Ok(text)
}

fn svg(figures: &[Figure]) -> Result<String> {
    let (rows, columns) = rows_and_columns(figures);
    let ends = figures.iter().map(|figure| figure.value.max(figure.target.unwrap_or(0.0)));
    let longest = ends.fold(1.0, f64::max).ceil().min(LONGEST);
    let x = |value: f64| (LEFT + value.min(longest) / longest * PLOT_WIDTH).round();
    let pitch = BAR * columns.len() as f64 + GAP;
    let bottom = TOP + pitch * rows.len() as f64;

    let mut shapes = vec![rectangle(0.0, 0.0, WIDTH, bottom + 24.0, "white")];
    let title =
        format!("Time to record, as a multiple of the native time (bars stop at {longest}×)");
    shapes.push(label(10.0, 20.0, "start", &title));
    let mut legend = LEFT;
    for (name, colour) in columns.iter().zip(COLOURS).chain([(&"target", "black")]) {
        let width = if *name == "target" { 2.0 } else { BAR };
        shapes.push(rectangle(legend + BAR - width, 32.0, width, BAR, colour));
        shapes.push(label(legend + BAR + 5.0, 42.0, "start", name));
        legend += 90.0;
    }
    for multiple in (0..).map(f64::from).take_while(|multiple| *multiple <= longest) {
        shapes.push(rectangle(x(multiple), TOP - GAP / 2.0, 1.0, bottom - TOP, "#ddd"));
        shapes.push(label(x(multiple), bottom + 12.0, "middle", &format!("{multiple}×")));
    }
    for (index, row) in rows.iter().enumerate() {
        let mut y = TOP + pitch * index as f64;
        shapes.push(label(LEFT - GAP, y + pitch / 2.0, "end", row));
        for (column, colour) in columns.iter().zip(COLOURS) {
            if let Some(figure) = cell(figures, row, column) {
                shapes.push(rectangle(LEFT, y, x(figure.value) - LEFT, BAR - 1.0, colour));
                shapes.extend(figure.target.map(|at| rectangle(x(at), y, 2.0, BAR, "black")));
                shapes.push(label(WIDTH - 10.0, y + BAR - 2.0, "end", &figure.value_text()));
            }
            y += BAR;
        }
    }
    let mut text = String::from(r#"<svg xmlns="http://www.w3.org/2000/svg" "#);
    write!(text, r#"width="{WIDTH}" height="{}" "#, bottom + 24.0)?;
    writeln!(text, r#"font-family="sans-serif" font-size="12">"#)?;
    writeln!(text, "{}\n</svg>", shapes.join("\n"))?;
    Ok(text)
}

fn rectangle(x: f64, y: f64, width: f64, height: f64, colour: &str) -> String {
    format!(r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>"#)
}

fn label(x: f64, y: f64, anchor: &str, text: &str) -> String {
    let text = text.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>"#)
}
