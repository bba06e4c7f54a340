//! `cclscope report`.

use super::Inputs;
use crate::analysis::{Options, Report, TABLES};
use crate::export::{csv, html, json, terminal, xlsx};
use crate::model::collect::Depth;
use crate::output;
use anyhow::Result;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

const FORMATS: [&str; 4] = ["html", "xlsx", "csv", "json"];

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cclscope report capture\n  cclscope report capture pytorch-traces -o report.html")]
pub struct Args {
    #[command(flatten)]
    pub inputs: Inputs,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Write it to a file: .html, .xlsx, .csv or .json
    #[arg(short, long, value_name = "FILE", value_parser = output_path)]
    pub output: Option<PathBuf>,
    /// The one table to print in full, or to write as CSV [default for CSV: collectives]
    #[arg(long, value_name = "NAME", value_parser = TABLES, conflicts_with = "json")]
    pub table: Option<String>,
    /// Leave the first N operations of each kind and size out of performance and blame
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub warmup: usize,
    /// After how long a wait is a hang [default: 0.5, or twice the job's own long waits]
    #[arg(long, value_name = "SECONDS", value_parser = super::not_negative)]
    pub hang_timeout: Option<f64>,
}

fn format_of(path: &Path) -> Option<&'static str> {
    FORMATS.into_iter().find(|format| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(format)))
}

fn output_path(text: &str) -> Result<PathBuf, &'static str> {
    format_of(Path::new(text)).map(|_| text.into()).ok_or("it must end in .html, .xlsx, .csv or .json")
}

pub fn build(inputs: &Inputs, options: Options) -> Result<Report> {
    let loaded = inputs.load(Depth::Everything)?;
    Ok(Report::new(&loaded.job, &loaded.instances, options))
}

pub fn save(report: &Report, path: &Path, table: Option<&str>) -> Result<()> {
    output::write(path, |out| match format_of(path) {
        Some("html") => out.write_all(html::page(report).as_bytes()),
        Some("xlsx") => out.write_all(&xlsx::workbook(report).map_err(io::Error::other)?),
        Some("csv") => csv::write(report.table(table.unwrap_or("collectives")), out),
        _ => json::write(report, out),
    })
}

pub fn run(args: Args) -> Result<()> {
    args.output.iter().try_for_each(|output| args.inputs.protect(output))?;
    let report = build(
        &args.inputs,
        Options { warmup: args.warmup, hang_timeout: args.hang_timeout.map(|seconds| (seconds * 1e9) as i64) },
    )?;
    report.warnings.iter().for_each(|warning| super::warn(warning));
    args.output.iter().try_for_each(|path| save(&report, path, args.table.as_deref()))?;
    match (&args.output, &args.table) {
        _ if args.json => super::print_data(|out| json::write(&report, out))?,
        (Some(path), _) => super::say(&format!("{}\nWrote {}", terminal::headline(&report), path.display())),
        (None, Some(table)) => super::say(&terminal::table(report.table(table), usize::MAX)),
        (None, None) => super::say(&terminal::text(&report)),
    }
    Ok(())
}
