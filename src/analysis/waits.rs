//! Who waited for whom, followed back to the rank at the root.
//!
//! The last rank to come may itself have been held up. What it has spent in other operations since the one before this
//! on the same communicator, beyond what a typical other member has, is passed on to the ranks that it waited for
//! there. The rest of its lateness is its own.

use super::operations::Measured;
use super::pipelines::Pipelines;
use super::table::total;
use crate::model::job::{Entry, Job, Series, State, waits_for_all};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// A wait is put down to so many causes at most.
const MOST_CAUSES: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause {
    pub rank: u32,
    /// It was late among ranks that do the same work. Otherwise its work may just be more, as a pipeline stage's is.
    pub is_among_equals: bool,
}

pub struct Wait {
    /// An index into the operations.
    pub operation: usize,
    /// By how much the last rank followed the typical one.
    pub lateness: i64,
    /// The last rank and those that came with it, each with the lateness that was its own doing.
    pub late: Vec<(u32, i64)>,
    pub is_among_equals: bool,
    /// Summed over the ranks.
    pub nanos: i64,
    /// With their shares.
    pub causes: Vec<(Cause, f64)>,
}

/// A rank's waits in order.
#[derive(Default)]
struct History {
    /// An index into all waits, and the nanoseconds up to and with it: those caused among equals, and the others.
    waits: Vec<(u32, [i64; 2])>,
    /// The nanoseconds that it has been in operations.
    busy: i64,
    /// The sum of the squares of the errors in those, which come from polling.
    doubt: f64,
    /// Where it stood after its latest operation of each series.
    marks: FxHashMap<Series, Mark>,
}

#[derive(Clone, Copy, Default)]
struct Mark {
    waits: usize,
    busy: i64,
    doubt: f64,
}

impl History {
    fn until(&self, count: usize) -> [i64; 2] {
        count.checked_sub(1).map_or([0; 2], |index| self.waits[index].1)
    }

    fn mark(&self, series: Series) -> Mark {
        self.marks.get(&series).copied().unwrap_or_default()
    }

    fn add(&mut self, entry: &Entry, series: Series) {
        self.busy = self.busy.saturating_add(entry.gpu.map_or(0, |(start, end)| end - start));
        self.doubt += (entry.errors.start() as f64).powi(2) + (entry.errors.end() as f64).powi(2);
        self.marks.insert(series, Mark { waits: self.waits.len(), busy: self.busy, doubt: self.doubt });
    }

    /// Both kinds of wait, and all its time in operations.
    fn since(&self, series: Series) -> [i64; 3] {
        let Mark { waits: count, busy, .. } = self.mark(series);
        let (before, now) = (self.until(count), self.until(self.waits.len()));
        [now[0] - before[0], now[1] - before[1], self.busy - busy]
    }
}

/// How far polling may have put the difference of two ranks' times in operations off, since their last of the series.
/// The errors of many operations mostly cancel, so they add up as squares. That is 3.5 standard deviations, and no less
/// than any one of them.
fn doubt(histories: &FxHashMap<u32, History>, ranks: [u32; 2], series: Series) -> i64 {
    let since = |history: &History| history.doubt - history.mark(series).doubt;
    ranks.iter().filter_map(|rank| histories.get(rank)).map(since).sum::<f64>().sqrt() as i64
}

/// The last rank, and how long each other one waited for it at least.
fn who_waited(job: &Job, operation: &Measured, in_input: &[usize]) -> Option<(u32, Vec<(i64, u32)>)> {
    let entries = || operation.entries(job);
    let (comm, count) = (&job.comms[operation.instance.series.comm], operation.instance.entries.len());
    let in_input = if operation.op.is_p2p() { 2 } else { in_input[operation.instance.series.comm] };
    let is_several = comm.is_mixed && comm.size.is_some_and(|size| count > size as usize);
    if count < in_input.max(2)
        || is_several
        || operation.bytes == Some(0)
        || entries().any(|entry| entry.state != State::Done)
    {
        return None;
    }
    // Where all end together, the shortest is the last, whatever the clocks say.
    let shortest = entries()
        .map(|entry| (entry.longest(), entry.rank))
        .min()
        .and_then(|(nanos, rank)| Some((nanos?, rank)))
        .filter(|_| waits_for_all(operation.op));
    let by_duration =
        |entry: &Entry| shortest.map(|(least, _)| (entry.nanos().unwrap_or(least) - entry.errors.end() - least).max(0));
    let is_beyond_bound = |&(first, last, rank): &(i64, i64, u32)| {
        let earliest = entries().find(|entry| entry.start() == Some(first));
        earliest.and_then(|entry| job.clock_error_between(entry.rank, rank)).is_some_and(|error| last - first > error)
    };
    let (last, waits): (u32, Vec<_>) = match operation.arrivals.filter(is_beyond_bound) {
        Some((_, arrived, last)) => {
            // One that was through before the last came didn't wait for it.
            let by_start = |entry: &Entry| {
                entry
                    .gpu
                    .filter(|&(_, end)| end >= arrived || waits_for_all(operation.op))
                    .map_or(0, |(start, _)| (arrived - start).max(0))
            };
            (
                last,
                entries()
                    .map(|entry| (by_start(entry).min(by_duration(entry).unwrap_or(i64::MAX)), entry.rank))
                    .collect(),
            )
        }
        None => (shortest?.1, entries().map(|entry| (by_duration(entry).unwrap_or(0), entry.rank)).collect()),
    };
    Some((last, waits.into_iter().filter(|&(_, rank)| rank != last).collect()))
}

