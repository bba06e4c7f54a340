//! Finds the ranks that have lost their GPU: their peers have completed an operation that is still pending for them.

use super::chains::{Foremost, WaitIndex};
use super::search::{Wait, WaitLength};
use crate::model::{Rank, op};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Each such rank, with the wait that shows it. `explained` says whether a wait has another cause.
pub fn lost(waits: &[Wait], foremost: &Foremost, explained: impl Fn(WaitIndex) -> bool) -> BTreeMap<Rank, WaitIndex> {
    let mut lost = BTreeMap::new();
    let mut first_signs: FxHashMap<Rank, WaitIndex> = FxHashMap::default();
    for (index, wait) in waits.iter().enumerate() {
        if wait.overtaken_by == 0 || wait.length != WaitLength::Hang || explained(index) {
            continue;
        }
        let is_proof = is_proof(wait, index, foremost);
        // A launch with several operations is pending as long as any of them is.
        for entry in wait.waiters.iter().filter(|entry| !entry.shared) {
            if is_proof {
                lost.insert(entry.rank, index);
            } else if op::waits_for_all(entry.op) {
                // A rank that has run two operations to its peers' satisfaction is not waiting in the first.
                let first = *first_signs.entry(entry.rank).or_insert(index);
                if first != index {
                    lost.entry(entry.rank).or_insert(first);
                }
            }
        }
    }
    lost
}

/// A rank that fails in the middle of an operation leaves some healthy peers in it too. So one operation proves
/// nothing if a member is absent or held up earlier, or if most members are still in it.
fn is_proof(wait: &Wait, index: WaitIndex, foremost: &Foremost) -> bool {
    wait.hang.absent.is_empty()
        && wait.hang.waiting.len() <= wait.overtaken_by
        && wait.hang.waiting.iter().all(|&rank| foremost.has(rank, index))
}
