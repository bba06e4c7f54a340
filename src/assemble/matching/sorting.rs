//! Sorts entries by series, number and rank, in place.
//!
//! A job may have a gigabyte of entries, and a sort by comparison would move each of them some twenty times. So each is
//! first moved straight to the bucket of its series and number, and a bucket is small enough to be sorted in the cache.

use crate::model::{Entry, LocalTime, Series};
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::ops::Range;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
struct BucketKey {
    series: Series,
    seq: Option<u64>,
}

struct Buckets {
    /// For each entry, the index of its bucket.
    of_entry: Vec<usize>,
    /// For each bucket, where its entries belong.
    places: Vec<Range<usize>>,
    /// The buckets' indices, in order of their keys.
    order: Vec<usize>,
}

impl Buckets {
    fn of(entries: &[Entry<LocalTime>]) -> Buckets {
        let mut indices = FxHashMap::default();
        let mut keys = Vec::new();
        let mut sizes = Vec::new();
        let mut of_entry = Vec::with_capacity(entries.len());
        for entry in entries {
            let key = BucketKey { series: entry.series, seq: entry.seq };
            let bucket = *indices.entry(key).or_insert_with(|| {
                keys.push(key);
                sizes.push(0);
                keys.len() - 1
            });
            sizes[bucket] += 1;
            of_entry.push(bucket);
        }
        let mut order = Vec::from_iter(0..keys.len());
        order.sort_by_key(|&bucket| keys[bucket]);
        let mut places = vec![0..0; keys.len()];
        let mut start = 0;
        for &bucket in &order {
            places[bucket] = start..start + sizes[bucket];
            start += sizes[bucket];
        }
        Buckets { of_entry, places, order }
    }

    /// Every swap puts one entry into its bucket for good. The entry that comes in its place is left for the next pass,
    /// so that no swap waits for the memory that the one before it reads.
    fn fill(&mut self, entries: &mut [Entry<LocalTime>]) {
        let mut unfilled_places = self.places.clone();
        let mut unfilled_buckets = self.order.clone();
        while !unfilled_buckets.is_empty() {
            for &bucket in &unfilled_buckets {
                for from in unfilled_places[bucket].clone() {
                    let to = unfilled_places[self.of_entry[from]].next().expect("a bucket has a place for each entry");
                    entries.swap(from, to);
                    self.of_entry.swap(from, to);
                }
            }
            unfilled_buckets.retain(|&bucket| !unfilled_places[bucket].is_empty());
        }
    }
}

pub fn sort(mut entries: &mut [Entry<LocalTime>]) {
    let mut buckets = Buckets::of(entries);
    buckets.fill(entries);
    let sizes = buckets.order.iter().map(|&bucket| buckets.places[bucket].len());
    let filled = Vec::from_iter(sizes.filter_map(|size| entries.split_off_mut(..size)));
    filled.into_par_iter().for_each(sort_bucket);
}

fn sort_bucket(entries: &mut [Entry<LocalTime>]) {
    // This sorts the keys alone, and then moves each entry once.
    entries.sort_by_cached_key(|entry| entry.rank);
    for of_rank in entries.chunk_by_mut(|a, b| a.rank == b.rank) {
        of_rank.sort_by_key(|entry| (entry.sends(), entry.gpu, entry.call));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CommIndex, Interval, Kind, Rank};

    #[test]
    fn entries_come_out_as_a_plain_sort_would_give_them() {
        let entry = |index: u32| {
            let series = Series { comm: CommIndex(index as usize * 7 % 3), ..Series::default() };
            let seq = (index * 5 % 11).checked_sub(1).map(u64::from);
            let start = LocalTime(i64::from(index * 37 % 1000));
            let gpu = Some(Interval::new(start, start));
            Entry { gpu, ..Entry::new(Rank(index * 3 % 7), seq, Kind { series, ..Kind::default() }) }
        };
        let key = |entry: &Entry<LocalTime>| (entry.series, entry.seq, entry.rank, entry.gpu);
        let mut entries = Vec::from_iter((0..1000).map(entry));
        let mut expected = Vec::from_iter(entries.iter().map(key));
        expected.sort();
        sort(&mut entries);
        assert_eq!(Vec::from_iter(entries.iter().map(key)), expected);
    }
}
