//! Finds the ranks at the root of a job's hangs, and why each is there.

use super::chains::{Chains, Foremost, WaitIndex, is_foremost};
use super::deadlocks::{self, Closer};
use super::found::{Cause, Hang, Mismatch, Numbered};
use super::history::{Lives, WaitEnd};
use super::search::{Wait, WaitLength};
use super::{gpus, setup};
use crate::analysis::rules::Rules;
use crate::model::{CommChange, Job, Nanos, Rank};
use rustc_hash::FxHashMap;
use std::collections::{BTreeMap, BTreeSet};

pub struct Culprit {
    pub cause: Cause,
    /// A wait that it holds up. None for the making of a communicator.
    pub wait: Option<WaitIndex>,
    /// The operation that it is in.
    pub own_call: Option<Numbered>,
    pub outlived_by: Option<Nanos>,
    /// A place in the job's list of mismatches.
    pub mismatch: Option<usize>,
}

impl Culprit {
    fn new(cause: Cause, wait: Option<WaitIndex>) -> Culprit {
        Culprit { cause, wait, own_call: None, outlived_by: None, mismatch: None }
    }
}

pub struct Roots {
    pub culprits: BTreeMap<Rank, Culprit>,
    /// The making of a communicator, if that hangs.
    pub setup: Option<Hang>,
    /// The ranks whose pending operations their peers have completed, in a job in which nobody waits.
    pub in_flight: BTreeSet<Rank>,
}

/// What the search for roots goes by.
pub struct Inquiry<'a> {
    pub job: &'a Job,
    pub lives: &'a Lives<'a>,
    pub mismatches: &'a [Mismatch],
    /// It replaces the rules' times after which a wait is a hang.
    pub timeout: Option<Nanos>,
    pub rules: &'a Rules,
}

