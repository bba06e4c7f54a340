//! `cclscope waits`.

use super::inputs::InputArgs;
use super::values;
use crate::analysis::Rules;
use crate::analysis::waits::{Limits, Waits, Which};
use crate::assemble::DetailChoice;
use crate::export::waits::{self, WordedWaits};
use crate::profile::open_collective;
use anyhow::Result;

#[derive(clap::Args)]
#[command(
    after_help = "It needs a capture of a library with probes.\n\nExamples:\n  cclscope waits capture\n  cclscope waits capture --path-of 5 --json"
)]
pub struct Args {
    #[command(flatten)]
    inputs: InputArgs,
    /// Give the critical path through the collective with this number. COMM is an id, a name such as comm2, or a role
    #[arg(long, value_name = "[COMM:]SEQ", value_parser = values::collective)]
    path_of: Option<Which>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let choice = args.path_of.as_ref().map_or(DetailChoice::Sample, |which| DetailChoice::Numbered(which.seq));
    let job = args.inputs.open()?.detail(choice)?;
    super::warn_all(&job.warnings);
    if let Some(which) = &args.path_of {
        let opened = open_collective(&job, which, Limits::WHOLE_PATH)?;
        if args.json {
            return super::print_data(|out| waits::write_path_json(&opened, out));
        }
        super::say(&waits::path_text(&opened, super::medium()));
        return Ok(());
    }
    let answer = WordedWaits::new(&job, Waits::new(&job, &Rules::default()));
    if args.json {
        return super::print_data(|out| answer.write_json(out));
    }
    super::say(&answer.text(super::medium()));
    Ok(())
}
