//! `cclscope trace`.

use super::Inputs;
use crate::export::timeline::json::Json;
use crate::export::timeline::perfetto::{self, Perfetto};
use crate::export::timeline::{File, Format};
use crate::load::{self, Loaded, with_progress};
use crate::model::collect::Depth;
use crate::model::drawing::{self, Drawing, Filter};
use crate::model::job::Source;
use crate::model::selection::{Level, Selection};
use crate::model::{Summary, Timeline};
use crate::output::{Encoding, Pipe, Replacement};
use anyhow::{Context, Result, ensure};
use cclscope_capture::{CommId, Numbers};
use rustc_hash::FxHashSet;
use std::io;
use std::path::PathBuf;

/// About as many as Perfetto's page holds in a browser's memory, from JSON and from its own format.
const MOST_SLICES: [u64; 2] = [3_000_000, 6_000_000];

#[derive(clap::Args)]
#[command(
    after_help = "The flags of NPKit's converter work too: --npkit_dump_dir, --npkit_event_header_path and --output_dir.

Examples:
  cclscope trace capture -o trace.json
  cclscope trace capture --steps 100-102 --ranks 0-7 --depth channels -o part.pftrace"
)]
pub struct Args {
    #[command(flatten)]
    pub inputs: Inputs,
    /// The timeline to write: .json, .json.gz or .pftrace
    #[arg(short, long, value_name = "FILE", value_parser = output_path)]
    pub output: PathBuf,
    #[command(flatten)]
    pub part: Part,
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct Part {
    /// Only from so many seconds after the input's start
    #[arg(long, value_name = "SECONDS", value_parser = super::not_negative)]
    from: Option<f64>,
    /// Only until so many
    #[arg(long, value_name = "SECONDS", value_parser = super::not_negative)]
    to: Option<f64>,
    /// Only the time from the first of these training steps to the last, such as 10-12
    #[arg(long, value_name = "LIST", value_parser = super::numbers)]
    steps: Option<Numbers>,
    /// Only these ranks, such as 0,8-15
    #[arg(long, value_name = "LIST", value_parser = super::numbers)]
    ranks: Option<Numbers>,
    /// Only the operations of these communicators: ids, names of lanes such as comm2, or roles such as tp
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    comms: Vec<String>,
    /// How far into each operation
    #[arg(long, value_enum, default_value_t)]
    depth: Level,
}

fn output_path(text: &str) -> Result<PathBuf, &'static str> {
    [".json", ".json.gz", ".pftrace"]
        .iter()
        .any(|end| text.ends_with(end))
        .then(|| text.into())
        .ok_or("it must end in .json, .json.gz or .pftrace")
}

fn comms_named(name: &str, Loaded { timeline, job, .. }: &Loaded) -> Result<Vec<CommId>> {
    let is_it = |&index: &usize| job.comms[index].name == name || job.comms[index].role.as_deref() == Some(name);
    let mut found: Vec<_> = (0..job.comms.len()).filter(is_it).map(|index| drawing::comm_id(job, index)).collect();
    if let Some(timeline) = timeline {
        found.extend(
            timeline.comms().map(|comm| comm.id).filter(|&id| id.to_string() == name || timeline.comm_name(id) == name),
        );
        found.extend(timeline.roles().filter(|(_, role)| *role == name).map(|(id, _)| id));
    }
    ensure!(!found.is_empty(), "the input has no communicator {name}");
    Ok(found)
}

fn filter(selection: Selection, loaded: &Loaded, origin: i64) -> Result<Filter> {
    let steps = || match &loaded.timeline {
        Some(timeline) => timeline
            .steps(|step| selection.has_step(step))
            .map(|(from, to)| (timeline.origin() + from, timeline.origin() + to)),
        None => {
            let all = loaded.job.ranks.values().flat_map(|data| &data.steps);
            all.filter(|step| selection.has_step(step.0)).map(|step| step.1).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)))
        }
    };
    let window = load::window(&selection, || steps().map(|(from, to)| (from - origin, to - origin)))?;
    let comms = selection.comms.iter().map(|name| comms_named(name, loaded)).collect::<Result<Vec<_>>>()?;
    Ok(Filter { selection, window, comms: (!comms.is_empty()).then(|| FxHashSet::from_iter(comms.concat())) })
}

