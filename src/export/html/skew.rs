//! The plot of how late each rank came, over time.

use super::svg::{Hue, Rectangle, Svg, band_label};
use crate::analysis::skews::SkewMap;
use crate::export::units::time;

pub fn plot(map: &SkewMap) -> Option<String> {
    let most = map.cells.iter().flatten().flatten().copied().max()?.max(1);
    let width = 1.0 / map.cells[0].len() as f64;
    let height = 1.0 / map.rows.len() as f64;
    let mut svg = Svg::default();
    for (row, (&band, cells)) in map.rows.iter().zip(&map.cells).enumerate() {
        for (column, &lateness) in cells.iter().enumerate() {
            let Some(lateness) = lateness else { continue };
            // The root lets small delays show beside a large one.
            let colour = Hue::RED.shade((lateness as f64 / most as f64).sqrt());
            let tip = format!("{}: {} after the first", band_label(band), time(lateness));
            svg.rectangle(Rectangle { x: column as f64 * width, y: row as f64 * height, width, height }, &colour, &tip);
        }
    }
    svg.row_labels(&map.rows);
    svg.bottom_label(0.5, &format!("{} collectives, in order of time", map.collectives));
    for (share, lateness) in [(0.0, 0), (0.5, most / 4), (1.0, most)] {
        svg.legend(&Hue::RED.shade(share), &time(lateness));
    }
    Some(svg.figure("skew", "Arrival skew", "How long after the first rank each one came"))
}
