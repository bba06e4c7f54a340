//! What each rank's GPU spent its time on.

use super::table::{Table, micros, rounded, row, total};
use crate::model::job::{Activity, Interval, Job};
use std::collections::BTreeMap;

#[derive(Default)]
pub struct Shares {
    pub span: Option<i64>,
    pub communication: Option<i64>,
    pub rest: Option<Rest>,
}

/// What only an input with compute kernels tells.
#[derive(Clone, Copy)]
pub struct Rest {
    pub compute: i64,
    pub exposed: i64,
    pub idle: i64,
}

/// The time that any of them covers.
pub fn union(intervals: impl IntoIterator<Item = Interval>) -> i64 {
    let (mut sorted, mut until) = (Vec::from_iter(intervals), i64::MIN);
    sorted.sort_unstable();
    total(sorted.into_iter().map(|(start, end)| {
        let from = start.max(until);
        until = end.max(until);
        (until - from).max(0)
    }))
}

pub fn shares(job: &Job) -> BTreeMap<u32, Shares> {
    let mut operations: BTreeMap<u32, Vec<Interval>> = BTreeMap::new();
    job.entries.iter().for_each(|entry| operations.entry(entry.rank).or_default().extend(entry.gpu));
    let of_rank = |(&rank, data): (&u32, &crate::model::job::RankData)| {
        let mut all: Vec<_> = data.events.iter().filter_map(|event| Some((event.activity?, event.interval))).collect();
        if all.is_empty() {
            all.extend(
                operations.remove(&rank).into_iter().flatten().map(|interval| (Activity::Communication, interval)),
            );
        }
        let span =
            all.iter().map(|each| each.1).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1))).map(|(start, end)| end - start);
        let busy = |kinds: &[Activity]| union(all.iter().filter(|each| kinds.contains(&each.0)).map(|each| each.1));
        let rest = span.filter(|_| all.iter().any(|each| each.0 == Activity::Compute)).map(|span| {
            let compute = busy(&[Activity::Compute]);
            Rest {
                compute,
                exposed: busy(&[Activity::Compute, Activity::Communication]) - compute,
                idle: span - union(all.iter().map(|each| each.1)),
            }
        });
        (rank, Shares { span, communication: span.map(|_| busy(&[Activity::Communication])), rest })
    };
    job.ranks.iter().map(of_rank).collect()
}

pub fn table(job: &Job, shares: &BTreeMap<u32, Shares>) -> Table {
    let columns = "rank host device span_us compute_us comm_us exposed_comm_us idle_us overlap_pct peer_wait_us copy_us clock_error_us";
    let mut table = Table::new("ranks", "Each rank's time", columns);
    for (rank, Shares { span, communication, rest }) in shares {
        let (data, part) = (&job.ranks[rank], |part: fn(Rest) -> i64| micros(rest.map(part)));
        let overlap = rest.zip(*communication).map(|(rest, all)| 100.0 * (all - rest.exposed) as f64 / all as f64);
        let [waited, copied] = [0, 1].map(|kind| micros(data.phases.map(|phases| phases[kind])));
        let (compute, exposed, idle) = (part(|rest| rest.compute), part(|rest| rest.exposed), part(|rest| rest.idle));
        row!(
            table,
            rank,
            data.host,
            data.device,
            micros(*span),
            compute,
            micros(*communication),
            exposed,
            idle,
            rounded(overlap),
            waited,
            copied,
            micros(data.clock_error)
        );
    }
    table
}

pub fn note(job: &Job, shares: &BTreeMap<u32, Shares>) -> Option<String> {
    let lacking: Vec<u32> = shares.iter().filter(|(_, shares)| shares.rest.is_none()).map(|(&rank, _)| rank).collect();
    let whose = if lacking.len() == job.ranks.len() {
        String::new()
    } else {
        format!(" of rank {}", crate::model::job::rank_list(lacking.iter().copied()))
    };
    (!lacking.is_empty()).then(|| {
        format!(
            "The input has no compute kernels{whose}, so compute, exposed communication, idle time and overlap are unknown. \
             To get them, trace a few steps with torch.profiler and its CUDA activity, and add those traces to the input."
        )
    })
}
