//! `cclscope trace`.

use crate::export::trace_json::TraceJson;
use crate::model::{Summary, Timeline};
use crate::output::Replacement;
use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use indicatif::{ProgressBar, ProgressStyle};
use std::io::{self, Write};
use std::path::PathBuf;

/// A smaller capture is done before a progress bar could be read.
const LONG_WORK_BYTES: u64 = 2 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// Capture files, or folders with them
    #[arg(required = true, value_name = "INPUT")]
    pub inputs: Vec<PathBuf>,
    /// The timeline to write: .json or .json.gz
    #[arg(short, long, value_name = "FILE", value_parser = output_path)]
    pub output: PathBuf,
    /// Which attempt of a job that ran more than once, from 1 for the oldest [default: the newest]
    #[arg(long, value_name = "N")]
    pub attempt: Option<usize>,
}

fn output_path(text: &str) -> Result<PathBuf, &'static str> {
    (text.ends_with(".json") || text.ends_with(".json.gz"))
        .then(|| text.into())
        .ok_or("it must end in .json or .json.gz")
}

pub fn run(args: Args) -> Result<()> {
    let (streams, warnings) = crate::input::read(&args.inputs)?;
    let timeline = Timeline::new(streams, args.attempt, warnings)?;
    let file = Replacement::new(&args.output)?;
    let written = match args.output.extension().is_some_and(|extension| extension == "gz") {
        true => write(&timeline, GzEncoder::new(file, Compression::fast()))
            .and_then(|(out, rest)| Ok((out.finish()?, rest))),
        false => write(&timeline, file),
    };
    let (file, (slices, summary)) = written.with_context(|| format!("can't write {}", args.output.display()))?;
    file.finish()?;
    summary.warnings.iter().for_each(|warning| super::warn(warning));
    let ranks = timeline.ranks().len();
    super::say(&format!(
        "Wrote {}: {slices} spans on {ranks} rank{}, {} events lost. Open it in https://ui.perfetto.dev",
        args.output.display(),
        if ranks == 1 { "" } else { "s" },
        summary.lost_events
    ));
    summary.notes.iter().for_each(|note| super::say(note));
    Ok(())
}

fn write<W: Write>(timeline: &Timeline, out: W) -> io::Result<(W, (u64, Summary))> {
    let style = ProgressStyle::with_template("{wide_bar} {percent:>3}%, {eta} left").expect("the template is valid");
    let bar = if timeline.size() < LONG_WORK_BYTES {
        ProgressBar::hidden()
    } else {
        ProgressBar::new(timeline.size()).with_style(style)
    };
    let mut json = TraceJson::new(out, &timeline.ranks());
    let summary = timeline.replay(&mut json, |bytes| bar.inc(bytes));
    bar.finish_and_clear();
    let summary = summary?;
    let (out, slices) = json.finish(timeline.origin(), &summary)?;
    Ok((out, (slices, summary)))
}
