//! `cclscope demo`: a slow sample job, its finding, and the run after the fix.

use super::inputs::InputArgs;
use super::{examples, install, report};
use crate::export::Worded;
use crate::export::file::make_folder;
use crate::export::overview;
use crate::export::story::{self, SLOW_RANK};
use crate::profile::save_report;
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

#[derive(clap::Args)]
#[command(
    after_help = "Examples:\n  cclscope demo\n  cclscope demo -o demo --skip-rank 1\n  cclscope demo --examples -o examples"
)]
pub struct Args {
    /// The folder for the capture, trace.json and report.html. Those of the slow run go to its folder `slow`
    #[arg(short, long, value_name = "DIR", default_value = "cclscope-demo")]
    output: PathBuf,
    /// Run the job only once, with this rank late
    #[arg(long, value_name = "RANK", value_parser = 0..4)]
    delay_rank: Option<i64>,
    /// Run the job only once, with this rank skipping a collective, so that the others hang
    #[arg(long, value_name = "RANK", value_parser = 0..4)]
    skip_rank: Option<i64>,
    /// Run nothing, and write the stored inputs that the manual's guides use
    #[arg(long, conflicts_with_all = ["delay_rank", "skip_rank"])]
    examples: bool,
}

/// The ring sample for the GPUs here, if the build had their compiler.
fn gpu_sample() -> Option<PathBuf> {
    let finds_gpu = |sample: &PathBuf| {
        let probe = Command::new(sample).arg("--probe").stdout(Stdio::null()).stderr(Stdio::null()).status();
        probe.is_ok_and(|status| status.success())
    };
    ["cuda", "hip"]
        .into_iter()
        .filter_map(|backend| install::find(&format!("samples/ring_allreduce-{backend}")).ok())
        .find(finds_gpu)
}

/// The ring sample, and the runtime that records it.
struct Sample {
    program: PathBuf,
    runtime: PathBuf,
    is_on_gpu: bool,
}

impl Sample {
    fn find() -> Result<Sample> {
        let runtime = install::find(install::RUNTIME)?;
        if let Some(program) = gpu_sample() {
            return Ok(Sample { program, runtime, is_on_gpu: true });
        }
        if ["/dev/nvidiactl", "/dev/kfd"].iter().any(|device| Path::new(device).exists()) {
            super::warn("no sample runs on this machine's GPUs: build cclscope where it finds nvcc or hipcc");
        }
        Ok(Sample { program: install::find("samples/ring_allreduce-host")?, runtime, is_on_gpu: false })
    }

    /// Runs the job, and writes its capture, timeline and page to `folder`.
    fn record(&self, folder: &Path, options: &[String]) -> Result<Worded> {
        // A folder of its own, so that what else is there stays out of the timeline.
        let capture = folder.join("capture");
        make_folder(&capture)?;
        let attempt = format!("demo-{}", SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
        let mut job = Command::new(&self.program);
        job.args(options).env("CCLSCOPE_DIR", &capture).env("CCLSCOPE_LIB", &self.runtime);
        let status = job.env("CCLSCOPE_ATTEMPT", attempt).status();
        let status = status.with_context(|| format!("can't run {}", self.program.display()))?;
        ensure!(status.success(), "{} failed: {status}", self.program.display());

        super::trace::write_whole(InputArgs::of(&capture), &folder.join("trace.json"))?;
        let found = report::build(InputArgs::of(&capture).open()?, Default::default())?;
        save_report(&found, &folder.join("report.html"), None)?;
        Ok(found)
    }
}

pub fn run(args: Args) -> Result<()> {
    if args.examples {
        return examples::write(&args.output);
    }
    let sample = Sample::find()?;
    let mut faults = Vec::from_iter(args.delay_rank.map(|rank| format!("--delay={rank}")));
    faults.extend(args.skip_rank.map(|rank| format!("--skip={rank}")));
    if faults.is_empty() {
        return tell_story(&sample, &args.output);
    }
    let medium = super::medium();
    let found = sample.record(&args.output, &faults)?;
    let synthetic = medium.fit("", &story::what_is_synthetic(sample.is_on_gpu));
    let written = format!("Wrote capture, trace.json and report.html to {}", args.output.display());
    super::say(&overview::joined([synthetic, overview::headline(&found, medium), written]));
    Ok(())
}

fn tell_story(sample: &Sample, folder: &Path) -> Result<()> {
    let medium = super::medium();
    let compute = format!("--compute={}", story::COMPUTE_MILLIS);
    super::say(&story::opening(sample.is_on_gpu, medium));
    let slow = sample.record(&folder.join("slow"), &[compute.clone(), format!("--delay={SLOW_RANK}")])?;
    super::say(&story::diagnosis(&slow, medium));
    let fixed = sample.record(folder, &[compute])?;
    super::say(&story::ending(&slow, &fixed, &InputArgs::of(folder).as_typed(), medium));
    Ok(())
}
