//! Finds ranks that made different calls under one number.

use super::found::{Call, Callers, Cause, Mismatch, Numbered};
use super::patterns;
use crate::analysis::table::{RankList, table};
use crate::model::{Entry, Instance, Job, Op, Peer, Rank, State, op};
use std::collections::BTreeMap;
use std::sync::Arc;

table! {
    /// Each row is a set of ranks that made the same call, where other ranks made a different call. Only the first
    /// mismatch of each communicator or pair of ranks is listed.
    #[table(key = "mismatches", title = "Ranks that disagree about an operation")]
    pub struct MismatchRow {
        /// The communicator.
        pub comm: String,
        /// The operation's sequence number.
        pub seq: u64,
        /// The operation that these ranks called. It includes the size if all ranks must agree on the size, and the
        /// data type or the root if the ranks differ in those.
        pub call: String,
        /// The ranks that made this call.
        pub ranks: RankList,
    }
}

/// The first mismatch of each series. Later ones follow from it, unless it is only one of types.
pub fn find(job: &Job) -> Vec<Mismatch> {
    let mut mismatches = Vec::new();
    for instances in job.instances.chunk_by(|a, b| a.series == b.series) {
        if job.comm(instances[0].series.comm).is_mixed {
            continue;
        }
        let mut all = (0..instances.len()).filter_map(|position| mismatch(job, instances, position));
        let Some(first) = all.next() else { continue };
        let later = if first.is_of_types_alone() { all.find(|later| !later.is_of_types_alone()) } else { None };
        mismatches.push(first);
        mismatches.extend(later);
    }
    mismatches
}

fn mismatch(job: &Job, instances: &[Instance], position: usize) -> Option<Mismatch> {
    let instance = &instances[position];
    let entries = job.entries_of(instance);
    // Such entries may be of different operations, unless all of them wait.
    if entries[0].number_is_guessed && entries.iter().any(|entry| entry.state != State::Pending) {
        return None;
    }
    if entries.iter().all(|entry| Arc::ptr_eq(&entry.kind, &entries[0].kind)) && entries[0].received_bytes.is_none() {
        return None;
    }
    let known = Vec::from_iter(entries.iter().filter(|entry| entry.op != op::UNKNOWN));
    let operation = Numbered::new(known.first()?, instance.seq);
    let differences = Differences::among(&known);
    let Some(cause) = differences.cause() else { return unequal_totals(job, operation, &known) };
    let mut mismatch = group(operation, cause, known.iter().map(|entry| (entry.rank, differences.call(entry))));
    let rank_in = |callers: &Callers| RankCalls { job, instances, rank: callers.ranks[0] };
    if !mismatch.has_norm {
        break_tie(&mut mismatch, |callers| rank_in(callers).keeps_pattern(position));
    }
    if mismatch.has_norm {
        let norm = rank_in(&mismatch.calls[mismatch.calls.len() - 1]);
        mismatch.cause = shift(&rank_in(&mismatch.calls[0]), &norm, position).unwrap_or(cause);
    }
    Some(mismatch)
}

/// Makes a call the norm if it alone keeps to the pattern.
fn break_tie(mismatch: &mut Mismatch, keeps_pattern: impl Fn(&Callers) -> bool) {
    let regular = Vec::from_iter((0..mismatch.calls.len()).filter(|&index| keeps_pattern(&mismatch.calls[index])));
    if let [index] = regular[..] {
        let norm = mismatch.calls.remove(index);
        mismatch.odd_ranks.retain(|rank| norm.ranks.binary_search(rank).is_err());
        mismatch.calls.push(norm);
        mismatch.has_norm = true;
    }
}

/// In what the calls of one operation differ. A field that the input lacks for some rank doesn't count.
struct Differences {
    op: bool,
    compares_sizes: bool,
    size: bool,
    datatype: bool,
    root: bool,
}

/// Whether all entries have the field, and not the same value.
fn differ<T: PartialEq>(entries: &[&Entry], field: impl Fn(&Entry) -> Option<T>) -> bool {
    let first = field(entries[0]);
    entries.iter().all(|entry| field(entry).is_some()) && entries.iter().any(|entry| field(entry) != first)
}

impl Differences {
    fn among(entries: &[&Entry]) -> Differences {
        let compares_sizes = entries.iter().all(|entry| entry.bytes.is_some() && op::has_one_size(entry.op));
        Differences {
            // A send agrees with its receive.
            op: differ(entries, |entry| Some(if entry.op.is_p2p() { op::SEND } else { entry.op })),
            compares_sizes,
            size: compares_sizes && differ(entries, |entry| entry.bytes),
            datatype: differ(entries, |entry| entry.datatype),
            root: differ(entries, |entry| entry.root),
        }
    }

    /// Another type often brings another size, and is the better clue then.
    fn cause(&self) -> Option<Cause> {
        let causes = [
            (self.op, Cause::OtherOperation),
            (self.root, Cause::OtherRoot),
            (self.datatype, Cause::OtherType),
            (self.size, Cause::OtherSize),
        ];
        causes.into_iter().find(|&(differs, _)| differs).map(|(_, cause)| cause)
    }

    fn call(&self, entry: &Entry) -> Call {
        Call {
            op: entry.op,
            bytes: entry.bytes.filter(|_| self.compares_sizes),
            received_bytes: None,
            datatype: entry.datatype.filter(|_| self.datatype),
            root: entry.root.filter(|_| self.root),
        }
    }
}

