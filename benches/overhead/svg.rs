//! Draws ratios as bars, with a mark at each one's target.

use crate::grid::Grid;
use crate::results::Figure;

/// By column, so that a colour means the same in every panel.
const COLOURS: [(&str, &str); 4] = [
    ("kvm", "#0072b2"),
    ("kvm, one core", "#56b4e9"),
    ("process", "#e69f00"),
    ("process, one core", "#009e73"),
];
const WIDTH: f64 = 760.0;
const LEFT: f64 = 200.0;
const PLOT_WIDTH: f64 = 470.0;
const HEADING: f64 = 56.0;
const AXIS: f64 = 28.0;
const BAR: f64 = 12.0;
const GAP: f64 = 8.0;
const CHARACTER: f64 = 7.0;
/// A longer bar is cut off, so that it does not squash the others.
const LONGEST: f64 = 5.0;

struct Drawing {
    shapes: Vec<String>,
    height: f64,
    /// The ratio at the right edge.
    longest: f64,
}

/// A panel for each title and grid, all to one scale.
pub fn draw(panels: &[(&str, Grid)]) -> String {
    let figures = panels.iter().flat_map(|panel| &panel.1.figures);
    let ends = figures.map(|figure| figure.value.max(figure.target.unwrap_or(0.0)));
    let longest = ends.fold(1.0, f64::max).ceil().min(LONGEST);
    let mut drawing = Drawing { shapes: Vec::new(), height: 0.0, longest };
    for (title, grid) in panels {
        drawing.heading(title, grid);
        drawing.plot(grid);
    }
    let (height, shapes) = (drawing.height, drawing.shapes.join("\n"));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" font-family="sans-serif" font-size="12">
<rect width="{WIDTH}" height="{height}" fill="white"/>
{shapes}
</svg>
"#
    )
}

fn colour(column: &str) -> &'static str {
    COLOURS.iter().find(|entry| entry.0 == column).map_or("grey", |entry| entry.1)
}

impl Drawing {
    fn x(&self, ratio: f64) -> f64 {
        (LEFT + ratio.min(self.longest) / self.longest * PLOT_WIDTH).round()
    }

    fn heading(&mut self, title: &str, grid: &Grid) {
        let (top, mut x) = (self.height, LEFT);
        let title = format!("{title}, with nothing cached (bars stop at {}×)", self.longest);
        self.label(10.0, top + 20.0, "start", &title);
        let keys = grid.columns.iter().map(|column| (column.as_str(), colour(column), BAR));
        for (name, colour, width) in keys.chain([("target", "black", 2.0)]) {
            self.rectangle(x + BAR - width, top + 32.0, width, BAR, colour);
            self.label(x + BAR + 5.0, top + 42.0, "start", name);
            x += 2.5 * BAR + CHARACTER * name.len() as f64;
        }
        self.height += HEADING;
    }

    fn plot(&mut self, grid: &Grid) {
        let pitch = BAR * grid.columns.len() as f64 + GAP;
        let (top, height, longest) = (self.height, pitch * grid.rows.len() as f64, self.longest);
        for ratio in (0..).map(f64::from).take_while(|ratio| *ratio <= longest) {
            self.rectangle(self.x(ratio), top - GAP / 2.0, 1.0, height, "#ddd");
            self.label(self.x(ratio), top + height + 12.0, "middle", &format!("{ratio}×"));
        }
        for (index, row) in grid.rows.iter().enumerate() {
            let y = top + pitch * index as f64;
            self.label(LEFT - GAP, y + pitch / 2.0, "end", row);
            for (index, cell) in grid.cells(row).into_iter().enumerate() {
                if let Some(figure) = cell {
                    self.bar(y + BAR * index as f64, figure);
                }
            }
        }
        self.height += height + AXIS;
    }

    fn bar(&mut self, y: f64, figure: &Figure) {
        self.rectangle(LEFT, y, self.x(figure.value) - LEFT, BAR - 1.0, colour(&figure.column));
        if let Some(target) = figure.target {
            self.rectangle(self.x(target), y, 2.0, BAR, "black");
        }
        self.label(WIDTH - 10.0, y + BAR - 2.0, "end", &figure.value_text());
    }

    fn rectangle(&mut self, x: f64, y: f64, width: f64, height: f64, colour: &str) {
        self.shapes.push(format!(
            r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}"/>"#
        ));
    }

    fn label(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        let text = text.replace('&', "&amp;").replace('<', "&lt;");
        self.shapes.push(format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>"#));
    }
}
