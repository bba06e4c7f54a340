//! The user's selection, in the terms of one job's timeline.

use crate::model::{CommId, CommIndex, Interval, Job, LocalTime, Nanos, Selection, Span, Time};
use anyhow::{Error, Result, ensure};
use rustc_hash::FxHashSet;

pub struct Filter {
    pub selection: Selection,
    /// The timeline's time 0.
    pub origin: Time,
    /// Since the origin.
    window: Interval<Nanos>,
    /// None selects all.
    comms: Option<FxHashSet<CommId>>,
}

impl Filter {
    /// `known_steps` is the time of the selected steps, if an input has said that.
    pub fn new(job: &Job, selection: Selection, known_steps: Option<Interval<LocalTime>>) -> Result<Filter> {
        let origin = job.origin();
        let known_steps = known_steps.map(|steps| Interval::new(Time(steps.start.0), Time(steps.end.0)));
        let steps = known_steps.or_else(|| selected_steps(job, &selection));
        let since_origin = steps.map(|steps| Interval::new(steps.start - origin, steps.end - origin));
        let window = selection.window(since_origin).map_err(Error::msg)?;
        let mut comms = FxHashSet::default();
        for name in &selection.comms {
            comms.extend(comms_named(job, name)?);
        }
        Ok(Filter { selection, origin, window, comms: (!comms.is_empty()).then_some(comms) })
    }

    /// `interval` is the span's time since the origin.
    #[inline(always)]
    pub fn shows(&self, span: &Span, interval: Interval<Nanos>) -> bool {
        let is_in_window = interval.start < self.window.end
            && (interval.end > self.window.start || interval.start == self.window.start);
        let is_of_comm = match (&self.comms, &span.operation) {
            (Some(comms), Some(operation)) => comms.contains(&operation.counter.comm),
            _ => true,
        };
        is_in_window && is_of_comm && self.selection.depth.reaches(span.category)
    }
}

/// From the start of the first selected step, on any rank, to the end of the last.
fn selected_steps(job: &Job, selection: &Selection) -> Option<Interval> {
    let steps = job.ranks.values().flat_map(|data| &data.steps);
    steps.filter(|step| selection.has_step(step.number)).map(|step| step.interval).reduce(Interval::hull)
}

fn comms_named(job: &Job, name: &str) -> Result<Vec<CommId>> {
    let mut found = Vec::new();
    for (index, comm) in job.comms.iter().enumerate() {
        if comm.name == name || comm.role.as_deref() == Some(name) || comm.lane_name.as_deref() == Some(name) {
            found.push(comm_id(job, CommIndex(index)));
        }
    }
    ensure!(!found.is_empty(), "the input has no communicator {name}");
    Ok(found)
}

/// The id that a communicator's spans have: its name if that is hexadecimal, and otherwise its index.
pub fn comm_id(job: &Job, comm: CommIndex) -> CommId {
    let digits = job.comm(comm).name.trim_start_matches("0x");
    CommId(u64::from_str_radix(digits, 16).unwrap_or(comm.0 as u64))
}
