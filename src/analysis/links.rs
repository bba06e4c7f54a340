//! The rate from each rank to each other, and the links that are much slower than their like.

use super::figures::{median, micros, rounded, total};
use super::latencies::Latencies;
use super::operations::Measured;
use super::rules::Rules;
use super::slowness::Slowness;
use super::slowness::problems::{Problem, Route, SlowChannels};
use super::table::table;
use super::waits::Waits;
use crate::model::{Job, LinkId, LinkKind, Rank, Transferred};
use std::collections::BTreeMap;

/// A cost is in picoseconds for a KiB, so that it is a whole number. This is the cost of a nanosecond for a byte.
const COST_UNIT: f64 = 1_024_000.0;

table! {
    /// Each row is a link: a sender, a receiver and a channel.
    #[table(key = "links", title = "Links")]
    pub struct LinkRow {
        /// What was timed: `kernel` for a primitive's copies, `network` for a collective's transfers in the proxy, or
        /// `send_recv` for sends and receives.
        pub kind: &'static str,
        /// The sending rank.
        pub from: Rank,
        /// The receiving rank.
        pub to: Rank,
        /// The channel.
        pub channel: Option<u32>,
        /// The number of transfers that were timed.
        pub transfers: usize,
        /// The total size of the transfers.
        pub bytes: u64,
        /// The total time of the transfers.
        pub time_us: f64,
        /// The link's bandwidth, computed from the median time for each size.
        pub gbps: Option<f64>,
        /// The bandwidth that comparable links reach for the same sizes.
        pub usual_gbps: Option<f64>,
        /// Whether a finding names this link.
        pub slow: bool,
    }
}

pub struct Links {
    pub rows: Vec<LinkRow>,
    pub slow: Vec<SlowChannels>,
}

/// Transfers are compared only with those of the same class.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct TransferClass {
    kind: LinkKind,
    is_within_host: bool,
    /// The logarithm of the size, so that sizes are within a factor of two.
    magnitude: u32,
}

/// A link's transfers of one class.
struct Traffic {
    class: TransferClass,
    median_cost: i64,
    bytes: f64,
}

struct Link<'a> {
    id: LinkId,
    transfers: &'a [Transferred],
    traffic: Vec<Traffic>,
}

/// How long a link's bytes take at its own median costs, and at those of the links like it.
struct Comparison {
    nanos: f64,
    usual_nanos: f64,
    /// Whether there are enough links like it, for any of its sizes.
    has_peers: bool,
}

