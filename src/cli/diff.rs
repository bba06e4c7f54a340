//! `cclscope diff`.

use super::inputs::InputArgs;
use crate::analysis::diff::Diff;
use crate::analysis::diff::saved::SavedReport;
use crate::analysis::{Options, Rules};
use crate::export::html::{self, Side};
use crate::export::{self, file, json};
use crate::input::text;
use crate::profile::Inputs;
use anyhow::{Result, ensure};
use std::io::Write;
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
    /// Also write a page with the two runs side by side: .html
    #[arg(short, long, value_name = "FILE", value_parser = page_path)]
    output: Option<PathBuf>,
}

fn page_path(text: &str) -> Result<PathBuf, &'static str> {
    let is_page = Path::new(text).extension().is_some_and(|ending| ending.eq_ignore_ascii_case("html"));
    is_page.then(|| text.into()).ok_or("it must end in .html")
}

/// None if the file is not a report's JSON.
fn saved_report(path: &Path) -> Option<SavedReport> {
    serde_json::from_slice(&text::read(path, None).ok()?.bytes).ok()
}

fn read(path: &Path, args: &Args) -> Result<Side> {
    let name = Inputs::name_of(path);
    if let Some(report) = saved_report(path) {
        let is_output =
            args.output.as_ref().is_some_and(|output| output.canonicalize().ok() == path.canonicalize().ok());
        ensure!(!is_output, "{} is one of the inputs, and would be overwritten", path.display());
        return Ok(Side { name, report, precision: None });
    }
    let inputs = InputArgs::of(path).open()?;
    if let Some(output) = &args.output {
        inputs.protect(output)?;
    }
    let report = super::report::build(inputs, Options { warmup: args.warmup, ..Options::default() })?;
    super::warn_all(&Vec::from_iter(report.warnings.iter().map(|warning| format!("{}: {warning}", path.display()))));
    // It goes through JSON too, so that an input and its saved report have the very same numbers.
    let mut saved = Vec::new();
    json::write(&report, &mut saved)?;
    Ok(Side { name, report: serde_json::from_slice(&saved)?, precision: Some(report.plots.precision) })
}

pub fn run(args: Args) -> Result<u8> {
    let a = read(&args.a, &args)?;
    let b = read(&args.b, &args)?;
    let diff = Diff::new(&a.report, &b.report, args.threshold, &Rules::default());
    ensure!(
        diff.has_compared_anything(),
        "{} and {} have no timed operation of one kind and size in common, and no steps to compare. Give two runs \
         of the same job",
        args.a.display(),
        args.b.display()
    );
    if let Some(path) = &args.output {
        file::write(path, |out| out.write_all(html::diff_page(&diff, &a, &b).as_bytes()))?;
    }
    if args.json {
        super::print_data(|out| export::diff::write_json(&diff, out))?;
    } else {
        super::say(&export::diff::text(&diff));
        if let Some(path) = &args.output {
            super::say(&format!("Wrote {}", path.display()));
        }
    }
    Ok(if diff.is_worse() { super::values::WORSE } else { 0 })
}
