//! Finds the entries that are one operation on different ranks.

use super::job::{Entry, Job, Series, Source, State, has_one_size, rank_list, waits_for_all};
use rayon::prelude::*;
use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Two ranks' times of one operation overlap, but for the rounding of their clocks.
const TOLERANCE_NANOS: i64 = 20_000;
/// The offset between two ranks' clocks is looked for among so many of their first operations, and of their last.
const CANDIDATES: usize = 6;

/// One operation, across ranks.
pub struct Instance {
    pub series: Series,
    pub seq: u64,
    /// Indices of the job's entries, in order of rank.
    pub entries: Vec<usize>,
}

fn is_alike(a: &Entry, b: &Entry) -> bool {
    let sizes_agree = !has_one_size(a.op) || a.bytes.zip(b.bytes).is_none_or(|(a, b)| a == b);
    (a.op == b.op || (a.op.is_p2p() && b.op.is_p2p())) && sizes_agree
}

/// An entry with its times on the clock of the rank that the others are matched to.
#[derive(Clone, Copy)]
struct Timed<'a> {
    entry: &'a Entry,
    start: i64,
    end: i64,
}

/// The pairs of indices that overlap, if `b`'s clock is `offset` behind, and how far their ends are apart in all.
fn overlapping(a: &[Timed], b: &[Timed], mut offset: i64) -> (Vec<(usize, usize)>, i64) {
    let (mut pairs, mut apart, mut i, mut j) = (Vec::new(), 0i64, 0, 0);
    while let (Some(x), Some(y)) = (a.get(i), b.get(j)) {
        let distance = |x: &Timed, y: &Timed| (x.end - y.end - offset).abs();
        let fits = |x: &Timed, y: &Timed| {
            is_alike(x.entry, y.entry) && x.start.max(y.start + offset) <= x.end.min(y.end + offset) + TOLERANCE_NANOS
        };
        let is_better = |other_x, other_y| fits(other_x, other_y) && distance(other_x, other_y) < distance(x, y);
        if fits(x, y)
            && !a.get(i + 1).is_some_and(|next| is_better(next, y))
            && !b.get(j + 1).is_some_and(|next| is_better(x, next))
        {
            pairs.push((i, j));
            apart = apart.saturating_add(distance(x, y));
            // This follows a drift.
            offset += if waits_for_all(x.entry.op) { (x.end - y.end - offset) / 4 } else { 0 };
            (i, j) = (i + 1, j + 1);
        } else if x.end < y.end + offset {
            i += 1;
        } else {
            j += 1;
        }
    }
    (pairs, apart)
}

/// The pairs of indices that are one operation. Neither clock need be right.
fn pair_up(a: &[Timed], b: &[Timed]) -> Vec<(usize, usize)> {
    let ends = |length: usize| (0..length).filter(move |&index| index < CANDIDATES || index + CANDIDATES >= length);
    let near = ends(a.len())
        .flat_map(|i| ends(b.len()).map(move |j| (i, j)))
        .filter(|&(i, j)| (i < CANDIDATES) == (j < CANDIDATES) && is_alike(a[i].entry, b[j].entry));
    let is_whole = a.len() == b.len() && a.iter().zip(b).all(|(x, y)| is_alike(x.entry, y.entry));
    let in_order = || (0..a.len()).map(|index| (index, index)).collect();
    if is_whole && !a.iter().any(|x| waits_for_all(x.entry.op)) {
        return in_order();
    }
    // In a job with a steady rhythm several offsets pair as many. Then the clocks are taken at their word.
    let tried = [0]
        .into_iter()
        .chain(near.map(|(i, j)| a[i].end - b[j].end))
        .map(|offset| (offset == 0, overlapping(a, b, offset)));
    let (_, (anchors, _)) =
        tried.max_by_key(|(is_zero, (pairs, apart))| (pairs.len(), *is_zero, -apart)).unwrap_or_default();
    // A clock that was stepped parts the two from there on, and by the same amount.
    let steps =
        a.iter().zip(b).map(|(x, y)| (x.end - y.end, (x.end - x.start).max(y.end - y.start))).collect::<Vec<_>>();
    let jumps = steps.windows(2).filter(|pair| (pair[1].0 - pair[0].0).abs() > pair[1].1 / 2 + TOLERANCE_NANOS).count();
    if is_whole && jumps == 1 && a.len() > 4 && anchors.len() + 1 < a.len() {
        return in_order();
    }
    // Between those, what need not overlap goes by order, if both have the same.
    let (mut pairs, mut from) = (Vec::new(), (0, 0));
    for (i, j) in anchors.into_iter().chain([(a.len(), b.len())]) {
        let loose = |all: &[Timed], from, to| {
            (from..to).filter(|&index: &usize| !waits_for_all(all[index].entry.op)).collect::<Vec<_>>()
        };
        let (left, right) = (loose(a, from.0, i), loose(b, from.1, j));
        if left.len() == right.len() && left.iter().zip(&right).all(|(&i, &j)| is_alike(a[i].entry, b[j].entry)) {
            pairs.extend(left.into_iter().zip(right));
        }
        pairs.push((i, j));
        from = (i + 1, j + 1);
    }
    pairs.pop();
    pairs
}

