//! Who waits for whom to arrive at an operation. It needs no detail from inside the kernels.

use crate::graph::{Graph, NodeId, Standing, Timing};
use crate::model::Rank;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::Serialize;

/// A plot has no room for more rows or columns.
const MOST_SIDE: usize = 32;

#[derive(Serialize)]
pub struct ArrivalWaits {
    /// The ranks that were waited for. Of a large job, only those with the longest waits.
    awaited: Vec<Rank>,
    rows: Vec<Waiters>,
}

/// Neighbouring ranks that share a row.
#[derive(Serialize)]
struct Waiters {
    first: Rank,
    last: Rank,
    /// For each awaited rank, the longest time that one of them waited for it in the mean step.
    waits: Vec<f64>,
}

impl ArrivalWaits {
    /// `judged` are indices into the graph's steps, in order.
    pub fn new(graph: &Graph, judged: &[usize]) -> Option<ArrivalWaits> {
        if graph.ranks.len() < 2 || judged.is_empty() {
            return None;
        }
        let add = |mut sums: Vec<f64>, rank: usize| {
            for (awaited, nanos) in waits_of(graph, rank, judged) {
                sums[awaited] += nanos;
            }
            sums
        };
        let all = Vec::from_iter(0..graph.ranks.len());
        let bands = Vec::from_iter(all.chunks(all.len().div_ceil(MOST_SIDE)));
        let of_bands: Vec<Vec<f64>> =
            bands.par_iter().map(|band| band.iter().copied().fold(vec![0.0; all.len()], add)).collect();
        let mut awaited = all.clone();
        let total = |&rank: &usize| of_bands.iter().map(|sums| sums[rank]).sum();
        if super::keep_largest(&mut awaited, MOST_SIDE, total) > 0 && awaited.iter().any(|rank| total(rank) > 0.0) {
            awaited.retain(|rank| total(rank) > 0.0);
        }

        let row_of = |band: &&[usize]| {
            let mut waits = vec![0.0; awaited.len()];
            for own in band.iter().map(|&rank| waits_of(graph, rank, judged)) {
                for (longest, rank) in waits.iter_mut().zip(&awaited) {
                    let nanos = own.get(rank).copied().unwrap_or(0.0) / judged.len() as f64;
                    *longest = (nanos.round() / 1e3).max(*longest);
                }
            }
            Waiters { first: graph.ranks[band[0]].rank, last: graph.ranks[band[band.len() - 1]].rank, waits }
        };
        let rows = bands.par_iter().map(row_of).collect();
        Some(ArrivalWaits { awaited: awaited.iter().map(|&rank| graph.ranks[rank].rank).collect(), rows })
    }
}

/// A rank's waits in nanoseconds, by the rank that came last. A polled wait counts as the least that it may have been.
fn waits_of(graph: &Graph, rank: usize, judged: &[usize]) -> FxHashMap<usize, f64> {
    let mut waits: FxHashMap<usize, f64> = FxHashMap::default();
    for (index, node) in (0..).zip(&graph.ranks[rank].nodes).filter(|(_, node)| node.standing != Standing::Opaque) {
        let error = if node.timing == Timing::Polled { graph.poll_error as f32 } else { 0.0 };
        let is_judged = |step: u32| judged.binary_search(&(step as usize)).is_ok();
        if node.wait() > error && graph.place_of(node).step.is_some_and(is_judged) {
            let awaited = graph.last_to_arrive(NodeId { rank: rank as u32, node: index }).rank as usize;
            *waits.entry(awaited).or_default() += f64::from(node.wait() - error);
        }
    }
    waits.remove(&rank);
    waits
}
