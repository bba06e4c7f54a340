//! How the CPU time grows with ten times as much of one thing, for each input and each output.

use crate::bench::{Bench, size};
use crate::inputs::{CAPTURE, FLIGHT_RECORDER, Format, INSPECTOR, NPKIT, PROBES, PYTORCH, TT_METAL};
use crate::inputs::{JAX_JSON, XPLANE};
use crate::inputs::{LOGS, NCCL_TESTS, NDTIMELINE, NSIGHT, ROCPD, ROCPROF_CSV, ROCPROF_JSON};
use crate::job::Shape;
use crate::measure::Repeats;
use anyhow::Result;
use std::path::Path;

const FACTOR: u32 = 10;
/// Sorting, and data that outgrows the caches, may add so much. A quadratic step adds far more.
const MOST_GROWTH: f64 = 12.0;
const SMALL_REPEATS: Repeats = Repeats { least: 2, most: 3, seconds: 0.3 };

/// What there is more of.
#[derive(Clone, Copy)]
enum Axis {
    Ranks,
    Events,
    /// Each communicator keeps its number of collectives, so the events grow too.
    Communicators,
    Processes,
}

impl Axis {
    fn name(self) -> &'static str {
        match self {
            Axis::Ranks => "ranks",
            Axis::Events => "events",
            Axis::Communicators => "communicators",
            Axis::Processes => "processes",
        }
    }

    fn grow(self, shape: Shape) -> Shape {
        match self {
            Axis::Ranks => Shape { ranks: FACTOR * shape.ranks, ..shape },
            Axis::Events => Shape { rounds: FACTOR * shape.rounds, ..shape },
            Axis::Communicators => Shape { comms: FACTOR * shape.comms, rounds: FACTOR * shape.rounds, ..shape },
            Axis::Processes => Shape { workers: FACTOR * shape.workers, ..shape },
        }
    }
}

struct Series {
    format: Format,
    axis: Axis,
    /// It is so large that starting the process is a few per cent of the time at most.
    small: Shape,
}

const SERIES: &[Series] = &[
    Series { format: CAPTURE, axis: Axis::Ranks, small: Shape::new(128, 75, 3) },
    Series { format: CAPTURE, axis: Axis::Events, small: Shape::new(16, 1000, 3) },
    Series { format: CAPTURE, axis: Axis::Communicators, small: Shape::new(16, 1200, 300) },
    Series { format: CAPTURE, axis: Axis::Processes, small: Shape { workers: 100, ..Shape::new(16, 50, 3) } },
    Series { format: PROBES, axis: Axis::Ranks, small: Shape::new(64, 25, 1) },
    Series { format: PROBES, axis: Axis::Events, small: Shape::new(16, 100, 1) },
    Series { format: PYTORCH, axis: Axis::Ranks, small: Shape::new(128, 24, 3) },
    Series { format: PYTORCH, axis: Axis::Events, small: Shape::new(16, 200, 3) },
    Series { format: PYTORCH, axis: Axis::Communicators, small: Shape::new(16, 200, 100) },
    Series { format: NSIGHT, axis: Axis::Ranks, small: Shape::new(128, 24, 3) },
    Series { format: NSIGHT, axis: Axis::Events, small: Shape::new(16, 200, 3) },
    Series { format: NSIGHT, axis: Axis::Communicators, small: Shape::new(16, 200, 100) },
    Series { format: ROCPD, axis: Axis::Ranks, small: Shape::new(128, 60, 1) },
    Series { format: ROCPD, axis: Axis::Events, small: Shape::new(16, 500, 1) },
    Series { format: ROCPROF_CSV, axis: Axis::Ranks, small: Shape::new(128, 60, 1) },
    Series { format: ROCPROF_CSV, axis: Axis::Events, small: Shape::new(16, 500, 1) },
    Series { format: ROCPROF_JSON, axis: Axis::Ranks, small: Shape::new(128, 60, 1) },
    Series { format: ROCPROF_JSON, axis: Axis::Events, small: Shape::new(16, 500, 1) },
    Series { format: XPLANE, axis: Axis::Ranks, small: Shape::new(128, 60, 3) },
    Series { format: XPLANE, axis: Axis::Events, small: Shape::new(16, 500, 3) },
    Series { format: JAX_JSON, axis: Axis::Ranks, small: Shape::new(128, 60, 1) },
    Series { format: JAX_JSON, axis: Axis::Events, small: Shape::new(16, 500, 1) },
    Series { format: NDTIMELINE, axis: Axis::Ranks, small: Shape::new(128, 40, 1) },
    Series { format: NDTIMELINE, axis: Axis::Events, small: Shape::new(16, 300, 1) },
    Series { format: NPKIT, axis: Axis::Ranks, small: Shape::new(64, 15, 1) },
    Series { format: NPKIT, axis: Axis::Events, small: Shape::new(16, 100, 1) },
    Series { format: FLIGHT_RECORDER, axis: Axis::Ranks, small: Shape::new(128, 60, 3) },
    Series { format: FLIGHT_RECORDER, axis: Axis::Events, small: Shape::new(32, 200, 3) },
    Series { format: FLIGHT_RECORDER, axis: Axis::Communicators, small: Shape::new(32, 200, 100) },
    Series { format: INSPECTOR, axis: Axis::Ranks, small: Shape::new(128, 60, 3) },
    Series { format: INSPECTOR, axis: Axis::Events, small: Shape::new(16, 500, 3) },
    Series { format: INSPECTOR, axis: Axis::Communicators, small: Shape::new(16, 500, 250) },
    Series { format: LOGS, axis: Axis::Ranks, small: Shape::new(128, 300, 3) },
    Series { format: LOGS, axis: Axis::Events, small: Shape::new(16, 3000, 3) },
    Series { format: LOGS, axis: Axis::Communicators, small: Shape::new(16, 2000, 200) },
    Series { format: NCCL_TESTS, axis: Axis::Ranks, small: Shape::new(512, 100, 5) },
    Series { format: NCCL_TESTS, axis: Axis::Events, small: Shape::new(16, 3000, 5) },
    Series { format: NCCL_TESTS, axis: Axis::Communicators, small: Shape::new(16, 3000, 150) },
    Series { format: TT_METAL, axis: Axis::Ranks, small: Shape::new(128, 45, 3) },
    Series { format: TT_METAL, axis: Axis::Events, small: Shape::new(16, 400, 3) },
];

