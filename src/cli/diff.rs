//! `cclscope diff`.

use super::inputs::InputArgs;
use crate::analysis::diff::Diff;
use crate::analysis::diff::saved::SavedReport;
use crate::analysis::{Options, Rules};
use crate::export::{self, json};
use crate::input::text;
use anyhow::{Result, ensure};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 3 if B is worse: its step or an operation is slower by more than the threshold, or only B hangs.\n\nExample:\n  cclscope diff before after --threshold 5"
)]
pub struct Args {
    /// The run to compare with: an input of `report`, or a report's JSON
    a: PathBuf,
    /// The run to judge, likewise
    b: PathBuf,
    /// By how many percent the mean step or a median latency may rise
    #[arg(long, value_name = "PERCENT", default_value_t = 10.0, value_parser = super::values::not_negative)]
    threshold: f64,
    /// Leave out the first N operations of each kind and size
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// None if the file is not a report's JSON.
fn saved_report(path: &Path) -> Option<SavedReport> {
    serde_json::from_slice(&text::read(path, None).ok()?.bytes).ok()
}

fn read(path: &Path, warmup: usize) -> Result<SavedReport> {
    if let Some(saved) = saved_report(path) {
        return Ok(saved);
    }
    let report = super::report::build(InputArgs::of(path).open()?, Options { warmup, ..Options::default() })?;
    super::warn_all(&Vec::from_iter(report.warnings.iter().map(|warning| format!("{}: {warning}", path.display()))));
    // It goes through JSON too, so that an input and its saved report have the very same numbers.
    let mut saved = Vec::new();
    json::write(&report, &mut saved)?;
    Ok(serde_json::from_slice(&saved)?)
}

pub fn run(args: Args) -> Result<u8> {
    let a = read(&args.a, args.warmup)?;
    let b = read(&args.b, args.warmup)?;
    let diff = Diff::new(&a, &b, args.threshold, &Rules::default());
    ensure!(
        diff.has_compared_anything(),
        "{} and {} have no timed operation of one kind and size in common, and no steps to compare. Give two runs \
         of the same job",
        args.a.display(),
        args.b.display()
    );
    if args.json {
        super::print_data(|out| export::diff::write_json(&diff, out))?;
    } else {
        super::say(&export::diff::text(&diff));
    }
    Ok(if diff.is_worse() { super::values::WORSE } else { 0 })
}
