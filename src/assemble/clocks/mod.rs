//! Puts all ranks on the clock of the first, by the job's own traffic.
//!
//! `observe` finds what each operation says about two clocks, `fit` turns those bounds into a correction between the
//! two, `place` chains the corrections back to the first clock, and `apply` corrects the job.

mod apply;
mod fit;
mod observe;
mod place;

pub use apply::apply;
pub use fit::Observation;
pub use observe::{ClockPair, Clocks, Observations, observe};
pub use place::{Placed, place};

use crate::model::{Job, LocalTime};

pub fn align(job: Job<LocalTime>) -> Job {
    let clocks = Clocks::of(&job);
    let placed = place(&observe(&job, &clocks), clocks.count);
    apply(job, &clocks, &placed)
}
