//! Who came last to one operation, and how long each of the other ranks waited there.

use crate::analysis::operations::{Arrivals, Measured};
use crate::model::{Entry, Job, Nanos, Rank, State, op};

/// How long a rank waited at least. These are ordered by that time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Waiter {
    pub nanos: Nanos,
    pub rank: Rank,
}

pub struct Queue {
    pub last: Rank,
    /// The other ranks, in no order.
    pub waiters: Vec<Waiter>,
    /// The one of them with the median wait.
    pub typical: Waiter,
}

/// The rank that was in an operation for the shortest time, and the most that this time may have been.
#[derive(Clone, Copy)]
struct Briefest {
    nanos: Nanos,
    rank: Rank,
}

impl Queue {
    /// None if the input doesn't show who waited for whom.
    pub fn of(job: &Job, operation: &Measured) -> Option<Queue> {
        if !is_complete(job, operation) {
            return None;
        }
        let briefest = briefest(operation);
        let arrivals = operation.arrivals.filter(|&arrivals| is_beyond_clock_error(job, operation, arrivals));
        let last = arrivals.map(|arrivals| arrivals.last_rank).or(briefest.map(|briefest| briefest.rank))?;
        let mut waiters = Vec::with_capacity(operation.entries.len());
        for entry in operation.entries.iter().filter(|entry| entry.rank != last) {
            let by_start = arrivals.map(|arrivals| wait_by_start(entry, operation, arrivals));
            let by_duration = briefest.map(|briefest| wait_by_duration(entry, briefest));
            waiters.push(Waiter { nanos: by_start.into_iter().chain(by_duration).min()?, rank: entry.rank });
        }
        let middle = waiters.len().checked_sub(1)? / 2;
        let (_, &mut typical, _) = waiters.select_nth_unstable(middle);
        Some(Queue { last, waiters, typical })
    }
}

/// Whether it is one operation that moved data, and that each of its ranks in the input has seen to its end.
fn is_complete(job: &Job, operation: &Measured) -> bool {
    let comm = job.comm(operation.series().comm);
    let count = operation.entries.len();
    let expected = if operation.op.is_p2p() { 2 } else { comm.members_in_input.max(2) };
    let is_several = comm.is_mixed && comm.size.is_some_and(|size| count > size as usize);
    count >= expected
        && !is_several
        && operation.bytes != Some(0)
        && operation.entries.iter().all(|entry| entry.state == State::Done)
}

/// Where all ranks end together, the briefest came last, whatever the clocks say. None if any duration is unknown.
fn briefest(operation: &Measured) -> Option<Briefest> {
    if !op::waits_for_all(operation.op) {
        return None;
    }
    let (nanos, rank) = operation.entries.iter().map(|entry| (entry.longest(), entry.rank)).min()?;
    Some(Briefest { nanos: nanos?, rank })
}

fn is_beyond_clock_error(job: &Job, operation: &Measured, arrivals: Arrivals) -> bool {
    let earliest = operation.entries.iter().find(|entry| entry.start() == Some(arrivals.first));
    let error = earliest.and_then(|entry| job.clock_error_between(entry.rank, arrivals.last_rank));
    error.is_some_and(|error| arrivals.skew() > error)
}

fn wait_by_start(entry: &Entry, operation: &Measured, arrivals: Arrivals) -> Nanos {
    match entry.gpu {
        // A rank that was through before the last one came didn't wait for it.
        Some(gpu) if gpu.end >= arrivals.last || op::waits_for_all(operation.op) => (arrivals.last - gpu.start).max(0),
        _ => 0,
    }
}

fn wait_by_duration(entry: &Entry, briefest: Briefest) -> Nanos {
    entry.nanos().map_or(0, |nanos| (nanos - entry.errors.end() - briefest.nanos).max(0))
}
