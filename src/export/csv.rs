//! One table as CSV.

use super::cells;
use crate::analysis::table::{Cell, Table};
use std::io::{self, Write};

/// A spreadsheet would run text that starts with one of these as a formula.
const FORMULA_STARTS: [char; 6] = ['=', '+', '-', '@', '\t', '\r'];

fn field(cell: Cell) -> String {
    match cell {
        Cell::Text(text) if text.trim_start_matches(' ').starts_with(FORMULA_STARTS) => format!("'{text}"),
        _ => cells::in_full(cell),
    }
}

pub fn write(table: &Table, out: impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(table.columns().iter().map(|column| column.name))?;
    for row in table.rows() {
        writer.write_record(row.cells().map(field))?;
    }
    writer.flush()
}
