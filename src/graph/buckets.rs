//! Finds the steps of plain data parallelism whose buckets of gradients are all alike. The sequence of operations can't tell
//! them from steps, but the forward pass makes the gap before a step's first bucket much longer than the others.

use super::blockers::reduces_gradients;
use super::node::RankGraph;
use super::periods::is_even;
use crate::model::{Job, Nanos};
use rustc_hash::FxHashMap;

/// A gap is the shortest of so many ranks', so that a late rank doesn't count.
const SAMPLED_RANKS: usize = 8;
/// The gap before a step's first bucket is at least so many times the usual one.
const LEAST_RATIO: Nanos = 2;
/// Steps may be long and short by turns. A long gap that is rare is more likely a checkpoint or an evaluation.
const LEAST_BUCKETS: usize = 3;
const MOST_BUCKETS: usize = 16;
/// So many of the longest gaps may be start-up's, a checkpoint's or a lost event's.
const OUTLIERS: usize = 4;

/// `occurrences` are the first rank's nodes that seem to end steps. None if they really do.
pub fn last_of_each_step(job: &Job, ranks: &[RankGraph], occurrences: &[usize]) -> Option<Vec<usize>> {
    let reference = &ranks[0];
    let is_nearly_all = 4 * occurrences.len() > 3 * reference.nodes.len();
    if !is_nearly_all || !reduces_gradients(reference.entry(occurrences[0], job)) {
        return None;
    }
    let gaps_by_place = shortest_gaps(ranks);
    let gap_before = |node: usize| gaps_by_place[&reference.nodes[node].place];
    // A small collective for logging may stand between two steps.
    let gaps =
        Vec::from_iter(occurrences.windows(2).map(|pair| (pair[0] + 1..=pair[1]).map(gap_before).sum::<Nanos>()));
    let mut sorted = gaps.clone();
    sorted.sort_unstable();
    let usual = sorted[sorted.len() * 2 / 5];
    let long = *sorted.iter().rev().nth(OUTLIERS)?;
    if long <= LEAST_RATIO * usual {
        return None;
    }
    let before_long = (0..gaps.len()).filter(|&index| gaps[index] > Nanos::midpoint(usual, long));
    let ends = Vec::from_iter(before_long.chain([gaps.len()]));
    let is_frequent = ends.len() * MOST_BUCKETS >= occurrences.len();
    let are_apart = 2 * ends.windows(2).filter(|pair| pair[1] - pair[0] < LEAST_BUCKETS).count() < ends.len() - 1;
    (is_frequent && are_apart && is_even(&ends, occurrences.len()))
        .then(|| ends.iter().map(|&index| occurrences[index]).collect())
}

/// For each place, the time from the end of the previous operation to the start of its own.
fn shortest_gaps(ranks: &[RankGraph]) -> FxHashMap<u32, Nanos> {
    let mut gaps: FxHashMap<u32, Nanos> = FxHashMap::default();
    for rank in ranks.iter().step_by(ranks.len().div_ceil(SAMPLED_RANKS)) {
        for pair in rank.nodes.windows(2) {
            let gap = (pair[1].start - pair[0].end).max(0);
            gaps.entry(pair[1].place).and_modify(|shortest| *shortest = gap.min(*shortest)).or_insert(gap);
        }
    }
    gaps
}
