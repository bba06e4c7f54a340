//! Writes a simulated job as a profiler would have recorded it.

mod calls;
mod capture;
mod capture_file;
mod clocks;
mod trace;

use crate::job::Job;
use crate::layout::Layout;
use crate::random::Random;
use crate::simulation::Outcome;
use anyhow::Result;
use std::fmt;
use std::path::Path;

/// Traces are large, so only jobs up to this size get them.
const MOST_TRACED_RANKS: usize = 16;

/// Where the times on the GPU come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Method {
    Stamps,
    Polled,
    /// The first window ends in the middle of the job.
    StampsThenPolled,
    /// PyTorch's profiler, with compute kernels.
    Trace,
}

/// What the job tells about itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Marks {
    Nothing,
    Steps,
    /// Also the waits between streams and the groups' roles, and in a capture the ranks' tags and the passes' spans.
    Everything,
}

#[derive(Clone, Copy)]
pub struct Depth {
    pub method: Method,
    pub marks: Marks,
    poll_nanos: f64,
    pub loses_events: bool,
    /// The hosts' wall clocks are wrong by up to so many nanoseconds.
    wall_error: f64,
}

impl Depth {
    pub fn draw(layout: &Layout, random: &mut Random) -> Depth {
        let traces = if layout.ranks() <= MOST_TRACED_RANKS { 4 } else { 0 };
        let methods =
            [(Method::Stamps, 4), (Method::Polled, 4), (Method::StampsThenPolled, 1), (Method::Trace, traces)];
        let method = random.weighted(&methods);
        Depth {
            method,
            marks: random.weighted(&[(Marks::Nothing, 2), (Marks::Steps, 1), (Marks::Everything, 2)]),
            poll_nanos: random.log_uniform(1e6..5e6),
            loses_events: method != Method::Trace && random.chance(0.2),
            wall_error: random.log_uniform(100e3..2e9),
        }
    }
}

pub fn write(job: &Job, outcome: &Outcome, folder: &Path) -> Result<()> {
    for rank in 0..job.program.layout.ranks() {
        if job.depth.method == Method::Trace {
            trace::write_rank(job, outcome, rank, folder)?;
        } else {
            capture::write_rank(job, outcome, rank, folder)?;
        }
    }
    Ok(())
}

impl fmt::Display for Method {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Method::Stamps => "stamps",
            Method::Polled => "polled",
            Method::StampsThenPolled => "stamps, then polled",
            Method::Trace => "PyTorch traces",
        })
    }
}

impl fmt::Display for Marks {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Marks::Nothing => "no marks",
            Marks::Steps => "step marks",
            Marks::Everything => "all marks",
        })
    }
}

impl fmt::Display for Depth {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.method)?;
        if matches!(self.method, Method::Polled | Method::StampsThenPolled) {
            write!(out, " every {:.1} ms", self.poll_nanos / 1e6)?;
        }
        write!(out, ", {}{}", self.marks, if self.loses_events { ", lost events" } else { "" })
    }
}
