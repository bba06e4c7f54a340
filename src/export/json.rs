//! A report as JSON, a row to a line.

use crate::analysis::Report;
use crate::analysis::table::Table;
use serde_json::json;
use std::io::{self, Write};

/// As a member of an object.
pub fn table(table: &Table, out: &mut impl Write) -> io::Result<()> {
    write!(out, "\"{}\": [", table.key)?;
    for (index, row) in table.rows.iter().enumerate() {
        out.write_all(if index == 0 { b"\n  " } else { b",\n  " })?;
        for (index, (column, cell)) in table.columns.iter().zip(row).enumerate() {
            write!(out, "{}\"{column}\": {cell}", if index == 0 { "{" } else { ", " })?;
        }
        out.write_all(b"}")?;
    }
    out.write_all(b"]")
}

pub fn write(report: &Report, out: &mut impl Write) -> io::Result<()> {
    write!(out, "{{\"cclscope\": \"{}\"", env!("CARGO_PKG_VERSION"))?;
    let members = [
        ("findings", json!(report.findings)),
        ("summary", json!(report.summary)),
        ("stalled_ranks", json!(report.stalled_ranks)),
        ("lost_events", json!(report.lost_events)),
        ("warnings", json!(report.warnings)),
        ("notes", json!(report.notes)),
    ];
    members.iter().try_for_each(|(key, value)| write!(out, ",\n\"{key}\": {value}"))?;
    for each in &report.tables {
        out.write_all(b",\n")?;
        table(each, out)?;
    }
    out.write_all(b"}\n")
}
