//! A report as JSON, a row to a line.

use super::worded::Worded;
use crate::analysis::table::Table;
use crate::model::REPORT_START;
use serde::Serialize;
use std::io::{self, Write};

pub fn write(report: &Worded, out: &mut impl Write) -> io::Result<()> {
    write!(out, "{REPORT_START}\"{}\"", env!("CARGO_PKG_VERSION"))?;
    member("verdict", &report.verdict(), out)?;
    member("findings", &report.findings, out)?;
    member("unjudged", &report.unjudged, out)?;
    member("replay", &report.replay, out)?;
    member("summary", &report.summary, out)?;
    member("stalled_ranks", &report.stalled_ranks, out)?;
    member("lost_events", &report.lost_events, out)?;
    member("warnings", &report.warnings, out)?;
    member("notes", &report.notes, out)?;
    for each in &report.tables {
        out.write_all(b",\n")?;
        table(each, out)?;
    }
    out.write_all(b"}\n")
}

pub fn member(key: &str, value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    write!(out, ",\n\"{key}\": ")?;
    Ok(serde_json::to_writer(out, value)?)
}

/// Writes a table as a member of an object.
pub fn table(table: &Table, out: &mut impl Write) -> io::Result<()> {
    write!(out, "\"{}\": [", table.key())?;
    let keys: Vec<String> = table.columns().iter().map(|column| format!("\"{}\": ", column.name)).collect();
    for (index, row) in table.rows().enumerate() {
        out.write_all(if index == 0 { b"\n  {" } else { b",\n  {" })?;
        for (column, cell) in row.cells().enumerate() {
            if column > 0 {
                out.write_all(b", ")?;
            }
            out.write_all(keys[column].as_bytes())?;
            serde_json::to_writer(&mut *out, &cell)?;
        }
        out.write_all(b"}")?;
    }
    out.write_all(b"]")
}
