//! A change to a job's durations, for a replay to try.

use super::node::{Length, Node, NodeId, RankGraph, Standing};
use super::places::Place;
use rustc_hash::{FxHashMap, FxHashSet};

/// Whose work a rank does at each place.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Level {
    #[default]
    Own,
    /// That of a healthy peer.
    Usual,
    /// That of the median peer.
    Median,
    /// An even share of all peers' work.
    Mean,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RankChange {
    pub level: Level,
    /// These multiply the two parts of its work.
    pub compute_factor: f32,
    pub host_factor: f32,
}

impl Default for RankChange {
    fn default() -> RankChange {
        RankChange { level: Level::Own, compute_factor: 1.0, host_factor: 1.0 }
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    /// For each of the graph's ranks.
    pub ranks: Vec<RankChange>,
    /// Ranks that do the median peer's work in single steps. Both are indices into the graph's lists.
    pub rank_steps: FxHashSet<(u32, u32)>,
    /// For each meeting, what its transfer is multiplied by. It is empty if none changes.
    pub transfer_factors: Vec<f32>,
    /// Nanoseconds that are added to the work of single nodes.
    pub added_work: FxHashMap<NodeId, Length>,
}

impl Change {
    /// One that changes nothing.
    pub fn new(ranks: usize) -> Change {
        Change {
            ranks: vec![RankChange::default(); ranks],
            rank_steps: FxHashSet::default(),
            transfer_factors: Vec::new(),
            added_work: FxHashMap::default(),
        }
    }

    /// Makes the other change too. Where both set a rank's level, the earlier one holds.
    pub fn add(&mut self, other: &Change) {
        for (own, other) in self.ranks.iter_mut().zip(&other.ranks) {
            own.level = if own.level == Level::Own { other.level } else { own.level };
            own.compute_factor *= other.compute_factor;
            own.host_factor *= other.host_factor;
        }
        self.rank_steps.extend(&other.rank_steps);
        self.transfer_factors.resize(self.transfer_factors.len().max(other.transfer_factors.len()), 1.0);
        for (own, other) in self.transfer_factors.iter_mut().zip(&other.transfer_factors) {
            *own *= other;
        }
        for (&node, nanos) in &other.added_work {
            *self.added_work.entry(node).or_default() += nanos;
        }
    }

    #[inline]
    pub fn work(&self, id: NodeId, node: &Node, places: &[Place]) -> Length {
        let change = self.ranks[id.rank as usize];
        if node.standing == Standing::Opaque || change == RankChange::default() && self.changes_only_ranks() {
            return node.work;
        }
        let place = &places[node.place as usize];
        let is_fixed_here = place.step.is_some_and(|step| self.rank_steps.contains(&(id.rank, step)));
        let work = match change.level {
            _ if node.standing != Standing::Comparable => node.work,
            Level::Usual => node.share * place.usual,
            _ if is_fixed_here => node.share * place.median,
            Level::Own => node.work,
            Level::Median => node.share * place.median,
            Level::Mean => node.share * place.mean,
        };
        let host = if node.work > 0.0 { work * node.host / node.work } else { 0.0 };
        let added = self.added_work.get(&id).copied().unwrap_or(0.0);
        ((work - host) * change.compute_factor + host * change.host_factor + added).max(node.work.min(0.0))
    }

    fn changes_only_ranks(&self) -> bool {
        self.rank_steps.is_empty() && self.added_work.is_empty()
    }

    /// A launch of several operations lasts as long as the one that is changed most.
    #[inline]
    pub fn transfer(&self, rank: &RankGraph, node: usize) -> Length {
        let transfer = rank.nodes[node].transfer;
        if self.transfer_factors.is_empty() {
            return transfer;
        }
        let factors = rank.attendances_of(node).iter().map(|each| self.transfer_factors[each.instance as usize]);
        transfer * factors.max_by(|a, b| (a - 1.0).abs().total_cmp(&(b - 1.0).abs())).unwrap_or(1.0)
    }
}
