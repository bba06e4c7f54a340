//! The rate from each rank to each other, and the links that are much slower than their like.

use super::Finding;
use super::operations::{Latencies, Measured, ends};
use super::table::{Table, median, micros, rounded, row, time, total};
use crate::model::job::{Job, Link, LinkId};
use std::collections::{BTreeMap, BTreeSet};

const LEAST_TRANSFERS: usize = 8;
const LEAST_LINKS: usize = 3;
/// How many times slower a slow link is. CPU threads are far less steady.
const LEAST_RATIO: f64 = 2.0;
const LEAST_RATIO_ON_CPU: f64 = 20.0;

/// For sizes within a factor of two: the median picoseconds for a KiB, and the bytes in all.
type Profile = BTreeMap<u32, (i64, f64)>;

fn profile(link: &Link) -> Profile {
    let mut by_size: BTreeMap<u32, Vec<(u64, i64)>> = BTreeMap::new();
    link.iter().for_each(|transfer| by_size.entry(transfer.0.ilog2()).or_default().push(*transfer));
    let summarise = |all: Vec<(u64, i64)>| {
        let cost = median(all.iter().map(|&(bytes, nanos)| (nanos as f64 * 1_024_000.0 / bytes as f64) as i64));
        (cost.unwrap_or(0), all.iter().map(|transfer| transfer.0 as f64).sum())
    };
    by_size.into_iter().map(|(size, all)| (size, summarise(all))).collect()
}

/// The nanoseconds that a link's bytes take at these costs.
fn nanos(profile: &Profile, cost: impl Fn(u32, i64) -> i64) -> f64 {
    profile.iter().map(|(&size, &(own, bytes))| cost(size, own) as f64 * bytes / 1_024_000.0).sum()
}

/// The links as sends and receives have measured them.
fn of_transfers<'a>(job: &Job, operations: &'a [Measured<'a>]) -> BTreeMap<LinkId, Link> {
    let mut alike: BTreeMap<(LinkId, u32), Vec<&Measured>> = BTreeMap::new();
    for each in operations
        .iter()
        .filter(|each| each.op.is_p2p() && each.is_alone && !each.is_warmup && each.instance.entries.len() == 2)
    {
        if let ([Some(from), Some(to)], Some(bytes @ 1..)) = (ends(job, each), each.bytes) {
            alike.entry((LinkId { kind: "send_recv", from, to, channel: None }, bytes.ilog2())).or_default().push(each);
        }
    }
    let mut links: BTreeMap<LinkId, Link> = BTreeMap::new();
    for ((id, _), transfers) in alike {
        let latencies = Latencies::new(&transfers);
        if latencies.is_precise() && !latencies.counted.is_empty() {
            links
                .entry(id)
                .or_default()
                .extend(latencies.counted.iter().filter_map(|each| each.bytes.zip(each.latency)));
        }
    }
    links
}

pub fn compare<'a>(job: &Job, operations: &'a [Measured<'a>], stragglers: &[Finding]) -> (Table, Vec<Finding>) {
    let sends = of_transfers(job, operations);
    let links: Vec<_> = job
        .links
        .iter()
        .chain(&sends)
        .filter(|(id, _)| id.from != id.to)
        .map(|(id, link)| (id, link, profile(link)))
        .collect();
    let class = |id: &LinkId| (id.kind, job.ranks[&id.from].host == job.ranks[&id.to].host);
    let mut costs: BTreeMap<_, Vec<i64>> = BTreeMap::new();
    for (id, _, profile) in &links {
        profile.iter().for_each(|(&size, &(cost, _))| costs.entry((class(id), size)).or_default().push(cost));
    }
    let usual: BTreeMap<_, _> = costs
        .into_iter()
        .filter(|(_, all)| all.len() >= LEAST_LINKS)
        .filter_map(|(key, all)| Some((key, median(all)?)))
        .collect();

    let mut table = Table::new("links", "Links", "kind from to channel transfers bytes time_us gbps usual_gbps slow");
    let mut slow: BTreeMap<(u32, u32), (BTreeSet<u32>, [f64; 3])> = BTreeMap::new();
    for (id, link, profile) in &links {
        let bytes = link.iter().fold(0u64, |sum, transfer| sum.saturating_add(transfer.0));
        let (own, expected) = (
            nanos(profile, |_, own| own),
            nanos(profile, |size, own| usual.get(&(class(id), size)).copied().unwrap_or(own)),
        );
        // What is sent to a rank that is late waits for it.
        let is_explained = id.kind == "network" && stragglers.iter().any(|finding| finding.ranks.contains(&id.to));
        let ratio = if job.ranks[&id.from].on_cpu { LEAST_RATIO_ON_CPU } else { LEAST_RATIO };
        // Small transfers take as long on any link.
        let is_slow = link.len() >= LEAST_TRANSFERS
            && own >= ratio * expected
            && own - expected >= 10_000.0 * link.len() as f64
            && !is_explained;
        let usual_rate =
            profile.keys().any(|&size| usual.contains_key(&(class(id), size))).then_some(bytes as f64 / expected);
        let spent = micros(total(link.iter().map(|transfer| transfer.1)));
        row!(
            table,
            id.kind,
            id.from,
            id.to,
            id.channel,
            link.len(),
            bytes,
            spent,
            rounded(bytes as f64 / own),
            rounded(usual_rate),
            is_slow
        );
        if is_slow {
            let (channels, sums) = slow.entry((id.from, id.to)).or_default();
            channels.extend(id.channel);
            *sums = [sums[0] + bytes as f64, sums[1] + own, sums[2] + expected];
        }
    }
    let finding = |((from, to), (channels, [bytes, own, expected])): ((u32, u32), (BTreeSet<u32>, [f64; 3]))| {
        let channels = if channels.is_empty() {
            String::new()
        } else {
            format!(" on channel {}", crate::model::job::rank_list(channels))
        };
        let text = format!(
            "The link from {} to {} is slow{channels}: {:.3} GB/s, against {:.3} on others like it. That added {}.",
            job.describe(from),
            job.describe(to),
            bytes / own,
            bytes / expected,
            time((own - expected) as i64)
        );
        Finding { kind: "slow_link", ranks: vec![from, to], text }
    };
    (table, slow.into_iter().map(finding).collect())
}
