//! The steps that run PyTorch and JAX on two ranks, apart from DDP's slowdown.

use crate::step::{Outcome, Step, last_line};
use anyhow::{Result, ensure};
use std::net::TcpListener;
use std::process::Command;
use std::time::Instant;

/// samples/pipeline.py has 8 steps of 4 microbatches, and each crosses once in each direction.
const PIPELINE_PASSES: usize = 32;
/// jobs/jax_sums.py has 5 sums on each of 2 ranks.
const JAX_SUMS: usize = 10;

fn free_port() -> Result<u16> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

fn overlap_job(step: &Step, tries: u32) -> Command {
    let mut job = step.machine.python("overlap.py");
    // An emulated kernel may have to wait long for a core.
    let patience = if step.machine.is_emulated() { "--patience=1" } else { "--patience=0.2" };
    job.arg(format!("--tries={tries}")).arg(patience).env("CUDA_DEVICE_MAX_CONNECTIONS", "1");
    job
}

/// With one connection, the defaults must leave compute free to overlap with a collective. Stamps are the control:
/// they are expected to prevent it.
pub fn overlap(step: &Step) -> Result<Outcome> {
    let tries = if step.args.quick { 3 } else { 20 };
    let plain: u32 = last_line(&step.run(&mut overlap_job(step, tries))?).parse()?;
    let recorded = step.profile(&overlap_job(step, tries), None)?;
    let defaults: u32 = last_line(&recorded.printed).parse()?;
    let timed = recorded.trace.all_reduces("collective").count();
    ensure!(timed >= 2 * tries as usize, "only {timed} all-reduces of {tries} on each of 2 ranks have GPU times");
    let mut control = overlap_job(step, tries);
    control.env("CCLSCOPE_TIMING", "stream,polled").env("CCLSCOPE_FIRST_WINDOW", "always");
    let stamps = match step.profile(&control, None) {
        Ok(recorded) => last_line(&recorded.printed).to_owned(),
        Err(error) => format!("unknown ({error:#})"),
    };
    let found = format!(
        "with CUDA_DEVICE_MAX_CONNECTIONS=1, compute ran beside a waiting all-reduce in so many of {tries} tries\n\
         without cclscope: {plain}\nwith the defaults: {defaults}\nwith stamps, as the control: {stamps}"
    );
    if plain <= tries / 2 {
        return Ok(Outcome::Skipped(format!("there is no overlap to lose: {found}")));
    }
    ensure!(defaults > tries / 2, "the defaults prevent overlap: {found}");
    Ok(Outcome::Passed(found))
}

pub fn pipeline(step: &Step) -> Result<Outcome> {
    let mut job = step.machine.bare_python();
    job.args(["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]);
    job.arg(format!("--master-port={}", free_port()?)).arg(step.machine.file("jobs/pipeline.py"));
    job.arg(if step.args.quick { "32" } else { "1024" }).env("CCLSCOPE_COMPUTE_STEPS", "3");
    let trace = step.profile(&job, None)?.trace;
    let first = trace.on_stream("forward-compute", 0);
    let second = trace.on_stream("forward-compute", 1);
    ensure!(
        first.len() == PIPELINE_PASSES && second.len() == PIPELINE_PASSES,
        "{} and {} forward passes on streams, not {PIPELINE_PASSES}",
        first.len(),
        second.len()
    );
    let slack = 2.0 * trace.clock_error_us().unwrap_or(0.0);
    for (early, late) in first.iter().zip(&second) {
        ensure!(early.end <= late.start + slack + early.error + late.error, "a stage began before its input was made");
    }
    let sends = trace.of("collective").filter(|event| event["args"]["within"] == "forward-send").count();
    ensure!(sends == PIPELINE_PASSES, "{sends} sends belong to their spans, not {PIPELINE_PASSES}");
    let kernels = trace.of("kernel").count();
    // The virtual GPU has no CUPTI.
    ensure!(kernels > 0 || step.machine.is_emulated(), "torch.profiler left no kernels: {}", trace.warnings());
    let mean = first.iter().map(|pass| pass.end - pass.start).sum::<f64>() / PIPELINE_PASSES as f64;
    Ok(Outcome::Passed(format!(
        "every span timed on its stream, {mean:.0} us a forward pass; {kernels} kernels from torch.profiler"
    )))
}

fn jax_job(step: &Step) -> Result<Command> {
    let mut job = step.machine.python("jax_sums.py");
    job.arg(free_port()?.to_string()).arg(step.machine.gpus.unwrap_or(1).to_string());
    // JAX would fall back to the CPU, where it doesn't use NCCL.
    job.env("JAX_PLATFORMS", if step.machine.backend == Some("hip") { "rocm" } else { "cuda" });
    Ok(job)
}

pub fn jax(step: &Step) -> Result<Outcome> {
    let now = Instant::now();
    let first_half = Step { deadline: now + step.deadline.saturating_duration_since(now) / 2, ..*step };
    let plain = match first_half.run(&mut jax_job(step)?) {
        Ok(printed) => printed,
        Err(error) => return Ok(Outcome::Skipped(format!("the job fails here even without cclscope: {error:#}"))),
    };
    let recorded = step.profile(&jax_job(step)?, None)?;
    ensure!(last_line(&recorded.printed) == last_line(&plain), "the sums differ under cclscope run");
    let timed = recorded.trace.all_reduces("collective").count();
    ensure!(timed >= JAX_SUMS, "the sums are right, but only {timed} of {JAX_SUMS} all-reduces have GPU times");
    Ok(Outcome::Passed(format!("the same sums under cclscope run, and {timed} all-reduces timed")))
}
