//! What each rank's GPU spent its time on.

use super::table::{Table, micros, rounded, row, total};
use crate::model::activity::Activity;
use crate::model::job::{Interval, Job, RankData};
use rustc_hash::FxHashMap;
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
    /// That of copies and memsets, and how much of it nothing else covers.
    pub memory: i64,
    pub exposed_memory: i64,
}

/// What any of them covers, in order.
pub fn merged(intervals: impl IntoIterator<Item = Interval>) -> Vec<Interval> {
    let mut all = Vec::from_iter(intervals);
    all.sort_unstable();
    all.dedup_by(|next, kept| {
        next.0 <= kept.1 && {
            kept.1 = kept.1.max(next.1);
            true
        }
    });
    all
}

pub fn union(intervals: impl IntoIterator<Item = Interval>) -> i64 {
    total(merged(intervals).into_iter().map(|(start, end)| end - start))
}

/// The parts of `intervals` within `windows`, which are merged.
pub fn clipped<'a>(
    intervals: impl IntoIterator<Item = Interval> + 'a,
    windows: &'a [Interval],
) -> impl Iterator<Item = Interval> + 'a {
    intervals.into_iter().flat_map(move |(start, end)| {
        let met = windows[windows.partition_point(|window| window.1 <= start)..]
            .iter()
            .take_while(move |window| window.0 < end);
        met.map(move |window| (start.max(window.0), end.min(window.1)))
    })
}

pub fn shares(job: &Job) -> BTreeMap<u32, Shares> {
    let mut operations: FxHashMap<u32, Vec<Interval>> = FxHashMap::default();
    job.entries.iter().for_each(|entry| operations.entry(entry.rank).or_default().extend(entry.gpu));
    let of_rank = |(&rank, data): (&u32, &RankData)| {
        let mut all: Vec<_> = data.events.iter().filter_map(|event| Some((event.activity?, event.interval))).collect();
        let (own, traced) = (operations.remove(&rank).unwrap_or_default(), merged(data.traced.iter().copied()));
        // A library without kernels is in no trace of them.
        if all.is_empty() {
            all.extend(own.into_iter().map(|interval| (Activity::Communication, interval)));
        } else if data.on_cpu {
            all.extend(clipped(own, &traced).map(|interval| (Activity::Communication, interval)));
        }
        let whole = all.iter().map(|each| each.1).reduce(|a, b| (a.0.min(b.0), a.1.max(b.1)));
        let span = whole.map(|whole| if traced.is_empty() { whole.1 - whole.0 } else { union(traced) });
        let busy = |kinds: &[Activity]| union(all.iter().filter(|each| kinds.contains(&each.0)).map(|each| each.1));
        let rest = span.filter(|_| all.iter().any(|each| each.0 == Activity::Compute)).map(|span| {
            let (compute, kernels) = (busy(&[Activity::Compute]), busy(&[Activity::Compute, Activity::Communication]));
            let (any, memory) = (union(all.iter().map(|each| each.1)), busy(&[Activity::Memory]));
            Rest { compute, exposed: kernels - compute, idle: span - any, memory, exposed_memory: any - kernels }
        });
        (rank, Shares { span, communication: span.map(|_| busy(&[Activity::Communication])), rest })
    };
    job.ranks.iter().map(of_rank).collect()
}

/// As TraceLens has it, for the mean rank.
pub fn gpu_timeline(shares: &BTreeMap<u32, Shares>) -> Table {
    let mut table = Table::new("gpu_timeline", "The mean GPU's time", "type time_us percent");
    let known: Vec<_> =
        shares.values().filter_map(|shares| Some((shares.span?, shares.communication?, shares.rest?))).collect();
    let parts = |&(span, communication, rest): &(i64, i64, Rest)| {
        [rest.compute, rest.exposed, rest.exposed_memory, span - rest.idle, rest.idle, span, communication, rest.memory]
    };
    let sum = |index: usize| known.iter().map(|each| parts(each)[index] as f64).sum::<f64>();
    let names = "computation exposed_comm exposed_memcpy busy idle total total_comm total_memcpy".split(' ');
    for (index, name) in names.enumerate().filter(|_| !known.is_empty()) {
        row!(
            table,
            name,
            micros((sum(index) / known.len() as f64).round() as i64),
            rounded(100.0 * sum(index) / sum(5))
        );
    }
    table
}

pub fn table(job: &Job, shares: &BTreeMap<u32, Shares>) -> Table {
    let columns = "rank host device position span_us compute_us comm_us exposed_comm_us idle_us overlap_pct peer_wait_us copy_us clock_error_us";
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
            data.position(),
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
             To get them, add --compute-steps to `cclscope run`, or add traces of torch.profiler with its CUDA activity to the input."
        )
    })
}
