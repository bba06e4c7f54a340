//! When the host made another stream wait for each operation, where the input has that.

use super::node::RankGraph;
use crate::model::{Job, StreamId, Time};
use rustc_hash::FxHashMap;

/// For each node, the time after which all that the host launches runs after that node. It is empty for a rank without
/// waits between streams. All nodes must be operations.
pub fn awaited_from(job: &Job, rank: &RankGraph) -> Vec<Option<Time>> {
    let waits = &job.ranks[&rank.rank].stream_waits;
    if waits.is_empty() {
        return Vec::new();
    }
    let mut calls: FxHashMap<StreamId, Vec<(Time, usize)>> = FxHashMap::default();
    for node in 0..rank.nodes.len() {
        if let (Some(stream), Some(called)) = (rank.entry(node, job).stream, rank.called(node, job)) {
            calls.entry(stream).or_default().push((called, node));
        }
    }
    calls.values_mut().for_each(|calls| calls.sort_unstable());
    let mut awaited: Vec<Option<Time>> = vec![None; rank.nodes.len()];
    for wait in waits {
        let Some(calls) = calls.get(&wait.awaited) else { continue };
        if let Some(&(_, node)) = calls[..calls.partition_point(|&(called, _)| called <= wait.recorded)].last() {
            awaited[node] = Some(awaited[node].map_or(wait.requested, |earlier| earlier.min(wait.requested)));
        }
    }
    awaited
}