/// In order of time.
pub fn follow(job: &Job, operations: &[Measured]) -> Vec<Wait> {
    let pipelines = Pipelines::find(job, operations);
    let in_input = Vec::from_iter(job.comms.iter().map(|comm| job.members_in_input(comm)));
    let mut order: Vec<usize> = (0..operations.len()).collect();
    order.sort_by_key(|&index| operations[index].arrivals.map(|(_, last, _)| last));
    let (mut histories, mut waits): (FxHashMap<u32, History>, Vec<Wait>) = Default::default();
    for index in order {
        let (operation, series) = (&operations[index], operations[index].instance.series);
        if let Some((last, mut others)) = who_waited(job, operation, &in_input).filter(|(_, others)| !others.is_empty())
        {
            let middle = (others.len() - 1) / 2;
            let (lateness, typical) = *others.select_nth_unstable(middle).1;
            let is_among_equals = waits_for_all(operation.op) && !pipelines.spans_stages(operation);
            // Without starts, nothing says what came before what.
            let history = histories.get(&last).filter(|_| operation.arrivals.is_some());
            let [of_last, of_typical] = [history, histories.get(&typical)]
                .map(|history| history.map_or([0; 3], |history| history.since(series)));
            let among_equals = (of_last[0] - of_typical[0]).clamp(0, lateness);
            let in_operations =
                |rank, busy: i64| (busy - of_typical[2]).saturating_add(doubt(&histories, [rank, typical], series));
            let not_own = in_operations(last, of_last[2]).clamp(among_equals, lateness);
            let (own, passed_on) =
                (lateness - not_own, [among_equals, (of_last[1] - of_typical[1]).clamp(0, not_own - among_equals)]);

            let mut late = vec![(last, own)];
            if others.iter().all(|&(nanos, _)| nanos < lateness / 4 || nanos >= lateness - lateness / 4) {
                // A rank whose poller was held up seems not to have waited.
                let errors = FxHashMap::from_iter(
                    operation.entries(job).filter(|entry| entry.errors.any()).map(|entry| (entry.rank, entry.errors)),
                );
                for &(nanos, rank) in others.iter().filter(|other| other.0 < lateness / 4) {
                    let busy = histories.get(&rank).map_or(0, |history| history.since(series)[2]);
                    let error = errors.get(&rank).map_or(0, |errors| errors.start() + errors.end());
                    late.push((rank, (lateness - nanos - error - in_operations(rank, busy).max(0)).max(0)));
                }
            }
            let mut causes = BTreeMap::from([(Cause { rank: last, is_among_equals }, own as f64 + 1e-3)]);
            // Its operations were slower than the others', and nobody was waited for.
            *causes.entry(Cause { rank: last, is_among_equals: false }).or_default() +=
                (not_own - total(passed_on)) as f64;
            if let Some(history) = history.filter(|_| own < lateness) {
                for position in history.mark(series).waits..history.waits.len() {
                    let nanos = total(history.until(position + 1)) - total(history.until(position));
                    for &(cause, share) in &waits[history.waits[position].0 as usize].causes {
                        let kind = usize::from(!cause.is_among_equals);
                        *causes.entry(cause).or_default() +=
                            nanos as f64 * share * passed_on[kind] as f64 / of_last[kind].max(1) as f64;
                    }
                }
            }
            let mut causes = Vec::from_iter(causes);
            causes.sort_by(|a, b| b.1.total_cmp(&a.1));
            causes.truncate(MOST_CAUSES);
            let sum: f64 = causes.iter().map(|cause| cause.1).sum();
            causes.iter_mut().for_each(|cause| cause.1 /= sum);

            let share: f64 = causes.iter().filter(|cause| cause.0.is_among_equals).map(|cause| cause.1).sum();
            for &(nanos, rank) in others.iter().filter(|other| other.0 > 0) {
                let (history, part) = (histories.entry(rank).or_default(), (nanos as f64 * share) as i64);
                let before = history.until(history.waits.len());
                history.waits.push((
                    waits.len() as u32,
                    [before[0].saturating_add(part), before[1].saturating_add(nanos - part)],
                ));
            }
            let nanos = total(others.iter().map(|other| other.0));
            waits.push(Wait { operation: index, lateness, late, is_among_equals, nanos, causes });
        }
        for entry in operation.entries(job) {
            histories.entry(entry.rank).or_default().add(entry, series);
        }
    }
    waits
}
