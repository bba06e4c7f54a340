//! A table's cells as text.

use super::units;
use crate::analysis::table::{Cell, Column, ColumnType, Table};
use crate::model::{Rank, rank_list};

/// For people: a fraction is rounded, a long list is cut, and what is unknown is a dash.
pub fn short(cell: Cell) -> String {
    match cell {
        Cell::Null => "-".to_owned(),
        Cell::Integer(value) => value.to_string(),
        Cell::Float(value) => units::decimal(value),
        Cell::Text(text) => text.to_owned(),
        Cell::Bool(true) => "yes".to_owned(),
        Cell::Bool(false) => "no".to_owned(),
        Cell::Ranks(ranks) => rank_list(ranks.iter().copied().map(Rank)),
        Cell::Texts(texts) => texts.join(", "),
    }
}

/// For programs. Numbers are as JSON has them.
pub fn in_full(cell: Cell) -> String {
    match cell {
        Cell::Null => String::new(),
        Cell::Integer(value) => value.to_string(),
        Cell::Float(value) => serde_json::Value::from(value).to_string(),
        Cell::Text(text) => text.to_owned(),
        Cell::Bool(value) => value.to_string(),
        Cell::Ranks(ranks) => ranks.iter().map(u32::to_string).collect::<Vec<_>>().join(" "),
        Cell::Texts(texts) => texts.join(" "),
    }
}

/// The indices of the columns in which anything is known.
pub fn known_columns(table: &Table) -> Vec<usize> {
    (0..table.columns().len()).filter(|&column| table.rows().any(|row| row.cell(column) != Cell::Null)).collect()
}

/// Numbers are aligned on the right.
pub fn has_numbers(column: Column) -> bool {
    matches!(column.column_type, ColumnType::Integer | ColumnType::Float)
}
