//! `cclscope run`.

use super::outcome::Outcome;
use super::{install, ray, supervise, warn};
use crate::host::library::LibraryFile;
use anyhow::{Result, anyhow, ensure};
use cclscope_capture::EventMask;
use cclscope_capture::control::{FORWARDED_PREFIX, RUN_VARIABLE};
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::process::Command;

/// A shell's statuses for a command that is missing, and for one that can't be executed.
const NOT_FOUND: u8 = 127;
const NOT_EXECUTABLE: u8 = 126;
/// The folder with a `sitecustomize` that puts the hooks in.
const AUTOLOAD: &str = "python/cclscope/_autoload";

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
    /// Also record what Megatron, DeepSpeed, torch.distributed, DeepEP, vLLM and SGLang do, with no edit to the job
    #[arg(long, visible_alias = "megatron")]
    hooks: bool,
    /// Also record the job's workers on a Ray cluster that is already running. Its nodes must see cclscope and DIR at
    /// the same paths
    #[arg(long)]
    ray: bool,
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
    super::values::numbers(text).map(|_| text.replace("all", "0-4294967295"))
}

fn python_path() -> Result<OsString> {
    let theirs = std::env::var_os("PYTHONPATH").filter(|list| !list.is_empty());
    let ours = install::find(AUTOLOAD)?;
    Ok(std::env::join_paths([ours].into_iter().chain(theirs.iter().flat_map(std::env::split_paths)))?)
}

fn make_folder(folder: &Path) -> io::Result<()> {
    std::fs::create_dir_all(folder)?;
    tempfile::tempfile_in(folder).map(drop)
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

/// Sets a copy of each of our variables under NCCL's prefix, which vLLM's Ray executor and DeepSpeed's launcher pass on
/// to their workers. NCCL_PROFILER_PLUGIN brings the runtime there.
fn forward_variables(job: &mut Command) {
    let stale_prefix = format!("{FORWARDED_PREFIX}CCLSCOPE_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with(&stale_prefix)) {
        job.env_remove(name);
    }
    for (name, value) in settings_for_workers(job) {
        job.env(format!("{FORWARDED_PREFIX}{name}"), value);
    }
}

/// The job's `CCLSCOPE_*` variables, but for the host's name, which is not that of the workers' hosts.
fn settings_for_workers(job: &Command) -> BTreeMap<String, OsString> {
    let set_by_us = job.get_envs().filter_map(|(name, value)| Some((name.to_owned(), value?.to_owned())));
    let all = std::env::vars_os().chain(set_by_us).filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
    all.filter(|(name, _)| name.starts_with("CCLSCOPE_") && name != "CCLSCOPE_HOST").collect()
}

fn reach_ray_workers(job: &mut Command, libraries: &[&Path], has_hooks: bool) -> Result<()> {
    let text = |value: OsString| value.into_string().map_err(|value| anyhow!("{} is not UTF-8", value.display()));
    let mut settings = BTreeMap::new();
    for (name, value) in settings_for_workers(job) {
        settings.insert(name, text(value)?);
    }
    let preloaded = text(std::env::join_paths(libraries)?)?;
    let python = if has_hooks { Some(text(install::find(AUTOLOAD)?.into())?) } else { None };
    ray::configure(job, settings, ray::SearchPaths { preloaded, python })
}

/// Makes the job record, under the name `run`. On a failure the job is left as it was.
fn set_up_recording(job: &mut Command, args: &Args, nccl: Option<&Path>, run: &str) -> Result<()> {
    let runtime = install::find(install::RUNTIME)?;
    let libraries = Vec::from_iter([runtime.as_path()].into_iter().chain(nccl));
    let preloaded = preload_list(&libraries)?;
    let folder = std::path::absolute(&args.output)?;
    let has_hooks = args.hooks || args.compute_steps.is_some();
    if has_hooks {
        job.env("PYTHONPATH", python_path()?);
    }
    job.env("LD_PRELOAD", preloaded).env("CCLSCOPE_DIR", folder).env(RUN_VARIABLE, run);
    job.envs(nccl.map(|path| ("CCLSCOPE_NCCL", path)));
    let options = [
        ("CCLSCOPE_EVENTS", &args.events),
        ("CCLSCOPE_COMPUTE_STEPS", &args.compute_steps),
        ("CCLSCOPE_COMPUTE_RANKS", &args.compute_ranks),
    ];
    job.envs(options.into_iter().filter_map(|(name, value)| Some((name, value.as_ref()?))));
    forward_variables(job);
    if args.ray
        && let Err(error) = reach_ray_workers(job, &libraries, has_hooks)
    {
        warn(&format!("{error:#}. The workers of a running Ray cluster are not recorded"));
    }
    Ok(())
}

/// Returns the job's exit status. A bad argument keeps the job from starting, but a failure to record doesn't.
pub fn run(args: Args) -> Result<u8> {
    let program = &args.command[0];
    let mut job = Command::new(program);
    job.args(&args.command[1..]);
    let chosen = args.nccl.as_deref().map(LibraryFile::read).transpose()?;
    if let Some(chosen) = &chosen {
        job.env("LD_PRELOAD", preload_list(&[&chosen.path])?);
        chosen.check_loads()?;
    }
    // Other hosts' jobs may write to the same folder, and earlier ones have.
    let run = format!("r{:08x}", RandomState::new().hash_one(std::process::id()) as u32);
    let nccl = chosen.as_ref().map(|chosen| chosen.path.as_path());
    let outcome = match set_up_recording(&mut job, &args, nccl, &run) {
        Ok(()) => {
            // The job is told to record all the same: its processes on other hosts may be able to write.
            let failure = make_folder(&args.output).err();
            if let Some(error) = &failure {
                warn(&format!("can't write to {}: {error}. The job starts all the same", args.output.display()));
            }
            Some(Outcome::watch(&args.output, run, failure))
        }
        Err(error) => {
            warn(&format!("{error:#}. The job starts all the same, and nothing is recorded"));
            None
        }
    };

    let status = match supervise::run(&mut job) {
        Ok(status) => status,
        Err(error) => {
            let advice = "The command after -- must be an executable file, or on the PATH.";
            super::print(io::stderr(), &format!("cclscope: error: can't run {}: {error}. {advice}", program.display()));
            return Ok(if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE });
        }
    };
    if let Some(Err(error)) = outcome.map(|outcome| outcome.tell(program)) {
        warn(&format!("{error:#}"));
    }
    Ok(status)
}
