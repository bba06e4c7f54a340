//! `cclscope tune`.

use crate::analysis::Rules;
use crate::analysis::bandwidth::tuning::Sweeps;
use crate::export::{file, tuner};
use crate::profile::Inputs;
use anyhow::{Result, ensure};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cclscope tune --default default.log ring-ll128.log tree-simple.log -o tuner.conf")]
pub struct Args {
    /// Runs with NCCL_ALGO and NCCL_PROTO set: captures, output of nccl-tests, or folders of that output
    #[arg(required = true, value_name = "SWEEP")]
    sweeps: Vec<PathBuf>,
    /// A run in which NCCL chose by itself. Give several to measure the noise
    #[arg(long, required = true, value_name = "INPUT")]
    default: Vec<PathBuf>,
    /// Leave out the first N operations of each kind and size
    #[arg(long, value_name = "N", default_value_t = 0)]
    warmup: usize,
    /// The file to write [default: the standard output]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn read(args: &Args) -> Result<Sweeps> {
    let mut sweeps = Sweeps::default();
    for path in args.default.iter().chain(args.sweeps.iter().filter(|path| !args.default.contains(path))) {
        let inputs = Inputs::open(std::slice::from_ref(path), &Default::default())?;
        if let Some(output) = &args.output {
            inputs.protect(output)?;
        }
        let job = inputs.job()?;
        super::warn_all(&job.warnings);
        sweeps.add(&job, args.default.contains(path), args.warmup);
    }
    Ok(sweeps)
}

pub fn run(args: Args) -> Result<()> {
    let sweeps = read(&args)?;
    let unnamed = sweeps.unnamed.iter().map(|name| {
        format!(
            "{name}: left out, since its algorithm and protocol are unknown. Put them in its name, as in ring-ll128.log"
        )
    });
    super::warn_all(&Vec::from_iter(unnamed));
    let compared = sweeps.compared();
    ensure!(compared > 0, "no sweep has a timed collective of the same kind, size, ranks and hosts as the default");
    let rules = sweeps.rules(&Rules::default());
    if rules.is_empty() {
        super::warn(&format!(
            "nothing beats NCCL's own choices by more than the noise, at {compared} sizes. Use no tuner"
        ));
    } else {
        super::warn(tuner::PRESET_WARNING);
    }
    let Some(path) = &args.output else { return super::print_data(|out| tuner::write(&rules, out)) };
    file::write(path, |out| tuner::write(&rules, out))?;
    super::say(&format!("Wrote {}", path.display()));
    Ok(())
}
