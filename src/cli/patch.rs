//! `cclscope patch`.

use super::install;
use crate::patch::{Goal, Plan};
use anyhow::Result;
use std::io::{self, ErrorKind};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cclscope patch nccl --check\n  cclscope patch nccl")]
pub struct Args {
    /// The top of a source tree of NCCL, RCCL, MSCCL, MSCCL++, vLLM, FlashInfer or DeepEP, or the folder of an installed FlashInfer, DeepEP, NCCL or NVSHMEM
    tree: PathBuf,
    /// A file with rules of your own, beside the built-in ones. It may be given more than once
    #[arg(long, value_name = "FILE", conflicts_with = "revert")]
    rules: Vec<PathBuf>,
    /// Only say whether the rules fit
    #[arg(long, group = "mode")]
    check: bool,
    /// Only print the changes, as a unified diff
    #[arg(long, group = "mode")]
    diff: bool,
    /// Take the probes out again
    #[arg(long, group = "mode")]
    revert: bool,
}

pub fn run(args: Args) -> Result<()> {
    let runtime = install::find(install::RUNTIME).ok();
    let plan = Plan::new(
        &args.tree,
        if args.revert { Goal::Stock } else { Goal::Patched { runtime: runtime.as_deref(), own_rules: &args.rules } },
    )?;
    plan.novelty()
        .filter(|_| !args.revert)
        .iter()
        .for_each(|why| super::warn(&format!("{why}. They fit, but check what it records")));
    if args.diff {
        return match plan.write_diff(io::BufWriter::new(io::stdout().lock())) {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => Ok(written?),
        };
    }
    let (subject, files) = (format!("{} in {}", plan.subject(), args.tree.display()), plan.changed_files());
    if files > 0 && !args.check {
        plan.apply()?;
    }
    super::say(&match files {
        0 if args.revert => format!("{subject} has no probes."),
        0 => format!("{subject} is already patched."),
        _ if args.check => format!("The rules fit {subject}: {files} files would change."),
        _ if args.revert => format!("Took the probes out of {subject}. {}", plan.next_step(true)),
        _ => format!("Patched {subject}: {files} files changed. {}", plan.next_step(false)),
    });
    Ok(())
}
