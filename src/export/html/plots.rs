//! The page's plots. One whose data the input lacks is left out.

use super::svg::{Svg, shade};
use crate::analysis::Report;
use crate::analysis::table::{size, time};
use crate::export::short;
use std::collections::{BTreeMap, BTreeSet};

const COLOURS: [&str; 8] = ["#2b6cb0", "#dd6b20", "#2f855a", "#b83280", "#6b46c1", "#b7791f", "#00a3c4", "#4a5568"];
const RED: [u8; 3] = [178, 34, 24];
const BLUE: [u8; 3] = [23, 78, 150];
const MOST_ROWS: usize = 64;

fn rate(value: f64) -> String {
    format!("{} GB/s", short(&value.into()))
}

fn ranks((first, last): (u32, u32)) -> String {
    if first == last { format!("rank {first}") } else { format!("ranks {first} to {last}") }
}

/// The first and the last of each row.
fn rows_of(ranks: &[u32]) -> Vec<(u32, u32)> {
    ranks.chunks(ranks.len().div_ceil(MOST_ROWS).max(1)).map(|row| (row[0], row[row.len() - 1])).collect()
}

fn bandwidth(report: &Report) -> Option<String> {
    let table = report.table("performance");
    // By operation and eighth of an octave: the size, and the sums of the counts and of count over rate.
    let mut curves: BTreeMap<&str, BTreeMap<i64, (u64, f64, f64)>> = BTreeMap::new();
    for row in &table.rows {
        let cell = |column| table.cell(row, column);
        if let (Some(bytes), Some(rate), Some(count)) =
            (cell("bytes").as_u64(), cell("busbw_gbps").as_f64().filter(|&rate| rate > 0.0), cell("timed").as_f64())
        {
            let point = curves
                .entry(cell("op").as_str()?)
                .or_default()
                .entry(((bytes as f64).log2() * 8.0) as i64)
                .or_insert((bytes, 0.0, 0.0));
            *point = (point.0, point.1 + count, point.2 + count / rate);
        }
    }
    let points = || curves.values().flat_map(BTreeMap::values);
    let (least, most) = (
        points().map(|point| point.0).min()?.ilog2().saturating_sub(1),
        points().map(|point| point.0).max()?.ilog2().min(62) + 1,
    );
    let highest = points().map(|point| point.1 / point.2).fold(0.0, f64::max);
    let step = [1.0, 2.0, 5.0, 10.0]
        .map(|digit| digit * 10f64.powf((highest / 5.0).log10().floor()))
        .into_iter()
        .find(|step| step * 5.0 >= highest)?;
    let (mut svg, x) =
        (Svg::default(), |bytes: u64| ((bytes as f64).log2() - f64::from(least)) / f64::from(most - least));
    for line in 0..=5 {
        svg.grid_line(1.0 - f64::from(line) / 5.0);
        svg.left_label(1.0 - f64::from(line) / 5.0, &short(&(step * f64::from(line)).into()));
    }
    (least..=most)
        .step_by((most - least).div_ceil(7) as usize)
        .for_each(|power| svg.bottom_label(x(1 << power), &size(1 << power)));
    for ((op, points), colour) in curves.iter().zip(COLOURS.iter().cycle()) {
        let point = |&(bytes, count, cost): &(u64, f64, f64)| {
            (x(bytes), 1.0 - count / cost / step / 5.0, format!("{op} of {}: {}", size(bytes), rate(count / cost)))
        };
        svg.curve(&points.values().map(point).collect::<Vec<_>>(), colour);
        svg.legend(colour, op);
    }
    Some(svg.figure("bandwidth", "Bus bandwidth against size", "GB/s, once all ranks are there"))
}

fn skews(report: &Report) -> Option<String> {
    let (map, mut svg) = (&report.skews, Svg::default());
    let most = (*map.cells.iter().flatten().flatten().max()?).max(1);
    let (width, height) = (1.0 / map.cells[0].len() as f64, 1.0 / map.rows.len() as f64);
    for (y, (row, cells)) in map.rows.iter().zip(&map.cells).enumerate() {
        for (x, late) in cells.iter().enumerate().filter_map(|(x, late)| Some((x, (*late)?))) {
            let tip = format!("{}: {} after the first", ranks(*row), time(late));
            svg.cell(
                [x as f64 * width, y as f64 * height, width, height],
                &shade((late as f64 / most as f64).sqrt(), RED),
                &tip,
            );
        }
    }
    svg.row_labels(&map.rows);
    svg.bottom_label(0.5, &format!("{} collectives, in order of time", map.collectives));
    [(0.0, 0), (0.5, most / 4), (1.0, most)]
        .into_iter()
        .for_each(|(share, late)| svg.legend(&shade(share, RED), &time(late)));
    Some(svg.figure("skew", "Arrival skew", "How long after the first rank each one came"))
}

