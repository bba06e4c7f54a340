//! Who waited for whom, followed back to the rank at the root.
//!
//! The last rank to come may itself have been held up. What it has spent in other operations since the previous one on
//! the same communicator, beyond what a typical other member has, is passed on to the ranks that it waited for there.
//! The rest of its lateness is its own.

mod history;
mod queue;

use super::figures::total;
use super::operations::Measured;
use super::pipelines::Pipelines;
use super::rules::Rules;
use crate::model::{Job, Nanos, Rank, Series, op};
use history::{Attribution, Cause, History, Interlude, Waited, sum_by_cause};
use queue::{Queue, Waiter};
use rustc_hash::FxHashMap;

/// The last rank has at least this many nanoseconds of the blame, so that a wait of no length has a cause too.
const LEAST_OWN_AMOUNT: f64 = 1e-3;

/// The ranks' wait for the last one, in one operation.
pub struct Wait<'a> {
    pub operation: &'a Measured<'a>,
    /// By how much the last rank followed the typical one.
    pub lateness: Nanos,
    /// The last rank, and those that came with it.
    pub latecomers: Vec<Latecomer>,
    /// The operation's ranks do the same work.
    pub is_among_equals: bool,
    /// Summed over the ranks.
    pub nanos: Nanos,
    /// The ranks at the root, with shares that add up to 1.
    pub causes: Vec<Attribution>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Latecomer {
    pub rank: Rank,
    /// The part of its lateness that was its own doing.
    pub own: Nanos,
}

