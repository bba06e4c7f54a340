//! Warns of the operations and the ranks that are missing from a job.

use crate::model::{Comm, Instance, Job, LocalTime, Rank, Selection, State, rank_list};
use std::collections::BTreeMap;

/// It says nothing if the user has left ranks or times out.
pub fn warn(job: &mut Job<LocalTime>, selection: &Selection) {
    if !selection.cuts_operations() {
        let warnings = [missing_operations(job), missing_ranks(job)];
        job.warnings.extend(warnings.into_iter().flatten());
    }
}

/// An operation that no rank has ended may still be waiting for the others. That is for the analysis of hangs.
fn should_be_whole(job: &Job<LocalTime>, instance: &Instance) -> bool {
    let has_ended = job.entries_of(instance).iter().any(|entry| entry.state == State::Done);
    has_ended && job.comm(instance.series.comm).shows.every_operation
}

fn missing_operations(job: &Job<LocalTime>) -> Option<String> {
    let mut lacking: BTreeMap<Rank, u64> = BTreeMap::new();
    for instance in &job.instances {
        let entries = job.entries_of(instance);
        let expected = if instance.series.pair.is_some() { 2 } else { job.comm(instance.series.comm).members_in_input };
        if entries.len() >= expected || !should_be_whole(job, instance) {
            continue;
        }
        for rank in job.members_of(instance) {
            let has_it = entries.binary_search_by_key(&rank, |entry| entry.rank).is_ok();
            if !has_it && job.ranks.contains_key(&rank) {
                *lacking.entry(rank).or_default() += 1;
            }
        }
    }
    if lacking.is_empty() {
        return None;
    }
    let count: u64 = lacking.values().sum();
    let ranks = rank_list(lacking.into_keys());
    Some(format!(
        "operations that other ranks have are missing from rank {ranks} ({count} in all). Nobody is blamed for those"
    ))
}

fn absent_count(comm: &Comm) -> usize {
    (comm.size.unwrap_or(0) as usize).saturating_sub(comm.members_in_input)
}

/// It speaks of the communicator that lacks the most.
fn missing_ranks(job: &Job<LocalTime>) -> Option<String> {
    let comm = job.comms.iter().filter(|comm| absent_count(comm) > 0).max_by_key(|comm| absent_count(comm))?;
    let named = rank_list(comm.members.iter().copied().filter(|rank| !job.ranks.contains_key(rank)));
    let which = if named.is_empty() { named } else { format!(" (rank {named})") };
    Some(format!(
        "{} of the {} ranks of communicator {} are missing from the input{which}, so skews and latencies are those of \
         the others",
        absent_count(comm),
        comm.size?,
        comm.name
    ))
}