struct Output {
    name: &'static str,
    command: &'static [&'static str],
    file: &'static str,
}

const OUTPUTS: [Output; 5] = [
    Output { name: "report", command: &["report"], file: "report.json" },
    Output { name: "json", command: &["trace", "--no-critical-path"], file: "trace.json" },
    Output { name: "pftrace", command: &["trace", "--no-critical-path"], file: "trace.pftrace" },
    Output { name: "export", command: &["export"], file: "traces" },
    Output { name: "parquet", command: &["export", "--parquet"], file: "tables" },
];

impl Series {
    fn row_name(&self, output: &Output) -> String {
        format!("{}/{}/{}", self.format.name, self.axis.name(), output.name)
    }

    fn shrunk(&self, bench: &Bench) -> Shape {
        Shape {
            ranks: bench.shrunk_ranks(self.small.ranks),
            rounds: bench.shrunk(self.small.rounds),
            comms: bench.shrunk(self.small.comms),
            workers: bench.shrunk(self.small.workers),
        }
    }
}

/// The CPU seconds of one output at both sizes.
struct Times {
    small: f64,
    large: f64,
}

impl Times {
    fn growth(&self) -> f64 {
        self.large / self.small
    }
}

pub fn run(bench: &Bench) -> Result<()> {
    println!("{:42} {:>8} {:>8} {:>7} {:>7}", "Ten times as many", "CPU s", "then", "times", "bytes");
    let mut measured = 0;
    let mut too_slow = 0;
    for series in SERIES {
        let shape = series.shrunk(bench);
        for output in OUTPUTS.iter().filter(|output| is_chosen(bench, &series.row_name(output))) {
            let small = bench.input(series.format, shape)?;
            let large = bench.input(series.format, series.axis.grow(shape))?;
            let name = series.row_name(output);
            match measure(bench, output, &small, &large) {
                Ok(times) => {
                    print_row(&name, &times, size(&large)? / size(&small)?);
                    measured += 1;
                    too_slow += u32::from(times.growth() > MOST_GROWTH);
                }
                // A Flight Recorder dump has no kernels to export, for example.
                Err(error) => println!("{name:42} refused: {}", error.to_string().lines().last().unwrap_or_default()),
            }
        }
        bench.discard_inputs()?;
    }
    println!("{too_slow} of {measured} take more than {MOST_GROWTH} times the CPU time");
    Ok(())
}

fn is_chosen(bench: &Bench, name: &str) -> bool {
    bench.options.only.is_empty() || bench.options.only.iter().any(|text| name.contains(text))
}

fn print_row(name: &str, times: &Times, bytes_growth: f64) {
    let Times { small, large } = times;
    let growth = times.growth();
    let mark = if growth > MOST_GROWTH { "  over" } else { "" };
    println!("{name:42} {small:8.3} {large:8.3} {growth:7.1} {bytes_growth:7.1}{mark}");
}

/// The large input is run once. It is run again only if noise may be what has put it over the limit.
fn measure(bench: &Bench, output: &Output, small: &Path, large: &Path) -> Result<Times> {
    let mut times = Times {
        small: bench.convert(output.command, small, output.file, SMALL_REPEATS)?.cpu_seconds,
        large: bench.convert(output.command, large, output.file, Repeats::ONCE)?.cpu_seconds,
    };
    if !bench.options.once && (MOST_GROWTH..1.5 * MOST_GROWTH).contains(&times.growth()) {
        times.large = times.large.min(bench.convert(output.command, large, output.file, SMALL_REPEATS)?.cpu_seconds);
    }
    Ok(times)
}
