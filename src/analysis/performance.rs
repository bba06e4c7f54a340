//! Operations that are alike, together.

use super::all_to_alls::AllToAlls;
use super::diagnosis::Workload;
use super::figures::{Mean, Sample, micros, rounded};
use super::latencies::Latencies;
use super::operations::{self, Bandwidths, Measured};
use super::rules::Rules;
use super::slowness::Model;
use super::table::table;
use crate::model::{Entry, Job, Nanos, Rank};
use nonmax::NonMaxI64;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::BTreeMap;

table! {
    /// Each row covers the operations with the same kind, size, data type, communicator, algorithm and protocol. The
    /// rows with the most total time come first.
    #[table(key = "performance", title = "Operations by kind and size")]
    pub struct PerformanceRow {
        /// The kind of operation. A send together with its receive is a `send_recv`. A group in which a rank sends to
        /// and receives from all its peers counts as one `all_to_all`, which lasts from the group's last start to its
        /// last end.
        pub op: &'static str,
        /// The operation's size, as nccl-tests defines it.
        pub bytes: Option<u64>,
        /// The data type.
        pub dtype: Option<&'static str>,
        /// The communicator.
        pub comm: String,
        /// The communicator's size.
        pub ranks: Option<u32>,
        /// The algorithm that the library chose.
        pub algorithm: Option<&'static str>,
        /// The protocol that the library chose.
        pub protocol: Option<&'static str>,
        /// The number of operations, not counting warm-up.
        pub count: usize,
        /// The number of operations whose latency is known well enough to use.
        pub timed: usize,
        /// The sum of the latencies. A collective's latency is its shortest duration among the ranks.
        pub total_us: Option<f64>,
        /// The shortest latency.
        pub min_us: Option<f64>,
        /// The mean latency.
        pub mean_us: Option<f64>,
        /// The median latency.
        pub p50_us: Option<f64>,
        /// The 99th percentile of the latencies.
        pub p99_us: Option<f64>,
        /// The longest latency.
        pub max_us: Option<f64>,
        /// The time spent in the call on the host, averaged over all ranks.
        pub host_us: Option<f64>,
        /// The time from the call's return to the kernel's start, averaged over all ranks.
        pub launch_delay_us: Option<f64>,
        /// The time on the GPU, including the wait for other ranks, averaged over all ranks.
        pub device_us: Option<f64>,
        /// The time since the communicator's previous operation ended, averaged over all ranks.
        pub gap_us: Option<f64>,
        /// The algorithm bandwidth: the size divided by the mean latency. Operations that were launched together with
        /// others are left out.
        pub algbw_gbps: Option<f64>,
        /// The bus bandwidth, as nccl-tests defines it. Operations that were launched together with others are left
        /// out.
        pub busbw_gbps: Option<f64>,
        /// The bus bandwidth that [could be expected](bandwidth.md) at this size.
        pub expected_busbw_gbps: Option<f64>,
        /// The source of the expected bandwidth: `baseline`, `peers` or `model`.
        pub expected_from: Option<&'static str>,
        /// The bus bandwidth divided by the number of channels or links that the operations used.
        pub link_gbps: Option<f64>,
        /// The mean error bound of the latencies, if any of them was polled.
        pub error_us: Option<f64>,
    }
}

/// The operations of one row.
pub struct Group<'a> {
    pub members: Vec<&'a Measured<'a>>,
    pub latencies: Latencies<'a>,
}

impl Group<'_> {
    /// Any member, for what all have in common.
    pub fn first(&self) -> &Measured<'_> {
        self.members[0]
    }

    pub fn workload(&self) -> Workload {
        Workload { name: self.first().name(), bytes: self.first().bytes }
    }

    /// Over the mean time of those that had their launches to themselves, as nccl-tests has it.
    pub fn bandwidths(&self) -> Bandwidths {
        let alone = self.latencies.counted.iter().filter(|operation| operation.is_alone);
        match alone.clone().next() {
            Some(first) if self.latencies.is_precise() => {
                first.bandwidths(Sample::from_iter(alone.filter_map(|operation| operation.latency)).mean())
            }
            _ => Bandwidths::default(),
        }
    }
}

/// The groups that took the most time come first.
pub fn groups<'a>(job: &Job, operations: impl Iterator<Item = &'a Measured<'a>>, rules: &Rules) -> Vec<Group<'a>> {
    let mut alike: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for each in operations.filter(|each| !each.is_warmup) {
        let comm = &job.comm(each.series().comm).name;
        let key = (each.op, each.bytes, each.datatype, comm, each.algorithm, each.protocol);
        alike.entry(key).or_default().push(each);
    }
    let mut groups = Vec::new();
    for members in alike.into_values() {
        groups.push(Group { latencies: Latencies::new(&members, rules), members });
    }
    groups.sort_by_cached_key(|group| Reverse(group.latencies.sample.sum()));
    groups
}

/// For a caller that needs a job's groups and nothing else.
pub fn with_groups<T>(job: &Job, warmup: usize, rules: &Rules, read: impl FnOnce(&[Group]) -> T) -> T {
    let operations = operations::measure(job, warmup, rules);
    let all_to_alls = AllToAlls::find(job, &Model::new(job, &operations).graph);
    let exchanges = all_to_alls.measure(job, warmup, rules);
    read(&groups(job, all_to_alls.others(&operations).chain(&exchanges), rules))
}

