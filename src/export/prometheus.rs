//! A report as Prometheus's text, for node_exporter's textfile collector.

use super::cells;
use super::worded::Worded;
use crate::analysis::table::{Cell, Row};
use crate::model::one_line;
use std::io::{self, Write};

/// Each metric has only the worst rows of its table, since a job may have a size for every token count.
const MOST_SERIES: usize = 200;

/// A gauge that has a series for each row of a table.
struct Metric {
    name: &'static str,
    help: &'static str,
    table: &'static str,
    column: &'static str,
    /// From the column's unit to the metric's.
    factor: f64,
    /// The columns that tell its series apart.
    labels: &'static [&'static str],
}

const OPERATION_LABELS: &[&str] = &["op", "bytes", "dtype", "comm", "algorithm", "protocol"];
const RANK_LABELS: &[&str] = &["rank", "host"];
const METRICS: [Metric; 6] = [
    Metric {
        name: "operations",
        help: "Operations in the window",
        table: "performance",
        column: "count",
        factor: 1.0,
        labels: OPERATION_LABELS,
    },
    Metric {
        name: "latency_seconds",
        help: "Their mean latency",
        table: "performance",
        column: "mean_us",
        factor: 1e-6,
        labels: OPERATION_LABELS,
    },
    Metric {
        name: "bus_bytes_per_second",
        help: "Their bus bandwidth",
        table: "performance",
        column: "busbw_gbps",
        factor: 1e9,
        labels: OPERATION_LABELS,
    },
    Metric {
        name: "caused_wait_seconds",
        help: "How long others waited for a rank in the window",
        table: "stragglers",
        column: "caused_wait_us",
        factor: 1e-6,
        labels: RANK_LABELS,
    },
    Metric {
        name: "straggler",
        help: "1 if the rank is to blame",
        table: "stragglers",
        column: "blamed",
        factor: 1.0,
        labels: RANK_LABELS,
    },
    Metric {
        name: "pipeline_bubble_ratio",
        help: "The share of the pipeline's time that a stage is idle",
        table: "stages",
        column: "bubble_pct",
        factor: 0.01,
        labels: &["stage"],
    },
];

pub fn write(report: &Worded, out: &mut impl Write) -> io::Result<()> {
    count("ranks", "Ranks in the capture", report.table("ranks").len() as u64, out)?;
    count("findings", "What is wrong with the job", report.findings.len() as u64, out)?;
    count("hangs", "Operations that hang", report.table("hangs").len() as u64, out)?;
    count("lost_events", "Events lost in the window", report.lost_events, out)?;
    header("stalled", "1 for a rank at the root of a hang", out)?;
    for rank in &report.stalled_ranks {
        writeln!(out, "cclscope_stalled{{rank=\"{rank}\"}} 1")?;
    }
    for metric in &METRICS {
        header(metric.name, metric.help, out)?;
        for row in report.table(metric.table).rows().take(MOST_SERIES) {
            series(metric, row, out)?;
        }
    }
    Ok(())
}

fn header(name: &str, help: &str, out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "# HELP cclscope_{name} {help}.\n# TYPE cclscope_{name} gauge")
}

fn count(name: &str, help: &str, count: u64, out: &mut impl Write) -> io::Result<()> {
    header(name, help, out)?;
    writeln!(out, "cclscope_{name} {count}")
}

/// A value that is unknown has no series.
fn series(metric: &Metric, row: Row, out: &mut impl Write) -> io::Result<()> {
    let value = match cell(row, metric.column) {
        Cell::Bool(holds) => Some(f64::from(holds)),
        other => other.number(),
    };
    let Some(value) = value else { return Ok(()) };
    let labels: Vec<String> = metric.labels.iter().map(|column| label(row, column)).collect();
    writeln!(out, "cclscope_{}{{{}}} {}", metric.name, labels.join(","), value * metric.factor)
}

fn cell<'a>(row: Row<'a>, column: &str) -> Cell<'a> {
    row.get(column).expect("a metric names columns of its table")
}

fn label(row: Row, column: &str) -> String {
    let escaped = one_line(&cells::in_full(cell(row, column))).replace('\\', "\\\\").replace('"', "\\\"");
    format!("{column}=\"{escaped}\"")
}
