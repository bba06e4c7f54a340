//! The checks of libraries without probes: unchanged jobs under `cclscope run`.

use crate::job::{self, Bundle, Trace};
use crate::{Args, Outcome};
use anyhow::{Result, ensure};
use std::process::Command;

/// Each with its `CCLSCOPE_FIRST_WINDOW`.
const VARIANTS: [(&str, &str); 2] = [("in a window", "always"), ("between windows", "0")];

pub fn sweep(bundle: &Bundle, args: &Args) -> Result<Outcome> {
    if !bundle.has_sample("nccl_sweep") {
        return Ok(Outcome::Skipped("cclscope run: the bundle was built where there was no NCCL or RCCL"));
    }
    let mut sweep = bundle.sweep(args.stock.as_deref())?;
    let (_, trace) = bundle.run_under(sweep.args(crate::SWEEP))?;
    let counts = ["call", "collective"].map(|category| trace.of(category).count());
    ensure!(counts == [crate::SWEEP_OPERATIONS; 2], "{counts:?} calls and operations, not {}", crate::SWEEP_OPERATIONS);
    let [channels, steps] = ["channel", "net"].map(|category| trace.of(category).count());
    Ok(Outcome::Passed(format!(
        "cclscope run on 2 ranks: every element right and every call timed, with {channels} channels and {steps} network steps"
    )))
}

fn check_training(trace: &Trace, steps: usize, is_timed: bool) -> Result<()> {
    let all_reduces = |category, rank| {
        trace.of(category).filter(|event| event["name"] == "all_reduce" && event["pid"] == rank).count()
    };
    let [calls, timed] = ["call", "collective"].map(|category| [0, 1].map(|rank| all_reduces(category, rank)));
    ensure!(calls[0] >= steps && calls[0] == calls[1], "{steps} steps left {calls:?} all-reduces on the two ranks");
    ensure!(timed == if is_timed { calls } else { [0, 0] }, "of {calls:?} all-reduces, {timed:?} have GPU times");
    Ok(())
}

fn has_torch(bundle: &Bundle) -> Result<bool> {
    let script = "import sys, torch; sys.exit(not torch.cuda.is_available())";
    Ok(job::run(bundle.command("python3")?.args(["-c", script])).is_ok())
}

fn torchrun(bundle: &Bundle, script: &str) -> Result<Command> {
    let mut job = bundle.on_loopback("python3")?;
    job.args(["-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--nproc-per-node=2"]).arg(bundle.file(script));
    Ok(job)
}

/// samples/pipeline.py has 8 steps of 4 microbatches, and each crosses once in each direction.
pub fn pipeline(bundle: &Bundle, _: &Args) -> Result<Outcome> {
    if !has_torch(bundle)? {
        return Ok(Outcome::Skipped("pipeline: python3 has no PyTorch that finds a GPU"));
    }
    let mut job = torchrun(bundle, "pipeline.py")?;
    let (_, trace) =
        bundle.run_under(job.env("PYTHONPATH", bundle.file("python")).env("CCLSCOPE_COMPUTE_STEPS", "3"))?;
    let [first, second] = [0, 1].map(|rank| trace.on_stream("forward-compute", rank));
    ensure!(
        [first.len(), second.len()] == [32; 2],
        "{} and {} forward passes on streams, not 32",
        first.len(),
        second.len()
    );
    let slack = 2.0 * trace.clock_error_us().unwrap_or(0.0);
    ensure!(
        first.iter().zip(&second).all(|(early, late)| early.1 <= late.0 + slack),
        "a stage began before its input was made"
    );
    let sends = trace.of("collective").filter(|event| event["args"]["within"] == "forward-send").count();
    ensure!(sends == 32, "{sends} sends belong to their spans, not 32");
    ensure!(trace.of("kernel").next().is_some(), "torch.profiler's kernels are not in the capture");
    let mean = first.iter().map(|(start, end)| end - start).sum::<f64>() / 32.0;
    Ok(Outcome::Passed(format!("pipeline on 2 ranks: every span timed on its stream, {mean:.0} us a forward pass")))
}

/// The variants take turns, and each one's best time counts.
pub fn training(bundle: &Bundle, args: &Args) -> Result<Outcome> {
    if !has_torch(bundle)? {
        return Ok(Outcome::Skipped("PyTorch: python3 has none that finds a GPU"));
    }
    let (rounds, steps) = if args.quick { (1, 5) } else { (2, 50) };
    let mut best = [f64::INFINITY; 3];
    for variant in (0..rounds).flat_map(|_| 0..3) {
        let mut job = torchrun(bundle, "ddp.py")?;
        job.arg(steps.to_string());
        let printed = match VARIANTS.get(variant) {
            None => job::run(&mut job)?,
            Some((_, window)) => {
                let (printed, trace) =
                    bundle.run_under(job.envs([("CCLSCOPE_FIRST_WINDOW", *window), ("CCLSCOPE_WINDOW", "0")]))?;
                check_training(&trace, steps, variant == 0)?;
                printed
            }
        };
        best[variant] = best[variant].min(printed.lines().last().unwrap_or_default().parse()?);
    }
    let slowdowns =
        VARIANTS.iter().zip(best).map(|((name, _), time)| format!(", {:+.2}% {name}", (time / best[2] - 1.0) * 100.0));
    Ok(Outcome::Passed(format!("PyTorch DDP on 2 ranks: {:.0} us a step{}", best[2], slowdowns.collect::<String>())))
}
