//! The command line.

mod control;
mod demo;
mod diff;
mod doctor;
mod export;
mod inputs;
mod install;
mod npkit;
mod outcome;
mod patch;
mod report;
mod run;
mod supervise;
mod trace;

use clap::Parser;
use inputs::Inputs;
use std::io::{self, BufWriter, StdoutLock, Write};
use std::process::ExitCode;

/// A profiler for GPU collective libraries
#[derive(Parser)]
#[command(name = "cclscope", version)]
enum Command {
    /// Run a sample job, and write its timeline and its report
    Demo(demo::Args),
    /// Run a job, and record its collectives
    Run(run::Args),
    /// Make a running job record
    Start(control::Args),
    /// Make a running job pause its recording
    Stop(control::Args),
    /// Say which library, driver and GPUs are here, and what can be recorded with them
    Doctor(doctor::Args),
    /// Put probes into the source tree of NCCL, RCCL, MSCCL or MSCCL++
    Patch(patch::Args),
    /// Put all ranks on one timeline, for Perfetto
    Trace(trace::Args),
    /// Say what costs the time: bandwidth, stragglers, overlap and hangs
    Report(report::Args),
    /// Compare two runs' operations
    Diff(diff::Args),
    /// Write a trace for each rank, for HTA and TraceLens
    Export(export::Args),
}

pub fn main() -> ExitCode {
    let mut status = 0;
    let (arguments, folder) = npkit::translate(std::env::args_os().collect());
    let outcome = match Command::parse_from(arguments) {
        Command::Run(args) => run::run(args).map(|of_job| status = of_job),
        Command::Start(args) => control::run(args, true),
        Command::Stop(args) => control::run(args, false),
        Command::Doctor(args) => doctor::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Patch(args) => patch::run(args),
        Command::Trace(args) => npkit::make(folder).and_then(|()| trace::run(args)),
        Command::Report(args) => report::run(args),
        Command::Diff(args) => diff::run(args).map(|verdict| status = verdict),
        Command::Export(args) => export::run(args),
    };
    if let Err(error) = &outcome {
        print(io::stderr(), &format!("cclscope: error: {error:#}"));
    }
    ExitCode::from(if outcome.is_err() { 1 } else { status })
}

fn not_negative(text: &str) -> Result<f64, &'static str> {
    text.trim_end_matches('%')
        .parse()
        .ok()
        .filter(|value: &f64| value.is_finite() && *value >= 0.0)
        .ok_or("it must be a number, 0 or more")
}

/// For what a program will read, so that a full disk is a failure.
fn print_data(fill: impl FnOnce(&mut BufWriter<StdoutLock>) -> io::Result<()>) -> anyhow::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match fill(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            anyhow::bail!("can't write to the standard output: {error}")
        }
        _ => Ok(()),
    }
}

fn say(text: &str) {
    print(io::stdout(), text);
}

fn warn(text: &str) {
    print(io::stderr(), &format!("cclscope: warning: {text}"));
}

/// Names from a capture must not steer the terminal, and a closed pipe is no failure of the work.
fn print(mut out: impl Write, text: &str) {
    let plain = |c: char| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.to_string() };
    let _ = writeln!(out, "{}", text.chars().map(plain).collect::<String>());
}
