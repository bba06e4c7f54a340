//! A drawing with room for labels on the left and below, and for a legend above. Also what the plots have in common.

use super::escape::escape;
use crate::analysis::skews::RankBand;
use crate::export::units;

/// The plot's area, and the margins around it, in pixels.
const WIDTH: f64 = 500.0;
const HEIGHT: f64 = 240.0;
const LEFT: f64 = 70.0;
const TOP: f64 = 28.0;
const RIGHT: f64 = 30.0;
const BOTTOM: f64 = 24.0;
/// The mean width of a letter in the legend, and what each entry needs beside its letters.
const LETTER_WIDTH: f64 = 6.4;
const LEGEND_ENTRY_WIDTH: f64 = 24.0;
/// There is no room for more labels on the left.
pub const MOST_ROW_LABELS: usize = 12;

pub const COLOURS: [&str; 8] = ["#2b6cb0", "#dd6b20", "#2f855a", "#b83280", "#6b46c1", "#b7791f", "#00a3c4", "#4a5568"];

/// The dark end of a scale of shades.
#[derive(Clone, Copy)]
pub struct Hue {
    red: u8,
    green: u8,
    blue: u8,
}

impl Hue {
    pub const RED: Hue = Hue { red: 178, green: 34, blue: 24 };
    pub const BLUE: Hue = Hue { red: 23, green: 78, blue: 150 };

    /// From pale grey for 0 to the hue itself for 1.
    pub fn shade(self, share: f64) -> String {
        const PALE: f64 = 244.0;
        let parts = [self.red, self.green, self.blue];
        let [red, green, blue] = parts.map(|dark| (PALE + (f64::from(dark) - PALE) * share.clamp(0.0, 1.0)) as u8);
        format!("#{red:02x}{green:02x}{blue:02x}")
    }
}

pub fn rate_label(gbps: f64) -> String {
    format!("{} GB/s", units::decimal(gbps))
}

pub fn band_label(RankBand { first, last }: RankBand) -> String {
    if first == last { format!("rank {first}") } else { format!("ranks {first} to {last}") }
}

/// In fractions of the plot's area, from its top left.
pub struct Rectangle {
    pub x: f64,
    pub y: f64,
    pub width: f64,
    pub height: f64,
}

/// A point of a curve, likewise.
pub struct Point {
    pub x: f64,
    pub y: f64,
    pub tip: String,
}

fn x_pixels(x: f64) -> f64 {
    LEFT + x * WIDTH
}

fn y_pixels(y: f64) -> f64 {
    TOP + y * HEIGHT
}

/// Its methods take places as fractions of the plot's area.
#[derive(Default)]
pub struct Svg {
    text: String,
    legend_width: f64,
}

impl Svg {
    fn label_at_pixels(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        self.text += &format!("<text x=\"{x:.1}\" y=\"{y:.1}\" text-anchor=\"{anchor}\">{}</text>", escape(text));
    }

    pub fn left_label(&mut self, y: f64, text: &str) {
        self.label_at_pixels(LEFT - 6.0, y_pixels(y) + 4.0, "end", text);
    }

    pub fn bottom_label(&mut self, x: f64, text: &str) {
        self.label_at_pixels(x_pixels(x), TOP + HEIGHT + 16.0, "middle", text);
    }

    pub fn row_labels(&mut self, rows: &[RankBand]) {
        for (index, row) in rows.iter().enumerate().step_by(rows.len().div_ceil(MOST_ROW_LABELS).max(1)) {
            self.left_label((index as f64 + 0.5) / rows.len() as f64, &format!("rank {}", row.first));
        }
    }

    pub fn legend(&mut self, colour: &str, text: &str) {
        let x = LEFT + self.legend_width;
        self.text += &format!("<rect x=\"{x}\" y=\"6\" width=\"10\" height=\"10\" fill=\"{colour}\"/>");
        self.label_at_pixels(x + 14.0, 15.0, "start", text);
        self.legend_width += LEGEND_ENTRY_WIDTH + LETTER_WIDTH * text.len() as f64;
    }

    pub fn grid_line(&mut self, y: f64) {
        let y = y_pixels(y);
        self.text += &format!("<line x1=\"{LEFT}\" x2=\"{}\" y1=\"{y:.1}\" y2=\"{y:.1}\"/>", LEFT + WIDTH);
    }

    pub fn rectangle(&mut self, rectangle: Rectangle, colour: &str, tip: &str) {
        self.text += &format!(
            "<rect x=\"{:.1}\" y=\"{:.1}\" width=\"{:.2}\" height=\"{:.2}\" fill=\"{colour}\" \
             shape-rendering=\"crispEdges\"><title>{}</title></rect>\n",
            x_pixels(rectangle.x),
            y_pixels(rectangle.y),
            rectangle.width * WIDTH,
            rectangle.height * HEIGHT,
            escape(tip)
        );
    }

    pub fn curve(&mut self, points: &[Point], colour: &str) {
        let path: String = points.iter().map(|at| format!("{:.1},{:.1} ", x_pixels(at.x), y_pixels(at.y))).collect();
        self.text += &format!("<polyline points=\"{path}\" fill=\"none\" stroke=\"{colour}\" stroke-width=\"1.5\"/>");
        for point in points {
            self.text += &format!(
                "<circle cx=\"{:.1}\" cy=\"{:.1}\" r=\"3.5\" fill=\"{colour}\"><title>{}</title></circle>\n",
                x_pixels(point.x),
                y_pixels(point.y),
                escape(&point.tip)
            );
        }
    }

    pub fn figure(self, id: &str, title: &str, about: &str) -> String {
        format!(
            "<figure id=\"{id}\"><figcaption>{title}<span>{about}</span></figcaption>\
             <svg viewBox=\"0 0 {} {}\" role=\"img\" aria-label=\"{title}\">{}</svg></figure>\n",
            LEFT + WIDTH + RIGHT,
            TOP + HEIGHT + BOTTOM,
            self.text
        )
    }
}
