//! The plot of bus bandwidth against size, with a curve for each operation.

use super::svg::{COLOURS, Point, Svg, rate_label};
use crate::analysis::performance::PerformanceRow;
use crate::export::units;
use std::collections::BTreeMap;

/// Sizes that are closer than this share a point.
const POINTS_PER_DOUBLING: f64 = 8.0;
const GRID_STEPS: u32 = 5;
const MOST_SIZE_STEPS: u32 = 7;

/// The operations of one point.
struct SizeBin {
    /// The first one's size.
    bytes: u64,
    count: f64,
    /// The sum of the inverses of their rates.
    cost: f64,
}

impl SizeBin {
    fn rate(&self) -> f64 {
        self.count / self.cost
    }
}

/// For each operation, its bins in order of size.
fn curves(rows: &[PerformanceRow]) -> BTreeMap<&str, BTreeMap<i64, SizeBin>> {
    let mut curves: BTreeMap<&str, BTreeMap<i64, SizeBin>> = BTreeMap::new();
    for row in rows {
        let (Some(bytes), Some(rate)) = (row.bytes, row.busbw_gbps.filter(|&rate| rate > 0.0)) else { continue };
        let position = ((bytes as f64).log2() * POINTS_PER_DOUBLING) as i64;
        let bin = curves.entry(row.op).or_default().entry(position).or_insert(SizeBin { bytes, count: 0.0, cost: 0.0 });
        bin.count += row.timed as f64;
        bin.cost += row.timed as f64 / rate;
    }
    curves
}

struct Axes {
    /// The powers of two at the left and at the right end.
    least_power: u32,
    most_power: u32,
    /// The rate between two grid lines.
    step: f64,
}

impl Axes {
    fn around(bins: &[&SizeBin]) -> Option<Axes> {
        let sizes = bins.iter().map(|bin| bin.bytes);
        let highest = bins.iter().map(|bin| bin.rate()).fold(0.0, f64::max);
        let magnitude = 10f64.powf((highest / f64::from(GRID_STEPS)).log10().floor());
        let round_steps = [1.0, 2.0, 5.0, 10.0].map(|digit| digit * magnitude);
        Some(Axes {
            least_power: sizes.clone().min()?.ilog2().saturating_sub(1),
            most_power: (sizes.max()?.ilog2() + 1).min(u64::BITS - 1),
            step: round_steps.into_iter().find(|step| step * f64::from(GRID_STEPS) >= highest)?,
        })
    }

    fn x(&self, bytes: u64) -> f64 {
        ((bytes as f64).log2() - f64::from(self.least_power)) / f64::from(self.most_power - self.least_power)
    }

    fn point(&self, op: &str, bin: &SizeBin) -> Point {
        Point {
            x: self.x(bin.bytes),
            y: 1.0 - bin.rate() / self.step / f64::from(GRID_STEPS),
            tip: format!("{op} of {}: {}", units::size(bin.bytes), rate_label(bin.rate())),
        }
    }

    fn draw(&self, svg: &mut Svg) {
        for line in 0..=GRID_STEPS {
            let y = 1.0 - f64::from(line) / f64::from(GRID_STEPS);
            svg.grid_line(y);
            svg.left_label(y, &units::decimal(self.step * f64::from(line)));
        }
        let powers_apart = (self.most_power - self.least_power).div_ceil(MOST_SIZE_STEPS);
        for power in (self.least_power..=self.most_power).step_by(powers_apart as usize) {
            svg.bottom_label(self.x(1 << power), &units::size(1 << power));
        }
    }
}

pub fn plot(rows: &[PerformanceRow]) -> Option<String> {
    let curves = curves(rows);
    let axes = Axes::around(&Vec::from_iter(curves.values().flat_map(BTreeMap::values)))?;
    let mut svg = Svg::default();
    axes.draw(&mut svg);
    for ((op, bins), colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        svg.curve(&Vec::from_iter(bins.values().map(|bin| axes.point(op, bin))), colour);
        svg.legend(colour, op);
    }
    Some(svg.figure("bandwidth", "Bus bandwidth against size", "GB/s, once all ranks are there"))
}
