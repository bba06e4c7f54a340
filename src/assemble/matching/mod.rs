//! Finds the entries that are one operation on different ranks.

mod by_order;
mod pairing;

use crate::model::{Entry, Instance, LocalTime};
use rayon::prelude::*;
use std::cmp::Ordering;
use std::sync::Arc;

/// One operation of a series.
struct Matched {
    seq: u64,
    /// Indices among the entries of the series.
    members: Vec<usize>,
}

/// Returns the operations in order of series and `seq`, and puts the entries in that order too.
pub fn match_entries(entries: &mut [Entry<LocalTime>]) -> Vec<Instance> {
    entries.par_sort_unstable_by(compare);
    let of_each_series: Vec<Vec<Instance>> =
        entries.par_chunk_by_mut(|a, b| compare_series(a, b).is_eq()).map(match_series).collect();
    let mut instances = Vec::with_capacity(of_each_series.iter().map(Vec::len).sum());
    let mut next_entry = 0;
    for instance in of_each_series.into_iter().flatten() {
        let entries = next_entry..next_entry + instance.entries.len();
        next_entry = entries.end;
        instances.push(Instance { entries, ..instance });
    }
    instances
}

fn compare_series(a: &Entry<LocalTime>, b: &Entry<LocalTime>) -> Ordering {
    if Arc::ptr_eq(&a.kind, &b.kind) { Ordering::Equal } else { a.series.cmp(&b.series) }
}

fn compare(a: &Entry<LocalTime>, b: &Entry<LocalTime>) -> Ordering {
    compare_series(a, b)
        .then(a.seq.cmp(&b.seq))
        .then(a.rank.cmp(&b.rank))
        .then_with(|| a.sends().cmp(&b.sends()))
        .then_with(|| a.gpu.cmp(&b.gpu))
        .then_with(|| a.call.cmp(&b.call))
}

/// Puts each operation's entries side by side. The instances' ranges count from the start of the series.
fn match_series(entries: &mut [Entry<LocalTime>]) -> Vec<Instance> {
    let is_numbered = entries.iter().all(|entry| entry.seq.is_some());
    let operations = if is_numbered { by_number(entries) } else { numbered_from_zero(by_order::match_ranks(entries)) };
    let mut instances = Vec::with_capacity(operations.len());
    let mut order = Vec::with_capacity(entries.len());
    for Matched { seq, mut members } in operations {
        members.sort_by_key(|&index| entries[index].rank);
        instances.push(Instance { series: entries[0].series, seq, entries: order.len()..order.len() + members.len() });
        order.extend(members);
    }
    if !order.is_sorted() {
        let reordered = Vec::from_iter(order.into_iter().map(|index| entries[index].clone()));
        entries.clone_from_slice(&reordered);
    }
    instances
}

fn numbered_from_zero(operations: Vec<Vec<usize>>) -> Vec<Matched> {
    operations.into_iter().zip(0..).map(|(members, seq)| Matched { seq, members }).collect()
}

/// PyTorch gives one number to all the kernels of a coalesced call. So each rank's nth entry with a number belongs to
/// the nth operation with that number. A rank that sends to itself is in one operation twice.
fn by_number(entries: &[Entry<LocalTime>]) -> Vec<Matched> {
    let mut operations: Vec<Matched> = Vec::new();
    let mut index = 0;
    for with_number in entries.chunk_by(|a, b| a.seq == b.seq) {
        let first = operations.len();
        for of_rank in with_number.chunk_by(|a, b| a.rank == b.rank && a.sends() == b.sends()) {
            for (place, entry) in (first..).zip(of_rank) {
                if place == operations.len() {
                    operations.push(Matched { seq: entry.seq.unwrap_or(0), members: Vec::new() });
                }
                operations[place].members.push(index);
                index += 1;
            }
        }
    }
    operations
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CommIndex, Interval, Kind, Rank, Series, op};

    const MS: i64 = 1_000_000;

    /// An all-reduce of a millisecond.
    fn entry(rank: u32, seq: Option<u64>, start: i64, bytes: u64) -> Entry<LocalTime> {
        let kind = Kind { op: op::ALL_REDUCE, bytes: Some(bytes), ..Kind::default() };
        let gpu = Some(Interval::new(LocalTime(start), LocalTime(start + MS)));
        Entry { gpu, ..Entry::new(Rank(rank), seq, kind) }
    }

    /// For each operation, its entries as `rank:bytes`.
    fn matched(mut entries: Vec<Entry<LocalTime>>) -> Vec<String> {
        let instances = match_entries(&mut entries);
        let word = |entry: &Entry<LocalTime>| format!("{}:{}", entry.rank, entry.bytes.unwrap());
        let words = |instance: Instance| Vec::from_iter(entries[instance.entries].iter().map(word)).join(" ");
        instances.into_iter().map(words).collect()
    }

    #[test]
    fn numbered_entries_match_by_number_whatever_their_times() {
        let entries = vec![entry(1, Some(8), 0, 2), entry(0, Some(7), 5 * MS, 1), entry(0, Some(8), 90 * MS, 2)];
        assert_eq!(matched(entries), ["0:1", "0:2 1:2"]);
    }

    #[test]
    fn the_kernels_of_a_coalesced_call_match_in_order() {
        let of_rank = |rank| [entry(rank, Some(3), 2 * MS, 20), entry(rank, Some(3), 0, 10)];
        assert_eq!(matched([of_rank(0), of_rank(1)].concat()), ["0:10 1:10", "0:20 1:20"]);
    }

    #[test]
    fn communicators_are_matched_apart() {
        let mut other = entry(1, Some(0), 0, 2);
        Arc::make_mut(&mut other.kind).series = Series { comm: CommIndex(1), ..Series::default() };
        assert_eq!(matched(vec![other, entry(0, Some(0), 0, 1)]), ["0:1", "1:2"]);
    }

    #[test]
    fn unnumbered_entries_match_across_a_gap_and_a_clock_that_is_an_hour_off() {
        let starts = [0, 7 * MS, 9 * MS, 20 * MS, 23 * MS];
        let mut entries = Vec::from_iter(starts.map(|start| entry(0, None, start, 4)));
        let without_second = starts.into_iter().filter(|&start| start != 7 * MS);
        entries.extend(without_second.map(|start| entry(1, None, start + 3_600_000 * MS, 4)));
        assert_eq!(matched(entries), ["0:4 1:4", "0:4", "0:4 1:4", "0:4 1:4", "0:4 1:4"]);
    }
}
