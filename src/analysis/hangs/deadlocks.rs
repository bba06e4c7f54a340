//! Decides which ranks have closed a circle of waits.

use super::chains::{Foremost, WaitIndex, awaited};
use super::found::Cause;
use super::history::calls_of;
use super::patterns;
use super::search::Wait;
use crate::model::{Entry, Job, Rank};
use std::collections::BTreeMap;

/// A rank that has skipped a call may get through so many more before it has to wait.
const MOST_CALLS_ASTRAY: usize = 8;

/// A rank at fault in a circle.
pub struct Closer {
    pub rank: Rank,
    pub cause: Cause,
    /// A wait of its circle that is for it.
    pub wait: WaitIndex,
}

pub fn at_fault(job: &Job, circles: &[Vec<WaitIndex>], waits: &[Wait], foremost: &Foremost) -> Vec<Closer> {
    let calls = calls_of(job, circles.iter().flatten().flat_map(|&index| awaited(&waits[index])));
    let mut closers = Vec::new();
    for circle in circles {
        let all = awaited_in(circle.iter().copied(), waits);
        let mut off_pattern = all.clone();
        off_pattern.retain(|&rank, _| leaves_its_pattern(rank, &calls[&rank], waits, foremost));
        // If most ranks leave their pattern, the job has entered a new phase.
        let goes_by_pattern = !off_pattern.is_empty() && 2 * off_pattern.len() <= all.len();
        let suspects = if goes_by_pattern { off_pattern } else { fewest(circle, waits) };
        let is_clear = goes_by_pattern || is_outnumbered(&suspects, waits, foremost);
        for (rank, wait) in suspects {
            let cause = if is_clear { cause(rank, &waits[wait]) } else { Cause::InCircle };
            closers.push(Closer { rank, cause, wait });
        }
    }
    closers
}

/// A rank that has made the call which the others wait in has only made it too late.
fn cause(rank: Rank, wait: &Wait) -> Cause {
    let is_queued = wait.queued.binary_search_by_key(&rank, |entry| entry.rank).is_ok();
    if is_queued || wait.hang.waiting.contains(&rank) { Cause::OtherOrder } else { Cause::SkippedCall }
}

fn awaited_in(indices: impl Iterator<Item = WaitIndex>, waits: &[Wait]) -> BTreeMap<Rank, WaitIndex> {
    let mut ranks = BTreeMap::new();
    for index in indices {
        for rank in awaited(&waits[index]) {
            ranks.entry(rank).or_insert(index);
        }
    }
    ranks
}

fn awaited_count(wait: &Wait) -> usize {
    wait.hang.missing.len() + wait.hang.behind.len()
}

/// The ranks of the waits that are for the fewest ranks.
fn fewest(circle: &[WaitIndex], waits: &[Wait]) -> BTreeMap<Rank, WaitIndex> {
    let least = circle.iter().map(|&index| awaited_count(&waits[index])).min();
    awaited_in(circle.iter().copied().filter(|&index| Some(awaited_count(&waits[index])) == least), waits)
}

/// Whether each of these ranks waits in an operation that most members have not come to.
fn is_outnumbered(ranks: &BTreeMap<Rank, WaitIndex>, waits: &[Wait], foremost: &Foremost) -> bool {
    let has_few = |wait: &Wait| wait.hang.waiting.len() - wait.hang.behind.len() < awaited_count(wait);
    ranks.keys().all(|&rank| foremost.of(rank).any(|index| has_few(&waits[index])))
}

/// Whether the call that a rank waits in, or one shortly before it, is not the one that its earlier calls predict.
fn leaves_its_pattern(rank: Rank, calls: &[&Entry], waits: &[Wait], foremost: &Foremost) -> bool {
    let waited_in = Vec::from_iter(foremost.of(rank).map(|index| waits[index].operation));
    let Some(last) = calls.iter().position(|entry| waited_in.iter().any(|operation| operation.is(entry))) else {
        return false;
    };
    let recent = &calls[last.saturating_sub(patterns::MOST_HISTORY)..=last];
    let kinds = Vec::from_iter(recent.iter().map(|entry| (entry.series, entry.op)));
    let mut places = (0..kinds.len()).rev().take(MOST_CALLS_ASTRAY);
    places.any(|place| patterns::next(&kinds[..place]).is_some_and(|due| due != kinds[place]))
}
