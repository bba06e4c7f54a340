//! `cclscope what-if`.

use super::inputs::InputArgs;
use crate::analysis::slowness::Question;
use crate::profile::ask;
use anyhow::Result;

#[derive(clap::Args)]
#[command(
    after_help = "Several changes are made at once. Without any, it lists those that `report` tries.\n\nExamples:\n  cclscope what-if capture --fix rank=2\n  cclscope what-if capture --scale all_reduce=0.5 --json"
)]
pub struct Args {
    #[command(flatten)]
    inputs: InputArgs,
    /// Give something the durations of its peers: rank=R, host=H, stage=S, comm=C, link=R-R or all
    #[arg(long, value_name = "WHAT")]
    fix: Vec<String>,
    /// Multiply a time: compute, host or transfer, or that of an operation, communicator, kernel or span
    #[arg(long, value_name = "NAME=FACTOR")]
    scale: Vec<String>,
    /// Leave out the first N operations of each kind and size
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<()> {
    let job = args.inputs.open()?.job()?;
    super::warn_all(&job.warnings);
    let question = Question { fixes: args.fix, scales: args.scale };
    let answer = super::progress::during("Replaying", || ask(&job, args.warmup, &question))?;
    if args.json {
        return super::print_data(|out| answer.write_json(out));
    }
    super::say(&answer.text());
    Ok(())
}
