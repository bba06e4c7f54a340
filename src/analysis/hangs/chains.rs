//! Who waits for whom, across communicators. A rank is held up by its foremost waits, and a wait by the members that
//! have not come or are held up before it.

use super::circles;
use super::history::called_at;
use super::search::{Wait, WaitLength};
use crate::model::{Entry, Job, Rank, State, Time};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::{BTreeMap, BTreeSet};

/// A place in the job's list of waits.
pub type WaitIndex = usize;

/// The waits that each rank is really in. Its later calls are only queued behind those.
pub struct Foremost(FxHashMap<Rank, BTreeSet<WaitIndex>>);

impl Foremost {
    pub fn new(job: &Job, waits: &[Wait]) -> Foremost {
        let mut earliest: FxHashMap<Rank, Option<Time>> = FxHashMap::default();
        for entry in waits.iter().flat_map(|wait| wait.waiters.iter().chain(&wait.queued)) {
            let known = earliest.entry(entry.rank).or_insert(called_at(entry));
            *known = called_at(entry).min(*known);
        }
        let mut foremost: FxHashMap<Rank, BTreeSet<WaitIndex>> = FxHashMap::default();
        for (index, wait) in waits.iter().enumerate() {
            for entry in &wait.waiters {
                if is_under_way(job, entry) || called_at(entry) == earliest[&entry.rank] {
                    foremost.entry(entry.rank).or_default().insert(index);
                }
            }
        }
        Foremost(foremost)
    }

    pub fn of(&self, rank: Rank) -> impl Iterator<Item = WaitIndex> {
        self.0.get(&rank).into_iter().flatten().copied()
    }

    pub fn has(&self, rank: Rank, wait: WaitIndex) -> bool {
        self.0.get(&rank).is_some_and(|own| own.contains(&wait))
    }

    pub fn is_waiting(&self, rank: Rank) -> bool {
        self.0.contains_key(&rank)
    }

    /// For a rank whose waits only seem to be.
    pub fn forget(&mut self, rank: Rank) {
        self.0.remove(&rank);
    }
}

/// Whether the input shows that its kernel runs, or that the host is inside its call.
fn is_under_way(job: &Job, entry: &Entry) -> bool {
    entry.has_started || (job.comm(entry.series.comm).shows.lifetimes && entry.state != State::Called)
}

/// The ranks that a wait is for.
pub fn awaited<'a>(wait: &'a Wait) -> impl Iterator<Item = Rank> + 'a {
    wait.hang.missing.union(&wait.hang.behind).copied()
}

/// All that the hangs lead to.
pub struct Chains {
    /// Each rank that is waited for, with a wait for it: one in which some rank really is, and a collective, if
    /// there is such a one.
    pub ranks: BTreeMap<Rank, WaitIndex>,
    pub waits: Vec<WaitIndex>,
}

impl Chains {
    pub fn follow(waits: &[Wait], foremost: &Foremost) -> Chains {
        let mut hangs = Vec::from_iter((0..waits.len()).filter(|&index| waits[index].length == WaitLength::Hang));
        hangs.sort_by_key(|&index| (!is_foremost(&waits[index]), waits[index].operation.op.is_p2p()));
        let mut is_known = FxHashSet::from_iter(hangs.iter().copied());
        let mut chains = Chains { ranks: BTreeMap::new(), waits: hangs };
        let mut next = 0;
        while let Some(&index) = chains.waits.get(next) {
            next += 1;
            for rank in awaited(&waits[index]) {
                if let std::collections::btree_map::Entry::Vacant(place) = chains.ranks.entry(rank) {
                    place.insert(index);
                    chains.waits.extend(foremost.of(rank).filter(|&own| is_known.insert(own)));
                }
            }
        }
        chains
    }

    /// The circles of ranks that wait for each other and for nobody else, each as its waits.
    pub fn circles(&self, waits: &[Wait], foremost: &Foremost) -> Vec<Vec<WaitIndex>> {
        // The graph's nodes are the waits, and after them the ranks.
        let nodes: FxHashMap<Rank, usize> = self.ranks.keys().copied().zip(waits.len()..).collect();
        let mut edges = vec![Vec::new(); waits.len()];
        for &index in &self.waits {
            edges[index] = awaited(&waits[index]).map(|rank| nodes[&rank]).collect();
        }
        for &rank in self.ranks.keys() {
            // A transfer that both ends have come to may be over, and pending only as a part of its batch.
            let own = foremost.of(rank).filter(|&index| !edges[index].is_empty()).collect();
            edges.push(own);
        }
        let mut circles = circles::closed(&edges);
        for circle in &mut circles {
            circle.retain(|&node| node < waits.len());
            circle.sort_unstable();
        }
        circles
    }
}

/// Whether some rank is really in it.
pub fn is_foremost(wait: &Wait) -> bool {
    wait.hang.behind.len() < wait.hang.waiting.len()
}