fn too_big(slices: u64, is_native: bool) -> Option<String> {
    let format = if is_native { "" } else { ", or write a .pftrace" };
    (slices > MOST_SLICES[usize::from(is_native)]).then(|| {
        format!("{} million spans are too many for a browser. Narrow them with --steps, --from and --to, --ranks, --comms or --depth{format}", slices / 1_000_000)
    })
}

pub fn run(Args { inputs, output, part }: Args) -> Result<()> {
    inputs.protect(&output)?;
    let nanos = |seconds: Option<f64>| seconds.map(|seconds| (seconds * 1e9) as i64);
    let selection = Selection {
        from: nanos(part.from),
        to: nanos(part.to),
        steps: part.steps,
        ranks: part.ranks,
        comms: part.comms,
        level: part.depth,
    };
    let loaded = inputs.load_part(selection.clone(), Depth::Ranks)?;
    let origin =
        drawing::origin(&loaded.job, loaded.timeline.as_ref().map(|timeline| timeline.origin()), &loaded.corrections);
    let is_native = output.extension().is_some_and(|extension| extension == "pftrace");
    // Before the long work, if the events tell. A span takes two of them at most.
    let is_whole = selection.level == Level::Phases && selection.comms.is_empty();
    let early =
        loaded.timeline.as_ref().filter(|_| is_whole).and_then(|timeline| too_big(timeline.events() / 2, is_native));
    early.iter().for_each(|text| super::print(io::stderr(), &format!("cclscope: at least {text}.")));
    let (filter, file) = (filter(selection, &loaded, origin)?, Replacement::new(&output)?);
    let written = match output.extension().and_then(|extension| extension.to_str()) {
        _ if is_native => {
            write::<Perfetto>(&loaded, origin, filter, Pipe::new(file, Encoding::Each(perfetto::compress)))
        }
        Some("gz") => write::<Json>(&loaded, origin, filter, Pipe::new(file, Encoding::Gzip)),
        _ => write::<Json>(&loaded, origin, filter, Pipe::new(file, Encoding::Plain)),
    };
    let (file, slices, summary) = written.with_context(|| format!("can't write {}", output.display()))?;
    file.finish()?;
    summary.warnings.iter().for_each(|warning| super::warn(warning));
    let ranks = loaded.job.ranks.len();
    super::say(&format!(
        "Wrote {}: {slices} spans on {ranks} rank{}, {} events lost. Open it in https://ui.perfetto.dev",
        output.display(),
        if ranks == 1 { "" } else { "s" },
        summary.lost_events
    ));
    summary.notes.iter().for_each(|note| super::say(note));
    too_big(slices, is_native)
        .filter(|_| early.is_none())
        .iter()
        .for_each(|text| super::print(io::stderr(), &format!("cclscope: {text}.")));
    Ok(())
}

fn write<F: Format>(
    Loaded { timeline, dump, job, instances, corrections }: &Loaded,
    origin: i64,
    filter: Filter,
    out: Pipe,
) -> io::Result<(Replacement, u64, Summary)> {
    let (file, capture_origin) = (File::new(out), timeline.as_ref().map_or(origin, |timeline| timeline.origin()));
    // Other inputs' lanes must be laid out with those of their rank.
    let is_alone = dump.is_none()
        && job.comms.iter().all(|comm| comm.source == Source::Capture)
        && job.ranks.values().all(|data| data.events.is_empty());
    let mut parts = file.parts::<F>(timeline.as_ref().filter(|_| is_alone).map_or(1, Timeline::most_sinks), job)?;
    let mut drawings = Vec::from_iter(
        parts.iter_mut().map(|part| Drawing::new(part, corrections, capture_origin, origin, filter.clone())),
    );
    let replay =
        |timeline: &Timeline| with_progress(timeline, |progress| timeline.replay_together(&mut drawings, progress));
    let mut summary = timeline.as_ref().map(replay).transpose()?.unwrap_or_default();
    drawings[0].foreign(job, instances)?;
    dump.iter().try_for_each(|dump| dump.draw(&mut drawings[0]))?;
    for (known, more) in [(&mut summary.warnings, &job.warnings), (&mut summary.notes, &job.notes)] {
        known.extend(more.iter().filter(|line| !known.contains(line)).cloned().collect::<Vec<_>>());
    }
    let slices = file.finish(parts, origin, job, &summary)?;
    Ok((file.into_pipe().finish()?, slices, summary))
}
