//! Finds a straggler in an input that has only the durations of operations, and so no graph.
//!
//! The rank that is in an operation for the shortest time came last. It may have been held up elsewhere, so it is blamed
//! only if it is the last in all of its communicators.

use super::problems::Problem;
use crate::analysis::figures::median;
use crate::analysis::operations::Measured;
use crate::analysis::rules::Rules;
use crate::model::{CommIndex, Job, Nanos, Rank, op};
use std::collections::BTreeMap;

/// One rank in one communicator.
#[derive(Default)]
struct Record {
    operations: usize,
    times_last: usize,
    /// How long the median peer waited when it was last, and was in the operations in all.
    wait: f64,
    in_operations: f64,
    /// How long all its peers together waited when it was last.
    all_waits: f64,
}

/// A rank's delays, over all its communicators.
#[derive(Clone, Copy, Default)]
pub struct Delays {
    pub own: Nanos,
    pub caused: Nanos,
}

pub fn stragglers(job: &Job, operations: &[Measured], rules: &Rules) -> Vec<Problem> {
    records(job, operations).into_iter().filter_map(|(rank, records)| verdict(rank, &records, rules)).collect()
}

pub fn delays(job: &Job, operations: &[Measured]) -> BTreeMap<Rank, Delays> {
    let mut delays: BTreeMap<Rank, Delays> = BTreeMap::new();
    for (rank, records) in records(job, operations) {
        let sum = |part: fn(&Record) -> f64| records.values().map(part).sum::<f64>() as Nanos;
        delays.insert(rank, Delays { own: sum(|record| record.wait), caused: sum(|record| record.all_waits) });
    }
    delays
}

fn records(job: &Job, operations: &[Measured]) -> BTreeMap<Rank, BTreeMap<CommIndex, Record>> {
    let mut records: BTreeMap<Rank, BTreeMap<CommIndex, Record>> = BTreeMap::new();
    for operation in operations.iter().filter(|each| op::waits_for_all(each.op) && !each.is_warmup && !each.is_first) {
        let comm = operation.series().comm;
        let durations = Vec::from_iter(operation.entries.iter().filter_map(|entry| Some((entry.nanos()?, entry.rank))));
        let is_whole = durations.len() > 1 && job.comm(comm).size.is_some_and(|size| size as usize == durations.len());
        let Some(&(shortest, last)) = durations.iter().min().filter(|_| is_whole) else { continue };
        let typical = median(durations.iter().filter(|each| each.1 != last).map(|each| each.0)).unwrap_or(0);
        for &(_, rank) in &durations {
            let record = records.entry(rank).or_default().entry(comm).or_default();
            record.operations += 1;
            record.in_operations += typical as f64;
            if rank == last {
                record.times_last += 1;
                record.wait += (typical - shortest) as f64;
                record.all_waits += durations.iter().map(|each| (each.0 - shortest) as f64).sum::<f64>();
            }
        }
    }
    records
}

fn verdict(rank: Rank, records: &BTreeMap<CommIndex, Record>, rules: &Rules) -> Option<Problem> {
    let is_mostly_last =
        |record: &Record| record.times_last as f64 >= rules.late_places_share * record.operations as f64;
    let sum = |part: fn(&Record) -> f64| records.values().map(part).sum::<f64>();
    let times = sum(|record| record.times_last as f64);
    let matters = sum(|record| record.wait) >= rules.least_common_gain * sum(|record| record.in_operations);
    (records.values().all(is_mostly_last) && matters && times as usize >= rules.route_transfers).then(|| {
        Problem::Briefest {
            rank,
            times: times as usize,
            operations: records.values().map(|record| record.operations).sum(),
            mean: (sum(|record| record.wait) / times) as Nanos,
        }
    })
}
