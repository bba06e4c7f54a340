//! `cclscope demo`.

use super::{install, trace};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

#[derive(clap::Args)]
pub struct Args {
    /// The folder for the capture and trace.json
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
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

pub fn run(args: Args) -> Result<()> {
    let runtime = install::find(install::RUNTIME)?;
    let sample = gpu_sample().map_or_else(|| install::find("samples/ring_allreduce-host"), Ok)?;
    if sample.ends_with("ring_allreduce-host")
        && ["/dev/nvidiactl", "/dev/kfd"].iter().any(|device| Path::new(device).exists())
    {
        super::warn("no sample runs on this machine's GPUs: build cclscope where it finds nvcc or hipcc");
    }
    // A folder of its own, so that what else is in DIR stays out of the timeline.
    let capture = args.output.join("capture");
    std::fs::create_dir_all(&capture).with_context(|| format!("can't make {}", capture.display()))?;
    let attempt = format!("demo-{}", SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
    let mut job = Command::new(&sample);
    let status =
        job.env("CCLSCOPE_DIR", &capture).env("CCLSCOPE_LIB", runtime).env("CCLSCOPE_ATTEMPT", attempt).status();
    let status = status.with_context(|| format!("can't run {}", sample.display()))?;
    ensure!(status.success(), "{} failed: {status}", sample.display());
    trace::run(trace::Args { inputs: vec![capture], output: args.output.join("trace.json"), attempt: None })
}
