//! One table as CSV.

use super::cells;
use crate::analysis::table::{Cell, Table};
use crate::model::one_line;
use std::io::{self, Write};

/// A spreadsheet would run text that starts with one of these as a formula.
const FORMULA_STARTS: [char; 4] = ['=', '+', '-', '@'];

/// Text is kept on one line, since a tool that splits the file into lines would take the rest for a row.
fn field(cell: Cell) -> String {
    let text = cells::in_full(cell);
    if !matches!(cell, Cell::Text(_) | Cell::Texts(_)) {
        return text;
    }
    let guard = if text.trim_start().starts_with(FORMULA_STARTS) { "'" } else { "" };
    format!("{guard}{}", one_line(&text))
}

pub fn write(table: &Table, out: impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(table.columns().iter().map(|column| column.name))?;
    for row in table.rows() {
        writer.write_record(row.cells().map(field))?;
    }
    writer.flush()
}
