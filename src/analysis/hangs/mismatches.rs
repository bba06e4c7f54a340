//! Finds ranks that made different calls under one number.

use super::found::{Call, Callers, Mismatch};
use crate::analysis::table::{RankList, table};
use crate::model::{Instance, Job, Rank, Series, op};
use std::collections::{BTreeMap, BTreeSet};

table! {
    /// A row is the ranks that made one call, where others made another. Only the first such operation of each
    /// communicator or pair is given.
    #[table(key = "mismatches", title = "Ranks that disagree about an operation")]
    pub struct MismatchRow {
        /// The communicator.
        pub comm: String,
        /// The operation's number.
        pub seq: u64,
        /// The operation that these ranks called, with its size if all must agree on that.
        pub call: String,
        /// The ranks.
        pub ranks: RankList,
    }
}

/// The first mismatch of each series. Later ones follow from it.
pub fn first_mismatches(job: &Job) -> BTreeMap<Series, Mismatch> {
    let mut mismatches = BTreeMap::new();
    for instances in job.instances.chunk_by(|a, b| a.series == b.series) {
        let series = instances[0].series;
        if !job.comm(series.comm).is_mixed
            && let Some(first) = instances.iter().find_map(|instance| mismatch(job, instance))
        {
            mismatches.insert(series, first);
        }
    }
    mismatches
}

fn mismatch(job: &Job, instance: &Instance) -> Option<Mismatch> {
    let known = job.entries_of(instance).iter().filter(|entry| entry.op != op::UNKNOWN);
    let compares_sizes = known.clone().all(|entry| entry.bytes.is_some() && op::has_one_size(entry.op));
    let calls = known.map(|entry| (entry.rank, Call { op: entry.op, bytes: entry.bytes.filter(|_| compares_sizes) }));
    let (_, first) = calls.clone().next()?;
    if calls.clone().all(|(_, call)| agree(call, first)) {
        return None;
    }
    let mut ranks_by_call: BTreeMap<Call, Vec<Rank>> = BTreeMap::new();
    for (rank, call) in calls {
        ranks_by_call.entry(call).or_default().push(rank);
    }
    let mut calls: Vec<Callers> = ranks_by_call.into_iter().map(|(call, ranks)| Callers { call, ranks }).collect();
    calls.sort_by_cached_key(|callers| (callers.ranks.len(), callers.call.to_string()));
    Some(Mismatch { comm: instance.series.comm, seq: instance.seq, odd_ranks: odd_ranks(&calls), calls })
}

/// A send agrees with its receive.
fn agree(a: Call, b: Call) -> bool {
    (a.op == b.op || (a.op.is_p2p() && b.op.is_p2p())) && a.bytes == b.bytes
}

/// The call that the most ranks made is the last of `calls`.
fn odd_ranks(calls: &[Callers]) -> BTreeSet<Rank> {
    let odd = match calls {
        [.., second, most] if second.ranks.len() < most.ranks.len() => &calls[..calls.len() - 1],
        _ => calls,
    };
    odd.iter().flat_map(|callers| &callers.ranks).copied().collect()
}

pub fn rows<'a>(job: &Job, mismatches: impl Iterator<Item = &'a Mismatch>) -> Vec<MismatchRow> {
    let mut rows = Vec::new();
    for mismatch in mismatches {
        for callers in &mismatch.calls {
            rows.push(MismatchRow {
                comm: job.comm(mismatch.comm).name.clone(),
                seq: mismatch.seq,
                call: callers.call.to_string(),
                ranks: RankList::of(&callers.ranks),
            });
        }
    }
    rows
}