/// The waits of a job, in order of time.
pub fn follow<'a>(job: &Job, operations: &'a [Measured<'a>], rules: &Rules) -> Vec<Wait<'a>> {
    let pipelines = Pipelines::find(job, operations);
    let mut in_time_order = Vec::from_iter(operations);
    // Names break ties, since the order of the communicators depends on how the input was put together.
    in_time_order.sort_by_cached_key(|operation| {
        (operation.arrivals.map(|arrivals| arrivals.last), &job.comm(operation.series().comm).name)
    });
    let mut follower = Follower { rules, histories: FxHashMap::default(), waits: Vec::new() };
    for operation in in_time_order {
        if let Some(queue) = Queue::of(job, operation) {
            let is_among_equals = op::waits_for_all(operation.op) && !pipelines.spans_stages(operation);
            follower.add_wait(operation, &queue, is_among_equals);
        }
        for entry in operation.entries {
            follower.histories.entry(entry.rank).or_default().add_operation(entry, operation.series());
        }
    }
    follower.waits
}

/// The parts of the last rank's lateness.
struct LatenessParts {
    own: Nanos,
    /// It waited so much longer than the typical rank in other operations.
    passed_on: Waited,
    /// Its other operations took so much longer, without a wait for anybody.
    in_slower_operations: Nanos,
}

struct Follower<'a, 'r> {
    rules: &'r Rules,
    histories: FxHashMap<Rank, History>,
    waits: Vec<Wait<'a>>,
}

impl<'a> Follower<'a, '_> {
    fn add_wait(&mut self, operation: &'a Measured<'a>, queue: &Queue, is_among_equals: bool) {
        let parts = self.split_lateness(operation, queue);
        let mut latecomers = vec![Latecomer { rank: queue.last, own: parts.own }];
        latecomers.extend(self.came_with_last(operation, queue));
        let causes = self.causes(operation, Cause { rank: queue.last, is_among_equals }, &parts);
        self.remember(queue, &causes);
        let nanos = total(queue.waiters.iter().map(|waiter| waiter.nanos));
        self.waits.push(Wait { operation, lateness: queue.typical.nanos, latecomers, is_among_equals, nanos, causes });
    }

    fn interlude(&self, rank: Rank, series: Series) -> Interlude {
        self.histories.get(&rank).map(|history| history.since(series)).unwrap_or_default()
    }

    fn split_lateness(&self, operation: &Measured, queue: &Queue) -> LatenessParts {
        let lateness = queue.typical.nanos;
        let typical = self.interlude(queue.typical.rank, operation.series());
        let mut last = self.interlude(queue.last, operation.series());
        if operation.arrivals.is_none() {
            // Without starts, nothing says what came before what.
            last = Interlude { squared_error: last.squared_error, ..Interlude::default() };
        }
        let among_equals = (last.waited.among_equals - typical.waited.among_equals).clamp(0, lateness);
        let not_own = longer_in_operations(last, typical).clamp(among_equals, lateness);
        let otherwise = (last.waited.otherwise - typical.waited.otherwise).clamp(0, not_own - among_equals);
        LatenessParts {
            own: lateness - not_own,
            passed_on: Waited { among_equals, otherwise },
            in_slower_operations: not_own - among_equals - otherwise,
        }
    }

    /// The ranks that hardly waited, if all the others waited about as long as the typical one.
    fn came_with_last(&self, operation: &Measured, queue: &Queue) -> Vec<Latecomer> {
        let lateness = queue.typical.nanos;
        let margin = lateness / self.rules.together_parts;
        if queue.waiters.iter().any(|waiter| (margin..lateness - margin).contains(&waiter.nanos)) {
            return Vec::new();
        }
        let typical = self.interlude(queue.typical.rank, operation.series());
        let mut latecomers = Vec::new();
        for &Waiter { nanos, rank } in queue.waiters.iter().filter(|waiter| waiter.nanos < margin) {
            let not_own = longer_in_operations(self.interlude(rank, operation.series()), typical).max(0);
            // A rank whose poller was held up seems not to have waited.
            let own = lateness - nanos - polling_error(operation, rank) - not_own;
            latecomers.push(Latecomer { rank, own: own.max(0) });
        }
        latecomers
    }

    /// The main causes of the last rank's lateness, with their shares.
    fn causes(&mut self, operation: &Measured, last: Cause, parts: &LatenessParts) -> Vec<Attribution> {
        let mut amounts = vec![
            Attribution { cause: last, amount: parts.own as f64 + LEAST_OWN_AMOUNT },
            Attribution { cause: Cause { is_among_equals: false, ..last }, amount: parts.in_slower_operations as f64 },
        ];
        let was_held_up = parts.passed_on.total() > 0 || parts.in_slower_operations > 0;
        if was_held_up
            && operation.arrivals.is_some()
            && let Some(history) = self.histories.get_mut(&last.rank)
        {
            let waited = history.since(operation.series()).waited;
            let waits = &self.waits;
            for Attribution { cause, amount } in history.causes_since(operation.series(), &|index| &waits[index].causes)
            {
                let passed_on = amount * parts.passed_on.for_kind_of(cause) as f64;
                amounts.push(Attribution { cause, amount: passed_on / waited.for_kind_of(cause).max(1) as f64 });
            }
        }
        main_shares(sum_by_cause(amounts), self.rules.most_causes)
    }

    /// Adds the wait that is about to be pushed to the histories of the ranks that waited.
    fn remember(&mut self, queue: &Queue, causes: &[Attribution]) {
        let share: f64 = causes.iter().filter(|share| share.cause.is_among_equals).map(|share| share.amount).sum();
        for waiter in queue.waiters.iter().filter(|waiter| waiter.nanos > 0) {
            let among_equals = (waiter.nanos as f64 * share) as Nanos;
            let waited = Waited { among_equals, otherwise: waiter.nanos - among_equals };
            self.histories.entry(waiter.rank).or_default().add_wait(self.waits.len(), waited);
        }
    }
}

/// How much longer than the typical rank a rank may have been in other operations.
///
/// The polling errors of many operations mostly cancel, so they add up as squares. The root of that sum is 3.5 standard
/// deviations, and no less than any one of the errors.
fn longer_in_operations(rank: Interlude, typical: Interlude) -> Nanos {
    let error = (rank.squared_error + typical.squared_error).sqrt() as Nanos;
    (rank.busy - typical.busy).saturating_add(error)
}

