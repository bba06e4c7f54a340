//! The words of `cclscope demo`. Every figure in them comes from the two runs.

use super::Worded;
use super::overview::{self, Medium, joined};
use super::units::time;
use crate::analysis::slowness::what_if::WhatIfRow;
use crate::model::Nanos;

pub const SLOW_RANK: u32 = 2;
pub const COMPUTE_MILLIS: u32 = 100;

pub fn what_is_synthetic(is_on_gpu: bool) -> String {
    let device = if is_on_gpu {
        "It runs on this machine's GPUs, through host memory, so its bandwidth says nothing about their links."
    } else {
        "CPU threads stand in for GPUs, so its times say nothing about GPUs."
    };
    format!(
        "This job is synthetic: four processes run a sample ring all-reduce, not NCCL. {device} The recording and the \
         analysis are real."
    )
}

pub fn opening(is_on_gpu: bool, medium: Medium) -> String {
    let plot = format!(
        "1. A slow job. In each step every rank sleeps for {COMPUTE_MILLIS} ms in place of compute. One rank also has \
         a planted fault: it is slow to load its batch."
    );
    joined([medium.fit("", &what_is_synthetic(is_on_gpu)), medium.fit("", &plot)])
}

pub fn diagnosis(slow: &Worded, medium: Medium) -> String {
    let found =
        if slow.findings.is_empty() { overview::headline(slow, medium) } else { overview::findings(slow, medium) };
    format!("\n2. What cclscope says about it.\n{found}\n\n3. The same job, without the fault.")
}

/// `folder` is the demo's, as a shell needs it.
pub fn ending(slow: &Worded, fixed: &Worded, folder: &str, medium: Medium) -> String {
    let of_micros = |micros: Option<f64>| micros.map_or("unknown".to_owned(), |micros| time((micros * 1e3) as Nanos));
    let change = format!("rank={SLOW_RANK}");
    let predicted = slow.rows::<WhatIfRow>().iter().find(|row| row.change == change).map(|row| row.step_us);
    let steps = format!(
        "The step of the slow run:  {:>8}\nPredicted without fault:   {:>8}\nMeasured without fault:    {:>8}",
        of_micros(slow.replay.measured_step_us),
        of_micros(predicted),
        of_micros(fixed.replay.measured_step_us)
    );
    let outcome =
        if fixed.findings.is_empty() { medium.lines(fixed.summary.first()) } else { overview::findings(fixed, medium) };
    let next = format!(
        "Both runs have a capture, a timeline (trace.json) and a page (report.html). Next:\n  \
         cclscope view {folder}/slow/capture\n  \
         cclscope diff {folder}/slow/capture {folder}/capture\n  \
         cclscope run -o capture -- YOUR_JOB"
    );
    format!("{outcome}\n\n{steps}\n\n{next}")
}
