//! Operations that are alike, together.

use super::Finding;
use super::operations::{Latencies, Measured};
use super::table::{Sample, Table, median, micros, rounded, row, size, time};
use crate::model::job::{Entry, Job, Source, rank_list, synchronises};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

pub struct Group<'a> {
    pub members: Vec<&'a Measured<'a>>,
    pub latencies: Latencies<'a>,
}

impl Group<'_> {
    /// Such as `all_reduce of 4 MiB`.
    pub fn name(&self) -> String {
        let first = self.members[0];
        first.bytes.map_or_else(|| first.name().to_owned(), |bytes| format!("{} of {}", first.name(), size(bytes)))
    }

    /// Over the mean time of those that had their launches to themselves, as nccl-tests has it.
    pub fn bandwidths(&self) -> [Option<f64>; 2] {
        let mut alone = self.latencies.counted.iter().filter(|each| each.is_alone && self.latencies.is_precise());
        let mean = Sample::from_iter(alone.clone().filter_map(|each| each.latency)).mean();
        alone.next().map_or([None; 2], |first| first.bandwidths(mean))
    }
}

/// Those that took the most time come first.
pub fn groups<'a>(job: &Job, operations: &'a [Measured<'a>]) -> Vec<Group<'a>> {
    let mut alike: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for each in operations.iter().filter(|each| !each.is_warmup) {
        let comm = &job.comms[each.instance.series.comm];
        alike
            .entry((each.op, each.bytes, each.datatype, &comm.name, each.algorithm, each.protocol))
            .or_default()
            .push(each);
    }
    let group = |members: Vec<&'a Measured<'a>>| Group { latencies: Latencies::new(&members), members };
    let mut groups: Vec<_> = alike.into_values().map(group).collect();
    groups.sort_by_cached_key(|group| Reverse(group.latencies.sample.sum()));
    groups
}

/// For each entry, the time since the rank's operation before it on that communicator ended.
fn gaps(job: &Job) -> Vec<Option<i64>> {
    // Each rank's are in order within their series.
    let mut latest: FxHashMap<u32, &Entry> = FxHashMap::default();
    let gap = |entry| {
        let Entry { rank, gpu, seq, .. }: &Entry = entry;
        let Some((start, _)) = gpu else { return entry.gap };
        // Between two that were timed there may be others that weren't.
        let follows = |before: &&Entry| before.seq.zip(*seq).is_none_or(|(before, seq)| seq.wrapping_sub(before) <= 1);
        match latest.insert(*rank, entry).filter(follows) {
            Some(before) if before.series == entry.series && before.nanos().is_some() => {
                before.gpu.map(|(_, end)| start - end).filter(|&gap| gap >= 0)
            }
            _ => entry.gap,
        }
    };
    job.entries.iter().map(gap).collect()
}

pub fn table(job: &Job, groups: &[Group]) -> Table {
    let columns = "op bytes dtype comm ranks algorithm protocol count timed total_us min_us mean_us p50_us p99_us max_us \
                   host_us launch_delay_us device_us gap_us algbw_gbps busbw_gbps link_gbps error_us";
    let (mut table, gaps) = (Table::new("performance", "Operations by kind and size", columns), gaps(job));
    for group @ Group { members, latencies: Latencies { sample: latencies, error, .. } } in groups {
        let indices = || members.iter().flat_map(|each| &each.instance.entries).copied();
        let mean = |value: &dyn Fn(usize) -> Option<i64>| {
            let (count, sum) =
                indices().filter_map(value).fold((0.0, 0.0), |(count, sum), nanos| (count + 1.0, sum + nanos as f64));
            micros((count > 0.0).then(|| (sum / count).round() as i64))
        };
        let host = mean(&|index| job.entries[index].call.map(|(start, end)| end - start));
        // Polled times count for the other means only where they count for the latency.
        let on_gpu = |value: &dyn Fn(usize) -> Option<i64>| {
            mean(&|index| value(index).filter(|_| *error > 0 || !job.entries[index].errors.any()))
        };
        let delay = on_gpu(&|index| Some((job.entries[index].earliest_start()? - job.entries[index].call?.1).max(0)));
        let (first, [algorithm, bus]) = (members[0], group.bandwidths());
        let links =
            median(indices().filter_map(|index| job.entries[index].links.map(i64::from))).filter(|&links| links > 0);
        let [min, p50, p99, max] = [0, 50, 99, 100].map(|percent| micros(latencies.percentile(percent)));
        row!(
            table,
            first.name(),
            first.bytes,
            first.datatype,
            job.comms[first.instance.series.comm].name,
            first.size,
            first.algorithm,
            first.protocol,
            members.len(),
            latencies.count(),
            micros(latencies.mean().map(|_| latencies.sum())),
            min,
            micros(latencies.mean()),
            p50,
            p99,
            max,
            host,
            delay,
            on_gpu(&|index| job.entries[index].nanos()),
            on_gpu(&|index| gaps[index]),
            rounded(algorithm),
            rounded(bus),
            rounded(bus.zip(links).map(|(bus, links)| bus / links as f64)),
            micros((*error > 0).then_some(*error)),
        );
    }
    table
}

pub fn primitives(job: &Job) -> Table {
    let columns =
        "primitive channel waits wait_us wait_p50_us wait_p99_us copies copy_us copy_p50_us copy_p99_us wait_pct";
    let mut table = Table::new("primitives", "Inside the kernels: waiting for a peer, and moving data", columns);
    for ((name, channel), phases) in &job.phases {
        let [waits, copies] = phases.each_ref().map(|nanos| Sample::from_iter(nanos.iter().copied()));
        let at = |sample: &Sample, percent| micros(sample.percentile(percent));
        let share = rounded(100.0 * waits.sum() as f64 / (waits.sum() as f64 + copies.sum() as f64));
        row!(
            table,
            name,
            channel,
            waits.count(),
            micros(waits.sum()),
            at(&waits, 50),
            at(&waits, 99),
            copies.count(),
            micros(copies.sum()),
            at(&copies, 50),
            at(&copies, 99),
            share
        );
    }
    table
}

/// Communicators that take much longer than others of their shape for the same work, once all their ranks are there.
pub fn slow_comms(job: &Job, groups: &[Group]) -> Vec<Finding> {
    let mut alike: BTreeMap<_, Vec<(i64, &Group)>> = BTreeMap::new();
    for group in groups.iter().filter(|group| group.latencies.sample.count() >= 5 && group.latencies.is_precise()) {
        let (first, comm) = (group.members[0], &job.comms[group.members[0].instance.series.comm]);
        let is_whole = comm.size == Some(comm.members.len() as u32)
            && comm.members.iter().all(|rank| job.ranks.get(rank).is_some_and(|data| !data.on_cpu));
        if synchronises(first.op)
            && first.bytes.is_some()
            && is_whole
            && comm.source != Source::TtMetal
            && group.members.iter().all(|each| each.is_alone)
        {
            let hosts: BTreeSet<_> = comm.members.iter().map(|rank| &job.ranks[rank].host).collect();
            // Communicators of one role have their ranks the same distances apart.
            let shape: Vec<u32> = comm.members.iter().map(|rank| rank - comm.members.first().unwrap_or(rank)).collect();
            let key = (shape, first.op, first.bytes, first.datatype, first.algorithm, first.protocol, hosts.len());
            alike.entry(key).or_default().extend(group.latencies.sample.percentile(50).map(|latency| (latency, group)));
        }
    }
    let mut spent: BTreeMap<usize, i64> = BTreeMap::new();
    groups.iter().for_each(|group| {
        *spent.entry(group.members[0].instance.series.comm).or_default() += group.latencies.sample.sum() / 1024
    });
    let mut findings = BTreeMap::new();
    for peers in alike.values().filter(|peers| peers.len() >= 3) {
        let usual = median(peers.iter().map(|peer| peer.0)).unwrap_or(0);
        for &(latency, group) in peers.iter().filter(|peer| peer.0 / 2 >= usual.max(1)) {
            let index = group.members[0].instance.series.comm;
            if group.latencies.sample.sum() / 1024 < spent[&index] / 10 {
                continue;
            }
            let comm = &job.comms[index];
            let who = if comm.members.len() <= 4 {
                comm.members.iter().map(|&rank| job.describe(rank)).collect::<Vec<_>>().join(", ")
            } else {
                let hosts: BTreeSet<_> =
                    comm.members.iter().filter_map(|rank| job.ranks[rank].host.as_deref()).take(64).collect();
                format!("rank {} ({})", rank_list(comm.members.iter().copied()), Vec::from_iter(hosts).join(", "))
            };
            let text = format!(
                "Communicator {} is slow: once all are there, its {} takes {}, against {} on {} others like it. Look at the links among {who}.",
                comm.name,
                group.name(),
                time(latency),
                time(usual),
                peers.len() - 1
            );
            findings.entry(index).or_insert(Finding {
                kind: "slow_comm",
                ranks: comm.members.iter().copied().collect(),
                text,
            });
        }
    }
    findings.into_values().collect()
}
