//! One operation, opened to its ranks.

use crate::analysis::Rules;
use crate::analysis::figures::{micros, rounded};
use crate::analysis::operations::{self, Measured};
use crate::analysis::waits::OpenedCollective;
use crate::model::{Ending, Entry, Instance, Interval, Job, Nanos, Rank, State, Time, op};
use serde::Serialize;
use std::cmp::Reverse;
use std::collections::BTreeSet;

/// A plot has no room for more.
const MOST_MEMBERS: usize = 24;
/// A member takes about 130 bytes, and an operation as much as a few members.
const MOST_MEMBERS_IN_PAGE: usize = 2400;
const MEMBERS_PER_OPERATION: usize = 3;

#[derive(Serialize)]
pub struct OperationDetail {
    key: String,
    comm: String,
    seq: u64,
    op: &'static str,
    bytes: Option<u64>,
    dtype: Option<&'static str>,
    algorithm: Option<&'static str>,
    protocol: Option<&'static str>,
    latency: Option<f64>,
    skew: Option<f64>,
    last_rank: Option<Rank>,
    busbw_gbps: Option<f64>,
    ranks_seen: usize,
    /// How many ranks take part, if that is known.
    size: Option<u32>,
    /// In order of rank.
    members: Vec<Member>,
}

/// Its times count from the start of the input.
#[derive(Serialize)]
struct Member {
    rank: Rank,
    state: &'static str,
    /// When the host made the call.
    called: Option<f64>,
    /// On the GPU. None also if the rank's clock can't be compared with the others.
    start: Option<f64>,
    duration: Option<f64>,
    /// How far a polled time may be off.
    error: Option<f64>,
}

/// What the page's address calls an operation: `COMM/OP/SEQ`, or `COMM/FROM-TO/SEQ` for a transfer.
pub fn key_of(job: &Job, instance: &Instance) -> String {
    let entries = job.entries_of(instance);
    let op = entries.iter().map(|entry| entry.op).find(|&op| op != op::UNKNOWN).unwrap_or(op::UNKNOWN);
    let end = |is_sender: bool| {
        let rank =
            entries.iter().find_map(|entry| if entry.sends() == is_sender { Some(entry.rank) } else { entry.peer });
        rank.map_or("?".to_owned(), |rank| rank.to_string())
    };
    let kind = if op.is_p2p() { format!("{}-{}", end(true), end(false)) } else { op.name().to_owned() };
    format!("{}/{kind}/{}", job.comm(instance.series.comm).name, instance.seq)
}

pub fn with_key(job: &Job, key: &str, wanted: &[Rank]) -> Option<OperationDetail> {
    let seq: u64 = key.rsplit('/').next()?.parse().ok()?;
    let instance = job.instances.iter().find(|instance| instance.seq == seq && key_of(job, instance) == key)?;
    let measured =
        operations::measure_all(job, [(instance, job.entries_of(instance))].into_iter(), 0, &Rules::default());
    Some(OperationDetail::new(job, &measured[0], wanted, job.origin()))
}

/// Those that are opened to their channels, those that are unfinished, those of the step that the page opens with, and
/// then those that took the longest.
pub fn most_telling(
    job: &Job,
    operations: &[Measured],
    opened: &[OpenedCollective],
    first_step: Option<Interval>,
    suspects: &[Rank],
) -> Vec<OperationDetail> {
    let order = |operation: &Measured| {
        let is_pending = operation.entries.iter().any(|entry| entry.state == State::Pending);
        let start = operation.arrivals.map(|arrivals| arrivals.last).zip(first_step);
        let is_in_step = start.is_some_and(|(start, step)| (step.start..=step.end).contains(&start));
        let skew = operation.arrivals.map_or(0, |arrivals| arrivals.skew());
        let cost = if is_pending { 0 } else { skew.saturating_add(operation.latency.unwrap_or(0)) };
        let is_opened = opened.iter().any(|each| {
            each.path.seq == operation.instance.seq && each.path.comm == job.comm(operation.series().comm).name
        });
        (!is_opened, !is_pending, !is_in_step, operation.op.is_p2p(), Reverse(cost), operation.instance.seq)
    };
    let mut ranked = Vec::from_iter(operations.iter().map(order).zip(0usize..));
    if ranked.len() > MOST_MEMBERS_IN_PAGE {
        ranked.select_nth_unstable(MOST_MEMBERS_IN_PAGE);
        ranked.truncate(MOST_MEMBERS_IN_PAGE);
    }
    ranked.sort_unstable();

    let origin = job.origin();
    let mut details = Vec::new();
    let mut members = 0;
    for (_, index) in ranked {
        let detail = OperationDetail::new(job, &operations[index], suspects, origin);
        members += MEMBERS_PER_OPERATION + detail.members.len();
        if members > MOST_MEMBERS_IN_PAGE {
            break;
        }
        details.push(detail);
    }
    details
}

impl OperationDetail {
    fn new(job: &Job, operation: &Measured, wanted: &[Rank], origin: Time) -> OperationDetail {
        let arrivals = operation.known_arrivals();
        OperationDetail {
            key: key_of(job, operation.instance),
            comm: job.comm(operation.series().comm).name.clone(),
            seq: operation.instance.seq,
            op: operation.name(),
            bytes: operation.bytes,
            dtype: operation.datatype,
            algorithm: operation.algorithm,
            protocol: operation.protocol,
            latency: operation.latency.map(micros),
            skew: arrivals.map(|arrivals| micros(arrivals.skew())),
            last_rank: arrivals.map(|arrivals| arrivals.last_rank),
            busbw_gbps: operation.bandwidths(operation.precise_latency()).bus.and_then(rounded),
            ranks_seen: operation.entries.len(),
            size: if operation.op.is_p2p() { Some(2) } else { operation.comm_size },
            members: extremes(operation.entries, wanted).map(|entry| Member::new(job, entry, origin)).collect(),
        }
    }
}

/// The wanted ranks, and the first and the last ones to start. Without starts, the briefest came last.
fn extremes<'a>(entries: &'a [Entry], wanted: &[Rank]) -> impl Iterator<Item = &'a Entry> {
    let mut by_start = Vec::from_iter(0..entries.len());
    by_start.sort_by_cached_key(|&index| (entries[index].start(), Reverse(entries[index].nanos())));
    let is_wanted = |&index: &usize| wanted.contains(&entries[index].rank);
    let mut chosen = BTreeSet::from_iter((0..entries.len()).filter(is_wanted).take(MOST_MEMBERS / 2));
    for index in by_start.iter().rev().zip(&by_start).flat_map(|(&late, &early)| [late, early]) {
        if chosen.len() == MOST_MEMBERS {
            break;
        }
        chosen.insert(index);
    }
    chosen.into_iter().map(|index| &entries[index])
}

impl Member {
    fn new(job: &Job, entry: &Entry, origin: Time) -> Member {
        let has_clock = job.ranks[&entry.rank].info.clock.is_some();
        let since_origin = |time: Time| has_clock.then(|| micros(time - origin));
        let error: Nanos = entry.errors.duration();
        Member {
            rank: entry.rank,
            state: match entry.state {
                State::Done if entry.ending != Ending::Known => "unsure",
                State::Done => "done",
                State::Called => "called",
                State::Pending => "pending",
            },
            called: entry.call.and_then(|call| since_origin(call.start)),
            start: entry.start().and_then(since_origin),
            duration: entry.nanos().map(micros),
            error: (error > 0).then(|| micros(error)),
        }
    }
}