/// They lack the expected bandwidths, which `bandwidth` derives from the groups.
pub fn rows(job: &Job, all_to_alls: &AllToAlls, groups: &[Group]) -> Vec<PerformanceRow> {
    let gaps = gaps(job, all_to_alls);
    groups.iter().map(|group| row(job, group, &gaps)).collect()
}

fn row(job: &Job, group: &Group, gaps: &[Option<NonMaxI64>]) -> PerformanceRow {
    let first = group.first();
    let Latencies { sample, mean_error, .. } = &group.latencies;
    let means = RankMeans::new(group, gaps);
    let bandwidths = group.bandwidths();
    let per_link = bandwidths.bus.and_then(|bus| Some(bus / f64::from(usual_links(group)?)));
    PerformanceRow {
        op: first.name(),
        bytes: first.bytes,
        dtype: first.datatype,
        comm: job.comm(first.series().comm).name.clone(),
        ranks: first.comm_size,
        algorithm: first.algorithm,
        protocol: first.protocol,
        count: group.members.len(),
        timed: sample.count(),
        total_us: (sample.count() > 0).then(|| micros(sample.sum())),
        min_us: sample.min().map(micros),
        mean_us: sample.mean().map(micros),
        p50_us: sample.median().map(micros),
        p99_us: sample.percentile(99).map(micros),
        max_us: sample.max().map(micros),
        host_us: means.host.micros(),
        launch_delay_us: means.launch_delay.micros(),
        device_us: means.device.micros(),
        gap_us: means.gap.micros(),
        algbw_gbps: bandwidths.algorithm.and_then(rounded),
        busbw_gbps: bandwidths.bus.and_then(rounded),
        expected_busbw_gbps: None,
        expected_from: None,
        link_gbps: per_link.and_then(rounded),
        error_us: (*mean_error > 0).then(|| micros(*mean_error)),
    }
}

/// The median number of links or channels that a group's operations used.
fn usual_links(group: &Group) -> Option<u32> {
    let entries = group.members.iter().flat_map(|operation| operation.entries);
    let mut counts: BTreeMap<u32, usize> = BTreeMap::new();
    for links in entries.filter_map(|entry| entry.links) {
        *counts.entry(links).or_default() += 1;
    }
    let middle = counts.values().sum::<usize>().checked_sub(1)? / 2;
    let mut in_order = counts.into_iter().flat_map(|(links, count)| std::iter::repeat_n(links, count));
    in_order.nth(middle).filter(|&links| links > 0)
}

/// Means over every rank's part in a group's operations.
#[derive(Default)]
struct RankMeans {
    host: Mean,
    launch_delay: Mean,
    device: Mean,
    gap: Mean,
}

impl RankMeans {
    fn new(group: &Group, gaps: &[Option<NonMaxI64>]) -> RankMeans {
        // Polled times count here only where they count for the latency.
        let counts_polled = group.latencies.mean_error > 0;
        let mut means = RankMeans::default();
        for operation in &group.members {
            for (entry, &gap) in operation.entries.iter().zip(&gaps[operation.instance.entries.clone()]) {
                // An input that has only the time of a call gives it no length.
                means.host.add(entry.call.map(|call| call.nanos()).filter(|&nanos| nanos > 0 || entry.gpu.is_some()));
                if counts_polled || !entry.errors.any() {
                    means.launch_delay.add(launch_delay(entry));
                    means.device.add(entry.nanos());
                    means.gap.add(gap.map(Nanos::from));
                }
            }
        }
        means
    }
}

fn launch_delay(entry: &Entry) -> Option<Nanos> {
    Some((entry.earliest_start()? - entry.call?.end).max(0))
}

/// For each entry of the job and then of its all-to-alls, the time since the rank's previous operation of that series
/// ended. An `Option<Nanos>` would take twice the memory.
fn gaps(job: &Job, all_to_alls: &AllToAlls) -> Vec<Option<NonMaxI64>> {
    let mut latest_timed: FxHashMap<Rank, &Entry> = FxHashMap::default();
    let mut gaps = Vec::with_capacity(job.entries.len() + all_to_alls.entries.len());
    for entry in job.entries.iter().chain(&all_to_alls.entries) {
        let previous = if entry.gpu.is_some() { latest_timed.insert(entry.rank, entry) } else { None };
        let gap = match (previous.filter(|previous| follows(entry, previous)), entry.start()) {
            (Some(previous), Some(start)) => previous.gpu.map(|gpu| start - gpu.end).filter(|&gap| gap >= 0),
            _ => entry.gap,
        };
        gaps.push(gap.and_then(NonMaxI64::new));
    }
    gaps
}

/// Whether `entry` came straight after `previous`, whose end is known. Untimed operations may lie between timed ones.
fn follows(entry: &Entry, previous: &Entry) -> bool {
    let is_next = previous.seq.zip(entry.seq).is_none_or(|(previous, seq)| seq.wrapping_sub(previous) <= 1);
    is_next && previous.series == entry.series && previous.nanos().is_some()
}
