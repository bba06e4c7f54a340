//! The command line.

mod control;
mod demo;
mod diff;
mod doctor;
mod emergency;
mod examples;
mod export;
mod inputs;
mod install;
mod npkit;
mod outcome;
mod patch;
mod paths;
mod progress;
mod ray;
mod report;
mod run;
mod supervise;
mod trace;
mod tune;
mod values;
mod view;
mod waits;
mod watch;
mod what_if;

pub use emergency::Allocator;

use crate::export::errors;
use crate::export::file::make_folder;
use crate::export::overview::Medium;
use crate::model::one_line;
use anyhow::Result;
use clap::{CommandFactory, Parser};
use std::io::{self, BufWriter, StdoutLock, Write};
use std::path::PathBuf;
use std::process::ExitCode;

/// Of more warnings than these, the terminal gets the first ones, which are about files, and the last.
const FIRST_WARNINGS: usize = 20;
const LAST_WARNINGS: usize = 10;
const MOST_WARNING_CHARACTERS: usize = 1500;

/// A profiler for GPU collective libraries
#[derive(Parser)]
#[command(
    name = "cclscope",
    version,
    after_help = "Examples:
  cclscope demo
  cclscope run -o capture -- torchrun --nproc-per-node 8 train.py
  cclscope report capture
  cclscope trace capture -o trace.json"
)]
enum Command {
    /// See what cclscope does, on a slow sample job and its fix. It needs no GPU
    Demo(demo::Args),
    /// Run a job, and record its collectives
    Run(run::Args),
    /// Make a running job record
    Start(control::Args),
    /// Make a running job pause its recording
    Stop(control::Args),
    /// Say which library, driver and GPUs are here and what can be recorded with them, and check the node for faults
    Doctor(doctor::Args),
    /// Put probes into the source tree of NCCL, RCCL, MSCCL or MSCCL++
    Patch(patch::Args),
    /// Put all ranks on one timeline, for Perfetto
    Trace(trace::Args),
    /// Say why a job is slow or stuck, what a fix would gain, and what to try
    Report(report::Args),
    /// Serve the report's page, with your own what-if, any step or operation, and a running job's progress
    View(view::Args),
    /// Replay a job with a change, and say how long its step would take
    WhatIf(what_if::Args),
    /// Say who waits for whom inside the kernels, or give the critical path through one collective
    Waits(waits::Args),
    /// Compare two runs: how much longer the step became, and why
    Diff(diff::Args),
    /// Write a file for NCCL's example tuner, from sweeps over algorithms and protocols
    Tune(tune::Args),
    /// Follow a running job: bandwidth, stragglers and hangs
    Watch(watch::Args),
    /// Write a trace for each rank, for HTA and TraceLens, or Parquet for DuckDB and Spark
    Export(export::Args),
    /// Print the runtime library's path for LD_PRELOAD, or the flags for compiling against the headers
    Paths(paths::Args),
    /// Print a script that completes cclscope's arguments in a shell
    #[command(after_help = "Example:\n  source <(cclscope completions bash)")]
    Completions { shell: clap_complete::Shell },
    /// Answer the Python package's `cclscope.load`
    #[command(after_help = "The protocol is private to the package. Example:\n  cclscope serve --stdio")]
    Serve {
        /// Take requests from the standard input, and answer on the standard output
        #[arg(long, required = true)]
        stdio: bool,
    },
    /// For the Python package's Spark job
    #[command(hide = true)]
    SparkStage(crate::spark::Args),
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let npkit::Translated { arguments, output_folder } = npkit::translate(std::env::args_os().collect());
    match execute(Command::parse_from(arguments), output_folder) {
        Ok(status) => ExitCode::from(status),
        Err(error) => {
            print(io::stderr(), &one_line(&format!("cclscope: error: {}", errors::message(&error))));
            ExitCode::FAILURE
        }
    }
}

/// Returns the exit status. `npkit_folder` is the one that NPKit's converter would make.
fn execute(command: Command, npkit_folder: Option<PathBuf>) -> Result<u8> {
    if !matches!(command, Command::Run(_)) {
        emergency::prepare();
    }
    match command {
        Command::Run(args) => return run::run(args),
        Command::Diff(args) => return diff::run(args),
        Command::Start(args) => control::run(args, true)?,
        Command::Stop(args) => control::run(args, false)?,
        Command::Doctor(args) => return doctor::run(args),
        Command::Demo(args) => demo::run(args)?,
        Command::Patch(args) => patch::run(args)?,
        Command::Trace(args) => {
            if let Some(folder) = npkit_folder {
                make_folder(&folder)?;
            }
            trace::run(args)?;
        }
        Command::Report(args) => return report::run(args),
        Command::View(args) => view::run(args)?,
        Command::WhatIf(args) => what_if::run(args)?,
        Command::Waits(args) => waits::run(args)?,
        Command::Tune(args) => tune::run(args)?,
        Command::Watch(args) => watch::run(args)?,
        Command::Export(args) => export::run(args)?,
        Command::Paths(args) => paths::run(args)?,
        Command::Serve { .. } => crate::serve::run()?,
        Command::SparkStage(args) => {
            crate::spark::run(&args, io::stdin().lock(), &mut BufWriter::new(io::stdout().lock()))?
        }
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "cclscope", &mut script);
            print_data(|out| out.write_all(&script))?;
        }
    }
    Ok(0)
}

/// For what a program will read, so that a full disk is a failure.
fn print_data(fill: impl FnOnce(&mut BufWriter<StdoutLock>) -> io::Result<()>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    match fill(&mut out).and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            anyhow::bail!("can't write to the standard output: {error}")
        }
        _ => Ok(()),
    }
}

/// Where the standard output goes.
fn medium() -> Medium {
    /// Longer lines are hard to read.
    const MOST_COLUMNS: usize = 120;
    const LEAST_COLUMNS: usize = 40;
    match rustix::termios::tcgetwinsize(io::stdout()).map(|size| usize::from(size.ws_col)) {
        Ok(0) => Medium::Screen(MOST_COLUMNS),
        Ok(columns) => Medium::Screen(columns.clamp(LEAST_COLUMNS, MOST_COLUMNS)),
        Err(_) => Medium::Stream,
    }
}

fn say(text: &str) {
    print(io::stdout(), text);
}

fn warn(text: &str) {
    let mut line = one_line(text);
    if let Some((end, _)) = line.char_indices().nth(MOST_WARNING_CHARACTERS) {
        line.replace_range(end.., "... (`cclscope report --json` has the rest)");
    }
    print(io::stderr(), &format!("cclscope: warning: {line}"));
}

fn warn_all(warnings: &[String]) {
    let hidden = FIRST_WARNINGS..warnings.len().saturating_sub(LAST_WARNINGS);
    for (index, warning) in warnings.iter().enumerate() {
        if hidden.len() < 2 || !hidden.contains(&index) {
            warn(warning);
        } else if index == hidden.start {
            warn(&format!("{} more warnings are left out here, and `cclscope report --json` has them", hidden.len()));
        }
    }
}

/// Names from an input must not steer the terminal.
fn printable(text: &str) -> String {
    Vec::from_iter(text.split('\n').map(one_line)).join("\n")
}

/// A closed pipe is no failure of the work.
fn print(mut out: impl Write, text: &str) {
    let _ = writeln!(out, "{}", printable(text));
}
