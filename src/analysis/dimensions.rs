//! Communication by the dimension of parallelism that it serves, and how much of it compute hides.

use super::ranks::{clipped, merged, union};
use super::table::{Table, micros, rounded, row, time};
use crate::model::activity::Activity;
use crate::model::job::{Entry, Interval, Job};
use std::collections::BTreeMap;

#[derive(Default)]
struct Sums {
    operations: u64,
    bytes: u64,
    /// For each rank.
    all: Vec<i64>,
    /// For each rank with compute kernels: the time while those were traced, and the part of it that they cover.
    traced: Vec<(i64, i64)>,
}

fn dimension<'a>(job: &'a Job, entry: &Entry) -> &'a str {
    match job.comms[entry.series.comm].role.as_deref() {
        // Frameworks pass activations over any group that has both stages.
        _ if entry.op.is_p2p()
            && entry.within.is_some_and(|within| within.ends_with("-send") || within.ends_with("-recv")) =>
        {
            "pp"
        }
        role => role.unwrap_or("other"),
    }
}

/// With a sentence, if any is exposed.
pub fn table(job: &Job) -> (Table, Option<String>) {
    let columns = "dimension ranks operations bytes comm_us traced_comm_us exposed_us hidden_us exposed_pct";
    let mut table = Table::new("dimensions", "Communication by dimension, for the mean rank", columns);
    if job.comms.iter().all(|comm| comm.role.as_deref().is_none_or(|role| role == "world")) {
        return (table, None);
    }
    let mut sums: BTreeMap<&str, Sums> = BTreeMap::new();
    let mut intervals: BTreeMap<u32, BTreeMap<&str, Vec<Interval>>> = BTreeMap::new();
    for entry in &job.entries {
        let name = dimension(job, entry);
        let own = sums.entry(name).or_default();
        (own.operations, own.bytes) = (own.operations + 1, own.bytes.saturating_add(entry.bytes.unwrap_or(0)));
        intervals.entry(entry.rank).or_default().entry(name).or_default().extend(entry.gpu);
    }
    for (rank, dimensions) in intervals {
        let data = &job.ranks[&rank];
        let compute = merged(
            data.events.iter().filter(|event| event.activity == Some(Activity::Compute)).map(|event| event.interval),
        );
        let windows = merged(data.traced.iter().copied());
        for (name, own) in dimensions {
            let (own, sums) = (merged(own), sums.entry(name).or_default());
            let within = |times| union(clipped(own.iter().copied(), times));
            sums.traced.extend((!compute.is_empty()).then(|| (within(&windows), within(&compute))));
            sums.all.push(union(own));
        }
    }
    let mut worst = None;
    for (name, Sums { operations, bytes, all, traced }) in sums {
        let mean = |values: Vec<i64>| super::table::Sample::from_iter(values).mean();
        let ranks = all.len() as u64;
        let (during, hidden) =
            (mean(traced.iter().map(|each| each.0).collect()), mean(traced.iter().map(|each| each.1).collect()));
        let exposed = during.zip(hidden).map(|(during, hidden)| during - hidden);
        let share = rounded(exposed.zip(during).map(|(exposed, during)| 100.0 * exposed as f64 / during as f64));
        row!(
            table,
            name,
            ranks,
            operations / ranks,
            bytes / ranks,
            micros(mean(all).filter(|&nanos| nanos > 0)),
            micros(during),
            micros(exposed),
            micros(hidden),
            share
        );
        worst = worst.max(exposed.filter(|&nanos| nanos > 0).map(|nanos| (nanos, name)));
    }
    (
        table,
        worst.map(|(nanos, name)| {
            format!(
                "The most exposed communication is {name}'s: {} on the mean rank, in the traced steps.",
                time(nanos)
            )
        }),
    )
}
