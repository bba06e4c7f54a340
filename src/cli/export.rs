//! `cclscope export`.

use super::inputs::InputArgs;
use crate::export::kineto;
use crate::profile::Inputs;
use anyhow::Result;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  cclscope export capture -o traces\n  srun --ntasks-per-node 1 cclscope export /local/capture --parquet -o /shared/tables"
)]
pub struct Args {
    #[command(flatten)]
    inputs: InputArgs,
    /// The folder for the files
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Write the operations and spans as Parquet. Each host may do so for its own part
    #[arg(long)]
    parquet: bool,
}

fn as_parquet(inputs: &Inputs, folder: &Path) -> Result<()> {
    let job = inputs.local_job()?;
    super::warn_all(&job.warnings);
    let written = inputs.write_parquet(&job, folder)?;
    super::say(&format!(
        "Wrote {} operations and {} spans of {} ranks to {}, {} events lost.",
        written.operations,
        written.spans,
        job.ranks.len(),
        folder.display(),
        job.lost_events
    ));
    Ok(())
}

fn as_traces(inputs: &Inputs, folder: &Path) -> Result<()> {
    let job = inputs.job()?;
    super::warn_all(&job.warnings);
    let kernels = kineto::write_all(&job, folder)?;
    super::say(&format!(
        "Wrote {} traces with {kernels} kernels of operations to {}, {} events lost.",
        job.ranks.len(),
        folder.display(),
        job.lost_events
    ));
    Ok(())
}

pub fn run(args: Args) -> Result<()> {
    let inputs = args.inputs.open()?;
    if args.parquet { as_parquet(&inputs, &args.output) } else { as_traces(&inputs, &args.output) }
}