fn group(operation: Numbered, cause: Cause, calls: impl Iterator<Item = (Rank, Call)>) -> Mismatch {
    let mut ranks_by_call: BTreeMap<Call, Vec<Rank>> = BTreeMap::new();
    for (rank, call) in calls {
        ranks_by_call.entry(call).or_default().push(rank);
    }
    let mut calls: Vec<Callers> = ranks_by_call.into_iter().map(|(call, ranks)| Callers { call, ranks }).collect();
    calls.sort_by_cached_key(|callers| (callers.ranks.len(), callers.call.to_string()));
    let has_norm = match &calls[..] {
        // Sizes may differ between the ranks of an all-to-all, so only most ranks with an even exchange are a norm.
        [others @ .., most] if cause == Cause::UnequalTotals => {
            let outnumbers_all = most.ranks.len() > others.iter().map(|callers| callers.ranks.len()).sum();
            outnumbers_all && most.call.bytes == most.call.received_bytes
        }
        [.., second, most] => second.ranks.len() < most.ranks.len(),
        _ => false,
    };
    let odd = &calls[..calls.len() - usize::from(has_norm)];
    let odd_ranks = odd.iter().flat_map(|callers| &callers.ranks).copied().collect();
    Mismatch { operation, cause, calls, odd_ranks, has_norm, totals: None }
}

/// The ranks of an all-to-all must together expect as much as they send.
fn unequal_totals(job: &Job, operation: Numbered, entries: &[&Entry]) -> Option<Mismatch> {
    let comm = job.comm(operation.series.comm);
    if entries.len() != comm.members.len() {
        return None;
    }
    let sum =
        |field: fn(&Entry) -> Option<u64>| entries.iter().try_fold(0u64, |sum, entry| sum.checked_add(field(entry)?));
    let expected = sum(|entry| entry.received_bytes)?;
    let sent = sum(|entry| entry.bytes).filter(|&sent| sent != expected)?;
    // Without a size, the members are known only if the input has every rank of the job.
    if comm.size.is_none() && comm.members.len() < job.ranks.len() {
        return None;
    }
    let call = |bytes, received_bytes| Call {
        op: operation.op,
        bytes,
        received_bytes,
        datatype: entries[0].datatype,
        root: None,
    };
    let calls = entries.iter().map(|entry| (entry.rank, call(entry.bytes, entry.received_bytes)));
    Some(Mismatch { totals: Some(call(Some(sent), Some(expected))), ..group(operation, Cause::UnequalTotals, calls) })
}

/// What tells one call of a rank from its next.
#[derive(Clone, Copy, PartialEq)]
struct Signature {
    op: Op,
    bytes: Option<u64>,
    datatype: Option<&'static str>,
    root: Option<Peer>,
}

/// One rank's calls of one series.
struct RankCalls<'a> {
    job: &'a Job,
    instances: &'a [Instance],
    rank: Rank,
}

impl RankCalls<'_> {
    fn at(&self, position: usize) -> Option<Signature> {
        let entries = self.job.entries_of(self.instances.get(position)?);
        let entry = &entries[entries.binary_search_by_key(&self.rank, |entry| entry.rank).ok()?];
        Some(Signature {
            op: entry.op,
            bytes: entry.bytes.filter(|_| op::has_one_size(entry.op)),
            datatype: entry.datatype,
            root: entry.root,
        })
    }

    fn keeps_pattern(&self, position: usize) -> bool {
        let earlier = position.saturating_sub(patterns::MOST_HISTORY)..position;
        let history = Vec::from_iter(earlier.filter_map(|earlier| self.at(earlier)));
        patterns::next(&history).is_some_and(|due| Some(due) == self.at(position))
    }

    /// The call so many after this position, or else the one that came so many after its like the last time.
    fn expected(&self, position: usize, ahead: usize) -> Option<Signature> {
        self.at(position + ahead).or_else(|| {
            let own = self.at(position);
            let last_time = (0..position).rfind(|&earlier| self.at(earlier) == own)?;
            self.at(last_time + ahead % (position - last_time))
        })
    }
}

/// Whether the odd rank's calls from this position on are the majority's, with one left out, added or moved.
fn shift(odd: &RankCalls, majority: &RankCalls, position: usize) -> Option<Cause> {
    let due = majority.at(position);
    let next = majority.expected(position, 1).filter(|&next| Some(next) != due)?;
    let odd_next = odd.at(position + 1);
    if odd.at(position) != Some(next) {
        return (odd_next == due).then_some(Cause::ExtraCall);
    }
    if odd_next.is_none() || odd_next == majority.expected(position, 2) {
        Some(Cause::SkippedCall)
    } else {
        (odd_next == due).then_some(Cause::OtherOrder)
    }
}

pub fn rows(job: &Job, mismatches: &[Mismatch]) -> Vec<MismatchRow> {
    let mut rows = Vec::new();
    for mismatch in mismatches {
        for callers in &mismatch.calls {
            rows.push(MismatchRow {
                comm: job.comm(mismatch.operation.series.comm).name.clone(),
                seq: mismatch.operation.seq,
                call: callers.call.to_string(),
                ranks: RankList::of(&callers.ranks),
            });
        }
    }
    rows
}
