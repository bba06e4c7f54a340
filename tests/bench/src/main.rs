//! Times cclscope on large inputs, and checks its answers against their truth. docs/benchmarks.md has the figures.

mod bench;
mod drain;
mod inputs;
mod job;
mod logs;
mod measure;
mod noise;
mod reports;
mod scaling;
mod timelines;
mod waits;

use anyhow::Result;
use bench::{Bench, Options};
use clap::{Parser, ValueEnum};

#[derive(Clone, Copy, ValueEnum)]
enum Case {
    /// The CPU time for ten times the ranks, events, communicators or processes, for each input and output
    Scaling,
    /// An NPKit dump to JSON
    Npkit,
    /// A capture to JSON, against writing as many bytes, and to .pftrace
    Capture,
    /// A timeline of 200 million spans
    Growth,
    /// The report on large PyTorch traces
    Pytorch,
    /// The report on the real traces in CCLSCOPE_TEST_DATA, against Python's json.load
    JsonLoad,
    /// The report on a large export of Nsight Systems, against the sqlite3 program's reading of its tables
    Nsight,
    /// The report on logs of NCCL, on one core: the megabytes a second, and the memory against the size of the file
    Logs,
    /// The report on 1,024 and 10,240 ranks with 1,000 collectives each
    Ranks,
    /// The size of the page of 10,240 ranks, and the times of its first screen and of a selection in Chromium
    Page,
    /// The report on 102,400 ranks with 100 collectives each
    MostRanks,
    /// The memory of `watch` on a job, and on one of ten times its age
    Watch,
    /// The matrix of waits and the path through a collective, against the timeline of the same capture
    Waits,
    /// The records a second that the runtime drains
    Drain,
    /// What `drain` runs as its job
    #[value(hide = true)]
    Fill,
}

#[derive(Parser)]
struct Args {
    #[arg(required = true)]
    cases: Vec<Case>,
    #[command(flatten)]
    options: Options,
}

fn main() -> Result<()> {
    let args = Args::parse();
    let bench = Bench::new(args.options)?;
    for case in args.cases {
        match case {
            Case::Scaling => scaling::run(&bench),
            Case::Npkit => timelines::npkit(&bench),
            Case::Capture => timelines::capture(&bench),
            Case::Growth => timelines::growth(&bench),
            Case::Pytorch => reports::pytorch(&bench),
            Case::JsonLoad => reports::json_load(&bench),
            Case::Nsight => reports::nsight(&bench),
            Case::Logs => logs::run(&bench),
            Case::Ranks => reports::ranks(&bench),
            Case::Page => reports::page(&bench),
            Case::MostRanks => reports::most_ranks(&bench),
            Case::Watch => reports::watch(&bench),
            Case::Waits => waits::run(&bench),
            Case::Drain => drain::run(&bench),
            Case::Fill => drain::fill(&bench),
        }?;
        bench.discard_inputs()?;
    }
    Ok(())
}
