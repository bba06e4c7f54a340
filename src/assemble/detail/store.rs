//! The sample of detailed operations that all sinks fill together.
//!
//! Operations stand in a pseudo-random order, and the sample is the longest run from the front that fits the budget. So
//! it has the same operations on all ranks, and is the same in whichever order the tracks come.

use crate::model::{
    BlockPhase, Detail, DetailedOperation, JoinKey, NetworkStep, Peer, Track, TrackContent, Turn, WaitTotal, Waiter,
};
use rustc_hash::FxBuildHasher;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};

/// This holds over a million spans. The analysis takes about three times as much again.
const BUDGET_BYTES: usize = 32 << 20;
/// What the map and the allocator add to a track.
const TRACK_OVERHEAD_BYTES: usize = 64;

/// Which operations to keep.
#[derive(Clone, Copy, PartialEq)]
pub enum DetailChoice {
    /// Of those that were recorded in detail.
    Sample,
    /// The collectives with this number, on any communicator, with or without detail.
    Numbered(u64),
}

/// An operation that doesn't fit whole loses its highest channels first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    priority: u64,
    key: JoinKey,
    channel: Option<u32>,
}

#[derive(Default)]
struct Kept {
    tracks: BTreeMap<Position, Vec<Track>>,
    bytes: usize,
    first_dropped: Option<Position>,
    lone_waits: BTreeMap<Waiter, WaitTotal>,
}

pub struct Store {
    pub choice: DetailChoice,
    budget: usize,
    /// That of `first_dropped`, for the sinks to read without the lock.
    last_priority: AtomicU64,
    kept: Mutex<Kept>,
}

fn priority(key: &JoinKey) -> u64 {
    // The finaliser of SplitMix64. Without it, the sample would have a period that the job's steps may share.
    let mut hash = FxBuildHasher.hash_one(key);
    hash = (hash ^ hash >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ hash >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    hash ^ hash >> 31
}

fn bytes_of(track: &Track) -> usize {
    let content = match &track.content {
        TrackContent::Whole { .. } | TrackContent::Channel => 0,
        TrackContent::Group(group) => group.turns.len() * size_of::<Turn>(),
        TrackContent::Network(transfers) => transfers.steps.len() * size_of::<NetworkStep>(),
        TrackContent::Block(phases) => {
            phases.iter().map(|phase| size_of::<BlockPhase>() + phase.peers.len() * size_of::<Peer>()).sum()
        }
    };
    size_of::<Track>() + TRACK_OVERHEAD_BYTES + content
}

/// Tells apart the tracks of one rank and channel that start together.
fn order_of(content: &TrackContent) -> impl Ord + use<> {
    match content {
        TrackContent::Whole { .. } => (0, 0, None),
        TrackContent::Channel => (1, 0, None),
        TrackContent::Group(group) => (2, group.number, None),
        TrackContent::Network(transfers) => (3, transfers.sends.into(), Some(transfers.peer)),
        TrackContent::Block(_) => (4, 0, None),
    }
}

impl Store {
    pub fn new(choice: DetailChoice) -> Store {
        Store { choice, budget: BUDGET_BYTES, last_priority: AtomicU64::new(u64::MAX), kept: Mutex::default() }
    }

    /// False if the operation's tracks would be dropped.
    pub fn may_keep(&self, key: &JoinKey) -> bool {
        match self.choice {
            DetailChoice::Sample => priority(key) <= self.last_priority.load(Ordering::Relaxed),
            DetailChoice::Numbered(seq) => key.seq == seq && key.counter.pair.is_none(),
        }
    }

    pub fn add(&self, tracks: impl Iterator<Item = (JoinKey, Track)>) {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        for (key, track) in tracks {
            let position = Position { priority: priority(&key), key, channel: track.channel };
            if kept.first_dropped.is_none_or(|dropped| position < dropped) {
                kept.bytes += bytes_of(&track);
                kept.tracks.entry(position).or_default().push(track);
            }
        }
        while kept.bytes > self.budget
            && let Some((position, dropped)) = kept.tracks.pop_last()
        {
            kept.bytes -= dropped.iter().map(bytes_of).sum::<usize>();
            kept.first_dropped = Some(position);
            self.last_priority.store(position.priority, Ordering::Relaxed);
        }
    }

    pub fn add_lone_waits(&self, waits: impl Iterator<Item = (Waiter, WaitTotal)>) {
        let mut kept = self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        for (waiter, more) in waits {
            let total = kept.lone_waits.entry(waiter).or_default();
            total.count += more.count;
            total.nanos = total.nanos.saturating_add(more.nanos);
        }
    }

    pub fn finish(self) -> Detail {
        let kept = self.kept.into_inner().unwrap_or_else(PoisonError::into_inner);
        let mut operations: Vec<DetailedOperation> = Vec::new();
        for (Position { key, .. }, mut tracks) in kept.tracks {
            tracks.sort_by_key(|track| (track.rank, track.interval, order_of(&track.content)));
            match operations.last_mut().filter(|last| last.key == key) {
                Some(operation) => operation.tracks.append(&mut tracks),
                None => operations.push(DetailedOperation { key, tracks }),
            }
        }
        if self.choice == DetailChoice::Sample {
            operations.retain(|operation| operation.tracks.iter().any(Track::has_phases));
        }
        // An operation that lacks channels is worth having only if there is no other.
        if let Some(dropped) = kept.first_dropped.filter(|_| operations.len() > 1) {
            operations.retain(|operation| operation.key != dropped.key);
        }
        operations.sort_by_key(|operation| operation.key);
        Detail { operations, is_thinned: kept.first_dropped.is_some(), lone_waits: kept.lone_waits }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{CommId, Counter, Interval, PhaseKind, Rank, op};

    fn track(seq: u64, rank: u32) -> (JoinKey, Track) {
        let interval = Interval::default();
        let phase = BlockPhase { name: "", kind: PhaseKind::Wait, interval, bytes: 0, peers: Box::default() };
        let content = TrackContent::Block(vec![phase]);
        let key = JoinKey { counter: Counter { comm: CommId(1), pair: None }, seq, replay: None };
        (key, Track { rank: Rank(rank), channel: Some(0), op: op::ALL_REDUCE, interval, cut: None, content })
    }

    fn sample(tracks: impl Iterator<Item = (JoinKey, Track)>) -> Vec<u64> {
        let store = Store { budget: 40 * bytes_of(&track(0, 0).1), ..Store::new(DetailChoice::Sample) };
        for track in tracks.filter(|(key, _)| store.may_keep(key)) {
            store.add([track].into_iter());
        }
        let detail = store.finish();
        assert!(detail.is_thinned && detail.operations.iter().all(|operation| operation.tracks.len() == 4));
        detail.operations.iter().map(|operation| operation.key.seq).collect()
    }

    #[test]
    fn the_sample_fits_has_all_ranks_and_is_the_same_in_any_order() {
        let by_rank = sample((0..4).flat_map(|rank| (0..1000).map(move |seq| track(seq, rank))));
        let backwards = sample((0..1000).rev().flat_map(|seq| (0..4).map(move |rank| track(seq, rank))));
        assert_eq!(by_rank.len(), 10);
        assert_eq!(by_rank, backwards);
    }
}
