//! `cclscope report`.

use super::inputs::InputArgs;
use super::{progress, values};
use crate::analysis::{Options, TABLES};
use crate::export::overview::{self, Medium};
use crate::export::{Worded, json, terminal};
use crate::model::Nanos;
use crate::profile::{Inputs, ReportFormat, analyse, read_baseline, save_report};
use anyhow::Result;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cclscope report capture\n  cclscope report capture pytorch-traces -o report.html")]
pub struct Args {
    #[command(flatten)]
    pub inputs: InputArgs,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Write it to a file: .html, .xlsx, .csv, .parquet or .json
    #[arg(short, long, value_name = "FILE", value_parser = output_path)]
    pub output: Option<PathBuf>,
    /// The one table to print in full, or to write as CSV or Parquet [default for those: collectives]
    #[arg(long, value_name = "NAME", value_parser = TABLES, conflicts_with = "json")]
    pub table: Option<String>,
    /// Print the first rows of every table too. That is the default if the output is not a terminal
    #[arg(long, conflicts_with_all = ["json", "table", "output"])]
    pub tables: bool,
    /// Leave the first N operations of each kind and size out of performance and blame
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub warmup: usize,
    /// After how long a wait is a hang [default: 0.5, or twice the job's own long waits]
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    pub hang_timeout: Option<Nanos>,
    /// A good run to compare the bandwidth with: the output of nccl-tests, or an earlier capture
    #[arg(long, value_name = "INPUT")]
    pub baseline: Option<PathBuf>,
    /// Exit with 3 if there is a finding
    #[arg(long)]
    pub fail_on_finding: bool,
}

fn output_path(text: &str) -> Result<PathBuf, &'static str> {
    ReportFormat::of(Path::new(text)).map(|_| text.into())
}

/// It takes the inputs, so that their memory is free for the analysis.
pub fn build(inputs: Inputs, options: Options) -> Result<Worded> {
    let job = inputs.job()?;
    inputs.remove_scratch();
    let input_names = inputs.names();
    drop_in_background(inputs);
    let report = Worded { input_names, ..progress::during("Analysing", || analyse(&job, options)) };
    drop_in_background(job);
    Ok(report)
}

/// Freeing a large job takes seconds, which the user need not wait for.
fn drop_in_background(value: impl Send + 'static) {
    rayon::spawn(move || drop(value));
}

pub fn run(args: Args) -> Result<u8> {
    let inputs = args.inputs.open()?;
    if let Some(path) = &args.output {
        inputs.protect(path)?;
    }
    let baseline = read_baseline(args.baseline.as_deref(), args.warmup, args.output.as_deref())?;
    let report = build(inputs, Options { warmup: args.warmup, hang_timeout: args.hang_timeout, baseline })?;
    super::warn_all(&report.warnings);
    if let Some(path) = &args.output {
        progress::during("Writing", || save_report(&report, path, args.table.as_deref()))?;
    }
    let medium = super::medium();
    match (&args.output, &args.table) {
        _ if args.json => super::print_data(|out| json::write(&report, out))?,
        (Some(path), _) => {
            super::say(&overview::joined([overview::headline(&report, medium), format!("Wrote {}", path.display())]))
        }
        (None, Some(table)) => super::say(&terminal::table(report.table(table), usize::MAX)),
        (None, None) => {
            let first_screen = overview::first_screen(&report, &args.inputs.as_typed(), medium);
            let has_tables = args.tables || medium == Medium::Stream;
            super::say(&overview::joined(
                [first_screen].into_iter().chain(has_tables.then(|| terminal::tables(&report))),
            ));
        }
    }
    Ok(if args.fail_on_finding && !report.findings.is_empty() { values::WORSE } else { 0 })
}
