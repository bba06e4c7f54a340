//! The command line.

mod control;
mod demo;
mod diff;
mod doctor;
mod export;
mod fit_clocks;
mod inputs;
mod install;
mod npkit;
mod outcome;
mod patch;
mod paths;
mod report;
mod run;
mod supervise;
mod trace;
mod watch;

use cclscope_capture::Numbers;
use clap::{CommandFactory, Parser};
use inputs::Inputs;
use std::io::{self, BufWriter, StdoutLock, Write};
use std::process::ExitCode;

/// A profiler for GPU collective libraries
#[derive(Parser)]
#[command(
    name = "cclscope",
    version,
    after_help = "Examples:
  cclscope demo -o demo
  cclscope run -o capture -- torchrun --nproc-per-node 8 train.py
  cclscope report capture
  cclscope trace capture -o trace.json"
)]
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
    /// Follow a running job: bandwidth, stragglers and hangs
    Watch(watch::Args),
    /// Write a trace for each rank, for HTA and TraceLens, or Parquet for DuckDB and Spark
    Export(export::Args),
    /// Print the runtime library's path for LD_PRELOAD, or the flags for compiling against the headers
    Paths(paths::Args),
    /// Print a script that completes cclscope's arguments in a shell
    #[command(after_help = "Example:\n  source <(cclscope completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// For the Python package's Spark job
    #[command(hide = true)]
    FitClocks,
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
        Command::Watch(args) => watch::run(args),
        Command::Export(args) => export::run(args),
        Command::Paths(args) => paths::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "cclscope", &mut script);
            print_data(|out| out.write_all(&script))
        }
        Command::FitClocks => fit_clocks::run(),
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

fn numbers(text: &str) -> Result<Numbers, &'static str> {
    Numbers::parse(text).ok_or("it must be a list such as 0,4-7")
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

/// Names from a capture must not steer the terminal.
fn printable(text: &str) -> String {
    text.chars()
        .map(|c| if c.is_control() && c != '\n' { c.escape_default().to_string() } else { c.to_string() })
        .collect()
}

/// A closed pipe is no failure of the work.
fn print(mut out: impl Write, text: &str) {
    let _ = writeln!(out, "{}", printable(text));
}
