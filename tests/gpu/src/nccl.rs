//! The steps that run `nccl_sweep` on two ranks. With one GPU they share it, and talk over loopback.

use crate::step::{Outcome, Step, preload};
use crate::trace::Trace;
use anyhow::{Context, Result, ensure};
use serde_json::Value;
use std::path::Path;
use std::process::Command;

const EVERY_OPERATION: [&str; 4] = ["--min=4096", "--max=1048576", "--factor=256", "--iterations=0"];
/// On each of 2 ranks, at each of 2 sizes: 5 collectives, a send and a receive, and 4 of them for all-to-all.
const OPERATIONS: usize = 2 * 2 * 11;
/// A stamp is a kernel beside the polled event, so the two mark moments that are up to a launch apart.
const STAMP_DISTANCE_US: f64 = 20.0;
/// A process that loses a shared GPU between its event and its stamp is off by a whole time slice.
const LEAST_PERCENT_WITHIN_BOUND: f64 = 90.0;

pub fn sweep(step: &Step, library: Option<&Path>) -> Result<Command> {
    let mut command = step.machine.sample("nccl_sweep")?;
    command.arg("--ranks=2");
    if let Some(library) = library {
        preload(&mut command, library)?;
    }
    Ok(command)
}

pub fn all_reduces(step: &Step, library: Option<&Path>) -> Result<Command> {
    let mut command = sweep(step, library)?;
    command.args(["--ops=all_reduce", "--min=1024", "--factor=64"]);
    command.args(match step.machine.gpus {
        _ if step.args.quick => ["--max=65536", "--iterations=3"],
        Some(2..) => ["--max=268435456", "--iterations=100"],
        // Ranks that take turns on one GPU need milliseconds for the smallest call.
        _ => ["--max=4194304", "--iterations=50"],
    });
    Ok(command)
}

fn check_probes(trace: &Trace) -> Result<()> {
    let operations = trace.of("collective").count();
    ensure!(operations == OPERATIONS, "{operations} operations, not {OPERATIONS}");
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

pub fn elements(step: &Step) -> Result<Outcome> {
    let mut sweep = sweep(step, step.args.nccl.as_deref())?;
    sweep.args(EVERY_OPERATION);
    if step.args.nccl.is_none() {
        step.run(&mut sweep)?;
        return Ok(Outcome::Passed("every element right on 2 ranks".to_owned()));
    }
    let trace = step.record(&mut sweep)?.trace;
    check_probes(&trace)?;
    let primitives = trace.of("primitive").count();
    Ok(Outcome::Passed(format!("every element right on 2 ranks, and {primitives} primitives with none lost")))
}

pub fn stock(step: &Step) -> Result<Outcome> {
    let trace = step.profile(sweep(step, step.args.stock.as_deref())?.args(EVERY_OPERATION), None)?.trace;
    let counts = ["call", "collective"].map(|category| trace.of(category).count());
    ensure!(counts == [OPERATIONS; 2], "{counts:?} calls and operations, not {OPERATIONS}");
    Ok(Outcome::Passed("every element right and every call timed under cclscope run".to_owned()))
}

/// One polled start or end.
struct PolledTime {
    /// Its distance from the stamped time.
    error_us: f64,
    /// What the timeline gives as the most that it can be off.
    bound_us: f64,
}

fn polled_time(operation: &Value, side: &str) -> Option<PolledTime> {
    Some(PolledTime {
        error_us: operation["args"][format!("polled_{side}_us")].as_f64()?.abs(),
        bound_us: operation["args"][format!("polled_{side}_error_us")].as_f64()?,
    })
}

fn spread(mut values: Vec<f64>) -> String {
    values.sort_by(f64::total_cmp);
    let percentile = |percent: usize| values[(values.len() - 1) * percent / 100];
    format!("median {:.0} us, 99th percentile {:.0} us, most {:.0} us", percentile(50), percentile(99), percentile(100))
}

/// Inside a window the runtime takes both kinds of times.
pub fn polled_error(step: &Step) -> Result<Outcome> {
    let mut job = all_reduces(step, step.args.stock.as_deref())?;
    job.env("CCLSCOPE_TIMING", "stream,polled").env("CCLSCOPE_FIRST_WINDOW", "always");
    let trace = step.profile(&job, None)?.trace;
    let slack = trace.clock_error_us().context("the GPU's clock was not sampled")? + STAMP_DISTANCE_US;
    let mut found = format!("polled times against stamps, which are themselves uncertain by {slack:.0} us");
    let mut is_within_bounds = true;
    for side in ["start", "end"] {
        let times: Vec<_> = trace.of("collective").filter_map(|operation| polled_time(operation, side)).collect();
        ensure!(!times.is_empty(), "no operation has both a polled and a stamped {side}: {}", trace.warnings());
        let within = times.iter().filter(|time| time.error_us <= time.bound_us + slack).count();
        let percent = 100.0 * within as f64 / times.len() as f64;
        is_within_bounds &= percent >= LEAST_PERCENT_WITHIN_BOUND;
        found += &format!("\n{} {side}s, {percent:.1}% of them within their bound", times.len());
        found += &format!("\n  error: {}", spread(times.iter().map(|time| time.error_us).collect()));
        found += &format!("\n  bound: {}", spread(times.iter().map(|time| time.bound_us).collect()));
    }
    // The virtual GPU's streams are threads, which lose their core at any moment.
    ensure!(is_within_bounds || step.machine.is_emulated(), "the bounds don't hold for {found}");
    Ok(Outcome::Passed(found))
}
