//! One table as CSV.

use crate::analysis::table::Table;
use serde_json::Value;
use std::io::{self, Write};

/// A spreadsheet would run text that starts like a formula.
fn field(cell: &Value) -> String {
    let text = super::in_full(cell);
    if cell.is_string() && text.trim_start_matches(' ').starts_with(['=', '+', '-', '@', '\t', '\r']) {
        format!("'{text}")
    } else {
        text
    }
}

pub fn write(table: &Table, out: impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(&table.columns)?;
    table.rows.iter().try_for_each(|row| writer.write_record(row.iter().map(field)))?;
    writer.flush()
}
