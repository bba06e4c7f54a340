//! The plot of the rate from each rank to each other.

use super::svg::{Hue, MOST_ROW_LABELS, Rectangle, Svg, band_label, rate_label};
use crate::analysis::links::LinkRow;
use crate::analysis::skews::RankBand;
use std::collections::{BTreeMap, BTreeSet};

const MOST_COLUMN_LABELS: usize = 10;

/// The links from one band of ranks to another.
struct Square {
    least_rate: f64,
    is_slow: bool,
}

/// Rates of different kinds don't compare, so the plot has a slow link's kind, or else the kind with the most links.
fn of_one_kind(rows: &[LinkRow]) -> Option<Vec<&LinkRow>> {
    let mut by_kind: BTreeMap<&str, Vec<&LinkRow>> = BTreeMap::new();
    for row in rows {
        by_kind.entry(row.kind).or_default().push(row);
    }
    by_kind.into_values().max_by_key(|links| (links.iter().any(|link| link.slow), links.len()))
}

/// By row and column.
fn squares(links: &[&LinkRow], bands: &[RankBand]) -> BTreeMap<(usize, usize), Square> {
    let mut squares = BTreeMap::new();
    for link in links {
        let Some(rate) = link.gbps else { continue };
        let place = (RankBand::find(bands, link.from), RankBand::find(bands, link.to));
        let square = squares.entry(place).or_insert(Square { least_rate: rate, is_slow: false });
        square.least_rate = square.least_rate.min(rate);
        square.is_slow |= link.slow;
    }
    squares
}

/// Even the lowest rate is darker than a square without a link.
fn blue(rate: f64, highest: f64) -> String {
    Hue::BLUE.shade(0.15 + 0.85 * rate / highest)
}

pub fn plot(rows: &[LinkRow]) -> Option<String> {
    let mut links = of_one_kind(rows)?;
    links.retain(|link| link.gbps.is_some());
    let ranks = BTreeSet::from_iter(links.iter().flat_map(|link| [link.from, link.to]));
    let bands = RankBand::split(&Vec::from_iter(ranks));
    let squares = squares(&links, &bands);
    let highest = squares.values().map(|square| square.least_rate).reduce(f64::max)?;
    let side = 1.0 / bands.len() as f64;

    let mut svg = Svg::default();
    for ((row, column), Square { least_rate, is_slow }) in squares {
        let colour = if is_slow { Hue::RED.shade(1.0) } else { blue(least_rate, highest) };
        let tip = format!("{} to {}: {}", band_label(bands[row]), band_label(bands[column]), rate_label(least_rate));
        let area = Rectangle { x: column as f64 * side, y: row as f64 * side, width: side, height: side };
        svg.rectangle(area, &colour, &tip);
    }
    for line in (0..=bands.len()).step_by(bands.len().div_ceil(MOST_ROW_LABELS)) {
        svg.grid_line(line as f64 * side);
    }
    svg.row_labels(&bands);
    for (column, band) in bands.iter().enumerate().step_by(bands.len().div_ceil(MOST_COLUMN_LABELS)) {
        svg.bottom_label((column as f64 + 0.5) * side, &format!("to {}", band.first));
    }
    svg.legend(&blue(0.5, 1.0), &rate_label(highest / 2.0));
    svg.legend(&blue(1.0, 1.0), &rate_label(highest));
    svg.legend(&Hue::RED.shade(1.0), "slow");
    let about = format!("From the row's rank to the column's, on the slowest channel ({})", links[0].kind);
    Some(svg.figure("matrix", "Link matrix", &about))
}