/// The errors of a rank's start and end in an operation, together.
fn polling_error(operation: &Measured, rank: Rank) -> Nanos {
    let first = operation.entries.partition_point(|entry| entry.rank < rank);
    let errors = operation.entries[first].errors;
    errors.start() + errors.end()
}

/// Keeps the `most` largest amounts, and scales them to add up to 1.
fn main_shares(mut amounts: Vec<Attribution>, most: usize) -> Vec<Attribution> {
    amounts.sort_by(|a, b| b.amount.total_cmp(&a.amount));
    let kept = &amounts[..most.min(amounts.len())];
    let sum: f64 = kept.iter().map(|each| each.amount).sum();
    kept.iter().map(|each| Attribution { cause: each.cause, amount: each.amount / sum }).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::analysis::operations::measure;
    use crate::analysis::synthetic::{MS, SyntheticJob};

    /// What the job's last wait comes to.
    #[derive(Debug, PartialEq)]
    struct Outcome {
        latecomers: Vec<Latecomer>,
        /// The ranks that have any share of it, with that in percent.
        causes: Vec<(u32, i64)>,
    }

    fn last_wait(job: &Job) -> Option<Outcome> {
        let rules = Rules::default();
        let operations = measure(job, 0, &rules);
        let wait = follow(job, &operations, &rules).pop()?;
        let causes = wait.causes.iter().map(|share| (share.cause.rank.0, (100.0 * share.amount).round() as i64));
        Some(Outcome { causes: causes.filter(|&(_, percent)| percent > 0).collect(), latecomers: wait.latecomers })
    }

    fn late(rank: u32, own_ms: i64) -> Latecomer {
        Latecomer { rank: Rank(rank), own: own_ms * MS }
    }

    #[test]
    fn what_a_rank_waited_elsewhere_is_passed_on_and_the_rest_is_its_own() {
        let mut synthetic = SyntheticJob::new(3);
        let first = synthetic.comm(&[0, 1]);
        let second = synthetic.comm(&[1, 2]);
        synthetic.all_reduce(first, &[70, 0]);
        synthetic.all_reduce(second, &[100, 0]);
        // Rank 1 was in the first operation for 71 ms, of which it waited for 70.
        let expected = Outcome { latecomers: vec![late(1, 29)], causes: vec![(0, 70), (1, 29), (1, 1)] };
        assert_eq!(last_wait(&synthetic.finish(200)), Some(expected));
    }

    #[test]
    fn ranks_that_come_together_are_all_late() {
        let mut synthetic = SyntheticJob::new(5);
        let comm = synthetic.comm(&[0, 1, 2, 3, 4]);
        synthetic.all_reduce(comm, &[0, 0, 0, 98, 100]);
        assert_eq!(last_wait(&synthetic.finish(200)).unwrap().latecomers, [late(4, 100), late(3, 98)]);
    }

    #[test]
    fn an_operation_that_a_member_has_no_record_of_shows_no_wait() {
        let mut synthetic = SyntheticJob::new(3);
        let comm = synthetic.comm(&[0, 1, 2]);
        synthetic.all_reduce(comm, &[0, 100]);
        assert_eq!(last_wait(&synthetic.finish(200)), None);
    }

    #[test]
    fn hundreds_of_waits_since_the_previous_operation_are_all_passed_on() {
        let mut synthetic = SyntheticJob::new(4);
        let with_0 = synthetic.comm(&[0, 2]);
        let with_1 = synthetic.comm(&[1, 2]);
        let last = synthetic.comm(&[2, 3]);
        let mut now = 0;
        for round in 0..600 {
            // The first run of waits that counts doesn't begin at the start of the rank's history.
            if round == 5 {
                synthetic.all_reduce(last, &[now, now]);
                now += 1;
            }
            let comm = if round < 5 + 119 { with_0 } else { with_1 };
            synthetic.all_reduce(comm, &[now + 999, now]);
            now += 1000;
        }
        synthetic.all_reduce(last, &[now, 5001]);
        assert_eq!(last_wait(&synthetic.finish(now + 1)).unwrap().causes, [(1, 80), (0, 20)]);
    }
}
