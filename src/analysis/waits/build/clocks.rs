//! How far an operation's ranks' times can be compared.
//!
//! The job's clocks are bounded by whole operations, so their error may be as long as the operation itself. Its network
//! transfers bound them better: none ends before it was posted, so the shortest round trip between two hosts bounds
//! their offset. Within that bound, a transfer is taken to end at about the same time for its sender and its receiver.

use crate::analysis::figures::median;
use crate::analysis::waits::events::Shifts;
use crate::analysis::waits::sites::Link;
use crate::model::{DetailedOperation, Job, Nanos, NetworkStep, Rank, TrackContent};
use std::collections::{BTreeMap, BTreeSet};

#[derive(Default)]
pub struct Clocks {
    /// The most that the times of two neighbouring ranks may differ by. None if nothing bounds that.
    pub error: Option<Nanos>,
    /// Only if the transfers bound the clocks. Then no effect comes before its cause, however large the error.
    pub shifts: Option<Shifts>,
}

/// The transfers from one clock's ranks to another's.
struct Hop {
    from: usize,
    to: usize,
    /// From a send's posting to its receive's end, on the job's clocks.
    shortest: Nanos,
    /// From the send's end to the receive's.
    lag: Nanos,
}

fn two_largest(errors: impl Iterator<Item = Nanos>) -> Nanos {
    let mut errors = Vec::from_iter(errors);
    errors.sort_unstable();
    errors.iter().rev().take(2).sum()
}

pub fn of(job: &Job, operation: &DetailedOperation, ranks: &BTreeSet<Rank>) -> Clocks {
    let mut numbers: BTreeMap<&str, usize> = BTreeMap::new();
    let mut clock_of = BTreeMap::new();
    for &rank in ranks {
        let Some(name) = job.ranks[&rank].info.clock.as_deref() else { return Clocks::default() };
        let next = numbers.len();
        clock_of.insert(rank, *numbers.entry(name).or_insert(next));
    }
    let of_gpus = two_largest(ranks.iter().map(|rank| job.ranks[rank].info.gpu_error));
    if numbers.len() < 2 {
        return Clocks { error: Some(of_gpus), shifts: None };
    }
    let of_ranks: Option<Vec<Nanos>> = ranks.iter().map(|rank| job.ranks[rank].clock_error).collect();
    let of_job = Clocks { error: of_ranks.map(|errors| two_largest(errors.into_iter())), shifts: None };
    let hops = hops(job, operation, &clock_of);
    let Some(round_trip) = longest_round_trip(&hops, numbers.len()) else { return of_job };
    if of_job.error.is_some_and(|error| error <= round_trip + of_gpus) && hops.iter().all(|hop| hop.shortest >= 0) {
        return Clocks { shifts: Some(Shifts::default()), ..of_job };
    }
    let Some(offsets) = relax(&hops, estimate(&hops, numbers.len()), |hop| (hop.to, hop.from)) else { return of_job };
    let shift_of = |clock: usize| offsets[clock].unwrap_or(0) - offsets[0].unwrap_or(0);
    let shifts = Shifts(clock_of.into_iter().map(|(rank, clock)| (rank, shift_of(clock))).collect());
    Clocks { error: Some(round_trip + of_gpus), shifts: Some(shifts) }
}

#[derive(Default)]
struct BothEnds<'a> {
    sends: Vec<&'a NetworkStep>,
    receives: Vec<&'a NetworkStep>,
}

fn hops(job: &Job, operation: &DetailedOperation, clock_of: &BTreeMap<Rank, usize>) -> Vec<Hop> {
    let mut connections: BTreeMap<(Link, Option<u32>), BothEnds> = BTreeMap::new();
    for track in operation.tracks.iter().filter(|track| track.cut.is_none()) {
        let TrackContent::Network(transfers) = &track.content else { continue };
        let Some(peer) = transfers.peer.global() else { continue };
        let link =
            if transfers.sends { Link { from: track.rank, to: peer } } else { Link { from: peer, to: track.rank } };
        let ends = connections.entry((link, track.channel)).or_default();
        if transfers.sends { &mut ends.sends } else { &mut ends.receives }.extend(&transfers.steps);
    }
    let mut hops = Vec::new();
    for ((link, _), BothEnds { sends, receives }) in connections {
        let (Some(&from), Some(&to)) = (clock_of.get(&link.from), clock_of.get(&link.to)) else { continue };
        let sender = &job.ranks[&link.from].correction;
        let receiver = &job.ranks[&link.to].correction;
        let pairs = sends.iter().zip(&receives);
        let shortest = pairs.clone().map(|(send, receive)| receiver.time(receive.end) - sender.time(send.posted)).min();
        let lag = median(pairs.map(|(send, receive)| receiver.time(receive.end) - sender.time(send.end)));
        if let Some((shortest, lag)) = shortest.zip(lag).filter(|_| from != to && sends.len() == receives.len()) {
            hops.push(Hop { from, to, shortest, lag });
        }
    }
    hops
}

/// Lowers the values until none is more than a hop's `shortest` above the one before it. `ends` gives a hop's clock
/// before and its clock after. None if the hops contradict each other.
fn relax(
    hops: &[Hop],
    mut values: Vec<Option<Nanos>>,
    ends: impl Fn(&Hop) -> (usize, usize),
) -> Option<Vec<Option<Nanos>>> {
    for _ in 0..=values.len() {
        let mut has_changed = false;
        // Hops mostly come in the order of a ring, so one pass in each direction settles them.
        for hop in hops.iter().chain(hops.iter().rev()) {
            let (before, after) = ends(hop);
            let Some(most) = values[before].map(|value| value.saturating_add(hop.shortest)) else { continue };
            if values[after].is_none_or(|value| value > most) {
                values[after] = Some(most);
                has_changed = true;
            }
        }
        if !has_changed {
            return Some(values);
        }
    }
    None
}

/// From the first clock to another and back. None unless all can be reached both ways.
fn longest_round_trip(hops: &[Hop], clocks: usize) -> Option<Nanos> {
    let from_first = Vec::from_iter((0..clocks).map(|clock| (clock == 0).then_some(0)));
    let there = relax(hops, from_first.clone(), |hop| (hop.from, hop.to))?;
    let back = relax(hops, from_first, |hop| (hop.to, hop.from))?;
    there.into_iter().zip(back).try_fold(0, |longest, (there, back)| Some(there?.saturating_add(back?).max(longest)))
}

/// What each clock must add for all hops to have the same lag. A host sends on as many hops as it receives on, so the
/// offsets cancel in the mean lag.
fn estimate(hops: &[Hop], clocks: usize) -> Vec<Option<Nanos>> {
    let usual_lag = (hops.iter().map(|hop| hop.lag as f64).sum::<f64>() / hops.len() as f64) as Nanos;
    let mut leaving = vec![Vec::new(); clocks];
    for hop in hops {
        leaving[hop.from].push(hop);
    }
    let mut offsets = vec![None; clocks];
    offsets[0] = Some(0);
    let mut reached = vec![(0, 0)];
    while let Some((clock, offset)) = reached.pop() {
        for hop in &leaving[clock] {
            if offsets[hop.to].is_none() {
                reached.push((hop.to, *offsets[hop.to].insert(offset + usual_lag - hop.lag)));
            }
        }
    }
    offsets
}
