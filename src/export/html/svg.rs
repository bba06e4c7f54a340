//! A drawing with room for labels on the left and below, and for a legend above.

use super::escape;
use std::fmt::Write;

pub const LEFT: f64 = 70.0;
pub const TOP: f64 = 28.0;
pub const WIDTH: f64 = 500.0;
pub const HEIGHT: f64 = 240.0;

/// Places in it are fractions of the plot's area, from its top left.
#[derive(Default)]
pub struct Svg {
    text: String,
    legend_end: f64,
}

fn at(x: f64, y: f64) -> (f64, f64) {
    (LEFT + x * WIDTH, TOP + y * HEIGHT)
}

/// From pale to dark.
pub fn shade(share: f64, dark: [u8; 3]) -> String {
    let [red, green, blue] = dark.map(|dark| (244.0 + (f64::from(dark) - 244.0) * share.clamp(0.0, 1.0)) as u8);
    format!("#{red:02x}{green:02x}{blue:02x}")
}

impl Svg {
    fn label(&mut self, (x, y): (f64, f64), anchor: &str, text: &str) {
        let _ = write!(self.text, "<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>", escape(text));
    }

    pub fn left_label(&mut self, y: f64, text: &str) {
        self.label((LEFT - 6.0, at(0.0, y).1 + 4.0), "end", text);
    }

    pub fn bottom_label(&mut self, x: f64, text: &str) {
        self.label((at(x, 0.0).0, TOP + HEIGHT + 16.0), "middle", text);
    }

    pub fn legend(&mut self, colour: &str, text: &str) {
        let x = LEFT + self.legend_end;
        let _ = write!(self.text, "<rect x=\"{x}\" y=\"6\" width=\"10\" height=\"10\" fill=\"{colour}\"/>");
        self.label((x + 14.0, 15.0), "start", text);
        self.legend_end += 24.0 + 6.4 * text.len() as f64;
    }

    pub fn grid_line(&mut self, y: f64) {
        let ((left, y), right) = (at(0.0, y), LEFT + WIDTH);
        let _ = write!(self.text, "<line x1=\"{left}\" x2=\"{right}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>");
    }

    pub fn cell(&mut self, [x, y, width, height]: [f64; 4], colour: &str, tip: &str) {
        let ((x, y), width, height, tip) = (at(x, y), width * WIDTH, height * HEIGHT, escape(tip));
        let _ = writeln!(
            self.text,
            "<rect x=\"{x:.1}\" y=\"{y:.1}\" width=\"{width:.2}\" height=\"{height:.2}\" fill=\"{colour}\" shape-rendering=\"crispEdges\"><title>{tip}</title></rect>"
        );
    }

    pub fn curve(&mut self, points: &[(f64, f64, String)], colour: &str) {
        let path: String =
            points.iter().map(|point| at(point.0, point.1)).map(|(x, y)| format!("{x:.1},{y:.1} ")).collect();
        let _ =
            write!(self.text, "<polyline points=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"1.5\"/>");
        for (x, y, tip) in points {
            let (x, y) = at(*x, *y);
            let _ = writeln!(
                self.text,
                "<circle cx=\"{x:.1}\" cy=\"{y:.1}\" r=\"3.5\" fill=\"{colour}\"><title>{}</title></circle>",
                escape(tip)
            );
        }
    }

    /// At most 12 of them are written.
    pub fn row_labels(&mut self, rows: &[(u32, u32)]) {
        for (index, &row) in rows.iter().enumerate().step_by(rows.len().div_ceil(12).max(1)) {
            self.left_label((index as f64 + 0.5) / rows.len() as f64, &format!("rank {}", row.0));
        }
    }

    pub fn figure(self, id: &str, title: &str, about: &str) -> String {
        let (width, height) = (LEFT + WIDTH + 30.0, TOP + HEIGHT + 24.0);
        format!(
            "<figure id=\"{id}\"><figcaption>{title}<span>{about}</span></figcaption><svg viewBox=\"0 0 {width} {height}\" role=\"img\" aria-label=\"{title}\">{}</svg></figure>\n",
            self.text
        )
    }
}
