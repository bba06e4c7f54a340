//! `cclscope export`.

use super::Inputs;
use crate::export::{kineto, parquet};
use crate::load::with_progress;
use crate::model::collect::{Depth, collect};
use crate::model::job::Job;
use crate::output;
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  cclscope export capture -o traces\n  srun --ntasks-per-node 1 cclscope export /local/capture --parquet -o /shared/tables"
)]
pub struct Args {
    #[command(flatten)]
    inputs: Inputs,
    /// The folder for the files
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Write a capture's operations and spans as Parquet. Each host may do so for its own part
    #[arg(long)]
    parquet: bool,
}

fn as_parquet(args: &Args) -> Result<()> {
    let (timeline, mut job) = (args.inputs.timeline()?, Job::default());
    with_progress(&timeline, |progress| collect(&timeline, &mut job, Depth::Operations, |_| true, progress));
    job.warnings.iter().for_each(|warning| super::warn(warning));
    let name = timeline.label().replace(|c: char| !c.is_ascii_alphanumeric(), "-");
    let path = |table: &str| {
        let folder = args.output.join(table);
        std::fs::create_dir_all(&folder)
            .with_context(|| format!("can't make {}", folder.display()))
            .map(|()| folder.join(format!("part-{name}.parquet")))
    };
    let operations = output::write(&path("operations")?, |out| parquet::operations(&job, out))?;
    let spans = output::write(&path("spans")?, |out| {
        with_progress(&timeline, |progress| parquet::spans(&job, &timeline, out, progress))
    })?;
    super::say(&format!(
        "Wrote {operations} operations and {spans} spans of {} ranks to {}, {} events lost.",
        job.ranks.len(),
        args.output.display(),
        job.lost_events
    ));
    Ok(())
}

pub fn run(args: Args) -> Result<()> {
    if args.parquet {
        return as_parquet(&args);
    }
    let loaded = args.inputs.load(Depth::Operations)?;
    let (job, path) = (&loaded.job, |rank: u32| args.output.join(format!("rank{rank}_trace.json")));
    job.warnings.iter().for_each(|warning| super::warn(warning));
    let has_kernels = job.entries.iter().any(|entry| entry.gpu.is_some())
        || job.ranks.values().flat_map(|data| &data.events).any(|event| event.activity.is_some());
    ensure!(has_kernels, "the input has no kernel with a start and an end");
    for path in job.ranks.keys().map(|&rank| path(rank)) {
        ensure!(
            !path.exists() || kineto::is_ours(&path),
            "{} is there already, and is no export of cclscope's",
            path.display()
        );
    }
    let mut operations: BTreeMap<u32, Vec<_>> = BTreeMap::new();
    for instance in &loaded.instances {
        instance
            .entries
            .iter()
            .map(|&index| &job.entries[index])
            .for_each(|entry| operations.entry(entry.rank).or_default().push((entry, instance.seq)));
    }
    std::fs::create_dir_all(&args.output).with_context(|| format!("can't make {}", args.output.display()))?;
    let mut count = 0;
    for &rank in job.ranks.keys() {
        count += output::write(&path(rank), |out| {
            kineto::write(job, rank, &operations.remove(&rank).unwrap_or_default(), out)
        })?;
    }
    super::say(&format!(
        "Wrote {} traces with {count} kernels of operations to {}, {} events lost.",
        job.ranks.len(),
        args.output.display(),
        job.lost_events
    ));
    Ok(())
}
