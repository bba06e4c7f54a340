//! A report as an Excel workbook: what it says on the first sheet, and a sheet for each table.

use super::cells;
use super::worded::Worded;
use crate::analysis::table::{Cell, Row, Table};
use rust_xlsxwriter::{Format, FormatAlign, Workbook, Worksheet, XlsxError};

/// Excel's limits, less the header.
const MOST_ROWS: usize = 1_048_575;
const MOST_CHARACTERS: usize = 32_767;
/// The widths of the first sheet's columns, in characters.
const LABEL_WIDTH: u16 = 12;
const SENTENCE_WIDTH: u16 = 160;

pub fn workbook(report: &Worded) -> Result<Vec<u8>, XlsxError> {
    let mut book = Workbook::new();
    write_sentences(book.add_worksheet().set_name("summary")?, report)?;
    for table in &report.tables {
        let rows = Vec::from_iter(table.rows());
        for (index, part) in rows.chunks(MOST_ROWS).enumerate() {
            let name = if index == 0 { table.key().to_owned() } else { format!("{} {}", table.key(), index + 1) };
            write_rows(book.add_worksheet().set_name(name)?, table, part)?;
        }
    }
    book.save_to_buffer()
}

fn write_sentences(sheet: &mut Worksheet, report: &Worded) -> Result<(), XlsxError> {
    sheet.set_column_width(0, LABEL_WIDTH)?.set_column_width(1, SENTENCE_WIDTH)?;
    sheet.write_string(0, 0, "lost_events")?;
    sheet.write_number_with_format(0, 1, report.lost_events as f64, &Format::new().set_align(FormatAlign::Left))?;
    let mut labelled = Vec::new();
    for finding in &report.findings {
        labelled.push((finding.kind, &finding.text));
        labelled.extend(finding.details());
    }
    labelled.extend(report.unjudged.iter().map(|each| ("unjudged", &each.reason)));
    for (label, sentences) in [("summary", &report.summary), ("warning", &report.warnings), ("note", &report.notes)] {
        labelled.extend(sentences.iter().map(|sentence| (label, sentence)));
    }
    for (row, (label, sentence)) in (1..).zip(labelled).take(MOST_ROWS) {
        write_cell(sheet, row, 0, Cell::Text(label))?;
        write_cell(sheet, row, 1, Cell::Text(sentence))?;
    }
    Ok(())
}

fn write_rows(sheet: &mut Worksheet, table: &Table, rows: &[Row]) -> Result<(), XlsxError> {
    let names = table.columns().iter().map(|column| column.name);
    sheet.write_row_with_format(0, 0, names, &Format::new().set_bold())?.set_freeze_panes(1, 0)?;
    sheet.autofilter(0, 0, rows.len() as u32, table.columns().len() as u16 - 1)?;
    for (number, row) in (1..).zip(rows) {
        for (column, cell) in (0..).zip(row.cells()) {
            write_cell(sheet, number, column, cell)?;
        }
    }
    sheet.autofit();
    Ok(())
}

fn write_cell(sheet: &mut Worksheet, row: u32, column: u16, cell: Cell) -> Result<(), XlsxError> {
    match cell {
        Cell::Null => sheet,
        Cell::Bool(value) => sheet.write_boolean(row, column, value)?,
        Cell::Integer(value) => sheet.write_number(row, column, value as f64)?,
        Cell::Float(value) => sheet.write_number(row, column, value)?,
        Cell::Text(_) | Cell::Ranks(_) | Cell::Texts(_) => {
            let text: String = cells::in_full(cell).chars().take(MOST_CHARACTERS).collect();
            sheet.write_string(row, column, text)?
        }
    };
    Ok(())
}
