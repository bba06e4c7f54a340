//! Pairs two lists of operations that have no numbers, and whose clocks may be any distance apart.

use crate::model::{Entry, LocalTime, Nanos, op};
use std::ops::Range;

/// Two ranks' times of one operation overlap, but for the rounding of their clocks.
const TOLERANCE: Nanos = 20_000;
/// The offset between two ranks' clocks is looked for among so many of their first operations, and of their last.
const CANDIDATES: usize = 6;
/// Each pair moves the offset by this fraction of what it suggests. That follows a drift, and not the noise.
const DRIFT_DIVISOR: Nanos = 4;
/// With fewer operations, one jump in the offset says too little to be taken for a stepped clock.
const LEAST_FOR_STEP: usize = 5;

/// An entry with its times on the GPU, or else those of its call.
#[derive(Clone, Copy)]
pub struct Timed<'a> {
    entry: &'a Entry<LocalTime>,
    pub start: LocalTime,
    pub end: LocalTime,
}

impl<'a> Timed<'a> {
    pub fn new(entry: &'a Entry<LocalTime>) -> Timed<'a> {
        let interval = entry.gpu.or(entry.call).unwrap_or_default();
        Timed { entry, start: interval.start, end: interval.end }
    }

    pub fn shifted(self, offset: Nanos) -> Timed<'a> {
        Timed { start: self.start + offset, end: self.end + offset, ..self }
    }

    fn waits_for_all(&self) -> bool {
        op::waits_for_all(self.entry.op)
    }

    /// DeepEP may run the sending half of one of these as a kernel of its own, which waits for nobody.
    fn exchanges_tokens(&self) -> bool {
        matches!(self.entry.op, op::DISPATCH | op::COMBINE)
    }

    fn is_like(&self, other: &Timed) -> bool {
        let same_op = self.entry.op == other.entry.op || (self.entry.op.is_p2p() && other.entry.op.is_p2p());
        let same_size = self.entry.bytes.zip(other.entry.bytes).is_none_or(|(own, other)| own == other);
        same_op && (same_size || !op::has_one_size(self.entry.op))
    }

    /// How far apart their ends are, if the two may be one operation.
    fn distance(&self, other: &Timed) -> Option<Nanos> {
        let overlap = self.start.max(other.start) <= self.end.min(other.end) + TOLERANCE;
        (overlap && self.is_like(other)).then(|| (self.end - other.end).abs())
    }
}

/// The places of one operation in the two lists.
#[derive(Clone, Copy, Default)]
pub struct Places {
    pub left: usize,
    pub right: usize,
}

/// The operations that overlap under one offset between the clocks.
#[derive(Default)]
struct Overlaps {
    pairs: Vec<Places>,
    /// How far their ends are apart, in all.
    distance: Nanos,
    trusts_clocks: bool,
}

/// `offset` is what the right list's clock must add to read as the left's.
fn overlaps(left: &[Timed], right: &[Timed], mut offset: Nanos) -> Overlaps {
    let mut found = Overlaps { trusts_clocks: offset == 0, ..Overlaps::default() };
    let mut at = Places::default();
    while let (Some(own), Some(other)) = (left.get(at.left), right.get(at.right)) {
        let other = other.shifted(offset);
        let is_beaten = |distance: &Nanos| {
            let with_next_left = left.get(at.left + 1).and_then(|next| next.distance(&other));
            let with_next_right = right.get(at.right + 1).and_then(|next| own.distance(&next.shifted(offset)));
            [with_next_left, with_next_right].into_iter().flatten().any(|rival| rival < *distance)
        };
        if let Some(distance) = own.distance(&other).filter(|distance| !is_beaten(distance)) {
            found.pairs.push(at);
            found.distance = found.distance.saturating_add(distance);
            if own.waits_for_all() {
                offset += (own.end - other.end) / DRIFT_DIVISOR;
            }
            at = Places { left: at.left + 1, right: at.right + 1 };
        } else if own.end < other.end {
            at.left += 1;
        } else {
            at.right += 1;
        }
    }
    found
}

