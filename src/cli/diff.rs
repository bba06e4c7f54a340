//! `cclscope diff`.

use super::{Inputs, report};
use crate::analysis::Options;
use crate::analysis::diff::{Run, compare};
use crate::export::{json, terminal};
use anyhow::{Result, ensure};
use std::io::Write;
use std::path::{Path, PathBuf};

/// Apart from a failure's and from bad usage's.
const WORSE: u8 = 3;

#[derive(clap::Args)]
#[command(
    after_help = "The exit status is 3 if B is worse: an operation is slower by more than the threshold, or only B hangs.\n\nExample:\n  cclscope diff before after --threshold 5"
)]
pub struct Args {
    /// The run to compare with: an input of `report`, or a report's JSON
    a: PathBuf,
    /// The run to judge, likewise
    b: PathBuf,
    /// By how many percent a median latency may rise
    #[arg(long, value_name = "PERCENT", default_value_t = 10.0, value_parser = super::not_negative)]
    threshold: f64,
    /// Leave out the first N operations of each kind and size
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

fn read(path: &Path, warmup: usize) -> Result<Run> {
    if let Some(run) =
        crate::import::text::read(path, None).ok().and_then(|content| serde_json::from_slice(&content.bytes).ok())
    {
        return Ok(run);
    }
    let (report, mut text) = (report::build(&Inputs::of(path), Options { warmup, ..Options::default() })?, Vec::new());
    report.warnings.iter().for_each(|warning| super::warn(&format!("{}: {warning}", path.display())));
    json::write(&report, &mut text)?;
    Ok(serde_json::from_slice(&text)?)
}

pub fn run(args: Args) -> Result<u8> {
    let (a, b) = (read(&args.a, args.warmup)?, read(&args.b, args.warmup)?);
    let (diff, hangs) = (compare(&a, &b, args.threshold), a.hangs.is_empty() && !b.hangs.is_empty());
    ensure!(
        diff.compared > 0 || hangs,
        "{} and {} have no timed operation of one kind and size in common",
        args.a.display(),
        args.b.display()
    );
    let is_worse = diff.slower > 0 || hangs;
    if args.json {
        super::print_data(|out| {
            writeln!(out, "{{\"worse\": {is_worse}, \"new_hang\": {hangs}, \"threshold_pct\": {},", args.threshold)?;
            json::table(&diff.table, out)?;
            out.write_all(b"}\n")
        })?;
    } else {
        let hang = if hangs { " B hangs, and A doesn't." } else { "" };
        let verdict = format!(
            "Kinds of operation that are more than {}% slower in B: {} of {}.{hang}",
            args.threshold, diff.slower, diff.compared
        );
        super::say(&format!("{verdict}\n\n{}", terminal::table(&diff.table, usize::MAX)));
    }
    Ok(if is_worse { WORSE } else { 0 })
}
