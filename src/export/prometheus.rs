//! A report as Prometheus's text, for node_exporter's textfile collector.

use super::cells;
use super::worded::{Verdict, Worded};
use super::wording::Finding;
use crate::analysis::table::{Cell, Row};
use crate::model::{Rank, one_line, rank_list};
use std::collections::BTreeMap;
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
    verdict(report, out)?;
    findings(report, out)?;
    steps(report, out)?;
    for metric in &METRICS {
        header(metric.name, metric.help, out)?;
        for row in report.table(metric.table).rows().take(MOST_SERIES) {
            series(metric, row, out)?;
        }
    }
    Ok(())
}

/// A reason has figures that change at each look, so it is no label.
fn verdict(report: &Worded, out: &mut impl Write) -> io::Result<()> {
    header("verdict", "1 for the job's verdict, and 0 for the others", out)?;
    for each in Verdict::ALL {
        writeln!(out, "cclscope_verdict{{{}}} {}", quoted("verdict", each.name()), u8::from(each == report.verdict()))?;
    }
    let mut reasons: BTreeMap<&str, usize> = BTreeMap::new();
    for each in &report.unjudged {
        *reasons.entry(each.check).or_default() += 1;
    }
    header("unjudged", "For how many reasons a check could not run", out)?;
    for (check, count) in reasons {
        writeln!(out, "cclscope_unjudged{{{}}} {count}", quoted("check", check))?;
    }
    Ok(())
}

/// Findings with equal labels are one series, with the first one's gain: Prometheus refuses a file that has one twice.
fn findings(report: &Worded, out: &mut impl Write) -> io::Result<()> {
    let mut gains = BTreeMap::new();
    for finding in report.findings.iter().take(MOST_SERIES) {
        gains.entry(finding_labels(finding)).or_insert(finding.gain_pct);
    }
    header("finding", "1 for each finding", out)?;
    for labels in gains.keys() {
        writeln!(out, "cclscope_finding{{{labels}}} 1")?;
    }
    header("finding_gain_ratio", "The share of the step that its fix would save", out)?;
    for (labels, gain) in &gains {
        if let Some(percent) = gain {
            writeln!(out, "cclscope_finding_gain_ratio{{{labels}}} {}", percent / 100.0)?;
        }
    }
    Ok(())
}

fn finding_labels(finding: &Finding) -> String {
    let labels = [
        quoted("kind", finding.kind),
        quoted("cause", &finding.cause),
        quoted("ranks", &rank_list(finding.ranks.iter().copied().map(Rank)).replace(", ", ",")),
        quoted("hosts", &finding.hosts.join(",")),
    ];
    labels.join(",")
}

fn steps(report: &Worded, out: &mut impl Write) -> io::Result<()> {
    let replay = &report.replay;
    count("steps", "The steps that the job was judged by", replay.whole_steps().unwrap_or(0) as u64, out)?;
    for (name, help, micros) in [
        ("step_seconds", "Their mean duration", replay.measured_step_us),
        ("ideal_step_seconds", "The same if all ranks, stages and links were alike", replay.ideal_step_us),
    ] {
        header(name, help, out)?;
        if let Some(micros) = replay.whole_steps().and(micros) {
            writeln!(out, "cclscope_{name} {}", micros / 1e6)?;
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
    quoted(column, &cells::in_full(cell(row, column)))
}

fn quoted(name: &str, value: &str) -> String {
    format!("{name}=\"{}\"", one_line(value).replace('\\', "\\\\").replace('"', "\\\""))
}
