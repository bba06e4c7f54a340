//! `cclscope trace`.

use super::inputs::InputArgs;
use super::values;
use crate::analysis::waits::{Limits, Which};
use crate::assemble::DetailChoice;
use crate::export::timeline::{TimelineFormat, WrittenTimeline};
use crate::model::{Depth, Nanos, Selection};
use crate::profile::{Inputs, PathChoice, open_collective};
use anyhow::{Error, Result};
use cclscope_capture::Numbers;
use std::io;
use std::path::{Path, PathBuf};

/// About as many slices as Perfetto's page holds in a browser's memory.
const MOST_JSON_SLICES: u64 = 3_000_000;
const MOST_PFTRACE_SLICES: u64 = 6_000_000;

#[derive(clap::Args)]
#[command(
    after_help = "The flags of NPKit's converter work too: --npkit_dump_dir, --npkit_event_header_path and --output_dir.

Examples:
  cclscope trace capture -o trace.json
  cclscope trace capture --steps 100-102 --ranks 0-7 --depth channels -o part.pftrace"
)]
pub struct Args {
    #[command(flatten)]
    pub inputs: InputArgs,
    /// The timeline to write: .json, .json.gz or .pftrace
    #[arg(short, long, value_name = "FILE", value_parser = output_path)]
    pub output: PathBuf,
    #[command(flatten)]
    pub critical_path: PathArgs,
    #[command(flatten)]
    pub selection: SelectionArgs,
}

#[derive(Default, clap::Args)]
pub struct PathArgs {
    /// Draw the critical path, which reads the whole job into memory [default for a small job that is slow]
    #[arg(long)]
    critical_path: bool,
    /// Leave it out
    #[arg(long, conflicts_with = "critical_path")]
    no_critical_path: bool,
    /// Draw only the critical path through the collective with this number, as `waits --path-of` gives it
    #[arg(long, value_name = "[COMM:]SEQ", value_parser = values::collective, conflicts_with_all = ["critical_path", "no_critical_path"])]
    path_of: Option<Which>,
}

impl PathArgs {
    /// `inputs` are `given`, opened for the selection. The path runs through all ranks and times, whatever is selected.
    fn choose(&self, given: &InputArgs, inputs: &Inputs, selection: &Selection) -> Result<PathChoice> {
        if let Some(which) = &self.path_of {
            let job = given.open()?.detail(DetailChoice::Numbered(which.seq))?;
            return Ok(PathChoice::of_collective(&job, open_collective(&job, which, Limits::WHOLE_PATH)?));
        }
        let is_part = selection.cuts_operations() || !selection.comms.is_empty() || selection.depth != Depth::Phases;
        if self.no_critical_path || is_part && !self.critical_path {
            return Ok(PathChoice::LeftOut);
        }
        if !self.critical_path {
            return Ok(if inputs.is_small() { PathChoice::if_slow(&inputs.job()?) } else { PathChoice::TooLarge });
        }
        let choice = PathChoice::of(&if is_part { given.open()?.job()? } else { inputs.job()? });
        if matches!(&choice, PathChoice::Drawn(path, _) if path.is_empty()) {
            super::say("There is no critical path to draw, since no operation has times on two ranks.");
        }
        Ok(choice)
    }
}

#[derive(Default, clap::Args)]
#[command(next_help_heading = "Selection")]
pub struct SelectionArgs {
    /// Only from so many seconds after the input's start
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    from: Option<Nanos>,
    /// Only until so many
    #[arg(long, value_name = "SECONDS", value_parser = values::seconds)]
    to: Option<Nanos>,
    /// Only the time from the first of these training steps to the last, such as 10-12
    #[arg(long, value_name = "LIST", value_parser = values::numbers)]
    steps: Option<Numbers>,
    /// Only these ranks, such as 0,8-15
    #[arg(long, value_name = "LIST", value_parser = values::numbers)]
    ranks: Option<Numbers>,
    /// Only the operations of these communicators: ids, names of lanes such as comm2, or roles such as tp
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    comms: Vec<String>,
    /// How far into each operation
    #[arg(long, value_enum, default_value_t)]
    depth: DepthArg,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum DepthArg {
    /// Whole operations, and spans of the host, of other tools and of your own
    Operations,
    /// Also each channel, and the network
    Channels,
    /// Also each group and primitive
    Primitives,
    /// Also each wait and copy
    #[default]
    Phases,
}

impl From<SelectionArgs> for Selection {
    fn from(SelectionArgs { from, to, steps, ranks, comms, depth }: SelectionArgs) -> Selection {
        let depth = match depth {
            DepthArg::Operations => Depth::Operations,
            DepthArg::Channels => Depth::Channels,
            DepthArg::Primitives => Depth::Primitives,
            DepthArg::Phases => Depth::Phases,
        };
        Selection { from, to, steps, ranks, comms, depth }
    }
}

fn output_path(text: &str) -> Result<PathBuf, &'static str> {
    TimelineFormat::of(Path::new(text)).map(|_| text.into())
}

/// The advice for a timeline that a browser can't hold.
fn too_big(slices: u64, format: TimelineFormat) -> Option<String> {
    let is_pftrace = format == TimelineFormat::Perfetto;
    if slices <= if is_pftrace { MOST_PFTRACE_SLICES } else { MOST_JSON_SLICES } {
        return None;
    }
    Some(format!(
        "{} million spans are too many for a browser. Narrow them with --steps, --from and --to, --ranks, --comms or \
         --depth{}",
        slices / 1_000_000,
        if is_pftrace { "" } else { ", or write a .pftrace" }
    ))
}

/// Writes all of a small job's timeline, and prints only the warnings.
pub fn write_whole(given: InputArgs, output: &Path) -> Result<()> {
    let inputs = given.open()?;
    let critical_path = PathArgs::default().choose(&given, &inputs, &Selection::default())?;
    super::warn_all(&inputs.write_timeline(output, &critical_path)?.summary.warnings);
    Ok(())
}

pub fn run(Args { inputs: given, output, critical_path, selection }: Args) -> Result<()> {
    let format = TimelineFormat::of(&output).map_err(Error::msg)?;
    let selection = Selection::from(selection);
    let keeps_all_spans = selection.depth == Depth::Phases && selection.comms.is_empty();
    let inputs = given.open_part(selection.clone())?;
    // The user hears of it before the long work, if the input can tell by then.
    let early_advice = too_big(inputs.least_spans(), format).filter(|_| keeps_all_spans);
    if let Some(advice) = &early_advice {
        super::print(io::stderr(), &format!("cclscope: at least {advice}."));
    }
    let critical_path = critical_path.choose(&given, &inputs, &selection)?;
    let WrittenTimeline { ranks, slices, summary } = inputs.write_timeline(&output, &critical_path)?;
    super::warn_all(&summary.warnings);
    super::say(&format!(
        "Wrote {}: {slices} spans on {ranks} rank{}, {} events lost. Open it in https://ui.perfetto.dev",
        output.display(),
        if ranks == 1 { "" } else { "s" },
        summary.lost_events
    ));
    for note in &summary.notes {
        super::say(&crate::model::one_line(note));
    }
    if let Some(advice) = too_big(slices, format).filter(|_| early_advice.is_none()) {
        super::print(io::stderr(), &format!("cclscope: {advice}."));
    }
    Ok(())
}
