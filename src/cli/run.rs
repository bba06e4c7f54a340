//! `cclscope run`.

use super::{install, outcome, supervise};
use crate::host::library::LibraryFile;
use anyhow::{Context, Result, ensure};
use cclscope_capture::EventMask;
use cclscope_capture::control::RUN_VARIABLE;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::path::{Path, PathBuf};
use std::process::Command;

#[derive(clap::Args)]
#[command(
    after_help = "Further settings are variables: CCLSCOPE_DELAY, CCLSCOPE_DURATION, CCLSCOPE_SAMPLE, CCLSCOPE_MAX_MB and \
                        others, in docs/settings.md.\n\nExamples:\n  cclscope run -o capture -- torchrun --nproc-per-node 8 train.py\n  \
 cclscope run -o capture --megatron --compute-steps 10-12 -- torchrun ... pretrain_gpt.py"
)]
pub struct Args {
    /// The folder for the capture
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// What to record: a list of call, collective, primitive, phase, net and user [default: all]
    #[arg(long, value_name = "LIST", value_parser = events)]
    events: Option<String>,
    /// Make the job load this library, such as one built after `cclscope patch`
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// Also record what Megatron, DeepSpeed and torch.distributed do, with no edit to the job
    #[arg(long, visible_alias = "megatron")]
    hooks: bool,
    /// Trace the compute kernels of these training steps with torch.profiler, such as 10-12. It implies --hooks
    #[arg(long, value_name = "LIST", value_parser = list)]
    compute_steps: Option<String>,
    /// Only on these ranks [default: all]
    #[arg(long, value_name = "LIST", value_parser = list, requires = "compute_steps")]
    compute_ranks: Option<String>,
    /// The job
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

fn events(text: &str) -> Result<String, String> {
    EventMask::parse(text).map(|_| text.to_owned()).ok_or_else(|| format!("it must be {}", EventMask::syntax()))
}

fn list(text: &str) -> Result<String, &'static str> {
    super::numbers(text).map(|_| text.replace("all", "0-4294967295"))
}

/// With a `sitecustomize` that puts the hooks in.
fn python_path() -> Result<OsString> {
    let theirs = std::env::var_os("PYTHONPATH").filter(|list| !list.is_empty());
    let ours = install::find("python/cclscope/_autoload")?;
    Ok(std::env::join_paths([ours].into_iter().chain(theirs.iter().flat_map(std::env::split_paths)))?)
}

fn prepare(folder: &Path) -> std::io::Result<PathBuf> {
    std::fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder)?;
    std::path::absolute(folder)
}

/// Ours come first, so that each of the others is the next in line.
fn preload_list(libraries: &[&Path]) -> Result<OsString> {
    for library in libraries {
        let is_plain = !library.as_os_str().as_encoded_bytes().iter().any(|byte| b" :".contains(byte));
        ensure!(is_plain, "{} can't be preloaded, since its path has a space or a colon", library.display());
    }
    let theirs = std::env::var_os("LD_PRELOAD").filter(|list| !list.is_empty());
    let mut list: Vec<OsString> = libraries.iter().map(OsString::from).collect();
    // A sanitizer's runtime insists on being first.
    let place =
        if theirs.as_ref().is_some_and(|list| list.to_string_lossy().contains("san.so")) { 0 } else { list.len() };
    list.splice(place..place, theirs);
    Ok(list.join(":".as_ref()))
}

/// Returns the job's exit status.
pub fn run(args: Args) -> Result<u8> {
    let runtime = install::find(install::RUNTIME)?;
    let chosen = args.nccl.as_deref().map(LibraryFile::read).transpose()?;
    let mut job = Command::new(&args.command[0]);
    let libraries: Vec<&Path> =
        [runtime.as_path()].into_iter().chain(chosen.iter().map(|chosen| chosen.path.as_path())).collect();
    job.args(&args.command[1..]).env("LD_PRELOAD", preload_list(&libraries)?);
    if let Some(chosen) = &chosen {
        chosen.check_loads()?;
        job.env("CCLSCOPE_NCCL", &chosen.path);
    }
    let folder = prepare(&args.output).with_context(|| format!("can't write to {}", args.output.display()))?;
    if args.hooks || args.compute_steps.is_some() {
        job.env("PYTHONPATH", python_path()?);
    }
    job.envs(args.compute_steps.map(|steps| ("CCLSCOPE_COMPUTE_STEPS", steps)))
        .envs(args.compute_ranks.map(|ranks| ("CCLSCOPE_COMPUTE_RANKS", ranks)));
    // Other hosts' jobs may write to the same folder, and earlier ones have.
    let run = format!("r{:08x}", RandomState::new().hash_one(std::process::id()) as u32);
    job.env("CCLSCOPE_DIR", &folder)
        .env(RUN_VARIABLE, &run)
        .envs(args.events.map(|events| ("CCLSCOPE_EVENTS", events)));

    let status = supervise::run(&mut job).with_context(|| format!("can't run {}", args.command[0].display()))?;
    if let Err(error) = outcome::tell(&args.output, &run, &args.command[0]) {
        super::warn(&format!("{error:#}"));
    }
    Ok(status)
}