impl Inquiry<'_> {
    /// It also tells each wait who is behind in it, and lowers the length of those that turn out to be no hangs.
    pub fn roots(&self, waits: &mut [Wait]) -> Roots {
        let mut foremost = Foremost::new(self.job, waits);
        let mut roots = Roots { culprits: BTreeMap::new(), setup: None, in_flight: BTreeSet::new() };
        let is_explained = self.blame_insiders(waits, &foremost, &mut roots.culprits);
        let lost = gpus::lost(waits, &foremost, |index| is_explained[index]);
        for &rank in lost.keys() {
            foremost.forget(rank);
        }
        for (index, wait) in waits.iter_mut().enumerate() {
            wait.hang.behind = wait.hang.waiting.iter().copied().filter(|&rank| !foremost.has(rank, index)).collect();
        }
        blame_lost_gpus(&lost, waits, &mut roots);

        let chains = Chains::follow(waits, &foremost);
        self.blame_idle_ranks(&chains, waits, &foremost, &mut roots.culprits);
        roots.setup = self.judge_setup(&chains, waits, &foremost, &mut roots.culprits);
        if roots.culprits.is_empty() {
            roots.culprits = self.circles_or_silence(&chains, waits, &foremost);
        }
        roots
    }

    /// Blames the ranks that are in a hang themselves, and disagree with the others or have died. Returns for each wait
    /// whether that explains it.
    fn blame_insiders(
        &self,
        waits: &mut [Wait],
        foremost: &Foremost,
        culprits: &mut BTreeMap<Rank, Culprit>,
    ) -> Vec<bool> {
        let mut by_series: FxHashMap<_, Vec<usize>> = FxHashMap::default();
        for (place, mismatch) in self.mismatches.iter().enumerate() {
            by_series.entry(mismatch.operation.series).or_default().push(place);
        }
        let mut is_explained = vec![false; waits.len()];
        for (index, wait) in waits.iter_mut().enumerate().filter(|(_, wait)| wait.length == WaitLength::Hang) {
            let mut of_series = by_series.get(&wait.operation.series).into_iter().flatten().copied();
            let mismatch = of_series.rfind(|&place| explains(&self.mismatches[place], wait));
            wait.hang.follows_mismatch = mismatch.is_some();
            let found = match mismatch {
                // The hang of a call that is only queued has an earlier cause.
                Some(_) if !wait.hang.waiting.iter().any(|&rank| foremost.has(rank, index)) => Vec::new(),
                Some(place) => self.odd_ranks(place, index),
                None => self.died_in(wait, index),
            };
            is_explained[index] = mismatch.is_some() || !found.is_empty();
            if wait.is_connecting && !is_explained[index] {
                wait.length = WaitLength::Long;
            }
            for (rank, culprit) in found {
                culprits.entry(rank).or_insert(culprit);
            }
        }
        is_explained
    }

    fn odd_ranks(&self, place: usize, wait: WaitIndex) -> Vec<(Rank, Culprit)> {
        let mismatch = &self.mismatches[place];
        // Each rank of an all-to-all may have sizes of its own, so a wrong sum alone points at nobody.
        if mismatch.cause == Cause::UnequalTotals && !mismatch.has_norm {
            return Vec::new();
        }
        let own_call = Some(mismatch.operation);
        let culprit = || Culprit { own_call, mismatch: Some(place), ..Culprit::new(mismatch.cause, Some(wait)) };
        mismatch.odd_ranks.iter().map(|&rank| (rank, culprit())).collect()
    }

    /// The few ranks that ended inside an operation which all members had come to.
    fn died_in(&self, wait: &Wait, index: WaitIndex) -> Vec<(Rank, Culprit)> {
        let Some(end) = WaitEnd::of(self.job, &wait.hang).filter(|_| wait.hang.missing.is_empty()) else {
            return Vec::new();
        };
        let mut died = Vec::new();
        for &rank in wait.hang.waiting.iter().filter(|rank| !self.job.ranks[rank].info.aborted) {
            if let Some(culprit) = self.ended(rank, end, Some(index)) {
                died.push((rank, Culprit { own_call: Some(wait.operation), ..culprit }));
            }
        }
        if 100 * died.len() <= self.rules.died_first_percent * wait.hang.waiting.len() { died } else { Vec::new() }
    }

    /// None unless the rank's process ended well before the waiting ranks' did.
    fn ended(&self, rank: Rank, end: WaitEnd, wait: Option<WaitIndex>) -> Option<Culprit> {
        let outlived_by = Some(self.lives.outlived_by(rank, end)?);
        let cause = if self.job.ranks[&rank].info.exited { Cause::EndedEarly } else { Cause::Died };
        Some(Culprit { outlived_by, ..Culprit::new(cause, wait) })
    }

    /// Blames the ranks that others wait for, and that wait for nothing themselves.
    fn blame_idle_ranks(
        &self,
        chains: &Chains,
        waits: &[Wait],
        foremost: &Foremost,
        culprits: &mut BTreeMap<Rank, Culprit>,
    ) {
        let ends = Vec::from_iter(waits.iter().map(|wait| WaitEnd::of(self.job, &wait.hang)));
        let mut queued = FxHashMap::default();
        for (index, wait) in waits.iter().enumerate() {
            for entry in &wait.queued {
                queued.entry(entry.rank).or_insert(index);
            }
        }
        for (&rank, &index) in &chains.ranks {
            if culprits.contains_key(&rank) || foremost.is_waiting(rank) || setup::is_making_comm(self.job, rank) {
                continue;
            }
            let ended = ends[index].and_then(|end| self.ended(rank, end, Some(index)));
            let culprit = ended.unwrap_or_else(|| match queued.get(&rank) {
                Some(&own) => {
                    Culprit { own_call: Some(waits[own].operation), ..Culprit::new(Cause::StuckOnGpu, Some(own)) }
                }
                None => Culprit::new(self.why_it_stays_away(rank, ends[index]), Some(index)),
            });
            culprits.insert(rank, culprit);
        }
    }

    fn why_it_stays_away(&self, rank: Rank, end: Option<WaitEnd>) -> Cause {
        if self.job.ranks[&rank].info.comm_change == Some(CommChange::Destroying) {
            Cause::EndedEarly
        } else if end.is_some_and(|end| self.lives.is_busy(rank, end)) {
            Cause::BusyElsewhere
        } else {
            Cause::StoppedCalling
        }
    }

    /// Returns the making of a communicator if it hangs, and blames the ranks that it waits for.
    fn judge_setup(
        &self,
        chains: &Chains,
        waits: &[Wait],
        foremost: &Foremost,
        culprits: &mut BTreeMap<Rank, Culprit>,
    ) -> Option<Hang> {
        let mut hang = setup::wait(self.job)?;
        if culprits.is_empty() && hang.waited >= self.timeout.or(Some(self.rules.joining_wait)) {
            let not_joined = setup::not_joined(self.job, foremost);
            if !not_joined.is_empty() && not_joined.len() <= hang.waiting.len() && self.are_few(not_joined.len()) {
                let end = WaitEnd::of(self.job, &hang);
                for &rank in &not_joined {
                    let ended = end.and_then(|end| self.ended(rank, end, None));
                    culprits.insert(rank, ended.unwrap_or(Culprit::new(Cause::NeverJoined, None)));
                }
                hang.missing = not_joined;
                return Some(hang);
            }
            // The other ranks are making no communicator, and outnumber these.
            for (&rank, &index) in chains.ranks.iter().filter(|(rank, _)| hang.waiting.contains(rank)) {
                if waits[index].hang.waiting.len() > hang.waiting.len() && not_joined.is_empty() {
                    culprits.insert(rank, Culprit::new(Cause::StuckInSetup, Some(index)));
                }
            }
        }
        (hang.waited >= self.timeout.or(Some(self.rules.connecting_wait))).then_some(hang)
    }

    /// Whether so many ranks can be blamed for being away. If more are, the input is more likely a part of the job's.
    fn are_few(&self, count: usize) -> bool {
        let all = self.job.ranks.len() + self.job.silent_ranks.len();
        count <= (all / self.rules.absent_parts).max(1)
    }

    /// For hangs that lead to no rank of the input which is at rest. A receive may be posted long before its send, so
    /// a circle through a transfer is weaker evidence than a rank that left no file.
    fn circles_or_silence(&self, chains: &Chains, waits: &[Wait], foremost: &Foremost) -> BTreeMap<Rank, Culprit> {
        let circles = chains.circles(waits, foremost);
        let is_of_collectives =
            |circle: &Vec<WaitIndex>| circle.iter().all(|&index| !waits[index].operation.op.is_p2p());
        let silent = self.silent_ranks(chains, waits);
        if !silent.is_empty() && !circles.iter().any(is_of_collectives) {
            return silent;
        }
        let mut culprits = BTreeMap::new();
        for Closer { rank, cause, wait } in deadlocks::at_fault(self.job, &circles, waits, foremost) {
            let own_call = foremost.of(rank).next().map(|own| waits[own].operation);
            culprits.insert(rank, Culprit { own_call, ..Culprit::new(cause, Some(wait)) });
        }
        culprits
    }

    /// The ranks without a file that are all that some wait lacks.
    fn silent_ranks(&self, chains: &Chains, waits: &[Wait]) -> BTreeMap<Rank, Culprit> {
        let mut culprits = BTreeMap::new();
        if self.job.ranks.len() < 2 || !self.are_few(self.job.silent_ranks.len()) {
            return culprits;
        }
        for &index in chains.waits.iter().filter(|&&index| is_foremost(&waits[index])) {
            let hang = &waits[index].hang;
            // A rank whose file is damaged or left out may be the root of everything.
            if !hang.absent.is_subset(&self.job.silent_ranks) {
                return BTreeMap::new();
            }
            if hang.missing.is_empty() && !hang.follows_mismatch {
                for &rank in &hang.absent {
                    culprits.entry(rank).or_insert(Culprit::new(Cause::WroteNoDump, Some(index)));
                }
            }
        }
        culprits
    }
}