/// `lists` has each rank's entries. Returns those of each operation, in order.
fn by_order(entries: &[Entry], mut lists: Vec<Vec<usize>>) -> Vec<Vec<usize>> {
    let timed = |index: usize, shift: i64| {
        let (start, end) = entries[index].gpu.or(entries[index].call).unwrap_or_default();
        Timed { entry: &entries[index], start: start + shift, end: end + shift }
    };
    lists.iter_mut().for_each(|list| list.sort_by_key(|&index| timed(index, 0).start));
    lists.sort_by_key(|list| std::cmp::Reverse(list.len()));
    let mut merged: Vec<(Timed, Vec<usize>)> = Vec::new();
    for list in lists {
        let (known, own): (Vec<_>, Vec<_>) =
            (merged.iter().map(|(timed, _)| *timed).collect(), list.iter().map(|&index| timed(index, 0)).collect());
        let pairs = pair_up(&known, &own);
        let mut shift = pairs.first().map_or(0, |&(i, j)| known[i].end - own[j].end);
        let (mut pairs, mut new) = (pairs.into_iter().peekable(), Vec::new());
        for (position, index) in list.into_iter().enumerate() {
            match pairs.next_if(|&(_, j)| j == position) {
                Some((i, j)) => {
                    merged[i].1.push(index);
                    shift = known[i].end - own[j].end;
                }
                None => new.push((timed(index, shift), vec![index])),
            }
        }
        if !new.is_empty() {
            merged.extend(new);
            merged.sort_by_key(|(timed, _)| timed.start);
        }
    }
    merged.into_iter().map(|(_, members)| members).collect()
}

/// In order of series and `seq`. It sorts the entries so too, and then by rank and time.
pub fn instances(job: &mut Job) -> Vec<Instance> {
    // The analyses then read each instance's from one place.
    job.entries.par_sort_unstable_by(|a, b| {
        let series = if Arc::ptr_eq(&a.kind, &b.kind) { Ordering::Equal } else { a.series.cmp(&b.series) };
        let rest = |entry: &Entry| (entry.sends(), entry.gpu, entry.call);
        series.then((a.seq, a.rank).cmp(&(b.seq, b.rank))).then_with(|| rest(a).cmp(&rest(b)))
    });
    let (entries, mut instances, mut next) = (&job.entries, Vec::new(), 0);
    for same in entries.chunk_by(|a, b| a.series == b.series) {
        let (series, indices) = (same[0].series, Vec::from_iter(next..next + same.len()));
        next += same.len();
        let numbered: Vec<(u64, Vec<usize>)> = if indices.iter().all(|&index| entries[index].seq.is_some()) {
            let mut numbered = Vec::new();
            for same in indices.chunk_by(|&a, &b| entries[a].seq == entries[b].seq) {
                // PyTorch gives one number to all the kernels of a coalesced call.
                let of_ranks = || {
                    same.chunk_by(|&a, &b| {
                        (entries[a].rank, entries[a].sends()) == (entries[b].rank, entries[b].sends())
                    })
                };
                for nth in 0..of_ranks().map(<[usize]>::len).max().unwrap_or(0) {
                    numbered.push((
                        entries[same[0]].seq.unwrap_or(0),
                        of_ranks().filter_map(|own| own.get(nth).copied()).collect(),
                    ));
                }
            }
            numbered
        } else {
            let mut lists: BTreeMap<u32, Vec<usize>> = BTreeMap::new();
            indices.into_iter().for_each(|index| lists.entry(entries[index].rank).or_default().push(index));
            (0..).zip(by_order(entries, lists.into_values().collect())).collect()
        };
        for (seq, mut members) in numbered {
            members.sort_by_key(|&index| entries[index].rank);
            instances.push(Instance { series, seq, entries: members });
        }
    }
    instances
}

impl Instance {
    /// The ranks that take part in it, as far as they are known.
    pub fn members(&self, job: &Job) -> BTreeSet<u32> {
        let entries = self.entries.iter().map(|&index| &job.entries[index]);
        match self.series.pair {
            Some(_) => entries.flat_map(|entry| [Some(entry.rank), entry.peer]).flatten().collect(),
            None => job.comms[self.series.comm].members.clone(),
        }
    }
}

/// Warns of the operations and the ranks that are missing.
pub fn report_gaps(job: &mut Job, instances: &[Instance]) {
    let mut lacking: BTreeMap<u32, u64> = BTreeMap::new();
    for instance in instances {
        let comm = &job.comms[instance.series.comm];
        let expected = if instance.series.pair.is_some() { 2 } else { comm.members.len() };
        // What is still waiting for a rank is for the analysis of hangs. An Inspector logs only some operations.
        let has_ended = instance.entries.iter().any(|&index| job.entries[index].state == State::Done);
        if instance.entries.len() < expected
            && has_ended
            && !matches!(comm.source, Source::FlightRecorder | Source::Inspector)
        {
            let seen: BTreeSet<u32> = instance.entries.iter().map(|&index| job.entries[index].rank).collect();
            instance
                .members(job)
                .difference(&seen)
                .filter(|rank| job.ranks.contains_key(rank))
                .for_each(|&rank| *lacking.entry(rank).or_default() += 1);
        }
    }
    if !lacking.is_empty() {
        let (count, ranks) = (lacking.values().sum::<u64>(), rank_list(lacking.into_keys()));
        job.warn(format!("operations that other ranks have are missing from rank {ranks} ({count} in all). Nobody is blamed for those"));
    }
    let shortest = job
        .comms
        .iter()
        .filter_map(|comm| {
            Some((comm.size?.checked_sub(job.members_in_input(comm) as u32).filter(|&lack| lack > 0)?, comm))
        })
        .max_by_key(|(lack, _)| *lack);
    if let Some((lack, comm)) = shortest {
        let absent = rank_list(comm.members.iter().copied().filter(|rank| !job.ranks.contains_key(rank)));
        let which = if absent.is_empty() { absent } else { format!(" (rank {absent})") };
        job.warn(format!("{lack} of the {} ranks of communicator {} are missing from the input{which}, so skews and latencies are those of the others", comm.size.unwrap_or(0), comm.name));
    }
}
