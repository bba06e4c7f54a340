//! How far a job's times can be trusted.

use crate::model::{Job, Nanos};
use rayon::prelude::*;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Precision {
    /// The ranks whose kernels ran on CPU threads.
    pub emulated_ranks: usize,
    /// The mean and the largest error of the polled durations. None if nothing was polled.
    pub mean_poll_error: Option<Nanos>,
    pub worst_poll_error: Option<Nanos>,
    /// The largest bound of a rank's clock against the others.
    pub worst_clock_error: Option<Nanos>,
    /// The ranks whose clocks have no such bound.
    pub unbounded_clocks: usize,
}

impl Precision {
    pub fn new(job: &Job) -> Precision {
        let errors = || job.entries.par_iter().filter(|entry| entry.errors.any()).map(|entry| entry.errors.duration());
        let polled = errors().count();
        let clocks = Vec::from_iter(job.ranks.values().map(|data| data.clock_error).filter(|_| job.ranks.len() > 1));
        Precision {
            emulated_ranks: job.ranks.values().filter(|data| data.info.is_emulated).count(),
            mean_poll_error: (polled > 0).then(|| (errors().map(i128::from).sum::<i128>() / polled as i128) as Nanos),
            worst_poll_error: errors().max(),
            worst_clock_error: clocks.iter().flatten().copied().max(),
            unbounded_clocks: clocks.iter().filter(|bound| bound.is_none()).count(),
        }
    }
}
