//! Keeps docs/tables.md equal to what the declarations of the tables say.

use crate::analysis::diff::causes::PhaseRow;
use crate::analysis::diff::operations::DiffRow;
use crate::analysis::table::{ColumnType, Table};
use crate::analysis::waits::rows::PathPartRow;
use crate::analysis::{Options, Report};
use crate::model::Job;

const INTRODUCTION: &str = "\
<!-- Generated from the rows' structs in src/analysis: CCLSCOPE_TEST_BLESS=1 cargo test reference_page -->
# Tables and columns

This page explains each table and column of [the report](report.md). They are the same in every output format and in
[the APIs](api.md). `path_parts` comes from `cclscope waits`, and the last two tables from `cclscope diff`.

Times are in microseconds. Bandwidths are in GB/s, that is 10⁹ bytes a second. Sizes and bandwidths are defined as in
nccl-tests. An unknown value is `null`. Percentiles use the nearest-rank method.
";

fn type_name(column_type: ColumnType) -> &'static str {
    match column_type {
        ColumnType::Integer => "integer",
        ColumnType::Float => "float",
        ColumnType::Text => "text",
        ColumnType::Bool => "boolean",
        ColumnType::Ranks => "list of ranks",
        ColumnType::Texts => "list of texts",
    }
}

/// The tables have the same columns.
fn section(tables: &[Table]) -> String {
    let keys = Vec::from_iter(tables.iter().map(Table::key)).join(", ");
    let titles = Vec::from_iter(tables.iter().map(Table::title)).join(". ");
    let mut text = format!("\n## {keys}\n\n**{titles}.** {}\n\n", tables[0].description());
    text += "| Column | Type | Meaning |\n|---|---|---|\n";
    for column in tables[0].columns() {
        text += &format!("| `{}` | {} | {} |\n", column.name, type_name(column.column_type), column.description);
    }
    text
}

fn page() -> String {
    let mut tables = Report::new(&Job::default(), Options::default()).tables;
    tables.push(Table::new(Vec::<PathPartRow>::new()));
    tables.push(Table::new(Vec::<PhaseRow>::new()));
    tables.push(Table::new(Vec::<DiffRow>::new()));
    let sections = tables.chunk_by(|a, b| a.columns() == b.columns()).map(section);
    INTRODUCTION.to_owned() + &sections.collect::<String>()
}

#[test]
fn the_reference_page_has_every_table_and_column() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/tables.md");
    if std::env::var_os("CCLSCOPE_TEST_BLESS").is_some() {
        std::fs::write(path, page()).unwrap();
    }
    let is_current = std::fs::read_to_string(path).unwrap() == page();
    assert!(is_current, "docs/tables.md is out of date: its first line says how to rewrite it");
}