/// The indices of the first few and the last few.
fn near_ends(length: usize) -> impl Iterator<Item = usize> {
    (0..length).filter(move |&index| index < CANDIDATES || index + CANDIDATES >= length)
}

/// The pairs that overlap under the offset that gives the most of them.
fn best_overlaps(left: &[Timed], right: &[Timed]) -> Vec<Places> {
    let mut offsets = vec![0];
    for own in near_ends(left.len()) {
        for other in near_ends(right.len()) {
            let at_same_end = (own < CANDIDATES) == (other < CANDIDATES);
            if at_same_end && left[own].is_like(&right[other]) {
                offsets.push(left[own].end - right[other].end);
            }
        }
    }
    // In a job with a steady rhythm several offsets pair as many. Then the clocks are taken at their word.
    let tried = offsets.into_iter().map(|offset| overlaps(left, right, offset));
    tried.max_by_key(|found| (found.pairs.len(), found.trusts_clocks, -found.distance)).unwrap_or_default().pairs
}

/// Whether two lists of the same operations part at one point, and by the same amount from there on.
fn has_one_clock_step(left: &[Timed], right: &[Timed]) -> bool {
    let offset = |index: usize| left[index].end - right[index].end;
    let jumps = (1..left.len()).filter(|&index| {
        let duration = (left[index].end - left[index].start).max(right[index].end - right[index].start);
        (offset(index) - offset(index - 1)).abs() > duration / 2 + TOLERANCE
    });
    left.len() >= LEAST_FOR_STEP && jumps.count() == 1
}

/// The indices of the operations that need not overlap on two ranks.
fn loose(list: &[Timed], range: Range<usize>) -> Vec<usize> {
    range.filter(|&index| !list[index].waits_for_all() || list[index].exchanges_tokens()).collect()
}

/// Between two anchors, the operations that need not overlap are paired in order, if both lists have the same ones.
fn fill_between(left: &[Timed], right: &[Timed], anchors: Vec<Places>) -> Vec<Places> {
    let end = Places { left: left.len(), right: right.len() };
    let mut pairs = Vec::new();
    let mut from = Places::default();
    for anchor in anchors.into_iter().chain([end]) {
        let own = loose(left, from.left..anchor.left);
        let other = loose(right, from.right..anchor.right);
        let between = own.iter().zip(&other).map(|(&left, &right)| Places { left, right });
        if own.len() == other.len() && between.clone().all(|pair| left[pair.left].is_like(&right[pair.right])) {
            pairs.extend(between);
        }
        pairs.push(anchor);
        from = Places { left: anchor.left + 1, right: anchor.right + 1 };
    }
    // The last anchor was the end of the lists.
    pairs.pop();
    pairs
}

/// Both lists are in order of time, and so are the pairs. Neither clock need be right.
pub fn pair_up(left: &[Timed], right: &[Timed]) -> Vec<Places> {
    let in_order = || (0..left.len()).map(|index| Places { left: index, right: index }).collect();
    let are_alike = left.len() == right.len() && left.iter().zip(right).all(|(own, other)| own.is_like(other));
    // A host runs ahead of its GPU, so two ranks' calls of one operation need not overlap.
    let has_only_calls = left.iter().chain(right).all(|timed| timed.entry.gpu.is_none());
    // Ends that scatter would pass for a drift, so clocks that pair everything as they are get no search.
    let agree = |(own, other): (&Timed, &Timed)| !own.waits_for_all() || own.distance(other).is_some();
    if are_alike && (has_only_calls || left.iter().zip(right).all(agree)) {
        return in_order();
    }
    let anchors = best_overlaps(left, right);
    if are_alike && anchors.len() + 1 < left.len() && has_one_clock_step(left, right) {
        return in_order();
    }
    fill_between(left, right, anchors)
}
