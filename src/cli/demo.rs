//! `cclscope demo`.

use super::inputs::InputArgs;
use super::{install, report, trace};
use crate::export::file::make_folder;
use crate::export::terminal;
use crate::profile::save_report;
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::SystemTime;

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  cclscope demo -o demo\n  cclscope demo -o demo --delay-rank 2")]
pub struct Args {
    /// The folder for the capture, trace.json and report.html
    #[arg(short, long, value_name = "DIR")]
    output: PathBuf,
    /// Make this rank late, for the report to find
    #[arg(long, value_name = "RANK", value_parser = 0..4)]
    delay_rank: Option<i64>,
    /// Make this rank skip a collective, so that the others hang
    #[arg(long, value_name = "RANK", value_parser = 0..4)]
    skip_rank: Option<i64>,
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
    make_folder(&capture)?;
    let attempt = format!("demo-{}", SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos());
    let mut job = Command::new(&sample);
    for (option, rank) in [("--delay", args.delay_rank), ("--skip", args.skip_rank)] {
        job.args(rank.map(|rank| format!("{option}={rank}")));
    }
    let status =
        job.env("CCLSCOPE_DIR", &capture).env("CCLSCOPE_LIB", runtime).env("CCLSCOPE_ATTEMPT", attempt).status();
    let status = status.with_context(|| format!("can't run {}", sample.display()))?;
    ensure!(status.success(), "{} failed: {status}", sample.display());
    let timeline = args.output.join("trace.json");
    trace::run(trace::Args {
        inputs: InputArgs::of(&capture),
        output: timeline,
        critical_path: Default::default(),
        selection: Default::default(),
    })?;
    let found = report::build(InputArgs::of(&capture).open()?, Default::default())?;
    let page = args.output.join("report.html");
    save_report(&found, &page, None)?;
    super::say(&format!("{}\nWrote {}", terminal::headline(&found), page.display()));
    Ok(())
}
