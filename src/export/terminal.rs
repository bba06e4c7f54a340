//! A report as text: what it says, and the start of each table.

use crate::analysis::Report;
use crate::analysis::table::Table;
use std::fmt::Write;

const MOST_ROWS: usize = 16;
const MOST_FINDINGS: usize = 10;
const MOST_CELL: usize = 72;
const WIDTH: usize = 120;

/// Columns that don't fit continue below, after the first ones again.
pub fn table(table: &Table, most_rows: usize) -> String {
    let shown = &table.rows[..table.rows.len().min(most_rows)];
    let column = |index: usize| {
        let cells = shown.iter().map(|row| super::short(&row[index]).replace('\n', "\\n"));
        let cells = cells.map(|cell| {
            if most_rows == MOST_ROWS && cell.chars().count() > MOST_CELL {
                cell.chars().take(MOST_CELL - 3).chain(['.'; 3]).collect()
            } else {
                cell
            }
        });
        let cells: Vec<String> = [table.columns[index].to_owned()].into_iter().chain(cells).collect();
        let width = cells.iter().map(|cell| cell.chars().count()).max().unwrap_or(0);
        let is_number = table.rows.iter().any(|row| row[index].is_number());
        (
            width + 2,
            cells
                .iter()
                .map(|cell| if is_number { format!("  {cell:>width$}") } else { format!("  {cell:<width$}") })
                .collect::<Vec<_>>(),
        )
    };
    let columns: Vec<_> = super::known_columns(table).into_iter().map(column).collect();
    let (keys, mut rest) = columns.split_at(columns.len().min(if table.columns[0] == "rank" { 1 } else { 2 }));
    let mut text = format!("{} ({})", table.title, table.key);
    loop {
        let mut width: usize = keys.iter().map(|column| column.0).sum();
        let fits = |column: &&(usize, Vec<String>)| {
            width += column.0;
            width <= WIDTH
        };
        let count = rest.iter().take_while(fits).count();
        let (block, later) = rest.split_at(count.max(1).min(rest.len()));
        for line in 0..=shown.len() {
            let _ = write!(
                text,
                "\n{}",
                keys.iter().chain(block).map(|column| column.1[line].as_str()).collect::<String>().trim_end()
            );
        }
        if later.is_empty() {
            break;
        }
        rest = later;
        text.push('\n');
    }
    if table.rows.len() > shown.len() {
        let _ = write!(text, "\n  and {} more: --table {} prints all", table.rows.len() - shown.len(), table.key);
    }
    text
}

pub fn headline(report: &Report) -> String {
    let mut lines: Vec<String> =
        report.findings.iter().take(MOST_FINDINGS).map(|finding| finding.text.clone()).collect();
    lines.extend(
        report
            .findings
            .len()
            .checked_sub(MOST_FINDINGS + 1)
            .map(|more| format!("There are {} more findings, which --json has.", more + 1)),
    );
    lines.extend(report.summary.iter().cloned());
    lines.extend((report.lost_events > 0).then(|| format!("{} events were lost.", report.lost_events)));
    lines.join("\n")
}

pub fn text(report: &Report) -> String {
    let is_shown = |table: &&Table| {
        !table.rows.is_empty() && !["collectives", "transfers", "launcher_inputs"].contains(&table.key)
    };
    let tables = report.tables.iter().filter(is_shown).map(|each| table(each, MOST_ROWS));
    let parts = [headline(report)].into_iter().chain(tables).chain([report.notes.join("\n")]);
    parts.filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}
