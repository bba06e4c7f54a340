//! A report as an Excel workbook: what it says on the first sheet, and a sheet for each table.

use crate::analysis::Report;
use crate::analysis::table::Table;
use rust_xlsxwriter::{Format, Workbook, Worksheet, XlsxError};
use serde_json::Value;

/// Excel's limits, less the header.
const MOST_ROWS: usize = 1_048_575;
const MOST_CHARACTERS: usize = 32_767;

fn text(sheet: &mut Worksheet, row: u32, column: u16, text: &str) -> Result<(), XlsxError> {
    sheet.write_string(row, column, text.chars().take(MOST_CHARACTERS).collect::<String>()).map(drop)
}

fn add_table(book: &mut Workbook, table: &Table) -> Result<(), XlsxError> {
    let bold = Format::new().set_bold();
    for (index, rows) in table.rows.chunks(MOST_ROWS).enumerate() {
        let sheet = book.add_worksheet().set_name(if index == 0 {
            table.key.to_owned()
        } else {
            format!("{} {}", table.key, index + 1)
        })?;
        sheet.write_row_with_format(0, 0, table.columns.iter().copied(), &bold)?.set_freeze_panes(1, 0)?;
        sheet.autofilter(0, 0, rows.len() as u32, table.columns.len() as u16 - 1)?;
        for (number, row) in (1..).zip(rows) {
            for (column, cell) in (0..).zip(row) {
                match cell {
                    Value::Null => {}
                    Value::Bool(holds) => _ = sheet.write_boolean(number, column, *holds)?,
                    Value::Number(value) => _ = sheet.write_number(number, column, value.as_f64().unwrap_or(0.0))?,
                    _ => text(sheet, number, column, &super::in_full(cell))?,
                }
            }
        }
        sheet.autofit();
    }
    Ok(())
}

pub fn workbook(report: &Report) -> Result<Vec<u8>, XlsxError> {
    let mut book = Workbook::new();
    let sheet = book.add_worksheet().set_name("summary")?.set_column_width(0, 12)?.set_column_width(1, 160)?;
    sheet.write_string(0, 0, "lost_events")?.write_number_with_format(
        0,
        1,
        report.lost_events as f64,
        &Format::new().set_align(rust_xlsxwriter::FormatAlign::Left),
    )?;
    let kinds = [("summary", &report.summary), ("warning", &report.warnings), ("note", &report.notes)];
    let others = kinds.into_iter().flat_map(|(kind, lines)| lines.iter().map(move |line| (kind, line)));
    for (row, (kind, line)) in
        (1..).zip(report.findings.iter().map(|finding| (finding.kind, &finding.text)).chain(others).take(MOST_ROWS))
    {
        text(sheet, row, 0, kind)?;
        text(sheet, row, 1, line)?;
    }
    report.tables.iter().try_for_each(|table| add_table(&mut book, table))?;
    book.save_to_buffer()
}
