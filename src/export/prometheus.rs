//! A report as Prometheus's text, for node_exporter's textfile collector.

use crate::analysis::Report;
use serde_json::Value;
use std::io::{self, Write};

/// A metric's name and help, its table and column, what that is multiplied by, and the columns that are its labels.
type Metric = (&'static str, &'static str, &'static str, &'static str, f64, &'static [&'static str]);

const KIND: &[&str] = &["op", "bytes", "dtype", "comm", "algorithm", "protocol"];
const METRICS: [Metric; 6] = [
    ("operations", "Operations in the window", "performance", "count", 1.0, KIND),
    ("latency_seconds", "Their mean latency", "performance", "mean_us", 1e-6, KIND),
    ("bus_bytes_per_second", "Their bus bandwidth", "performance", "busbw_gbps", 1e9, KIND),
    (
        "caused_wait_seconds",
        "How long others waited for a rank in the window",
        "stragglers",
        "caused_wait_us",
        1e-6,
        &["rank", "host"],
    ),
    ("straggler", "1 if the rank is to blame", "stragglers", "blamed", 1.0, &["rank", "host"]),
    (
        "pipeline_bubble_ratio",
        "The share of the pipeline's time that a stage is idle",
        "stages",
        "bubble_pct",
        0.01,
        &["stage"],
    ),
];
/// Of each metric, the worst. A job may have a size for every token count.
const MOST_SERIES: usize = 200;

fn label(cell: &Value) -> String {
    super::in_full(cell).replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n")
}

pub fn write(report: &Report, out: &mut impl Write) -> io::Result<()> {
    let head = |out: &mut dyn Write, name: &str, help: &str| {
        writeln!(out, "# HELP cclscope_{name} {help}.\n# TYPE cclscope_{name} gauge")
    };
    let counts = [
        ("ranks", "Ranks in the capture", report.table("ranks").rows.len() as u64),
        ("findings", "What is wrong with the job", report.findings.len() as u64),
        ("hangs", "Operations that hang", report.table("hangs").rows.len() as u64),
        ("lost_events", "Events lost in the window", report.lost_events),
    ];
    counts.iter().try_for_each(|(name, help, count)| {
        head(out, name, help).and_then(|()| writeln!(out, "cclscope_{name} {count}"))
    })?;
    head(out, "stalled", "1 for a rank at the root of a hang")?;
    report.stalled_ranks.iter().try_for_each(|rank| writeln!(out, "cclscope_stalled{{rank=\"{rank}\"}} 1"))?;
    for (name, help, table, column, factor, labels) in METRICS {
        head(out, name, help)?;
        let table = report.table(table);
        for row in table.rows.iter().take(MOST_SERIES) {
            let cell = table.cell(row, column);
            let Some(value) = cell.as_f64().or(cell.as_bool().map(f64::from)) else { continue };
            let labels: Vec<_> =
                labels.iter().map(|&key| format!("{key}=\"{}\"", label(table.cell(row, key)))).collect();
            writeln!(out, "cclscope_{name}{{{}}} {}", labels.join(","), value * factor)?;
        }
    }
    Ok(())
}