/// Whether a mismatch of a wait's series is why it hangs.
fn explains(mismatch: &Mismatch, wait: &Wait) -> bool {
    let all_came = wait.hang.missing.is_empty();
    if mismatch.is_of_types_alone() {
        return all_came && mismatch.operation.seq == wait.operation.seq;
    }
    let fell_short = mismatch.cause == Cause::SkippedCall && wait.hang.missing.is_subset(&mismatch.odd_ranks);
    mismatch.operation.seq == wait.operation.seq
        || (mismatch.operation.seq < wait.operation.seq && (all_came || fell_short))
}

/// What is pending only for ranks without a GPU is no hang, apart from the operation that shows their loss. Without
/// times, and with nobody waiting, even that may only have been under way when a dump was written.
fn blame_lost_gpus(lost: &BTreeMap<Rank, WaitIndex>, waits: &mut [Wait], roots: &mut Roots) {
    let is_leftover = |wait: &Wait| wait.hang.waiting.iter().all(|rank| lost.contains_key(rank));
    let mut hangs = waits.iter().filter(|wait| wait.length == WaitLength::Hang);
    let job_hangs = hangs.any(|wait| !is_leftover(wait) || wait.hang.waited.is_some());
    let mut proofs = BTreeSet::new();
    if job_hangs {
        for (&rank, &index) in lost {
            let culprit =
                Culprit { own_call: Some(waits[index].operation), ..Culprit::new(Cause::LostGpu, Some(index)) };
            roots.culprits.entry(rank).or_insert(culprit);
            proofs.insert(index);
        }
    } else {
        roots.in_flight.extend(lost.keys());
    }
    for (index, wait) in waits.iter_mut().enumerate() {
        if is_leftover(wait) && !proofs.contains(&index) {
            wait.length = WaitLength::Usual;
        }
    }
}
