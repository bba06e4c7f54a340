//! A report's tables as text. `overview.rs` has what comes before them.

use super::cells;
use super::overview::{joined, shortened};
use super::worded::Worded;
use crate::analysis::table::Table;
use crate::model::one_line;

/// These keep the default text to a few screens.
const MOST_ROWS: usize = 16;
const MOST_CELL_CHARACTERS: usize = 72;
const WIDTH: usize = 120;
/// These tables are for looking things up, and their first rows say little. Only `--table` prints them.
const LEFT_OUT: [&str; 7] =
    ["collectives", "transfers", "launcher_inputs", "communicators", "connections", "setup", "health"];
/// A table that knows this column is printed all the same, since a wrong transport explains many slow jobs.
const TELLING_COLUMN: &str = "transports";
const GUTTER: &str = "  ";

/// The first rows of each table.
pub fn tables(report: &Worded) -> String {
    let printed = report.tables.iter().filter(|table| is_printed(table));
    joined(printed.map(|table| layout(table, MOST_ROWS, MOST_CELL_CHARACTERS)))
}

fn is_printed(table: &Table) -> bool {
    if !LEFT_OUT.contains(&table.key()) {
        return !table.is_empty();
    }
    let telling = table.columns().iter().position(|column| column.name == TELLING_COLUMN);
    telling.is_some_and(|column| cells::known_columns(table).contains(&column))
}

/// The first rows of a table, with their cells uncut.
pub fn table(table: &Table, most_rows: usize) -> String {
    layout(table, most_rows, usize::MAX)
}

/// A column's heading and cells, each padded to its width.
struct PaddedColumn {
    width: usize,
    lines: Vec<String>,
}

impl PaddedColumn {
    fn new(table: &Table, index: usize, rows: usize, most_characters: usize) -> PaddedColumn {
        let column = table.columns()[index];
        let mut texts = vec![column.name.to_owned()];
        for row in table.rows().take(rows) {
            texts.push(shortened(one_line(&cells::short(row.cell(index))), most_characters));
        }
        let width = texts.iter().map(|text| text.chars().count()).max().unwrap_or(0);
        let mut lines = Vec::new();
        for text in texts {
            let padding = " ".repeat(width - text.chars().count());
            lines.push(if cells::has_numbers(column) {
                format!("{GUTTER}{padding}{text}")
            } else {
                format!("{GUTTER}{text}{padding}")
            });
        }
        PaddedColumn { width: GUTTER.len() + width, lines }
    }
}

/// Columns that don't fit continue below, after the ones that name a row.
fn layout(table: &Table, most_rows: usize, most_characters: usize) -> String {
    let rows = table.len().min(most_rows);
    let known = cells::known_columns(table);
    let columns: Vec<_> = known.iter().map(|&index| PaddedColumn::new(table, index, rows, most_characters)).collect();
    let naming_columns = if table.columns()[0].name == "rank" { 1 } else { 2 };
    let (names, rest) = columns.split_at(columns.len().min(naming_columns));
    let room = WIDTH.saturating_sub(names.iter().map(|column| column.width).sum());

    let mut lines = vec![format!("{} ({})", table.title(), table.key())];
    for (index, block) in blocks(rest, room).into_iter().enumerate() {
        if index > 0 {
            lines.push(String::new());
        }
        for line in 0..=rows {
            let text: String = names.iter().chain(block).map(|column| column.lines[line].as_str()).collect();
            lines.push(text.trim_end().to_owned());
        }
    }
    if table.len() > rows {
        lines.push(format!("{GUTTER}and {} more: --table {} prints all", table.len() - rows, table.key()));
    }
    lines.join("\n")
}

/// Parts the columns into blocks that fit into `room`, or have one column. There is always a block.
fn blocks(columns: &[PaddedColumn], room: usize) -> Vec<&[PaddedColumn]> {
    let mut blocks = Vec::new();
    let mut start = 0;
    let mut width = 0;
    for (index, column) in columns.iter().enumerate() {
        if index > start && width + column.width > room {
            blocks.push(&columns[start..index]);
            start = index;
            width = 0;
        }
        width += column.width;
    }
    blocks.push(&columns[start..]);
    blocks
}
