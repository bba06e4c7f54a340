//! The plot of what each rank's time went on, as a bar for each rank.

use super::svg::{COLOURS, Rectangle, Svg, band_label};
use crate::analysis::ranks::RankRow;
use crate::analysis::skews::RankBand;
use crate::export::units::time;
use crate::model::{Nanos, Rank};

const TIME_STEPS: u32 = 4;

/// A kind of time in a bar.
struct Segment {
    name: &'static str,
    colour: &'static str,
}

/// In both lists, the last segment is what the others leave of a rank's span.
const WITH_COMPUTE: &[Segment] = &[
    Segment { name: "compute", colour: COLOURS[0] },
    Segment { name: "exposed communication", colour: COLOURS[1] },
    Segment { name: "idle", colour: "#cbd2dc" },
    Segment { name: "copies", colour: COLOURS[2] },
];
const WITHOUT_COMPUTE: &[Segment] =
    &[Segment { name: "communication", colour: COLOURS[1] }, Segment { name: "unknown", colour: "#e6e9ef" }];

struct Bar {
    rank: Rank,
    /// For each segment.
    micros: Vec<f64>,
}

impl Bar {
    fn new(row: &RankRow, has_compute: bool) -> Option<Bar> {
        let mut micros =
            if has_compute { vec![row.compute_us?, row.exposed_comm_us?, row.idle_us?] } else { vec![row.comm_us?] };
        micros.push(row.span_us? - micros.iter().sum::<f64>());
        Some(Bar { rank: row.rank, micros })
    }
}

pub fn plot(rows: &[RankRow]) -> Option<String> {
    let has_compute = rows.iter().any(|row| row.compute_us.is_some());
    let segments = if has_compute { WITH_COMPUTE } else { WITHOUT_COMPUTE };
    let bars: Vec<Bar> = rows.iter().filter_map(|row| Bar::new(row, has_compute)).collect();
    let longest = bars.iter().map(|bar| bar.micros.iter().sum()).reduce(f64::max).filter(|&longest| longest > 0.0)?;
    let bands = RankBand::split(&Vec::from_iter(bars.iter().map(|bar| bar.rank)));
    let row_height = 1.0 / bands.len() as f64;

    let mut svg = Svg::default();
    for (row, &band) in bands.iter().enumerate() {
        let members: Vec<&Bar> = bars.iter().filter(|bar| (band.first..=band.last).contains(&bar.rank)).collect();
        let mut x = 0.0;
        for (index, segment) in segments.iter().enumerate() {
            let mean = (members.iter().map(|bar| bar.micros[index]).sum::<f64>() / members.len() as f64).max(0.0);
            let width = mean / longest;
            // A tenth of the row stays free above the bar, and below it.
            let area = Rectangle { x, y: (row as f64 + 0.1) * row_height, width, height: 0.8 * row_height };
            let tip = format!("{}: {} {}", band_label(band), time((mean * 1e3) as Nanos), segment.name);
            svg.rectangle(area, segment.colour, &tip);
            x += width;
        }
    }
    svg.row_labels(&bands);
    let step_nanos = longest * (1e3 / f64::from(TIME_STEPS));
    for step in (0..=TIME_STEPS).map(f64::from) {
        svg.bottom_label(step / f64::from(TIME_STEPS), &time((step_nanos * step) as Nanos));
    }
    for segment in segments {
        svg.legend(segment.colour, segment.name);
    }
    Some(svg.figure("breakdown", "Each rank's time", "From its GPU's first event to its last"))
}
