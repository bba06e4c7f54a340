//! The slowdown of an unchanged DDP job's step.

use crate::step::{Outcome, Step, last_line, preload};
use crate::trace::Trace;
use anyhow::{Result, ensure};
use std::process::Command;

#[derive(Clone, Copy, PartialEq)]
enum Variant {
    Plain,
    /// What a long job has for all but a few seconds in each ten minutes: polled events.
    Defaults,
    Stamps,
    /// The patched library without recording. It may be another release than PyTorch's own.
    ProbesOff,
    Probes,
}

impl Variant {
    fn name(self) -> &'static str {
        match self {
            Variant::Plain => "without cclscope",
            Variant::Defaults => "with the defaults, between windows",
            Variant::Stamps => "with stamps, in a window",
            Variant::ProbesOff => "with the patched library, not recording",
            Variant::Probes => "with probes",
        }
    }
}

fn job(step: &Step, ranks: u32) -> Command {
    let mut job = step.machine.python("ddp.py");
    job.arg(format!("--ranks={ranks}"));
    // The real sizes make 32 MiB of gradients, which loopback carries in a fraction of a second.
    job.args(if step.args.quick {
        ["--width=32", "--batch=8", "--seconds=0"]
    } else {
        ["--width=1024", "--batch=8192", "--seconds=2"]
    });
    job
}

/// A slowdown means something only if the recording did its work.
fn check_timed(trace: &Trace, timed_by: &str) -> Result<()> {
    let calls = trace.all_reduces("call").count();
    let timed = trace.all_reduces("collective").filter(|event| event["args"]["timed_by"] == timed_by).count();
    ensure!(calls > 0 && timed == calls, "of {calls} all-reduces, {timed} are timed by {timed_by:?}");
    Ok(())
}

/// Returns the microseconds of the median step.
fn measure(step: &Step, ranks: u32, variant: Variant) -> Result<f64> {
    let mut job = job(step, ranks);
    let stock = step.args.stock.as_deref();
    let patched = step.args.nccl.as_deref();
    let printed = match variant {
        Variant::Plain | Variant::ProbesOff => {
            if let Some(library) = if variant == Variant::Plain { stock } else { patched } {
                preload(&mut job, library)?;
            }
            step.run(&mut job)?
        }
        Variant::Defaults => {
            let recorded = step.profile(job.env("CCLSCOPE_FIRST_WINDOW", "0").env("CCLSCOPE_WINDOW", "0"), stock)?;
            check_timed(&recorded.trace, "polled")?;
            recorded.printed
        }
        Variant::Stamps => {
            let recorded = step.profile(job.env("CCLSCOPE_FIRST_WINDOW", "always"), stock)?;
            check_timed(&recorded.trace, "stream")?;
            recorded.printed
        }
        Variant::Probes => {
            let recorded = step.profile(&job, patched)?;
            ensure!(recorded.trace.of("primitive").next().is_some(), "the probes recorded no primitive");
            recorded.printed
        }
    };
    Ok(last_line(&printed).parse()?)
}

/// Each variant's best round counts.
fn slowdown(step: &Step, ranks: u32, variants: &[Variant]) -> Result<String> {
    let round = || variants.iter().map(|&variant| measure(step, ranks, variant)).collect::<Result<Vec<_>>>();
    let rounds = step.in_rounds(round)?;
    let best = |variant: usize| rounds.iter().map(|round| round[variant]).fold(f64::INFINITY, f64::min);
    let percent_over_plain = |micros: f64| (micros / best(0) - 1.0) * 100.0;
    let worst_plain = rounds.iter().map(|round| round[0]).fold(0.0, f64::max);
    let mut found = format!("{:.0} us a step {}", best(0), variants[0].name());
    found += &match rounds.len() {
        1 => "; one round, so the noise is unknown".to_owned(),
        count => format!("; its {count} rounds differ by {:.2}%", percent_over_plain(worst_plain)),
    };
    for (index, variant) in variants.iter().enumerate().skip(1) {
        found += &format!("\n{:+.2}% {}", percent_over_plain(best(index)), variant.name());
    }
    Ok(found)
}

const STOCK_VARIANTS: [Variant; 3] = [Variant::Plain, Variant::Defaults, Variant::Stamps];

pub fn on_two_ranks(step: &Step) -> Result<Outcome> {
    let mut variants = STOCK_VARIANTS.to_vec();
    if step.args.nccl.is_some() {
        variants.extend([Variant::ProbesOff, Variant::Probes]);
    }
    let mut found = slowdown(step, 2, &variants)?;
    if step.args.nccl.is_none() {
        found += "\nnot measured with probes, which need --nccl";
    }
    if step.machine.gpus == Some(1) {
        found += "\nThe two ranks take turns on one GPU, so their step is longer and less steady than a real job's.";
    }
    Ok(Outcome::Passed(found))
}

/// One rank has the GPU to itself. NCCL launches no kernel for it, but our events and stamps cost what they always do.
pub fn on_one_rank(step: &Step) -> Result<Outcome> {
    if step.machine.gpus != Some(1) {
        return Ok(Outcome::Skipped("each of two ranks has a GPU of its own here".to_owned()));
    }
    Ok(Outcome::Passed(slowdown(step, 1, &STOCK_VARIANTS)?))
}
