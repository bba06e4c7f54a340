//! Checks cclscope on a machine with GPUs. It runs from the folder that tests/gpu/bundle makes.

mod job;
mod stock;

use anyhow::{Context, Result, ensure};
use clap::Parser;
use job::{Bundle, Trace};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const SWEEP: [&str; 4] = ["--min=4096", "--max=1048576", "--factor=256", "--iterations=0"];
/// On each of 2 ranks, at each of 2 sizes: 5 collectives, a send and a receive, and 4 of them for all-to-all.
const SWEEP_OPERATIONS: usize = 2 * 2 * 11;

/// Checks the recorder, the clock fit, NCCL and PyTorch on this machine's GPUs, and measures what probes cost
#[derive(Parser)]
#[command(name = "run")]
struct Args {
    /// A library that was built after `cclscope patch`
    #[arg(long, value_name = "LIB")]
    nccl: Option<PathBuf>,
    /// The same release without the patch, to measure against
    #[arg(long, value_name = "LIB", requires = "nccl")]
    stock: Option<PathBuf>,
    /// Small sizes and few repeats, for the virtual GPU
    #[arg(long)]
    quick: bool,
}

/// What a check found, or why it could not be made.
enum Outcome {
    Passed(String),
    Skipped(&'static str),
}

fn recorder(bundle: &Bundle, _: &Args) -> Result<Outcome> {
    let (_, own) = bundle.record(bundle.sample("own_probes")?)?;
    let (_, ring) = bundle.record(bundle.sample("ring_allreduce")?)?;
    let counts = [
        own.named("smooth").count(),
        own.named("write back").count(),
        ring.of("collective").count(),
        ring.of("copy").count(),
    ];
    ensure!(counts == [8, 24, 32, 448], "the samples left {counts:?} spans, not [8, 24, 32, 448]");
    let device = ring.first_rank();
    let caveat = if device.contains("virtual") {
        "\n  On the virtual GPU the figures below are a CPU's, not a GPU's."
    } else {
        ""
    };
    Ok(Outcome::Passed(format!("recorder: every span is there, on {device}{caveat}")))
}

/// A kernel's span must lie within that of the host around its launch, as far as the reported bound says.
fn clock(bundle: &Bundle, _: &Args) -> Result<Outcome> {
    let (_, trace) = bundle.record(bundle.sample("probe_cost")?)?;
    let bound = trace.clock_error_us().context("the GPU's clock was not sampled")?;
    let (launches, kernels) = (trace.times("launch and wait"), trace.times("spin"));
    ensure!(
        !kernels.is_empty() && launches.len() == kernels.len(),
        "{} launches and {} kernels",
        launches.len(),
        kernels.len()
    );
    let margins = launches.iter().zip(&kernels).map(|(launch, kernel)| (kernel.0 - launch.0).min(launch.1 - kernel.1));
    let margin = margins.fold(f64::INFINITY, f64::min);
    ensure!(margin >= -bound, "a kernel lies {:.1} us outside its launch, and the bound is {bound:.1} us", -margin);
    Ok(Outcome::Passed(format!(
        "clock: bound {bound:.1} us; every kernel is inside its launch, by {margin:.1} us at least"
    )))
}

fn probe_cost(bundle: &Bundle, _: &Args) -> Result<Outcome> {
    let off = job::run(&mut bundle.sample("probe_cost")?)?;
    let (on, _) = bundle.record(bundle.sample("probe_cost")?)?;
    Ok(Outcome::Passed(format!("probes on: {}; off: {}", on.trim(), off.trim())))
}

fn nccl(bundle: &Bundle, args: &Args) -> Result<Outcome> {
    if !bundle.has_sample("nccl_sweep") {
        return Ok(Outcome::Skipped("NCCL: the bundle was built where there was no NCCL or RCCL"));
    }
    let mut sweep = bundle.sweep(args.nccl.as_deref())?;
    sweep.args(SWEEP);
    if args.nccl.is_none() {
        job::run(&mut sweep)?;
        return Ok(Outcome::Passed("NCCL on 2 ranks: every element right".to_owned()));
    }
    let (_, trace) = bundle.record(sweep)?;
    check_sweep(&trace)?;
    Ok(Outcome::Passed(format!(
        "NCCL on 2 ranks: every element right, and {} primitives with none lost",
        trace.of("primitive").count()
    )))
}

fn check_sweep(trace: &Trace) -> Result<()> {
    let operations = trace.of("collective").count();
    ensure!(operations == SWEEP_OPERATIONS, "{operations} operations, not {SWEEP_OPERATIONS}");
    let [called, run, on_channels] = ["call", "collective", "channel"].map(|category| trace.bytes(category));
    ensure!(
        called == run && run == on_channels,
        "calls have {called} bytes, operations {run} and channels {on_channels}"
    );
    ensure!(
        trace.bytes("primitive") > 0 && trace.bytes("primitive") == trace.bytes("copy"),
        "the copies don't add up to the primitives"
    );
    Ok(())
}

/// The variants take turns, and each one's best time counts.
fn slowdown(bundle: &Bundle, args: &Args) -> Result<Outcome> {
    let Some(instrumented) = args.nccl.as_deref() else { return Ok(Outcome::Skipped("slowdown: it needs --nccl")) };
    let mut variants: Vec<(&str, &Path, Option<&str>)> =
        args.stock.iter().map(|stock| ("stock", stock.as_path(), None)).collect();
    variants.extend([
        ("probes off", instrumented, None),
        ("default", instrumented, Some("")),
        ("all in detail", instrumented, Some("1")),
    ]);
    let (rounds, options) =
        if args.quick { (1, ["--max=65536", "--iterations=3"]) } else { (3, ["--max=268435456", "--iterations=100"]) };
    let mut best: std::collections::BTreeMap<u64, Vec<f64>> = Default::default();
    for (index, &(_, library, burst_every)) in (0..rounds).flat_map(|_| variants.iter().enumerate()) {
        let mut sweep = bundle.sweep(Some(library))?;
        sweep
            .args(["--ops=all_reduce", "--min=1024", "--factor=64"])
            .args(options)
            .env("CCLSCOPE_BURST_EVERY", burst_every.unwrap_or_default());
        let table = if burst_every.is_some() { bundle.record(sweep)?.0 } else { job::run(&mut sweep)? };
        for row in table.lines().filter_map(|line| line.strip_prefix("all_reduce")) {
            let columns: Vec<&str> = row.split_whitespace().collect();
            let time =
                &mut best.entry(columns[0].parse()?).or_insert_with(|| vec![f64::INFINITY; variants.len()])[index];
            *time = time.min(columns[1].parse()?);
        }
    }
    let mut table = format!("slowdown of all-reduce against {}:\n{:>14}{:>14}", variants[0].0, "bytes", "us");
    table.extend(variants[1..].iter().map(|variant| format!("{:>15}", variant.0)));
    for (bytes, times) in best {
        table += &format!("\n{bytes:>14}{:>14.1}", times[0]);
        table.extend(times[1..].iter().map(|time| format!("{:>+14.1}%", (time / times[0] - 1.0) * 100.0)));
    }
    Ok(Outcome::Passed(table))
}

fn main() -> Result<ExitCode> {
    let (args, bundle) = (Args::parse(), Bundle::find()?);
    let (mut passed, mut failed, mut skipped) = (0, 0, 0);
    for check in [recorder, clock, probe_cost, nccl, slowdown, stock::sweep, stock::training, stock::pipeline] {
        let (count, line) = match check(&bundle, &args) {
            Ok(Outcome::Passed(found)) => (&mut passed, format!("ok {found}")),
            Ok(Outcome::Skipped(why)) => (&mut skipped, format!("skipped {why}")),
            Err(error) => (&mut failed, format!("FAILED {error:#}")),
        };
        *count += 1;
        println!("{line}");
    }
    println!("{passed} passed, {failed} failed, {skipped} skipped");
    Ok(ExitCode::from(u8::from(failed > 0)))
}