fn links(report: &Report) -> Option<String> {
    let table = report.table("links");
    let link = |row| {
        Some((
            table.cell(row, "from").as_u64()? as u32,
            table.cell(row, "to").as_u64()? as u32,
            table.cell(row, "gbps").as_f64()?,
        ))
    };
    // Rates of different kinds don't compare, so it shows a slow link's kind, or else the one with the most links.
    let kinds: BTreeSet<_> = table.rows.iter().filter_map(|row| table.cell(row, "kind").as_str()).collect();
    let of_kind = |kind: &str| table.rows.iter().filter(|row| table.cell(row, "kind") == kind).collect::<Vec<_>>();
    let kind = kinds
        .into_iter()
        .max_by_key(|kind| (of_kind(kind).iter().any(|row| table.cell(row, "slow") == true), of_kind(kind).len()))?;
    let all: Vec<_> =
        of_kind(kind).into_iter().filter_map(|row| Some((link(row)?, table.cell(row, "slow") == true))).collect();
    let rows =
        rows_of(&Vec::from_iter(all.iter().flat_map(|((from, to, _), _)| [*from, *to]).collect::<BTreeSet<_>>()));
    let mut cells: BTreeMap<(usize, usize), (f64, bool)> = BTreeMap::new();
    for ((from, to, rate), is_slow) in all {
        let [y, x] = [from, to].map(|rank| rows.partition_point(|row| row.1 < rank));
        let cell = cells.entry((y, x)).or_insert((rate, false));
        *cell = (cell.0.min(rate), cell.1 || is_slow);
    }
    let (mut svg, side, most) =
        (Svg::default(), 1.0 / rows.len() as f64, cells.values().map(|cell| cell.0).reduce(f64::max)?);
    for ((y, x), (least, is_slow)) in cells {
        let colour = if is_slow { shade(1.0, RED) } else { shade(0.15 + 0.85 * least / most, BLUE) };
        svg.cell(
            [x as f64 * side, y as f64 * side, side, side],
            &colour,
            &format!("{} to {}: {}", ranks(rows[y]), ranks(rows[x]), rate(least)),
        );
    }
    (0..=rows.len()).step_by(rows.len().div_ceil(12)).for_each(|line| svg.grid_line(line as f64 * side));
    svg.row_labels(&rows);
    rows.iter()
        .enumerate()
        .step_by(rows.len().div_ceil(10))
        .for_each(|(x, row)| svg.bottom_label((x as f64 + 0.5) * side, &format!("to {}", row.0)));
    [(shade(0.575, BLUE), rate(most / 2.0)), (shade(1.0, BLUE), rate(most)), (shade(1.0, RED), "slow".to_owned())]
        .iter()
        .for_each(|(colour, text)| svg.legend(colour, text));
    Some(svg.figure(
        "matrix",
        "Link matrix",
        &format!("From the row's rank to the column's, on the slowest channel ({kind})"),
    ))
}

fn breakdown(report: &Report) -> Option<String> {
    let table = report.table("ranks");
    let has_compute = table.rows.iter().any(|row| !table.cell(row, "compute_us").is_null());
    let parts = |row| {
        let value = |column| table.cell(row, column).as_f64();
        let known = if has_compute {
            [value("compute_us")?, value("exposed_comm_us")?, value("idle_us")?]
        } else {
            [0.0, value("comm_us")?, 0.0]
        };
        Some((
            table.cell(row, "rank").as_u64()? as u32,
            [known[0], known[1], known[2], value("span_us")? - known.iter().sum::<f64>()],
        ))
    };
    let all: Vec<_> = table.rows.iter().filter_map(|row| parts(row)).collect();
    let longest = all.iter().map(|(_, parts)| parts.iter().sum()).reduce(f64::max).filter(|&longest| longest > 0.0)?;
    let names = if has_compute {
        ["compute", "exposed communication", "idle", "copies"]
    } else {
        ["", "communication", "", "unknown"]
    };
    let (mut svg, rows, colours) = (
        Svg::default(),
        rows_of(&all.iter().map(|each| each.0).collect::<Vec<_>>()),
        [COLOURS[0], COLOURS[1], "#cbd2dc", if has_compute { COLOURS[2] } else { "#e6e9ef" }],
    );
    let height = 1.0 / rows.len() as f64;
    for (y, &row) in rows.iter().enumerate() {
        let (members, mut x): (Vec<_>, _) =
            (all.iter().filter(|each| (row.0..=row.1).contains(&each.0)).collect(), 0.0);
        for part in (0..4).filter(|&part| !names[part].is_empty()) {
            let mean = (members.iter().map(|each| each.1[part]).sum::<f64>() / members.len() as f64).max(0.0);
            svg.cell(
                [x, (y as f64 + 0.1) * height, mean / longest, 0.8 * height],
                colours[part],
                &format!("{}: {} {}", ranks(row), time((mean * 1e3) as i64), names[part]),
            );
            x += mean / longest;
        }
    }
    svg.row_labels(&rows);
    (0..=4).for_each(|tick| svg.bottom_label(f64::from(tick) / 4.0, &time((longest * 250.0 * f64::from(tick)) as i64)));
    names.iter().zip(colours).filter(|(name, _)| !name.is_empty()).for_each(|(name, colour)| svg.legend(colour, name));
    Some(svg.figure("breakdown", "Each rank's time", "From its GPU's first event to its last"))
}

pub fn all(report: &Report) -> String {
    [bandwidth, skews, links, breakdown].into_iter().filter_map(|plot| plot(report)).collect()
}
