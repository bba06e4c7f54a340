//! The command line.

mod control;
mod demo;
mod doctor;
mod install;
mod outcome;
mod patch;
mod run;
mod supervise;
mod trace;

use clap::Parser;
use std::io::{self, Write};
use std::process::ExitCode;

/// A profiler for GPU collective libraries
#[derive(Parser)]
#[command(name = "cclscope", version)]
enum Command {
    /// Run a sample job, and write its timeline
    Demo(demo::Args),
    /// Run a job, and record its collectives
    Run(run::Args),
    /// Make a running job record
    Start(control::Args),
    /// Make a running job pause its recording
    Stop(control::Args),
    /// Say which library, driver and GPUs are here, and what can be recorded with them
    Doctor(doctor::Args),
    /// Put probes into NCCL's source tree
    Patch(patch::Args),
    /// Put all ranks of a capture on one timeline, for Perfetto
    Trace(trace::Args),
}

pub fn main() -> ExitCode {
    let mut status = 0;
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(args).map(|of_job| status = of_job),
        Command::Start(args) => control::run(args, true),
        Command::Stop(args) => control::run(args, false),
        Command::Doctor(args) => doctor::run(args),
        Command::Demo(args) => demo::run(args),
        Command::Patch(args) => patch::run(args),
        Command::Trace(args) => trace::run(args),
    };
    if let Err(error) = &outcome {
        print(io::stderr(), &format!("cclscope: error: {error:#}"));
    }
    ExitCode::from(if outcome.is_err() { 1 } else { status })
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
