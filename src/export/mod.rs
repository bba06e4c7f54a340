//! One module for each output format.

pub mod csv;
pub mod html;
pub mod json;
pub mod kineto;
pub mod parquet;
pub mod prometheus;
pub mod terminal;
pub mod timeline;
pub mod xlsx;

use crate::model::job::rank_list;
use serde_json::Value;

/// A cell for people: about four digits of a fraction, and a dash for what is unknown.
fn short(cell: &Value) -> String {
    match cell {
        Value::Null => "-".to_owned(),
        Value::String(text) => text.clone(),
        Value::Bool(holds) => if *holds { "yes" } else { "no" }.to_owned(),
        Value::Array(ranks) => rank_list(ranks.iter().filter_map(Value::as_u64).map(|rank| rank as u32)),
        Value::Number(number) if number.is_f64() => match number.as_f64().unwrap_or(0.0) {
            value if value == 0.0 || value.abs() >= 100.0 => format!("{value:.1}"),
            value => format!("{value:.*}", (2.0 - value.abs().log10().floor()) as usize),
        },
        _ => cell.to_string(),
    }
}

/// A cell that is no number, in full, for a spreadsheet.
fn in_full(cell: &Value) -> String {
    match cell {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(ranks) => ranks.iter().map(Value::to_string).collect::<Vec<_>>().join(" "),
        _ => cell.to_string(),
    }
}

/// The columns in which anything is known.
fn known_columns(table: &crate::analysis::table::Table) -> Vec<usize> {
    (0..table.columns.len()).filter(|&column| table.rows.iter().any(|row| !row[column].is_null())).collect()
}
