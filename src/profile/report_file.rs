//! Writes a report in the format that a file's name asks for.

use crate::export::{Worded, csv, file, html, json, parquet, xlsx};
use anyhow::{Result, anyhow};
use std::io::{self, Write};
use std::path::Path;

/// What a format that holds one table has, unless the user names another.
const DEFAULT_TABLE: &str = "collectives";

#[derive(Clone, Copy)]
pub enum ReportFormat {
    Html,
    Xlsx,
    Json,
    Csv,
    Parquet,
}

impl ReportFormat {
    /// An error is for the user.
    pub fn of(path: &Path) -> Result<ReportFormat, &'static str> {
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("html") => Ok(ReportFormat::Html),
            Some("xlsx") => Ok(ReportFormat::Xlsx),
            Some("json") => Ok(ReportFormat::Json),
            Some("csv") => Ok(ReportFormat::Csv),
            Some("parquet") => Ok(ReportFormat::Parquet),
            _ => Err("it must end in .html, .xlsx, .csv, .parquet or .json"),
        }
    }
}

/// `table` is the key of one of the report's tables.
pub fn save_report(report: &Worded, path: &Path, table: Option<&str>) -> Result<()> {
    let format = ReportFormat::of(path).map_err(|cause| anyhow!("can't write {}: {cause}", path.display()))?;
    let table = report.table(table.unwrap_or(DEFAULT_TABLE));
    file::write(path, |out| match format {
        ReportFormat::Html => out.write_all(html::page(report).as_bytes()),
        ReportFormat::Xlsx => out.write_all(&xlsx::workbook(report).map_err(io::Error::other)?),
        ReportFormat::Json => json::write(report, out),
        ReportFormat::Csv => csv::write(table, out),
        ReportFormat::Parquet => parquet::write_table(table, out),
    })
}
