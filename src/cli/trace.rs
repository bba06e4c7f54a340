//! `cclscope trace`.

use super::Inputs;
use crate::export::trace_json::TraceJson;
use crate::load::{Loaded, with_progress};
use crate::model::Summary;
use crate::model::collect::Depth;
use crate::model::drawing::{self, Drawing};
use crate::output::Replacement;
use anyhow::{Context, Result};
use flate2::Compression;
use flate2::write::GzEncoder;
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(
    after_help = "The flags of NPKit's converter work too: --npkit_dump_dir, --npkit_event_header_path and --output_dir."
)]
pub struct Args {
    #[command(flatten)]
    pub inputs: Inputs,
    /// The timeline to write: .json or .json.gz
    #[arg(short, long, value_name = "FILE", value_parser = output_path)]
    pub output: PathBuf,
}

fn output_path(text: &str) -> Result<PathBuf, &'static str> {
    (text.ends_with(".json") || text.ends_with(".json.gz"))
        .then(|| text.into())
        .ok_or("it must end in .json or .json.gz")
}

pub fn run(args: Args) -> Result<()> {
    args.inputs.protect(&args.output)?;
    let loaded = args.inputs.load(Depth::Ranks)?;
    let file = Replacement::new(&args.output)?;
    let written = match args.output.extension().is_some_and(|extension| extension == "gz") {
        true => {
            write(&loaded, GzEncoder::new(file, Compression::fast())).and_then(|(out, rest)| Ok((out.finish()?, rest)))
        }
        false => write(&loaded, file),
    };
    let (file, (slices, summary)) = written.with_context(|| format!("can't write {}", args.output.display()))?;
    file.finish()?;
    summary.warnings.iter().for_each(|warning| super::warn(warning));
    let ranks = loaded.job.ranks.len();
    super::say(&format!(
        "Wrote {}: {slices} spans on {ranks} rank{}, {} events lost. Open it in https://ui.perfetto.dev",
        args.output.display(),
        if ranks == 1 { "" } else { "s" },
        summary.lost_events
    ));
    summary.notes.iter().for_each(|note| super::say(note));
    Ok(())
}

fn write<W: Write>(
    Loaded { timeline, dump, job, instances, corrections }: &Loaded,
    out: W,
) -> io::Result<(W, (u64, Summary))> {
    let capture_origin = timeline.as_ref().map(|timeline| timeline.origin());
    let (mut json, origin) = (TraceJson::new(out, job), drawing::origin(job, capture_origin, corrections));
    let mut drawing = Drawing::new(&mut json, corrections, capture_origin.unwrap_or(origin), origin);
    let replayed =
        timeline.as_ref().map(|timeline| with_progress(timeline, |progress| timeline.replay(&mut drawing, progress)));
    let mut summary = replayed.transpose()?.unwrap_or_default();
    drawing.foreign(job, instances)?;
    dump.iter().try_for_each(|dump| dump.draw(&mut drawing))?;
    for (known, more) in [(&mut summary.warnings, &job.warnings), (&mut summary.notes, &job.notes)] {
        known.extend(more.iter().filter(|line| !known.contains(line)).cloned().collect::<Vec<_>>());
    }
    let (out, slices) = json.finish(origin, job, &summary)?;
    Ok((out, (slices, summary)))
}
