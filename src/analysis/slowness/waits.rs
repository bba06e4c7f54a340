//! The table of the ranks that others waited for.

use super::durations::{self, Delays};
use crate::analysis::figures::micros;
use crate::analysis::operations::Measured;
use crate::analysis::table::table;
use crate::graph::{Graph, Length, NodeId, RankGraph, Standing, Timing};
use crate::model::{Job, Nanos, Rank};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// A wait is followed back through so many nodes of a rank, and through so many ranks.
const SEARCHED_NODES: usize = 256;
const MOST_HOPS: usize = 32;

table! {
    /// Each row is a rank that other ranks waited for. Ranks that have a finding come first, and then those that caused
    /// the most waiting.
    #[table(key = "stragglers", title = "Ranks that others waited for")]
    pub struct StragglerRow {
        /// The rank.
        pub rank: Rank,
        /// The rank's host.
        pub host: Option<String>,
        /// The rank's GPU.
        pub device: Option<String>,
        /// The number of collectives in which this rank started last. Some rank is always last, so this alone shows no
        /// fault.
        pub times_last: u64,
        /// The total time that other ranks waited because of this rank. A wait for a rank that was itself delayed is
        /// charged to the rank where the delay began.
        pub caused_wait_us: f64,
        /// How much longer this rank's own work took in total than its median peer's. A delay is counted once, however
        /// many communicators it affects.
        pub own_delay_us: f64,
        /// Whether a finding names this rank.
        pub blamed: bool,
    }
}

pub fn rows(job: &Job, graph: &Graph, operations: &[Measured], blamed: &BTreeSet<Rank>) -> Vec<StragglerRow> {
    let mut times_last: FxHashMap<Rank, u64> = FxHashMap::default();
    let collectives = operations.iter().filter(|operation| !operation.op.is_p2p() && !operation.is_warmup);
    for arrivals in collectives.filter_map(Measured::known_arrivals) {
        *times_last.entry(arrivals.last_rank).or_default() += 1;
    }
    let mut delays = if graph.ranks.is_empty() { durations::delays(job, operations) } else { BTreeMap::new() };
    for (own, caused) in graph.ranks.iter().zip(caused_waits(job, graph)) {
        delays.insert(own.rank, Delays { own: own_delay(graph, own), caused });
    }
    let mut rows = Vec::new();
    for (&rank, data) in &job.ranks {
        let delays = delays.get(&rank).copied().unwrap_or_default();
        let row = StragglerRow {
            rank,
            host: data.info.host.clone(),
            device: data.info.device.clone(),
            times_last: times_last.get(&rank).copied().unwrap_or(0),
            caused_wait_us: micros(delays.caused),
            own_delay_us: micros(delays.own),
            blamed: blamed.contains(&rank),
        };
        if row.blamed || row.times_last > 0 || row.caused_wait_us > 0.0 {
            rows.push(row);
        }
    }
    rows.sort_by_key(|row| Reverse((row.blamed, row.caused_wait_us.to_bits(), row.times_last)));
    rows
}

fn own_delay(graph: &Graph, rank: &RankGraph) -> Nanos {
    rank.nodes.iter().map(|node| f64::from(graph.excess(node))).sum::<f64>().max(0.0) as Nanos
}

/// For each of the graph's ranks. A polled wait counts as the least that it may have been.
fn caused_waits(job: &Job, graph: &Graph) -> Vec<Nanos> {
    let mut waits: FxHashMap<NodeId, Nanos> = FxHashMap::default();
    for (rank, own) in (0..).zip(&graph.ranks) {
        for (index, node) in (0..).zip(&own.nodes).filter(|(_, node)| node.standing != Standing::Opaque) {
            let error = if node.timing == Timing::Polled { graph.poll_error } else { 0 };
            let wait = node.wait() as Nanos - error;
            if wait > 0 {
                let sum = waits.entry(graph.last_to_arrive(NodeId { rank, node: index })).or_default();
                *sum = sum.saturating_add(wait);
            }
        }
    }
    let roots: Vec<_> = waits.into_par_iter().map(|(last, wait)| (root(job, graph, last), wait)).collect();
    let mut caused: Vec<Nanos> = vec![0; graph.ranks.len()];
    for (rank, wait) in roots {
        caused[rank] = caused[rank].saturating_add(wait);
    }
    caused
}

/// The rank at the root of a node's lateness.
fn root(job: &Job, graph: &Graph, mut late: NodeId) -> usize {
    for _ in 0..MOST_HOPS {
        match held_up_at(job, graph, late) {
            Some(waited) => late = graph.last_to_arrive(waited),
            None => break,
        }
    }
    late.rank as usize
}

/// The node at which a rank waited longest since its previous operation with the same peers, if its waits were longer
/// than its own delay.
fn held_up_at(job: &Job, graph: &Graph, late: NodeId) -> Option<NodeId> {
    let rank = &graph.ranks[late.rank as usize];
    let last = late.node as usize;
    let series = rank.entry(last, job).series;
    let is_other = |&node: &usize| !rank.nodes[node].is_operation() || rank.entry(node, job).series != series;
    let since = Vec::from_iter((0..last).rev().take(SEARCHED_NODES).take_while(is_other));
    let own: Length = since.iter().chain([&last]).map(|&node| graph.excess(&rank.nodes[node])).sum();
    let waited: Length = since.iter().map(|&node| rank.nodes[node].wait()).sum();
    let longest = since.into_iter().max_by(|&a, &b| rank.nodes[a].wait().total_cmp(&rank.nodes[b].wait()))?;
    (waited > own.max(0.0)).then_some(NodeId { rank: late.rank, node: longest as u32 })
}
