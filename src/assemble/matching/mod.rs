//! Finds the entries that are one operation on different ranks.

mod by_order;
mod pairing;
mod sorting;

use crate::model::{Entry, Instance, LocalTime};
use rayon::prelude::*;

/// One operation of a series, whose entries are side by side.
struct Matched {
    seq: u64,
    size: usize,
}

/// Returns the operations in order of series and `seq`, and puts the entries in that order too.
pub fn match_entries(entries: &mut [Entry<LocalTime>]) -> Vec<Instance> {
    sorting::sort(entries);
    let of_each_series: Vec<Vec<Matched>> = split_into_series(entries).into_par_iter().map(match_series).collect();
    let mut instances = Vec::with_capacity(of_each_series.iter().map(Vec::len).sum());
    let mut start = 0;
    for Matched { seq, size } in of_each_series.into_iter().flatten() {
        instances.push(Instance { series: entries[start].series, seq, entries: start..start + size });
        start += size;
    }
    instances
}

fn split_into_series(mut entries: &mut [Entry<LocalTime>]) -> Vec<&mut [Entry<LocalTime>]> {
    let mut all = Vec::new();
    while let Some(first) = entries.first() {
        let size = entries.partition_point(|entry| entry.series == first.series);
        all.extend(entries.split_off_mut(..size));
    }
    all
}

/// Puts each operation's entries side by side.
fn match_series(entries: &mut [Entry<LocalTime>]) -> Vec<Matched> {
    // Entries without a number are sorted first.
    if entries[0].seq.is_none() {
        let operations = by_order::match_ranks(entries);
        let sizes = arrange(entries, operations);
        return sizes.into_iter().zip(0..).map(|(size, seq)| Matched { seq, size }).collect();
    }
    let mut operations = Vec::new();
    for with_number in entries.chunk_by_mut(|a, b| a.seq == b.seq) {
        let seq = with_number[0].seq.unwrap_or(0);
        let has_each_rank_once = with_number.is_sorted_by(|a, b| a.rank < b.rank);
        if has_each_rank_once {
            operations.push(Matched { seq, size: with_number.len() });
        } else {
            let coalesced = nth_of_each_rank(with_number);
            let sizes = arrange(with_number, coalesced);
            operations.extend(sizes.into_iter().map(|size| Matched { seq, size }));
        }
    }
    operations
}

/// `operations` has the indices of each operation's entries. Puts the entries in that order, and then in order of rank.
/// Returns how many each operation has.
fn arrange(entries: &mut [Entry<LocalTime>], operations: Vec<Vec<usize>>) -> Vec<usize> {
    let sizes = operations.iter().map(Vec::len).collect();
    let mut arranged = Vec::with_capacity(entries.len());
    for mut members in operations {
        members.sort_by_key(|&index| entries[index].rank);
        arranged.extend(members.into_iter().map(|index| entries[index].clone()));
    }
    entries.swap_with_slice(&mut arranged);
    sizes
}

/// PyTorch gives one number to all the kernels of a coalesced call. So each rank's nth entry with a number belongs to
/// the nth operation with that number. A rank that sends to itself is in one operation twice.
fn nth_of_each_rank(with_number: &[Entry<LocalTime>]) -> Vec<Vec<usize>> {
    let mut operations: Vec<Vec<usize>> = Vec::new();
    let mut index = 0;
    for of_rank in with_number.chunk_by(|a, b| a.rank == b.rank && a.sends() == b.sends()) {
        operations.resize_with(operations.len().max(of_rank.len()), Vec::new);
        for members in &mut operations[..of_rank.len()] {
            members.push(index);
            index += 1;
        }
    }
    operations
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CommIndex, Interval, Kind, Rank, Series, op};
    use std::sync::Arc;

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