impl<'a> Link<'a> {
    fn new(job: &Job, id: LinkId, transfers: &'a [Transferred]) -> Link<'a> {
        let is_within_host = job.ranks[&id.from].info.host == job.ranks[&id.to].info.host;
        let mut by_magnitude: BTreeMap<u32, Vec<Transferred>> = BTreeMap::new();
        for &transfer in transfers {
            by_magnitude.entry(transfer.bytes.ilog2()).or_default().push(transfer);
        }
        let mut traffic = Vec::new();
        for (magnitude, alike) in by_magnitude {
            let costs = alike.iter().map(|transfer| (transfer.nanos as f64 * COST_UNIT / transfer.bytes as f64) as i64);
            traffic.push(Traffic {
                class: TransferClass { kind: id.kind, is_within_host, magnitude },
                median_cost: median(costs).unwrap_or(0),
                bytes: alike.iter().map(|transfer| transfer.bytes as f64).sum(),
            });
        }
        Link { id, transfers, traffic }
    }

    fn bytes(&self) -> u64 {
        self.transfers.iter().fold(0, |sum, transfer| sum.saturating_add(transfer.bytes))
    }

    fn compare(&self, usual_costs: &BTreeMap<TransferClass, i64>) -> Comparison {
        let mut comparison = Comparison { nanos: 0.0, usual_nanos: 0.0, has_peers: false };
        for traffic in &self.traffic {
            let usual = usual_costs.get(&traffic.class).copied();
            comparison.nanos += traffic.median_cost as f64 * traffic.bytes / COST_UNIT;
            comparison.usual_nanos += usual.unwrap_or(traffic.median_cost) as f64 * traffic.bytes / COST_UNIT;
            comparison.has_peers |= usual.is_some();
        }
        comparison
    }

    fn is_slow(&self, job: &Job, comparison: &Comparison, rules: &Rules) -> bool {
        let count = self.transfers.len();
        count >= rules.link_transfers
            && comparison.nanos >= rules.link_ratio.of(&job.ranks[&self.id.from].info) * comparison.usual_nanos
            && comparison.nanos - comparison.usual_nanos >= rules.link_added as f64 * count as f64
    }

    fn row(&self, comparison: &Comparison, slow: bool) -> LinkRow {
        let bytes = self.bytes();
        LinkRow {
            kind: match self.id.kind {
                LinkKind::Kernel => "kernel",
                LinkKind::Network => "network",
                LinkKind::Transfer => "send_recv",
            },
            from: self.id.from,
            to: self.id.to,
            channel: self.id.channel,
            transfers: self.transfers.len(),
            bytes,
            time_us: micros(total(self.transfers.iter().map(|transfer| transfer.nanos))),
            gbps: rounded(bytes as f64 / comparison.nanos),
            usual_gbps: rounded(bytes as f64 / comparison.usual_nanos).filter(|_| comparison.has_peers),
            slow,
        }
    }
}

/// The links as sends and receives have measured them.
fn of_transfers<'a>(operations: &'a [Measured<'a>], rules: &Rules) -> BTreeMap<LinkId, Vec<Transferred>> {
    let mut by_magnitude: BTreeMap<(LinkId, u32), Vec<&Measured>> = BTreeMap::new();
    for each in operations {
        let counts = each.op.is_p2p() && each.is_alone && !each.is_warmup && each.entries.len() == 2;
        if counts && let (Some(from), Some(to), Some(bytes @ 1..)) = (each.sender(), each.receiver(), each.bytes) {
            let id = LinkId { kind: LinkKind::Transfer, from, to, channel: None };
            by_magnitude.entry((id, bytes.ilog2())).or_default().push(each);
        }
    }
    let mut links: BTreeMap<LinkId, Vec<Transferred>> = BTreeMap::new();
    for ((id, _), transfers) in by_magnitude {
        let latencies = Latencies::new(&transfers, rules);
        if !latencies.is_precise() {
            continue;
        }
        for transfer in latencies.counted {
            if let (Some(bytes), Some(nanos)) = (transfer.bytes, transfer.latency) {
                links.entry(id).or_default().push(Transferred { bytes, nanos });
            }
        }
    }
    links
}

/// The median cost of each class that enough links have.
fn usual_costs(links: &[Link], rules: &Rules) -> BTreeMap<TransferClass, i64> {
    let mut costs: BTreeMap<TransferClass, Vec<i64>> = BTreeMap::new();
    for traffic in links.iter().flat_map(|link| &link.traffic) {
        costs.entry(traffic.class).or_default().push(traffic.median_cost);
    }
    costs.retain(|_, all| all.len() >= rules.link_peers);
    costs.into_iter().filter_map(|(class, all)| Some((class, median(all)?))).collect()
}

pub fn compare<'a>(
    job: &Job,
    operations: &'a [Measured<'a>],
    slowness: &Slowness,
    waits: &Waits,
    rules: &Rules,
) -> Links {
    let sends = of_transfers(operations, rules);
    let between_ranks = job.in_kernels.links.iter().chain(&sends).filter(|(id, _)| id.from != id.to);
    let links: Vec<Link> = between_ranks.map(|(&id, transfers)| Link::new(job, id, transfers)).collect();
    let usual_costs = usual_costs(&links, rules);
    let late_ranks = slowness.blamed(job);
    let has_finding = |from: Rank, to: Rank| {
        let route = Route::Link(from.min(to), from.max(to));
        slowness.findings.iter().any(|slow| matches!(&slow.problem, Problem::SlowRoute(slow) if slow.route == route))
    };

    let mut rows = Vec::new();
    let mut slow: BTreeMap<(Rank, Rank), SlowChannels> = BTreeMap::new();
    for link in &links {
        let LinkId { kind, from, to, channel } = link.id;
        let comparison = link.compare(&usual_costs);
        // The replay has judged whole transfers.
        if kind == LinkKind::Transfer {
            rows.push(link.row(&comparison, has_finding(from, to) && comparison.nanos > comparison.usual_nanos));
            continue;
        }
        // What a proxy sends to a rank that is late waits for that rank.
        let is_explained = kind == LinkKind::Network && late_ranks.contains(&to);
        let is_slow = !is_explained && link.is_slow(job, &comparison, rules);
        // A slow stage makes the copies and transfers behind it slow too, and following the waits tells which it is.
        if waits.has_finding_among(from, to) {
            rows.push(link.row(&comparison, is_slow && waits.blames_link(from, to, channel)));
            continue;
        }
        rows.push(link.row(&comparison, is_slow));
        if is_slow {
            let sum = slow.entry((from, to)).or_insert(SlowChannels { from, to, ..SlowChannels::default() });
            sum.channels.extend(channel);
            sum.bytes += link.bytes() as f64;
            sum.nanos += comparison.nanos;
            sum.usual_nanos += comparison.usual_nanos;
        }
    }
    Links { rows, slow: slow.into_values().collect() }
}
