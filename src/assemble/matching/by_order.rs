//! Matches a series whose entries have no numbers, rank after rank, by their order, times and sizes.

use super::pairing::{Timed, pair_up};
use crate::model::{Entry, LocalTime, Rank};
use std::cmp::Reverse;
use std::collections::BTreeMap;

/// An operation that some ranks are known to have.
struct Known<'a> {
    /// As the first of those ranks has it, on the clock of the rank that the others are matched to.
    timed: Timed<'a>,
    members: Vec<usize>,
}

/// Returns the indices of each operation's entries, with the operations in order of time.
pub fn match_ranks(entries: &[Entry<LocalTime>]) -> Vec<Vec<usize>> {
    let mut by_rank: BTreeMap<Rank, Vec<usize>> = BTreeMap::new();
    for (index, entry) in entries.iter().enumerate() {
        by_rank.entry(entry.rank).or_default().push(index);
    }
    let mut ranks = Vec::from_iter(by_rank.into_values());
    // The rank that has the most leaves the fewest to be placed by guess.
    ranks.sort_by_key(|indices| Reverse(indices.len()));
    let mut operations = Vec::new();
    for mut indices in ranks {
        indices.sort_by_key(|&index| Timed::new(&entries[index]).start);
        add_rank(&mut operations, entries, &indices);
    }
    operations.into_iter().map(|known| known.members).collect()
}

/// `indices` are those of one rank's entries, in order of time.
fn add_rank<'a>(operations: &mut Vec<Known<'a>>, entries: &'a [Entry<LocalTime>], indices: &[usize]) {
    let known = Vec::from_iter(operations.iter().map(|known| known.timed));
    let own = Vec::from_iter(indices.iter().map(|&index| Timed::new(&entries[index])));
    let mut pairs = pair_up(&known, &own).into_iter().peekable();
    // An operation that only this rank has is placed by the clocks' offset at the last one that it shared.
    let mut offset = pairs.peek().map_or(0, |pair| known[pair.left].end - own[pair.right].end);
    for (position, &index) in indices.iter().enumerate() {
        match pairs.next_if(|pair| pair.right == position) {
            Some(pair) => {
                operations[pair.left].members.push(index);
                offset = known[pair.left].end - own[position].end;
            }
            None => operations.push(Known { timed: own[position].shifted(offset), members: vec![index] }),
        }
    }
    if operations.len() > known.len() {
        operations.sort_by_key(|known| known.timed.start);
    }
}
